"""What this engine cannot honour, and what vLLM's own arguments mean for a job. No torch, and no vLLM."""

import json
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import msgspec

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.engines.spec import EngineSpec
from batchrun.runtime.load_config import LoadConfig

RELEASE = "0.32"  # Whose source every call was checked against.

_REQUEST_SETTINGS = (
    *("effort", "evidence", "tap_layers", "pass1_logits", "no_repeat_ngram", "guidance", "sanitize_logits", "window"),
    "thinking_budget",
)
_ENGINE_SETTINGS = {
    "execution": "",
    "kernels": "; --engine-option enforce_eager=true is the nearest",
    "speculate": "; --engine-option speculative_config=JSON sets up its own",
    "kv_stats": "",
}
_TEMPERATURES, _MOST_BIASES = (0.01, 2), 1024  # It raises a lower temperature without a word.
# vLLM's arguments that are batchrun's to set, with the flag that does so.
_RESERVED: dict[str, str | None] = {
    **{"model": "--model", "revision": "--revision", "dtype": "--precision", "max_model_len": "--max-length"},
    **{"tensor_parallel_size": "--gpus-per-worker", "data_parallel_size": "--workers", "device_ids": "--devices"},
    **{"seed": "--seed", "hf_token": "the variable HF_TOKEN", "nnodes": "--shard"},
    **dict.fromkeys(("model_weights", "hf_config_path", "tokenizer", "skip_tokenizer_init", "runner", "convert")),
    **dict.fromkeys(("logprobs_mode", "structured_outputs_config", "generation_config", "stream_interval")),
    **dict.fromkeys(("pipeline_parallel_size", "distributed_executor_backend", "worker_extension_cls")),
}
# Those that change only speed, memory or rounding. Any other is taken to change answers.
_LOSSLESS = {
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "cpu_offload_gb", "block_size"),
    *("max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "long_prefill_token_threshold"),
    *("enable_prefix_caching", "prefix_caching_hash_algo", "async_scheduling", "scheduling_policy"),
    *("enforce_eager", "compilation_config", "optimization_level", "performance_mode", "cudagraph_capture_sizes"),
    *("max_cudagraph_capture_size", "attention_backend", "disable_cascade_attn", "disable_custom_all_reduce"),
    *("enable_expert_parallel", "max_parallel_loading_workers", "safetensors_load_strategy", "trust_remote_code"),
    *("language_model_only", "limit_mm_per_prompt", "skip_mm_profiling", "disable_log_stats", "use_tqdm_on_load"),
    *("distributed_timeout_seconds", "cpu_distributed_timeout_seconds", "numa_bind"),
}


def arguments_in(options: EngineOptions) -> dict[str, Any]:
    return {key: json.loads(value) for key, _, value in (each.partition("=") for each in options.engine_option)}


class VllmSpec(EngineSpec):
    """Describes vLLM as an engine."""

    title = "vLLM"
    loader = "batchrun.runtime.engines.vllm.loading:load_vllm"
    runs_without_cuda = True
    has_cpu_ranks = True
    refuses_requests = True

    def refuse_job(self, load_config: LoadConfig, precision: str, defaults: Mapping[str, Any], is_to_run: bool) -> None:
        conflict = next(_conflicts_of_job(load_config, precision, defaults), None)
        if conflict:
            what, hint = conflict
            raise Refusal(f"--engine vllm cannot honour {what}{hint or '; leave out one of the two'}")
        reserved = sorted(arguments_in(load_config.options).keys() & _RESERVED.keys())
        if reserved:
            own_flag = _RESERVED[reserved[0]]
            remedy = f"use {own_flag}" if own_flag else "remove it"
            raise Refusal(f"--engine-option {reserved[0]}: batchrun sets it; {remedy}")
        if is_to_run and find_spec("vllm") is None:
            raise Refusal(f"--engine vllm needs vLLM: pip install 'vllm=={RELEASE}.*'")

    def refusal_of(self, query: Query) -> RowError | None:
        conflict = next(_conflicts_of_query(query), None)
        if conflict is None:
            return None
        field, hint = conflict
        problem = f"--engine vllm cannot honour it{hint}; batchrun's own engine can"
        return RowError(ErrorCode.UNSUPPORTED, field, problem)

    def identity_facts(self, options: EngineOptions) -> dict[str, str]:
        arguments = arguments_in(options)
        return {f"vllm.{name}": json.dumps(arguments[name], sort_keys=True) for name in arguments.keys() - _LOSSLESS}


def _conflicts_of_job(
    load_config: LoadConfig, precision: str, defaults: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yield each thing that the job asks for and vLLM lacks, with a hint that follows it in the message."""
    for name, hint in _ENGINE_SETTINGS.items():
        if getattr(load_config.options, name) != OPTIONS[name].default:
            yield OPTIONS[name].flag, hint
    for name, hint in _conflicting_settings(defaults):
        yield OPTIONS[name].flag, hint
    if load_config.adapter:
        yield "--adapter", "; merge it into the model"
    if load_config.heads:
        yield "a fitted head", ""
    if precision.startswith("int8"):
        yield f"--precision {precision}", "; try --engine-option quantization=fp8"
    if type(load_config.checkpoint) is not Checkpoint:
        yield "a single-file model", ""


def _conflicts_of_query(query: Query) -> Iterator[tuple[str, str]]:
    """Yield each field of the query that vLLM cannot honour, with a hint that follows it in the message."""
    settings: Any = query.settings
    yield from _conflicting_settings(msgspec.structs.asdict(settings))
    if query.head:
        yield "head", ""
    if query.images:
        yield query.input_field, ", since it holds images"


def _conflicting_settings(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name in _REQUEST_SETTINGS:
        if name in settings and settings[name] != OPTIONS[name].default:
            yield name, ""
    if (temperature := settings.get("temperature")) and not _TEMPERATURES[0] <= temperature <= _TEMPERATURES[1]:
        yield "temperature", " unless it is 0, or from {} to {}".format(*_TEMPERATURES)
    if len(settings.get("logit_bias", ())) > _MOST_BIASES:
        yield "logit_bias", f" for more than {_MOST_BIASES} tokens"
