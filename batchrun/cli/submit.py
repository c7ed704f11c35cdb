"""`batchrun submit`, which runs a job as a SLURM array."""

import json
from dataclasses import replace
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import output_folder
from batchrun.cli.help import Command
from batchrun.core.errors import Refusal
from batchrun.core.settings.option import OPTIONS
from batchrun.jobs.command_line import job_from
from batchrun.jobs.job import Job

# These settings apply to a single run, so a submission does not inherit them from the previous run.
_ONE_RUN_SETTINGS = ("limit", "sample", "retry_errors", "prune")


@click.command(cls=Command, context_settings={"ignore_unknown_options": True})
@options.shards
@options.flag("--max-running", type=options.COUNT, metavar="N", help="The most shards to run at once.")
@options.flag(
    "--max-requeues",
    type=click.IntRange(min=0),
    default=10,
    metavar="N",
    help="The most times to requeue a shard at its time limit.",
)
@options.flag("--dry-run", is_flag=True, help="Print the script, and submit nothing.")
@options.settings("model", *options.RUN_GROUPS)
@options.as_json
@click.argument("sbatch_options", nargs=-1, type=click.UNPROCESSED)
def submit(
    shards: int | None,
    max_running: int | None,
    max_requeues: int,
    dry_run: bool,
    as_json: bool,
    sbatch_options: tuple[str, ...],
    **flags: Any,
) -> int:
    """Submit the unfinished shards to SLURM.

    Options after `--` go to sbatch.
    """
    from batchrun.jobs.records import Submission, latest_shard_count
    from batchrun.jobs.slurm.submit import submit as submit_to_slurm

    job = _job_to_submit(flags)
    # Default to the shard count of the last run or submission.
    shards = shards or latest_shard_count(output_folder(flags))
    if shards is None:
        raise Refusal("give --shards N: the number of array tasks to split the job into")
    submission = Submission(
        job=job,
        shards=shards,
        sbatch_options=list(sbatch_options),
        max_requeues=max_requeues,
        max_running=max_running,
    )
    submitted = submit_to_slurm(submission, dry_run)
    if as_json:
        summary = {"job_id": submitted.slurm_job_id, "shards": submitted.shards, "script": submitted.script}
        click.echo(json.dumps(summary))
    elif dry_run and submitted.script:
        click.echo(submitted.script, nl=False)
    return 0


def _job_to_submit(flags: dict[str, Any]) -> Job:
    """Build the job from the flags if they fully describe one. Otherwise apply them on top of the last run's job."""
    from batchrun.jobs.records import last_job

    if flags["task"] or flags["questions"]:
        return job_from(flags)
    latest = last_job(output_folder(flags), flags)
    # --manifest fully describes a job, unless the last run needed a task file to turn its rows into requests.
    if latest is None or (flags["manifest"] and not latest.task):
        return job_from(flags)
    for_this_run = {name: flags[name] or OPTIONS[name].default for name in _ONE_RUN_SETTINGS}
    # `last_job` returns a read-only job, possibly for a single shard. This one is to be run, and covers all shards.
    return replace(latest, shard=None, only_reads=False, **for_this_run)
