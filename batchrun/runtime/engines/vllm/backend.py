"""Runs vLLM's engine in this process, and adapts it to the `Backend` protocol in `vllm/engine.py`.

With tensor parallelism, vLLM starts a process for each rank (see `ranks.py`).
"""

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
# The default fractions of memory to use. vLLM zero-fills its KV cache, so the whole cache is resident from the start.
_CPU_MEMORY_FRACTION = 0.25
_GPU_MEMORY_FRACTION = 0.9
_CPU_BLOCK_TOKENS = 32  # Prefixes are shared only in whole KV cache blocks, so use less than vLLM's default of 128.

# Environment variables that override the user's.
_REQUIRED_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # Forking is unsafe: this process has threads and may have used a GPU.
    "VLLM_RAISE_ON_LOGIT_NANS": "1",  # Otherwise a generation with NaN logits would continue with token 0.
}
# Environment variables that are set only if the user has not set them.
_DEFAULT_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # Otherwise all workers on a node would be pinned to the same cores.
    # Ranks find each other through a file, and communicate over loopback on ports that the system picks.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


class VllmBackend:
    """A model loaded by vLLM. `engine.Backend` describes its attributes and methods."""

    def __init__(
        self, load_config: LoadConfig, devices: list[torch.device], notify: Callable[[str], None], memory_sharers: int
    ) -> None:
        """Load the model. `memory_sharers` is the number of this job's workers that share the machine's memory."""
        _set_environment()  # vLLM reads some of these variables on import.
        import vllm
        from vllm.platforms import current_platform as platform

        if not vllm.__version__.startswith(f"{RELEASE}."):
            notify(f"batchrun was checked against vLLM {RELEASE}, and this is {vllm.__version__}")
        if platform.is_cpu() and devices[0].type != "cpu":
            raise Refusal("this is a CPU build of vLLM; give --devices cpu, or install one for the GPUs")
        arguments = _llm_arguments(load_config, devices, platform.is_cpu(), memory_sharers)
        try:
            with ranks.tied_to_this_process(len(devices)):
                self._engine = vllm.LLM(**arguments).llm_engine
        except Exception as error:  # vLLM's validation raises many different exception types.
            problem = f"vLLM cannot load it: {one_line(error)} (BATCHRUN_DEBUG=1 shows its log)"
            raise load_config.checkpoint.refusal(problem) from error
        # Have every rank delete its shared-memory files now, so that they cannot outlive a killed process.
        self._engine.collective_rpc(ranks.Rank.unlink_shared_memory.__name__)
        self._vllm = vllm

        model_config = self._engine.model_config
        self.config = general_config(model_config.hf_config)
        self.max_length = model_config.max_model_len
        self.max_batch = self._engine.vllm_config.scheduler_config.max_num_seqs
        self.numerics: dict[str, str | None] = {
            "engine": f"vllm {vllm.__version__}",
            "device": ", ".join([platform.get_device_name()] * len(devices)),
            "engine_options": " ".join(load_config.options.engine_option) or None,
            "batchrun": __version__,
            "torch": str(torch.__version__),
            "transformers": version("transformers"),
        }

    def add(self, name: str, token_ids: list[int], settings: dict[str, Any], is_watched: bool) -> None:
        sampling = self._vllm.sampling_params
        arguments = {key: value for key, value in settings.items() if key != "grammar"}
        if "grammar" in settings:
            arguments["structured_outputs"] = sampling.StructuredOutputsParams(grammar=settings["grammar"])
        output_kind = sampling.RequestOutputKind.DELTA if is_watched else sampling.RequestOutputKind.FINAL_ONLY
        try:
            params = sampling.SamplingParams(**arguments, detokenize=False, output_kind=output_kind, skip_clone=True)
            self._engine.add_request(name, self._vllm.inputs.tokens_input(token_ids), params)
        except self._vllm.exceptions.VLLMClientError as error:
            raise ValueError(one_line(error)) from error

    def abort(self, names: list[str]) -> None:
        self._engine.abort_request(names)

    def step(self) -> list[Output]:
        return [_as_output(request_output) for request_output in self._engine.step()]


def _as_output(request_output: Any) -> Output:
    """Extract the fields that batchrun uses from vLLM's RequestOutput."""
    completion = request_output.outputs[0]
    return Output(
        name=request_output.request_id,
        token_ids=list(completion.token_ids),
        logprobs=_as_logprobs(completion.logprobs),
        prompt_logprobs=_as_logprobs(request_output.prompt_logprobs),
        num_cached=request_output.num_cached_tokens or 0,
        is_finished=request_output.finished,
        prompt_ranks=_as_ranks(request_output.prompt_logprobs),
    )


def _as_logprobs(positions: Any) -> list[Logprobs]:
    """Convert vLLM's Logprob objects to floats. vLLM uses None for both an empty list and an empty position."""
    converted = []
    for by_token in positions or ():
        entries = by_token or {}
        converted.append({token: entry.logprob for token, entry in entries.items()})
    return converted


def _as_ranks(positions: Any) -> list[dict[int, int]]:
    """Return the rank of each token that `_as_logprobs` lists."""
    return [{token: entry.rank for token, entry in (by_token or {}).items()} for by_token in positions or ()]


def _set_environment() -> None:
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "INFO" if os.environ.get("BATCHRUN_DEBUG") else "ERROR")
    os.environ.update(_REQUIRED_ENVIRONMENT)


def _llm_arguments(
    load_config: LoadConfig, devices: list[torch.device], is_cpu: bool, memory_sharers: int
) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM`. Those from --engine-option take precedence."""
    options = load_config.options
    arguments: dict[str, Any] = {
        "model": str(load_config.checkpoint.folder),
        "dtype": _DTYPES[load_config.precision],
        "max_model_len": -1,  # Use the model's maximum length, or the most that the KV cache holds if that is less.
        "tensor_parallel_size": len(devices),
        "enable_prefix_caching": True,
        "max_logprobs": MOST_CHOSEN,
        "max_num_seqs": options.max_batch,
        "max_num_batched_tokens": options.step_tokens,
        "structured_outputs_config": {"backend": "guidance"},
        "worker_extension_cls": f"{ranks.__name__}.Rank",
        "use_tqdm_on_load": False,
        # Load only the Hugging Face files that batchrun hashes to identify the model, and ignore its sampling defaults.
        "config_format": "hf",
        "load_format": "hf",
        "tokenizer_mode": "hf",
        "generation_config": "vllm",
    }
    cache_bytes = options.cache_bytes
    if is_cpu:
        cache_bytes = cache_bytes or _cpu_cache_bytes(load_config, memory_sharers)
        arguments["block_size"] = _CPU_BLOCK_TOKENS
    else:
        arguments["gpu_memory_utilization"] = options.memory_fraction or _GPU_MEMORY_FRACTION
        indices = [device.index for device in devices]
        are_first_devices = indices == list(range(len(devices)))
        if devices[0].type == "cuda" and not are_first_devices:
            arguments["device_ids"] = indices
    if cache_bytes is not None:
        arguments["kv_cache_memory_bytes"] = cache_bytes // len(devices)  # vLLM expects the size per rank.
    without_unset = {key: value for key, value in arguments.items() if value is not None}
    return without_unset | arguments_in(options)


def _cpu_cache_bytes(load_config: LoadConfig, memory_sharers: int) -> int:
    """Return the default size of the KV cache on a CPU: a fraction of the worker's memory left after the weights."""
    # Other jobs on the node may be starting too. So claim only the same fraction of its memory as we use of its cores.
    num_cores = psutil.cpu_count(logical=False) or 1
    share_of_node = psutil.virtual_memory().available * torch.get_num_threads() / num_cores
    worker_bytes = min(available_memory() / memory_sharers, share_of_node)

    weight_bytes = sum(path.stat().st_size for path in load_config.checkpoint.weight_files())
    if load_config.precision == "fp32":
        weight_bytes *= 2  # Most checkpoints store 16-bit weights, which double in size in fp32.
    # However large the weights are, at least a quarter of the worker's memory counts as spare.
    spare_bytes = max(worker_bytes - weight_bytes, worker_bytes / 4)
    fraction = load_config.options.memory_fraction or _CPU_MEMORY_FRACTION
    return int(spare_bytes * fraction)
