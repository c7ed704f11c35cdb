"""Picks the rows most worth a person's label for `export --review`, and reads those labels back for --gold-file.

A review is a selection from the wide table, which has one row for each record with columns for its answers. A gold
value is a row's known right answer.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchrun.core.cells import unguarded
from batchrun.core.errors import Refusal, RowError
from batchrun.io.keys import keys_for, look_up
from batchrun.io.schema import Row
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.manifests.content import REVIEW_CONTENT, Mention, by_folded_name, content_digest, shown_names
from batchrun.manifests.formats import open_reader
from batchrun.manifests.formats.delimited import DelimitedRows
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.patterns import matching_files
from batchrun.manifests.record import Hints, folded
from batchrun.quality.gold import REVIEW_ID, SOURCE_FILE, Gold, reviewed_column
from batchrun.results.following import follow
from batchrun.results.wide import WideTable
from batchrun.tasks.task import THE_TASK, Task

_HASH_PREFIX_LENGTH = 24  # Enough to tell requests apart. One is kept for every request, so it is not the whole hash.


class _Doubt(NamedTuple):
    """A decision that a person might review."""

    confidence: float
    id: str
    question_id: str | None


def review_table(wide: WideTable, index: ManifestIndex, rows: Iterable[Row], gold: Gold, count: int) -> pa.Table:
    """Return the records with the least confident decisions that have no gold value yet, the least confident first.

    They have empty columns for the labels, and an id and a digest by which each label finds its row again.
    """
    doubts, label_columns = _most_doubtful(rows, gold, count)
    keys = keys_for((doubt.id, doubt.question_id) for doubt in doubts)
    is_chosen = look_up(np.sort(keys), index.entries["key"]) >= 0
    chosen_entries = index.entries[is_chosen]
    position_by_key = dict(zip(chosen_entries["key"].tolist(), chosen_entries["position"].tolist(), strict=True))
    row_indices = np.array([position_by_key[key] - 1 for key in keys.tolist()])  # Positions count from 1.
    table = _take_rows(wide, row_indices)

    # A manifest that is itself a review has these columns already.
    added_columns = {REVIEW_ID, REVIEW_CONTENT, *label_columns}
    table = table.drop_columns([name for name in table.schema.names if name in added_columns])
    for name in sorted(label_columns):
        table = table.append_column(name, pa.nulls(len(table), pa.string()))
    digests = _content_digests(index, is_chosen)
    table = table.append_column(REVIEW_ID, pa.array([doubt.id for doubt in doubts]))
    return table.append_column(REVIEW_CONTENT, pa.array([digests[doubt.id] for doubt in doubts]))


def _take_rows(wide: WideTable, row_indices: np.ndarray) -> pa.Table:
    """Return those rows of the wide table in that order, without holding the whole table."""
    pieces = []
    start = 0
    for table in wide.tables():
        end = start + len(table)
        is_wanted = np.isin(np.arange(start, end), row_indices)
        pieces.append(table.filter(pa.array(is_wanted)))
        start = end
    # The pieces are in the table's order, so a row's place among them is the rank of its index.
    ranks = row_indices.argsort().argsort()
    return pa.concat_tables(pieces).take(ranks)


def _most_doubtful(rows: Iterable[Row], gold: Gold, count: int) -> tuple[list[_Doubt], set[str]]:
    """Return the least confident decision of each of `count` records, and the names of the columns to fill in.

    Equal requests are reviewed once.
    """
    by_request: dict[str, _Doubt | None] = {}  # None once some row with that request has a gold value.
    label_columns = set()
    for row in rows:
        if row["status"] != "ok" or row["kind"] != "decision":
            continue
        label_columns.add(reviewed_column(row["question_id"]))
        hash_prefix = row["request_hash"][:_HASH_PREFIX_LENGTH]
        doubt = _Doubt(row["confidence"], row["id"], row["question_id"])
        earlier = by_request.get(hash_prefix, doubt)
        if earlier is None or gold.has_value(row):
            by_request[hash_prefix] = None
        else:
            by_request[hash_prefix] = min(earlier, doubt, key=_review_order)

    unlabelled = (doubt for doubt in by_request.values() if doubt is not None)
    by_record: dict[str, _Doubt] = {}
    for doubt in sorted(unlabelled, key=_review_order):
        by_record.setdefault(doubt.id, doubt)
        if len(by_record) == count:
            break
    if not by_record:
        raise Refusal(
            "there is nothing to review: no decision is without a gold value. If a column like 'label' or 'answer' "
            "holds something else, name the right one with --gold QUESTION=FIELD"
        )
    return list(by_record.values()), label_columns


def _review_order(doubt: _Doubt) -> tuple[float, str]:
    return doubt.confidence, doubt.id


def _content_digests(index: ManifestIndex, is_chosen: np.ndarray) -> dict[str, str]:
    """Return a digest of what the model is shown of each record that has a chosen entry, by the record's id."""
    digests = {}
    for record, parsed in index.records(is_chosen):
        if not isinstance(record, RowError):
            names = shown_names(index.manifest, record, parsed)
            digests[parsed.requests[0].id] = content_digest(by_folded_name(record), names)
    return digests


def gold_columns_of(task: Task | None) -> set[str]:
    """Return the lower-case names of the columns from which a task's questions take their gold values."""
    questions = task.questions.values() if task else ()
    sources = [question.gold for question in questions if question.gold is not None]
    if not sources:
        return set()
    from batchrun.tasks.templates import Expression  # Imports jinja2.

    columns: set[str] = set()
    for source in sources:
        expression = Expression("gold", source, THE_TASK)
        columns.update(folded(column) for column in expression.columns)
    return columns


def read_gold_files(paths: Sequence[Path], job: Job) -> dict[str, list[Row]]:
    """Return the files' rows, in the files' order, by the ids that their content has in the job's manifest now."""
    rows_by_id: dict[str, list[Row]] = {}
    for path in matching_files(paths, must_read_all=True):
        mentions = list(_mentions_in(path))
        is_review = any(REVIEW_ID in mention.cells for mention in mentions)
        places = follow(job, mentions, f"--gold-file {path}", ids_are_own=not is_review)
        for mention, place in zip(mentions, places, strict=True):
            # A label whose row was not found gets an id that no row has, so it is counted as one that was not used.
            request_id = place.id if place else f"{mention.id}, whose text has changed, gone or been left out"
            rows_by_id.setdefault(request_id, []).append(mention.cells | {SOURCE_FILE: str(path)})
    return rows_by_id


def _mentions_in(path: Path) -> Iterator[Mention]:
    """Yield the rows of a gold file. Refuse one that cannot be read, or that has no id."""
    hints = Hints(
        sought=(REVIEW_ID, "id"),
        as_json=(),
        names_classes=True,
        encoding=None,
        columns=[],
        table=None,
        warn=console.warn,
        layouts={},
    )
    reader = open_reader(path, hints)
    for (line, _), record in reader.read_all():
        if isinstance(record, RowError):
            raise Refusal(record.describe(f"{path}, {reader.unit} {line}"))
        row = by_folded_name(record)
        if isinstance(reader, DelimitedRows):  # Undo what keeps a spreadsheet from running a cell of our CSV.
            row = {name: unguarded(cell) if isinstance(cell, str) else cell for name, cell in row.items()}
        request_id = row.get(REVIEW_ID, row.get("id"))
        if request_id is None:
            raise Refusal(f"{path}, {reader.unit} {line} has no '{REVIEW_ID}' and no 'id'")
        yield Mention(str(request_id), row, row.get(REVIEW_CONTENT))
