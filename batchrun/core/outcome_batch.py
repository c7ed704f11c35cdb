"""The outcomes of many requests in columnar form, as a worker process reports them.

An outcome is either an `Answer` or a `RowError`. `Answer` has about forty fields, but a typical job fills only a few.
Storing columns lets us skip the unused ones when sending, counting and converting results.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec

from batchrun.core.errors import RowError
from batchrun.core.requests import NOT_ASKED, Answer, Outcome

_NO_ANSWER = (None,) * len(Answer.__struct_fields__)


class OutcomeBatch(msgspec.Struct, gc=False):
    """A table with one row per outcome. A failed request has None in every column, and an entry in `errors`."""

    num_rows: int
    columns: dict[str, Sequence[Any]]  # Keyed by `Answer` field name. Columns that are all None are left out.
    errors: dict[int, RowError]  # Keyed by row index.

    @classmethod
    def of_outcomes(cls, outcomes: Sequence[Outcome]) -> "OutcomeBatch":
        """Return these answers and errors as columns."""
        as_tuple = msgspec.structs.astuple
        rows = [as_tuple(outcome) if type(outcome) is Answer else _NO_ANSWER for outcome in outcomes]
        transposed = zip(*rows, strict=True)
        all_columns = zip(Answer.__struct_fields__, transposed, strict=False)  # An empty batch gives no columns.
        return cls(
            num_rows=len(outcomes),
            columns={name: values for name, values in all_columns if not _is_all_none(values)},
            errors={row: outcome for row, outcome in enumerate(outcomes) if isinstance(outcome, RowError)},
        )

    @classmethod
    def joined(cls, batches: Sequence["OutcomeBatch"]) -> "OutcomeBatch":
        """Return the rows of all these batches, in order."""
        names = dict.fromkeys(chain.from_iterable(batch.columns for batch in batches))
        columns: dict[str, list[Any]] = {name: [] for name in names}
        errors = {}
        num_rows = 0
        for batch in batches:
            for name, values in columns.items():
                values += batch.column(name)
            for row, error in batch.errors.items():
                errors[num_rows + row] = error
            num_rows += len(batch)
        return cls(num_rows, dict(columns), errors)

    def __len__(self) -> int:
        return self.num_rows

    def column(self, name: str) -> Sequence[Any]:
        """Return one field of every answer. A column that was left out is returned as all None."""
        return self.columns.get(name) or (None,) * self.num_rows

    @property
    def num_not_asked(self) -> int:
        return self.columns.get("status", ()).count(NOT_ASKED)

    def outcomes(self) -> list[Outcome]:
        """Return the answers and errors one by one. This is the inverse of `of_outcomes`."""
        return [
            self.errors.get(row) or Answer(**{name: values[row] for name, values in self.columns.items()})
            for row in range(self.num_rows)
        ]

    def take(self, rows: Sequence[int]) -> "OutcomeBatch":
        """Return these rows, in that order."""
        return OutcomeBatch(
            num_rows=len(rows),
            columns={name: [values[row] for row in rows] for name, values in self.columns.items()},
            errors={new_row: self.errors[row] for new_row, row in enumerate(rows) if row in self.errors},
        )


def _is_all_none(values: Sequence[Any]) -> bool:
    # Checking the first value avoids scanning most columns that are in use.
    return values[0] is None and values.count(None) == len(values)
