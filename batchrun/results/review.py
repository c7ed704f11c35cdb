"""The rows most worth a person's label: out as a table, and back in as gold."""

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


class _Doubt(NamedTuple):
    confidence: float
    id: str
    question_id: str | None


def review_table(wide: WideTable, index: ManifestIndex, rows: Iterable[Row], gold: Gold, count: int) -> pa.Table:
    """Return the records with the least confident decisions that have no gold value yet, the least confident first."""
    chosen, columns = _most_doubtful(rows, gold, count)
    keys = keys_for((doubt.id, doubt.question_id) for doubt in chosen)
    is_chosen = look_up(np.sort(keys), index.entries["key"]) >= 0
    own = index.entries[is_chosen]
    place_of = dict(zip(own["key"].tolist(), (own["position"].astype(int) - 1).tolist(), strict=True))
    places = np.array([place_of[key] for key in keys.tolist()])
    pieces = []
    start = 0
    for table in wide.tables():
        pieces.append(table.filter(pa.array(np.isin(np.arange(start, start + len(table)), places))))
        start += len(table)
    table = pa.concat_tables(pieces).take(places.argsort().argsort())
    table = table.drop_columns([name for name in table.schema.names if name in (REVIEW_ID, REVIEW_CONTENT, *columns)])
    for name in sorted(columns):
        table = table.append_column(name, pa.nulls(len(table), pa.string()))
    digests = _content_digests(index, is_chosen)
    table = table.append_column(REVIEW_ID, pa.array([doubt.id for doubt in chosen]))
    return table.append_column(REVIEW_CONTENT, pa.array([digests[doubt.id] for doubt in chosen]))


def _most_doubtful(rows: Iterable[Row], gold: Gold, count: int) -> tuple[list[_Doubt], set[str]]:
    """Return one decision for each of those records, and the columns to fill in. Equal requests are reviewed once."""
    by_request: dict[str, _Doubt | None] = {}  # None once some row with that request has a gold value.
    columns = set()
    for row in rows:
        if row["status"] != "ok" or row["kind"] != "decision":
            continue
        columns.add(reviewed_column(row["question_id"]))
        request = row["request_hash"][:24]
        doubt = _Doubt(row["confidence"], row["id"], row["question_id"])
        earlier = by_request.get(request, doubt)
        if earlier is None or gold.has_value(row):
            by_request[request] = None
        else:
            by_request[request] = min(earlier, doubt, key=_rank)
    chosen: dict[str, _Doubt] = {}
    for doubt in sorted(filter(None, by_request.values()), key=_rank):
        chosen.setdefault(doubt.id, doubt)
        if len(chosen) == count:
            break
    if not chosen:
        raise Refusal(
            "there is nothing to review: no decision is without a gold value. If a column like 'label' or 'answer' "
            "holds something else, name the right one with --gold QUESTION=FIELD"
        )
    return list(chosen.values()), columns


def _rank(doubt: _Doubt) -> tuple[float, str]:
    return doubt.confidence, doubt.id


def _content_digests(index: ManifestIndex, is_chosen: np.ndarray) -> dict[str, str]:
    """Return those of the records that hold the chosen entries, by their ids."""
    digests = {}
    for record, parsed in index.records(is_chosen):
        if not isinstance(record, RowError):
            names = shown_names(index.manifest, record, parsed)
            digests[parsed.requests[0].id] = content_digest(by_folded_name(record), names)
    return digests


def gold_columns_of(task: Task | None) -> set[str]:
    """Return the folded names of the columns from which a task's questions take their gold values."""
    questions = task.questions.values() if task else ()
    sources = [question.gold for question in questions if question.gold is not None]
    if not sources:
        return set()
    from batchrun.tasks.templates import Expression  # Imports jinja2.

    return {folded(column) for source in sources for column in Expression("gold", source, THE_TASK).columns}


def read_gold_files(paths: Sequence[Path], job: Job) -> dict[str, list[Row]]:
    """Return their rows, in the order of the files, by the ids that their content has in the job's manifest now."""
    found: dict[str, list[Row]] = {}
    for path in matching_files(paths, must_read_all=True):
        mentions = list(_mentions_in(path))
        is_review = any(REVIEW_ID in mention.cells for mention in mentions)
        places = follow(job, mentions, f"--gold-file {path}", ids_are_own=not is_review)
        for mention, place in zip(mentions, places, strict=True):
            # No row has the second kind of id, so the label is counted as one that was not used.
            request_id = place.id if place else f"{mention.id}, whose text has changed, gone or been left out"
            found.setdefault(request_id, []).append(mention.cells | {SOURCE_FILE: str(path)})
    return found


def _mentions_in(path: Path) -> Iterator[Mention]:
    reader = open_reader(path, Hints((REVIEW_ID, "id"), (), True, None, [], None, console.warn, {}))
    for (line, _), record in reader.read_all():
        if isinstance(record, RowError):
            raise Refusal(record.describe(f"{path}, {reader.unit} {line}"))
        row = by_folded_name(record)
        if isinstance(reader, DelimitedRows):  # Our CSV keeps a spreadsheet from running a cell.
            row = {name: unguarded(cell) if isinstance(cell, str) else cell for name, cell in row.items()}
        if (request_id := row.get(REVIEW_ID, row.get("id"))) is None:
            raise Refusal(f"{path}, {reader.unit} {line} has no '{REVIEW_ID}' and no 'id'")
        yield Mention(str(request_id), row, row.get(REVIEW_CONTENT))
