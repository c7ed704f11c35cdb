"""Keeps an unfinished job's earlier answers from passing for current ones in an export.

A stored row is stale if its request has changed since, or if another model answered it. A key is a digest of a row's id
and question id.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from batchrun.core.columns import with_cells
from batchrun.core.errors import JobError
from batchrun.core.requests import KEY_TYPE
from batchrun.core.shards import WHOLE
from batchrun.io.keys import keys_of, look_up
from batchrun.io.tables import in_batches
from batchrun.jobs import console, records
from batchrun.jobs.plan import plan_as_last_run
from batchrun.jobs.resume.indexing import Indexer
from batchrun.results.results import Results

_STALE_CELLS = {
    "status": "error",
    "error_code": "stale",
    "error": "it answers an earlier request, or is of another model; run the job again",
}


def with_stale_rows_marked(tables: Iterator[pa.Table], results: Results) -> Iterator[pa.Table]:
    """Yield the same rows, with an error in each that the job has yet to replace. Their answers stay."""
    stale_keys = _stale_keys(results)
    if not len(stale_keys):
        yield from tables
        return
    console.warn(f"{len(stale_keys):,} rows are stale, and are marked as errors")
    for table in in_batches(tables):
        rows = np.flatnonzero(look_up(stale_keys, keys_of(table)) >= 0)
        for name, value in _STALE_CELLS.items():
            table = with_cells(table, name, rows, pa.repeat(value, len(rows)))
        yield table


def _stale_keys(results: Results) -> np.ndarray:
    """Return the sorted keys of the stored rows that a further run would replace.

    A complete output has none, since it is the whole record of the job that last ran.
    """
    no_keys = np.empty(0, KEY_TYPE)
    if results.is_complete or results.folder.age().is_earlier_format:
        return no_keys
    try:
        job = records.last_job(results.folder, {})
        if job is None:
            return no_keys
        index = Indexer(job).index(WHOLE)
    except JobError:  # The rows can be exported without their manifest, and `Results` has said that some may be stale.
        return no_keys
    plan = plan_as_last_run(results.folder, index, results.stored, job.on_mismatch)
    is_stored = plan.places >= 0
    return np.sort(index.entries["key"][is_stored & plan.needs_answer])
