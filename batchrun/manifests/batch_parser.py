"""Turns a batch of records into a batch of requests.

Most large jobs ask the same questions about each row of a tidy table. Such rows are handled as columns: the row parser
works out one row's requests, and these serve as templates for the others. Every other record goes through the row
parser itself. Both ways give the same requests.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from batchrun.core.request_batch import RequestBatch
from batchrun.core.requests import Query, Request
from batchrun.manifests.hashes import hashes_for_documents
from batchrun.manifests.parser import Parsed, RecordParser
from batchrun.manifests.record import Source, SplitColumns, folded
from batchrun.manifests.record_batch import Columns, RecordBatch

Item = TypeVar("Item")

_MAX_REQUESTS = 8192  # In a batch, unless one record has more.
_MAX_CHARACTERS = 4 << 20  # Of the documents that the row parser has read for a batch, which may come from files.
_MAX_SECONDS = 0.1  # Reading a PDF is slow, and between batches a run attends to signals.


@dataclass(frozen=True)
class ParsedBatch:
    """The requests of some records of one file. A record that a task leaves out has none."""

    source: Source
    requests: RequestBatch
    record_rows: np.ndarray  # For each request, its record's row in the fields below.
    positions: np.ndarray
    lines: np.ndarray
    offsets: np.ndarray
    reads_file: np.ndarray  # This and the next two are the fields of `Parsed`.
    has_id: np.ndarray
    groups: Sequence[Any]  # It may be empty if no record has one.


def parse_batch(
    parser: RecordParser, source: Source, positions: np.ndarray, batch: RecordBatch
) -> Iterator[ParsedBatch]:
    """Yield the requests of all the records, in order. `positions` counts the records of the whole manifest from 1."""
    splitter = parser.task.splitter if parser.task else None
    if splitter is None or batch.columns is None:
        yield from _parse_rows(parser, source, positions, batch)
        return
    max_records = max(_MAX_REQUESTS // splitter.num_questions, 1)
    for start in range(0, len(batch), max_records):
        rows = np.arange(start, min(start + max_records, len(batch)))
        piece = batch.take(rows)
        split = splitter.split(piece.columns or {}, source)
        parsed = _parse_columns(parser, source, positions[rows], piece, split) if split else None
        if parsed is None:
            yield from _parse_rows(parser, source, positions[rows], piece)
        else:
            yield parsed


def _parse_rows(
    parser: RecordParser, source: Source, positions: np.ndarray, batch: RecordBatch
) -> Iterator[ParsedBatch]:
    """Parse one record at a time. A record may grow into much, so the batch is cut wherever enough has gathered."""
    lines = batch.lines.tolist()
    position_list = positions.tolist()
    row = 0
    while row < len(batch):
        start = row
        deadline = time.monotonic() + _MAX_SECONDS
        records: list[Parsed] = []
        num_requests = 0
        num_characters = 0
        while row < len(batch) and num_requests < _MAX_REQUESTS and num_characters < _MAX_CHARACTERS:
            parsed = parser.parse(source, lines[row], position_list[row], batch.record(row))
            records.append(parsed)
            row += 1
            num_requests += len(parsed.requests)
            if parsed.reads_file:
                num_characters += _document_length(parsed)
                if time.monotonic() > deadline:
                    break
        yield _batch_of(source, records, positions[start:row], batch.lines[start:row], batch.offsets[start:row])


def _document_length(parsed: Parsed) -> int:
    queries = (request.query for request in parsed.requests if isinstance(request.query, Query))
    return next((len(query.document or "") for query in queries), 0)


def _batch_of(
    source: Source, records: list[Parsed], positions: np.ndarray, lines: np.ndarray, offsets: np.ndarray
) -> ParsedBatch:
    requests = list(chain.from_iterable(parsed.requests for parsed in records))
    return ParsedBatch(
        source=source,
        requests=RequestBatch.of_requests(requests),
        record_rows=np.repeat(np.arange(len(records)), [len(parsed.requests) for parsed in records]),
        positions=positions,
        lines=lines,
        offsets=offsets,
        reads_file=np.array([parsed.reads_file for parsed in records], bool),
        has_id=np.array([parsed.has_id for parsed in records], bool),
        groups=[parsed.group for parsed in records],
    )


def _parse_columns(
    parser: RecordParser, source: Source, positions: np.ndarray, batch: RecordBatch, split: SplitColumns
) -> ParsedBatch | None:
    """Parse the ordinary rows as columns and the others one by one. Return None if no row can serve as a model."""
    assert batch.columns is not None
    if not split.rows or (parser.needs_ids and None in split.ids):
        return None
    first_row = split.rows[0]
    model = parser.parse(source, int(batch.lines[first_row]), int(positions[first_row]), batch.record(first_row))
    if not all(isinstance(request.query, Query) for request in model.requests):
        return None
    # A question's options can add to the metadata, which the split does not know.
    if [request.metadata for request in model.requests] != [column[0] for column in split.metadata]:
        return None

    rows = np.array(split.rows)
    try:
        requests = _requests_like(model.requests, split, source, positions[rows], batch.lines[rows])
    except UnicodeEncodeError:  # A lone surrogate, for which the row parser has the message.
        return None
    has_id = np.zeros(len(batch), bool)
    has_id[rows] = [row_id is not None for row_id in split.ids] if None in split.ids else True
    parsed = ParsedBatch(
        source=source,
        requests=requests,
        record_rows=np.repeat(rows, len(model.requests)),
        positions=positions,
        lines=batch.lines,
        offsets=batch.offsets,
        reads_file=np.zeros(len(batch), bool),
        has_id=has_id,
        groups=_groups_in(batch.columns, parser.shard_by, split.rows, len(batch)),
    )
    return _with_odd_rows(parsed, parser, batch, split.odd_rows) if split.odd_rows else parsed


def _requests_like(
    models: list[Request], split: SplitColumns, source: Source, positions: np.ndarray, lines: np.ndarray
) -> RequestBatch:
    """Return, for each of the split's rows, requests that differ from the first row's only in what that row holds."""
    num_rows = len(split.rows)
    num_questions = len(models)
    ids = _as_texts(split.ids, positions)
    place = f"{source.name}, {source.unit} "
    line_list = lines.tolist()
    origin_endings = [model.origin.removeprefix(f"{place}{line_list[0]}") for model in models]
    if models[0].request_hash:
        digests = [hashlib.sha256(document.encode()).hexdigest().encode() for document in split.documents]
        hashes = _interleaved([hashes_for_documents(_query_of(model), digests) for model in models])
    else:  # The manifest is only being checked. A text that cannot be hashed must still be found.
        "".join(split.documents).encode()
        hashes = [""] * (num_rows * num_questions)
    return RequestBatch(
        ids=_interleaved([ids] * num_questions),
        question_ids=[model.question_id for model in models] * num_rows,
        origins=[f"{place}{line}{ending}" for line in line_list for ending in origin_endings],
        own_metadata=_interleaved(split.metadata),
        shared_metadata=[""] * (num_rows * num_questions),
        request_hashes=hashes,
        kinds=[model.kind for model in models] * num_rows,
        templates=[model.query for model in models] * num_rows,
        documents=_interleaved([split.documents] * num_questions),
    )


def _as_texts(ids: Sequence[Any], positions: np.ndarray) -> Sequence[str]:
    """Return the ids as they are stored. A row without one is named by its position."""
    if set(map(type, ids)) == {str}:
        return ids
    return [
        str(position if row_id is None else row_id) for row_id, position in zip(ids, positions.tolist(), strict=True)
    ]


def _query_of(request: Request) -> Query:
    assert isinstance(request.query, Query)
    return request.query


def _interleaved(by_question: Sequence[Sequence[Item]]) -> Sequence[Item]:
    """Join one column for each question into a single one, in which each record's questions are neighbours."""
    if len(by_question) == 1:
        return by_question[0]
    return list(chain.from_iterable(zip(*by_question, strict=True)))


def _groups_in(columns: Columns, shard_by: str | None, rows: list[int], num_records: int) -> list[Any]:
    """Return the value of the field to shard by for the records at these rows, and None for the others."""
    column = next((values for name, values in columns.items() if folded(name) == shard_by), None)
    if column is None:
        return []
    groups: list[Any] = [None] * num_records
    for row in rows:
        groups[row] = column[row]
    return groups


def _with_odd_rows(parsed: ParsedBatch, parser: RecordParser, batch: RecordBatch, odd_rows: list[int]) -> ParsedBatch:
    """Add the requests of the rows that only the row parser can handle, each in its place."""
    records = [
        parser.parse(parsed.source, int(batch.lines[row]), int(parsed.positions[row]), batch.record(row))
        for row in odd_rows
    ]
    rows = np.array(odd_rows)
    odd = _batch_of(parsed.source, records, parsed.positions[rows], batch.lines[rows], batch.offsets[rows])
    parsed.reads_file[rows] = odd.reads_file
    parsed.has_id[rows] = odd.has_id
    groups = list(parsed.groups)
    if groups:
        for row, group in zip(odd_rows, odd.groups, strict=True):
            groups[row] = group
    record_rows = np.concatenate([parsed.record_rows, rows[odd.record_rows]])
    order = np.argsort(record_rows, kind="stable")
    requests = RequestBatch.joined([parsed.requests, odd.requests]).take(order.tolist())
    return replace(parsed, requests=requests, record_rows=record_rows[order], groups=groups)
