"""The pool of workers. It loads each one's engine, feeds it, and replaces it when it dies or hangs.

A request may be what killed a worker. So the requests that a lost worker held are run again in ever smaller groups,
called trials, until they have passed or one has twice killed a worker that ran nothing else.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from batchrun.core.errors import ErrorCode, JobError, RowError
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.io.identity import Facts, Identity
from batchrun.jobs import console
from batchrun.jobs.workers.batching import WorkQueue
from batchrun.jobs.workers.devices import DeviceAssignment
from batchrun.jobs.workers.process import Events, Exited, WorkerProcess
from batchrun.jobs.workers.protocol import Crashed, Failed, Hello, Load, Ready, Report, WorkBatch

_TICK_SECONDS = 0.2
_LOAD_SECONDS = 3600.0  # The least time that a worker gets to load its model.
_EXIT_SECONDS = 2.0
# A worker is kept this far ahead, since the job cannot answer it while it reads the manifest or writes a part.
_PREFETCH_SECONDS = 0.2
_MAX_FAILED_STARTS = 3
_TRIALS_PER_LOSS = 16
_MAX_BLAMED_IN_A_ROW = 5


class Finished(NamedTuple):
    """Requests that one worker has ended."""

    numbers: Sequence[int]
    outcomes: OutcomeBatch
    identity: Identity


class _Trial(NamedTuple):
    """Requests that a lost worker held. They run with no others, to see whether one of them was the cause."""

    work: WorkBatch
    is_last_chance: bool


@dataclass(eq=False)
class _Worker:
    assignment: DeviceAssignment
    process: WorkerProcess
    native_precision: str | None = None  # Known once the process has said hello.
    identity: Identity | None = None  # Known once it is ready.
    ready_at: float = 0.0
    num_batches_wanted: int = 0  # Negative if it has been sent batches ahead of its asking.
    num_finished: int = 0
    held: dict[int, WorkBatch] = field(default_factory=dict)  # The batch of each unfinished request, by its number.
    trial: _Trial | None = None  # The one that it is running.
    trials: deque[_Trial] = field(default_factory=deque)  # Those that it has yet to run.
    failed_starts: int = 0
    silent_seconds: float = 0.0
    idle_seconds: float = 0.0

    @property
    def needs_batch(self) -> bool:
        """Whether it has asked for work, or is so quick that it would otherwise run out."""
        if self.trial and self.held:
            return False
        if self.num_batches_wanted > 0:
            return True
        if self.trial or self.trials or not self.num_finished:
            return False
        requests_per_second = self.num_finished / (time.monotonic() - self.ready_at)
        return len(self.held) < int(requests_per_second * _PREFETCH_SECONDS)

    def unfinished_work(self) -> WorkBatch:
        """Return the requests that it holds."""
        batches = {id(batch): batch for batch in self.held.values()}
        work = WorkBatch.joined(list(batches.values()))
        return work.take([row for row, number in enumerate(work.numbers) if number in self.held])


class WorkerPool:
    """One worker for each assignment of devices. Call `start`, `load` and `answer`, in that order."""

    def __init__(self, assignments: list[DeviceAssignment], stall_seconds: float) -> None:
        self._assignments = assignments
        self._stall_seconds = stall_seconds
        self._events = Events()
        self._workers: list[_Worker] = []
        self._load_for: Callable[[DeviceAssignment], Load] | None = None
        self._finished: list[Finished] = []
        self._blamed: set[object] = set()  # The inputs that have killed workers since the last answer.
        self._notices_given: set[str] = set()
        self._watched_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.process.kill()  # A worker holds nothing that needs saving.
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in self._workers:
            worker.process.wait(max(deadline - time.monotonic(), 0))

    def start(self, meanwhile: Callable[[], object] = lambda: None) -> str:
        """Start the processes, and return the fastest precision that all of them have natively."""
        for assignment in self._assignments:
            self._workers.append(_Worker(assignment, WorkerProcess(assignment, self._events)))
        meanwhile()
        while not all(worker.native_precision for worker in self._workers):
            self._listen()
        return "bf16" if all(worker.native_precision == "bf16" for worker in self._workers) else "fp32"

    def load(
        self, load_for: Callable[[DeviceAssignment], Load], identify: Callable[[Facts], Identity]
    ) -> list[Identity]:
        """Have every worker load the model, and return their identities.

        `identify` gets the numerics of each worker that becomes ready, now or later as a replacement.
        """
        self._load_for = load_for
        self._identify = identify
        for worker in self._workers:
            worker.process.send(load_for(worker.assignment))
        while not all(worker.identity for worker in self._workers):
            self._listen()
        return [worker.identity for worker in self._workers if worker.identity]

    def answer(self, queue: WorkQueue) -> Iterator[list[Finished]]:
        """Run all the queue's requests. Yield what has finished several times a second, even if that is nothing."""
        while not queue.is_empty or any(worker.held or worker.trials for worker in self._workers):
            for worker in self._workers:
                self._feed(worker, queue)
            self._listen()
            finished = self._finished
            self._finished = []
            yield finished

    def leftovers(self) -> list[Finished]:
        """Return what has been answered but not yet yielded, for a run that must stop."""
        while not self._events.empty():
            process, message = self._events.get()
            worker = self._worker_of(process)
            if worker and isinstance(message, Report):
                self._take_report(worker, message)
        return self._finished

    def _feed(self, worker: _Worker, queue: WorkQueue) -> None:
        while worker.needs_batch:
            worker.trial = worker.trials.popleft() if worker.trials else None
            work = worker.trial.work if worker.trial else queue.take()
            if work is None:
                return
            worker.held.update(dict.fromkeys(work.numbers, work))
            worker.num_batches_wanted -= 1
            worker.process.send(work)

    def _listen(self) -> None:
        """Handle the messages that have come. If there are none, wait a moment for one."""
        for _ in range(max(self._events.qsize(), 1)):
            process, message = self._events.next(_TICK_SECONDS)
            worker = self._worker_of(process)
            if worker:
                worker.silent_seconds = 0.0
                self._handle(worker, message)
        self._watch()

    def _worker_of(self, process: WorkerProcess | None) -> _Worker | None:
        """Return None for a process that has been replaced, whose last messages no longer count."""
        return next((worker for worker in self._workers if worker.process is process), None)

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
                worker.identity = self._identify(message.numerics)
                worker.ready_at = time.monotonic()
                worker.num_batches_wanted = 1
                worker.failed_starts = 0
            case Failed() if worker.failed_starts == 0:
                raise message.error
            case Failed():
                raise JobError(f"a new worker failed: {message.error}")
            case Crashed():
                self._replace(worker, f"failed with {message.problem}")
            case Exited():
                self._replace(worker, worker.process.wait(seconds=1))

    def _take_report(self, worker: _Worker, report: Report) -> None:
        assert worker.identity is not None
        self._say_once(report.notices)
        if report.wants_batch:
            worker.num_batches_wanted += 1
        if not report.numbers:
            return
        for number in report.numbers:
            del worker.held[number]
        worker.num_finished += len(report.numbers)
        self._finished.append(Finished(report.numbers, report.outcomes, worker.identity))
        if len(report.outcomes.errors) < len(report.outcomes):
            self._blamed.clear()

    def _watch(self) -> None:
        """Replace the workers that have hung."""
        now = time.monotonic()
        if now - self._watched_at < _TICK_SECONDS:
            return
        # Only time in which this process ran counts, so that a suspended job does not find its workers hung.
        elapsed = min(now - self._watched_at, 1.0)
        self._watched_at = now
        for worker in self._workers:
            if self._has_hung(worker, elapsed) and self._events.empty():
                self._replace(worker, f"hung for {self._stall_seconds:g} s (--stall-timeout)")

    def _has_hung(self, worker: _Worker, elapsed: float) -> bool:
        """Add the elapsed seconds to the worker's clocks, and return whether one of them has run out."""
        waits_for_load = worker.native_precision is not None and self._load_for is None
        is_starting = worker.identity is None and not waits_for_load
        if worker.held or is_starting:
            worker.silent_seconds += elapsed
        else:
            worker.silent_seconds = 0.0
        # Loading sends no word, so there the processor time shows whether it goes on.
        if is_starting and not worker.process.has_worked():
            worker.idle_seconds += elapsed
        else:
            worker.idle_seconds = 0.0
        silence_limit = max(_LOAD_SECONDS, self._stall_seconds) if is_starting else self._stall_seconds
        return worker.silent_seconds > silence_limit or worker.idle_seconds > self._stall_seconds

    def _replace(self, worker: _Worker, cause: str) -> None:
        """Start another worker in place of a lost one. `cause` follows "a worker" in messages."""
        worker.process.kill()
        worker.process.wait(_EXIT_SECONDS)  # Its memory must be free before the next one sizes a KV cache.
        worker.failed_starts += 1
        if worker.failed_starts >= _MAX_FAILED_STARTS:
            raise JobError(f"a worker {cause}, and new ones do not get as far as loading the model; check its memory")
        console.warn(f"a worker {cause}; starting another, which redoes its {len(worker.held):,} requests")
        suspects = worker.unfinished_work()
        if suspects and worker.trial and worker.trial.is_last_chance:
            self._blame(worker, suspects, cause)
        elif suspects:
            was_alone = worker.trial is not None and len(worker.trial.work) == 1
            trial_size = math.ceil(len(suspects) / _TRIALS_PER_LOSS)
            for start in range(0, len(suspects), trial_size):
                worker.trials.append(_Trial(suspects.slice(start, start + trial_size), is_last_chance=was_alone))
        self._workers[self._workers.index(worker)] = _Worker(
            worker.assignment,
            WorkerProcess(worker.assignment, self._events),
            trials=worker.trials,
            failed_starts=worker.failed_starts,
        )

    def _blame(self, worker: _Worker, culprit: WorkBatch, cause: str) -> None:
        """Give an error to the one request in `culprit`, unless so many are to blame that the fault lies elsewhere."""
        number, (request_id, _), query = next(culprit.submissions())
        has_document = query.document or query.images
        self._blamed.add((query.document, query.images) if has_document else request_id)
        if len(self._blamed) >= _MAX_BLAMED_IN_A_ROW:
            raise JobError(f"a worker {cause}, as with every request lately, so the model or the machine is at fault")
        problem = f"twice in a row, a worker that ran only this request {cause}; shorten it, or use --retry-errors"
        assert worker.identity is not None
        error = RowError(ErrorCode.WORKER_CRASHED, query.input_field, problem)
        self._finished.append(Finished([number], OutcomeBatch.of_outcomes([error]), worker.identity))

    def _say_once(self, notices: list[str]) -> None:
        for notice in notices:
            if notice not in self._notices_given:
                self._notices_given.add(notice)
                console.say(notice)
