"""Decisions' probabilities in one form, whatever the type of their question."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import codes_of, column_of, distinct, grouped, has_value, is_filled, with_cells
from batchrun.core.requests import scale_of
from batchrun.io.schema import Row

_SMALLEST = 1e-300
MULTI_LABEL = "multi_label"


class Beliefs(NamedTuple):
    """Of rows of one type, with as many options each.

    A multi-label question has a part for each label, of yes and no. Any other has one part.
    """

    shares: np.ndarray  # [rows, options], as they are stored.
    is_multi_label: bool

    @classmethod
    def of_row(cls, row: Row) -> "Beliefs":
        return cls(np.array([row["probabilities"]]), is_multi_label(row))

    def take(self, rows: np.ndarray) -> "Beliefs":
        return self._replace(shares=self.shares[rows])

    def with_parts(self, parts: np.ndarray) -> "Beliefs":
        return self._replace(shares=parts[:, :, 0] if self.is_multi_label else parts[:, 0])

    def parts(self, temperature: float | np.ndarray = 1.0) -> np.ndarray:
        """[rows, parts, options]. There is one temperature, or one for each row."""
        parts = np.stack([self.shares, 1 - self.shares], 2) if self.is_multi_label else self.shares[:, None]
        if np.all((temperatures := np.reshape(temperature, (-1, 1, 1))) == 1):
            return parts
        weights = np.exp(relative_logs(parts) / temperatures)
        return np.where(temperatures == 1, parts, weights / weights.sum(2, keepdims=True))

    def picks(self) -> np.ndarray:
        """[rows, parts]: the chosen options."""
        return (self.shares <= 0.5).astype(int) if self.is_multi_label else self.shares.argmax(1)[:, None]

    def confidences(self, temperature: float | np.ndarray = 1.0) -> np.ndarray:
        """The probability that the whole answer is right."""
        return self.parts(temperature).max(2).prod(1)


def relative_logs(parts: np.ndarray) -> np.ndarray:
    logs = np.log(parts.clip(_SMALLEST))
    return logs - logs.max(-1, keepdims=True)


def is_multi_label(row: Row) -> bool:
    return row["type"] == MULTI_LABEL


def labels(row: Row, chosen: Sequence[int] | np.ndarray | None = None) -> list[str]:
    chosen = Beliefs.of_row(row).picks()[0] if chosen is None else chosen
    if is_multi_label(row):
        return [label for label, pick in zip(row["choices"], chosen, strict=True) if pick == 0]
    return [row["choices"][chosen[0]]]


def lengths_of(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def matrix_of(lists: pa.Array, rows: np.ndarray, width: int) -> np.ndarray:
    return lists.values.to_numpy()[lists.offsets.to_numpy()[rows, None] + np.arange(width)]


def beliefs_in(table: pa.Table, is_wanted: np.ndarray | bool = True) -> Iterator[tuple[np.ndarray, Beliefs]]:
    """With the rows that each is of. Rows without probabilities are in none."""
    lists, is_multi = column_of(table, "probabilities"), has_value(table["type"], MULTI_LABEL)
    widths = lengths_of(lists)
    filled = np.flatnonzero((widths > 0) & is_wanted)
    for rows in (filled[each] for each in grouped(widths[filled], is_multi[filled])):
        yield rows, Beliefs(matrix_of(lists, rows, widths[rows[0]]), bool(is_multi[rows[0]]))


def labels_in(table: pa.Table, rows: np.ndarray, beliefs: Beliefs) -> pa.ListArray:
    """Those that each of the rows has chosen."""
    choices, picks = column_of(table, "choices"), beliefs.picks()
    owners, options = np.nonzero(picks == 0) if beliefs.is_multi_label else (np.arange(len(rows)), picks[:, 0])
    ends = np.append(0, np.bincount(owners, minlength=len(rows)).cumsum())
    return pa.ListArray.from_arrays(ends, choices.values.take(choices.offsets.to_numpy()[rows[owners]] + options))


def scales_in(choices: pa.Array) -> np.ndarray:
    """[rows, options]: what the options of ordered questions are worth."""
    firsts, numbers = distinct(codes_of(choices))
    return np.array([scale_of(each) for each in choices.take(firsts).to_pylist()])[numbers]


def with_beliefs(table: pa.Table, rows: np.ndarray, beliefs: Beliefs) -> pa.Table:
    """With all its columns that follow from those rows' probabilities."""

    def among(name: str) -> np.ndarray:
        return is_filled(table[name])[rows] if name in table.schema.names else np.zeros(len(rows), bool)

    shares, ends = beliefs.shares, np.arange(len(rows) + 1) * beliefs.shares.shape[1]
    table = with_cells(table, "probabilities", rows, pa.ListArray.from_arrays(ends, shares.ravel()))
    table = with_cells(table, "calibrated", rows, np.ones(len(rows), bool))
    if beliefs.is_multi_label and "labels" in table.schema.names:
        table = with_cells(table, "labels", rows, labels_in(table, rows, beliefs))
    if (has := among("choice_index")).any():
        table = with_cells(table, "choice", rows[has], labels_in(table, rows[has], beliefs.take(has)).values)
        table = with_cells(table, "choice_index", rows[has], beliefs.picks()[has, 0])
    if (has := among("expected_value")).any():
        scales = scales_in(column_of(table, "choices").take(rows[has]))
        table = with_cells(table, "expected_value", rows[has], (shares[has] * scales).sum(1))
    has = among("yes_probability")
    return with_cells(table, "yes_probability", rows[has], shares[has, 0])
