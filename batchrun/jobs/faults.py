"""Keeps a failure of the machine or the model from being stored as a failure of the rows."""

from typing import NoReturn

import numpy as np

from batchrun.core.errors import FAULT_CODES, JobError, RowError
from batchrun.io.schema import Result
from batchrun.io.stored import StoredIndex
from batchrun.jobs.plan import Plan

_ALLOWANCE = 32
_MOST_HELD = 1000


class FaultGate:
    """Rows that a broken engine could have caused wait here until enough good rows show that it works."""

    def __init__(self, plan: Plan, stored: StoredIndex) -> None:
        self._good = int(np.count_nonzero(~plan.needs_answer & ~plan.has_error))
        self._faults = int(np.count_nonzero(stored.current["is_fault"][plan.places[plan.has_error]]))
        self._held: list[Result] = []

    def count_copies(self, count: int) -> None:
        """Stored answers that were copied show that the engine works, as those that stand do."""
        self._good += count

    def admit(self, row: Result) -> list[Result]:
        """The rows that may be stored now."""
        passed = [row]
        if not isinstance(row.outcome, RowError):
            self._good += 1
        elif row.outcome.code in FAULT_CODES:
            self._held.append(passed.pop())
            if len(self._held) > _MOST_HELD:
                self._give_up()
        while self._held and self._good and self._faults < self._good + _ALLOWANCE:
            self._faults += 1
            passed.append(self._held.pop())
        return passed

    def close(self) -> None:
        if self._held:
            self._give_up()

    def _give_up(self) -> NoReturn:
        raise JobError(
            f"{self._faults + len(self._held):,} requests failed in the engine and {self._good:,} succeeded, so the "
            f"model or the machine is probably at fault. For instance, {self._held[0].error}"
        )
