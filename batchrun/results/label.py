"""Implements `batchrun.label`: runs a job on an in-memory table, and returns the table with answer columns added.

A job reads its input (the manifest) and its task from files. So both are first saved in a temporary folder that no
other process can change. The job that points at these files is called the private job. If the caller names an output
folder, both files are saved there too, so that commands like `batchrun export` work on it as on any other output.
"""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from batchrun.core.errors import Refusal
from batchrun.core.shards import WHOLE
from batchrun.io.files import json_bytes
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.run import run_job
from batchrun.jobs.signals import StopSignals
from batchrun.jobs.slurm.tasks import shard_of_task
from batchrun.manifests.formats.arrow import FOLDER_KEY
from batchrun.results.frames import opened_table
from batchrun.results.results import Results
from batchrun.results.wide import WideTable
from batchrun.tasks.file import checked_task, read_task
from batchrun.tasks.task import Task


class _Copies(NamedTuple):
    """The files in which a table and its task have been saved."""

    manifest: Path
    task: Path


def label_table(table: Any, task: Any, output: Any, job_of: Callable[..., Job]) -> Any:
    """Return the table with columns for its answers.

    `job_of` builds a job with the caller's other settings, from the keywords `manifest`, `task` and `output`.
    """
    checked = _checked_task(task)
    id_column = "id" if checked.id is None else checked.id
    rows, attach = opened_table(table, id_column)
    with tempfile.TemporaryDirectory() as scratch:
        private_folder = OutputFolder(Path(scratch, "results"))
        private_copies = _save_copies(private_folder, rows, checked)
        private_job = job_of(manifest=private_copies.manifest, task=private_copies.task, output=private_folder.path)
        _check_table(private_job)
        chosen_output = output or checked.settings.get("output")
        if not chosen_output:
            return attach(_run_for_answers(private_job, private_copies))

        folder = OutputFolder(job_of(manifest=private_job.manifest, output=chosen_output).output_path)
        with _output_lock(folder):
            copies = _save_copies(folder, rows, checked)
            job_with_output = replace(private_job, output=folder.path)
            return attach(_run_for_answers(job_with_output, copies))


def _checked_task(task: Any) -> Task:
    """Return the task that the caller gave as a dict or as the path of a file."""
    if isinstance(task, Mapping):
        return checked_task(task, "task", Path.cwd())
    if isinstance(task, str | os.PathLike):
        return read_task(Path(task))
    raise Refusal(f"task is a {type(task).__name__}; give a dict, or the path of a task file")


def _check_table(private_job: Job) -> None:
    """Validate the table before touching the output. In errors, say "the table" rather than the temporary path."""
    try:
        Indexer(private_job).index(WHOLE)
    except Refusal as refusal:
        copy = private_job.manifest[0]
        message = str(refusal).replace(f"manifest {copy}", "the table").replace(str(copy), "the table")
        raise Refusal(message) from None


def _run_for_answers(private_job: Job, copies: _Copies) -> pa.Table:
    """Run the job on the saved `copies` of the table and the task, and return the answer columns.

    Another process may overwrite the copies in a shared output folder. So the stored answers are matched against the
    private job's files, which guarantees that each returned answer belongs to the caller's own row.
    """
    folder = OutputFolder(private_job.output_path)
    shard = private_job.shard or shard_of_task(folder)  # Under SLURM, the environment chooses the shard.
    job = replace(private_job, manifest=(copies.manifest,), task=copies.task, shard=shard)
    job = job.with_task(private_job.task_content)  # Use the caller's task even if its copy has been overwritten.
    for line in run_job(job, StopSignals()).lines():
        console.say(line)

    index = Indexer(private_job).index(WHOLE)
    results = Results(folder, task=private_job.task)
    # The wide table has one row per input row. `wide.added` is the schema of its answer columns.
    wide = WideTable(results, index, job, results.corrections(), scratch=None)
    is_partial = job.limit or job.sample or shard.count > 1  # Such a run leaves rows unanswered by design.
    if wide.num_unanswered and not is_partial:
        raise Refusal(
            f"another process has stored the answers to another table in {job.output_path}; "
            "give each table an output of its own"
        )
    added = pa.concat_tables(batch.select(wide.added.names) for batch in wide.tables())
    return added.replace_schema_metadata()  # Drop the metadata, which describes the input's columns.


@contextlib.contextmanager
def _output_lock(folder: OutputFolder) -> Iterator[None]:
    """Lock the output folder, waiting for any other `label` call that is using it.

    If the file system has no locks, carry on without one. `_run_for_answers` then raises if another call interfered.
    """
    path = folder.state / "label.lock"
    folder.check_writable()
    folder.write(path, [], replace=False)  # Create the lock file, unless it exists.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            lock = stack.enter_context(path.open("ab"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                console.say(f"waiting for another call that uses {folder.path}")
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _save_copies(folder: OutputFolder, rows: pa.Table, task: Task) -> _Copies:
    """Save the table and the task in the output's state folder, where batchrun keeps its internal files."""
    copies = _Copies(manifest=folder.state / "table.arrow", task=folder.state / "task.json")
    # Relative paths in the table's cells start from the caller's working directory, and not from the copy's folder.
    metadata = (rows.schema.metadata or {}) | {FOLDER_KEY: os.getcwdb()}
    rows = rows.replace_schema_metadata(metadata)
    rows = rows.unify_dictionaries()  # An Arrow file allows only one dictionary per column.
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, rows.schema) as writer:
        writer.write_table(rows)

    folder.check_writable()
    folder.write(copies.manifest, [sink.getvalue()])
    try:
        folder.write(copies.task, [json_bytes(task.to_dict())])
    except TypeError as error:
        raise Refusal(f"task holds a value that is not plain data: {error}") from error
    return copies
