"""Pairs requests with their outcomes (answers or errors), and converts them into the columns of the results."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

import msgspec
import pyarrow as pa

from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch
from batchrun.core.requests import Query
from batchrun.io.schema import SCHEMA, tap_path

Columns = dict[str, Sequence[Any]]


class ResultBatch(msgspec.Struct, gc=False):
    """Rows to be stored. Each field has one item for each row."""

    requests: RequestBatch
    outcomes: OutcomeBatch
    fingerprints: Sequence[str]  # Each is a hash of the model, software and hardware that produced the row.
    row_versions: Sequence[int]  # A version starts at 1, and goes up each time that the row is replaced.

    @classmethod
    def joined(cls, batches: Sequence["ResultBatch"]) -> "ResultBatch":
        """Return the rows of all these batches, in order."""
        return cls(
            requests=RequestBatch.joined([batch.requests for batch in batches]),
            outcomes=OutcomeBatch.joined([batch.outcomes for batch in batches]),
            fingerprints=list(chain.from_iterable(batch.fingerprints for batch in batches)),
            row_versions=list(chain.from_iterable(batch.row_versions for batch in batches)),
        )

    def __len__(self) -> int:
        return len(self.outcomes)

    def take(self, rows: Sequence[int]) -> "ResultBatch":
        """Return the rows at these indices, in the given order."""
        return ResultBatch(
            requests=self.requests.take(rows),
            outcomes=self.outcomes.take(rows),
            fingerprints=[self.fingerprints[row] for row in rows],
            row_versions=[self.row_versions[row] for row in rows],
        )

    def message_of(self, row: int) -> str:
        """Return the message for the `error` column of a failed row."""
        return self.outcomes.errors[row].describe(self.requests.origins[row])

    def columns(self) -> Columns:
        """Return every column of the results, in schema order. Unused columns are filled with None."""
        filled = self._filled_columns()
        return {name: filled.get(name) or [None] * len(self) for name in SCHEMA.names}

    def table(self) -> pa.Table:
        """Return the rows as an Arrow table."""
        filled = self._filled_columns()
        arrays = [
            _as_array(filled[field.name], field.type) if field.name in filled else pa.nulls(len(self), field.type)
            for field in SCHEMA
        ]
        return pa.table(arrays, SCHEMA)

    def _filled_columns(self) -> Columns:
        """Return the columns that may have a value in some row."""
        requests = self.requests
        columns = self._answer_columns() | self._status_columns()
        columns |= {
            "id": requests.ids,
            "question_id": requests.question_ids,
            "kind": requests.kinds,
            "choices": self._choices(),
            "metadata": list(requests.metadata()),
            "request_hash": requests.request_hashes,
            "fingerprint": self.fingerprints,
            "created_at": [datetime.now(UTC)] * len(self),
            "row_version": self.row_versions,
        }
        return columns

    def _choices(self) -> list[list[str] | None]:
        """Return each row's choices: those of its query, or else the labels that a classifier brought."""
        # A request's template is its Query without the document, or a RowError if the request is invalid.
        asked = [template.choices if type(template) is Query else None for template in self.requests.templates]
        if "choices" not in self.outcomes.columns:
            return asked
        return [own or labels for own, labels in zip(asked, self.outcomes.columns["choices"], strict=True)]

    def _answer_columns(self) -> Columns:
        columns = dict(self.outcomes.columns)
        if "taps" in columns:  # Taps are files of saved hidden states. A row stores only their paths.
            columns["taps"] = list(map(_tap_paths, self.fingerprints, columns["taps"]))
        return columns

    def _status_columns(self) -> Columns:
        statuses = ["ok"] * len(self)
        if "status" in self.outcomes.columns:
            statuses = [status or "ok" for status in self.outcomes.columns["status"]]
        if not self.outcomes.errors:
            return {"status": statuses}
        codes: list[str | None] = [None] * len(self)
        messages: list[str | None] = [None] * len(self)
        for row, error in self.outcomes.errors.items():
            statuses[row] = "error"
            codes[row] = error.code.value
            messages[row] = self.message_of(row)
        return {"status": statuses, "error_code": codes, "error": messages}


def _tap_paths(fingerprint: str, taps: dict[str, bytes | None] | None) -> list[str] | None:
    return None if taps is None else [tap_path(fingerprint, name) for name in taps]


def _as_array(values: Sequence[Any], arrow_type: pa.DataType) -> pa.Array:
    """Convert a column to Arrow. Most columns repeat a single value, which is then converted only once."""
    first = values[0]
    # Floats can compare equal yet differ (0.0 and -0.0), so never take the shortcut for values that may contain one.
    is_non_string_list = isinstance(first, list) and arrow_type != pa.list_(pa.string())
    may_hold_float = isinstance(first, float) or is_non_string_list
    may_be_constant = first is values[-1] and not may_hold_float  # This cheap test avoids scanning most other columns.
    if may_be_constant and values.count(first) == len(values):
        return pa.repeat(pa.scalar(first, arrow_type), len(values))
    return pa.array(values, arrow_type)
