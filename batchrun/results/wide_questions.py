"""Chooses, names and fills each question's columns in the wide table, which is the input table plus its answers.

A cell is one value that an answer adds to the table, such as its label (`wide_cells.py`). A property is a field of a
JSON answer, declared in the question's JSON schema. A form holds the settings of a request that determine its columns.
Different input rows may ask the same question in different forms. `wide.py` drives this module.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import has_value
from batchrun.core.extraction import WHOLE_TEXT
from batchrun.core.properties import (
    JSON_TEXT,
    LARGE_NUMBER,
    PropertyPath,
    PropertyTypes,
    misfit_properties,
    property_types,
    property_values,
)
from batchrun.io.keys import strings_of
from batchrun.jobs import console
from batchrun.manifests.catalogue import Form
from batchrun.results.samples import SAMPLE_LISTS, with_single_samples
from batchrun.results.wide_cells import CELL_TYPES, SAMPLE_CELL_TYPES, cell_names_of

_MAX_LISTED_CHARACTERS = 400  # The list of renamed columns in a message is cut to this length.


@dataclass(frozen=True)
class _SamplesKey:
    """The key of the column that lists one property's value for every sample."""

    path: PropertyPath


# What a column holds: a cell, a property of an answer in JSON, or that property for each sample.
ColumnKey = str | PropertyPath | _SamplesKey


class QuestionColumns:
    """The columns of one question. Columns are added as its answers are read, and finalised by `name_columns`."""

    def __init__(self, question_id: str | None, forms: list[Form]) -> None:
        self.question_id = question_id
        self.cell_names: set[str] = set().union(*map(cell_names_of, forms))
        self.properties = _properties_of(forms)
        # Whether the answers follow more than one JSON schema. If so, any value may mismatch its column's type.
        self.has_mixed_schemas = len({form.json_schema for form in forms}) > 1
        # `name_columns` fills in the name and the type of each column.
        self.names: dict[ColumnKey, str] = {}
        self.types: dict[ColumnKey, pa.DataType] = {}

    @property
    def _is_chunked(self) -> bool:
        """Whether the question is answered once per chunk of a long document, which makes each property a list."""
        return "texts" in self.cell_names

    def widen_properties(self, question_ids: pa.ChunkedArray, cells: pa.Table) -> None:
        """Change a property's column type to JSON text if any answer has a value that the current type cannot hold.

        `cells` may hold answers to several questions. `question_ids` gives the question of each row.
        """
        is_asked = question_ids.is_null() if self.question_id is None else has_value(question_ids, self.question_id)
        answers = cells.select(["text", "texts", "samples"]).filter(is_asked)
        for texts in (answers["text"], pc.list_flatten(answers["texts"]), pc.list_flatten(answers["samples"])):
            if not self.has_mixed_schemas:  # The answers follow the schema, so only a huge number can fail to fit.
                texts = texts.filter(pc.match_substring_regex(texts, LARGE_NUMBER))
            for text in texts.to_pylist():
                for path in misfit_properties(text, self.properties):
                    self.properties[path] = JSON_TEXT

    def add_extracted_cells(self, rule: str | None) -> None:
        """Add the cell for the short answer, if the question generates text and has a rule to extract one."""
        if rule not in (None, WHOLE_TEXT) and "text" in self.cell_names:
            self.cell_names.add("answer")

    def add_implied_cells(self) -> None:
        """Add the cells that go with others, such as "text" for the first sample with "samples" for all."""
        names = self.cell_names
        if "review_reason" in names:
            names.add("needs_review")
        if "samples_reasoning" in names:
            names.add("reasoning")
        if "samples" in names and "answer" in names:
            names.add("votes")
        if "samples" in names:
            names.update(("text", "truncated", "samples_truncated"))
            if "reasoning" in names:
                names.add("samples_reasoning")

    def cell_columns(self) -> dict[Any, pa.DataType]:
        """Return the key and type of each column that holds a cell, other than the lists of samples."""
        return {name: arrow_type for name, arrow_type in CELL_TYPES.items() if name in self.cell_names}

    def property_columns(self) -> dict[Any, pa.DataType]:
        """Return the key and type of each column that holds a property of the question's JSON schema."""
        if self._is_chunked:
            return {path: pa.list_(arrow_type) for path, arrow_type in self.properties.items()}
        return dict(self.properties)

    def sample_columns(self) -> dict[Any, pa.DataType]:
        """Return the key and type of each column that lists a cell for every sample."""
        return {name: arrow_type for name, arrow_type in SAMPLE_CELL_TYPES.items() if name in self.cell_names}

    def sample_property_columns(self) -> dict[Any, pa.DataType]:
        """Return the key and type of each column that lists a property for every sample."""
        if "samples" not in self.cell_names:
            return {}
        return {_SamplesKey(path): pa.list_(arrow_type) for path, arrow_type in self.property_columns().items()}

    def sample_lists(self) -> dict[str, str]:
        """Map each first-sample column to its all-samples column, as in {"topic_text": "topic_samples"}."""
        lists = {}
        for key, name in self.names.items():
            if isinstance(key, _SamplesKey):
                lists[self.names[key.path]] = name
            elif isinstance(key, str) and key in SAMPLE_LISTS:
                lists[self.names[SAMPLE_LISTS[key]]] = name
        return lists

    def filled(self, cells: pa.Table, rows: pa.Array) -> dict[str, Any]:
        """Build the columns, keyed by name. `rows` gives each input row's index in `cells`, or null if not asked."""
        columns = {}
        for key, name in self.names.items():
            if key in CELL_TYPES:
                columns[name] = cells[key].take(rows)
            elif isinstance(key, str):  # The only other string keys are those of the lists of samples.
                columns[name] = with_single_samples(cells, key).take(rows)
        if self.properties:
            answers = cells.select(["id", "text", "texts"]).take(rows)
            columns |= self._filled_properties(answers)
            if "samples" in self.names:
                columns |= self._filled_sample_properties(answers, samples=columns[self.names["samples"]])
        return columns

    def _filled_properties(self, answers: pa.Table) -> dict[str, pa.Array]:
        rows = zip(strings_of(answers["id"]), strings_of(answers["text"]), answers["texts"].to_pylist(), strict=True)
        values_by_row = [self._property_values(request_id, text, chunk_texts) for request_id, text, chunk_texts in rows]
        columns = {}
        for path in self.properties:
            columns[self.names[path]] = pa.array([values.get(path) for values in values_by_row], self.types[path])
        return columns

    def _filled_sample_properties(self, answers: pa.Table, samples: pa.Array) -> dict[str, pa.Array]:
        values_by_row = []
        for request_id, texts in zip(strings_of(answers["id"]), samples.to_pylist(), strict=True):
            values_by_row.append([self._property_values(request_id, text, chunk_texts=None) for text in texts or ()])
        columns = {}
        for path in self.properties:
            key = _SamplesKey(path)
            lists = []
            for values_by_sample in values_by_row:
                sample_values = [values.get(path) for values in values_by_sample]
                lists.append(sample_values or None)  # A row without samples gets null rather than an empty list.
            columns[self.names[key]] = pa.array(lists, self.types[key])
        return columns

    def _property_values(
        self, request_id: str | None, text: str | None, chunk_texts: list[str] | None
    ) -> dict[PropertyPath, Any]:
        """Return the value of each property in one answer, or {} if the answer is missing or violates its schema."""
        if text is None:
            return {}
        try:
            by_chunk = [property_values(chunk_text, self.properties) for chunk_text in chunk_texts or [text]]
        except ValueError as error:
            console.warn(f"id {request_id} has no typed values: {error}")
            return {}
        if self._is_chunked:
            return {path: [values[path] for values in by_chunk] for path in self.properties}
        return by_chunk[0]


def name_columns(questions: list[QuestionColumns], table_names: Iterable[str]) -> pa.Schema:
    """Set every question's `names` and `types`, and return the schema of all their columns, grouped by question.

    A name that is taken already, by the user's table (`table_names`) or by another answer column, gets a prefix.
    """
    users_names = set(table_names)
    taken = set(users_names)
    renamed = []
    # Assign names in this order, so that when two columns clash, the name goes to the one that had it in past releases.
    groups = (
        QuestionColumns.cell_columns,
        QuestionColumns.property_columns,
        QuestionColumns.sample_columns,
        QuestionColumns.sample_property_columns,
    )
    for columns_in_group in groups:
        for question in questions:
            for key, arrow_type in columns_in_group(question).items():
                default_name = _default_name(question.question_id, key)
                name = default_name
                while name in taken:
                    name = f"batchrun_{name}"
                if default_name in users_names:
                    renamed.append(name)
                taken.add(name)
                question.names[key] = name
                question.types[key] = arrow_type
    if renamed:
        listed = ", ".join(renamed)[:_MAX_LISTED_CHARACTERS]
        console.say(f"the table keeps its own columns, so the new answers are in {listed}")

    fields = []
    for question in questions:
        fields += [pa.field(name, question.types[key]) for key, name in question.names.items()]
    return pa.schema(fields)


def _default_name(question_id: str | None, key: ColumnKey) -> str:
    """Return a column's name before any clash is resolved, such as "topic_label"."""
    prefix = "predicted" if question_id is None else question_id
    if isinstance(key, _SamplesKey):
        return "_".join((prefix, "samples", *key.path))
    if isinstance(key, tuple):
        return "_".join((prefix, *key))
    return f"{prefix}_{key}"


def _properties_of(forms: list[Form]) -> PropertyTypes:
    """Merge the properties of all the forms' JSON schemas. A property with conflicting types becomes JSON text."""
    types: PropertyTypes = {}
    for form in forms:
        if not form.json_schema:
            continue
        for path, arrow_type in property_types(form.json_schema).items():
            differs = path in types and types[path] != arrow_type
            types[path] = JSON_TEXT if differs else arrow_type
    return types
