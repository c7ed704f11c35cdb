"""Gives the model's answers to the requests that teach a student, whether they are stored already or have just been.

A request is identified by its "place" in the index of the whole table.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchrun.io.folder import OutputFolder
from batchrun.jobs.plan import Plan
from batchrun.jobs.resume.state import View
from batchrun.quality.students.course import FAILED, Answers


class Decision(NamedTuple):
    """The columns of a row that teaching needs. All are None in an error row."""

    choice_index: int | None
    probabilities: list[float] | None
    review_reason: str | None


class ModelAnswers:
    """The answers that have been asked for so far."""

    def __init__(self, folder: OutputFolder, view: View, plan: Plan) -> None:
        self._folder = folder
        self._stored = view.stored
        self._plan = plan
        self._decisions: dict[int, Decision] = {}  # By place.

    def are_missing(self, places: np.ndarray) -> np.ndarray:
        """Return which of these requests have no row of the model."""
        is_known = np.fromiter(map(self._decisions.__contains__, places.tolist()), bool)
        return self._plan.needs_answer[places] & ~is_known

    def note(self, places: np.ndarray, column: Callable[[str], Sequence[Any]]) -> None:
        """Keep the answers of new rows. `column` returns their values for a column's name."""
        columns = [column(name) for name in Decision._fields]
        self._decisions.update(zip(places.tolist(), map(Decision, *columns), strict=True))

    def at(self, places: np.ndarray, num_options: int) -> Answers:
        """Return the answers to requests that are not missing."""
        self._read_stored(np.array([place for place in places.tolist() if place not in self._decisions], int))
        answers = Answers(np.full(len(places), FAILED), np.zeros((len(places), num_options)))
        for row, place in enumerate(places.tolist()):
            decision = self._decisions[place]
            if decision.probabilities and len(decision.probabilities) == num_options:
                answers.labels[row] = decision.choice_index
                answers.probabilities[row] = decision.probabilities
        return answers

    def review_reason_among(self, places: np.ndarray) -> str | None:
        """Return why the model's rows need review, if any of these that have been asked does."""
        asked = np.intersect1d(places, list(self._decisions)).astype(int)
        return next(filter(None, (self._decisions[place].review_reason for place in asked.tolist())), None)

    def _read_stored(self, places: np.ndarray) -> None:
        entries = self._stored.current[self._plan.places[places]]
        for entry_indices, rows in self._stored.fetch(self._folder, entries, list(Decision._fields)):
            self.note(places[entry_indices], rows.to_pydict().__getitem__)
