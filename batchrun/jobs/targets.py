"""Checks and writes the files that a command makes for the user."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from batchrun.errors import JobError, Refusal
from batchrun.io.files import atomic_file, temporary_beside
from batchrun.jobs.job import Job
from batchrun.manifests.patterns import matching_files
from batchrun.remote import file_system, is_remote, url_of


def check_target(target: Path, jobs: list[Job]) -> None:
    if is_remote(target):
        if any(target in job.manifest for job in jobs):
            raise Refusal(f"{url_of(target)} is the job's manifest; name another file")
        return
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise Refusal(f"cannot write {target}; name a file in a folder that exists")
    for pattern in {
        path for job in jobs for path in (*job.manifest, job.questions, job.task) if path and target.exists()
    }:
        try:
            inputs = matching_files([pattern])
        except Refusal:
            continue
        if any(map(target.samefile, inputs)):
            raise Refusal(f"{target} is the job's manifest, its task or its questions; name another file")
    for model in (Path(job.model) for job in jobs):
        if target.exists() and model.exists() and any(map(model.samefile, (target, target.parent))):
            raise Refusal(f"{target} belongs to the model; name another file")


@contextlib.contextmanager
def writing(target: Path) -> Iterator[BinaryIO]:
    if is_remote(target):  # Only a whole file is sent.
        with tempfile.NamedTemporaryFile() as whole:
            with open(whole.name, "wb") as file:
                yield file
            with file_system(target, "write") as (system, name):
                system.put_file(whole.name, name)
        return
    try:
        with atomic_file(target, temporary_beside(target)) as file:
            yield file
    except OSError as error:
        raise JobError(f"cannot write {target}: {error.strerror or error}") from error
