"""An output's rows as the manifest has them now."""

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
from batchrun.quality.gold import STALE
from batchrun.results.results import Results

_JUDGED = [
    *("id", "question_id", "kind", "status", "error_code", "error", "text", "finish_reason", "type", "choices"),
    *("choice_index", "probabilities", "normalized_scores", "expected_value", "metadata", "fingerprint"),
    "request_hash",
]


class _Changes(NamedTuple):
    """By the places of the current entries."""

    is_stale: np.ndarray
    edited: np.ndarray  # In order.
    metadata: pa.Array  # Of those.
    num_left: int = 0  # Stale rows that the manifest no longer asks for at all.


def current_tables(results: Results, given: Mapping[str, Any], columns: list[str] = _JUDGED) -> Iterator[pa.Table]:
    """With the manifest's metadata, and stale if it no longer asks what they answer."""
    changes = _changes(results, given)

    def changed(places: np.ndarray, table: pa.Table) -> pa.Table:
        stale, edited = np.flatnonzero(changes.is_stale[places]), changes.edited.searchsorted(places)
        table = with_cells(table, "status", stale, pa.repeat(STALE, len(stale)))
        rows = np.flatnonzero(changes.edited.searchsorted(places, "right") > edited)
        return with_cells(table, "metadata", rows, changes.metadata.take(edited[rows]))

    stored = results.stored
    yield from in_batches(changed(*each) for each in stored.fetch(results.folder, stored.current, columns))
    output = results.folder.path
    if num_outdated := int(changes.is_stale.sum()) - changes.num_left:
        console.warn(f"{num_outdated:,} rows of {output} are stale, and are not counted; run the job again")
    if changes.num_left:
        console.say(
            f"{changes.num_left:,} rows of {output} are no longer asked for, and are not counted; "
            "a run with --prune removes them"
        )


def _changes(results: Results, given: Mapping[str, Any]) -> _Changes:
    is_stale, pieces = np.zeros(len(results.stored.current), bool), [pa.array([], pa.large_string())]
    try:
        job = records.last_job(results.folder, given)
        index = Indexer(job).index(WHOLE) if job else None
    except JobError as error:
        if _may_be_outdated(results) or given.get("manifest"):
            raise Refusal(f"the answers must be checked against their manifest: {error}") from error
        console.say(f"the rows are judged as they were stored, since their manifest cannot be read: {error}")
        job = index = None
    if job is None or index is None:
        return _Changes(is_stale, np.zeros(0, int), pieces[0])
    plan = plan_as_last_run(results.folder, index, results.stored, job.on_mismatch)
    is_stale[plan.places[~plan.needs_answer]] = True
    edited, metadata = plan.places[plan.needs_metadata], (x.metadata for _, x in index.requests(plan.needs_metadata))
    while some := list(islice(metadata, 4096)):
        pieces.append(pa.array(some, pa.large_string()))
    num_left = len(is_stale) - int((plan.places >= 0).sum())
    del index, metadata, plan
    order = np.argsort(edited)
    return _Changes(~is_stale, edited[order].astype(np.int64), pa.concat_arrays(pieces).take(order), num_left)


def _may_be_outdated(results: Results) -> bool:
    """Return True if the manifest was edited after the latest run, or that run left the rows of another in place."""
    if not results.runs:
        return False
    latest = max(results.runs, key=lambda run: run.started_at)
    files = [path for path in manifest_files(latest.job) if path.is_file()]
    if any(path.stat().st_mtime > latest.started_at for path in files):
        return True
    others = [run for run in results.runs if run.computed and run is not latest]
    is_one_job = all(run.manifest_sha256 == latest.manifest_sha256 for run in others)
    return not (results.is_complete or is_one_job)
