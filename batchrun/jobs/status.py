"""How far a job is, shard by shard, and how to finish it. Changes nothing."""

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
from batchrun.jobs.job import Job
from batchrun.jobs.plan import make_plan, plan_as_last_run
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.meaning import Meaning
from batchrun.jobs.slurm.tasks import stored_array
from batchrun.results.passes import lack_of_answers

_COUNTS = ("requests", "done", "failed", "stale", "missing")


def job_status(job: Job, num_shards: int | None, with_model: bool) -> dict[str, Any]:
    """Without the model, rows are stale if their meaning is not that of the latest run."""
    indexer = Indexer(job)
    folder, manifest_index = indexer.folder, indexer.index(WHOLE)
    damaged: list[DamagedPart] = []
    stored = load_index(folder, on_damage=damaged.append)
    for damage in damaged:
        console.warn(str(damage))
    if with_model:
        plan = make_plan(folder, manifest_index, stored, Meaning(job, folder, stored).accepted(stored))
    else:
        plan = plan_as_last_run(folder, manifest_index, stored, job.on_mismatch)
    is_stored, stands = plan.places >= 0, ~plan.needs_work
    masks = (np.ones_like(stands), stands & ~plan.has_error, stands & plan.has_error, is_stored & ~stands, ~is_stored)

    has_doubles = len(stored.replaced) > 0
    num_to_answer = int(plan.needs_answer.sum())
    del plan
    caveat = lack_of_answers(job, indexer.manifest)
    if job.output_age.is_earlier_format:
        caveat = _effect_of_upgrade(job, folder, stored, num_to_answer) or caveat
    del stored
    count = num_shards or records.split_in_use(folder) or 1
    shard_of = manifest_index.shard_indices(count)
    columns = [np.bincount(shard_of[mask], minlength=count).tolist() for mask in masks]
    runs = list(records.load(folder, records.RunRecord))
    live = [run for run in runs if run.is_live]
    newest = {(run.job.shard.index, run.job.shard.count): run for run in runs if run.job.shard and run.computed}
    shards = []
    for index, counts in enumerate(zip(*columns, strict=True)):
        is_running = any(
            replace(run.job.shard, basis="").overlaps(Shard(index, count)) for run in live if run.job.shard
        )
        rate = newest[index, count].rate if (index, count) in newest else 0.0
        shards.append({"shard": index, **_progress(counts, rate), "running": is_running})

    unfinished = [each["shard"] for each in shards if each["stale"] or each["missing"]]
    # With nothing running, it is what the unfinished shards would reach side by side, at the mean rate of past runs.
    past_rate = sum(run.rate for run in newest.values()) / max(len(newest), 1)
    rate = sum(run.rate for run in live) or past_rate * len(unfinished)
    is_complete = not unfinished and not has_doubles and folder.success.read() is not None
    array = stored_array(folder)
    return {
        **_progress([sum(column) for column in columns], rate),
        "complete": is_complete,
        "running": len(live),
        "damaged_parts": [damage.part.name for damage in damaged],
        "unfinished_shards": unfinished,
        "unfinished_array": as_ranges([array[i] for i in unfinished]) if array and len(array) == count else None,
        "command": None if is_complete else finishing_command(job, folder),
        "caveat": caveat,
        "shards": shards,
    }


def _effect_of_upgrade(job: Job, folder: OutputFolder, stored: StoredIndex, num_to_answer: int) -> str | None:
    """Return what a run would do that the counts do not show, since they follow the release that wrote the rows."""
    as_run = replace(job, only_reads=False).with_task(job.task_content)
    try:
        index = Indexer(as_run, warn=lambda warning: None).index(WHOLE)
    except Refusal as refusal:
        return f"this release would refuse a further run: {refusal}"
    plan = plan_as_last_run(folder, index, stored, job.on_mismatch)
    num_changed = int(plan.needs_answer.sum()) - num_to_answer
    if num_changed <= 0:
        return None
    return f"an earlier release asked {num_changed:,} requests wrongly, so a further run computes them again"


def finishing_command(job: Job, folder: OutputFolder) -> str:
    """`batchrun submit` if the job was submitted so, and otherwise one run of everything that is left."""
    whole = replace(job.with_absolute_paths(), shard=None, limit=None, sample=None, retry_errors=False, prune=False)
    words = arguments_for(whole)
    for last in list(records.load(folder, records.Submission))[-1:]:
        words = ["submit", *words, f"--shards={last.shards}", f"--max-requeues={last.max_requeues}"]
        words += [f"--max-running={last.max_running}"] if last.max_running else []
        words += ["--", *last.sbatch_options] if last.sbatch_options else []
    return " ".join(map(shell_word, ["batchrun", *words]))


def _progress(counts: Any, rate: float) -> dict[str, Any]:
    named = dict(zip(_COUNTS, counts, strict=True))
    left = named["stale"] + named["missing"]
    return named | {"rate": round(rate, 3) or None, "seconds_left": round(left / rate) if rate else None if left else 0}


def status_lines(status: dict[str, Any]) -> Iterator[str]:
    def line(title: object, each: dict[str, Any]) -> str:
        rate = f"{each['rate']:,.1f}" if each["rate"] else "-"
        left = str(timedelta(seconds=each["seconds_left"])) if each["seconds_left"] else "-"
        cells = [title, *(f"{each[name]:,}" for name in _COUNTS), rate, left, "running" if each["running"] else ""]
        return " ".join(f"{cell:>11}" for cell in cells).rstrip()

    yield " ".join(f"{title:>11}" for title in ("shard", *_COUNTS, "per second", "time left"))
    if len(status["shards"]) > 1:
        yield from (line(f"{each['shard']}/{len(status['shards'])}", each) for each in status["shards"])
    yield line("all", status)
    if status["failed"]:
        yield "Failed requests have error rows, which --retry-errors redoes."
    if status["caveat"]:
        yield f"Note: {status['caveat']}."
    if status["complete"]:
        yield "The job is complete."
        return
    if status["unfinished_array"]:
        yield f"The unfinished tasks are --array={status['unfinished_array']}"
    yield f"{'If the runs stop early, this' if status['running'] else 'This'} finishes the job:"
    yield status["command"]
