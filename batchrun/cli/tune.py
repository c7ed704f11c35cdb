"""`batchrun tune`, which searches for the best strategy for each of a task's decisions (multiple-choice questions).

A strategy is a way of asking and scoring the question. Strategies are compared on rows with known ("gold") answers.
"""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import pop_gold, print_result
from batchrun.cli.help import Command
from batchrun.core.settings.table import DEFAULT_ENCODER
from batchrun.jobs.command_line import job_from


@click.command(cls=Command)
@options.settings("model", "manifest", "task", "encoding", "columns", "table", "model_files", "loading")
@options.target_file("The task file to write.", required=True)
@options.gold
@options.skip_unmatched
@options.flag(
    "--max-cost",
    type=click.FloatRange(min=1),
    default=5,
    metavar="TIMES",
    help="Skip strategies that take more tokens than this many times the task's own.",
)
@options.flag(
    "--encoder",
    metavar="NAME|PATH|none",
    default_text=f"$BATCHRUN_ENCODER, else {DEFAULT_ENCODER}",
    help="The embedding model to try a linear probe on.",
)
@options.as_json
def tune(target: Path, max_cost: float, encoder: str | None, skip_unmatched: bool, as_json: bool, **flags: Any) -> int:
    """Find the best strategy for each of a task's decisions.

    It tries the strategies on gold rows, and writes a task with the best.
    """
    gold_files = flags["gold_file"]  # Read this first, because `pop_gold` removes it.
    gold = pop_gold(flags, make_job=job_from)
    job = job_from(flags)
    import msgspec

    from batchrun.quality.tuning import tuning_lines
    from batchrun.training.tune.tuner import tune_task

    tuning = tune_task(
        job, gold, target, max_cost=max_cost, gold_files=gold_files, skips_unmatched=skip_unmatched, encoder=encoder
    )
    lines = [*tuning_lines(tuning), f"Run it with --task {target}"]
    summary = msgspec.to_builtins(tuning)
    for question in summary["questions"]:
        del question["held_out"]  # These predictions are only for `calibrate`, which reads them from their file.
    print_result(summary, lines, as_json)
    return 0
