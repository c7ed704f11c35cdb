"""Requests with their outcomes, and how they become the columns of the results."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa

from batchrun.core.errors import RowError
from batchrun.core.request_batch import RequestBatch
from batchrun.core.requests import Answer, Outcome, Query
from batchrun.io.schema import SCHEMA, tap_path

Columns = dict[str, Sequence[Any]]

_NO_ANSWER = (None,) * len(Answer.__struct_fields__)


class ResultBatch(msgspec.Struct, gc=False):
    """Rows to be stored. Each field has one item for each row."""

    requests: RequestBatch
    outcomes: Sequence[Outcome]
    fingerprints: Sequence[str]
    row_versions: Sequence[int]

    @classmethod
    def joined(cls, batches: Sequence["ResultBatch"]) -> "ResultBatch":
        """Return the rows of all these batches, in order."""
        return cls(
            requests=RequestBatch.joined([batch.requests for batch in batches]),
            outcomes=list(chain.from_iterable(batch.outcomes for batch in batches)),
            fingerprints=list(chain.from_iterable(batch.fingerprints for batch in batches)),
            row_versions=list(chain.from_iterable(batch.row_versions for batch in batches)),
        )

    def __len__(self) -> int:
        return len(self.outcomes)

    def take(self, rows: Sequence[int]) -> "ResultBatch":
        """Return these rows, in that order."""
        return ResultBatch(
            requests=self.requests.take(rows),
            outcomes=[self.outcomes[row] for row in rows],
            fingerprints=[self.fingerprints[row] for row in rows],
            row_versions=[self.row_versions[row] for row in rows],
        )

    @property
    def has_errors(self) -> bool:
        """Whether any row is an error row."""
        return set(map(type, self.outcomes)) != {Answer}

    def answers(self) -> Sequence[Answer]:
        """Return the outcomes that are not errors."""
        return [outcome for outcome in self.outcomes if type(outcome) is Answer]

    def errors(self) -> Iterator[tuple[int, RowError]]:
        """Yield each error with the number of its row."""
        if self.has_errors:
            yield from ((row, outcome) for row, outcome in enumerate(self.outcomes) if isinstance(outcome, RowError))

    def message_of(self, row: int, error: RowError) -> str:
        """Return what the `error` column says of this row."""
        return error.describe(self.requests.origins[row])

    def columns(self) -> Columns:
        """Return every column of the results' schema, in its order."""
        requests = self.requests
        columns = self._answer_columns() | self._status_columns()
        columns |= {
            "id": requests.ids,
            "question_id": requests.question_ids,
            "kind": requests.kinds,
            "choices": [template.choices if type(template) is Query else None for template in requests.templates],
            "metadata": list(requests.metadata()),
            "request_hash": requests.request_hashes,
            "fingerprint": self.fingerprints,
            "created_at": [datetime.now(UTC)] * len(self),
            "row_version": self.row_versions,
        }
        return {name: columns[name] for name in SCHEMA.names}

    def table(self) -> pa.Table:
        """Return the rows as Arrow."""
        return pa.table(list(map(_as_array, self.columns().values(), SCHEMA.types)), SCHEMA)

    def _answer_columns(self) -> Columns:
        """Return a column for each field of an Answer. An error row has nulls in all of them."""
        as_tuple = msgspec.structs.astuple
        rows = [as_tuple(outcome) if type(outcome) is Answer else _NO_ANSWER for outcome in self.outcomes]
        columns: Columns = dict(zip(Answer.__struct_fields__, zip(*rows, strict=True), strict=True))
        if any(columns["taps"]):
            columns["taps"] = list(map(_tap_paths, self.fingerprints, columns["taps"]))
        return columns

    def _status_columns(self) -> Columns:
        statuses = ["ok"] * len(self)
        codes: list[str | None] = [None] * len(self)
        messages: list[str | None] = [None] * len(self)
        for row, error in self.errors():
            statuses[row] = "error"
            codes[row] = error.code.value
            messages[row] = self.message_of(row, error)
        return {"status": statuses, "error_code": codes, "error": messages}


def _tap_paths(fingerprint: str, taps: dict[str, bytes | None] | None) -> list[str] | None:
    return None if taps is None else [tap_path(fingerprint, name) for name in taps]


def _as_array(values: Sequence[Any], arrow_type: pa.DataType) -> pa.Array:
    """Convert a column. Most hold one value throughout, which need be converted only once."""
    first = values[0]
    # Equal floats may differ, as 0.0 and -0.0 do, so a float or a list of them never counts.
    has_float = isinstance(first, float) or (isinstance(first, list) and arrow_type != pa.list_(pa.string()))
    if first is values[-1] and not has_float and values.count(first) == len(values):
        return pa.repeat(pa.scalar(first, arrow_type), len(values))
    return pa.array(values, arrow_type)
