"""Decides which rows the model answers in order to teach a student and to test it.

1. The model answers a random sample, and a student is fitted.
2. The student reads the pool, which is a larger random part of the table. The model answers the rows that the student
   doubts most, and the student is fitted again. This goes on while the model would have had to answer them anyway.
3. The last student is tested on a new random sample of the rows that are still open. Nothing has looked at that
   sample's order, so the refits take nothing from the promise.

The course depends only on the table, the promises and the model's answers. After a kill it asks for the same rows
again, and so ends with the same student.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from batchrun.quality.students.bounds import TestSample, bound_from
from batchrun.quality.students.classifier import NO_EXAMPLES, Examples, Student, fit_student
from batchrun.quality.students.forecast import Forecast, Prospect, Stake
from batchrun.quality.students.promises import Bound, Promise, are_confident, are_taken

FAILED = -1  # The label of a row on which the model gives an error.
_NOT_ASKED = -2

MAX_EXAMPLES = 4096  # A fit takes time with the cube of this number.
_MAX_POOL_ROWS = 32_768
_MIN_POOL_ROWS = 128
_MIN_ROUND_ROWS = 64
_GROWTH = 0.4  # A round adds this share to the examples. Until the student pays, it doubles them.
_MIN_GROWTH = 0.05
# Until a student pays, its reading may cost this share of the model's time, and its rounds this share of the rows.
_TRIAL_READING_SHARE = 0.025
_TRIAL_ROWS_SHARE = 0.25
_MIN_SAVED_SHARE = 0.1  # A student pays if it saves this share of the model's work on the open rows.
# A test may be extended if it shows that the forecast was too hopeful. Each look has its part of the chance of failure.
_SHARES_OF_LOOKS = (0.85, 0.1, 0.05)
_PRIOR_ERRORS = 3  # The student's own forecast counts as this many errors that came true.


class Answers(NamedTuple):
    """What the model says about some rows."""

    labels: np.ndarray
    probabilities: np.ndarray  # [rows, options]


Result = TypeVar("Result")
# It yields rows for the model, and is sent its answers. So the courses of several questions can advance together.
Asking = Generator[np.ndarray, Answers, Result]


@dataclass(frozen=True)
class Table:
    """The rows of one question, numbered from 0."""

    choices: Sequence[str]
    twins: np.ndarray  # A number for each row, which equal requests share.
    # Two independent random orders of all the rows.
    sample_order: np.ndarray
    test_order: np.ndarray
    first_sample_rows: int
    # This returns the student's features [rows, dimensions], with NaN for a row that it cannot read.
    read: Callable[[np.ndarray], np.ndarray]
    reading_cost: float  # The time that the student takes for a row, as a share of the model's.


class Graduation(NamedTuple):
    """The result of a course."""

    student: Student | None  # None if it could read no row that the model has labelled.
    bounds: tuple[Bound, ...]  # One for each promise, or none if the student does not pay.
    test_rows: int


class Course:
    """The teaching and the test of one student."""

    def __init__(self, table: Table, promises: Sequence[Promise], delta: float, start: Examples = NO_EXAMPLES) -> None:
        """Prepare a course, whose promises all hold with probability 1 - `delta`. The student knows `start` already."""
        self._table = table
        self._promises = promises
        self._delta_per_promise = delta / len(promises)
        self._examples = start
        self._num_rows = len(table.twins)
        self._labels = np.full(self._num_rows, _NOT_ASKED, np.int32)
        self._pool = np.zeros(0, int)  # The open rows that the student has read.
        self._pool_features = np.zeros((0, 0), np.float32)
        self._num_pooled = 0  # How many rows of the sample order have been in the pool or in the first sample.

    def run(self) -> Asking[Graduation]:
        """Teach and test the student."""
        table = self._table
        affordable_rows = int(_TRIAL_READING_SHARE * self._num_rows / table.reading_cost)
        self._num_pooled = min(table.first_sample_rows, max(affordable_rows, _MIN_ROUND_ROWS))
        first_sample = table.sample_order[: self._num_pooled]
        num_known_examples = len(self._examples.labels)
        yield from self._learn(first_sample, table.read(first_sample))
        if len(self._examples.labels) == num_known_examples:
            return Graduation(None, bounds=(), test_rows=0)
        self._extend_pool(max(affordable_rows, self._num_pooled + _MIN_POOL_ROWS))

        while True:
            student = fit_student(self._examples)
            if not len(self._pool):
                return Graduation(student, bounds=(), test_rows=0)
            probabilities, prospect = self._assess(student)
            if self._pays(prospect.rows_saved) and self._num_pooled < min(_MAX_POOL_ROWS, self._num_rows):
                self._extend_pool(_MAX_POOL_ROWS)
                probabilities, prospect = self._assess(student)
            doubted = self._most_doubted(probabilities, prospect)
            if not len(doubted):
                break
            yield from self._learn(self._pool[doubted], self._pool_features[doubted])

        if not self._pays(prospect.rows_saved):
            return Graduation(student, bounds=(), test_rows=0)
        return (yield from self._test(student, probabilities, prospect.test_rows))

    @property
    def _num_open(self) -> int:
        return int((self._labels == _NOT_ASKED).sum())

    def _ask(self, rows: np.ndarray) -> Asking[np.ndarray]:
        """Have the model answer these rows and, at no cost, those that equal them. Return these rows' probabilities."""
        twins = self._table.twins
        asked = np.flatnonzero(np.isin(twins, twins[rows]))
        answers = yield asked
        self._labels[asked] = answers.labels
        return answers.probabilities[asked.searchsorted(rows)]

    def _learn(self, rows: np.ndarray, features: np.ndarray) -> Asking[None]:
        """Have the model answer these rows, and move them from the pool to the examples."""
        probabilities = yield from self._ask(rows)
        is_example = self._are_distinct(rows) & (self._labels[rows] != FAILED) & np.isfinite(features).all(axis=1)
        self._examples = self._examples.joined(Examples(features, self._labels[rows], probabilities).take(is_example))
        is_open = self._labels[self._pool] == _NOT_ASKED
        self._pool = self._pool[is_open]
        self._pool_features = self._pool_features[is_open]

    def _are_distinct(self, rows: np.ndarray) -> np.ndarray:
        """Return which of these rows equal no earlier one of them."""
        _, first_of_each = np.unique(self._table.twins[rows], return_index=True)
        return np.isin(np.arange(len(rows)), first_of_each)

    def _extend_pool(self, num_rows: int) -> None:
        """Have the student read the open rows among the first `num_rows` of the sample order."""
        num_rows = min(num_rows, _MAX_POOL_ROWS)
        rows = self._table.sample_order[self._num_pooled : num_rows]
        rows = rows[self._labels[rows] == _NOT_ASKED]
        self._num_pooled = num_rows
        if len(rows):
            features = self._table.read(rows)
            self._pool_features = np.concatenate([self._pool_features, features]) if len(self._pool) else features
            self._pool = np.concatenate([self._pool, rows])

    def _assess(self, student: Student) -> tuple[np.ndarray, Prospect]:
        """Return the student's probabilities for the pool, and the best test that it could take now."""
        probabilities = student.probabilities(self._pool_features)
        stakes = [self._stake_in(promise, probabilities) for promise in self._promises]
        forecast = Forecast(probabilities, stakes, self._table.choices, self._num_open)
        return probabilities, forecast.best(_SHARES_OF_LOOKS[0] * self._delta_per_promise)

    def _stake_in(self, promise: Promise, probabilities: np.ndarray) -> Stake:
        choices = self._table.choices
        known_labels = self._labels[self._labels != _NOT_ASKED]
        known_base = int(promise.are_in_base(known_labels, known_labels, choices).sum())
        if promise.option is None:
            return Stake(promise, known_base, base_rate=1.0)
        return Stake(promise, known_base, float(np.nan_to_num(probabilities[:, choices.index(promise.option)]).mean()))

    def _pays(self, rows_saved: float) -> bool:
        return rows_saved > (self._table.reading_cost + _MIN_SAVED_SHARE) * self._num_open

    def _most_doubted(self, probabilities: np.ndarray, prospect: Prospect) -> np.ndarray:
        """Return the places in the pool of the next round's rows, or none if the teaching is over."""
        num_examples = len(self._examples.labels)
        if self._pays(prospect.rows_saved):
            wanted = max(int(_GROWTH * num_examples), 2 * _MIN_ROUND_ROWS)
        elif self._num_rows - self._num_open < _TRIAL_ROWS_SHARE * self._num_rows:
            wanted = num_examples
        else:
            return np.zeros(0, int)

        runner_up, best = np.sort(probabilities, axis=1)[:, -2:].T
        declined = np.flatnonzero(~prospect.is_taken & np.isfinite(best))
        declined = declined[np.argsort((best - runner_up)[declined], kind="stable")]
        declined = declined[self._are_distinct(self._pool[declined])]
        # The next student may take some of the rows that this one declines, so only the worse half is sure to be free.
        num_rows = min(wanted, len(declined) // 2, MAX_EXAMPLES - num_examples)
        is_worth_a_round = num_rows >= max(_MIN_ROUND_ROWS, _MIN_GROWTH * num_examples)
        return declined[: num_rows if is_worth_a_round else 0]

    def _test(self, student: Student, pool_probabilities: np.ndarray, test_rows: int) -> Asking[Graduation]:
        table = self._table
        open_rows = table.test_order[self._labels[table.test_order] == _NOT_ASKED]
        stakes = [self._stake_in(promise, pool_probabilities) for promise in self._promises]
        looks: list[list[Bound]] = []
        for share, next_share in zip(_SHARES_OF_LOOKS, (*_SHARES_OF_LOOKS[1:], None), strict=True):
            rows = open_rows[:test_rows]
            yield from self._ask(rows)
            sample = TestSample(student.probabilities(table.read(rows)), self._labels[rows], len(open_rows))
            delta = share * self._delta_per_promise
            looks.append(
                [bound_from(sample, stake.promise, table.choices, stake.known_base, delta) for stake in stakes]
            )
            # The bounds of all looks hold together, so each promise can take its best.
            bounds = tuple(
                max(of_promise, key=lambda bound: bound.threshold) for of_promise in zip(*looks, strict=True)
            )
            taken_share = float(are_taken(pool_probabilities, bounds, table.choices).mean())
            rows_saved = taken_share * (len(open_rows) - test_rows)
            if next_share is None:
                break

            corrected_stakes = [_corrected(stake, sample, table.choices) for stake in stakes]
            forecast = Forecast(pool_probabilities, corrected_stakes, table.choices, len(open_rows))
            prospect = forecast.best(next_share * self._delta_per_promise, min_test_rows=2 * test_rows)
            if prospect.rows_saved < rows_saved + test_rows / 2 or not self._pays(prospect.rows_saved):
                break
            test_rows = prospect.test_rows
        is_worth_reading = taken_share > table.reading_cost + _MIN_SAVED_SHARE
        return Graduation(student, bounds if is_worth_reading else (), len(rows))


def _corrected(stake: Stake, sample: TestSample, choices: Sequence[str]) -> Stake:
    """Return the stake with what the test sample has shown about the base and about the student's own risks."""
    promise = stake.promise
    is_confident = are_confident(sample.probabilities)
    given = np.where(is_confident, sample.probabilities.argmax(axis=1), sample.labels)
    num_errors = promise.are_errors(given, sample.labels, choices).sum()
    expected_errors = promise.risks(sample.probabilities[is_confident], choices).clip(min=0).sum()
    return stake._replace(
        base_rate=float(promise.are_in_base(given, sample.labels, choices).mean()),
        optimism=float((num_errors + _PRIOR_ERRORS) / (expected_errors + _PRIOR_ERRORS)),
    )
