"""Stores a record of each run and each SLURM submission in the output, with a copy of the task.

The records tell `status` what is running, and let overlapping runs see each other. They also let a command that is
given only an output folder find the job that wrote it.
"""

import json
import os
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import psutil

from batchrun.core.errors import Refusal
from batchrun.core.shards import WHOLE, Shard
from batchrun.io.folder import OutputFolder
from batchrun.jobs.command_line import job_from, with_task_read_again
from batchrun.jobs.job import Job
from batchrun.jobs.moving import moved_with_output
from batchrun.tasks.task import Task

HEARTBEAT_SECONDS = 20.0
_HEARTBEAT_TIMEOUT_SECONDS = 6 * HEARTBEAT_SECONDS  # A run whose record is older than this is assumed to be dead.
_SHORTEST_RUN_SECONDS = 1e-3  # Keeps a rate from being a division by zero.


class RunRecord(msgspec.Struct, kw_only=True):
    """The record of one run of one shard, stored as JSON. The run rewrites it periodically, as a heartbeat."""

    job: Job  # Its paths are absolute, and its `shard` is filled in even if SLURM's environment chose it.
    manifest_sha256: str
    commit: str | None  # The model's commit on the Hugging Face hub, or None for a local model.
    fingerprints: list[str] = []  # The hashes of the identities (model and numerics) that computed this run's rows.
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)
    started_at: float = msgspec.field(default_factory=time.time)
    updated_at: float = 0.0  # The Unix time of the latest heartbeat.
    computed: int = 0  # The number of rows that the run has computed so far.
    ended: bool = False  # The run has stopped, whether or not it finished its shard.

    @property
    def is_live(self) -> bool:
        """Whether the run is still going, in a process other than this one.

        A process on another host cannot be checked, so it counts as live until its heartbeat is overdue.
        """
        if self.ended or time.time() - self.updated_at > _HEARTBEAT_TIMEOUT_SECONDS:
            return False
        if self.host != socket.gethostname():
            return True
        try:
            return self.pid != os.getpid() and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    @property
    def rate(self) -> float:
        """The number of requests that the run has computed per second."""
        seconds = max(self.updated_at - self.started_at, _SHORTEST_RUN_SECONDS)
        return self.computed / seconds


class Submission(msgspec.Struct, kw_only=True):
    """One `batchrun submit`, with all that is needed to submit it again. The fields are stored as JSON."""

    job: Job
    shards: int  # The number of shards that the job is split into.
    sbatch_options: list[str]  # The user's own options for sbatch.
    max_requeues: int  # The most times that an array task requeues itself at its time limit.
    max_running: int | None  # The most array tasks that may run at once.
    # The next three fields are filled in once sbatch has accepted the job.
    slurm_job_id: str | None = None
    cluster: str | None = None
    user: str | None = None
    started_at: float = msgspec.field(default_factory=time.time)


Record = TypeVar("Record", RunRecord, Submission)
_FOLDERS: dict[type, str] = {RunRecord: "runs", Submission: "submissions"}


def path_of(folder: OutputFolder, name: str, record: RunRecord | Submission) -> Path:
    """Return the file in which a record of this name is stored."""
    return folder.state / _FOLDERS[type(record)] / f"{name}.json"


def save(folder: OutputFolder, name: str, record: RunRecord | Submission) -> None:
    """Store a record, and a copy of its job's task if the output does not have that yet."""
    if record.job.task_content and not task_copy_matches(folder, record.job):
        folder.write_json(_task_copy_path(folder), record.job.task_content.to_dict())
    # `write_json` uses the standard library's encoder, which unlike msgspec's accepts a path that is not valid UTF-8.
    folder.write_json(path_of(folder, name, record), msgspec.to_builtins(record, enc_hook=str))


def load(folder: OutputFolder, kind: type[Record], shard: Shard = WHOLE) -> Iterator[Record]:
    """Yield the records of one kind that may overlap the shard, oldest first.

    Unreadable records are skipped, since the results do not depend on them.
    """
    record_folder = folder.state / _FOLDERS[kind]
    for path in sorted(record_folder.glob("*.json")):
        if not shard.concerns(path.name):
            continue
        if record := _read(folder, path, kind):
            yield record


def run_named(folder: OutputFolder, name: str) -> RunRecord | None:
    """Return the record of the run with this name, or None if it cannot be read."""
    return _read(folder, folder.state / _FOLDERS[RunRecord] / f"{name}.json", RunRecord)


def _read(folder: OutputFolder, path: Path, kind: type[Record]) -> Record | None:
    try:
        record = msgspec.convert(json.loads(path.read_bytes()), kind, dec_hook=_decode_path)
        record.job = moved_with_output(record.job, folder.path)
    except (OSError, ValueError):
        return None
    return record


def _decode_path(_: type, text: Any) -> Path:
    """Decode the one type in a record that msgspec does not know."""
    return Path(text)


def live_runs(folder: OutputFolder, shard: Shard = WHOLE) -> list[RunRecord]:
    """Return the records of the other processes that are running any part of the shard."""
    return [record for record in load(folder, RunRecord, shard) if record.is_live]


def latest(folder: OutputFolder) -> RunRecord | Submission | None:
    """Return the run or submission that started last, or None if the output has no record."""
    everything: list[RunRecord | Submission] = [*load(folder, Submission), *load(folder, RunRecord)]
    return max(everything, key=lambda record: record.started_at, default=None)


def last_job(folder: OutputFolder, given: Mapping[str, Any]) -> Job | None:
    """Return the job of the latest run, marked as read-only. The settings in `given` override the recorded ones.

    The task is read again from its file, or from the output's copy if that file no longer exists.
    """
    record = latest(folder)
    if record is None:
        return None
    task = record.job.task or given.get("task")
    job = _with_current_task(record.job, task, folder, given) if task else job_from(given, record.job)
    return replace(job, output=folder.path, only_reads=True)


def _with_current_task(job: Job, task: Path, folder: OutputFolder, given: Mapping[str, Any]) -> Job:
    """Return the job with its task file read again, falling back on the output's copy."""
    if not task.exists():
        return with_task_read_again(job, _task_copy_path(folder), given)
    try:
        return with_task_read_again(job, task, given)
    except Refusal:
        # An earlier release may have accepted a task file that this one refuses. Its results must stay readable.
        is_recorded_task = not given.get("task")
        can_use_copy = is_recorded_task and folder.age().is_earlier_format and _task_copy_path(folder).exists()
        if not can_use_copy:
            raise
        return with_task_read_again(job, _task_copy_path(folder), given)


def last_task(folder: OutputFolder, given: Path | None = None) -> Task | None:
    """Return the task of the latest run, or the task in the file at the path `given`.

    If the task file is invalid, fall back on the output's copy, which holds the task as it was when the job ran.
    """
    if not _task_copy_path(folder).exists() and given is None:
        return None
    try:
        job = last_job(folder, {"task": given})
        return job.task_content if job else None
    except Refusal:
        content = folder.read_json(_task_copy_path(folder))
        return None if content is None else Task.from_dict(content)


def have_same_settings(first: Job, second: Job) -> bool:
    """Return whether two jobs have the same settings, apart from their shards."""
    return _comparable(first) == _comparable(second)


def _comparable(job: Job) -> Any:
    """Return the job's settings as JSON values, so that a job in memory compares equal to its loaded record."""
    settings = msgspec.to_builtins(replace(job, shard=None, given=()), enc_hook=str)
    return json.loads(json.dumps(settings))


def task_copy_matches(folder: OutputFolder, job: Job) -> bool:
    """Return whether the output's copy of the task is the job's task. It is True for a job without one."""
    if job.task is None or job.task_content is None:
        return True
    return folder.read_json(_task_copy_path(folder)) == job.task_content.to_dict()


def _task_copy_path(folder: OutputFolder) -> Path:
    return folder.state.absolute() / "task.json"


def latest_shard_count(folder: OutputFolder) -> int | None:
    """Return the number of shards of the latest run or submission, or None if no record gives one."""
    record = latest(folder)
    if isinstance(record, Submission):
        return record.shards
    if record is None or record.job.shard is None:
        return None
    return record.job.shard.count
