"""Lets an export overwrite an earlier export, but never a file that a person has written or edited.

The digest of every exported file is recorded, so an unchanged export can be recognised later. If no digest was recorded
for the target path, `untouched.py` inspects the file's content instead. An "output" is a job's results folder.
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

# The number of digests kept per target. One is not enough, since a person may restore an earlier version of the file.
_DIGESTS_KEPT = 20
_BLOCK_BYTES = 1 << 20
_FOLDER_NAME_LENGTH = 24  # The number of hexadecimal digits of a hash that make up a folder's name.


@contextlib.contextmanager
def exporting(target: Path, outputs: list[OutputFolder], job: Job | None = None) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces the target when the block ends. Raise if that could destroy someone's work.

    A new target is readable only by users who can read the outputs and their input files. The existing target is
    checked last, so that edits that are saved during a long export are protected too.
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
            if old is not None and not _is_safe_to_replace(old, new_digest, history):
                if history.digests():
                    raise _refusal(target, "it has been changed since batchrun wrote it")
                # No digest was recorded for this target, so look for edits in its content.
                # For a remote target, `old` is a fresh download, whose modification time says nothing.
                is_up_to_date = not is_remote(target) and old.stat().st_mtime >= _last_change(outputs, jobs)
                sign = sign_of_editing(old, new, is_up_to_date)
                if sign:
                    raise _refusal(target, sign)
        history.add(new_digest)


def _is_safe_to_replace(old: Path, new_digest: str, history: "_History") -> bool:
    """Return whether the existing target is empty, or identical to the new export or to an earlier one."""
    if old.stat().st_size == 0:
        return True
    return _digest_of(old) in {new_digest, *history.digests()}


class _History:
    """The digests of the exports that were written to one target path. Each is stored as the name of an empty file.

    They are kept in two places. The copy in the output folder is shared by all users, and is keyed by relative path, so
    it stays valid if the folder and its exports move together. The copy in the user's cache still works if the output
    folder is deleted or read-only.
    """

    def __init__(self, target: Path, output: OutputFolder) -> None:
        if is_remote(target):
            absolute_name = url_of(target)
            relative_name = absolute_name
        else:
            absolute_name = str(followed(target))  # `followed` resolves symbolic links.
            relative_name = os.path.relpath(absolute_name, followed(output.path))
        self._output = output
        self._in_output = output.state / "exports" / _folder_name_for(relative_name)
        self._in_cache = cache_folder() / "exports" / _folder_name_for(absolute_name)

    def digests(self) -> set[str]:
        """Return the digests that are recorded in either place."""
        digests: set[str] = set()
        for folder in (self._in_output, self._in_cache):
            with contextlib.suppress(OSError):
                digests.update(os.listdir(folder))
        return digests

    def add(self, digest: str) -> None:
        """Record a digest in both places. Failures are ignored, since the file's content can be inspected instead."""
        with contextlib.suppress(OSError):
            self._in_cache.mkdir(0o700, parents=True, exist_ok=True)
            (self._in_cache / digest).touch()
            _forget_oldest(self._in_cache)
        if self._output.age().is_earlier_format:  # An export must not modify an output in an older format.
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
    """Yield a local path with the target's content, downloading it if it is remote, or None if it does not exist."""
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
    # The parts are the Arrow files of results. An earlier pass is a job whose results another job reads as its input.
    sources = [part for output in outputs for part in output.parts()]
    for job in with_earlier_passes(jobs):
        sources.extend(manifest_files(job))
        sources.extend(file for _, file in attached_files(job))
    times = [0.0]
    for source in sources:
        with contextlib.suppress(OSError):
            times.append(source.stat().st_mtime)
    return max(times)
