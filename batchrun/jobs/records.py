"""What each run and submission leaves in the output, for `status` and for runs that overlap it."""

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
_SILENT_SECONDS = 6 * HEARTBEAT_SECONDS


class RunRecord(msgspec.Struct, kw_only=True):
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
        """On another host, a killed run passes for live until its heartbeat is overdue."""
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
        return self.computed / max(self.updated_at - self.started_at, 1e-3)


class Submission(msgspec.Struct, kw_only=True):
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
    return folder.state / _FOLDERS[type(record)] / f"{name}.json"


def save(folder: OutputFolder, name: str, record: RunRecord | Submission) -> None:
    if record.job.task_content and not has_task_of(folder, record.job):
        folder.write_json(_task_copy(folder), record.job.task_content.to_dict())
    # Through the standard library, which can write a path that is not valid UTF-8.
    folder.write_json(path_of(folder, name, record), msgspec.to_builtins(record, enc_hook=str))


def load(folder: OutputFolder, kind: type[Record], shard: Shard = WHOLE) -> Iterator[Record]:
    """Oldest first. No row depends on a record, so one that cannot be read is passed over."""

    def as_path(_: type, text: Any) -> Path:
        return Path(text)

    for path in sorted((folder.state / _FOLDERS[kind]).glob("*.json")):
        if shard.concerns(path.name):
            with contextlib.suppress(OSError, ValueError):
                record = msgspec.convert(json.loads(path.read_bytes()), kind, dec_hook=as_path)
                record.job = moved_with_output(record.job, folder.path)
                yield record


def live_runs(folder: OutputFolder, shard: Shard = WHOLE) -> list[RunRecord]:
    return [record for record in load(folder, RunRecord, shard) if record.is_live]


def latest(folder: OutputFolder) -> RunRecord | Submission | None:
    everything: list[RunRecord | Submission] = [*load(folder, Submission), *load(folder, RunRecord)]
    return max(everything, key=lambda record: record.started_at, default=None)


def last_job(folder: OutputFolder, given: Mapping[str, Any]) -> Job | None:
    """That of the latest run, but for what is given. Its task is read as it is now, or from our copy if it has gone."""
    if (record := latest(folder)) is None:
        return None
    task = record.job.task or given.get("task")
    job = _with_task(record.job, task, folder, given) if task else job_from(given, record.job)
    return replace(job, output=folder.path, only_reads=True)


def _with_task(job: Job, task: Path, folder: OutputFolder, given: Mapping[str, Any]) -> Job:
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
    """The content of that job's task. If it can no longer be read, as it was when it ran."""
    if not _task_copy(folder).exists() and given is None:
        return None
    try:
        return job.task_content if (job := last_job(folder, {"task": given})) else None
    except Refusal:
        content = folder.read_json(_task_copy(folder))
        return None if content is None else Task.from_dict(content)


def asks_alike(first: Job, second: Job) -> bool:
    """Whatever their shards, and whether or not they have been through JSON."""
    left, right = (
        json.dumps(msgspec.to_builtins(replace(x, shard=None, given=()), enc_hook=str)) for x in (first, second)
    )
    return json.loads(left) == json.loads(right)


def has_task_of(folder: OutputFolder, job: Job) -> bool:
    if job.task is None or job.task_content is None:
        return True
    return folder.read_json(_task_copy(folder)) == job.task_content.to_dict()


def _task_copy(folder: OutputFolder) -> Path:
    return folder.state.absolute() / "task.json"


def split_in_use(folder: OutputFolder) -> int | None:
    record = latest(folder)
    if isinstance(record, Submission):
        return record.shards
    return record.job.shard.count if record and record.job.shard else None
