"""Manages the worker processes: loads their engines, sends them requests, and replaces any that die or hang.

A single request may be what killed a worker. So a lost worker's unfinished requests are run again in ever smaller
groups, called trials. This goes on until they have all finished, or until one request has twice killed a worker that
ran nothing else. That request is then blamed, which means that it gets an error as its result.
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
from batchrun.jobs.workers.protocol import Crashed, Failed, FollowUps, Hello, Load, Ready, Report, WorkBatch

_TICK_SECONDS = 0.2  # The longest wait for a message, and the interval between checks for hung workers.
_MAX_SECONDS_PER_CHECK = 1.0  # One check adds at most this much to a worker's timers.
_LOAD_SECONDS = 3600.0  # The time limit for loading the model, unless --stall-timeout is longer.
_EXIT_SECONDS = 2.0  # How long to wait for a killed process to exit.
# A worker is sent this many seconds of work in advance, since this process cannot respond to it while reading the
# manifest or writing results.
_PREFETCH_SECONDS = 0.2
_MAX_FAILED_STARTS = 3
_TRIALS_PER_LOSS = 16  # A lost worker's unfinished requests are split into at most this many trials.
_MAX_BLAMED_IN_A_ROW = 5  # The job fails once this many different inputs are blamed with no success in between.


class Finished(NamedTuple):
    """Requests that one worker has finished, each with an answer or an error."""

    numbers: Sequence[int]  # These identify the requests, as in `WorkBatch.numbers`.
    outcomes: OutcomeBatch
    identity: Identity  # This describes the model and the numerics that produced the outcomes.
    worker_number: int  # The index of the worker, which one that replaces it keeps.


class _Trial(NamedTuple):
    """Requests that a lost worker held. They run with no others, to see whether one of them was the cause."""

    work: WorkBatch
    is_last_chance: bool  # True for a single request that has already killed a worker while running alone.


@dataclass(eq=False)
class _Worker:
    assignment: DeviceAssignment
    process: WorkerProcess
    native_precision: str | None = None  # This is None until the process has sent Hello.
    identity: Identity | None = None  # This is None until the process has sent Ready.
    ready_at: float = 0.0
    num_batches_wanted: int = 0  # Batches asked for minus batches sent. Prefetching makes it negative.
    num_finished: int = 0
    held: dict[int, WorkBatch] = field(default_factory=dict)  # Maps each unfinished request's number to its batch.
    trial: _Trial | None = None  # The trial that the worker is running, if any.
    pending_trials: deque[_Trial] = field(default_factory=deque)
    follow_ups: list[WorkBatch] = field(default_factory=list)  # These have not been sent yet.
    failed_starts: int = 0  # The number of processes lost in this slot since one last became ready.
    silent_seconds: float = 0.0  # The time without a message, while the worker is starting or holds requests.
    idle_seconds: float = 0.0  # The time without any CPU use, while the worker is starting.

    @property
    def needs_batch(self) -> bool:
        """Whether the worker has asked for a batch, or is so fast that it needs one in advance."""
        if self.trial and self.held:  # A trial must run alone.
            return False
        if self.num_batches_wanted > 0:
            return True
        # Do not prefetch during trials, or before the worker's speed is known.
        if self.trial or self.pending_trials or not self.num_finished:
            return False
        requests_per_second = self.num_finished / (time.monotonic() - self.ready_at)
        return len(self.held) < int(requests_per_second * _PREFETCH_SECONDS)

    @property
    def has_work(self) -> bool:
        return bool(self.held or self.pending_trials or self.follow_ups)

    def unfinished_work(self) -> WorkBatch:
        """Return the requests that the worker has been sent and has not finished."""
        batches = {id(batch): batch for batch in self.held.values()}
        work = WorkBatch.joined(list(batches.values()))
        return work.take([row for row, number in enumerate(work.numbers) if number in self.held])


class WorkerPool:
    """Runs one worker for each device assignment. Call `start`, `load` and `answer`, in that order."""

    def __init__(self, assignments: list[DeviceAssignment], stall_seconds: float) -> None:
        self._assignments = assignments
        self._stall_seconds = stall_seconds
        self._events = Events()
        self._workers: list[_Worker] = []
        self._load_for: Callable[[DeviceAssignment], Load] | None = None  # This is None until `load` is called.
        self._finished: list[Finished] = []
        self._blamed: set[object] = set()  # The inputs that have been blamed since the last successful answer.
        self._notices_given: set[str] = set()
        self._last_check_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.process.kill()  # A worker holds nothing that needs saving.
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in self._workers:
            worker.process.wait(max(deadline - time.monotonic(), 0))

    @property
    def num_workers(self) -> int:
        return len(self._assignments)

    def start(self, meanwhile: Callable[[], object] = lambda: None) -> str:
        """Start the processes, and return the fastest precision that all of them support natively.

        `meanwhile` is called once, so that the caller can do other work while the processes start up.
        """
        for assignment in self._assignments:
            self._workers.append(_Worker(assignment, WorkerProcess(assignment, self._events)))
        meanwhile()
        while not all(worker.native_precision for worker in self._workers):
            self._listen()
        precisions = {worker.native_precision or "fp32" for worker in self._workers}
        return precisions.pop() if len(precisions) == 1 else "fp32"

    def load(
        self, load_for: Callable[[DeviceAssignment], Load], identify: Callable[[Facts], Identity]
    ) -> list[Identity]:
        """Have every worker load the model, and return their identities.

        `load_for` builds the Load message for a worker. `identify` builds a worker's identity from its numerics: the
        facts that affect rounding, such as the device and the kernels. Both are also used for replacement workers.
        """
        self.start_loading(load_for, identify)
        return self.identities()

    def start_loading(
        self, load_for: Callable[[DeviceAssignment], Load], identify: Callable[[Facts], Identity]
    ) -> None:
        """Do as `load` does, without waiting."""
        self._load_for = load_for
        self._identify = identify
        for worker in self._workers:
            worker.process.send(load_for(worker.assignment))

    def identities(self) -> list[Identity]:
        """Wait until every worker has loaded the model, and return their identities."""
        while not all(worker.identity for worker in self._workers):
            self._listen()
        return [worker.identity for worker in self._workers if worker.identity]

    def answer(self, queue: WorkQueue) -> Iterator[list[Finished]]:
        """Run all the queue's requests. Yield what has finished several times a second, even if that is nothing."""
        while not queue.is_empty or any(worker.has_work for worker in self._workers):
            for worker in self._workers:
                self._feed(worker, queue)
            self._listen()
            finished = self._finished
            self._finished = []
            yield finished

    def follow_up(self, worker_number: int, work: WorkBatch) -> None:
        """During `answer`, give more requests to the worker whose KV cache holds their documents."""
        if work:
            self._workers[worker_number].follow_ups.append(work)

    def leftovers(self) -> list[Finished]:
        """Return what has been answered but not yet yielded, for a run that must stop."""
        while not self._events.empty():
            process, message = self._events.get()
            worker = self._worker_of(process)
            if worker and isinstance(message, Report):
                self._take_report(worker, message)
        return self._finished

    def _feed(self, worker: _Worker, queue: WorkQueue) -> None:
        has_trials = worker.pending_trials or (worker.trial and worker.held)
        if worker.follow_ups and worker.identity and not has_trials:
            follow_ups = WorkBatch.joined(worker.follow_ups)
            worker.follow_ups = []
            worker.trial = None
            worker.held.update(dict.fromkeys(follow_ups.numbers, follow_ups))
            worker.process.send(FollowUps(follow_ups))
        while worker.needs_batch:
            worker.trial = worker.pending_trials.popleft() if worker.pending_trials else None
            work = worker.trial.work if worker.trial else queue.take()
            if work is None:
                return
            worker.held.update(dict.fromkeys(work.numbers, work))
            worker.num_batches_wanted -= 1
            worker.process.send(work)

    def _listen(self) -> None:
        """Handle the queued messages, or wait briefly for one if there are none. Then check for hung workers."""
        for _ in range(max(self._events.qsize(), 1)):
            process, message = self._events.next(_TICK_SECONDS)
            worker = self._worker_of(process)
            if worker:
                worker.silent_seconds = 0.0
                self._handle(worker, message)
        self._replace_hung_workers()

    def _worker_of(self, process: WorkerProcess | None) -> _Worker | None:
        """Return the worker that runs this process, or None if the process was replaced and is to be ignored."""
        return next((worker for worker in self._workers if worker.process is process), None)

    def _handle(self, worker: _Worker, message: object) -> None:
        match message:
            case Report():
                self._take_report(worker, message)
            case Hello():
                worker.native_precision = message.native_precision
                if self._load_for:  # This is a replacement worker, since `load` has already been called.
                    worker.process.send(self._load_for(worker.assignment))
            case Ready():
                self._say_once(message.notices)
                worker.identity = self._identify(message.numerics)
                worker.ready_at = time.monotonic()
                worker.num_batches_wanted = 1  # Ready also asks for the first batch.
                worker.failed_starts = 0
            case Failed() if worker.failed_starts == 0:
                raise message.error
            case Failed():  # A replacement worker failed before it became ready.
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
        self._finished.append(Finished(report.numbers, report.outcomes, worker.identity, self._workers.index(worker)))
        has_success = len(report.outcomes.errors) < len(report.outcomes)
        if has_success:
            self._blamed.clear()

    def _replace_hung_workers(self) -> None:
        """Check the workers at most once per tick, and replace those that have hung."""
        now = time.monotonic()
        if now - self._last_check_at < _TICK_SECONDS:
            return
        # A long gap may mean that the whole job was suspended. Cap it, so that healthy workers do not seem hung.
        elapsed = min(now - self._last_check_at, _MAX_SECONDS_PER_CHECK)
        self._last_check_at = now
        for worker in self._workers:
            # An unread message may be from this worker, so a worker is replaced only when none is waiting.
            if self._has_hung(worker, elapsed) and self._events.empty():
                self._replace(worker, f"hung for {self._stall_seconds:g} s (--stall-timeout)")

    def _has_hung(self, worker: _Worker, elapsed: float) -> bool:
        """Add the elapsed seconds to the worker's timers, and return whether either has passed its limit."""
        # A worker that has sent Hello has nothing to do until `load` is called.
        waits_for_load = worker.native_precision is not None and self._load_for is None
        is_starting = worker.identity is None and not waits_for_load
        if worker.held or is_starting:
            worker.silent_seconds += elapsed
        else:
            worker.silent_seconds = 0.0
        # A worker sends no messages while it loads the model, so its CPU use is the only sign of progress.
        if is_starting and not worker.process.has_worked():
            worker.idle_seconds += elapsed
        else:
            worker.idle_seconds = 0.0
        silence_limit = max(_LOAD_SECONDS, self._stall_seconds) if is_starting else self._stall_seconds
        return worker.silent_seconds > silence_limit or worker.idle_seconds > self._stall_seconds

    def _replace(self, worker: _Worker, cause: str) -> None:
        """Start another worker in place of a lost one. `cause` completes "a worker ...", as in "was killed by ..."."""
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
                trial_work = suspects.slice(start, start + trial_size)
                worker.pending_trials.append(_Trial(trial_work, is_last_chance=was_alone))
        self._workers[self._workers.index(worker)] = _Worker(
            worker.assignment,
            WorkerProcess(worker.assignment, self._events),
            pending_trials=worker.pending_trials,
            follow_ups=worker.follow_ups,
            failed_starts=worker.failed_starts,
        )

    def _blame(self, worker: _Worker, culprit: WorkBatch, cause: str) -> None:
        """Record an error for the one request in `culprit`.

        Raise JobError instead if too many inputs are blamed in a row, since the model or the machine is then at fault.
        """
        number, (request_id, _), query = next(culprit.submissions())
        # Several questions about one bad document count as a single input.
        has_document = query.document or query.images
        self._blamed.add((query.document, query.images) if has_document else request_id)
        if len(self._blamed) >= _MAX_BLAMED_IN_A_ROW:
            raise JobError(f"a worker {cause}, as with every request lately, so the model or the machine is at fault")
        problem = f"twice in a row, a worker that ran only this request {cause}; shorten it, or use --retry-errors"
        assert worker.identity is not None
        error = RowError(ErrorCode.WORKER_CRASHED, query.input_field, problem)
        outcomes = OutcomeBatch.of_outcomes([error])
        self._finished.append(Finished([number], outcomes, worker.identity, self._workers.index(worker)))

    def _say_once(self, notices: list[str]) -> None:
        for notice in notices:
            if notice not in self._notices_given:
                self._notices_given.add(notice)
                console.say(notice)
