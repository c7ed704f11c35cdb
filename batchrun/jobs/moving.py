"""Updates the paths of a recorded job after its input files were moved or copied together with its results.

For example, if /a/data.results is now /b/data.results, the manifest /a/data.jsonl is looked for at /b/data.jsonl.
"""

import glob
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from batchrun.core.remote import is_remote
from batchrun.jobs.job import Job
from batchrun.manifests.patterns import is_pattern


def moved_with_output(job: Job, output: Path) -> Job:
    """Return the job with its paths moved in the same way as its output, which is now at `output`.

    A path stays as it was if nothing exists at its new location.
    """
    if job.output is None or os.path.realpath(job.output) == os.path.realpath(output):
        return job
    move = _Move(Path(os.path.abspath(job.output)), Path(os.path.abspath(output)))
    file_options = replace(move.options(job.file_options), tokenizer=move.name(job.file_options.tokenizer))
    engine = replace(move.options(job.engine), draft=move.name(job.engine.draft))
    return replace(
        move.options(job),
        manifest=tuple(map(move.manifest, job.manifest)),
        model=move.name(job.model),
        student=move.name(job.student),
        file_options=file_options,
        engine=engine,
    )


class _Move:
    """Translates the paths of a job whose output has moved, where the translated path exists."""

    def __init__(self, old_output: Path, new_output: Path) -> None:
        self._old_output = old_output
        self._new_output = new_output

    def path(self, old: Path) -> Path:
        """Return the path at the same place relative to the new output, or `old` if nothing is there."""
        new = _moved(old, str(self._old_output), str(self._new_output))
        return new if new.exists() else old

    def manifest(self, old: Path) -> Path:
        """Translate a manifest, which may also be a URL or a pattern."""
        if is_remote(old):
            return old
        new = self.path(old)
        if new != old or not is_pattern(old):
            return new
        # The folder names in a recorded pattern are glob-escaped, so escape both output paths to match.
        pattern = _moved(old, glob.escape(str(self._old_output)), glob.escape(str(self._new_output)))
        return pattern if any(glob.iglob(str(pattern), recursive=True)) else old

    def name(self, old: Any) -> Any:
        """Translate a setting that is either an absolute path or a name on the hub."""
        if old and os.path.isabs(old):
            return str(self.path(Path(old)))
        return old

    def options(self, options: Any) -> Any:
        """Return a copy of a dataclass with every field that holds a path translated."""
        new_paths = {}
        for field in fields(options):
            value = getattr(options, field.name)
            if isinstance(value, Path):
                new_paths[field.name] = self.path(value)
        return replace(options, **new_paths)


def _moved(path: Path, old_base: str, new_base: str) -> Path:
    """Take `path` relative to `old_base`, and return that relative path joined to `new_base`."""
    relative_path = os.path.relpath(path, old_base)
    return Path(os.path.normpath(os.path.join(new_base, relative_path)))
