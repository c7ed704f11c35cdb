"""Holds the option probabilities of decisions in one array form, for every type of question.

A decision is an answer that is chosen among options. Metrics, calibration and batch priors all compute on this form,
`Probabilities`. The functions here convert between it and the columns of a table of results.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import codes_of, column_of, distinct, grouped, has_value, is_filled, with_cells
from batchrun.core.requests import option_values
from batchrun.io.schema import Row

MULTI_LABEL = "multi_label"  # The value of the results' `type` column for a multi-label question.
_YES = 0  # In each part of a multi-label question, the option that says that the label applies.
_SMALLEST_PROBABILITY = 1e-300  # Probabilities are clipped to this, so that their logarithms are finite.


class Probabilities(NamedTuple):
    """The probabilities of rows that have the same type of question and the same number of options.

    A question consists of parts, in each of which exactly one option is chosen. A multi-label question has a part for
    each label, with the options yes and no. Any other question has one part.
    """

    values: np.ndarray  # [rows, options], as stored. For a multi-label question, each label's probability of yes.
    is_multi_label: bool

    @classmethod
    def of_row(cls, row: Row) -> "Probabilities":
        return cls(np.array([row["probabilities"]]), is_multi_label(row))

    def take(self, rows: np.ndarray) -> "Probabilities":
        return self._replace(values=self.values[rows])

    def with_parts(self, parts: np.ndarray) -> "Probabilities":
        """Return a copy whose values come from a [rows, parts, options] array. This is the inverse of `parts`."""
        if self.is_multi_label:
            return self._replace(values=parts[:, :, _YES])
        return self._replace(values=parts[:, 0])

    def parts(self, temperature: float | np.ndarray = 1.0) -> np.ndarray:
        """Return the probabilities as [rows, parts, options], rescaled by a softmax temperature.

        `temperature` is a single number or one per row. Rows at a temperature of 1 are returned bit for bit unchanged,
        and the result may be a view of `values`.
        """
        parts = self._stored_parts()
        temperatures = np.reshape(temperature, (-1, 1, 1))
        if np.all(temperatures == 1):
            return parts
        weights = np.exp(relative_logs(parts) / temperatures)
        return np.where(temperatures == 1, parts, weights / weights.sum(axis=2, keepdims=True))

    def _stored_parts(self) -> np.ndarray:
        if self.is_multi_label:
            return np.stack([self.values, 1 - self.values], axis=2)
        return self.values[:, None]

    def predictions(self) -> np.ndarray:
        """Return the predicted option of each part, as [rows, parts]."""
        if self.is_multi_label:
            is_no = self.values <= 0.5
            return is_no.astype(int)  # Option 0 is yes and option 1 is no.
        return self.values.argmax(axis=1)[:, None]

    def confidences(self, temperature: float | np.ndarray = 1.0) -> np.ndarray:
        """Return, for each row, the probability that its prediction is correct in every part."""
        return self.parts(temperature).max(axis=2).prod(axis=1)


def relative_logs(parts: np.ndarray) -> np.ndarray:
    """Return log-probabilities, shifted so that each part's likeliest option has 0."""
    logs = np.log(parts.clip(_SMALLEST_PROBABILITY))
    return logs - logs.max(axis=-1, keepdims=True)


def is_multi_label(row: Row) -> bool:
    return row["type"] == MULTI_LABEL


def labels(row: Row, chosen: Sequence[int] | np.ndarray | None = None) -> list[str]:
    """Return the labels that `chosen` selects. It has an option index per part, and defaults to the prediction."""
    if chosen is None:
        chosen = Probabilities.of_row(row).predictions()[0]
    if is_multi_label(row):
        return [label for label, option in zip(row["choices"], chosen, strict=True) if option == _YES]
    return [row["choices"][chosen[0]]]


def lengths_of(lists: pa.Array) -> np.ndarray:
    """Return the length of each list in a column. A null has the length 0."""
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def matrix_of(lists: pa.Array, rows: np.ndarray, width: int) -> np.ndarray:
    """Return the first `width` numbers of the lists in these rows, as [rows, width]."""
    starts = lists.offsets.to_numpy()[rows, None]
    return lists.values.to_numpy()[starts + np.arange(width)]


def probabilities_in(
    table: pa.Table, is_wanted: np.ndarray | bool = True
) -> Iterator[tuple[np.ndarray, Probabilities]]:
    """Yield the row numbers and the probabilities of each group of rows with one type and one number of options.

    Rows without probabilities are skipped, and so are rows outside the boolean mask `is_wanted`.
    """
    lists = column_of(table, "probabilities")
    multi_label_mask = has_value(table["type"], MULTI_LABEL)
    widths = lengths_of(lists)
    wanted_rows = np.flatnonzero((widths > 0) & is_wanted)
    for group in grouped(widths[wanted_rows], multi_label_mask[wanted_rows]):
        rows = wanted_rows[group]
        values = matrix_of(lists, rows, width=widths[rows[0]])
        yield rows, Probabilities(values, is_multi_label=bool(multi_label_mask[rows[0]]))


def labels_in(table: pa.Table, rows: np.ndarray, probabilities: Probabilities) -> pa.ListArray:
    """Return a list of predicted labels for each of these rows of the table."""
    predictions = probabilities.predictions()
    # Both arrays have an item for each predicted label: the position of its row in `rows`, and its option.
    if probabilities.is_multi_label:
        positions, options = np.nonzero(predictions == _YES)
    else:
        positions = np.arange(len(rows))
        options = predictions[:, 0]
    choices = column_of(table, "choices")
    starts = choices.offsets.to_numpy()[rows[positions]]  # Where each label's row begins in `choices.values`.
    labels_per_row = np.bincount(positions, minlength=len(rows))
    offsets = np.append(0, labels_per_row.cumsum())
    return pa.ListArray.from_arrays(offsets, choices.values.take(starts + options))


def scales_in(choices: pa.Array) -> np.ndarray:
    """Return the numeric value of each option of ordered questions, such as ratings, as [rows, options].

    If all of a row's options are numbers, like "1" to "5", those are the values. Otherwise the options' indices are.
    """
    first_rows, scale_of_row = distinct(codes_of(choices))
    scales = [option_values(options) for options in choices.take(first_rows).to_pylist()]
    return np.array(scales)[scale_of_row]


def with_probabilities(table: pa.Table, rows: np.ndarray, probabilities: Probabilities) -> pa.Table:
    """Return the table with new probabilities in these rows, and with the columns derived from them updated."""
    values = probabilities.values
    offsets = np.arange(len(rows) + 1) * values.shape[1]
    table = with_cells(table, "probabilities", rows, pa.ListArray.from_arrays(offsets, values.ravel()))
    table = with_cells(table, "calibrated", rows, np.ones(len(rows), bool))

    if probabilities.is_multi_label and "labels" in table.schema.names:
        table = with_cells(table, "labels", rows, labels_in(table, rows, probabilities))

    # Each remaining column belongs to certain types of question, so only update the rows that already have a value.
    has_choice = is_filled_in(table, "choice_index", rows)
    if has_choice.any():
        choices = labels_in(table, rows[has_choice], probabilities.take(has_choice)).values
        table = with_cells(table, "choice", rows[has_choice], choices)
        table = with_cells(table, "choice_index", rows[has_choice], probabilities.predictions()[has_choice, 0])

    is_ordered = is_filled_in(table, "expected_value", rows)
    if is_ordered.any():
        scales = scales_in(column_of(table, "choices").take(rows[is_ordered]))
        expected_values = (values[is_ordered] * scales).sum(axis=1)
        table = with_cells(table, "expected_value", rows[is_ordered], expected_values)

    is_yes_no = is_filled_in(table, "yes_probability", rows)
    return with_cells(table, "yes_probability", rows[is_yes_no], values[is_yes_no, 0])


def is_filled_in(table: pa.Table, column: str, rows: np.ndarray) -> np.ndarray:
    """Return whether each of the rows has a value in the column. If the table lacks the column, none has."""
    if column not in table.schema.names:
        return np.zeros(len(rows), bool)
    return is_filled(table[column])[rows]
