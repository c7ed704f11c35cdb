"""`batchrun evaluate`, which computes metrics from stored results. It loads no model."""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import input_flags, other_output_folder, output_folder, pop_gold, print_result
from batchrun.cli.help import Command


@click.command(cls=Command)
@options.settings("manifest", "output", "task")
@options.gold
@options.skip_unmatched
@options.extract
@options.compare
@options.flag("--by", metavar="COLUMN", help="Also give the metrics for each value of this column.")
@options.as_json
def evaluate(
    compare: Path | None, by: str | None, extract: str | None, skip_unmatched: bool, as_json: bool, **flags: Any
) -> int:
    """Measure the answers against a gold field."""
    from batchrun.quality.evaluation_lines import evaluation_lines
    from batchrun.results.grading import evaluate_output

    other = other_output_folder(compare)
    folder = output_folder(flags)
    gold = pop_gold(flags)
    metrics = evaluate_output(folder, input_flags(flags), gold, other, by, skip_unmatched, extract)
    print_result(metrics, evaluation_lines(metrics), as_json)
    return 0
