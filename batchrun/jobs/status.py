"""Computes what `batchrun status` shows: each shard's progress, and the command to finish the job. It only reads."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.core.shards import WHOLE, Shard, as_ranges
from batchrun.io.folder import DamagedPart, OutputFolder
from batchrun.io.stored import StoredIndex, load_index
from batchrun.jobs import console, records
from batchrun.jobs.command_line import arguments_for, shell_word
from batchrun.jobs.gaps import incomplete_reason
from batchrun.jobs.job import Job
from batchrun.jobs.plan import Plan, plan_as_last_run, plan_for_model
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.model_identity import ModelIdentity
from batchrun.jobs.slurm.tasks import stored_array

_COUNTS = ("requests", "done", "failed", "stale", "missing")
_COLUMN_WIDTH = 11


def job_status(job: Job, num_shards: int | None, with_model: bool) -> dict[str, Any]:
    """Return the job's progress, as `status --json` prints it.

    A stored row is stale if its request or metadata has changed, or if another model produced it. With `with_model`,
    rows are compared with the job's model, whose files are hashed. Otherwise they are compared with the latest run's.
    """
    indexer = Indexer(job)
    folder = indexer.folder
    manifest_index = indexer.index(WHOLE)
    damaged_parts: list[DamagedPart] = []
    stored = load_index(folder, on_damage=damaged_parts.append)
    for damage in damaged_parts:
        console.warn(str(damage))
    if with_model:
        plan = plan_for_model(folder, manifest_index, stored, job, ModelIdentity(job, folder, stored).current_facts())
    else:
        plan = plan_as_last_run(folder, manifest_index, stored, job)

    masks = _masks_of_counts(plan)
    has_replaced_rows = len(stored.replaced) > 0
    num_to_answer = int(plan.needs_answer.sum())
    del plan  # Free its per-request arrays, since `_effect_of_upgrade` may build a second plan.
    # A job that reads another job's results gets a caveat if those results have gaps.
    caveat = incomplete_reason(job, indexer.manifest)
    if job.output_age.is_earlier_format:
        caveat = _effect_of_upgrade(job, folder, stored, num_to_answer) or caveat
    del stored  # Free memory before `shard_indices` allocates another per-request array.

    num_shards = num_shards or records.latest_shard_count(folder) or 1
    shard_indices = manifest_index.shard_indices(num_shards)
    counts_by_shard = {
        name: np.bincount(shard_indices[mask], minlength=num_shards).tolist() for name, mask in masks.items()
    }
    runs = list(records.load(folder, records.RunRecord))
    live_runs = [run for run in runs if run.is_live]
    past_rates = _latest_rates(runs)
    shards = []
    for index in range(num_shards):
        counts = {name: counts_by_shard[name][index] for name in _COUNTS}
        progress = _progress(counts, rate=past_rates.get((index, num_shards), 0.0))
        shards.append({"shard": index, **progress, "running": _is_running(Shard(index, num_shards), live_runs)})

    unfinished_shards = [shard["shard"] for shard in shards if shard["stale"] or shard["missing"]]
    rate = sum(run.rate for run in live_runs)
    if not rate:  # No live rate is known. Assume that all unfinished shards run in parallel, at the mean past rate.
        mean_past_rate = sum(past_rates.values()) / max(len(past_rates), 1)
        rate = mean_past_rate * len(unfinished_shards)
    totals = {name: sum(counts_by_shard[name]) for name in _COUNTS}
    # Old versions of rows are moved aside when a job completes, so any that remain mean that it has not.
    has_work_left = bool(unfinished_shards) or has_replaced_rows
    is_complete = not has_work_left and folder.success.read() is not None
    return {
        **_progress(totals, rate),
        "complete": is_complete,
        "running": len(live_runs),
        "damaged_parts": [damage.part.name for damage in damaged_parts],
        "unfinished_shards": unfinished_shards,
        "unfinished_array": _array_of_shards(folder, unfinished_shards, num_shards),
        "command": None if is_complete else finishing_command(job, folder),
        "caveat": caveat,
        "shards": shards,
    }


def _masks_of_counts(plan: Plan) -> dict[str, np.ndarray]:
    """Return, for each name in `_COUNTS`, a mask of the manifest's requests that count towards it."""
    is_stored = plan.places >= 0
    is_current = ~plan.needs_work
    return {
        "requests": np.ones_like(is_current),
        "done": is_current & ~plan.has_error,
        "failed": is_current & plan.has_error,
        "stale": is_stored & ~is_current,
        "missing": ~is_stored,
    }


def _latest_rates(runs: list[records.RunRecord]) -> dict[tuple[int, int], float]:
    """Return the rate of each shard's latest run that computed anything, keyed by (shard index, shard count)."""
    rates = {}
    for run in runs:
        if run.job.shard and run.computed:
            rates[run.job.shard.index, run.job.shard.count] = run.rate
    return rates


def _is_running(shard: Shard, live_runs: list[records.RunRecord]) -> bool:
    """Return whether a live run overlaps the shard, judging only by the shards' indices and counts."""
    # `basis` is a digest of the manifest's requests. Shards whose digests differ always count as overlapping, and
    # `shard` has none, so clear it.
    live_shards = [replace(run.job.shard, basis="") for run in live_runs if run.job.shard]
    return any(live_shard.overlaps(shard) for live_shard in live_shards)


def _array_of_shards(folder: OutputFolder, shard_indices: list[int], num_shards: int) -> str | None:
    """Return the value of sbatch's --array that runs these shards, or None if the job did not run as such an array."""
    task_ids = stored_array(folder)
    if not task_ids or len(task_ids) != num_shards:
        return None
    return as_ranges([task_ids[index] for index in shard_indices])


def _effect_of_upgrade(job: Job, folder: OutputFolder, stored: StoredIndex, num_to_answer: int) -> str | None:
    """Return a note if this release would refuse an earlier release's job, or compute more of it again.

    The counts do not show this, because they parse the manifest by the rules of the release that wrote the rows.
    """
    job_with_current_rules = replace(job, only_reads=False).with_task(job.task_content)
    try:
        index = Indexer(job_with_current_rules, warn=lambda warning: None).index(WHOLE)
    except Refusal as refusal:
        return f"this release would refuse a further run: {refusal}"
    plan = plan_as_last_run(folder, index, stored, job)
    num_changed = int(plan.needs_answer.sum()) - num_to_answer
    if num_changed <= 0:
        return None
    return f"an earlier release asked {num_changed:,} requests wrongly, so a further run computes them again"


def finishing_command(job: Job, folder: OutputFolder) -> str:
    """Return the command that finishes the job: `batchrun submit` if it was submitted to SLURM, or else a plain run."""
    whole_job = replace(job.with_absolute_paths(), shard=None, limit=None, sample=None, retry_errors=False, prune=False)
    words = arguments_for(whole_job)
    submissions = list(records.load(folder, records.Submission))
    if submissions:
        submission = submissions[-1]
        words = ["submit", *words, f"--shards={submission.shards}", f"--max-requeues={submission.max_requeues}"]
        if submission.max_running:
            words.append(f"--max-running={submission.max_running}")
        if submission.sbatch_options:
            words.extend(["--", *submission.sbatch_options])
    return " ".join(shell_word(word) for word in ["batchrun", *words])


def _progress(counts: dict[str, int], rate: float) -> dict[str, Any]:
    """Return the counts with the rate and the time left. Either is None if it is not known."""
    num_left = counts["stale"] + counts["missing"]
    if not num_left:
        seconds_left = 0
    elif rate:
        seconds_left = round(num_left / rate)
    else:
        seconds_left = None
    return {**counts, "rate": round(rate, 3) or None, "seconds_left": seconds_left}


def status_lines(status: dict[str, Any]) -> Iterator[str]:
    """Yield the result of `job_status` as readable lines: a table of the shards, and then what to do."""
    yield _table_line(["shard", *_COUNTS, "per second", "time left"])
    shards = status["shards"]
    if len(shards) > 1:
        for shard in shards:
            yield _progress_line(f"{shard['shard']}/{len(shards)}", shard)
    yield _progress_line("all", status)

    if status["failed"]:
        yield "Failed requests have error rows, which --retry-errors redoes."
    if status["caveat"]:
        yield f"Note: {status['caveat']}."
    if status["complete"]:
        yield "The job is complete."
        return
    if status["unfinished_array"]:
        yield f"The unfinished tasks are --array={status['unfinished_array']}"
    if status["running"]:
        yield "If the runs stop early, this finishes the job:"
    else:
        yield "This finishes the job:"
    yield status["command"]


def _progress_line(title: str, progress: dict[str, Any]) -> str:
    counts = [f"{progress[name]:,}" for name in _COUNTS]
    rate = f"{progress['rate']:,.1f}" if progress["rate"] else "-"
    time_left = str(timedelta(seconds=progress["seconds_left"])) if progress["seconds_left"] else "-"
    state = "running" if progress["running"] else ""
    return _table_line([title, *counts, rate, time_left, state])


def _table_line(cells: list[str]) -> str:
    return " ".join(cell.rjust(_COLUMN_WIDTH) for cell in cells).rstrip()
