"""Marks an unfinished job's outdated rows as errors in an export, so that nobody mistakes them for current ones.

A stored row is stale if its request has since changed in the manifest (the job's input file), or if it came from a
different model than the latest run's. A key is a digest of a row's id and question id.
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

# The values that are written into these columns of a stale row.
_STALE_CELLS = {
    "status": "error",
    "error_code": "stale",
    "error": "it answers an earlier request, or is of another model; run the job again",
}


def with_stale_rows_marked(tables: Iterator[pa.Table], results: Results) -> Iterator[pa.Table]:
    """Yield the same rows, with the stale ones marked as errors. Their answer columns are left as they are."""
    stale_keys = _stale_keys(results)
    if not len(stale_keys):
        yield from tables
        return
    console.warn(f"{len(stale_keys):,} rows are stale, and are marked as errors")
    for table in in_batches(tables):
        rows = np.flatnonzero(look_up(stale_keys, keys_of(table)) >= 0)  # `look_up` gives -1 for an absent key.
        for name, value in _STALE_CELLS.items():
            table = with_cells(table, name, rows, pa.repeat(value, len(rows)))
        yield table


def _stale_keys(results: Results) -> np.ndarray:
    """Return the sorted keys of the stored rows that a further run would replace.

    A completed job has none: its rows match the manifest as it was last run, even if that has been edited since.
    Results in an older storage format are not checked.
    """
    no_keys = np.empty(0, KEY_TYPE)
    if results.is_complete or results.folder.age().is_earlier_format:
        return no_keys
    try:
        job = records.last_job(results.folder, {})
        if job is None:
            return no_keys
        index = Indexer(job).index(WHOLE)
    except JobError:
        # The manifest cannot be read. Export the rows anyway, as `Results` has already warned that some may be stale.
        return no_keys
    plan = plan_as_last_run(results.folder, index, results.stored, job)
    is_stored = plan.places >= 0  # `places` is -1 for a request that has no stored row.
    return np.sort(index.entries["key"][is_stored & plan.needs_answer])
