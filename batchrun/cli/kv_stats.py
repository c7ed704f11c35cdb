"""`batchrun kv-stats`, which collects the statistics of a model's attention queries that KV cache pruning needs."""

from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import print_result
from batchrun.cli.help import Command
from batchrun.jobs.command_line import job_from


@click.command("kv-stats", cls=Command)
@options.target_file("The statistics file to write.", required=True)
@options.training_tokens(default=20_000)
@options.settings("model", *options.PROMPT_GROUPS, "loading")
@options.as_json
def kv_stats(target: Path, tokens: int, as_json: bool, **flags: Any) -> int:
    """Measure the statistics for KV cache pruning.

    They describe the model's attention queries on a manifest's prompts. --kv-stats takes the file.
    """
    job = job_from(flags)
    from batchrun.training.fitting import write_kv_statistics

    summary = write_kv_statistics(job, target, most_tokens=tokens)
    line = f"Measured on {summary['tokens']:,} tokens. Use it with --kv-stats {target}"
    print_result(summary, [line], as_json)
    return 0
