"""Turns stored rows into cells: the values that an answer adds to the wide table, such as its label and confidence.

The wide table has one row for each record of the manifest. `wide.py` puts the cells beside their records.

A cell's name, such as "label", is the ending of its column's name. Which cells a kind of request has is said by the
table in `core/kinds.py`.
"""

import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import with_cells
from batchrun.core.kinds import KINDS
from batchrun.io.schema import SCHEMA
from batchrun.manifests.catalogue import Form
from batchrun.quality import decisions
from batchrun.results.samples import SAMPLE_LISTS, sample_cells

_USUAL_CELL_TYPES = {
    "label": pa.string(),
    "labels": pa.list_(pa.string()),
    "confidence": pa.float64(),
    "expected": pa.float64(),
    "text": pa.string(),
    "texts": pa.list_(pa.string()),
    "truncated": pa.bool_(),
    "read_share": pa.float64(),
    "chunk": pa.int32(),
    "needs_review": pa.bool_(),
    "reasoning": pa.string(),
    "answered_by": pa.string(),
    "error": pa.string(),
}
# The columns of the results that the usual cells are made from.
_USUAL_SOURCES = (
    "id",
    "question_id",
    "status",
    "error",
    "text",
    "texts",
    "finish_reason",
    "reasoning",
    "type",
    "choices",
    "probabilities",
    "labels",
    "expected_value",
    "deciding_chunk",
    "read_characters",
    "document_characters",
    "samples",
    "sample_reasonings",
)


def _copied_cell_types() -> dict[str, pa.DataType]:
    """Return the further cells that kinds of request ask for. Each is a copy of the results' column of its name."""
    types = {}
    for kind in KINDS.values():
        for name in (*kind.wide_columns, *kind.wide_chunk_columns):
            if name not in _USUAL_CELL_TYPES:
                types[name] = SCHEMA.field(name).type
    return types


_COPIED_CELL_TYPES = _copied_cell_types()
# In the order in which a question's columns appear.
CELL_TYPES = _COPIED_CELL_TYPES | _USUAL_CELL_TYPES
SAMPLE_CELL_TYPES = {name: pa.list_(CELL_TYPES[first]) for name, first in SAMPLE_LISTS.items()}
# The columns of the results that `cells_of` needs.
SOURCE_COLUMNS = list(dict.fromkeys([*_USUAL_SOURCES, *_COPIED_CELL_TYPES]))

_CELLS_SCHEMA = pa.schema(CELL_TYPES | SAMPLE_CELL_TYPES | {"id": pa.string()})


def cell_names_of(form: Form) -> set[str]:
    """Return the cells that a question has when it is asked in this form, whatever its answers are."""
    kind = KINDS[form.kind]
    names = set(kind.wide_columns)
    if form.long != "error":
        names.add("read_share")
    if form.long == "chunks":
        names.update(kind.wide_chunk_columns)
    if form.reasons:
        names.add("reasoning")
    if form.question_type == "ordered":
        names.add("expected")
    return names


def unanswered_cells() -> pa.Table:
    """Return the one row of cells that stands for any request without a current answer."""
    row = {"error": "it has no current answer; run the job again", "needs_review": True}
    return pa.Table.from_pylist([row], _CELLS_SCHEMA)


def cells_of(rows: pa.Table) -> pa.Table:
    """Return every cell of each of these stored rows, and its id. A cell that does not apply is null."""
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    read_characters = rows["read_characters"].cast(pa.float64())
    document_characters = rows["document_characters"].cast(pa.float64())
    columns["read_share"] = pc.divide(read_characters, pc.max_element_wise(document_characters, 1.0))
    columns["chunk"] = rows["deciding_chunk"]
    columns["expected"] = rows["expected_value"]
    columns["truncated"] = pc.equal(rows["finish_reason"], "length")
    del columns["samples"]  # The cell of this name has only their texts.
    columns |= sample_cells(rows)
    for field in _CELLS_SCHEMA:
        if field.name not in columns:
            columns[field.name] = pa.nulls(len(rows), field.type)
    cells = pa.table([columns[name] for name in _CELLS_SCHEMA.names], _CELLS_SCHEMA)

    for positions, probabilities in decisions.probabilities_in(rows):
        if not probabilities.is_multi_label:
            labels = decisions.labels_in(rows, positions, probabilities).values
            cells = with_cells(cells, "label", positions, labels)
    return cells
