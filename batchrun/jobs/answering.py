"""Gives requests the model's answers: by copying the row of an equal request where it can, and else by computing them.

Every mask here has one item for each request in a view's index. A part is one Arrow file of result rows.
"""

import time
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from batchrun.core.errors import Refusal
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.shards import WHOLE
from batchrun.jobs import console
from batchrun.jobs.copies import Copies
from batchrun.jobs.dispatch import Dispatcher
from batchrun.jobs.model_workers import ModelWorkers
from batchrun.jobs.recorder import Recorder
from batchrun.jobs.repeats import Repeats
from batchrun.jobs.resume.state import JobState, View
from batchrun.jobs.strategy.strategies import Strategies
from batchrun.jobs.summary import Summary
from batchrun.jobs.workers.asking import ask_with_progress
from batchrun.manifests.entries import IS_DETERMINISTIC, IS_LINKED, READS_FILE
from batchrun.runtime.engines import spec_of

if TYPE_CHECKING:
    from batchrun.jobs.conditions import Conditions


class Answerer:
    """Stores the model's answers to requests of one view. Its methods clear the answered ones from `to_answer`."""

    def __init__(
        self, state: JobState, view: View, workers: ModelWorkers, recorder: Recorder, summary: Summary
    ) -> None:
        self._state = state
        self._view = view
        self._index = view.index
        self._workers = workers
        self._recorder = recorder
        self._summary = summary
        self._can_share = view.index.has_flag(IS_DETERMINISTIC)  # These may copy the answer of an equal request.
        self._has_said_outgrown = False
        self.num_timed = 0  # The number of requests that took `timed_seconds`.
        self.timed_seconds = 0.0

    def find_copies(self, to_answer: np.ndarray) -> Copies:
        """Return the stored answers to requests that equal these."""
        # Equal requests go to the same shard, so this shard's parts normally suffice. But if records name document
        # files, those may have changed since the job was split, so search the parts of all shards.
        shard = WHOLE if self._index.has_flag(READS_FILE).any() else self._view.shard
        folder = self._state.folder
        return self._copies_in([*folder.parts(shard), *folder.replaced_parts(shard)], to_answer & self._can_share)

    def compute(self, to_answer: np.ndarray) -> None:
        """Have the model answer these requests, and equal ones only once."""
        self._compute_first_of_each(to_answer, can_share=self._can_share)
        if to_answer.any():  # These got no copy of an equal request's answer, or their conditions read such a copy.
            self._compute_first_of_each(to_answer, can_share=np.zeros_like(to_answer))

    def _copies_in(self, parts: Collection[Path], is_sought: np.ndarray) -> Copies:
        copies = Copies(self._state.folder, self._index, is_sought)
        takes_any_model = self._state.job.on_mismatch == "keep"
        copies.search(parts, None if takes_any_model else self._state.model_identity.facts)
        return copies

    def _compute_first_of_each(self, to_answer: np.ndarray, can_share: np.ndarray) -> None:
        repeats = Repeats(self._index, to_answer & can_share)
        to_compute = to_answer & ~repeats.is_later
        self._workers.load_for(self._index, to_compute)
        strategies = self._strategies_for(to_compute)
        conditions = self._new_conditions(is_later=repeats.is_later)
        dispatcher = Dispatcher(self._index, self._recorder, repeats, self._workers.identity, strategies, conditions)
        to_answer &= ~to_compute
        if not self._state.job.sample:  # --sample times its rows, so it computes them all.
            to_compute = dispatcher.store_sampled(to_compute)
        self._summary.count_trials(strategies.remaining_answers())
        if conditions:
            self._recorder.writer.flush()  # They may read the answers that were copied or sampled.

        started = time.monotonic()
        dispatcher.compute(to_compute, self._workers.pool, self._summary)
        seconds = time.monotonic() - started
        self._summary.answer_s += seconds
        self.timed_seconds += seconds
        self.num_timed += int(to_compute.sum())
        if conditions:
            to_answer[conditions.postponed] = True
        self._answer_repeats(repeats, to_answer)

    def _new_conditions(self, is_later: np.ndarray) -> "Conditions | None":
        if not self._index.has_flag(IS_LINKED).any():
            return None
        from batchrun.jobs.conditions import Conditions  # This imports jinja2.

        return Conditions(self._state.folder, self._view.shard, later_keys=self._index.entries["key"][is_later])

    def _strategies_for(self, to_compute: np.ndarray) -> Strategies:
        """Return the strategies that these requests need, after choosing those that the output does not hold yet."""
        state = self._state
        strategies = Strategies(state.folder, state.model_identity.facts)
        missing_keys = strategies.load(self._index, to_compute)
        if missing_keys:
            console.say(f"choosing how to ask {len(missing_keys):,} question(s), on a sample of the rows")
            meanwhile = self._recorder.flush_and_check_signals
            strategies.choose(
                missing_keys,
                whole_index=state.whole_index(self._view),
                ask=lambda queries: ask_with_progress(self._workers.pool, queries, meanwhile),
            )
            state.indexer.keep()
        if not self._has_said_outgrown and strategies.are_outgrown(self._index):
            self._has_said_outgrown = True
            console.say(
                "this output chose how to ask on a much smaller table; for better and cheaper labels, give a new "
                "--output"
            )
        engine = spec_of(state.job.engine)
        if strategies.need_hidden_states and not engine.runs_own_networks:
            raise Refusal(
                f"the strategy in {state.folder.path} reads hidden states, which {engine.title} does not show; leave "
                "out --engine, or give another --output"
            )
        return strategies

    def _answer_repeats(self, repeats: Repeats, to_answer: np.ndarray) -> None:
        """Give each repeated request the answer or the error that its first occurrence got in this run."""
        if not repeats.is_later.any():
            return
        recorder = self._recorder
        recorder.writer.flush()
        recorder.copy(self._copies_in(recorder.writer.written, repeats.is_later), to_answer)
        # Error rows are not copied, so build new ones for the repeats that are still unanswered.
        for places, requests in self._index.request_batches(repeats.is_later & to_answer):
            errors = enumerate(map(repeats.error_of, requests.request_hashes))
            error_by_row = {row: error for row, error in errors if error}
            if error_by_row:
                assert self._workers.identity is not None
                rows = list(error_by_row)
                outcomes = OutcomeBatch.of_outcomes(list(error_by_row.values()))
                recorder.store(places[rows].tolist(), requests.take(rows), outcomes, self._workers.identity)
                to_answer[places[rows]] = False
            recorder.flush_and_check_signals()
