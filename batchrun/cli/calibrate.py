"""`batchrun calibrate`, which calibrates stored probabilities against known right ("gold") answers.

It loads no model.
"""

from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import input_flags, output_folder, pop_gold, print_result
from batchrun.cli.help import Command

_STRICTLY_BETWEEN_0_AND_1 = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command(cls=Command)
@options.settings("manifest", "output", "task")
@options.gold
@options.skip_unmatched
@options.flag(
    "--precision",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.9,
    metavar="FRACTION",
    help="How many of the rows that are not marked for review should be right.",
)
@options.flag(
    "--confidence",
    type=_STRICTLY_BETWEEN_0_AND_1,
    default=0.95,
    metavar="FRACTION",
    help="The confidence with which that precision should hold.",
)
@options.flag(
    "--held-out",
    type=_STRICTLY_BETWEEN_0_AND_1,
    default=0.5,
    metavar="FRACTION",
    help="How many of the gold rows to test on.",
)
@options.as_json
def calibrate(
    precision: float, confidence: float, held_out: float, skip_unmatched: bool, as_json: bool, **flags: Any
) -> int:
    """Fit each question's temperature and review threshold.

    `export` and `report` then apply them.
    """
    import msgspec

    from batchrun.quality.calibration import calibration_lines
    from batchrun.results.grading import calibrate_output

    folder = output_folder(flags)
    gold = pop_gold(flags)
    calibration = calibrate_output(
        folder,
        input_flags(flags),
        gold,
        precision=precision,
        held_out=held_out,
        confidence=confidence,
        skips_unmatched=skip_unmatched,
    )
    summary = msgspec.to_builtins(calibration)
    # "Witnesses" are sample rows, stored to detect later that a calibration is out of date. They are not printed.
    for fit in summary["fits"]:
        del fit["witnesses"]
    print_result(summary, calibration_lines(calibration), as_json)
    return 0
