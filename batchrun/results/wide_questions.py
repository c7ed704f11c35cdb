"""Decides which columns a question has in the wide table and what they are called, and fills them, for `wide.py`.

A cell is one value that an answer adds to the table, such as its label (`wide_cells.py`). A property is a member of an
answer that follows a JSON schema. A form is the way in which a question is asked, as far as that decides its columns.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import has_value
from batchrun.io.keys import strings_of
from batchrun.jobs import console
from batchrun.manifests.catalogue import Form
from batchrun.results.properties import (
    JSON_TEXT,
    LARGE_NUMBER,
    PropertyPath,
    PropertyTypes,
    misfit_properties,
    property_types,
    property_values,
)
from batchrun.results.samples import SAMPLE_LISTS, with_single_samples
from batchrun.results.wide_cells import CELL_TYPES, SAMPLE_CELL_TYPES, cell_names_of

_MAX_LISTED_CHARACTERS = 400  # Of the names in a message.


@dataclass(frozen=True)
class _OfEachSample:
    """Stands for the column that lists a property's value in every sample."""

    path: PropertyPath


# What a column holds: a cell, a property of an answer in JSON, or that property for each sample.
ColumnKey = str | PropertyPath | _OfEachSample


class QuestionColumns:
    """The columns of one question. They grow as its answers are seen, and are fixed by `name_columns`."""

    def __init__(self, question_id: str | None, forms: list[Form]) -> None:
        self.question_id = question_id
        self.cell_names: set[str] = set().union(*map(cell_names_of, forms))
        self.properties = _properties_of(forms)
        # Whether its answers were written for several JSON schemas, so that any value may be of another type.
        self.has_other_schemas = len({form.json_schema for form in forms}) > 1
        self.names: dict[ColumnKey, str] = {}
        self.types: dict[ColumnKey, pa.DataType] = {}

    @property
    def _is_chunked(self) -> bool:
        """Whether it has a text for each chunk of a long document, and so a list for each property."""
        return "texts" in self.cell_names

    def widen_properties(self, question_ids: pa.ChunkedArray, cells: pa.Table) -> None:
        """Make a property's column JSON text if some answer has a value that its type cannot hold.

        `cells` are those of any questions, and `question_ids` says whose each row is.
        """
        is_asked = question_ids.is_null() if self.question_id is None else has_value(question_ids, self.question_id)
        answers = cells.select(["text", "texts", "samples"]).filter(is_asked)
        for texts in (answers["text"], pc.list_flatten(answers["texts"]), pc.list_flatten(answers["samples"])):
            if not self.has_other_schemas:  # The answers follow the schema, so only a number's size can be at fault.
                texts = texts.filter(pc.match_substring_regex(texts, LARGE_NUMBER))
            for text in texts.to_pylist():
                for path in misfit_properties(text, self.properties):
                    self.properties[path] = JSON_TEXT

    def add_implied_cells(self) -> None:
        """Give each list of samples the cell for its first sample, and the other way round."""
        names = self.cell_names
        if "samples_reasoning" in names:
            names.add("reasoning")
        if "samples" in names:
            names.update(("text", "truncated", "samples_truncated"))
            if "reasoning" in names:
                names.add("samples_reasoning")

    def cell_columns(self) -> dict[Any, pa.DataType]:
        """Return the key and type of each column that holds a plain cell."""
        return {name: arrow_type for name, arrow_type in CELL_TYPES.items() if name in self.cell_names}

    def property_columns(self) -> dict[Any, pa.DataType]:
        """Return the key and type of each column that holds a property of its JSON schema."""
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
        return {_OfEachSample(path): pa.list_(arrow_type) for path, arrow_type in self.property_columns().items()}

    def sample_lists(self) -> dict[str, str]:
        """Return, for the name of each column that holds a first sample, that of the column which lists them all."""
        lists = {}
        for key, name in self.names.items():
            if isinstance(key, _OfEachSample):
                lists[self.names[key.path]] = name
            elif isinstance(key, str) and key in SAMPLE_LISTS:
                lists[self.names[SAMPLE_LISTS[key]]] = name
        return lists

    def filled(self, cells: pa.Table, rows: pa.Array) -> dict[str, Any]:
        """Return its columns by name. `rows` has each record's row in `cells`, or null if it was not asked."""
        columns = {}
        for key, name in self.names.items():
            if key in CELL_TYPES:
                columns[name] = cells[key].take(rows)
            elif isinstance(key, str):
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
            key = _OfEachSample(path)
            lists = []
            for values_by_sample in values_by_row:
                sample_values = [values.get(path) for values in values_by_sample]
                lists.append(sample_values or None)
            columns[self.names[key]] = pa.array(lists, self.types[key])
        return columns

    def _property_values(
        self, request_id: str | None, text: str | None, chunk_texts: list[str] | None
    ) -> dict[PropertyPath, Any]:
        """Return the value of each property in one answer. It has none if it is absent or does not fit its schema."""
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
    """Fix the questions' columns, with names that the user's table does not have. Return them, question by question."""
    users_names = set(table_names)
    taken = set(users_names)
    renamed = []
    # Names are given out in this order, so that no column takes a name that an earlier release gave to another.
    groups = (
        QuestionColumns.cell_columns,
        QuestionColumns.property_columns,
        QuestionColumns.sample_columns,
        QuestionColumns.sample_property_columns,
    )
    for columns_in_group in groups:
        for question in questions:
            for key, arrow_type in columns_in_group(question).items():
                usual_name = _usual_name(question.question_id, key)
                name = usual_name
                while name in taken:
                    name = f"batchrun_{name}"
                if usual_name in users_names:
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


def _usual_name(question_id: str | None, key: ColumnKey) -> str:
    """Return what a column is called if no other has that name, such as "topic_label"."""
    prefix = "predicted" if question_id is None else question_id
    if isinstance(key, _OfEachSample):
        return "_".join((prefix, "samples", *key.path))
    if isinstance(key, tuple):
        return "_".join((prefix, *key))
    return f"{prefix}_{key}"


def _properties_of(forms: list[Form]) -> PropertyTypes:
    """Return the properties of all the forms' JSON schemas. One whose type differs between them is JSON text."""
    types: PropertyTypes = {}
    for form in forms:
        if not form.json_schema:
            continue
        for path, arrow_type in property_types(form.json_schema).items():
            differs = path in types and types[path] != arrow_type
            types[path] = JSON_TEXT if differs else arrow_type
    return types
