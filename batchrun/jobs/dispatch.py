"""Drives the workers: loads the model in each, hands out units, and collects the outcomes."""

from collections.abc import Callable, Iterator
from typing import Any

from batchrun.errors import JobError
from batchrun.io.identity import Facts
from batchrun.jobs import console
from batchrun.jobs.devices import Seat
from batchrun.jobs.pool import Exited, Pool, Worker
from batchrun.jobs.protocol import Failed, Hello, Load, Ready, Report
from batchrun.jobs.units import UnitQueue
from batchrun.requests import Outcome

_TICK_SECONDS = 0.2


def start_workers(pool: Pool, seats: list[Seat]) -> str:
    """Returns the fastest precision that all of them have natively."""
    for seat in seats:
        pool.start(seat)
    greetings: dict[Worker, Hello] = _hear_from_all(pool)
    return "bf16" if all(hello.native_precision == "bf16" for hello in greetings.values()) else "fp32"


def load_model(pool: Pool, load_for: Callable[[Seat], Load]) -> dict[Worker, Facts]:
    """Returns each worker's numerics."""
    for worker in pool.workers:
        worker.send(load_for(worker.seat))
    replies: dict[Worker, Ready] = _hear_from_all(pool)
    for notice in dict.fromkeys(notice for ready in replies.values() for notice in ready.notices):
        console.say(notice)
    return {worker: replies[worker].numerics for worker in pool.workers}


def outcomes(pool: Pool, units: UnitQueue) -> Iterator[list[tuple[int, Outcome, str]]]:
    """Lists of (request number, outcome, fingerprint), several times a second even if they are empty."""
    unanswered = 0

    def feed(worker: Worker) -> None:
        nonlocal unanswered
        if unit := units.take():
            unanswered += len(unit.requests)
            worker.send(unit)

    for worker in pool.workers:
        feed(worker)
    while unanswered or not units.is_empty:
        event = _next_message(pool)
        if event is None:
            yield []
            continue
        worker, report = event
        assert isinstance(report, Report)
        unanswered -= len(report.outcomes)
        yield [(number, outcome, worker.fingerprint) for number, outcome in report.outcomes]
        if report.wants_unit:
            feed(worker)


def _hear_from_all(pool: Pool) -> dict[Worker, Any]:
    replies: dict[Worker, Any] = {}
    while len(replies) < len(pool.workers):
        if event := _next_message(pool):
            replies[event[0]] = event[1]
    return replies


def _next_message(pool: Pool) -> tuple[Worker, Any] | None:
    event = pool.next_event(_TICK_SECONDS)
    if event and isinstance(event[1], Failed):
        raise event[1].error
    if event and isinstance(event[1], Exited):
        raise JobError(f"a worker {event[0].wait()}; finished rows are stored, and the same command does the rest")
    return event
