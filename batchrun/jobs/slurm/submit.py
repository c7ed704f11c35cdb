"""Submits a job's unfinished shards to SLURM as an array. This is the work of `batchrun submit`.

The job is checked, and its files are fetched, on the login node, since compute nodes may have no network.
"""

import getpass
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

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
    """The result of `submit`."""

    shards: list[int]  # The indices of the shards that were submitted, or that a dry run would submit.
    script: str | None = None  # The text of the sbatch script, or None if no shard needed submitting.
    slurm_job_id: str | None = None  # It is None if nothing was queued, as in a dry run.


def submit(submission: Submission, dry_run: bool) -> Submitted:
    """Submit the shards that are neither finished nor queued, and store SLURM's job id and cluster in `submission`.

    A dry run only composes the script, and leaves the output folder as it is.
    """
    submission.job = submission.job.with_absolute_paths()
    job = submission.job
    logs = job.output_path / "_batchrun" / "logs"
    sbatch_options(submission, [0], logs)  # Called with a dummy task only to refuse bad options before the slow steps.
    if not dry_run and shutil.which("sbatch") is None:
        raise Refusal("sbatch is not on the PATH; submit from a SLURM login node, or see the script with --dry-run")

    state = JobState(job, Indexer(job), WHOLE, quarantines_damage=not dry_run)
    _check_job(state)
    for manifest in job.manifest:
        if is_remote(manifest):
            keep_for_compute_nodes(manifest)

    shards = _shards_to_submit(state, submission.shards)
    if not shards:
        return Submitted([])
    options = sbatch_options(submission, shards, logs)
    script = sbatch_script(submission, options)
    if dry_run:
        return Submitted(shards, script)

    _prepare_output(state)
    folder = state.folder
    record_name = unique_name()
    script_file = records.path_of(folder, record_name, submission).with_suffix(".sh")
    folder.write(script_file, [os.fsencode(script)])
    logs.mkdir(exist_ok=True)

    job_id, cluster = _run_sbatch(options, script_file)
    submission.slurm_job_id = job_id or None
    submission.cluster = cluster or own_cluster()
    submission.user = getpass.getuser()
    if job_id:  # sbatch prints no job id with --test-only.
        folder.success.clear()
        store_array(folder, range(submission.shards), replace=True)
        records.save(folder, record_name, submission)
        console.say(f"submitted shards {as_ranges(shards)} of {submission.shards} as job {job_id}")
        console.say(f"the script is {script_file}, and logs go to {logs}")
    return Submitted(shards, script, submission.slurm_job_id)


def _check_job(state: JobState) -> None:
    """Refuse now a job that would fail in every array task, and warn of invalid requests."""
    state.folder.check_writable()
    if not state.model_identity.load_config.encoder_kind:
        renderer_for(state.job)  # Called only to check that the model's config and tokenizer can be read.
    num_bad = int(state.own.index.entries["is_bad"].sum())
    if num_bad:
        console.warn(f"{num_bad:,} requests will be error rows; `batchrun check` lists them")


def _shards_to_submit(state: JobState, num_shards: int) -> list[int]:
    """Return the shards that have work left and are not in SLURM's queue."""
    job = state.job
    index = state.own.index
    needs_work = state.plan_to_run(state.own, state.standing()).needs_work
    is_pending = needs_work & state.indexer.wanted(index, job)
    unfinished = np.unique(index.shard_indices(num_shards)[is_pending]).tolist()

    submissions = records.load(state.folder, Submission)
    queued = queued_tasks(submission for submission in submissions if submission.shards == num_shards)
    if queued:
        console.say(f"shards {as_ranges(sorted(queued))} are already queued or running")
    elif not needs_work.any() and (job.prune or not _is_marked_complete(state)):
        # Every row is stored, but the output still needs pruning or its _SUCCESS file. Any one shard can do that.
        return [0]
    elif not unfinished:
        console.say("there is nothing left to do")
    return [shard for shard in unfinished if shard not in queued]


def _is_marked_complete(state: JobState) -> bool:
    """Return whether the output has a _SUCCESS file that was written for the manifest's current content."""
    success = state.folder.success.read() or {}
    return success.get("manifest_sha256") == state.own.index.digest


def _prepare_output(state: JobState) -> None:
    """Create the output folder, and store the manifest's index and the model's hub commit there for all array tasks."""
    job = state.job
    state.folder.create(readers_of([job]))
    state.indexer.keep()
    commit = state.model_identity.checkpoint.commit
    if commit:
        state.folder.pin_commit(job.hub_name, job.revision, commit)


def _run_sbatch(options: list[str], script_file: Path) -> tuple[str, str]:
    """Submit a script, and return the job id and the cluster that sbatch prints. Either may be empty."""
    # The options go on the command line too, because SBATCH_* variables would override the script's lines.
    command = ["sbatch", "--parsable", *options, str(script_file)]
    sbatch = subprocess.run(command, capture_output=True, text=True, check=False)
    if sbatch.returncode:
        raise Refusal(f"sbatch refused the job: {one_line(Exception(sbatch.stderr))}")
    for line in sbatch.stderr.splitlines():
        console.say(line)
    # With --parsable, the output ends with "JOB_ID" or "JOB_ID;CLUSTER".
    words = sbatch.stdout.split()
    last_word = words[-1] if words else ""
    job_id, _, cluster = last_word.partition(";")
    return job_id, cluster
