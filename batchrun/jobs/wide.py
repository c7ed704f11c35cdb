"""One row for each record of the manifest: its own columns, and a label and a confidence for each question."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.columns import grouped, with_cells
from batchrun.errors import Refusal
from batchrun.io.keys import strings_of
from batchrun.io.tables import Cursor, Sorter, in_batches
from batchrun.jobs import console
from batchrun.jobs.plan import plan_as_last_run
from batchrun.jobs.properties import JSON_TEXT, property_types, property_values
from batchrun.jobs.results import Results
from batchrun.manifests.catalogue import MOST_QUESTIONS, Form
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.table import OwnColumns
from batchrun.quality import beliefs
from batchrun.quality.calibration import Corrections

_TYPES = {
    **{"label": pa.string(), "labels": pa.list_(pa.string()), "confidence": pa.float64()},
    **{"expected": pa.float64(), "text": pa.string(), "texts": pa.list_(pa.string())},
    **{"truncated": pa.bool_(), "read_share": pa.float64(), "chunk": pa.int32()},
    **{"needs_review": pa.bool_(), "reasoning": pa.string(), "answered_by": pa.string(), "error": pa.string()},
}
_CELLS = pa.schema(_TYPES | {"id": pa.string()})
_READ = [
    *("id", "question_id", "status", "error", "text", "texts", "finish_reason", "reasoning", "type", "choices"),
    *("probabilities", "labels", "expected_value", "deciding_chunk", "read_characters", "document_characters"),
]
_UNANSWERED = {"error": "it has no current answer; run the job again", "needs_review": True}
_CELLS_AT_ONCE = 1 << 20


class OtherAnswers(Protocol):
    question_ids: set[str | None]

    def applied(self, table: pa.Table) -> pa.Table: ...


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
        if not index.questions.is_whole:
            raise Refusal(f"--wide would have columns for over {MOST_QUESTIONS:,} question ids; export without it")
        self._index, self._corrections, self._overlay = index, corrections, overlay
        plan = plan_as_last_run(results.folder, index, results.stored, on_mismatch)
        if missing := int(plan.needs_answer.sum()):
            console.warn(f"{missing:,} requests have no current answer, and are marked so in the error columns")
        self._stands, forms = ~plan.needs_answer, index.questions.forms()
        kinds = {name: {kind for form in own for kind in _kinds_of(form)} for name, own in forms}
        for number in np.unique(index.entries["question"][plan.needs_answer | plan.has_error]).tolist():
            kinds[forms[number][0]].add("error")
        ranks = np.full(len(results.stored.current) + 1, -1, plan.places.dtype)  # The last takes what is not stored.
        ranks[np.where(self._stands, plan.places, -1)] = np.arange(len(plan.places), dtype=ranks.dtype)
        del plan
        self._sorter = Sorter(len(index.entries), results.stored.size, scratch)
        for name in self._sort_cells(results, ranks) & kinds.keys():  # Only the model knows.
            kinds[name].add("reasoning")

        self._own = OwnColumns(index.manifest)
        self._question_ids = [name for name, _ in forms]
        self._properties = {name: types for name, own in forms if (types := _properties_of(own))}
        self._chunked = {name for name, own in kinds.items() if "texts" in own}
        # By question id, and by a kind or a property's path.
        self._names: dict[str | None, dict[Any, str]] = {name: {} for name in kinds}
        self.added = self._added_columns(kinds)
        self.schema = pa.schema([*self._own.schema, *self.added])

    def tables(self) -> Iterator[pa.Table]:
        """It can be gone through once."""
        answers, unanswered = Cursor(self._sorter.tables()), pa.Table.from_pylist([_UNANSWERED], _CELLS)
        positions, done, first = np.ascontiguousarray(self._index.entries["position"]), 0, 0
        for own in in_batches(self._own.tables(), max(min(_CELLS_AT_ONCE // max(len(self.schema), 1), 1 << 16), 256)):
            end = int(positions.searchsorted(np.uint32(done + len(own)), "right"))
            stands, numbers = self._stands[first:end], self._index.entries["question"][first:end]
            cells = pa.concat_tables([unanswered, *answers.take(int(stands.sum()))])
            sources, records = stands.cumsum() * stands, positions[first:end] - 1 - done
            added: dict[str, Any] = {each.name: None for each in self.added}
            for at in grouped(numbers):
                rows = np.full(len(own), -1)
                rows[records[at]] = sources[at]
                added |= self._columns_of(self._question_ids[numbers[at[0]]], cells, pa.array(rows, mask=rows < 0))
            columns = (pa.nulls(len(own), x.type) if added[x.name] is None else added[x.name] for x in self.added)
            yield pa.table([*own.columns, *columns], self.schema)
            done, first = done + len(own), end

    def _sort_cells(self, results: Results, ranks: np.ndarray) -> set[str | None]:
        """Returns the questions of which some row has reasoning."""
        stored, reasoning = results.stored, set()
        found = stored.fetch(results.folder, stored.current, None if self._overlay else _READ)
        for table in in_batches(each.append_column("rank", pa.array(ranks[places])) for places, each in found):
            own = table["rank"].to_numpy()
            table = self._corrections.applied(
                table.drop_columns("rank") if own.min() >= 0 else table.drop_columns("rank").filter(own >= 0)
            )
            table = self._overlay.applied(table) if self._overlay else table
            reasoning |= set(table["question_id"].filter(table["reasoning"].is_valid()).unique().to_pylist())
            self._sorter.add(_cells_of(table), own[own >= 0])
        return reasoning

    def _added_columns(self, kinds: dict[str | None, set[str]]) -> pa.Schema:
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
            taken.add(self._names[question_id].setdefault(kind, name))
        places = {name: place for place, name in enumerate(kinds)}
        by_question = sorted((usual | typed).items(), key=lambda item: places[item[0][0]])
        return pa.schema({self._names[name][key]: kind for (name, key), kind in by_question})

    def _columns_of(self, question_id: str | None, cells: pa.Table, rows: pa.Array) -> dict[str, Any]:
        names = self._names[question_id]
        columns = {name: cells[kind].take(rows) for kind, name in names.items() if kind in _TYPES}
        if types := self._properties.get(question_id):
            own = cells.select(["id", "text", "texts"]).take(rows)
            found = zip(strings_of(own["id"]), strings_of(own["text"]), own["texts"].to_pylist(), strict=True)
            values = [self._typed_values(question_id, *each) for each in found]
            for path in types:
                columns[names[path]] = pa.array([each.get(path) for each in values], self.added.field(names[path]).type)
        return columns

    def _typed_values(self, question_id: str | None, request_id: str, text: str | None, texts: Any) -> dict[Any, Any]:
        types = self._properties[question_id]
        try:
            found = [property_values(each, types) for each in texts or [text]] if text is not None else []
        except (ValueError, TypeError) as error:
            console.warn(f"id {request_id} has no typed values: {error}")
            return {}
        if found and question_id in self._chunked:
            return {path: [each[path] for each in found] for path in types}
        return found[0] if found else {}


def _kinds_of(form: Form) -> list[str]:
    kinds = ["read_share"] * (form.long != "error")
    if not form.is_decision:
        return [*kinds, "text", "truncated", *["texts"] * (form.long == "chunks")]
    kinds += ["labels" if form.question_type == "multi_label" else "label", "confidence"]
    kinds += ["reasoning"] * form.reasons
    return kinds + ["expected"] * (form.question_type == "ordered") + ["chunk"] * (form.long == "chunks")


def _properties_of(forms: list[Form]) -> dict[Any, pa.DataType]:
    types: dict[Any, pa.DataType] = {}
    for schema in filter(None, (each.json_schema for each in forms)):
        types |= {x: kind if types.get(x, kind) == kind else JSON_TEXT for x, kind in property_types(schema).items()}
    return types


def _cells_of(table: pa.Table) -> pa.Table:
    read, whole = (table[name].cast(pa.float64()) for name in ("read_characters", "document_characters"))
    columns = dict(zip(table.schema.names, table.columns, strict=True)) | {
        "chunk": table["deciding_chunk"],
        "read_share": pc.divide(read, pc.max_element_wise(whole, 1.0)),
        "expected": table["expected_value"],
        "truncated": pc.equal(table["finish_reason"], "length"),
    }
    cells = pa.table([columns[x.name] if x.name in columns else pa.nulls(len(table), x.type) for x in _CELLS], _CELLS)
    for rows, found in beliefs.beliefs_in(table):
        if not found.is_multi_label:
            cells = with_cells(cells, "label", rows, beliefs.labels_in(table, rows, found).values)
    return cells
