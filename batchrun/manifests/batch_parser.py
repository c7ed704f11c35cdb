"""Turns a batch of records into a batch of requests.

A record is one row of the input, and gives a request for each question that is asked about it. Most large jobs ask the
same questions about every row of a regular table, so there is a fast path that works on whole columns. `RecordParser`
parses just one row, and its requests serve as prototypes for the other rows. Records that do not fit this pattern,
called odd rows, go through `RecordParser` one at a time. Both paths give the same requests.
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

# A ParsedBatch ends once it reaches any of these limits. The requests of one record are never split between batches.
_MAX_REQUESTS = 8192
_MAX_CHARACTERS = 4 << 20  # This counts the documents that are read from separate files.
_MAX_SECONDS = 0.1  # Reading a PDF is slow, and a run handles signals only between batches.


@dataclass(frozen=True)
class ParsedBatch:
    """The requests of consecutive records of one file. A record that the task filters out has no requests."""

    source: Source
    requests: RequestBatch
    record_rows: np.ndarray  # For each request, the index of its record in the fields below.
    # The remaining fields have one item for each record.
    positions: np.ndarray  # The record's number in the whole manifest, counted from 1.
    lines: np.ndarray
    offsets: np.ndarray  # The offset at which the file's reader can find the record again.
    reads_file: np.ndarray  # Whether the record names another file, such as a PDF or an image.
    has_id: np.ndarray  # Whether the record has an id of its own. If not, its position is used as its id.
    groups: Sequence[Any]  # The record's value in the --shard-by column. This may be empty if no record has one.


def parse_batch(
    parser: RecordParser, source: Source, positions: np.ndarray, batch: RecordBatch
) -> Iterator[ParsedBatch]:
    """Yield the requests of all the records, in order. `positions` counts the records of the whole manifest from 1."""
    # A splitter extracts ids, documents and metadata from whole columns. Only a task with fixed questions has one.
    splitter = parser.task.splitter if parser.task else None
    if splitter is None or batch.columns is None:
        yield from _parse_rows(parser, source, positions, batch)
        return
    max_records = max(_MAX_REQUESTS // splitter.num_questions, 1)
    for start in range(0, len(batch), max_records):
        rows = np.arange(start, min(start + max_records, len(batch)))
        chunk = batch.take(rows)
        split = splitter.split(chunk.columns or {}, source)
        parsed = _parse_columns(parser, source, positions[rows], chunk, split) if split else None
        if parsed is None:
            yield from _parse_rows(parser, source, positions[rows], chunk)
        else:
            yield parsed


def _parse_rows(
    parser: RecordParser, source: Source, positions: np.ndarray, batch: RecordBatch
) -> Iterator[ParsedBatch]:
    """Parse one record at a time. A record can give many requests or a large document, so cut batches at the limits."""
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
    """Return the length of the record's document. Its requests all share it, so the first valid one is enough."""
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
    """Parse the ordinary rows as columns and the odd rows one by one. Return None if the fast path cannot be used."""
    assert batch.columns is not None
    if not split.rows or (parser.needs_ids and None in split.ids):
        return None
    first_row = split.rows[0]
    prototype = parser.parse(source, int(batch.lines[first_row]), int(positions[first_row]), batch.record(first_row))
    if not all(isinstance(request.query, Query) for request in prototype.requests):
        return None
    # Parsing a question's options can add metadata that the splitter does not produce. Check that on the first row.
    parsed_metadata = [request.metadata for request in prototype.requests]
    split_metadata = [column[0] for column in split.metadata]
    if parsed_metadata != split_metadata:
        return None

    rows = np.array(split.rows)
    try:
        requests = _requests_like(prototype.requests, split, source, positions[rows], batch.lines[rows])
    except UnicodeEncodeError:  # A text has a lone surrogate. Parsing row by row gives the proper error message.
        return None
    has_id = np.zeros(len(batch), bool)
    if None in split.ids:
        has_id[rows] = [row_id is not None for row_id in split.ids]
    else:
        has_id[rows] = True
    parsed = ParsedBatch(
        source=source,
        requests=requests,
        record_rows=np.repeat(rows, len(prototype.requests)),
        positions=positions,
        lines=batch.lines,
        offsets=batch.offsets,
        reads_file=np.zeros(len(batch), bool),
        has_id=has_id,
        groups=_groups_in(batch.columns, parser.shard_by, split.rows, len(batch)),
    )
    return _with_odd_rows(parsed, parser, batch, split.odd_rows) if split.odd_rows else parsed


def _requests_like(
    prototypes: list[Request], split: SplitColumns, source: Source, positions: np.ndarray, lines: np.ndarray
) -> RequestBatch:
    """Return the requests of all ordinary rows: the prototypes, with each row's own id, document and metadata."""
    num_rows = len(split.rows)
    num_questions = len(prototypes)
    ids = _ids_as_strings(split.ids, positions)
    # An origin reads like "data.csv, line 7, question 2". Only the line number differs from row to row.
    origin_start = f"{source.name}, {source.unit} "
    line_list = lines.tolist()
    origin_endings = [prototype.origin.removeprefix(f"{origin_start}{line_list[0]}") for prototype in prototypes]
    if prototypes[0].request_hash:
        digests = [hashlib.sha256(document.encode()).hexdigest().encode() for document in split.documents]
        hashes = _interleaved([hashes_for_documents(_query_of(prototype), digests) for prototype in prototypes])
    else:  # The manifest is only being checked, so no hashes are needed.
        "".join(split.documents).encode()  # This raises UnicodeEncodeError for a text that could not be hashed.
        hashes = [""] * (num_rows * num_questions)
    return RequestBatch(
        ids=_interleaved([ids] * num_questions),
        question_ids=[prototype.question_id for prototype in prototypes] * num_rows,
        origins=[f"{origin_start}{line}{ending}" for line in line_list for ending in origin_endings],
        own_metadata=_interleaved(split.metadata),
        shared_metadata=[""] * (num_rows * num_questions),
        request_hashes=hashes,
        kinds=[prototype.kind for prototype in prototypes] * num_rows,
        templates=[prototype.query for prototype in prototypes] * num_rows,
        documents=_interleaved([split.documents] * num_questions),
    )


def _ids_as_strings(ids: Sequence[Any], positions: np.ndarray) -> Sequence[str]:
    """Return the ids as strings. A row without an id uses its position instead."""
    if set(map(type, ids)) == {str}:
        return ids
    return [
        str(position if row_id is None else row_id) for row_id, position in zip(ids, positions.tolist(), strict=True)
    ]


def _query_of(request: Request) -> Query:
    assert isinstance(request.query, Query)
    return request.query


def _interleaved(by_question: Sequence[Sequence[Item]]) -> Sequence[Item]:
    """Interleave one column per question, so that [[a1, a2], [b1, b2]] becomes [a1, b1, a2, b2]."""
    if len(by_question) == 1:
        return by_question[0]
    return list(chain.from_iterable(zip(*by_question, strict=True)))


def _groups_in(columns: Columns, shard_by: str | None, rows: list[int], num_records: int) -> list[Any]:
    """Return the --shard-by value of the records at `rows` and None for the others, or [] if there is no column."""
    column = next((values for name, values in columns.items() if folded(name) == shard_by), None)
    if column is None:
        return []
    groups: list[Any] = [None] * num_records
    for row in rows:
        groups[row] = column[row]
    return groups


def _with_odd_rows(parsed: ParsedBatch, parser: RecordParser, batch: RecordBatch, odd_rows: list[int]) -> ParsedBatch:
    """Parse the odd rows one at a time, and merge their requests into `parsed` in record order."""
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
