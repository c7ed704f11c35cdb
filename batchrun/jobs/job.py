"""A job, as plain data."""

import glob
import os
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchrun.core.errors import Refusal
from batchrun.core.remote import is_remote
from batchrun.core.settings.table import EngineOptions, FileOptions, JobOptions
from batchrun.jobs import console
from batchrun.manifests.columns import Columns
from batchrun.manifests.formats.compression import uncompressed_name
from batchrun.manifests.parser import Reading
from batchrun.manifests.patterns import is_pattern
from batchrun.manifests.shapes.context import short_model_name
from batchrun.tasks.attachments import Attachments
from batchrun.tasks.compiled import FileTask, FlagTask
from batchrun.tasks.plain import read_questions
from batchrun.tasks.task import Task

if TYPE_CHECKING:
    from batchrun.io.folder import OutputAge

_warn_once = cache(console.warn)  # A process reads a task's examples for several copies of its job.


@dataclass(frozen=True)
class Job(JobOptions):
    defaults: dict[str, Any] = field(default_factory=dict)  # Checked settings, for requests that lack their own.
    engine: EngineOptions = field(default_factory=EngineOptions)
    file_options: FileOptions = field(default_factory=FileOptions)
    given: tuple[str, ...] = field(default=(), compare=False)  # Settings given outright, which override a task's.
    only_reads: bool = field(default=False, compare=False)  # A command reads its results, and does not run it.

    @cached_property
    def task_content(self) -> Task | None:
        if self.task is None:
            return None
        from batchrun.tasks.file import read_task  # Imports yaml.

        return read_task(self.task)

    def with_task(self, content: Task | None) -> "Job":
        """Whatever its task's file holds."""
        job = replace(self)
        job.__dict__["task_content"] = content
        return job

    @cached_property
    def attachments(self) -> Attachments:
        return Attachments(
            self.task_content, self._bare_reading, manifest=self.manifest, gold_as=self.gold_as, warn=_warn_once
        )

    @cached_property
    def reading(self) -> Reading:
        """How the manifest is read, with the task that a task file or --questions gives."""
        reading = self._bare_reading
        if self.task_content is not None:
            return replace(reading, task=FileTask(self.task_content, self.attachments.fields))
        columns = Columns(self.id_field, self.document_field)
        if self.questions:
            return replace(reading, task=FlagTask(columns, read_questions(self.questions)))
        return reading if columns == Columns() else replace(reading, columns=columns)

    @cached_property
    def _bare_reading(self) -> Reading:
        """The reading without its task and its columns."""
        # Where a document is cut is part of its request.
        bound = {"chunk_tokens": self.engine.max_length} if self.engine.max_length else {}
        defaults = bound | self.defaults if self.task or "long" in self.defaults else self.defaults
        of_files: dict[str, Any] = {"encoding": self.encoding, "header": self.columns, "table": self.table}
        earlier_rules = self.only_reads and self.output_age.is_earlier_format
        pdf = "skip-scans" if earlier_rules and self.pdf == "text" else self.pdf  # Earlier releases skipped them.
        return Reading(
            defaults,
            self.shard_by,
            pdf,
            earlier_defaults=self.output_age.has_earlier_defaults,
            earlier_rules=earlier_rules,
            model_name=short_model_name(self.model),
            **of_files,
        )

    @cached_property
    def output_age(self) -> "OutputAge":
        from batchrun.io.folder import OutputAge, OutputFolder  # Imports pyarrow.

        if self.output is None and not self.manifest:
            return OutputAge()
        try:
            return OutputFolder(self.output_path).age()
        except Refusal:  # The job has no output yet, or the command that needs one will say what is wrong with it.
            return OutputAge()

    @property
    def hub_name(self) -> str:
        """What --revision is a revision of."""
        return self.file_options.tokenizer or self.model

    @property
    def set_precision(self) -> str | None:
        """None if it is left to the device. Code that is not ours is not cast unasked: that may round its RoPE."""
        return self.precision if self.precision != "auto" else "fp32" if self.file_options.model_code else None

    @property
    def output_path(self) -> Path:
        if self.output is not None:
            return self.output
        first, *others = self.manifest
        if others or is_pattern(first):
            raise Refusal("with several manifests or a pattern, give --output DIR")
        first = Path(first.name) if is_remote(first) else first
        if first.is_dir():
            first = Path(os.path.abspath(first)) if first.name in ("", "..") else first
            return first.parent / f"{first.name}.results"
        return first.parent / f"{uncompressed_name(first).stem}.results"

    def with_absolute_paths(self) -> "Job":
        here = Path.cwd()
        escaped = Path(glob.escape(str(here)))
        manifest = tuple(x if is_remote(x) else (escaped if is_pattern(x) else here) / x for x in self.manifest)
        job = replace(_absolute(self), manifest=manifest, output=here / self.output_path)
        options = replace(_absolute(self.file_options), tokenizer=_absolute_name(self.file_options.tokenizer))
        engine = replace(_absolute(self.engine), draft=_absolute_name(self.engine.draft))
        return replace(job, model=_absolute_name(self.model), file_options=options, engine=engine)


def _absolute(options: Any) -> Any:
    paths = {each.name: path for each in fields(options) if isinstance(path := getattr(options, each.name), Path)}
    return replace(options, **{name: Path.cwd() / path for name, path in paths.items()})


def _absolute_name(name: Any) -> Any:
    """Of what is a path if it exists, and else a name on the hub."""
    return str(Path.cwd() / name) if name and os.path.exists(name) else name
