"""Reads a job's stored results and updates them from its current manifest, for the commands that compute metrics.

The manifest is the job's input file, and it may have been edited since the run. A result row then gets the new
metadata, such as a corrected gold label. The row is marked stale if its request has changed or been removed, or if its
model is not that of the latest run.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchrun.core.columns import with_cells
from batchrun.core.errors import JobError, Refusal
from batchrun.core.shards import WHOLE
from batchrun.io.tables import in_batches
from batchrun.jobs import console, records
from batchrun.jobs.plan import plan_as_last_run
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.sources import manifest_files
from batchrun.manifests.index import ManifestIndex
from batchrun.quality import without_gold
from batchrun.quality.gold import STALE
from batchrun.results.results import Results

_COLUMNS = [
    "id",
    "question_id",
    "kind",
    "status",
    "error_code",
    "error",
    "text",
    "samples",
    "finish_reason",
    "type",
    "choices",
    "choice_index",
    "probabilities",
    "normalized_scores",
    "expected_value",
    "review_reason",
    "metadata",
    "fingerprint",
    "request_hash",
    *without_gold.COLUMNS,
]
_BATCH_SIZE = 4096  # The number of metadata values that are held as Python strings at a time.


class _Changes(NamedTuple):
    """How the manifest differs from the stored rows.

    A row's "place" is its index in `StoredIndex.current`, the array with an entry for each stored row's latest version.
    """

    is_stale: np.ndarray  # Whether the row at each place is stale.
    edited_places: np.ndarray  # The sorted places of the rows whose metadata has changed.
    new_metadata: pa.Array  # The new metadata for each of `edited_places`.
    num_dropped: int  # The number of stale rows whose requests have been removed from the manifest.

    def apply(self, places: np.ndarray, table: pa.Table) -> pa.Table:
        """Return the table with stale rows marked and metadata updated. `places` holds the place of each row."""
        stale_rows = np.flatnonzero(self.is_stale[places])
        table = with_cells(table, "status", stale_rows, pa.repeat(STALE, len(stale_rows)))
        # A place is in the sorted array if searches from the left and from the right end at different indices.
        edit_indices = self.edited_places.searchsorted(places)
        is_edited = self.edited_places.searchsorted(places, "right") > edit_indices
        edited_rows = np.flatnonzero(is_edited)
        return with_cells(table, "metadata", edited_rows, self.new_metadata.take(edit_indices[edited_rows]))


def current_tables(results: Results, given: Mapping[str, Any], columns: list[str] = _COLUMNS) -> Iterator[pa.Table]:
    """Yield the stored rows in batches, with the manifest's current metadata, and with status STALE where outdated.

    `given` holds the settings that override those of the latest run, such as a different manifest.
    """
    changes = _find_changes(results, given)
    stored = results.stored
    fetched = stored.fetch(results.folder, stored.current, columns)
    yield from in_batches(changes.apply(places, table) for places, table in fetched)

    output = results.folder.path
    num_outdated = int(changes.is_stale.sum()) - changes.num_dropped
    if num_outdated:
        console.warn(f"{num_outdated:,} rows of {output} are stale, and are not counted; run the job again")
    if changes.num_dropped:
        console.say(
            f"{changes.num_dropped:,} rows of {output} are no longer asked for, and are not counted; "
            "a run with --prune removes them"
        )


def _find_changes(results: Results, given: Mapping[str, Any]) -> _Changes:
    """Compare the stored rows with the manifest.

    If the manifest cannot be read, assume that nothing has changed. Raise instead if the rows may be out of date, or if
    the user named that manifest explicitly.
    """
    num_rows = len(results.stored.current)
    try:
        job = records.last_job(results.folder, given)
        if job is None:
            return _no_changes(num_rows)
        index = Indexer(job).index(WHOLE)  # WHOLE means all shards.
    except JobError as error:
        if _may_be_outdated(results) or given.get("manifest"):
            raise Refusal(f"the answers must be checked against their manifest: {error}") from error
        console.say(f"the rows are judged as they were stored, since their manifest cannot be read: {error}")
        return _no_changes(num_rows)

    plan = plan_as_last_run(results.folder, index, results.stored, job)
    is_stale = np.ones(num_rows, bool)
    # `plan.places` has the place of each request's stored row, or -1 if it has none.
    is_stale[plan.places[~plan.needs_answer]] = False
    edited_places = plan.places[plan.needs_metadata]
    metadata_batches = _metadata_batches(index, plan.needs_metadata)
    num_dropped = num_rows - int((plan.places >= 0).sum())
    del index, plan  # Free their per-request arrays, since sorting the metadata needs the memory.

    order = np.argsort(edited_places)
    return _Changes(
        is_stale=is_stale,
        edited_places=edited_places[order].astype(np.int64),
        new_metadata=pa.concat_arrays(metadata_batches).take(order),
        num_dropped=num_dropped,
    )


def _no_changes(num_rows: int) -> _Changes:
    return _Changes(
        is_stale=np.zeros(num_rows, bool),
        edited_places=np.zeros(0, int),
        new_metadata=pa.array([], pa.large_string()),
        num_dropped=0,
    )


def _metadata_batches(index: ManifestIndex, is_wanted: np.ndarray) -> list[pa.Array]:
    """Return the metadata of the requests that the mask selects, in the manifest's order."""
    batches = [pa.array([], pa.large_string())]  # `pa.concat_arrays` needs at least one array.
    metadata = (request.metadata for _, request in index.requests(is_wanted))
    while batch := list(islice(metadata, _BATCH_SIZE)):
        batches.append(pa.array(batch, pa.large_string()))
    return batches


def _may_be_outdated(results: Results) -> bool:
    """Return whether the stored rows may not match the manifest, judging without reading it.

    That is so if it was edited after the latest run started, or if the job is incomplete and an earlier run computed
    rows from a different manifest.
    """
    if not results.runs:
        return False
    latest = max(results.runs, key=lambda run: run.started_at)
    files = [path for path in manifest_files(latest.job) if path.is_file()]
    if any(path.stat().st_mtime > latest.started_at for path in files):
        return True
    if results.is_complete:
        return False
    earlier_runs = [run for run in results.runs if run.computed and run is not latest]
    return any(run.manifest_sha256 != latest.manifest_sha256 for run in earlier_runs)
