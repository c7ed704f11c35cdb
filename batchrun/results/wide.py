"""One row for each record of the manifest: its own columns, and a label and a confidence for each question."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import grouped, has_value, with_cells
from batchrun.core.errors import Refusal
from batchrun.io.keys import strings_of
from batchrun.io.tables import Cursor, Sorter, in_batches
from batchrun.jobs import console
from batchrun.jobs.plan import plan_as_last_run
from batchrun.manifests.catalogue import MOST_QUESTIONS, Form
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.table import OwnColumns
from batchrun.quality import beliefs
from batchrun.quality.calibration import Corrections
from batchrun.results.properties import JSON_TEXT, LARGE_NUMBER, misfit_properties, property_types, property_values
from batchrun.results.results import Results
from batchrun.results.samples import SAMPLE_LISTS, SampleTable, WideBatch, sample_cells, with_single_samples

_TYPES = {
    **{"label": pa.string(), "labels": pa.list_(pa.string()), "confidence": pa.float64()},
    **{"expected": pa.float64(), "text": pa.string(), "texts": pa.list_(pa.string())},
    **{"truncated": pa.bool_(), "read_share": pa.float64(), "chunk": pa.int32()},
    **{"needs_review": pa.bool_(), "reasoning": pa.string(), "answered_by": pa.string(), "error": pa.string()},
}
_SAMPLE_TYPES = {kind: pa.list_(_TYPES[first]) for kind, first in SAMPLE_LISTS.items()}
_CELLS = pa.schema(_TYPES | _SAMPLE_TYPES | {"id": pa.string()})
_READ = [
    *("id", "question_id", "status", "error", "text", "texts", "finish_reason", "reasoning", "type", "choices"),
    *("probabilities", "labels", "expected_value", "deciding_chunk", "read_characters", "document_characters"),
    *("samples", "sample_reasonings"),
]
_UNANSWERED = {"error": "it has no current answer; run the job again", "needs_review": True}
_CELLS_AT_ONCE = 1 << 20


class OtherAnswers(Protocol):
    question_ids: set[str | None]

    def applied(self, table: pa.Table) -> pa.Table: ...


@dataclass(frozen=True)
class _OfEachSample:
    """Stands for the column that lists a property's value in every sample."""

    path: tuple[str, ...]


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
        self.num_unanswered = int(plan.needs_answer.sum())
        self._stands, forms = ~plan.needs_answer, index.questions.forms()
        error_counts = np.bincount(index.entries["question"][plan.has_error]).tolist()
        self.num_errors = {forms[number][0]: count for number, count in enumerate(error_counts) if count}
        kinds = {name: {kind for form in own for kind in _kinds_of(form)} for name, own in forms}
        for number in np.unique(index.entries["question"][plan.needs_answer | plan.has_error]).tolist():
            kinds[forms[number][0]].add("error")
        ranks = np.full(len(results.stored.current) + 1, -1, plan.places.dtype)  # The last takes what is not stored.
        ranks[np.where(self._stands, plan.places, -1)] = np.arange(len(plan.places), dtype=ranks.dtype)
        del plan
        self._sorter = Sorter(len(index.entries), results.stored.size, scratch)
        self._properties = {name: types for name, own in forms if (types := _properties_of(own))}
        # Their answers were written for other schemas too, so any value may be of another type.
        self._with_other_schemas = {name for name, own in forms if len({form.json_schema for form in own}) > 1}
        if overlay:
            self._with_other_schemas |= overlay.question_ids
        self._sort_cells(results, ranks, kinds)

        self._own = OwnColumns(index.manifest)
        self._question_ids = [name for name, _ in forms]
        self._chunked = {name for name, own in kinds.items() if "texts" in own}
        # By question id, and by a kind or a property's path.
        self._names: dict[str | None, dict[Any, str]] = {name: {} for name in kinds}
        self.added = self._added_columns(kinds)
        self.schema = pa.schema([*self._own.schema, *self.added], self._own.schema.metadata)

    def tables(self) -> Iterator[pa.Table]:
        """It can be gone through once."""
        return (batch.table for batch in self._batches(with_ids=False))

    def by_sample(self) -> tuple[pa.Schema, Iterator[pa.Table]]:
        """Return the table with one row for each sample, in place of `schema` and `tables`."""
        list_columns = {}
        for names in self._names.values():
            for key, name in names.items():
                if isinstance(key, _OfEachSample):
                    list_columns[names[key.path]] = name
                elif key in SAMPLE_LISTS:
                    list_columns[names[SAMPLE_LISTS[key]]] = name
        samples = SampleTable(self.schema, list_columns)
        return samples.schema, samples.tables(self._batches(with_ids=True))

    def columns_of(self, question_id: str | None) -> dict[Any, str]:
        """Return the names of a question's columns, by what they hold, such as "label" or a property's path."""
        return self._names[question_id]

    def _batches(self, with_ids: bool) -> Iterator[WideBatch]:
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
            request_ids = _request_ids(cells, records[stands], len(own)) if with_ids else None
            yield WideBatch(pa.table([*own.columns, *columns], self.schema), request_ids)
            done, first = done + len(own), end

    def _sort_cells(self, results: Results, ranks: np.ndarray, kinds: dict[str | None, set[str]]) -> None:
        """It also adds to each question's `kinds` those that only its answers show."""
        stored = results.stored
        found = stored.fetch(results.folder, stored.current, None if self._overlay else _READ)
        for table in in_batches(each.append_column("rank", pa.array(ranks[places])) for places, each in found):
            own = table["rank"].to_numpy()
            table = self._corrections.applied(
                table.drop_columns("rank") if own.min() >= 0 else table.drop_columns("rank").filter(own >= 0)
            )
            table = self._overlay.applied(table) if self._overlay else table
            cells = _cells_of(table)
            for kind in ("reasoning", "samples_reasoning", "samples"):
                for name in table["question_id"].filter(cells[kind].is_valid()).unique().to_pylist():
                    kinds[name].add(kind)
            self._widen_properties(table["question_id"], cells)
            self._sorter.add(cells, own[own >= 0])
        for own_kinds in kinds.values():
            if "samples_reasoning" in own_kinds:
                own_kinds.add("reasoning")
            if "samples" in own_kinds:
                own_kinds.update(("text", "truncated", "samples_truncated"))
                if "reasoning" in own_kinds:
                    own_kinds.add("samples_reasoning")

    def _widen_properties(self, question_ids: pa.ChunkedArray, cells: pa.Table) -> None:
        """Make a property's column JSON text if some answer has a value that its type cannot hold."""
        for question_id, types in self._properties.items():
            is_own = question_ids.is_null() if question_id is None else has_value(question_ids, question_id)
            own = cells.select(["text", "texts", "samples"]).filter(is_own)
            for texts in (own["text"], pc.list_flatten(own["texts"]), pc.list_flatten(own["samples"])):
                if question_id not in self._with_other_schemas:
                    texts = texts.filter(pc.match_substring_regex(texts, LARGE_NUMBER))
                for text in texts.to_pylist():
                    types.update(dict.fromkeys(misfit_properties(text, types), JSON_TEXT))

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
        sampled: dict[tuple[str | None, Any], pa.DataType] = {
            (name, kind): of_kind
            for name, own in kinds.items()
            for kind, of_kind in _SAMPLE_TYPES.items()
            if kind in own
        }
        for (name, path), of_path in typed.items():
            if "samples" in kinds[name]:
                sampled[name, _OfEachSample(path)] = pa.list_(of_path)
        columns = usual | typed | sampled  # In this order, so that none takes a name that an earlier release gave.
        own_names = set(self._own.schema.names)
        taken = set(own_names)
        renamed = []
        for question_id, kind in columns:
            name = f"{'predicted' if question_id is None else question_id}_{_ending_of(kind)}"
            is_own_name = name in own_names
            while name in taken:
                name = f"batchrun_{name}"
            if is_own_name:
                renamed.append(name)
            taken.add(self._names[question_id].setdefault(kind, name))
        if renamed:
            console.say(f"the table keeps its own columns, so the new answers are in {', '.join(renamed)[:400]}")
        places = {name: place for place, name in enumerate(kinds)}
        by_question = sorted(columns.items(), key=lambda item: places[item[0][0]])
        return pa.schema({self._names[name][key]: kind for (name, key), kind in by_question})

    def _columns_of(self, question_id: str | None, cells: pa.Table, rows: pa.Array) -> dict[str, Any]:
        names = self._names[question_id]
        columns = {name: cells[kind].take(rows) for kind, name in names.items() if kind in _TYPES}
        for kind in SAMPLE_LISTS.keys() & names.keys():
            columns[names[kind]] = with_single_samples(cells, kind).take(rows)
        if types := self._properties.get(question_id):
            own = cells.select(["id", "text", "texts"]).take(rows)
            found = zip(strings_of(own["id"]), strings_of(own["text"]), own["texts"].to_pylist(), strict=True)
            values = [self._typed_values(question_id, *each) for each in found]
            for path in types:
                columns[names[path]] = pa.array([each.get(path) for each in values], self.added.field(names[path]).type)
            if "samples" in names:
                columns |= self._properties_of_samples(question_id, strings_of(own["id"]), columns[names["samples"]])
        return columns

    def _properties_of_samples(self, question_id: str | None, ids: Any, samples: pa.Array) -> dict[str, pa.Array]:
        values_by_row = []
        for request_id, texts in zip(ids, samples.to_pylist(), strict=True):
            values_by_row.append([self._typed_values(question_id, request_id, text, None) for text in texts or ()])
        columns = {}
        for path in self._properties[question_id]:
            name = self._names[question_id][_OfEachSample(path)]
            lists = [[values.get(path) for values in row] or None for row in values_by_row]
            columns[name] = pa.array(lists, self.added.field(name).type)
        return columns

    def _typed_values(self, question_id: str | None, request_id: str, text: str | None, texts: Any) -> dict[Any, Any]:
        types = self._properties[question_id]
        try:
            found = [property_values(each, types) for each in texts or [text]] if text is not None else []
        except ValueError as error:  # The answer does not follow its schema.
            console.warn(f"id {request_id} has no typed values: {error}")
            return {}
        if found and question_id in self._chunked:
            return {path: [each[path] for each in found] for path in types}
        return found[0] if found else {}


def _ending_of(key: str | tuple[str, ...] | _OfEachSample) -> str:
    if isinstance(key, _OfEachSample):
        return "_".join(("samples", *key.path))
    return key if isinstance(key, str) else "_".join(key)


def _request_ids(cells: pa.Table, answered_records: np.ndarray, num_records: int) -> pa.ChunkedArray:
    """Return each record's id. The first row of `cells` has none, and the rest belong to `answered_records`."""
    rows = np.zeros(num_records, np.int64)
    rows[answered_records] = np.arange(1, len(cells))
    return cells["id"].take(rows)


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
    del columns["samples"]  # The wide table's column of this name has only their texts.
    columns |= sample_cells(table)
    cells = pa.table([columns[x.name] if x.name in columns else pa.nulls(len(table), x.type) for x in _CELLS], _CELLS)
    for rows, found in beliefs.beliefs_in(table):
        if not found.is_multi_label:
            cells = with_cells(cells, "label", rows, beliefs.labels_in(table, rows, found).values)
    return cells
