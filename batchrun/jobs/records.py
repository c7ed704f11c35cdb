"""Stores a record of each run and each SLURM submission in the output, with a copy of the task.

The records tell `status` what is running, let overlapping runs see each other, and let a command that is given only an
output find the job that made it.
"""

import contextlib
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
_SILENT_SECONDS = 6 * HEARTBEAT_SECONDS  # A run that has not updated its record for so long is taken for dead.
_SHORTEST_RUN_SECONDS = 1e-3  # Keeps a rate from being a division by zero.


class RunRecord(msgspec.Struct, kw_only=True):
    """One run of one shard, which its heartbeat keeps up to date. The fields are stored as JSON."""

    job: Job  # With absolute paths, and the shard that really ran.
    manifest_sha256: str
    commit: str | None
    fingerprints: list[str] = []
    host: str = msgspec.field(default_factory=socket.gethostname)
    pid: int = msgspec.field(default_factory=os.getpid)
    started_at: float = msgspec.field(default_factory=time.time)
    updated_at: float = 0.0
    computed: int = 0
    ended: bool = False

    @property
    def is_live(self) -> bool:
        """Whether another process is running it. On another host, that is assumed until its heartbeat is overdue."""
        if self.ended or time.time() - self.updated_at > _SILENT_SECONDS:
            return False
        if self.host != socket.gethostname():
            return True
        try:
            return self.pid != os.getpid() and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    @property
    def rate(self) -> float:
        """The requests that it has computed per second."""
        seconds = max(self.updated_at - self.started_at, _SHORTEST_RUN_SECONDS)
        return self.computed / seconds


class Submission(msgspec.Struct, kw_only=True):
    """One `batchrun submit`, with all that is needed to submit it again. The fields are stored as JSON."""

    job: Job
    shards: int
    sbatch_options: list[str]
    max_requeues: int
    max_running: int | None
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
    if record.job.task_content and not has_task_of(folder, record.job):
        folder.write_json(_task_copy(folder), record.job.task_content.to_dict())
    # Through the standard library, which can write a path that is not valid UTF-8.
    folder.write_json(path_of(folder, name, record), msgspec.to_builtins(record, enc_hook=str))


def load(folder: OutputFolder, kind: type[Record], shard: Shard = WHOLE) -> Iterator[Record]:
    """Yield the records of one kind that concern the shard, oldest first.

    No row depends on a record, so one that cannot be read is skipped.
    """
    record_folder = folder.state / _FOLDERS[kind]
    for path in sorted(record_folder.glob("*.json")):
        if not shard.concerns(path.name):
            continue
        with contextlib.suppress(OSError, ValueError):
            record = msgspec.convert(json.loads(path.read_bytes()), kind, dec_hook=_decode_path)
            record.job = moved_with_output(record.job, folder.path)
            yield record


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
    """Return the job of the latest run, for reading its results, with the settings in `given` in place of its own.

    Its task is read as the file has it now, or from the output's copy if the file has gone.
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
        return with_task_read_again(job, _task_copy(folder), given)
    try:
        return with_task_read_again(job, task, given)
    except Refusal:
        # What an earlier release stored must stay readable, even if we would refuse the task that it accepted.
        if given.get("task") or not folder.age().is_earlier_format or not _task_copy(folder).exists():
            raise
        return with_task_read_again(job, _task_copy(folder), given)


def last_task(folder: OutputFolder, given: Path | None = None) -> Task | None:
    """Return the task of the latest run, or the one in the file `given`.

    If that file is refused, return the task as it was when it ran.
    """
    if not _task_copy(folder).exists() and given is None:
        return None
    try:
        job = last_job(folder, {"task": given})
        return job.task_content if job else None
    except Refusal:
        content = folder.read_json(_task_copy(folder))
        return None if content is None else Task.from_dict(content)


def asks_alike(first: Job, second: Job) -> bool:
    """Return whether two jobs have the same settings, apart from their shards."""
    return _comparable(first) == _comparable(second)


def _comparable(job: Job) -> Any:
    """Return the job's settings after a trip through JSON, so that a loaded job equals the one that was saved."""
    settings = msgspec.to_builtins(replace(job, shard=None, given=()), enc_hook=str)
    return json.loads(json.dumps(settings))


def has_task_of(folder: OutputFolder, job: Job) -> bool:
    """Return whether the output's copy of the task is the job's task. It is True for a job without one."""
    if job.task is None or job.task_content is None:
        return True
    return folder.read_json(_task_copy(folder)) == job.task_content.to_dict()


def _task_copy(folder: OutputFolder) -> Path:
    return folder.state.absolute() / "task.json"


def split_in_use(folder: OutputFolder) -> int | None:
    """Return the number of shards of the latest run or submission, or None if no record gives one."""
    record = latest(folder)
    if isinstance(record, Submission):
        return record.shards
    if record is None or record.job.shard is None:
        return None
    return record.job.shard.count
