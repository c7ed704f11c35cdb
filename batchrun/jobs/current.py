"""An output's rows as the manifest has them now."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from batchrun.errors import JobError
from batchrun.io.schema import Row
from batchrun.jobs import console, records
from batchrun.jobs.plan import plan_as_last_run
from batchrun.jobs.results import Results
from batchrun.jobs.resume.indexing import Indexer
from batchrun.quality.gold import STALE
from batchrun.requests import key_digest
from batchrun.shards import WHOLE

_JUDGED = [
    *("id", "question_id", "kind", "status", "error_code", "error", "text", "finish_reason", "type", "choices"),
    *("choice_index", "probabilities", "normalized_scores", "expected_value", "metadata", "request_hash"),
    "fingerprint",
]


def current_rows(results: Results, given: Mapping[str, Any], columns: list[str] = _JUDGED) -> Iterator[Row]:
    """With the manifest's metadata, and stale if it no longer asks what they answer."""
    try:
        job = records.last_job(results.folder, given)
        index = Indexer(job).index(WHOLE) if job else None
    except JobError as error:
        console.warn(f"the answers cannot be checked against their manifest, so some may be stale: {error}")
        job = index = None
    if job is None or index is None:
        yield from results.rows(columns)
        return
    plan = plan_as_last_run(results.folder, index, results.stored, job.on_mismatch)
    current, count = set(index.entries["key"][~plan.needs_answer].tolist()), 0
    edited = {(x.id, x.question_id): x.metadata for _, x in index.requests(np.flatnonzero(plan.needs_metadata))}
    for row in results.rows(columns):
        key = row["id"], row["question_id"]
        is_stale = key_digest(*key).rstrip(b"\0") not in current  # NumPy drops such bytes.
        count += is_stale
        yield row | {"status": STALE} if is_stale else row | {"metadata": edited.get(key, row["metadata"])}
    if count:
        console.warn(f"{count:,} rows of {results.folder.path} are stale, and are not counted; run the job again")
