"""Lays out `--help`: the commands first, then the common flags, then the other flags under their headings."""

from typing import TYPE_CHECKING, Any

import click

from batchrun.core.settings.option import Heading

if TYPE_CHECKING:
    from click.types import OptionHelpExtra

_FLAG_COLUMN_WIDTH = 26  # A longer flag gets a line to itself.


class Flag(click.Option):
    """A click option that knows its section of the help, and how to describe its default."""

    def __init__(
        self, *args: Any, heading: Heading = Heading.COMMON, default_text: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading
        self.default_text = default_text

    def get_help_extra(self, ctx: click.Context) -> "OptionHelpExtra":
        """Return what click prints in brackets after the flag's description."""
        if self.required:
            return {"required": "required"}
        if self.default_text:
            return {"default": self.default_text}
        return {}


class Command(click.Command):
    """A command whose help lists the `Heading.COMMON` flags first, as "Options", and then the other sections."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, rows in _rows_by_heading(self, ctx).items():
            title = "Options" if heading is Heading.COMMON else heading
            _write_section(formatter, title, rows)


class Group(click.Group):
    """A command with subcommands, whose help lists them before its flags."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the commands' names in the order in which they were added. By default, click sorts them."""
        return list(self.commands)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        for heading, rows in _rows_by_heading(self, ctx).items():
            _write_section(formatter, heading, rows)


def _rows_by_heading(command: click.Command, context: click.Context) -> dict[Heading, list[tuple[str, str]]]:
    """Group the (usage, description) rows of a command's flags by heading, leaving out empty headings."""
    sections: dict[Heading, list[tuple[str, str]]] = {heading: [] for heading in Heading}
    for parameter in command.get_params(context):
        if not isinstance(parameter, click.Option):
            continue
        row = parameter.get_help_record(context)
        if row:
            heading = parameter.heading if isinstance(parameter, Flag) else Heading.COMMON
            sections[heading].append(row)
    return {heading: rows for heading, rows in sections.items() if rows}


def _write_section(formatter: click.HelpFormatter, title: str, rows: list[tuple[str, str]]) -> None:
    with formatter.section(title):
        formatter.write_dl(rows, col_max=_FLAG_COLUMN_WIDTH)
