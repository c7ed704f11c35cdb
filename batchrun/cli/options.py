"""The flags that describe a job, and their way into a Job."""

import dataclasses
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from batchrun.errors import Refusal, RowError
from batchrun.jobs.command_line import flag_for
from batchrun.jobs.job import DEFAULT_MODEL, Job
from batchrun.manifests.settings import FLAG_SETTINGS, SETTING_NAMES, UNSUPPORTED_SETTINGS, checked_settings
from batchrun.runtime.options import EngineOptions
from batchrun.shards import MAX_SHARDS, Shard

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)


def size_in_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?)B?|B)", text.strip(), re.IGNORECASE)
    if match is None or float(match[1]) == 0:
        raise ValueError(f"{text!r} is not a size like 2GB, 500MB or 1.5GiB")
    return max(int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index((match[2] or " ").upper())), 1)


def layer_numbers(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r" *[0-9]{1,9} *(, *[0-9]{1,9} *)*", text):
        raise ValueError(f"{text!r} is not a list of layers like 0,7,15")
    return tuple(sorted(set(map(int, text.split(",")))))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _stacked(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def model_option(**settings: Any) -> Decorator:
    return click.option("--model", metavar="NAME|PATH", **settings)


manifest_option = click.option(
    "--manifest", type=PATH, multiple=True, help="The requests: JSON Lines or Arrow. May be several files or a pattern."
)
output_option = click.option("--output", type=PATH, help="The results folder.  [default: <manifest stem>.results]")
default_model_option = model_option(
    envvar="BATCHRUN_MODEL", help=f"A hub name or a folder.  [default: $BATCHRUN_MODEL, else {DEFAULT_MODEL}]"
)
revision_option = click.option("--revision", metavar="REV", help="A branch, tag or commit of a model on the hub.")
limit_option = click.option("--limit", type=COUNT, metavar="N", help="Take only the manifest's first N requests.")
shard_option = click.option(
    "--shard", type=Shard.parse, metavar="I/N", help="Run one of N shards, from 0.  [default: from SLURM, else all]"
)
shards_option = click.option(
    "--shards", type=click.IntRange(1, MAX_SHARDS), metavar="N", help="The number of shards.  [default: as last time]"
)

prompt_options = _stacked(
    manifest_option,
    output_option,
    revision_option,
    click.option(
        "--max-length", type=COUNT, metavar="N", help="Bound on prompt plus max_tokens.  [default: the model's]"
    ),
    click.option("--system", help="The system message. This and the next ten are defaults for requests."),
    click.option("--raw", is_flag=True, default=None, help="Do not apply the chat template."),
    click.option("--chat-template-kwargs", type=_json_or_text, metavar="JSON", help="Variables for the template."),
    click.option("--max-tokens", type=int, help="The most tokens to generate.  [default: 256]"),
    click.option("--temperature", type=float, help="0 is greedy.  [default: 0]"),
    click.option("--top-k", type=int, help="Sample among the K likeliest tokens.  [default: off]"),
    click.option("--top-p", type=float, help="Sample within this much probability.  [default: 1]"),
    click.option("--stop", multiple=True, help="End at this text, and cut it off. May be repeated."),
    click.option("--seed", type=int, help="Seeds each request's stream, together with its ids.  [default: 0]"),
    click.option("--effort", metavar="low|high|auto", help="For a model with an early exit.  [default: high]"),
    click.option("--escalate-below", type=float, help="The confidence that effort auto wants.  [default: 0.9]"),
    click.option("--prompt-format", type=PATH, help="A JSON or TOML file of wordings."),
    click.option("--pdf", type=click.Choice(["text", "images"]), help="How to read a PDF.  [default: text]"),
    click.option("--evidence", type=COUNT, metavar="K", help="Also store the K sentences that best support an answer."),
    click.option("--tap-layers", type=layer_numbers, metavar="I,J,...", help="Save these layers' states, from 0."),
    click.option(
        "--tap-norm",
        type=click.Choice(["final", "none"]),
        is_flag=False,
        flag_value="final",
        help="Whether they pass through the model's final norm.  [default: final]",
    ),
    *(click.option(flag_for(name), type=_json_or_text, hidden=True) for name in UNSUPPORTED_SETTINGS),
)

engine_options = _stacked(
    click.option(
        "--precision",
        type=click.Choice(["auto", "fp32", "bf16", "int8"]),
        default="auto",
        help="auto: that of the stored rows, else bf16 where it is native, else fp32.",
    ),
    click.option("--adapter", type=PATH, help="A LoRA adapter: a safetensors file or a PEFT folder."),
    click.option(
        "--placement",
        type=click.Choice(["question", "full"]),
        help="The tokens that the adapter applies to: those after the document, or all.  [default: question]",
    ),
    click.option(
        "--execution",
        type=click.Choice(["cached", "full"]),
        default="cached",
        help="full runs each request alone with no reuse, as a reference.",
    ),
    click.option(
        "--kernels", type=click.Choice(["auto", "plain"]), default="auto", help="plain uses only stock PyTorch."
    ),
    click.option("--devices", metavar="cpu|0,1,...", help="[default: every visible GPU, else the CPU]"),
    click.option("--workers", type=COUNT, metavar="N", help="[default: one per GPU, or one on the CPU]"),
    click.option("--gpus-per-worker", type=COUNT, metavar="N", help="Spread the layers over N GPUs.  [default: 1]"),
    click.option(
        "--memory-fraction",
        type=click.FloatRange(0, 1, min_open=True),
        metavar="SHARE",
        help="The share of free memory to use once the weights are loaded.  [default: 0.9 on a GPU, 0.5 on a CPU]",
    ),
    click.option(
        "--cache-size",
        "cache_bytes",
        type=size_in_bytes,
        metavar="SIZE",
        help="Each worker's key-value cache, like 2GB.  [default: from --memory-fraction]",
    ),
    click.option("--step-tokens", type=COUNT, metavar="N", help="Tokens per forward pass.  [default: by device]"),
)

run_options = _stacked(
    engine_options,
    click.option("--shard-by", metavar="FIELD", help="Keep records with one value of this field in one shard."),
    click.option(
        "--stall-timeout",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
        help="Replace a worker that is silent for this long.  [default: 600]",
    ),
    click.option("--retry-errors", is_flag=True, help="Do the stored error rows again."),
    click.option("--prune", is_flag=True, help="On completion, set aside rows that have left the manifest."),
    click.option(
        "--on-mismatch",
        type=click.Choice(["refuse", "keep", "recompute"]),
        default="refuse",
        help="What to do with stored rows of another model or precision.  [default: refuse]",
    ),
)

allow_errors_option = click.option("--allow-errors", is_flag=True, help="Exit with 0, not 3, despite error rows.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print a summary object on standard output.")


def job_from(flags: dict[str, Any], earlier: Job | None = None) -> Job:
    """What the flags do not give comes from `earlier`."""
    flags = {name: value for name, value in flags.items() if value is not None and value != ()}
    if earlier is None and "manifest" not in flags:
        raise Refusal("give --manifest FILE; see batchrun --help")
    base = earlier or Job(flags["manifest"])
    settings = {name: flags.pop(name) for name in sorted(SETTING_NAMES) if name in flags}
    try:
        json.dumps(settings, ensure_ascii=False).encode()
        defaults = checked_settings(settings)
    except UnicodeEncodeError as error:
        raise Refusal("a flag's text is not valid UTF-8") from error
    except RowError as error:
        raise Refusal(f"{flag_for(error.field or '')}: {error.problem}") from error
    defaults |= {name: flags.pop(name) for name in FLAG_SETTINGS if name in flags}
    for name, needed in (("tap_norm", "tap_layers"), ("placement", "adapter")):
        if name in defaults | flags and needed not in base.defaults | defaults | flags:
            raise Refusal(f"{flag_for(name)} needs {flag_for(needed)}")
    if "cache_bytes" in flags and "memory_fraction" in flags:
        raise Refusal("give only one of --cache-size and --memory-fraction")
    engine = {field.name: flags.pop(field.name) for field in dataclasses.fields(EngineOptions) if field.name in flags}
    return dataclasses.replace(
        base, defaults=base.defaults | defaults, engine=dataclasses.replace(base.engine, **engine), **flags
    )


def with_each_manifest_flagged(arguments: list[str]) -> list[str]:
    """A shell turns `--manifest part-*` into several values, and click takes only one per flag."""
    flagged: list[str] = []
    for at, argument in enumerate(arguments):
        if argument == "--":
            return flagged + arguments[at:]
        if flagged[-2:-1] == ["--manifest"] and not argument.startswith("-") and os.path.isfile(argument):
            flagged.append("--manifest")
        flagged.append(argument)
    return flagged
