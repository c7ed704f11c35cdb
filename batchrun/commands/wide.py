"""One row for each record of the manifest: its own columns, and a label and a confidence for each question."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from batchrun.commands.results import Results
from batchrun.errors import Refusal, RowError
from batchrun.io import export
from batchrun.io.schema import Row
from batchrun.io.stored import look_up
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.meaning import PIN
from batchrun.jobs.resume.plan import accepted_fingerprints, make_plan
from batchrun.manifests.table import OwnColumns
from batchrun.quality import beliefs
from batchrun.quality.calibration import Fit, applied
from batchrun.requests import Request
from batchrun.shards import WHOLE

_MOST_QUESTIONS = 2000
_TYPES = {
    **{"label": pa.string(), "labels": pa.list_(pa.string()), "confidence": pa.float64()},
    **{"expected": pa.float64(), "text": pa.string(), "truncated": pa.bool_()},
    **{"needs_review": pa.bool_(), "error": pa.string()},
}
_UNANSWERED = {"error": "it has no current answer; run the job again", "needs_review": True}


class WideTable:
    def __init__(self, results: Results, job: Job, fits: dict[str | None, Fit], scratch: Path | None) -> None:
        self._results, self._fits, self._scratch = results, fits, scratch
        self._indexer = Indexer(job)
        self._index = self._indexer.index(WHOLE)
        folder, stored = results.folder, results.stored
        accepted = accepted_fingerprints(stored, folder.identities(), folder.pinned(PIN) or {}, job.on_mismatch)
        self._plan = make_plan(folder, self._index, stored, accepted)
        if missing := int(self._plan.needs_answer.sum()):
            console.warn(f"{missing:,} requests have no current answer, and are marked so in the error columns")
        self._own = OwnColumns(self._index.manifest)
        self.num_rows = int(self._index.entries["position"][-1])
        self._names: dict[tuple[str | None, str], str] = {}
        self._question_ids: list[str | None] = []  # Of each request.
        self._added = self._added_columns()
        self.schema = pa.schema([*self._own.schema, *self._added])

    def tables(self) -> Iterator[pa.Table]:
        answers = self._answers()
        for own in self._own.tables():
            added = pa.Table.from_pylist(list(islice(answers, len(own))), self._added)
            yield pa.table([*own.columns, *added.columns], self.schema)
        self._indexer.check_unchanged()

    def _added_columns(self) -> pa.Schema:
        kinds: dict[str | None, set[str]] = {}
        is_lacking = self._plan.needs_answer | self._plan.has_error
        known: dict[str | None, str | None] = {}
        for at, request in self._index.requests(np.arange(len(self._index.entries))):
            self._question_ids.append(known.setdefault(request.question_id, request.question_id))
            kinds.setdefault(request.question_id, set()).update(_kinds_of(request), ["error"] * int(is_lacking[at]))
        if len(kinds) > _MOST_QUESTIONS:
            raise Refusal(f"--wide would have columns for {len(kinds):,} question ids; export without it")
        taken = set(self._own.schema.names)
        for question_id, own in kinds.items():
            for kind in (
                kind for kind in _TYPES if kind in own or (kind == "needs_review" and question_id in self._fits)
            ):
                name = f"{'predicted' if question_id is None else question_id}_{kind}"
                while name in taken:
                    name = f"batchrun_{name}"
                taken.add(self._names.setdefault((question_id, kind), name))
        return pa.schema({name: _TYPES[kind] for (_, kind), name in self._names.items()})

    def _answers(self) -> Iterator[Row]:
        """The added cells of each record."""
        stored, entries, stands = self._results.stored, self._index.entries, ~self._plan.needs_answer
        ranks = export.ranks_with_first(look_up(stored.current["key"], entries["key"][stands])[1], len(stored.current))
        rows = export.as_rows(export.in_order(self._results.folder, stored, ranks, self._scratch))
        for _, requests in groupby(range(len(entries)), entries["position"].item):
            cells: Row = {}
            for at in requests:
                question_id = self._question_ids[at]
                values = _values(applied(next(rows), self._fits.get(question_id))) if stands[at] else _UNANSWERED
                cells |= {self._names[question_id, k]: v for k, v in values.items() if (question_id, k) in self._names}
            yield cells


def _kinds_of(request: Request) -> list[str]:
    query = request.query
    if isinstance(query, RowError):
        return []
    if not query.choices:
        return ["text", "truncated"]
    label = "labels" if query.question_type == "multi_label" else "label"
    return [label, "confidence", *["expected"] * (query.question_type == "ordered")]


def _values(row: Row) -> Row:
    values = {name: row[name] for name in ("labels", "confidence", "text", "needs_review", "error")}
    if row["probabilities"] is not None and not beliefs.is_multi_label(row):
        values["label"] = beliefs.labels(row)[0]
    return values | {
        "expected": row["expected_value"],
        "truncated": row["finish_reason"] and row["finish_reason"] == "length",
    }
