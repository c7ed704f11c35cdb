"""Many requests as parallel columns, which is the form in which a job moves them.

The rows of a table mostly ask the same questions about different documents. So a batch keeps one query for each
question, as a template, and a column of documents. Work that is the same for all rows is then done once.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from batchrun.core.errors import RowError
from batchrun.core.requests import Query, Request, merged_metadata

RequestRow = tuple[Any, ...]  # One request's value in each column of a RequestBatch.


class RequestBatch(msgspec.Struct, gc=False):
    """Each column has one item for each request. They are named after the fields of `Request`."""

    ids: Sequence[str] = ()
    question_ids: Sequence[str | None] = ()
    origins: Sequence[str] = ()
    own_metadata: Sequence[str] = ()
    shared_metadata: Sequence[str] = ()
    request_hashes: Sequence[str] = ()
    kinds: Sequence[str] = ()
    # The request's query but for its document, or its error. Many requests may refer to the same object.
    templates: Sequence[Query | RowError] = ()
    documents: Sequence[str | None] = ()

    @classmethod
    def of_requests(cls, requests: Sequence[Request]) -> "RequestBatch":
        """Return these requests as columns. Each query serves as its own template."""
        return cls(
            ids=[request.id for request in requests],
            question_ids=[request.question_id for request in requests],
            origins=[request.origin for request in requests],
            own_metadata=[request.own_metadata for request in requests],
            shared_metadata=[request.shared_metadata for request in requests],
            request_hashes=[request.request_hash for request in requests],
            kinds=[request.kind for request in requests],
            templates=[request.query for request in requests],
            documents=[_document_of(request.query) for request in requests],
        )

    @classmethod
    def of_rows(cls, rows: Iterable[RequestRow]) -> "RequestBatch":
        """Return a batch of rows that `rows` gave, from any batches."""
        return cls(*zip(*rows, strict=True))

    @classmethod
    def joined(cls, batches: Sequence["RequestBatch"]) -> "RequestBatch":
        """Return the requests of all these batches, in order."""
        if len(batches) == 1:
            return batches[0]
        pieces_by_column = zip(*map(msgspec.structs.astuple, batches), strict=True)
        return cls(*(list(chain.from_iterable(pieces)) for pieces in pieces_by_column))

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self) -> Iterator[RequestRow]:
        """Yield each request as a plain tuple, which is cheap to keep until its answer comes."""
        return zip(*msgspec.structs.astuple(self), strict=True)

    def take(self, rows: Sequence[int]) -> "RequestBatch":
        """Return the requests at these rows, in that order."""
        return RequestBatch(*(list(map(column.__getitem__, rows)) for column in msgspec.structs.astuple(self)))

    def metadata(self) -> Iterator[str]:
        """Yield each request's whole metadata, as JSON. Together they may be far larger than the batch."""
        if not any(self.shared_metadata):
            return iter(self.own_metadata)
        return map(merged_metadata, self.shared_metadata, self.own_metadata)

    def request(self, row: int) -> Request:
        """Return one request as an object, with its whole query."""
        template = self.templates[row]
        query = template if isinstance(template, RowError) else query_from(template, self.documents[row])
        return Request(
            id=self.ids[row],
            question_id=self.question_ids[row],
            origin=self.origins[row],
            own_metadata=self.own_metadata[row],
            request_hash=self.request_hashes[row],
            query=query,
            kind=self.kinds[row],
            shared_metadata=self.shared_metadata[row],
        )

    def requests(self) -> Iterator[Request]:
        """Yield every request as an object."""
        return map(self.request, range(len(self)))


def query_from(template: Query, document: str | None) -> Query:
    """Return the query that a template gives for this document."""
    if template.document is document:
        return template
    return msgspec.structs.replace(template, document=document)


def group_rows(*columns: Sequence[Any]) -> tuple[list[int], np.ndarray]:
    """Group the rows that are equal in all these columns. Return each group's first row, and each row's group."""
    num_rows = len(columns[0])
    if num_rows and all(column.count(column[0]) == num_rows for column in columns):  # As in a job of one question.
        return [0], np.zeros(num_rows, np.int64)
    rows = list(zip(*columns, strict=True))
    group_of_row = {row: group for group, row in enumerate(dict.fromkeys(rows))}
    groups = np.fromiter(map(group_of_row.__getitem__, rows), np.int64, num_rows)
    _, first_rows = np.unique(groups, return_index=True)
    return first_rows.tolist(), groups


def _document_of(query: Query | RowError) -> str | None:
    return None if isinstance(query, RowError) else query.document
