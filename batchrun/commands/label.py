"""Labels a table that is in memory, as a job over a copy of it."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchrun.errors import Refusal
from batchrun.io.files import json_bytes
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.results import Results
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.run import run_job
from batchrun.jobs.signals import StopSignals
from batchrun.jobs.wide import WideTable
from batchrun.manifests.formats.arrow import FOLDER_KEY
from batchrun.manifests.tasks.file import checked_task, read_task
from batchrun.shards import WHOLE

Attach = Callable[[pa.Table], Any]  # Gives the user's table with more columns.


def label_table(table: Any, task: Any, output: Any, job_of: Callable[..., Job]) -> Any:
    """`job_of` takes a manifest, a task and an output."""
    rows, attach = _opened(table)
    if not isinstance(task, Mapping | str | os.PathLike):
        raise Refusal(f"task is a {type(task).__name__}; give a dict, or the path of a task file")
    content = checked_task(task, "task", Path.cwd()) if isinstance(task, Mapping) else read_task(Path(task))
    with tempfile.TemporaryDirectory() as scratch:
        # A first look refuses what is wrong before the output is touched.
        trial = job_of(**_saved(OutputFolder(Path(scratch, "results")), rows, content))
        job = trial
        if chosen := output or content.get("output"):
            folder = OutputFolder(job_of(manifest=trial.manifest, output=chosen).output_path)
            Indexer(trial).index(WHOLE)
            job = job_of(**_saved(folder, rows, content))
        for line in run_job(job, StopSignals()).lines():
            console.say(line)
        results = Results(OutputFolder(job.output_path))
        wide = WideTable(results, Indexer(job).index(WHOLE), job.on_mismatch, results.corrections(), None)
        return attach(pa.concat_tables(each.select(wide.added.names) for each in wide.tables()))


def _saved(folder: OutputFolder, rows: pa.Table, task: dict[str, Any]) -> dict[str, Path]:
    """In the output, so that its commands work on it as on any other."""
    manifest, task_file, sink = folder.state / "table.arrow", folder.state / "task.json", pa.BufferOutputStream()
    rows = rows.replace_schema_metadata((rows.schema.metadata or {}) | {FOLDER_KEY: os.getcwdb()}).unify_dictionaries()
    with pa.ipc.new_file(sink, rows.schema) as writer:
        writer.write_table(rows)
    folder.check_writable()
    folder.write(manifest, [sink.getvalue()])
    try:
        folder.write(task_file, [json_bytes(task)])
    except TypeError as error:
        raise Refusal(f"task holds a value that is not plain data: {error}") from error
    return {"manifest": manifest, "task": task_file, "output": folder.path}


def _opened(table: Any) -> tuple[pa.Table, Attach]:
    """Only the new columns are converted back, so the user's own keep their types and their index."""
    kinds = {(each.__module__.partition(".")[0], each.__name__) for each in type(table).__mro__}
    if isinstance(table, pa.Table):
        return table, lambda added: pa.table(
            [*table.columns, *added.columns], pa.schema([*table.schema, *added.schema], table.schema.metadata)
        )
    if ("polars", "DataFrame") in kinds:
        import polars

        return table.to_arrow(), lambda added: table.hstack(polars.DataFrame(added))
    if ("datasets", "Dataset") in kinds:
        import datasets

        rows = table.with_format("arrow")[:].replace_schema_metadata(table.features.arrow_schema.metadata)
        return rows, lambda added: datasets.concatenate_datasets([table, datasets.Dataset(added)], axis=1)
    if ("pandas", "DataFrame") in kinds:
        import pandas

        def attach(added: pa.Table) -> Any:
            frame = added.to_pandas(
                types_mapper={pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}.get
            )
            return pandas.concat([table, frame.set_axis(table.index)], axis=1)

        named = table.reset_index() if all(table.index.names) and not {*table.index.names} & {*table.columns} else table
        return pa.table([_from_pandas(column) for _, column in named.items()], list(map(str, named.columns))), attach
    raise Refusal(
        f"table is a {type(table).__name__}; give a DataFrame of pandas or Polars, a pyarrow.Table or a Dataset"
    )


def _from_pandas(column: Any) -> pa.Array:
    """One with values of several types becomes text."""
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if is_null else str(each) for each, is_null in zip(column, column.isna(), strict=True)])
