"""Decorators that declare command-line flags.

`settings` generates flags from the job settings in `core/settings/table.py`. The rest are other flags that several
commands share.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from batchrun.cli.help import Flag
from batchrun.core.errors import Refusal
from batchrun.core.extraction import checked_rule
from batchrun.core.settings.option import OPTIONS, Option
from batchrun.core.settings.table import options_in
from batchrun.core.shards import MAX_SHARDS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path, readable=False)
COUNT = click.IntRange(min=1)
# The groups of settings that affect a job's prompts, and the groups needed to run it. `options_in` describes each.
PROMPT_GROUPS = ("input", "model_files", "request", "states")
RUN_GROUPS = (*PROMPT_GROUPS, "loading", "engine", "run")
_CLICK_TYPES = {Path: PATH, tuple[Path, ...]: PATH, int: int, float: float}
_METAVARS = {int: "N", float: "NUMBER"}


def flag(*declarations: str, **attributes: Any) -> Decorator:
    """Declare a flag, as `click.option` does. The help shows its `default_text`, or else its default."""
    default = attributes.get("default")
    if default is not None:
        attributes.setdefault("default_text", str(default))
    return click.option(*declarations, cls=Flag, **attributes)


def settings(*groups: str) -> Decorator:
    """Declare a flag for each setting in these groups. A single setting's name is also accepted as a group.

    The flags have no click default, so that the job can tell an omitted flag from one set to its default value.
    """
    return _stacked(*(_setting_flag(option) for option in options_in(*groups)))


def model(help: str, default_text: str | None = None) -> Decorator:
    """Declare --model with custom help, for commands such as `check` that do not fall back on the default model."""
    return _setting_flag(OPTIONS["model"], help=help, default_text=default_text)


def target_file(help: str, **attributes: Any) -> Decorator:
    """Declare --to, the file that a command writes."""
    return flag("--to", "target", type=PATH, help=help, **attributes)


def training_tokens(default: int) -> Decorator:
    """Declare --tokens, the approximate limit on the number of tokens that a command trains on."""
    return flag(
        "--tokens",
        type=COUNT,
        default=default,
        default_text=f"{default:,}",
        metavar="N",
        help="About the most tokens to learn from.",
    )


def _stacked(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, as if they were stacked above a function in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _setting_flag(option: Option, **overrides: Any) -> Decorator:
    """Declare the flag of one setting. `overrides` replace the keyword arguments passed to `flag`."""
    attributes: dict[str, Any] = {"help": option.help, "heading": option.heading, "default_text": option.shown_default}
    if option.is_switch:
        attributes.update(is_flag=True, default=None)
    else:
        attributes.update(_value_attributes(option))
    return flag(option.flag, option.name, **(attributes | overrides))


def _value_attributes(option: Option) -> dict[str, Any]:
    """Return the keywords of `click.option` for a setting whose flag takes a value."""
    attributes: dict[str, Any] = {
        "type": _click_type(option),
        "metavar": option.metavar or _METAVARS.get(option.unbounded_type),
        "multiple": option.is_repeatable,
    }
    if option.bare:  # The flag's value is optional, and `option.bare` is used when it is omitted.
        metavar = f"[{option.metavar}]" if option.metavar else None
        attributes.update(is_flag=False, flag_value=option.bare, metavar=metavar)
    # These two take one value, but users try repeating them. click would silently keep the last, so collect all the
    # values and let a callback reject more than one.
    if option.name == "questions":
        attributes.update(multiple=True, callback=_one_questions_file)
    elif option.name == "document_field":
        attributes.update(multiple=True, callback=_one_document_field)
    return attributes


def _click_type(option: Option) -> Any:
    """Return the click type or function that parses the flag's value. Bounds are checked when the job is built."""
    value_type = option.unbounded_type
    if get_origin(value_type) is Literal:
        return click.Choice(get_args(value_type))
    return option.parse or _CLICK_TYPES.get(value_type, str)


def _one_questions_file(context: click.Context, parameter: click.Parameter, paths: tuple[Path, ...]) -> Path | None:
    if len(set(paths)) > 1:
        raise Refusal("--questions takes one file; put all the questions in it")
    return paths[-1] if paths else None


def _one_document_field(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> str | None:
    if len(set(names)) > 1:
        template = " ".join("{{ " + name + " }}" for name in names)
        raise Refusal(f'--document-field takes one column; for several, a task (--task) takes document: "{template}"')
    return names[-1] if names else None


as_json = flag("--json", "as_json", is_flag=True, help="Print a summary object on standard output.")
shards = flag(
    "--shards",
    type=click.IntRange(1, MAX_SHARDS),
    metavar="N",
    help="The number of shards.",
    default_text="as last time",
)
compare = flag("--compare", type=PATH, metavar="DIR", help="Another output, to compare on the same rows.")
uncalibrated = flag("--uncalibrated", is_flag=True, help="Leave out the calibration and batch priors.")
extract = flag(
    "--extract",
    type=checked_rule,
    metavar="number|boxed|none|PATTERN",
    help="How to take the answer out of each generated text.",
    default_text="the task's, else number if the gold values are numbers",
)
skip_unmatched = flag("--skip-unmatched", is_flag=True, help="Leave out the rows whose gold value names no option.")
# These three flags say where the known right ("gold") answers are. `common.pop_gold` reads them.
gold = _stacked(
    flag(
        "--gold",
        multiple=True,
        metavar="[QUESTION=]FIELD",
        help="The field with the right answers. May be repeated.",
        default_text="the question's id, answer or label",
    ),
    flag(
        "--gold-as",
        type=click.Choice(["text", "letter", "index", "number"]),
        help="How a gold value names an option. index counts from 0, number from 1.",
        default_text="what fits",
    ),
    flag("--gold-file", type=PATH, multiple=True, help="More gold values by id or by text, such as a finished review."),
)


def with_each_manifest_flagged(arguments: list[str]) -> list[str]:
    """Return the arguments with `--manifest a b` written as `--manifest a --manifest b`.

    A shell turns `--manifest part-*` into several values, and click takes only one for each flag.
    """
    flagged: list[str] = []
    for position, argument in enumerate(arguments):
        if argument == "--":
            return flagged + arguments[position:]
        follows_a_manifest = len(flagged) >= 2 and flagged[-2] == "--manifest"
        if follows_a_manifest and not argument.startswith("-") and os.path.isfile(argument):
            flagged.append("--manifest")
        flagged.append(argument)
    return flagged
