"""vLLM's engine, in this process. With tensor parallelism it starts a process for each rank."""

import os
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import psutil
import torch

from batchrun.core.errors import Refusal, one_line
from batchrun.runtime.device.memory import available_memory
from batchrun.runtime.engines.vllm import ranks
from batchrun.runtime.engines.vllm.calls import MOST_CHOSEN, Logprobs, Output
from batchrun.runtime.engines.vllm.spec import RELEASE, arguments_in
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.config import general_config
from batchrun.version import __version__

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CPU_FRACTION, _GPU_FRACTION = 0.25, 0.9  # vLLM fills its cache with zeros, so it takes all of it at once.
_CPU_BLOCK = 32  # Only whole blocks are shared, and its own choice is 128 tokens.
_REQUIRED = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # This process has threads, and may have used a GPU.
    "VLLM_RAISE_ON_LOGIT_NANS": "1",  # Or a generation would go on with token 0.
}
_PREFERRED = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Or all workers on a node would take the same cores.
    # Ranks meet through a file and on loopback, at ports that the system picks.
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"},
}


class VllmBackend:
    def __init__(
        self, load_config: LoadConfig, devices: list[torch.device], notify: Callable[[str], None], memory_sharers: int
    ) -> None:
        logging = {"VLLM_LOGGING_LEVEL": "INFO" if os.environ.get("BATCHRUN_DEBUG") else "ERROR"}
        os.environ.update(_PREFERRED | logging | {"VLLM_LOGGING_STREAM": "ext://sys.stderr"} | os.environ | _REQUIRED)
        import vllm
        from vllm.platforms import current_platform as platform

        if not vllm.__version__.startswith(f"{RELEASE}."):
            notify(f"batchrun was checked against vLLM {RELEASE}, and this is {vllm.__version__}")
        if platform.is_cpu() and devices[0].type != "cpu":
            raise Refusal("this is a CPU build of vLLM; give --devices cpu, or install one for the GPUs")
        arguments = _arguments(load_config, devices, platform.is_cpu(), memory_sharers)
        try:
            with ranks.tied_to_this_process(len(devices)):
                self._engine = vllm.LLM(**arguments).llm_engine
        except Exception as error:  # It validates with many kinds of exception.
            problem = f"vLLM cannot load it: {one_line(error)} (BATCHRUN_DEBUG=1 shows its log)"
            raise load_config.checkpoint.refusal(problem) from error
        self._engine.collective_rpc(ranks.Rank.unlink_shared_memory.__name__)
        self._vllm, model = vllm, self._engine.model_config
        self.config = general_config(model.hf_config)
        self.max_length = model.max_model_len
        self.max_batch = self._engine.vllm_config.scheduler_config.max_num_seqs
        self.numerics: dict[str, str | None] = {
            "engine": f"vllm {vllm.__version__}",
            "device": ", ".join([platform.get_device_name()] * len(devices)),
            "engine_options": " ".join(load_config.options.engine_option) or None,
            **{"batchrun": __version__, "torch": str(torch.__version__), "transformers": version("transformers")},
        }

    def add(self, name: str, token_ids: list[int], settings: dict[str, Any]) -> None:
        sampling, own = self._vllm.sampling_params, {key: each for key, each in settings.items() if key != "grammar"}
        if "grammar" in settings:
            own["structured_outputs"] = sampling.StructuredOutputsParams(grammar=settings["grammar"])
        try:
            params = sampling.SamplingParams(
                **own, detokenize=False, output_kind=sampling.RequestOutputKind.DELTA, skip_clone=True
            )
            self._engine.add_request(name, self._vllm.inputs.tokens_input(token_ids), params)
        except self._vllm.exceptions.VLLMClientError as error:
            raise ValueError(one_line(error)) from error

    def abort(self, names: list[str]) -> None:
        self._engine.abort_request(names)

    def step(self) -> list[Output]:
        return [
            Output(
                each.request_id,
                list(each.outputs[0].token_ids),
                _plain(each.outputs[0].logprobs),
                _plain(each.prompt_logprobs),
                each.num_cached_tokens or 0,
                each.finished,
            )
            for each in self._engine.step()
        ]


def _plain(positions: Any) -> list[Logprobs]:
    return [{token: each.logprob for token, each in (found or {}).items()} for found in positions or ()]


def _arguments(load_config: LoadConfig, devices: list[torch.device], is_cpu: bool, sharers: int) -> dict[str, Any]:
    options, checkpoint = load_config.options, load_config.checkpoint
    arguments: dict[str, Any] = {
        "model": str(checkpoint.folder),
        "dtype": _DTYPES[load_config.precision],
        "max_model_len": -1,  # The model's, or as much as the cache holds.
        "tensor_parallel_size": len(devices),
        "enable_prefix_caching": True,
        "max_logprobs": MOST_CHOSEN,
        "max_num_seqs": options.max_batch,
        "max_num_batched_tokens": options.step_tokens,
        "structured_outputs_config": {"backend": "guidance"},
        "worker_extension_cls": f"{ranks.__name__}.Rank",
        "use_tqdm_on_load": False,
        # Only the files that the fingerprint covers, and none of the model's own defaults for sampling.
        **{"config_format": "hf", "load_format": "hf", "tokenizer_mode": "hf", "generation_config": "vllm"},
    }
    cache_bytes = options.cache_bytes
    if is_cpu:
        # Other tasks on the node may be starting too, so each takes as much of its memory as of its cores.
        node = psutil.virtual_memory().available * torch.get_num_threads() / (psutil.cpu_count(logical=False) or 1)
        weights = sum(each.stat().st_size for each in checkpoint.weight_files()) * (
            1 + (load_config.precision == "fp32")
        )
        share = min(available_memory() / sharers, node)
        cache_bytes = cache_bytes or int(max(share - weights, share / 4) * (options.memory_fraction or _CPU_FRACTION))
        arguments["block_size"] = _CPU_BLOCK
    else:
        arguments["gpu_memory_utilization"] = options.memory_fraction or _GPU_FRACTION
        if (indices := [each.index for each in devices]) != list(range(len(devices))) and devices[0].type == "cuda":
            arguments["device_ids"] = indices
    arguments["kv_cache_memory_bytes"] = cache_bytes and cache_bytes // len(devices)
    return {key: each for key, each in arguments.items() if each is not None} | arguments_in(options)
