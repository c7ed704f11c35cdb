"""One row for each record of the manifest: its own columns, and a label and a confidence for each question."""

from collections.abc import Iterator
from itertools import groupby, islice, repeat
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from batchrun.errors import Refusal, RowError
from batchrun.io import export
from batchrun.io.schema import Row
from batchrun.io.stored import look_up
from batchrun.jobs import console
from batchrun.jobs.plan import plan_as_last_run
from batchrun.jobs.properties import JSON_TEXT, property_types, property_values
from batchrun.jobs.results import Results
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.table import OwnColumns
from batchrun.quality import beliefs
from batchrun.quality.calibration import Corrections
from batchrun.requests import Request

_MOST_QUESTIONS = 2000
_TYPES = {
    **{"label": pa.string(), "labels": pa.list_(pa.string()), "confidence": pa.float64()},
    **{"expected": pa.float64(), "text": pa.string(), "texts": pa.list_(pa.string())},
    **{"truncated": pa.bool_(), "read_share": pa.float64(), "chunk": pa.int32()},
    **{"needs_review": pa.bool_(), "reasoning": pa.string(), "answered_by": pa.string(), "error": pa.string()},
}
_UNANSWERED = {"error": "it has no current answer; run the job again", "needs_review": True}


class OtherAnswers(Protocol):
    question_ids: set[str | None]

    def applied(self, row: Row) -> Row: ...


class WideTable:
    """A row that a task's `where` left out is there too, with nulls."""

    def __init__(
        self,
        results: Results,
        index: ManifestIndex,
        on_mismatch: str,
        corrections: Corrections,
        scratch: Path | None,
        overlay: OtherAnswers | None = None,
    ) -> None:
        self._results, self._index, self._corrections, self._scratch = results, index, corrections, scratch
        self._overlay = overlay
        self._plan = plan_as_last_run(results.folder, index, results.stored, on_mismatch)
        if missing := int(self._plan.needs_answer.sum()):
            console.warn(f"{missing:,} requests have no current answer, and are marked so in the error columns")
        self._own = OwnColumns(index.manifest)
        self._names: dict[tuple[str | None, Any], str] = {}  # By question id, and by a kind or a property's path.
        self._question_ids: list[str | None] = []  # Of each request.
        self._properties: dict[str | None, dict[Any, pa.DataType]] = {}
        self._chunked: set[str | None] = set()
        self.added = self._added_columns()
        self.schema = pa.schema([*self._own.schema, *self.added])

    def tables(self) -> Iterator[pa.Table]:
        answers = self._answers()
        for own in self._own.tables():
            added = pa.Table.from_pylist(list(islice(answers, len(own))), self.added)
            yield pa.table([*own.columns, *added.columns], self.schema)

    def _added_columns(self) -> pa.Schema:
        kinds: dict[str | None, set[str]] = {}
        is_lacking = self._plan.needs_answer | self._plan.has_error
        known: dict[str | None, str | None] = {}
        for at, request in self._index.requests(np.arange(len(self._index.entries))):
            self._question_ids.append(known.setdefault(request.question_id, request.question_id))
            kinds.setdefault(request.question_id, set()).update(_kinds_of(request), ["error"] * int(is_lacking[at]))
            if not isinstance(request.query, RowError) and (schema := request.query.settings.json_schema):
                types = self._properties.setdefault(request.question_id, {})
                types |= {
                    x: kind if types.get(x, kind) == kind else JSON_TEXT for x, kind in property_types(schema).items()
                }
        if len(kinds) > _MOST_QUESTIONS:
            raise Refusal(f"--wide would have columns for {len(kinds):,} question ids; export without it")
        for table in export.in_stored_order(self._results.folder, self._results.stored):  # Only the model knows.
            for name in kinds.keys() & table["question_id"].filter(table["reasoning"].is_valid()).unique().to_pylist():
                kinds[name].add("reasoning")
        self._chunked = {name for name, own in kinds.items() if "texts" in own}
        usual = {
            (name, kind): of_kind
            for name, own in kinds.items()
            for kind, of_kind in _TYPES.items()
            if kind in own
            or (kind == "needs_review" and name in self._corrections.fits)
            or (kind == "answered_by" and self._overlay and name in self._overlay.question_ids)
        }
        typed = {
            (name, path): pa.list_(kind) if name in self._chunked else kind
            for name, types in self._properties.items()
            for path, kind in types.items()
        }
        taken = set(self._own.schema.names)
        for question_id, kind in usual | typed:  # In this order, so that a property never takes a usual column's name.
            name = (
                f"{'predicted' if question_id is None else question_id}_{kind if type(kind) is str else '_'.join(kind)}"
            )
            while name in taken:
                name = f"batchrun_{name}"
            taken.add(self._names.setdefault((question_id, kind), name))
        places = {name: place for place, name in enumerate(kinds)}
        by_question = sorted((usual | typed).items(), key=lambda item: places[item[0][0]])
        return pa.schema({self._names[key]: kind for key, kind in by_question})

    def _answers(self) -> Iterator[Row]:
        """The added cells of each record."""
        stored, entries, stands = self._results.stored, self._index.entries, ~self._plan.needs_answer
        ranks = export.ranks_with_first(look_up(stored.current["key"], entries["key"][stands])[1], len(stored.current))
        rows, done = export.as_rows(export.in_order(self._results.folder, stored, ranks, self._scratch)), 0
        for position, requests in groupby(range(len(entries)), entries["position"].item):
            cells: Row = {}
            for at in requests:
                question_id = self._question_ids[at]
                values = self._cells(self._corrections.applied(next(rows))) if stands[at] else _UNANSWERED
                cells |= {self._names[question_id, k]: v for k, v in values.items() if (question_id, k) in self._names}
            yield from [*repeat({}, position - done - 1), cells]
            done = position
        yield from repeat({}, self._index.num_records - done)

    def _cells(self, row: Row) -> dict[Any, Any]:
        row = self._overlay.applied(row) if self._overlay else row
        cells: dict[Any, Any] = _values(row)
        if types := self._properties.get(row["question_id"]):
            try:
                found = [property_values(text, types) for text in row["texts"] or [row["text"]]]
                is_list = row["question_id"] in self._chunked and row["text"] is not None
                cells |= {path: [each[path] for each in found] for path in types} if is_list else found[0]
            except (ValueError, TypeError) as error:
                console.warn(f"id {row['id']} has no typed values: {error}")
        return cells


def _kinds_of(request: Request) -> list[str]:
    query = request.query
    if isinstance(query, RowError):
        return []
    kinds = ["read_share"] * (query.settings.long != "error")
    if not query.choices:
        return [*kinds, "text", "truncated", *["texts"] * (query.settings.long == "chunks")]
    kinds += ["labels" if query.question_type == "multi_label" else "label", "confidence"]
    kinds += ["reasoning"] * (query.settings.reason > 0)
    return kinds + ["expected"] * (query.question_type == "ordered") + ["chunk"] * (query.settings.long == "chunks")


def _values(row: Row) -> Row:
    values = {name: row[name] for name in ("labels", "confidence", "text", "needs_review", "reasoning", "error")}
    if row["probabilities"] is not None and not beliefs.is_multi_label(row):
        values["label"] = beliefs.labels(row)[0]
    return values | {
        "answered_by": row.get("answered_by"),
        "texts": row["texts"],
        "chunk": row["deciding_chunk"],
        "read_share": row["document_characters"] and row["read_characters"] / row["document_characters"],
        "expected": row["expected_value"],
        "truncated": row["finish_reason"] and row["finish_reason"] == "length",
    }
