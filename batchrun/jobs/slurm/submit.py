"""Checks a job where there is a network, and submits its unfinished shards as an array."""

import getpass
import os
import shutil
import subprocess
from dataclasses import dataclass

import numpy as np

from batchrun.core.errors import Refusal, one_line
from batchrun.core.remote import is_remote
from batchrun.core.shards import WHOLE, as_ranges
from batchrun.io.files import unique_name
from batchrun.jobs import console, records
from batchrun.jobs.fetching import keep_for_compute_nodes
from batchrun.jobs.records import Submission
from batchrun.jobs.render import renderer_for
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.slurm.queue import own_cluster, queued_tasks
from batchrun.jobs.slurm.script import sbatch_options, sbatch_script
from batchrun.jobs.slurm.tasks import store_array
from batchrun.jobs.sources import readers_of


@dataclass(frozen=True)
class Submitted:
    shards: list[int]
    script: str | None = None
    slurm_job_id: str | None = None


def submit(submission: Submission, dry_run: bool) -> Submitted:
    """A dry run leaves the output folder as it is."""
    job = submission.job = submission.job.with_absolute_paths()
    logs = job.output_path / "_batchrun" / "logs"
    sbatch_options(submission, [0], logs)  # Refuses bad ones before the slow steps.
    if not dry_run and shutil.which("sbatch") is None:
        raise Refusal("sbatch is not on the PATH; submit from a SLURM login node, or see the script with --dry-run")
    state = JobState(job, Indexer(job), WHOLE, mends=not dry_run)
    folder = state.folder
    folder.check_writable()
    renderer_for(job)  # Refuses a config or a tokenizer that every task would refuse.
    if num_bad := int(state.own.index.entries["is_bad"].sum()):
        console.warn(f"{num_bad:,} requests will be error rows; `batchrun check` lists them")

    for url in filter(is_remote, job.manifest):
        keep_for_compute_nodes(url)

    tasks = _tasks_to_submit(state, submission.shards)
    if not tasks:
        return Submitted([])
    options = sbatch_options(submission, tasks, logs)
    script = sbatch_script(submission, options)
    if dry_run:
        return Submitted(tasks, script)

    folder.create(readers_of([job]))
    state.indexer.keep()
    if commit := state.meaning.checkpoint.commit:
        folder.pin_commit(job.hub_name, job.revision, commit)
    name = unique_name()
    script_file = records.path_of(folder, name, submission).with_suffix(".sh")
    folder.write(script_file, [os.fsencode(script)])
    logs.mkdir(exist_ok=True)
    # On the command line too, because SBATCH_* variables would override the script's lines.
    sent = subprocess.run(["sbatch", "--parsable", *options, script_file], capture_output=True, text=True, check=False)
    if sent.returncode:
        raise Refusal(f"sbatch refused the job: {one_line(Exception(sent.stderr))}")
    for line in sent.stderr.splitlines():
        console.say(line)
    job_id, _, cluster = (sent.stdout.split() or [""])[-1].partition(";")
    submission.slurm_job_id, submission.cluster, submission.user = (
        job_id or None,
        cluster or own_cluster(),
        getpass.getuser(),
    )
    if submission.slurm_job_id:  # Not with --test-only.
        folder.success.clear()
        store_array(folder, range(submission.shards), replace=True)
        records.save(folder, name, submission)
        console.say(f"submitted shards {as_ranges(tasks)} of {submission.shards} as job {submission.slurm_job_id}")
        console.say(f"the script is {script_file}, and logs go to {logs}")
    return Submitted(tasks, script, submission.slurm_job_id)


def _tasks_to_submit(state: JobState, count: int) -> list[int]:
    job, index = state.job, state.own.index
    needs_work = state.plan(state.own, job.retry_errors).needs_work
    unfinished = np.unique(index.shard_indices(count)[needs_work & state.indexer.wanted(index, job)]).tolist()
    queued = queued_tasks(each for each in records.load(state.folder, Submission) if each.shards == count)
    if queued:
        console.say(f"shards {as_ranges(sorted(queued))} are already queued or running")
    elif not needs_work.any() and (
        job.prune or (state.folder.success.read() or {}).get("manifest_sha256") != index.digest
    ):
        return [0]  # Any shard will tidy up and mark the job complete.
    elif not unfinished:
        console.say("there is nothing left to do")
    return [task for task in unfinished if task not in queued]
