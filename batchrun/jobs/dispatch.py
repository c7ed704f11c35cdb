"""Moves a run's requests from the manifest to the workers, and their outcomes to the recorder."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from operator import attrgetter

import numpy as np

from batchrun.core.errors import JobError, RowError
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch, RequestRow
from batchrun.io.identity import Identity
from batchrun.jobs import console
from batchrun.jobs.recorder import Recorder
from batchrun.jobs.repeats import Repeats
from batchrun.jobs.signals import Stopped
from batchrun.jobs.summary import Summary
from batchrun.jobs.workers.batching import WorkQueue
from batchrun.jobs.workers.pool import Finished, WorkerPool
from batchrun.jobs.workers.protocol import WorkBatch
from batchrun.manifests.index import ManifestIndex


class Dispatcher:
    """Computes some of an index's requests. Workers know each by its place in that index."""

    def __init__(self, index: ManifestIndex, recorder: Recorder, repeats: Repeats, identity: Identity | None) -> None:
        """`identity` is that of the error rows which no worker sees."""
        self._index = index
        self._recorder = recorder
        self._repeats = repeats
        self._identity = identity
        self._in_progress: dict[int, RequestRow] = {}

    def compute(self, is_chosen: np.ndarray, pool: WorkerPool, num_workers: int, summary: Summary) -> None:
        """Store a row for each chosen request. If the run must stop, first store what has been answered."""
        queue = WorkQueue(self._work(is_chosen), int(is_chosen.sum()), num_workers)
        total = summary.requests - int(self._repeats.is_later.sum())
        with contextlib.closing(console.Progress(summary.num_done, total)) as progress:
            try:
                for finished in pool.answer(queue):
                    self._store_finished(finished)
                    progress.show(summary.num_done)
                    self._recorder.attend_to_duties()
            except (Stopped, JobError):
                self._store_finished(pool.leftovers())
                raise
            progress.show(summary.num_done)

    def _work(self, is_chosen: np.ndarray) -> Iterator[WorkBatch]:
        """Yield the chosen requests that have a query. The bad ones get their error rows at once."""
        for places, requests in self._index.request_batches(is_chosen):
            self._recorder.attend_to_duties()
            numbers = places.tolist()
            self._in_progress.update(zip(numbers, requests.rows(), strict=True))
            is_bad = self._index.entries["is_bad"][places]
            if is_bad.any():
                assert self._identity is not None
                errors = [template for template in requests.templates if isinstance(template, RowError)]
                self._store(places[is_bad].tolist(), OutcomeBatch.of_outcomes(errors), self._identity)
                numbers = places[~is_bad].tolist()
                requests = requests.take(np.flatnonzero(~is_bad).tolist())
            yield WorkBatch.of_requests(numbers, requests)

    def _store_finished(self, finished: list[Finished]) -> None:
        """Store many reports together, since each call to the recorder has a cost of its own."""
        for identity, group in groupby(finished, attrgetter("identity")):
            reports = list(group)
            places = list(chain.from_iterable(report.numbers for report in reports))
            outcomes = OutcomeBatch.joined([report.outcomes for report in reports])
            self._store(places, outcomes, identity)

    def _store(self, places: Sequence[int], outcomes: OutcomeBatch, identity: Identity) -> None:
        requests = RequestBatch.of_rows(map(self._in_progress.pop, places))
        for row, error in outcomes.errors.items():
            self._repeats.note_error(places[row], requests.request_hashes[row], error)
        self._recorder.store(places, requests, outcomes, identity)
