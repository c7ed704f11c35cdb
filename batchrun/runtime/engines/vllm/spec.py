"""Lists what `--engine vllm` does not support, and which of vLLM's own arguments are reserved or affect answers.

It imports neither torch nor vLLM, so a job can be refused before anything is loaded.
"""

import json
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any, NamedTuple

import msgspec

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.kinds import ECHO, LOGLIKELIHOOD, PERPLEXITY
from batchrun.core.requests import Query
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import EngineOptions
from batchrun.runtime.engines.spec import EngineSpec
from batchrun.runtime.load_config import LoadConfig

RELEASE = "0.32"  # All our uses of vLLM's API were checked against the source of this release.

_NAMED_KINDS = (LOGLIKELIHOOD, PERPLEXITY, ECHO)  # `calls.py` serves these, and those that follow from the fields.
# These request settings must be left at their defaults.
_UNSUPPORTED_REQUEST_SETTINGS = (
    "effort",
    "evidence",
    "tap_layers",
    "pass1_logits",
    "no_repeat_ngram",
    "guidance",
    "sanitize_logits",
    "window",
    "thinking_budget",
)
# These engine options must be left at their defaults. Each maps to a hint that is appended to the error message.
_UNSUPPORTED_ENGINE_OPTIONS = {
    "execution": "",
    "kernels": "; --engine-option enforce_eager=true is the nearest",
    "speculate": "; --engine-option speculative_config=JSON sets up its own",
    "kv_stats": "",
}
_MIN_TEMPERATURE = 0.01  # vLLM silently increases any lower temperature to this, except 0.
_MAX_TEMPERATURE = 2
_MAX_BIASED_TOKENS = 1024

# batchrun sets these vLLM arguments itself. Each maps to what the user should use instead, or to None if nothing.
_RESERVED_ARGUMENTS: dict[str, str | None] = {
    "model": "--model",
    "revision": "--revision",
    "dtype": "--precision",
    "max_model_len": "--max-length",
    "tensor_parallel_size": "--gpus-per-worker",
    "data_parallel_size": "--workers",
    "device_ids": "--devices",
    "seed": "--seed",
    "hf_token": "the variable HF_TOKEN",
    "nnodes": "--shard",
    "model_weights": None,
    "hf_config_path": None,
    "tokenizer": None,
    "skip_tokenizer_init": None,
    "runner": None,
    "convert": None,
    "logprobs_mode": None,
    "structured_outputs_config": None,
    "generation_config": None,
    "stream_interval": None,
    "pipeline_parallel_size": None,
    "distributed_executor_backend": None,
    "worker_extension_cls": None,
}
# These vLLM arguments affect only speed, memory or rounding. All others are assumed to change answers, and so become
# part of the model's identity.
_LOSSLESS_ARGUMENTS = {
    # Memory.
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "cpu_offload_gb",
    "block_size",
    # Scheduling.
    "max_num_seqs",
    "max_num_batched_tokens",
    "enable_chunked_prefill",
    "long_prefill_token_threshold",
    "enable_prefix_caching",
    "prefix_caching_hash_algo",
    "async_scheduling",
    "scheduling_policy",
    # Kernels and compilation.
    "enforce_eager",
    "compilation_config",
    "optimization_level",
    "performance_mode",
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "attention_backend",
    "disable_cascade_attn",
    # Ranks.
    "disable_custom_all_reduce",
    "enable_expert_parallel",
    "distributed_timeout_seconds",
    "cpu_distributed_timeout_seconds",
    "numa_bind",
    # Loading and logging.
    "max_parallel_loading_workers",
    "safetensors_load_strategy",
    "trust_remote_code",
    "language_model_only",
    "limit_mm_per_prompt",
    "skip_mm_profiling",
    "disable_log_stats",
    "use_tqdm_on_load",
}


class _Conflict(NamedTuple):
    """A requested feature that vLLM does not support."""

    what: str  # The flag, field or feature, as the error message names it.
    hint: str = ""  # This is appended to the message as it is, so it starts with a space or punctuation.


def arguments_in(options: EngineOptions) -> dict[str, Any]:
    """Parse the --engine-option values, each of the form KEY=JSON, into keyword arguments for vLLM."""
    arguments = {}
    for option in options.engine_option:
        key, _, value = option.partition("=")
        arguments[key] = json.loads(value)
    return arguments


class VllmSpec(EngineSpec):
    """Describes vLLM as an engine."""

    title = "vLLM"
    loader = "batchrun.runtime.engines.vllm.loading:load_vllm"
    runs_without_cuda = True
    has_cpu_ranks = True
    serves_sessions = True
    tokens_after_scored = 2  # It reads the last scored token too, and always generates one.

    def refuse_job(
        self, load_config: LoadConfig, precision: str, defaults: Mapping[str, Any], requires_installed: bool
    ) -> None:
        conflict = next(_conflicts_of_job(load_config, precision, defaults), None)
        if conflict:
            what, hint = conflict
            raise Refusal(f"--engine vllm cannot honour {what}{hint or '; leave out one of the two'}")
        reserved = sorted(arguments_in(load_config.options).keys() & _RESERVED_ARGUMENTS.keys())
        if reserved:
            alternative = _RESERVED_ARGUMENTS[reserved[0]]
            remedy = f"use {alternative}" if alternative else "remove it"
            raise Refusal(f"--engine-option {reserved[0]}: batchrun sets it; {remedy}")
        if requires_installed and find_spec("vllm") is None:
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
        answer_changing_names = arguments.keys() - _LOSSLESS_ARGUMENTS
        return {f"vllm.{name}": json.dumps(arguments[name], sort_keys=True) for name in answer_changing_names}


def _conflicts_of_job(load_config: LoadConfig, precision: str, defaults: Mapping[str, Any]) -> Iterator[_Conflict]:
    """Yield each feature of the job that vLLM does not support. `defaults` holds its default request settings."""
    for name, hint in _UNSUPPORTED_ENGINE_OPTIONS.items():
        if getattr(load_config.options, name) != OPTIONS[name].default:
            yield _Conflict(OPTIONS[name].flag, hint)
    for name, hint in _conflicting_settings(defaults):
        yield _Conflict(OPTIONS[name].flag, hint)
    if load_config.adapter:
        yield _Conflict("--adapter", "; merge it into the model")
    if load_config.heads:
        yield _Conflict("a fitted head")
    if precision.startswith("int8"):
        yield _Conflict(f"--precision {precision}", "; try --engine-option quantization=fp8")
    if load_config.encoder_kind:
        yield _Conflict("an encoder", "; batchrun's own engine runs it")
    if type(load_config.checkpoint) is not Checkpoint:  # The other subclasses are single-file formats, such as GGUF.
        yield _Conflict("a single-file model")


def _conflicts_of_query(query: Query) -> Iterator[_Conflict]:
    """Yield each field of the query that vLLM does not support."""
    if query.named_kind and query.named_kind not in _NAMED_KINDS:
        yield _Conflict("kind", "")
    settings: Any = query.settings
    yield from _conflicting_settings(msgspec.structs.asdict(settings))
    if query.head:
        yield _Conflict("head")
    if query.images:
        yield _Conflict(query.input_field, ", since it holds images")


def _conflicting_settings(settings: Mapping[str, Any]) -> Iterator[_Conflict]:
    """Yield each of a request's settings whose value vLLM does not support."""
    for name in _UNSUPPORTED_REQUEST_SETTINGS:
        if name in settings and settings[name] != OPTIONS[name].default:
            yield _Conflict(name)
    temperature = settings.get("temperature")
    if temperature and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
        yield _Conflict("temperature", f" unless it is 0, or from {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE}")
    if len(settings.get("logit_bias", ())) > _MAX_BIASED_TOKENS:
        yield _Conflict("logit_bias", f" for more than {_MAX_BIASED_TOKENS} tokens")
