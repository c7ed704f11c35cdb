"""Answers a list of the harness's requests as an ordinary job, which uses every GPU and resumes after a kill."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from batchrun.core.errors import JobError
from batchrun.core.stamps import cache_folder
from batchrun.io.files import atomic_file, temporary_beside
from batchrun.io.reader import read_current_rows
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.run import run_job
from batchrun.jobs.signals import Stopped, StopSignals

_NAME_LENGTH = 24  # The number of hexadecimal digits in the name of a job's folder.
_ONLY_OWNER = 0o700  # The requests hold a benchmark's texts, which may be private.


def answer(job: Job, records: Iterable[dict[str, Any]], columns: list[str]) -> list[dict[str, Any]]:
    """Return these columns of each record's row, in order. Raise JobError if any is an error row.

    The job's folder is named after its records and its model, so the same evaluation finds it again, and no other does.
    """
    lines = msgspec.json.Encoder().encode_lines(records)
    if not lines:
        return []
    folder = _folder_for(job, lines)
    manifest = folder / "requests.jsonl"
    try:
        folder.mkdir(mode=_ONLY_OWNER, parents=True, exist_ok=True)
        with atomic_file(manifest, temporary_beside(manifest)) as file:
            file.write(lines)
    except OSError as error:
        raise JobError(
            f"cannot write to {folder} ({error.strerror}); name another with --model_args output=DIR"
        ) from error
    del lines

    job = replace(job, manifest=(manifest,), output=folder / "requests.results")
    console.say(f"the answers go to {job.output}")
    summary = run_job(job, StopSignals())  # The caller's own handlers of signals stay as they are.
    if summary.stopped_by:
        raise Stopped(f"{summary.stopped_by}; finished rows are stored, and the same command does the rest")
    for line in summary.lines():
        console.say(line)
    if summary.errors:
        raise JobError(f"{summary.errors:,} requests have no answer, so the scores would be wrong; see the error above")
    rows = read_current_rows(job.output_path).select(["id", *columns]).to_pylist()
    manifest.unlink(missing_ok=True)  # It is far larger than the answers, and the same evaluation writes it again.
    return sorted(rows, key=lambda row: int(row["id"]))  # A record without an id gets its position as one.


def _folder_for(job: Job, lines: bytes) -> Path:
    job_with_paths = replace(job, output=Path()).with_absolute_paths()
    model = [job_with_paths.model, job.revision, job_with_paths.adapter, job.precision, job.engine.engine_option]
    digest = hashlib.sha256(lines)
    digest.update(repr(model).encode())
    parent = job.output or cache_folder() / "lm-eval"
    return parent / digest.hexdigest()[:_NAME_LENGTH]
