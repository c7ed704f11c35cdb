"""`batchrun estimate`, which gives each label's share of a table with an interval. It loads no model."""

from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import input_flags, output_folder, pop_gold, print_result
from batchrun.cli.help import Command


@click.command(cls=Command)
@options.settings("manifest", "output", "task")
@options.gold
@options.skip_unmatched
@options.flag("--by", metavar="COLUMN", help="Also give the estimates for each value of this column.")
@options.as_json
def estimate(by: str | None, skip_unmatched: bool, as_json: bool, **flags: Any) -> int:
    """Estimate each label's share, corrected by the gold rows."""
    from batchrun.quality.estimate_lines import estimate_lines
    from batchrun.results.estimating import estimate_output

    folder = output_folder(flags)
    gold = pop_gold(flags)
    estimates = estimate_output(folder, input_flags(flags), gold, by, skips_unmatched=skip_unmatched)
    print_result(estimates, estimate_lines(estimates), as_json)
    return 0
