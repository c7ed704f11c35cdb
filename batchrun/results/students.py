"""Keeps a calibration to the rows that it was fitted for, where students have answered some of them.

A student's confidence is not the model's, and it takes the easy rows. So gold rows must be a sample of that same mix.
"""

from collections import defaultdict

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.io.folder import OutputFolder
from batchrun.io.keys import keys_for, strings_of
from batchrun.io.stored import StoredIndex
from batchrun.quality.graded import GradedQuestions


class StudentRows:
    """Says which students have current rows in an output."""

    def __init__(self, folder: OutputFolder, stored: StoredIndex) -> None:
        self._stored = stored
        self._is_student = np.zeros(len(stored.fingerprints), bool)  # For each of `stored.fingerprints`.
        self.cohorts: dict[str | None, set[str]] = defaultdict(set)  # The ids of the cohorts, by question id.
        for identity in folder.identities_of(stored.fingerprints):
            number = stored.fingerprints.index(identity.fingerprint)
            if identity.student and (stored.current["identity"] == number).any():
                self._is_student[number] = True
                self.cohorts[identity.student["question"] or None].add(str(identity.student["cohort"]))

    def cohorts_of(self, question_ids: list[str | None]) -> list[str]:
        return sorted(cohort for question_id in question_ids for cohort in self.cohorts.get(question_id, ()))

    def refuse_unrepresented(self, questions: GradedQuestions) -> None:
        """Refuse gold rows that the model has all answered, if a student has answered other rows of their question."""
        for question_id in self.cohorts.keys() & questions.keys():
            ids = [
                request_id for block in questions[question_id].decisions for request_id in strings_of(block.rows["id"])
            ]
            _, entries = self._stored.find(keys_for((request_id, question_id) for request_id in ids))
            if ids and not self._is_student[entries["identity"]].any():
                raise Refusal(
                    "a student has answered part of the table but none of its gold rows, so no threshold would hold "
                    "for its rows; give gold values to a random sample of the whole table"
                )
