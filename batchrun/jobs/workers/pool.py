"""The pool of workers: loads each engine, feeds it, and replaces it when it dies or hangs."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from batchrun.core.errors import ErrorCode, JobError, RowError
from batchrun.core.requests import Outcome
from batchrun.io.identity import Facts, Identity
from batchrun.jobs import console
from batchrun.jobs.workers.devices import DeviceAssignment
from batchrun.jobs.workers.process import Events, Exited, WorkerProcess
from batchrun.jobs.workers.protocol import Crashed, Failed, Hello, Load, Ready, Report, Unit, Work
from batchrun.jobs.workers.units import UnitQueue

_TICK_SECONDS = 0.2
_LOAD_SECONDS = 3600.0
_FAILED_STARTS = 3
_GROUPS = 16
_BLAMED_IN_A_ROW = 5

Finished = tuple[int, Outcome, Identity]


class _Trial(NamedTuple):
    """Requests that a lost worker held. They run with no others, to see whether one of them was the cause."""

    work: list[Work]
    is_last_chance: bool


@dataclass(eq=False)
class _Worker:
    assignment: DeviceAssignment
    process: WorkerProcess
    native_precision: str | None = None  # Known once the process has said hello.
    identity: Identity | None = None  # Known once it is ready.
    wants_unit: bool = False
    held: dict[int, Work] = field(default_factory=dict)
    trial: _Trial | None = None
    trials: deque[_Trial] = field(default_factory=deque)
    failed_starts: int = 0
    silent_seconds: float = 0.0
    idle_seconds: float = 0.0


class WorkerPool:
    def __init__(self, assignments: list[DeviceAssignment], stall_seconds: float) -> None:
        self._assignments = assignments
        self._stall_seconds = stall_seconds
        self._events = Events()
        self._workers: list[_Worker] = []
        self._load_for: Callable[[DeviceAssignment], Load] | None = None
        self._finished: list[Finished] = []
        self._blamed: set[object] = set()  # Since the last answer.
        self._said: set[str] = set()
        self._watched_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.process.kill()  # A worker holds nothing that needs saving.
        deadline = time.monotonic() + 2
        for worker in self._workers:
            worker.process.wait(max(deadline - time.monotonic(), 0))

    def start(self, meanwhile: Callable[[], object] = lambda: None) -> str:
        """Returns the fastest precision that all workers have natively."""
        for assignment in self._assignments:
            self._workers.append(_Worker(assignment, WorkerProcess(assignment, self._events)))
        meanwhile()
        while not all(worker.native_precision for worker in self._workers):
            self._listen()
        return "bf16" if all(worker.native_precision == "bf16" for worker in self._workers) else "fp32"

    def load(
        self, load_for: Callable[[DeviceAssignment], Load], identify: Callable[[Facts], Identity]
    ) -> list[Identity]:
        """`identify` gets the numerics of each worker that becomes ready, now or as a replacement."""
        self._load_for, self._identify = load_for, identify
        for worker in self._workers:
            worker.process.send(load_for(worker.assignment))
        while not all(worker.identity for worker in self._workers):
            self._listen()
        return [worker.identity for worker in self._workers if worker.identity]

    def answer(self, units: UnitQueue) -> Iterator[list[Finished]]:
        """Yields several times a second, even if nothing has finished."""
        while not units.is_empty or any(worker.held or worker.trials for worker in self._workers):
            for worker in self._workers:
                self._feed(worker, units)
            self._listen()
            finished, self._finished = self._finished, []
            yield finished

    def leftovers(self) -> list[Finished]:
        """What has been answered but not yet yielded, for a run that must stop."""
        while not self._events.empty():
            process, message = self._events.get()
            for worker in self._workers:
                if worker.process is process and isinstance(message, Report):
                    self._take_report(worker, message)
        return self._finished

    def _feed(self, worker: _Worker, units: UnitQueue) -> None:
        if not worker.wants_unit or (worker.trial and worker.held):
            return
        worker.trial = worker.trials.popleft() if worker.trials else None
        if work := worker.trial.work if worker.trial else units.take():
            worker.held.update((each[0], each) for each in work)
            worker.wants_unit = False
            worker.process.send(Unit(work))

    def _listen(self) -> None:
        process, message = self._events.next(_TICK_SECONDS)
        for worker in self._workers:
            if worker.process is process:
                worker.silent_seconds = 0.0
                self._handle(worker, message)
        self._watch()

    def _handle(self, worker: _Worker, message: object) -> None:
        match message:
            case Report():
                self._take_report(worker, message)
            case Hello():
                worker.native_precision = message.native_precision
                if self._load_for:
                    worker.process.send(self._load_for(worker.assignment))
            case Ready():
                self._say_once(message.notices)
                worker.identity, worker.wants_unit, worker.failed_starts = self._identify(message.numerics), True, 0
            case Failed():
                raise message.error if worker.failed_starts == 0 else JobError(f"a new worker failed: {message.error}")
            case Crashed():
                self._replace(worker, f"failed with {message.problem}")
            case Exited():
                self._replace(worker, worker.process.wait(1))

    def _take_report(self, worker: _Worker, report: Report) -> None:
        assert worker.identity is not None
        self._say_once(report.notices)
        worker.wants_unit |= report.wants_unit
        for number, outcome in report.outcomes:
            del worker.held[number]
            self._finished.append((number, outcome, worker.identity))
            if not isinstance(outcome, RowError):
                self._blamed.clear()

    def _watch(self) -> None:
        """Counts only time in which this process ran, so that a suspended job does not find its workers hung."""
        now = time.monotonic()
        if now - self._watched_at < _TICK_SECONDS:
            return
        elapsed, self._watched_at = min(now - self._watched_at, 1.0), now
        for worker in self._workers:
            is_starting = worker.identity is None and (worker.native_precision is None or self._load_for is not None)
            worker.silent_seconds = worker.silent_seconds + elapsed if worker.held or is_starting else 0.0
            # Loading sends no word, so there the processor time shows whether it goes on.
            worker.idle_seconds = (
                worker.idle_seconds + elapsed if is_starting and not worker.process.has_worked() else 0.0
            )
            limit = max(_LOAD_SECONDS, self._stall_seconds) if is_starting else self._stall_seconds
            if (worker.silent_seconds > limit or worker.idle_seconds > self._stall_seconds) and self._events.empty():
                self._replace(worker, f"hung for {self._stall_seconds:g} s (--stall-timeout)")

    def _replace(self, worker: _Worker, cause: str) -> None:
        worker.process.kill()
        worker.process.wait(2)  # Its memory must be free before the next one sizes a cache.
        worker.failed_starts += 1
        if worker.failed_starts >= _FAILED_STARTS:
            raise JobError(f"a worker {cause}, and new ones do not get as far as loading the model; check its memory")
        console.warn(f"a worker {cause}; starting another, which redoes its {len(worker.held):,} requests")
        suspects = list(worker.held.values())
        if suspects and worker.trial and worker.trial.is_last_chance:
            self._blame(worker, suspects[0], cause)
        elif suspects:
            size = math.ceil(len(suspects) / _GROUPS)
            was_alone = worker.trial is not None and len(worker.trial.work) == 1
            worker.trials.extend(_Trial(suspects[at : at + size], was_alone) for at in range(0, len(suspects), size))
        successor = _Worker(worker.assignment, WorkerProcess(worker.assignment, self._events), trials=worker.trials)
        successor.failed_starts = worker.failed_starts
        self._workers[self._workers.index(worker)] = successor

    def _blame(self, worker: _Worker, work: Work, cause: str) -> None:
        number, (request_id, _), query = work
        self._blamed.add((query.document, query.images) if query.document or query.images else request_id)
        if len(self._blamed) >= _BLAMED_IN_A_ROW:
            raise JobError(f"a worker {cause}, as with every request lately, so the model or the machine is at fault")
        problem = f"twice in a row, a worker that ran only this request {cause}; shorten it, or use --retry-errors"
        assert worker.identity is not None
        self._finished.append((number, RowError(ErrorCode.WORKER_CRASHED, query.input_field, problem), worker.identity))

    def _say_once(self, notices: list[str]) -> None:
        for notice in notices:
            if notice not in self._said:
                self._said.add(notice)
                console.say(notice)
