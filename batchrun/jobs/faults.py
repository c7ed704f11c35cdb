"""Keeps a failure of the machine or the model from being stored as a failure of the rows.

A fault is an error that a broken engine would give to every row, such as logits that are not finite. If it were stored,
a later run on a sound machine would take those rows for done.
"""

from typing import NoReturn

import numpy as np

from batchrun.core.errors import FAULT_CODES, JobError
from batchrun.io.result_batch import ResultBatch
from batchrun.io.stored import StoredIndex
from batchrun.jobs.plan import Plan

_SPARE_FAULTS = 32  # An output may hold so many more faults than answers.
_MAX_HELD = 1000


class FaultGate:
    """Holds rows with faults back until enough answers show that the engine works."""

    def __init__(self, plan: Plan, stored: StoredIndex) -> None:
        self._num_answers = int(np.count_nonzero(~plan.needs_answer & ~plan.has_error))
        self._num_stored_faults = int(np.count_nonzero(stored.current["is_fault"][plan.places[plan.has_error]]))
        self._held: list[ResultBatch] = []  # Each has one row.

    def count_copies(self, count: int) -> None:
        """Note stored answers that were copied. They show that the engine works, as those that stand do."""
        self._num_answers += count

    def admit(self, results: ResultBatch) -> list[ResultBatch]:
        """Return those of the rows that may be stored now, and any held ones that they release."""
        errors = results.outcomes.errors
        self._num_answers += len(results) - len(errors)
        fault_rows = {row for row, error in errors.items() if error.code in FAULT_CODES}
        if fault_rows:
            self._held += [results.take([row]) for row in sorted(fault_rows)]
            results = results.take([row for row in range(len(results)) if row not in fault_rows])
        admitted = [results] if results else []
        while self._held and self._num_answers and self._num_stored_faults < self._num_answers + _SPARE_FAULTS:
            self._num_stored_faults += 1
            admitted.append(self._held.pop())
        return admitted

    def check(self) -> None:
        """Raise JobError if so many rows are held that the run should not go on."""
        if len(self._held) > _MAX_HELD:
            self._give_up()

    def close(self) -> None:
        """Raise JobError if rows are still held at the end of the run."""
        if self._held:
            self._give_up()

    def _give_up(self) -> NoReturn:
        example = self._held[0]
        message = example.message_of(0)
        raise JobError(
            f"{self._num_stored_faults + len(self._held):,} requests failed in the engine and {self._num_answers:,} "
            f"succeeded, so the model or the machine is probably at fault. For instance, {message}"
        )
