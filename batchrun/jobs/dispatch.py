"""Sends a run's requests to the workers, and passes their outcomes (answers or errors) to the recorder to be stored.

A request's "place" is its position in the index of the manifest, which is the job's input. Messages to and from the
workers identify requests by place, in a field called `numbers`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from batchrun.core.errors import JobError, RowError
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch, RequestRow
from batchrun.core.requests import REQUEST_TYPE, request_digest
from batchrun.io.identity import Identity
from batchrun.jobs import console
from batchrun.jobs.prompt_order import Placed, in_prompt_order
from batchrun.jobs.recorder import Recorder
from batchrun.jobs.repeats import Repeats
from batchrun.jobs.signals import Stopped
from batchrun.jobs.strategy.strategies import Strategies
from batchrun.jobs.summary import Summary
from batchrun.jobs.workers.batching import WorkQueue
from batchrun.jobs.workers.pool import Finished, WorkerPool
from batchrun.jobs.workers.protocol import WorkBatch
from batchrun.manifests.index import ManifestIndex

if TYPE_CHECKING:  # This imports jinja2.
    from batchrun.jobs.conditions import Conditions, Verdicts


class Dispatcher:
    """Runs selected requests of a manifest's index on a pool of workers."""

    def __init__(
        self,
        index: ManifestIndex,
        recorder: Recorder,
        repeats: Repeats,
        identity: Identity | None,
        strategies: Strategies,
        conditions: "Conditions | None",
    ) -> None:
        """Set up the dispatcher.

        Every row records an identity: the model, software and hardware that produced it. Workers report their own.
        `identity` is used for the error rows of invalid requests, which never reach a worker. `conditions` is None
        unless a question has an `if`.
        """
        self._index = index
        self._recorder = recorder
        self._repeats = repeats
        self._identity = identity
        self._strategies = strategies
        self._conditions = conditions
        self._in_progress: dict[int, RequestRow] = {}  # The requests that await an outcome, by place.

    def compute(self, is_chosen: np.ndarray, pool: WorkerPool, summary: Summary) -> None:
        """Store a row for each chosen request. If the run must stop, first store what has been answered."""
        queue = WorkQueue(self._work_batches(is_chosen), int(is_chosen.sum()), pool.num_workers)
        # Duplicates of an earlier request get a copy of its answer afterwards, so the progress bar leaves them out.
        total = summary.requests - int(self._repeats.is_later.sum())
        with contextlib.closing(console.Progress(summary.num_done, total)) as progress:
            try:
                for finished in pool.answer(queue):
                    self._store_finished(finished, pool)
                    progress.show(summary.num_done)
                    self._recorder.flush_and_check_signals()  # Flush, update the heartbeat and check for a stop signal.
            except (Stopped, JobError):
                self._store_finished(pool.leftovers(), pool)
                raise
            progress.show(summary.num_done)

    def store_sampled(self, is_chosen: np.ndarray) -> np.ndarray:
        """Store the chosen requests that choosing a strategy has answered. Return a mask of those that are left."""
        digests = np.array(list(map(request_digest, self._strategies.sampled_hashes)), REQUEST_TYPE)
        if not len(digests):
            return is_chosen
        assert self._identity is not None
        is_left = is_chosen.copy()
        is_sampled = is_chosen & np.isin(self._index.entries["request"], digests)
        for places, requests in self._index.request_batches(is_sampled):
            answers = enumerate(map(self._strategies.take_answer, requests.request_hashes))
            answer_by_row = {row: answer for row, answer in answers if answer}
            if answer_by_row:
                rows = list(answer_by_row)
                outcomes = OutcomeBatch.of_outcomes(list(answer_by_row.values()))
                self._recorder.store(places[rows].tolist(), requests.take(rows), outcomes, self._identity)
                is_left[places[rows]] = False
        return is_left

    def _work_batches(self, is_chosen: np.ndarray) -> Iterator[WorkBatch]:
        """Yield, in batches, the chosen requests that can go to a worker without waiting for another's answer."""
        batches = self._valid_batches(is_chosen)
        if self._conditions:  # Sorting would part the requests of a record, which have to wait for each other.
            for places, requests in batches:
                yield self._act_on(self._conditions.admit(places, requests))
        else:
            for places, requests in in_prompt_order(batches, self._recorder.scratch()):
                yield self._started(places, requests)

    def _valid_batches(self, is_chosen: np.ndarray) -> Iterator[Placed]:
        """Yield the valid chosen requests in batches. Invalid requests are stored as error rows straight away."""
        for places, requests in self._index.request_batches(is_chosen):
            self._recorder.flush_and_check_signals()
            is_bad = self._index.entries["is_bad"][places]
            if is_bad.any():
                assert self._identity is not None
                bad_requests = requests.take(np.flatnonzero(is_bad).tolist())
                # An invalid request has its error in `templates`, where a valid one has its query.
                errors = [template for template in bad_requests.templates if isinstance(template, RowError)]
                self._store(places[is_bad].tolist(), bad_requests, OutcomeBatch.of_outcomes(errors), self._identity)
                requests = requests.take(np.flatnonzero(~is_bad).tolist())
            if requests:
                yield places[~is_bad].tolist(), requests

    def _started(self, places: list[int], requests: RequestBatch) -> WorkBatch:
        """Note that these requests await an outcome, and return them as a worker needs them."""
        self._in_progress.update(zip(places, requests.rows(), strict=True))
        return self._strategies.applied_to_batch(WorkBatch.of_requests(places, requests))

    def _act_on(self, verdicts: "Verdicts") -> WorkBatch:
        """Store the rows that need no model, and return the requests that are to be asked."""
        assert self._conditions is not None and self._identity is not None
        if verdicts.to_store:
            rows, outcomes = zip(*verdicts.to_store.values(), strict=True)
            requests = RequestBatch.of_rows(rows)
            self._store(list(verdicts.to_store), requests, OutcomeBatch.of_outcomes(outcomes), self._identity)
        to_ask = RequestBatch.of_rows(verdicts.to_ask.values())
        return self._started(list(verdicts.to_ask), self._conditions.keeping_documents(to_ask))

    def _store_finished(self, finished: list[Finished], pool: WorkerPool) -> None:
        """Store the workers' reports in as few calls as possible, since each call to the recorder has an overhead."""
        for (identity, worker_number), group in groupby(finished, attrgetter("identity", "worker_number")):
            reports = list(group)
            places = list(chain.from_iterable(report.numbers for report in reports))
            requests = RequestBatch.of_rows(map(self._in_progress.pop, places))
            outcomes = OutcomeBatch.joined([report.outcomes for report in reports])
            self._store(places, requests, outcomes, identity)
            if self._conditions:
                pool.follow_up(worker_number, self._act_on(self._conditions.note(requests, outcomes)))

    def _store(self, places: Sequence[int], requests: RequestBatch, outcomes: OutcomeBatch, identity: Identity) -> None:
        """Store the outcomes of the requests at these places, and remember errors for any duplicates of them."""
        for row, error in outcomes.errors.items():
            self._repeats.note_error(places[row], requests.request_hashes[row], error)
        self._recorder.store(places, requests, outcomes, identity)
