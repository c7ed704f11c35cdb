"""Answers the trial queries of a strategy's choice with a run's workers. Their outcomes are not stored."""

import contextlib
from collections.abc import Callable

from batchrun.core.requests import Outcome, Query
from batchrun.jobs import console
from batchrun.jobs.workers.batching import WorkQueue
from batchrun.jobs.workers.pool import WorkerPool
from batchrun.jobs.workers.protocol import WorkBatch


def answer_trials(
    queries: list[Query], pool: WorkerPool, num_workers: int, meanwhile: Callable[[], None]
) -> list[Outcome]:
    """Return each query's outcome, in order. `meanwhile` is called several times a second."""
    work = WorkBatch(
        numbers=list(range(len(queries))),
        ids=[str(number) for number in range(len(queries))],
        question_ids=[None] * len(queries),
        templates=queries,
        documents=[query.document for query in queries],
    )
    outcomes: dict[int, Outcome] = {}
    with contextlib.closing(console.Progress(0, len(queries), unit="trials")) as progress:
        for finished in pool.answer(WorkQueue(iter([work]), len(queries), num_workers)):
            for report in finished:
                outcomes.update(zip(report.numbers, report.outcomes.outcomes(), strict=True))
            progress.show(len(outcomes))
            meanwhile()
    return [outcomes[number] for number in range(len(queries))]
