"""Defines `Job`: everything that a run is asked to do, as plain data.

`command_line.py` builds a job from settings. `records.py` stores it in the output, so its fields are a stored format.
"""

import glob
import os
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchrun.core.errors import Refusal
from batchrun.core.remote import is_remote
from batchrun.core.settings.table import PLAIN_STUDENT, EngineOptions, FileOptions, JobOptions
from batchrun.jobs import console
from batchrun.manifests.columns import Columns
from batchrun.manifests.formats.compression import uncompressed_name
from batchrun.manifests.parser import ParseOptions
from batchrun.manifests.patterns import is_pattern
from batchrun.manifests.shapes.context import short_model_name
from batchrun.tasks.attachments import Attachments
from batchrun.tasks.compiled import FileTask, FlagTask
from batchrun.tasks.plain import read_questions
from batchrun.tasks.task import Task

if TYPE_CHECKING:
    from batchrun.io.folder import OutputAge

# Each copy of a job reads the task's examples again, which would repeat the same warnings.
_warn_once = cache(console.warn)


@dataclass(frozen=True)
class Job(JobOptions):
    """The settings of a run, with what is derived from them: its task, its parsing options and its output folder."""

    # Validated request settings, such as `temperature`. They apply to requests that do not set their own.
    defaults: dict[str, Any] = field(default_factory=dict)
    engine: EngineOptions = field(default_factory=EngineOptions)
    file_options: FileOptions = field(default_factory=FileOptions)
    # The names of the settings that the user gave explicitly. These override the task file.
    given: tuple[str, ...] = field(default=(), compare=False)
    # True if the job was loaded only to read its results, as by `status` or `export`, and will not be run.
    only_reads: bool = field(default=False, compare=False)

    @cached_property
    def task_content(self) -> Task | None:
        """The parsed task file, read on first use. `self.task` is only its path."""
        if self.task is None:
            return None
        from batchrun.tasks.file import read_task  # Imported late, so that yaml is loaded only if needed.

        return read_task(self.task)

    def with_task(self, content: Task | None) -> "Job":
        """Return a copy of the job that uses this task, whatever its task file holds."""
        job = replace(self)
        job.__dict__["task_content"] = content  # This is where `cached_property` looks first.
        return job

    @cached_property
    def attachments(self) -> Attachments:
        """What the task's questions take from other files, such as few-shot examples."""
        return Attachments(
            self.task_content, self._reading_without_task, manifest=self.manifest, gold_as=self.gold_as, warn=_warn_once
        )

    @cached_property
    def reading(self) -> ParseOptions:
        """The options for parsing the manifest into requests, including the task from --task or --questions."""
        reading = self._reading_without_task
        if self.task_content is not None:
            # An adapter was trained on a particular prompt, and --prompt-format gives one.
            chooses_strategies = reading.first_format >= 5 and not (self.adapter or self.prompt_format)
            return replace(reading, task=FileTask(self.task_content, self.attachments.fields, chooses_strategies))
        columns = Columns(self.id_field, self.document_field)
        if self.questions:
            return replace(reading, task=FlagTask(columns, read_questions(self.questions), reading.first_format))
        if columns == Columns():  # Neither --id-field nor --document-field was given.
            return reading
        return replace(reading, columns=columns)

    @cached_property
    def _reading_without_task(self) -> ParseOptions:
        """The options for parsing the manifest, before the task and the id and document columns are added."""
        defaults = self.defaults
        if self.engine.max_length:
            # --max-length decides where long documents are cut. That changes the answer, so it goes into the request.
            defaults = {"chunk_tokens": self.engine.max_length} | defaults

        # Results of release 0.3 or earlier are read back with the parsing rules of the release that wrote them.
        earlier_rules = self.only_reads and self.output_age.is_earlier_format
        pdf = self.pdf
        if earlier_rules and pdf == "text":
            pdf = "skip-scans"  # Earlier releases skipped scanned pages.

        return ParseOptions(
            defaults=defaults,
            shard_by=self.shard_by,
            pdf=pdf,
            earlier_defaults=self.output_age.has_earlier_defaults,
            earlier_rules=earlier_rules,
            model_name=short_model_name(self.model),
            encoding=self.encoding,
            header=self.columns,
            table=self.table,
            first_format=self.output_age.first_format,
        )

    @cached_property
    def output_age(self) -> "OutputAge":
        """Whether an earlier release wrote the job's output, whose rules and defaults may then still apply."""
        from batchrun.io.folder import OutputAge, OutputFolder  # Imported late, since it loads pyarrow.

        if self.output is None and not self.manifest:
            return OutputAge()
        try:
            return OutputFolder(self.output_path).age()
        except Refusal:  # There is no usable output folder. A command that needs one reports that itself.
            return OutputAge()

    @property
    def hub_name(self) -> str:
        """The name of the repository that --revision refers to."""
        return self.file_options.tokenizer or self.model

    @property
    def fixed_precision(self) -> str | None:
        """The precision that the job requires, or None if it is to be chosen automatically."""
        if self.precision != "auto":
            return self.precision
        if self.file_options.model_code:
            # Casting a --model-code model may round its RoPE frequencies, so it is done only if the user asks.
            return "fp32"
        return None

    @property
    def output_path(self) -> Path:
        """The folder of the results: --output, or else NAME.results beside the manifest."""
        if self.output is not None:
            return self.output
        manifest, *other_manifests = self.manifest
        if other_manifests or is_pattern(manifest):
            raise Refusal("with several manifests or a pattern, give --output DIR")
        if is_remote(manifest):
            manifest = Path(manifest.name)  # The results go into the working directory.
        if not manifest.is_dir():
            return manifest.parent / f"{uncompressed_name(manifest).stem}.results"
        if manifest.name in ("", ".."):  # The manifest is "." or "..", so look up the folder's real name.
            manifest = Path(os.path.abspath(manifest))
        return manifest.parent / f"{manifest.name}.results"

    def with_absolute_paths(self) -> "Job":
        """Return a copy of the job that refers to the same files from any working directory."""
        tokenizer = _absolute_name(self.file_options.tokenizer)
        file_options = replace(_with_absolute_fields(self.file_options), tokenizer=tokenizer)
        engine = replace(_with_absolute_fields(self.engine), draft=_absolute_name(self.engine.draft))
        return replace(
            _with_absolute_fields(self),
            manifest=tuple(_absolute_manifest(path) for path in self.manifest),
            output=Path.cwd() / self.output_path,
            model=_absolute_name(self.model),
            student=self.student if self.student == PLAIN_STUDENT else _absolute_name(self.student),
            file_options=file_options,
            engine=engine,
        )


def _absolute_manifest(manifest: Path) -> Path:
    if is_remote(manifest):
        return manifest
    if is_pattern(manifest):  # Escape the working directory, whose name may contain characters such as "[".
        return Path(glob.escape(str(Path.cwd()))) / manifest
    return Path.cwd() / manifest


def _with_absolute_fields(options: Any) -> Any:
    """Return a copy of a dataclass in which every field that holds a path is absolute."""
    absolute_paths = {}
    for option in fields(options):
        value = getattr(options, option.name)
        if isinstance(value, Path):
            absolute_paths[option.name] = Path.cwd() / value
    return replace(options, **absolute_paths)


def _absolute_name(name: Any) -> Any:
    """Return the absolute path if `name` exists on disk. Otherwise it is a name on the hub, and stays as it is."""
    if name and os.path.exists(name):
        return str(Path.cwd() / name)
    return name
