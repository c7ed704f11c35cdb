"""Lists the local files and folders that a job reads.

Commands use the lists to avoid overwriting an input, and to give their output no wider read permissions than the
inputs have. A job may use another job's output folder as its manifest. That other job is called a first pass.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from batchrun.core.errors import Refusal, RowError
from batchrun.core.remote import is_remote
from batchrun.io.folder import OutputFolder
from batchrun.io.permissions import Readers
from batchrun.jobs import records
from batchrun.jobs.job import Job
from batchrun.manifests.formats.files import files_below
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import ParseOptions
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import Fields, Notation, folded
from batchrun.tasks.task import THE_TASK, ExampleFile, Task

# The number of records to search for a document path. If none of them has one, the rest are assumed to have none.
_RECORDS_TRIED = 1000


def is_first_pass(manifest: Path) -> bool:
    """Return whether a manifest is the results of another job."""
    return (manifest / "_batchrun").is_dir()


def with_earlier_passes(jobs: Iterable[Job]) -> list[Job]:
    """Return the jobs, followed by the latest job of every output that they read, directly or through others."""
    all_jobs = list(jobs)
    visited: set[Path] = set()
    for job in all_jobs:  # The loop also visits the jobs that it appends.
        for manifest in job.manifest:
            if not is_first_pass(manifest) or manifest.resolve() in visited:
                continue
            visited.add(manifest.resolve())
            record = records.latest(OutputFolder(manifest))
            if record is not None:
                all_jobs.append(record.job)
    return all_jobs


def manifest_files(job: Job) -> Iterator[Path]:
    """Yield the local files and folders that the job's manifest names, and the files that its patterns match."""
    for manifest in job.manifest:
        if is_remote(manifest):
            continue
        yield manifest
        if not is_first_pass(manifest):
            with contextlib.suppress(Refusal):
                yield from matching_files([manifest])


def attached_files(job: Job) -> Iterator[tuple[str, Path]]:
    """Yield every file besides the manifest that the job's flags or its task name, with the name of its setting."""
    settings = {
        "task": job.task,
        "questions": job.questions,
        "adapter": job.adapter,
        "prompt_format": job.prompt_format,
        "chat_template": job.chat_template,
        "tokenizer": job.file_options.tokenizer,
        "pass2": job.file_options.pass2,
        "model_code": job.file_options.model_code,
    }
    yield from _paths_among(settings)
    try:
        task = job.task_content
    except Refusal:  # The task file is missing or invalid, so use the copy in the output folder.
        task = records.last_task(OutputFolder(job.output_path))
    if task is None:
        return
    yield from _paths_among({name: task.settings.get(name) for name in ("json_schema", "model_config")})
    for question in task.questions.values():
        yield from _paths_among({"json_schema": question.settings.get("json_schema"), "head": question.head})
        if isinstance(question.examples, ExampleFile):
            yield "examples", Path(question.examples.path)


def document_files(job: Job) -> Iterator[Path]:
    """Yield the files that the rows of a local manifest name as their documents.

    Most jobs have no such files. To avoid reading their whole manifest, stop if none of the first records names one.
    """
    if any(is_remote(manifest) or is_first_pass(manifest) for manifest in job.manifest):
        return
    with contextlib.suppress(Refusal):  # A manifest that cannot be read names nothing.
        task = job.task_content
        if task and task.document_path is None:
            return
        document_of = _document_path_reader(task)
        reading = ParseOptions(encoding=job.encoding, header=job.columns, table=job.table, any_columns=True)
        refers_to_files = task is not None  # Any task that gets here has `document_path`, so read all its records.
        manifest = Manifest(job.manifest, reading, lambda warning: None)
        for source, _, position, record in manifest.records():
            name = None if isinstance(record, RowError) else document_of(record)
            if isinstance(name, str):
                refers_to_files = True
                # The path is relative to the manifest's folder. A task falls back on the task file's folder.
                if task and not os.path.exists(source.folder / name):
                    yield Path(task.folder, name)
                else:
                    yield source.folder / name
            elif position >= _RECORDS_TRIED and not refers_to_files:
                return


def _document_path_reader(task: Task | None) -> Callable[[Fields], Any]:
    """Return a function that gives the path of a record's document, or None if the record names none."""
    if task is None or task.document_path is None:
        return _document_path_cell
    from batchrun.tasks.templates import Expression  # Imported late, so that jinja2 is loaded only if needed.

    expression = Expression("document_path", task.document_path, THE_TASK)

    def evaluate(record: Fields) -> Any:
        try:
            return expression(record, Notation.PLAIN)
        except RowError:
            return None

    return evaluate


def _document_path_cell(record: Fields) -> Any:
    """Return the value in the record's `document_path` column, whatever the case of its name, or None."""
    for name, value in record.items():
        if folded(name) == "document_path":
            return value
    return None


def readers_of(jobs: Iterable[Job], outputs: Iterable[Path] = ()) -> Readers:
    """Return the users who have permission to read all of these jobs' manifests and all of these output folders."""
    sources = list(outputs)
    for job in with_earlier_passes(jobs):
        for path in manifest_files(job):
            sources.append(path)
            if path.is_dir() and not is_first_pass(path):  # It is a folder of documents.
                sources.extend(files_below(path))
    return Readers.of(sources)


def _paths_among(settings: dict[str, Any]) -> Iterator[tuple[str, Path]]:
    """Yield the name and the path of each setting whose value may name a file."""
    for name, value in settings.items():
        if isinstance(value, str | Path):
            yield name, Path(value)
