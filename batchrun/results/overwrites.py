"""Lets an export replace an earlier one, but never a file that holds somebody's work.

A file is known for our own by the digest that was kept when it was written. One of which no digest is known is judged
by its content, in `untouched.py`.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import xxhash

from batchrun.core.errors import JobError, Refusal
from batchrun.core.remote import file_system, is_remote, url_of
from batchrun.core.requests import content_hash
from batchrun.core.stamps import cache_folder
from batchrun.io.folder import OutputFolder
from batchrun.jobs import records
from batchrun.jobs.job import Job
from batchrun.jobs.sources import attached_files, manifest_files, readers_of, with_earlier_passes
from batchrun.jobs.targets import followed, writing
from batchrun.results.untouched import sign_of_editing

_DIGESTS_KEPT = 20  # For each target, since a person may bring back an earlier version of it.
_BLOCK_BYTES = 1 << 20
_FOLDER_NAME_LENGTH = 24


@contextlib.contextmanager
def exporting(target: Path, outputs: list[OutputFolder], job: Job | None = None) -> Iterator[BinaryIO]:
    """Give a file that becomes the target, and is no more readable than the outputs and their manifests.

    The old target is judged last, so that what a person saves in it during a long export is safe too.
    """
    latest_records = [records.latest(output) for output in outputs]
    jobs = [record.job for record in latest_records if record is not None]
    if job is not None:
        jobs.append(job)
    history = _History(target, outputs[0])
    readers = readers_of(jobs, [output.path for output in outputs])
    with writing(target, readers) as file:
        yield file
        file.flush()
        new = Path(file.name)
        new_digest = _digest_of(new)
        with _local_copy(target) as old:
            if old is not None and not _is_expendable(old, new_digest, history):
                if history.digests():
                    raise _refusal(target, "it has been changed since batchrun wrote it")
                is_up_to_date = not is_remote(target) and old.stat().st_mtime >= _last_change(outputs, jobs)
                sign = sign_of_editing(old, new, is_up_to_date)
                if sign:
                    raise _refusal(target, sign)
        history.add(new_digest)


def _is_expendable(old: Path, new_digest: str, history: "_History") -> bool:
    """Return whether the old target is empty, the same as the new export, or just as we once wrote it."""
    if old.stat().st_size == 0:
        return True
    return _digest_of(old) in {new_digest, *history.digests()}


class _History:
    """The digests of what we have written to one target, as the names of empty files.

    They are kept in the output, which moves with its exports and serves every user, and in the user's cache, which
    outlives the output and serves when that is read-only.
    """

    def __init__(self, target: Path, output: OutputFolder) -> None:
        if is_remote(target):
            whole_name = url_of(target)
            relative_name = whole_name
        else:
            whole_name = str(followed(target))
            relative_name = os.path.relpath(whole_name, followed(output.path))
        self._output = output
        self._in_output = output.state / "exports" / _folder_name_for(relative_name)
        self._in_cache = cache_folder() / "exports" / _folder_name_for(whole_name)

    def digests(self) -> set[str]:
        """Return the digests that either place remembers."""
        digests: set[str] = set()
        for folder in (self._in_output, self._in_cache):
            with contextlib.suppress(OSError):
                digests.update(os.listdir(folder))
        return digests

    def add(self, digest: str) -> None:
        """Remember a digest wherever that is possible. A file that was forgotten is judged by its content."""
        with contextlib.suppress(OSError):
            self._in_cache.mkdir(0o700, parents=True, exist_ok=True)
            (self._in_cache / digest).touch()
            _forget_oldest(self._in_cache)
        if self._output.age().is_earlier_format:  # Reading leaves an earlier release's output exactly as it was.
            return
        with contextlib.suppress(JobError, OSError):
            self._output.write(self._in_output / digest, [])
            _forget_oldest(self._in_output)


def _folder_name_for(target_name: str) -> str:
    return content_hash(os.fsencode(target_name))[:_FOLDER_NAME_LENGTH]


def _forget_oldest(folder: Path) -> None:
    oldest_first = sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime_ns)
    for path in oldest_first[:-_DIGESTS_KEPT]:
        path.unlink()


def _refusal(target: Path, reason: str) -> Refusal:
    return Refusal(f"{url_of(target)} may hold somebody's work: {reason}; name another file, or delete this one first")


def _digest_of(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


@contextlib.contextmanager
def _local_copy(target: Path) -> Iterator[Path | None]:
    """Give a local file with the target's present content, or None if there is no such target yet."""
    if not is_remote(target):
        yield target if target.exists() else None
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        with file_system(target, "read") as (system, name):
            if system.isfile(name):
                system.get_file(name, str(copy))
        yield copy if copy.exists() else None


def _last_change(outputs: list[OutputFolder], jobs: list[Job]) -> float:
    """Return when the answers or the jobs' files last changed, in seconds since the epoch."""
    sources = [part for output in outputs for part in output.parts()]
    for job in with_earlier_passes(jobs):
        sources.extend(manifest_files(job))
        sources.extend(file for _, file in attached_files(job))
    times = [0.0]
    for source in sources:
        with contextlib.suppress(OSError):
            times.append(source.stat().st_mtime)
    return max(times)
