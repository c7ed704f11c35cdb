"""Translates the harness's `--model_args`, as its `hf` back end takes them, into the settings of a job."""

import dataclasses
from pathlib import Path
from typing import Any

from batchrun.core.errors import Refusal
from batchrun.core.settings.table import options_in
from batchrun.core.shards import WHOLE
from batchrun.jobs.command_line import blank_job, job_from
from batchrun.jobs.job import Job

_PRECISIONS = {
    "auto": "auto",
    "float32": "fp32",
    "float": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
}
# These change only how the `hf` back end computes an answer, or let it run code that batchrun never runs.
_WITHOUT_EFFECT = (
    "attn_implementation",
    "batch_size",
    "logits_cache",
    "low_cpu_mem_usage",
    "max_batch_size",
    "softmax_dtype",
    "trust_remote_code",
    "use_fast_tokenizer",
)
# These are the settings of batchrun's own that may be given too. Each is found by its name or by its flag's.
_OWN_OPTIONS = options_in("loading", "engine", "engine_option", "revision", "workers", "stall_timeout")
_OWN_NAMES = {option.name: option for option in _OWN_OPTIONS}
_OWN_NAMES |= {option.flag.removeprefix("--").replace("-", "_"): option for option in _OWN_OPTIONS}
_ALL_GPUS = (None, "cuda", "cuda:0")  # The harness passes cuda:0 if the user names no device.


@dataclasses.dataclass(frozen=True)
class Prompting:
    """The arguments that decide which tokens the model is given, and which of its own are kept."""

    max_length: int | None = None
    add_bos_token: bool | None = None
    prefix_token_id: int | None = None  # The token before a text that has no context.
    think_end_token: str | int | None = None  # Only what the model writes after this is its answer.
    enable_thinking: bool | None = None
    chat_template_args: dict[str, Any] | None = None


def read_arguments(model_args: dict[str, Any]) -> tuple[Job, Prompting]:
    """Return a job without a manifest, and the remaining arguments. Raise Refusal for one that cannot be honoured."""
    arguments = {name: value for name, value in model_args.items() if name not in _WITHOUT_EFFECT}
    prompting_names = [field.name for field in dataclasses.fields(Prompting) if field.name in arguments]
    prompting = Prompting(**{name: arguments.pop(name) for name in prompting_names})
    if prompting.enable_thinking and prompting.think_end_token is None:
        raise Refusal("enable_thinking needs think_end_token, such as </think>, to tell a thought from the answer")

    settings = {
        "model": _pop_model(arguments),
        "precision": _pop_precision(arguments),
        "devices": _pop_devices(arguments),
        "adapter": arguments.pop("peft", None),
        "output": arguments.pop("output", None),
        "max_length": prompting.max_length,
    }
    if arguments.pop("parallelize", False):
        raise Refusal("--model_args parallelize: say over how many GPUs to spread the model, with gpus_per_worker=N")
    for name, value in arguments.items():
        option = _OWN_NAMES.get(name)
        if option is None:
            remedy = "remove it; the manual's guide to benchmarks lists those that it does"
            raise Refusal(f"--model_args {name}: batchrun does not take this argument; {remedy}")
        settings[option.name] = _as_setting(name, value, option.parse)
    job = job_from(settings, blank_job(), label="--model_args {name}")
    # The harness needs every answer in this process, so a SLURM task must not take only its own shard. A model whose
    # files have changed is computed again, since a checkpoint is often overwritten between two evaluations.
    return dataclasses.replace(job, shard=WHOLE, on_mismatch="recompute", retry_errors=True), prompting


def _pop_model(arguments: dict[str, Any]) -> str:
    if "pretrained" not in arguments:
        raise Refusal("name the model, as in --model_args pretrained=HuggingFaceTB/SmolLM2-135M")
    model = arguments.pop("pretrained")
    if not isinstance(model, str | Path):
        raise Refusal("--model_args pretrained: batchrun loads the model itself; give its name or its folder")
    if arguments.get("tokenizer") == model:
        del arguments["tokenizer"]
    if "gguf_file" in arguments:
        return f"{model}/{arguments.pop('gguf_file')}"
    return str(model)


def _pop_precision(arguments: dict[str, Any]) -> str:
    dtype = str(arguments.pop("dtype", "auto")).removeprefix("torch.")
    if dtype not in _PRECISIONS:
        raise Refusal(f"--model_args dtype is {dtype}; give auto, float32, bfloat16 or float16")
    return _PRECISIONS[dtype]


def _pop_devices(arguments: dict[str, Any]) -> str | None:
    device = arguments.pop("device", None)
    return None if device in _ALL_GPUS else str(device).removeprefix("cuda:")


def _as_setting(name: str, value: Any, parse: Any) -> Any:
    """Undo the harness's guess at a value's type, where the setting is a text that may look like a number."""
    if name == "revision":
        return str(value)
    if name == "devices":  # A comma would end the argument, so a plus stands between the items of a list.
        return str(value).replace("+", ",")
    if name == "engine_option":
        return str(value).split("+")
    if parse is None or not isinstance(value, str):
        return value
    try:
        return parse(value)
    except ValueError as error:
        raise Refusal(f"--model_args {name}: {error}") from error
