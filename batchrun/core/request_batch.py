"""Stores many requests as parallel columns. A job passes its requests around in this form.

The rows of an input table usually ask the same questions about different documents. So the requests for one question
share a single `Query` object, called their template, and the documents have a column of their own. Work that depends
only on the template is then done once rather than for every row.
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
    """A batch of requests, with one item per request in each column. The columns mirror the fields of `Request`."""

    ids: Sequence[str] = ()
    question_ids: Sequence[str | None] = ()
    origins: Sequence[str] = ()
    own_metadata: Sequence[str] = ()
    shared_metadata: Sequence[str] = ()
    request_hashes: Sequence[str] = ()
    kinds: Sequence[str] = ()
    # `Request.query` is split into these two columns, and `query_from` joins them again. Many requests may share one
    # template object. An invalid request has its error in place of a template.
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
        """Build a batch from tuples yielded by `RequestBatch.rows`. They may come from different batches."""
        return cls(*zip(*rows, strict=True))

    @classmethod
    def joined(cls, batches: Sequence["RequestBatch"]) -> "RequestBatch":
        """Concatenate the batches, in order."""
        if len(batches) == 1:
            return batches[0]
        columns_by_batch = map(msgspec.structs.astuple, batches)
        chunks_by_column = zip(*columns_by_batch, strict=True)
        return cls(*(list(chain.from_iterable(chunks)) for chunks in chunks_by_column))

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self) -> Iterator[RequestRow]:
        """Yield each request as a plain tuple, which is cheap to keep until its answer comes."""
        return zip(*msgspec.structs.astuple(self), strict=True)

    def take(self, rows: Sequence[int]) -> "RequestBatch":
        """Return a batch of the requests at these row indices, in the given order."""
        columns = msgspec.structs.astuple(self)
        return RequestBatch(*(list(map(column.__getitem__, rows)) for column in columns))

    def metadata(self) -> Iterator[str]:
        """Yield each request's shared and own metadata, merged into one JSON object.

        Merging copies the shared metadata for every request, so a list of the results could be far larger than the
        batch.
        """
        if not any(self.shared_metadata):
            return iter(self.own_metadata)
        return map(merged_metadata, self.shared_metadata, self.own_metadata)

    def request(self, row: int) -> Request:
        """Return one row as a `Request`, whose query includes the document."""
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
        """Yield every row as a `Request`."""
        return map(self.request, range(len(self)))


def query_from(template: Query, document: str | None) -> Query:
    """Return the template with its document replaced by `document`."""
    if template.document is document:
        return template
    return msgspec.structs.replace(template, document=document)


def group_rows(*columns: Sequence[Any]) -> tuple[list[int], np.ndarray]:
    """Group the rows that are equal in all these columns.

    Return the index of each group's first row, and the group number of each row. For example, the single column
    ["a", "a", "b", "a"] gives [0, 2] and [0, 0, 1, 0].
    """
    num_rows = len(columns[0])
    # This is a fast path for rows that are all equal, as in a job with only one question.
    if num_rows and all(column.count(column[0]) == num_rows for column in columns):
        return [0], np.zeros(num_rows, np.int64)
    rows = list(zip(*columns, strict=True))
    group_of_row = {row: group for group, row in enumerate(dict.fromkeys(rows))}
    groups = np.fromiter(map(group_of_row.__getitem__, rows), np.int64, num_rows)
    _, first_rows = np.unique(groups, return_index=True)
    return first_rows.tolist(), groups


def _document_of(query: Query | RowError) -> str | None:
    return None if isinstance(query, RowError) else query.document
