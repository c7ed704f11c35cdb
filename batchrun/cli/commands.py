"""The commands around a run."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import folder_of, gold_of, job_as_last_time, show
from batchrun.core.errors import JobError, Refusal
from batchrun.core.remote import is_remote
from batchrun.core.settings.option import OPTIONS
from batchrun.jobs.command_line import blank_job, job_from
from batchrun.jobs.console import say

ERROR_ROWS_STATUS = 3


@click.command()
@options.default_model_option
@options.flags(*options.PROMPTS, "limit", "sample", "allow_errors")
def render(**flags: Any) -> int:
    """Prints the exact prompts, one JSON line per request."""
    job = job_from(flags)
    from batchrun.jobs.render import render_job

    status = 0
    for rendered in render_job(job):
        if isinstance(rendered, str):
            say(f"error row: {rendered}")
            status = 0 if job.allow_errors else ERROR_ROWS_STATUS
        else:
            click.echo(json.dumps(rendered))
    return status


@click.command()
@options.model_option(help="Also find over-long rows and the token cost, with this model's tokenizer.")
@options.flags(*options.PROMPTS, "allow_errors")
@options.json_option
def check(as_json: bool, **flags: Any) -> int:
    """Lists every bad row and repeated id. Exits with 3 for bad rows, and 2 for repeated ids."""
    job = job_from(flags)
    if flags["model"] is None and (flags["max_length"] or flags["revision"]):
        raise Refusal("--max-length and --revision need --model")
    from batchrun.jobs.check import check_job, report_lines

    report = check_job(job, with_model=flags["model"] is not None)
    show(report, report_lines(report), as_json)
    if report["repeated_ids"]:
        return Refusal.exit_status
    return ERROR_ROWS_STATUS if report["errors"] and not job.allow_errors else 0


@click.command()
@options.model_option(help="Count rows of any other model as stale.  [default: the latest run's]")
@options.flags(*options.PROMPTS, "shard_by")
@options.shards_option
@options.json_option
def status(as_json: bool, shards: int | None, **flags: Any) -> int:
    """Shows how far each shard is, and how to finish. What is not given is as in the latest run."""
    from batchrun.jobs.status import job_status, status_lines

    found = job_status(job_as_last_time(flags), shards, with_model=bool(flags["model"] or flags["prompt_format"]))
    show(found, status_lines(found), as_json)
    return 0


@click.command()
@options.flags("manifest", "output", "task")
@click.option("--to", "target", type=options.PATH, help="The file to write.  [default: standard output]")
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["parquet", "jsonl", "csv", "xlsx", "arrow", "openai"]),
    help="[default: from the file's name, else jsonl]",
)
@click.option("--manifest-order", is_flag=True, help="Order the rows as the manifest does.")
@click.option("--wide", is_flag=True, help="One row per input row: its columns, and each question's label.")
@click.option("--overlay", type=options.PATH, metavar="DIR", help="Another output, whose answers replace these.")
@click.option(
    "--review", type=options.COUNT, metavar="N", help="As --wide, but the N rows most worth a person's label."
)
@options.gold_options
@options.uncalibrated_option
@options.json_option
def export(
    target: Path | None,
    file_format: str | None,
    manifest_order: bool,
    wide: bool,
    overlay: Path | None,
    review: int | None,
    uncalibrated: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Writes the current rows to one file."""
    if as_json and target is None:
        raise Refusal("--json needs --to FILE, since the rows would go to standard output too")
    from batchrun.jobs.targets import refuse_gold_file
    from batchrun.results.export import Shape, export_results

    if target is not None:
        refuse_gold_file(target, flags["gold_file"])
    if (gold := gold_of(flags)).is_named and not review:
        raise Refusal("--gold and --gold-file say which rows need no review, so they need --review")
    wide = wide or bool(review)
    shape = Shape(wide, not uncalibrated, folder_of({"output": overlay}) if overlay else None, review, gold)
    job = job_as_last_time(flags) if manifest_order or wide or file_format == "openai" else None
    if job and not (manifest_order or wide) and not all(path.exists() or is_remote(path) for path in job.manifest):
        job = None  # OpenAI's form keeps the input's order where it can, but does not need it.
    rows = export_results(folder_of(flags), target, file_format, job, shape)
    say(f"exported {rows:,} rows")
    show({"rows": rows, "file": str(target)}, [], as_json)
    return 0


@click.command()
@options.flags("manifest", "output")
@options.json_option
def compact(as_json: bool, **flags: Any) -> int:
    """Merges the results into few large files. If it is stopped, run it again."""
    from batchrun.io.compact import compact
    from batchrun.jobs.records import live_runs

    folder = folder_of(flags)
    folder.require()
    for run in live_runs(folder):
        raise Refusal(
            f"process {run.pid} on {run.host} seems to be writing to {folder.path}; compact when it has ended"
        )
    counts = compact(folder)
    say("{rows:,} rows in {files_before:,} files are now in {files_after:,}".format(**counts))
    show(counts, [], as_json)
    return 0


@click.command(context_settings={"ignore_unknown_options": True})
@options.default_model_option
@options.flags(*options.RUNNING)
@options.shards_option
@click.option("--max-running", type=options.COUNT, metavar="N", help="The most shards to run at once.")
@click.option(
    "--max-requeues", type=click.IntRange(min=0), default=10, metavar="N", help="At the time limit.  [default: 10]"
)
@click.option("--dry-run", is_flag=True, help="Print the script, and submit nothing.")
@options.json_option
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
    """Submits the unfinished shards to SLURM. Options after `--` go to sbatch."""
    from batchrun.jobs.records import Submission, last_job, split_in_use
    from batchrun.jobs.slurm.submit import submit

    last = None if flags["task"] or flags["questions"] else last_job(folder_of(flags), flags)
    if last and (last.task or not flags["manifest"]):  # What was for that run alone does not carry over.
        once = {name: flags[name] or OPTIONS[name].default for name in ("limit", "sample", "retry_errors", "prune")}
        job = replace(last, shard=None, only_reads=False, **once)
    else:
        job = job_from(flags)
    shards = shards or split_in_use(folder_of(flags))
    if shards is None:
        raise Refusal("give --shards N: the number of array tasks to split the job into")
    submission = Submission(
        job=job, shards=shards, sbatch_options=[*sbatch_options], max_requeues=max_requeues, max_running=max_running
    )
    done = submit(submission, dry_run)
    if as_json:
        click.echo(json.dumps({"job_id": done.slurm_job_id, "shards": done.shards, "script": done.script}))
    elif dry_run and done.script:
        click.echo(done.script, nl=False)
    return 0


@click.command()
@options.model_option(help="Also load this model, and say how much cache it leaves room for.")
@options.flags("model_files", "loading", "engine", "workers")
@options.json_option
def doctor(as_json: bool, **flags: Any) -> int:
    """Reports the devices, kernels, self-check and memory. Exits with 1 if something is wrong."""
    from batchrun.jobs.doctor import examine, finding_lines

    report = examine(job_from(flags, blank_job()), with_model=flags["model"] is not None)
    show(report, finding_lines(report), as_json)
    return JobError.exit_status if report["problems"] else 0


@click.command()
@click.argument("prompt", required=False)
@options.default_model_option
@click.option("--document", type=options.PATH, help="A file that PROMPT is a question about.")
@click.option("--choice", "choices", multiple=True, help="An option, which makes it a decision. Give at least two.")
@click.option("--echo", is_flag=True, help="Print the prompt first, as the model reads it.")
@click.option("--show-special", is_flag=True, help="Print special tokens too, and any thought.")
@options.flags("model_files", "request", "loading", "engine")
@options.json_option
def ask(
    prompt: str | None,
    document: Path | None,
    choices: tuple[str, ...],
    echo: bool,
    show_special: bool,
    as_json: bool,
    **flags: Any,
) -> int:
    """Streams the answer to PROMPT, or to standard input if that is -. Without one, it holds a chat."""
    job = job_from(flags, blank_job())
    from batchrun.cli.chat import Display, ask

    display = Display(as_json, echo, show_special)
    return ERROR_ROWS_STATUS if ask(job, prompt, document, list(choices), display, bool(flags["preset"])) else 0


@click.command()
@options.flags("manifest", "encoding", "columns", "table")
def init(**flags: Any) -> int:
    """Prints a task file, guessed from the manifest's columns."""
    job = job_from(flags)
    from batchrun.jobs.init import guessed_task

    click.echo(guessed_task(job), nl=False)
    return 0


ALL = [init, ask, render, check, status, export, compact, submit, doctor]
