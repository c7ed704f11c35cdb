"""Turns stored rows into cells: the values that an answer adds to the wide table, such as its label and confidence.

The wide table is the user's input table with answer columns added. `wide.py` joins the cells to the input rows.

A cell's name is the suffix of its column's name: the cell "label" of the question "topic" goes in "topic_label".
`KINDS` in `core/kinds.py` lists the cells that each kind of request has.
"""

import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import with_cells
from batchrun.core.kinds import KINDS
from batchrun.io.schema import SCHEMA
from batchrun.manifests.catalogue import Form
from batchrun.quality import decisions
from batchrun.results.samples import SAMPLE_LISTS, sample_cells

_STANDARD_CELL_TYPES = {
    "label": pa.string(),
    "labels": pa.list_(pa.string()),
    "confidence": pa.float64(),
    "score": pa.float64(),  # The output of a classifier that has only one.
    "embeddings": SCHEMA.field("embeddings").type,
    "expected": pa.float64(),  # The expected value of a question whose options form an ordered scale.
    "text": pa.string(),
    "answer": pa.string(),  # The short answer that the question's `extract` finds in the text.
    "votes": pa.float64(),  # The share of the samples that give that answer.
    "texts": pa.list_(pa.string()),
    "truncated": pa.bool_(),
    "read_share": pa.float64(),  # The fraction of the document that the model read.
    "chunk": pa.int32(),  # The chunk of a long document that decided the answer.
    "needs_review": pa.bool_(),
    "review_reason": pa.string(),
    "student": pa.string(),
    "reasoning": pa.string(),
    "answered_by": pa.string(),  # With --overlay, the output folder that the answer came from.
    "error": pa.string(),
}
# The result columns from which the standard cells are computed.
_STANDARD_SOURCE_COLUMNS = (
    "id",
    "question_id",
    "kind",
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
    "score",
    "review_reason",
    "student",
    "embeddings",
)


def _copied_cell_types() -> dict[str, pa.DataType]:
    """Return the types of the non-standard cells in `KINDS`. Each is copied from the result column of that name."""
    types = {}
    for kind in KINDS.values():
        for name in (*kind.wide_columns, *kind.wide_chunk_columns):
            if name not in _STANDARD_CELL_TYPES:
                types[name] = SCHEMA.field(name).type
    return types


_COPIED_CELL_TYPES = _copied_cell_types()
# A question's columns appear in the order of these keys.
CELL_TYPES = _COPIED_CELL_TYPES | _STANDARD_CELL_TYPES
# These cells list one value per sample. For example, "samples" lists the "text" of every sample.
SAMPLE_CELL_TYPES = {list_name: pa.list_(CELL_TYPES[item_name]) for list_name, item_name in SAMPLE_LISTS.items()}
# The columns of the results that `cells_of` needs.
SOURCE_COLUMNS = list(dict.fromkeys([*_STANDARD_SOURCE_COLUMNS, *_COPIED_CELL_TYPES]))

_CELLS_SCHEMA = pa.schema(CELL_TYPES | SAMPLE_CELL_TYPES | {"id": pa.string()})


def cell_names_of(form: Form) -> set[str]:
    """Return the names of the cells that a question always has, given its form (its kind and a few settings)."""
    kind = KINDS[form.kind]
    names = set(kind.wide_columns)
    if form.long != "error":  # Under the other values of --long, a document may be read only in part.
        names.add("read_share")
    if form.long == "chunks":
        names.update(kind.wide_chunk_columns)
    if form.reasons:
        names.add("reasoning")
    if form.question_type == "ordered":
        names.add("expected")
    return names


def unanswered_cells() -> pa.Table:
    """Return the placeholder row of cells that is used for every request without a current answer."""
    row = {"error": "it has no current answer; run the job again", "needs_review": True}
    return pa.Table.from_pylist([row], _CELLS_SCHEMA)


def cells_of(rows: pa.Table) -> pa.Table:
    """Return a table with the id and all the cells of each stored row. A cell that does not apply is null."""
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    read_characters = rows["read_characters"].cast(pa.float64())
    document_characters = rows["document_characters"].cast(pa.float64())
    divisor = pc.max_element_wise(document_characters, 1.0)  # Avoid dividing by zero for an empty document.
    columns["read_share"] = pc.divide(read_characters, divisor)
    columns["chunk"] = rows["deciding_chunk"]
    columns["expected"] = rows["expected_value"]
    columns["truncated"] = pc.equal(rows["finish_reason"], "length")
    del columns["samples"]  # The stored column holds structs, whereas the "samples" cell holds only their texts.
    columns |= sample_cells(rows)
    for field in _CELLS_SCHEMA:
        if field.name not in columns:
            columns[field.name] = pa.nulls(len(rows), field.type)
    cells = pa.table([columns[name] for name in _CELLS_SCHEMA.names], _CELLS_SCHEMA)

    # Derive each single-label decision's label from its probabilities.
    for positions, probabilities in decisions.probabilities_in(rows):
        if not probabilities.is_multi_label:
            labels = decisions.labels_in(rows, positions, probabilities).values
            cells = with_cells(cells, "label", positions, labels)
    return cells
