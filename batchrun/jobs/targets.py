"""Checks and writes targets: the files that a command makes for the user, such as an export or a tuned task.

A target must never overwrite one of the job's inputs, nor lie where the next run would read it as one.
"""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import BinaryIO

from batchrun.core.errors import JobError, Refusal
from batchrun.core.remote import file_system, is_remote, url_of
from batchrun.io.files import atomic_file, temporary_beside
from batchrun.io.permissions import PUBLIC, Readers, create_like
from batchrun.jobs.job import Job
from batchrun.jobs.sources import attached_files, document_files, is_first_pass, manifest_files, with_earlier_passes
from batchrun.manifests.patterns import is_pattern, matching_files

# A task may lie in a manifest's folder. Any other file that we write would be read there, or have the folder refused.
_TASK_SUFFIXES = (".yaml", ".yml")
# `glob.escape` writes a literal wildcard character in brackets, like [*].
_ESCAPED_WILDCARD = re.compile(r"\[([*?[])\]")


def followed(target: Path) -> Path:
    """Return the file that a local target stands for, past any symbolic links. It need not exist."""
    return Path(os.path.realpath(target))


def check_target(target: Path, jobs: list[Job]) -> None:
    """Refuse a target that cannot be written, or that these jobs read. The last of them is the one in use."""
    if not is_remote(target):
        _check_writable(target)
    for job in with_earlier_passes(jobs):
        _refuse_input(target, job)
    for job in with_earlier_passes(jobs[-1:]):
        _refuse_future_manifest_file(target, job)
        _refuse_document(target, job)


def refuse_gold_file(target: Path, gold_files: Iterable[Path]) -> None:
    """Refuse a target that is among the files from which the command reads a person's labels."""
    if any(_is_same_file(target, file) for file in matching_files(gold_files)):
        raise Refusal(f"{target} is also the --gold-file, whose labels would be lost; name another file")


@contextlib.contextmanager
def writing(target: Path, readers: Readers = PUBLIC) -> Iterator[BinaryIO]:
    """Yield a temporary file that becomes the target when the block ends.

    A new target may be read by `readers`. One that exists keeps its permissions.
    """
    if is_remote(target):
        with _uploading(target) as file:
            yield file
        return
    path = followed(target)
    opener = partial(create_like, path) if path.exists() else readers.create
    with explaining_errors(target), atomic_file(path, temporary_beside(path), opener=opener) as file:
        yield file


@contextlib.contextmanager
def explaining_errors(target: Path | str) -> Iterator[None]:
    """Turn a full disk, or any other failure to write, into a message."""
    try:
        yield
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        raise
    except OSError as error:
        cause = error.strerror or error
        raise JobError(f"cannot write {target}: {cause}; fix this, or name another place with --to") from error


@contextlib.contextmanager
def _uploading(target: Path) -> Iterator[BinaryIO]:
    """Yield a local temporary file, and upload it to a remote target only when it is whole."""
    with explaining_errors(f"a temporary copy of {url_of(target)}"), tempfile.NamedTemporaryFile() as local_copy:
        with open(local_copy.name, "wb") as file:
            yield file
        with file_system(target, "write") as (store, name):
            store.put_file(local_copy.name, name)


def _check_writable(target: Path) -> None:
    path = followed(target)
    if os.path.lexists(path) and not path.is_file():
        raise Refusal(f"cannot write {target}, which is a folder or a device; name a file")
    if not os.path.isdir(path.parent):
        raise Refusal(f"cannot write {target}; name a file in a folder that exists")
    if not os.access(path.parent, os.W_OK | os.X_OK):
        raise Refusal(f"cannot write {target}: the folder {path.parent} is read-only; name a file in another")


def _refuse_future_manifest_file(target: Path, job: Job) -> None:
    for manifest in job.manifest:
        if _would_join(target, manifest):
            raise Refusal(
                f"{url_of(target)} would be read as a part of the manifest {url_of(manifest)}; "
                "name a file that it does not include"
            )


def _refuse_document(target: Path, job: Job) -> None:
    if not os.path.exists(target):  # This spares a reading of the whole manifest.
        return
    if any(_is_same_file(target, file) for file in document_files(job)):
        raise Refusal(f"{target} is a document that a row of the manifest names; name another file")


def _refuse_input(target: Path, job: Job) -> None:
    """Refuse a target that would overwrite the job's manifest, its model, or a file that a setting names."""
    if is_remote(target):
        if target in job.manifest:
            raise Refusal(f"{url_of(target)} is the job's manifest; name another file")
    else:
        _refuse_local_input(target, job)


def _refuse_local_input(target: Path, job: Job) -> None:
    path = followed(target)
    for manifest in job.manifest:
        if is_first_pass(manifest) and path.is_relative_to(followed(manifest)):
            raise Refusal(f"{target} is inside {manifest}, the results that this job reads; name another folder")
    if not path.exists():
        return
    if any(_is_same_file(path, file) for file in manifest_files(job)):
        raise Refusal(f"{target} is the manifest of this job, or of the pass before it; name another file")
    for setting, file in attached_files(job):
        if _is_same_file(path, file) or _is_same_file(path.parent, file):
            raise Refusal(f"{target} is read by the job, like its manifest, as its '{setting}'; name another file")
    model = Path(job.model)
    # The files in the hub's cache are links, so the target's own folder counts too.
    if any(_is_same_file(place, model) for place in (path, path.parent, target.parent)):
        raise Refusal(f"{target} belongs to the model; name another file")


def _is_same_file(first: Path, second: Path) -> bool:
    """Return whether two paths lead to one file that exists."""
    try:
        return first.samefile(second)
    except (OSError, ValueError):
        return False


def _would_join(target: Path, manifest: Path) -> bool:
    """Return whether the manifest's name, pattern or folder takes in the target, once that has been written."""
    if is_remote(target) != is_remote(manifest):
        return False
    if is_remote(target):
        return _takes_in(manifest.parts, target.parts)
    if (manifest / "state.json").is_file():  # A saved dataset lists its files.
        return False
    pattern = _without_links(manifest)
    # If the target is a link, it may be read under its own name or under that of the file behind it.
    paths = {followed(target), followed(target.parent) / target.name}
    return any(_takes_in(pattern.parts, path.parts) for path in paths)


def _without_links(manifest: Path) -> Path:
    """Return the manifest as an absolute pattern, in which the part before the first wildcard is a real path."""
    if not is_pattern(manifest):
        return Path(glob.escape(str(followed(manifest))))
    fixed_prefix = manifest
    while glob.has_magic(_ESCAPED_WILDCARD.sub("", str(fixed_prefix))):
        fixed_prefix = fixed_prefix.parent
    unescaped_prefix = Path(_ESCAPED_WILDCARD.sub(r"\1", str(fixed_prefix)))
    real_prefix = Path(glob.escape(str(followed(unescaped_prefix))))
    return real_prefix / manifest.relative_to(fixed_prefix)


def _takes_in(pattern: tuple[str, ...], path: tuple[str, ...]) -> bool:
    """Return whether a pattern matches a path as `glob` would, or matches a folder in which the path would be read."""
    if not path:
        return not pattern
    if not pattern:  # The pattern has matched a folder, and `path` lies below it.
        is_hidden = any(name.startswith(".") for name in path)
        return not is_hidden and not path[-1].lower().endswith(_TASK_SUFFIXES)

    if pattern[0] == "**" and _takes_in(pattern[1:], path):  # It may stand for no folder at all.
        return True
    if path[0].startswith(".") and not pattern[0].startswith("."):  # Wildcards skip hidden names.
        return False
    if pattern[0] == "**":
        return _takes_in(pattern, path[1:])
    return fnmatchcase(path[0], pattern[0]) and _takes_in(pattern[1:], path[1:])
