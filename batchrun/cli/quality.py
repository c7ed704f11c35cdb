"""The commands that judge stored results. None of them loads a model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import folder_of, gold_of, show
from batchrun.jobs.console import say

_SHARE = click.FloatRange(0, 1, min_open=True, max_open=True)
_COMPARE = click.option(
    "--compare", type=options.PATH, metavar="DIR", help="Another output, to compare on the same rows."
)
skip_unmatched_option = click.option(
    "--skip-unmatched", is_flag=True, help="Leave out the rows whose gold value names no option."
)


def _judging(command: Callable[..., int]) -> click.Command:
    flags = options.flags("manifest", "output", "task")
    return click.command()(
        options.stacked(flags, options.gold_options, skip_unmatched_option, options.json_option)(command)
    )


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in ("manifest", "task")}


@_judging
@_COMPARE
@click.option("--by", metavar="COLUMN", help="Also give the figures for each value of this column.")
def evaluate(compare: Path | None, by: str | None, skip_unmatched: bool, as_json: bool, **flags: Any) -> int:
    """Measures the answers against a gold field."""
    from batchrun.quality.evaluation import evaluation_lines
    from batchrun.results.judging import evaluate_output

    other = folder_of({"output": compare}) if compare else None
    figures = evaluate_output(folder_of(flags), _given(flags), gold_of(flags), other, by, skip_unmatched)
    show(figures, evaluation_lines(figures), as_json)
    return 0


@_judging
@click.option(
    "--precision",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.9,
    metavar="SHARE",
    help="How many of the rows that are not marked for review should be right.  [default: 0.9]",
)
@click.option("--confidence", type=_SHARE, default=0.95, metavar="SHARE", help="That it holds.  [default: 0.95]")
@click.option("--held-out", type=_SHARE, default=0.5, metavar="SHARE", help="Gold rows to test on.  [default: 0.5]")
def calibrate(
    precision: float, confidence: float, held_out: float, skip_unmatched: bool, as_json: bool, **flags: Any
) -> int:
    """Fits a temperature and a review threshold for each question, for export and report to apply."""
    import msgspec

    from batchrun.quality.calibration import calibration_lines
    from batchrun.results.judging import calibrate_output

    fitted = calibrate_output(
        folder_of(flags), _given(flags), gold_of(flags), precision, held_out, confidence, skip_unmatched
    )
    facts = msgspec.to_builtins(fitted)
    for fit in facts["fits"]:
        del fit["witnesses"]
    show(facts, calibration_lines(fitted), as_json)
    return 0


@_judging
@click.option("--to", "target", type=options.PATH, help="The page to write.  [default: <output>.html]")
@_COMPARE
@options.uncalibrated_option
def report(
    target: Path | None, compare: Path | None, uncalibrated: bool, skip_unmatched: bool, as_json: bool, **flags: Any
) -> int:
    """Writes one self-contained HTML page about the results."""
    from batchrun.results.judging import write_report

    folder = folder_of(flags)
    target = target or Path(f"{folder.path if folder.path.name else folder.path.absolute()}.html")
    other = folder_of({"output": compare}) if compare else None
    write_report(folder, _given(flags), gold_of(flags), other, target, not uncalibrated, skip_unmatched)
    say(f"the report is {target}")
    show({"file": str(target)}, [], as_json)
    return 0


ALL = [evaluate, calibrate, report]
