"""Keeps a failure of the machine or the model from being stored as a failure of the rows.

A fault is an error that a broken engine would give to every row, such as logits that are not finite. If it were stored,
a later run on a healthy machine would treat those rows as done.
"""

from typing import NoReturn

import numpy as np

from batchrun.core.errors import FAULT_CODES, JobError
from batchrun.io.result_batch import ResultBatch
from batchrun.io.stored import StoredIndex
from batchrun.jobs.plan import Plan

_MAX_EXCESS_FAULTS = 32  # Stored faults may outnumber successful answers by at most this margin.
_MAX_HELD = 1000  # The run stops once more faulty rows than this are being held back.


class FaultGate:
    """Holds back rows with faults until enough successful answers show that the engine works."""

    def __init__(self, plan: Plan, stored: StoredIndex) -> None:
        """Start from the successful answers and the faults that earlier runs have stored."""
        self._num_answers = int(np.count_nonzero(~plan.needs_answer & ~plan.has_error))
        stored_error_rows = plan.places[plan.has_error]  # These are indices into `stored.current`.
        self._num_stored_faults = int(np.count_nonzero(stored.current["is_fault"][stored_error_rows]))
        self._held: list[ResultBatch] = []  # Each batch holds a single row.

    def count_copies(self, count: int) -> None:
        """Count answers that were copied from stored rows. Like any stored answer, they show that the engine works."""
        self._num_answers += count

    def admit(self, results: ResultBatch) -> list[ResultBatch]:
        """Return the rows that may be stored now: those without a fault, and as many held faults as are allowed."""
        errors = results.outcomes.errors
        self._num_answers += len(results) - len(errors) - results.outcomes.num_not_asked
        fault_rows = {row for row, error in errors.items() if error.code in FAULT_CODES}
        if fault_rows:
            self._held += [results.take([row]) for row in sorted(fault_rows)]
            results = results.take([row for row in range(len(results)) if row not in fault_rows])
        admitted = [results] if results else []
        # No fault is stored until at least one request has succeeded.
        max_stored_faults = self._num_answers + _MAX_EXCESS_FAULTS if self._num_answers else 0
        while self._held and self._num_stored_faults < max_stored_faults:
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
        message = example.message_of(row=0)
        raise JobError(
            f"{self._num_stored_faults + len(self._held):,} requests failed in the engine and {self._num_answers:,} "
            f"succeeded, so the model or the machine is probably at fault. For instance, {message}"
        )
