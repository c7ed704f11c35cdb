"""The flags that describe a job."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from batchrun.jobs.job import DEFAULT_MODEL
from batchrun.manifests.settings import LAYOUTS, PRESETS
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


def stacked(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def model_option(**settings: Any) -> Decorator:
    return click.option("--model", metavar="NAME|PATH", **settings)


manifest_option = click.option(
    "--manifest", type=PATH, multiple=True, help="JSON Lines, CSV, Parquet, Arrow or a saved dataset. May be a pattern."
)
output_option = click.option("--output", type=PATH, help="The results folder.  [default: <manifest stem>.results]")
default_model_option = model_option(
    envvar="BATCHRUN_MODEL",
    help=f"A hub name, a folder or a .pt file.  [default: $BATCHRUN_MODEL, else {DEFAULT_MODEL}]",
)
revision_option = click.option("--revision", metavar="REV", help="A branch, tag or commit of a model on the hub.")
devices_option = click.option("--devices", metavar="cpu|0,1,...", help="[default: every visible GPU, else the CPU]")
workers_option = click.option("--workers", type=COUNT, metavar="N", help="[default: one per GPU, or one on the CPU]")
limit_option = click.option("--limit", type=COUNT, metavar="N", help="Take only the manifest's first N requests.")
shard_option = click.option(
    "--shard", type=Shard.parse, metavar="I/N", help="Run one of N shards, from 0.  [default: from SLURM, else all]"
)
shards_option = click.option(
    "--shards", type=click.IntRange(1, MAX_SHARDS), metavar="N", help="The number of shards.  [default: as last time]"
)


def _switch(name: str, metavar: str, help: str) -> Decorator:
    """A flag that may also be given a value."""
    return click.option(name, type=_json_or_text, is_flag=False, flag_value="true", metavar=f"[{metavar}]", help=help)


def _json_text(text: str) -> str:
    if text.lstrip().startswith("{"):
        return text
    try:
        return Path(text).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"{text!r} is neither a JSON object nor a readable file") from error


def _json_object(text: str) -> dict[str, Any]:
    if type(found := json.loads(_json_text(text))) is not dict:
        raise ValueError(f"{text!r} does not hold a JSON object")
    return found


def _integers(text: str) -> Any:
    return _json_or_text(text if text.startswith("[") else f"[{text}]")


checkpoint_options = stacked(
    revision_option,
    click.option("--tokenizer", metavar="NAME|PATH", help="For a .pt model.  [default: the one that it names]"),
    click.option("--model-config", type=_json_object, metavar="JSON|FILE", help="Overrides a .pt model's config."),
    click.option("--pass2", type=PATH, help="The parameters of a LULUV2 model's second pass."),
    click.option("--passes", type=click.IntRange(1, 2), metavar="1|2", help="1 runs a LULUV2 base model alone."),
    click.option("--model-code", type=PATH, help="A Quazimoto model's model.py, which is run with your rights."),
)

setting_options = stacked(
    click.option(
        "--max-length", type=COUNT, metavar="N", help="Bound on prompt plus max_tokens.  [default: the model's]"
    ),
    click.option("--system", help="The system message. From here to --escalate-below: defaults for requests."),
    click.option("--raw", is_flag=True, default=None, help="Do not apply the chat template."),
    click.option("--chat-template-kwargs", type=_json_or_text, metavar="JSON", help="Variables for the template."),
    click.option("--max-tokens", type=int, help="The most tokens to generate.  [default: 256]"),
    click.option("--preset", type=click.Choice(list(PRESETS)), help="Decoding defaults, which other flags override."),
    click.option("--temperature", type=float, help="0 is greedy.  [default: 0]"),
    click.option("--min-p", type=float, help="Drop tokens below this share of the likeliest.  [default: off]"),
    click.option("--top-k", type=int, help="Sample among the K likeliest tokens.  [default: off]"),
    click.option("--top-p", type=float, help="Sample within this much probability.  [default: 1]"),
    click.option("--repetition-penalty", type=float, help="For tokens that have occurred.  [default: 1]"),
    click.option("--no-repeat-ngram", type=int, metavar="N", help="Never repeat N tokens.  [default: off]"),
    click.option("--guidance", type=float, help="Above 1, keeps closer to the prompt.  [default: 1]"),
    click.option("--json-schema", type=_json_text, metavar="JSON|FILE", help="Write only compact JSON of this schema."),
    click.option("--regex", help="Write only text that matches this, whole."),
    click.option("--stop", multiple=True, help="End at this text, and cut it off. May be repeated."),
    click.option("--stop-token-ids", type=_integers, metavar="I,J,...", help="End at these tokens."),
    _switch("--ignore-eos", "BOOL", "Go on past the end-of-text token."),
    click.option("--n", type=int, help="Samples for each request, from one prefill.  [default: 1]"),
    _switch("--logprobs", "K", "Store each token's log-probability, and those of the K likeliest."),
    click.option("--seed", type=int, help="Seeds each request's stream, together with its ids.  [default: 0]"),
    click.option("--scoring", metavar="letter|text", help="How a decision weighs its options.  [default: letter]"),
    click.option("--rotations", type=_json_or_text, metavar="N|all", help="Average over N orders of the options."),
    click.option("--effort", metavar="low|high|auto", help="For a model with an early exit.  [default: high]"),
    click.option("--escalate-below", type=float, help="The confidence that effort auto wants.  [default: 0.9]"),
    click.option("--window", type=COUNT, metavar="N", help="Let a generation see only its last N tokens."),
    click.option("--sanitize-logits", is_flag=True, default=None, help="Replace and count NaN and infinite logits."),
    click.option("--prompt-format", type=PATH, help="A JSON or TOML file of wordings."),
)

prompt_options = stacked(
    manifest_option,
    output_option,
    checkpoint_options,
    click.option("--questions", type=PATH, help="A JSON Lines file of questions to ask about each row."),
    click.option("--document-field", metavar="NAME", help="The column with the text.  [default: document]"),
    click.option("--id-field", metavar="NAME", help="The column with the id.  [default: id]"),
    click.option(
        "--layout",
        type=click.Choice(LAYOUTS),
        help="question-first lets short texts share the question.  [default: document-first]",
    ),
    setting_options,
    click.option("--pdf", type=click.Choice(["text", "images"]), help="How to read a PDF.  [default: text]"),
    click.option("--evidence", type=COUNT, metavar="K", help="Also store the K sentences that best support an answer."),
    click.option("--pass1-logits", is_flag=True, default=None, help="Save a two-pass model's logits of pass 1."),
    click.option("--tap-layers", type=layer_numbers, metavar="I,J,...", help="Save these layers' states, from 0."),
    click.option(
        "--tap-norm",
        type=click.Choice(["final", "none"]),
        is_flag=False,
        flag_value="final",
        help="Whether they pass through the model's final norm.  [default: final]",
    ),
)

loading_options = stacked(
    click.option(
        "--precision",
        type=click.Choice(["auto", "fp32", "bf16", "fp16", "int8", "int8-dynamic"]),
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
    devices_option,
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

engine_options = stacked(
    loading_options,
    click.option(
        "--max-batch", type=COUNT, metavar="N", help="The most sequences to run at once.  [default: by device]"
    ),
    click.option(
        "--speculate",
        type=click.Choice(["ngram", "mtp", "medusa", "eagle3", "draft"]),
        help="Guess tokens ahead while few sequences run. It changes no answer.",
    ),
    click.option("--draft", metavar="PATH|NAME", help="The drafter's weights."),
    click.option(
        "--draft-tokens", type=click.IntRange(1, 256), metavar="N", help="Always guess N.  [default: what pays]"
    ),
    click.option("--speculation-trace", type=PATH, help="Append a JSON line to this file for each draft."),
    click.option("--kv-stats", type=PATH, help="Prune generations' caches, by these statistics. It is lossy."),
    click.option("--kv-budget", type=COUNT, metavar="N", help="Tokens to keep, with the prompt.  [default: 2048]"),
    click.option(
        "--kv-window", type=COUNT, metavar="N", help="Newest tokens that stay.  [default: 128, or budget / 4]"
    ),
)

run_options = stacked(
    engine_options,
    workers_option,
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
uncalibrated_option = click.option("--uncalibrated", is_flag=True, help="Leave out the stored calibration.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print a summary object on standard output.")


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
