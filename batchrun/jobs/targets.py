"""Checks and writes targets: the files that a command makes for the user, such as an export or a tuned task.

A target must never overwrite one of the job's inputs, or be put where the next run would read it as an input.
The manifest is the job's input data: a file, a folder or a glob pattern. It may also be the output folder of another
job, which is then called an earlier pass.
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

# Task files are ignored when a folder is read as a manifest, so they can safely be written there. Any other target
# would be read as data, or would cause the folder to be refused.
_TASK_SUFFIXES = (".yaml", ".yml")
# `glob.escape` writes a literal wildcard character in brackets, like [*].
_ESCAPED_WILDCARD = re.compile(r"\[([*?[])\]")


def followed(target: Path) -> Path:
    """Return the real path of a local target, with symbolic links resolved. The file need not exist."""
    return Path(os.path.realpath(target))


def check_target(target: Path, jobs: list[Job]) -> None:
    """Refuse a target that cannot be written, or that is an input of these jobs or of their earlier passes.

    The last job is the current one. For it, also refuse a target that its manifest would include once written, or that
    a row names as its document.
    """
    if not is_remote(target):
        _check_writable(target)
    for job in with_earlier_passes(jobs):
        _refuse_input(target, job)
    for job in with_earlier_passes(jobs[-1:]):
        _refuse_future_manifest_file(target, job)
        _refuse_document(target, job)


def refuse_gold_file(target: Path, gold_files: Iterable[Path]) -> None:
    """Refuse a target that is one of the files from which the command reads gold labels."""
    if any(_is_same_file(target, file) for file in matching_files(gold_files)):
        raise Refusal(f"{target} is also the --gold-file, whose labels would be lost; name another file")


@contextlib.contextmanager
def writing(target: Path, readers: Readers = PUBLIC) -> Iterator[BinaryIO]:
    """Yield a temporary file that becomes the target when the block ends.

    `readers` sets who may read a new target. An existing target keeps its permissions.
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
    """Turn a failure to write, such as a full disk, into a JobError that names the target."""
    try:
        yield
    except BrokenPipeError:  # The reader closed the pipe early, as `head` does. That is not a failure to write.
        raise
    except OSError as error:
        cause = error.strerror or error
        raise JobError(f"cannot write {target}: {cause}; fix this, or name another place with --to") from error


@contextlib.contextmanager
def _uploading(target: Path) -> Iterator[BinaryIO]:
    """Yield a local temporary file, and upload it to the remote target only once it is complete."""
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
        if _would_be_in_manifest(target, manifest):
            raise Refusal(
                f"{url_of(target)} would be read as a part of the manifest {url_of(manifest)}; "
                "name a file that it does not include"
            )


def _refuse_document(target: Path, job: Job) -> None:
    if not os.path.exists(target):  # A new file overwrites nothing, so the manifest need not be scanned.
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
    # Model files in the Hugging Face cache are links into another folder, so check the unresolved parent as well.
    if any(_is_same_file(place, model) for place in (path, path.parent, target.parent)):
        raise Refusal(f"{target} belongs to the model; name another file")


def _is_same_file(first: Path, second: Path) -> bool:
    """Return whether two paths refer to the same existing file."""
    try:
        return first.samefile(second)
    except (OSError, ValueError):
        return False


def _would_be_in_manifest(target: Path, manifest: Path) -> bool:
    """Return whether the manifest's name, pattern or folder would include the target, once that is written."""
    if is_remote(target) != is_remote(manifest):
        return False
    if is_remote(target):
        return _includes(manifest.parts, target.parts)
    if (manifest / "state.json").is_file():  # A saved Hugging Face dataset consists only of the files listed there.
        return False
    pattern = _resolved_pattern(manifest)
    # If the target is a link, the manifest could include either the link itself or the file that it points to.
    paths = {followed(target), followed(target.parent) / target.name}
    return any(_includes(pattern.parts, path.parts) for path in paths)


def _resolved_pattern(manifest: Path) -> Path:
    """Return the manifest as an absolute glob pattern, with links resolved in the folders before any wildcard."""
    if not is_pattern(manifest):
        return Path(glob.escape(str(followed(manifest))))
    fixed_prefix = manifest
    while glob.has_magic(_ESCAPED_WILDCARD.sub("", str(fixed_prefix))):
        fixed_prefix = fixed_prefix.parent
    unescaped_prefix = Path(_ESCAPED_WILDCARD.sub(r"\1", str(fixed_prefix)))
    real_prefix = Path(glob.escape(str(followed(unescaped_prefix))))
    return real_prefix / manifest.relative_to(fixed_prefix)


def _includes(pattern: tuple[str, ...], path: tuple[str, ...]) -> bool:
    """Return whether a glob pattern matches the path, or a folder whose manifest files would include the path.

    Both arguments are sequences of path components, as in `Path.parts`.
    """
    if not path:
        return not pattern
    if not pattern:  # The pattern has matched a folder, and `path` lies below it.
        is_hidden = any(name.startswith(".") for name in path)
        return not is_hidden and not path[-1].lower().endswith(_TASK_SUFFIXES)

    if pattern[0] == "**" and _includes(pattern[1:], path):  # `**` can match zero folders.
        return True
    if path[0].startswith(".") and not pattern[0].startswith("."):  # Wildcards skip hidden names.
        return False
    if pattern[0] == "**":
        return _includes(pattern, path[1:])
    return fnmatchcase(path[0], pattern[0]) and _includes(pattern[1:], path[1:])
