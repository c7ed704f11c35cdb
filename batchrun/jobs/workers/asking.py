"""Has a pool of workers answer queries whose outcomes are wanted in memory, and are not stored as rows."""

import contextlib
from collections.abc import Callable

from batchrun.core.requests import Outcome, Query
from batchrun.jobs import console
from batchrun.jobs.workers.batching import WorkQueue
from batchrun.jobs.workers.pool import WorkerPool
from batchrun.jobs.workers.protocol import WorkBatch


def ask_workers(pool: WorkerPool, queries: list[Query], meanwhile: Callable[[int], None]) -> list[Outcome]:
    """Return each query's outcome, in order. Several times a second, `meanwhile` is told how many are done."""
    work = WorkBatch(
        numbers=list(range(len(queries))),
        ids=[str(number) for number in range(len(queries))],
        question_ids=[None] * len(queries),
        templates=queries,
        documents=[query.document for query in queries],
    )
    outcomes: dict[int, Outcome] = {}
    for finished in pool.answer(WorkQueue(iter([work]), len(queries), pool.num_workers)):
        for report in finished:
            outcomes.update(zip(report.numbers, report.outcomes.outcomes(), strict=True))
        meanwhile(len(outcomes))
    return [outcomes[number] for number in range(len(queries))]


def ask_with_progress(pool: WorkerPool, queries: list[Query], meanwhile: Callable[[], None]) -> list[Outcome]:
    """Return each query's outcome, and show their progress as that of trials."""
    with contextlib.closing(console.Progress(0, len(queries), unit="trials")) as progress:

        def show(num_done: int) -> None:
            progress.show(num_done)
            meanwhile()

        return ask_workers(pool, queries, show)
