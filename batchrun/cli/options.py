"""Makes click's options from the table of settings."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import click

from batchrun.core.errors import Refusal
from batchrun.core.settings.option import OPTIONS, Option
from batchrun.core.settings.table import DEFAULT_MODEL, options_in
from batchrun.core.shards import MAX_SHARDS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)
PROMPTS = ("input", "model_files", "request", "states")  # The groups that decide a job's prompts.
RUNNING = (*PROMPTS, "loading", "engine", "run")
_TYPES = {Path: PATH, tuple[Path, ...]: PATH, int: int, float: float}


def stacked(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def flags(*groups: str) -> Decorator:
    """One that is not given has the value None, so that the job can tell."""
    return stacked(*map(_flag, options_in(*groups)))


def _flag(option: Option, **overrides: Any) -> Decorator:
    kind = get_args(option.type)[0] if get_origin(option.type) is Annotated else option.type
    default = f"{option.default:g}" if type(option.default) is float else option.default
    settings: dict[str, Any] = {
        "type": click.Choice(get_args(kind)) if get_origin(kind) is Literal else option.parse or _TYPES.get(kind, str),
        "metavar": option.metavar or {int: "N", float: "NUMBER"}.get(kind),
        "help": option.help + f"  [default: {default}]" * bool(default),
        "multiple": option.is_repeatable,
    }
    if option.is_switch:
        settings = {"is_flag": True, "default": None, "help": option.help}
    elif option.bare:
        settings |= {"is_flag": False, "flag_value": option.bare, "metavar": option.metavar and f"[{option.metavar}]"}
    if option.name in ("document_field", "questions"):  # Users repeat these to give several.
        settings |= {"multiple": True, "callback": _only_one}
    return click.option(option.flag, option.name, **settings | overrides)


def _only_one(context: click.Context, option: click.Parameter, names: tuple[Any, ...]) -> Any:
    if len(set(names)) > 1 and option.name == "questions":
        raise Refusal("--questions takes one file; put all the questions in it")
    if len(set(names)) > 1:
        template = " ".join(f"{{{{ {name} }}}}" for name in names)
        raise Refusal(f'--document-field takes one column; for several, a task (--task) takes document: "{template}"')
    return names[-1] if names else None


def model_option(help: str) -> Decorator:
    """What --model is for differs among the commands."""
    return _flag(OPTIONS["model"], help=help)


default_model_option = model_option(f"{OPTIONS['model'].help}  [default: $BATCHRUN_MODEL, else {DEFAULT_MODEL}]")
shards_option = click.option(
    "--shards", type=click.IntRange(1, MAX_SHARDS), metavar="N", help="The number of shards.  [default: as last time]"
)
uncalibrated_option = click.option("--uncalibrated", is_flag=True, help="Leave out the calibration and batch priors.")
gold_options = stacked(
    click.option(
        "--gold",
        multiple=True,
        metavar="[QUESTION=]FIELD",
        help="The field with the right answers. May be repeated.  [default: the question's id, answer or label]",
    ),
    click.option(
        "--gold-as",
        type=click.Choice(["text", "letter", "index", "number"]),
        help="How a gold value names an option. index counts from 0, number from 1.  [default: what fits]",
    ),
    click.option("--gold-file", type=PATH, multiple=True, help="More gold values by id, such as a finished review."),
)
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
