"""Keeps a failure of the machine or the model from being stored as a failure of the rows."""

from typing import NoReturn

import numpy as np

from batchrun.errors import FAULT_CODES, JobError
from batchrun.io.schema import Row
from batchrun.jobs.plan import Plan

_ALLOWANCE = 32
_MOST_HELD = 1000


class FaultGate:
    """Rows that a broken engine could have caused wait here until enough good rows show that it works."""

    def __init__(self, plan: Plan) -> None:
        stands = ~plan.needs_answer
        self._good = int(np.count_nonzero(stands & ~plan.stored["is_error"]))
        self._faults = int(np.count_nonzero(stands & plan.stored["is_fault"]))
        self._held: list[Row] = []

    def admit(self, row: Row) -> list[Row]:
        """The rows that may be stored now."""
        if row["error_code"] in FAULT_CODES:
            self._held.append(row)
            if len(self._held) > _MOST_HELD:
                self._give_up()
            passed = []
        else:
            self._good += row["error_code"] is None
            passed = [row]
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
            f"model or the machine is probably at fault. For instance, {self._held[0]['error']}"
        )
