"""`batchrun report`, which describes stored results in an HTML page. It loads no model."""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import input_flags, other_output_folder, output_folder, pop_gold, print_result
from batchrun.cli.help import Command
from batchrun.jobs.console import say


@click.command(cls=Command)
@options.settings("manifest", "output", "task")
@options.target_file("The page to write.", default_text="<output>.html")
@options.gold
@options.skip_unmatched
@options.extract
@options.compare
@options.uncalibrated
@options.as_json
def report(
    target: Path | None,
    compare: Path | None,
    extract: str | None,
    uncalibrated: bool,
    skip_unmatched: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Write one self-contained HTML page about the results."""
    from batchrun.results.report import write_report

    folder = output_folder(flags)
    target = target or _page_beside(folder.path)
    other = other_output_folder(compare)
    gold = pop_gold(flags)
    write_report(
        folder,
        input_flags(flags),
        gold,
        other,
        target,
        is_calibrated=not uncalibrated,
        skips_unmatched=skip_unmatched,
        extract=extract,
    )
    say(f"the report is {target}")
    print_result({"file": str(target)}, [], as_json)
    return 0


def _page_beside(output: Path) -> Path:
    """Return the default path of the report: `<output folder>.html`, next to the folder."""
    if not output.name:  # Path(".") has an empty name, so use the directory's real one.
        output = output.absolute()
    return Path(f"{output}.html")
