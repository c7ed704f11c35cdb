"""Regenerates docs/reference/flags.md from the table of settings (OPTIONS) and the flags specific to each command.

Usage: .venv/bin/python scripts/flags_reference.py
"""

import re
from pathlib import Path

import click

from batchrun.cli.help import Flag
from batchrun.cli.main import batchrun
from batchrun.core.settings.option import OPTIONS, Heading, Option

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "flags.md"
_CONTEXT = click.Context(batchrun)
# These settings have no key in a task file: --task itself, and the settings that cannot be combined with it.
_NOT_IN_A_TASK = ("task", *OPTIONS["task"].conflicts)
_INTRODUCTION = """\
<!-- Written by scripts/flags_reference.py. Change batchrun/core/settings/table.py or batchrun/cli/, and run it. -->

# Flags

The settings of a run come first, under the headings of `batchrun --help`. [Each command's flags](#commands) follow.

- **Name** is the setting's key in a task file, and its keyword in Python, as in `batchrun.run(..., max_tokens=20)`.
- **In a record** says whether a manifest's field of that name gives the setting for its own record.
- A setting without a **default** is absent or switched off until it is given.
"""


def page() -> str:
    """Return the text that the page should have."""
    blocks = [_INTRODUCTION.strip()]
    for heading in Heading:
        blocks += _settings_section(heading)
    blocks.append("## Commands")
    blocks.append("`batchrun` without a command runs a job. It takes all of the settings above, and:")
    blocks.append(_command_specific_flags_table(batchrun))
    for command in batchrun.commands.values():
        blocks += _command_section(command)
    return "\n\n".join(blocks) + "\n"


def _settings_section(heading: Heading) -> list[str]:
    """Return the title and the table of the settings under one heading."""
    rows = []
    for flag in _flags_of(batchrun):
        if flag.heading is heading and _is_standard_setting(flag):
            rows.append(_setting_row(flag, OPTIONS[flag.name]))
    return [f"## {heading}", _table(["Flag", "Name", "In a record", "Default", "Meaning"], rows)]


def _setting_row(flag: Flag, option: Option) -> list[str]:
    name = f"`{option.name}`"
    if option.name in _NOT_IN_A_TASK:
        name += " (Python only)"
    meaning = option.help
    if option.needs:
        meaning += f" Needs {OPTIONS[option.needs].flag}."
    if option.conflicts:
        meaning += f" Not with {' or '.join(OPTIONS[other].flag for other in option.conflicts)}."
    in_a_record = "yes" if option.is_record_field else ""
    return [_usage(flag), name, in_a_record, _markdown(flag.default_text or ""), _markdown(meaning)]


def _command_section(command: click.Command) -> list[str]:
    """Return a command's title and description, a table of the flags specific to it, and the settings it takes."""
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    usage = " ".join(
        ["batchrun", command.name, "[OPTIONS]", *(argument.make_metavar(_CONTEXT) for argument in arguments)]
    )
    description = " ".join(command.help.split())
    blocks = [f"### {command.name}", f"    {usage}", _markdown(description)]
    if not all(_is_standard_setting(flag) for flag in _flags_of(command)):
        blocks.append(_command_specific_flags_table(command))
    blocks.append(f"Settings: {', '.join(_settings_taken(command))}.")
    return blocks


def _command_specific_flags_table(command: click.Command) -> str:
    rows = []
    for flag in _flags_of(command):
        if not _is_standard_setting(flag):
            default = "required" if flag.required else flag.default_text
            rows.append([_usage(flag), _markdown(default or ""), _markdown(flag.help)])
    return _table(["Flag", "Default", "Meaning"], rows)


def _settings_taken(command: click.Command) -> list[str]:
    """List the command's settings as Markdown flags. If it takes every setting under a heading, link to that."""
    taken = {flag.name for flag in _flags_of(command) if _is_standard_setting(flag)}
    single_flags = []
    links = []
    for heading in Heading:
        options = [option for option in OPTIONS.values() if option.heading is heading]
        flags = [f"`{option.flag}`" for option in options if option.name in taken]
        if len(flags) == len(options):
            anchor = heading.lower().replace(" ", "-")
            links.append(f"[{heading}](#{anchor})")
        else:
            single_flags += flags
    return links + single_flags


def _flags_of(command: click.Command) -> list[Flag]:
    return [parameter for parameter in command.params if isinstance(parameter, Flag)]


def _is_standard_setting(flag: Flag) -> bool:
    """Return whether the flag is a setting from OPTIONS, with its usual meaning.

    A command may reuse a setting's name with its own help text, as `calibrate --precision` does.
    """
    return flag.name in OPTIONS and flag.help == OPTIONS[flag.name].help


def _usage(flag: Flag) -> str:
    """Return the flag with its value, as in `--max-tokens N|all`."""
    usage, _ = flag.get_help_record(_CONTEXT)
    return f"`{usage}`"


def _markdown(text: str) -> str:
    """Return a help text as Markdown, with any flags in it formatted as code."""
    escaped = text.replace("<", "&lt;")
    return re.sub(r"--[a-z][a-z0-9-]*", r"`\g<0>`", escaped)


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = []
    for cells in [header, ["---"] * len(header), *rows]:
        escaped = [cell.replace("|", "\\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
