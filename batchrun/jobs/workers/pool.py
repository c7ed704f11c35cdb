"""Keeps a working engine in every seat: loads it, feeds it, and replaces it when it dies or hangs."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from batchrun.errors import ErrorCode, JobError, RowError
from batchrun.io.identity import Facts, Identity
from batchrun.jobs import console
from batchrun.jobs.workers.devices import Seat
from batchrun.jobs.workers.process import Events, Exited, WorkerProcess
from batchrun.jobs.workers.protocol import Crashed, Failed, Hello, Load, Ready, Report, Unit, Work
from batchrun.jobs.workers.units import UnitQueue
from batchrun.requests import Outcome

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
class _Post:
    seat: Seat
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


class Crew:
    def __init__(self, seats: list[Seat], stall_seconds: float) -> None:
        self._seats = seats
        self._stall_seconds = stall_seconds
        self._events = Events()
        self._posts: list[_Post] = []
        self._load_for: Callable[[Seat], Load] | None = None
        self._finished: list[Finished] = []
        self._blamed: set[object] = set()  # Since the last answer.
        self._said: set[str] = set()
        self._watched_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for post in self._posts:
            post.process.kill()  # A worker holds nothing that needs saving.
        deadline = time.monotonic() + 2
        for post in self._posts:
            post.process.wait(max(deadline - time.monotonic(), 0))

    def start(self) -> str:
        """Returns the fastest precision that all seats have natively."""
        for seat in self._seats:
            self._posts.append(_Post(seat, WorkerProcess(seat, self._events)))
        while not all(post.native_precision for post in self._posts):
            self._listen()
        return "bf16" if all(post.native_precision == "bf16" for post in self._posts) else "fp32"

    def load(self, load_for: Callable[[Seat], Load], identify: Callable[[Facts], Identity]) -> list[Identity]:
        """`identify` gets the numerics of each worker that becomes ready, now or as a replacement."""
        self._load_for, self._identify = load_for, identify
        for post in self._posts:
            post.process.send(load_for(post.seat))
        while not all(post.identity for post in self._posts):
            self._listen()
        return [post.identity for post in self._posts if post.identity]

    def answer(self, units: UnitQueue) -> Iterator[list[Finished]]:
        """Yields several times a second, even if nothing has finished."""
        while not units.is_empty or any(post.held or post.trials for post in self._posts):
            for post in self._posts:
                self._feed(post, units)
            self._listen()
            finished, self._finished = self._finished, []
            yield finished

    def leftovers(self) -> list[Finished]:
        """What has been answered but not yet yielded, for a run that must stop."""
        while not self._events.empty():
            process, message = self._events.get()
            for post in self._posts:
                if post.process is process and isinstance(message, Report):
                    self._take_report(post, message)
        return self._finished

    def _feed(self, post: _Post, units: UnitQueue) -> None:
        if not post.wants_unit or (post.trial and post.held):
            return
        post.trial = post.trials.popleft() if post.trials else None
        if work := post.trial.work if post.trial else units.take():
            post.held.update((each[0], each) for each in work)
            post.wants_unit = False
            post.process.send(Unit(work))

    def _listen(self) -> None:
        process, message = self._events.next(_TICK_SECONDS)
        for post in self._posts:
            if post.process is process:
                post.silent_seconds = 0.0
                self._handle(post, message)
        self._watch()

    def _handle(self, post: _Post, message: object) -> None:
        match message:
            case Report():
                self._take_report(post, message)
            case Hello():
                post.native_precision = message.native_precision
                if self._load_for:
                    post.process.send(self._load_for(post.seat))
            case Ready():
                self._say_once(message.notices)
                post.identity, post.wants_unit, post.failed_starts = self._identify(message.numerics), True, 0
            case Failed():
                raise message.error if post.failed_starts == 0 else JobError(f"a new worker failed: {message.error}")
            case Crashed():
                self._replace(post, f"failed with {message.problem}")
            case Exited():
                self._replace(post, post.process.wait(1))

    def _take_report(self, post: _Post, report: Report) -> None:
        assert post.identity is not None
        self._say_once(report.notices)
        post.wants_unit |= report.wants_unit
        for number, outcome in report.outcomes:
            del post.held[number]
            self._finished.append((number, outcome, post.identity))
            if not isinstance(outcome, RowError):
                self._blamed.clear()

    def _watch(self) -> None:
        """Counts only time in which this process ran, so that a suspended job does not find its workers hung."""
        now = time.monotonic()
        if now - self._watched_at < _TICK_SECONDS:
            return
        elapsed, self._watched_at = min(now - self._watched_at, 1.0), now
        for post in self._posts:
            is_starting = post.identity is None and (post.native_precision is None or self._load_for is not None)
            post.silent_seconds = post.silent_seconds + elapsed if post.held or is_starting else 0.0
            # Loading sends no word, so there the processor time shows whether it goes on.
            post.idle_seconds = post.idle_seconds + elapsed if is_starting and not post.process.has_worked() else 0.0
            limit = max(_LOAD_SECONDS, self._stall_seconds) if is_starting else self._stall_seconds
            if (post.silent_seconds > limit or post.idle_seconds > self._stall_seconds) and self._events.empty():
                self._replace(post, f"hung for {self._stall_seconds:g} s (--stall-timeout)")

    def _replace(self, post: _Post, cause: str) -> None:
        post.process.kill()
        post.process.wait(2)  # Its memory must be free before the next one sizes a cache.
        post.failed_starts += 1
        if post.failed_starts >= _FAILED_STARTS:
            raise JobError(f"a worker {cause}, and new ones do not get as far as loading the model; check its memory")
        console.warn(f"a worker {cause}; starting another, which redoes its {len(post.held):,} requests")
        suspects = list(post.held.values())
        if suspects and post.trial and post.trial.is_last_chance:
            self._blame(post, suspects[0], cause)
        elif suspects:
            size = math.ceil(len(suspects) / _GROUPS)
            was_alone = post.trial is not None and len(post.trial.work) == 1
            post.trials.extend(_Trial(suspects[at : at + size], was_alone) for at in range(0, len(suspects), size))
        successor = _Post(post.seat, WorkerProcess(post.seat, self._events), trials=post.trials)
        successor.failed_starts = post.failed_starts
        self._posts[self._posts.index(post)] = successor

    def _blame(self, post: _Post, work: Work, cause: str) -> None:
        number, (request_id, _), query = work
        self._blamed.add((query.document, query.images) if query.document or query.images else request_id)
        if len(self._blamed) >= _BLAMED_IN_A_ROW:
            raise JobError(f"a worker {cause}, as with every request lately, so the model or the machine is at fault")
        problem = f"twice in a row, a worker that ran only this request {cause}; shorten it, or use --retry-errors"
        assert post.identity is not None
        self._finished.append((number, RowError(ErrorCode.WORKER_CRASHED, query.input_field, problem), post.identity))

    def _say_once(self, notices: list[str]) -> None:
        for notice in notices:
            if notice not in self._said:
                self._said.add(notice)
                console.say(notice)
