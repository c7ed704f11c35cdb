"""Turns what a run has computed, copied or edited into stored rows, and counts them."""

from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch
from batchrun.io.files import unique_name
from batchrun.io.identity import Identity
from batchrun.io.result_batch import ResultBatch
from batchrun.io.revise import with_new_metadata
from batchrun.io.schema import tap_path
from batchrun.io.writer import PartWriter
from batchrun.jobs.copies import Copies
from batchrun.jobs.faults import FaultGate
from batchrun.jobs.heartbeat import Heartbeat
from batchrun.jobs.plan import Plan
from batchrun.jobs.resume.state import JobState, View
from batchrun.jobs.signals import StopSignals
from batchrun.jobs.summary import Summary

_METADATA_ROWS_AT_ONCE = 65_536

# This is given the places of new rows, and a function that returns their values for a column's name.
OnRows = Callable[[np.ndarray, Callable[[str], Sequence[Any]]], None]


class Recorder:
    """Writes all the rows of a run, and counts them in its summary.

    A request is identified by its "place": its position in the view's index of the manifest. New rows pass through
    `gate`, which holds back errors that may be caused by a broken engine rather than by the request.
    """

    def __init__(
        self,
        state: JobState,
        view: View,
        plan: Plan,
        heartbeat: Heartbeat,
        summary: Summary,
        signals: StopSignals,
        on_rows: OnRows | None = None,
    ) -> None:
        """Prepare to write the rows of a view, which is the run's own shard unless students are being taught."""
        self._folder = state.folder
        self._shard = view
        self._own_hashes = state.own.shard.hashes
        self._is_own_view = view is state.own
        self._on_rows = on_rows
        self._plan = plan
        self._heartbeat = heartbeat
        self._summary = summary
        self._signals = signals
        self.writer = PartWriter(self._folder, f"{unique_name()}-{view.shard.tag}")
        self.gate = FaultGate(plan, self._shard.stored)

    def flush_and_check_signals(self) -> None:
        """Flush rows and update the heartbeat if they are due, and raise if a stop signal came. Call it in loops."""
        self.writer.flush_if_due()
        self._heartbeat.beat_if_due()
        self._signals.check()

    def scratch(self) -> Path:
        """Return a folder for temporary files, on the disk that has room for the results."""
        return self._folder.scratch()

    def store(self, places: Sequence[int], requests: RequestBatch, outcomes: OutcomeBatch, identity: Identity) -> None:
        """Store newly computed outcomes. `identity` describes the model and the worker that computed them."""
        fingerprint = identity.fingerprint
        self._heartbeat.note_identity(identity)
        results = ResultBatch(
            requests=requests,
            outcomes=outcomes,
            fingerprints=[fingerprint] * len(outcomes),
            row_versions=self._next_versions(np.array(places)).tolist(),
        )
        self._save_hidden_states(outcomes, fingerprint)
        for admitted in self.gate.admit(results):
            self.writer.add(admitted)
            self._summary.count(admitted)
        if not self._is_own_view:
            hashes = self._shard.index.entries["shard_hash"][list(places)].tolist()
            self._summary.for_other_shards += sum(shard_hash not in self._own_hashes for shard_hash in hashes)
        if self._on_rows:
            self._on_rows(np.array(places), outcomes.column)
        self.gate.check()

    def copy(self, copies: Copies, to_answer: np.ndarray) -> None:
        """Store answers copied from the rows of equal requests, and clear their places in the mask `to_answer`."""
        for places, table in copies.tables(self._next_versions):
            self.writer.add_table(table)
            to_answer[places] = False
            self.gate.count_copies(len(table))
            self._summary.count_copies(table)
            if self._on_rows:
                self._on_rows(places, table.to_pydict().__getitem__)
            self.flush_and_check_signals()

    def update_metadata(self, is_chosen: np.ndarray) -> None:
        """Store the chosen requests' rows again, with the same answers and the manifest's current metadata."""
        stored = self._shard.stored
        requests = self._shard.index.requests(is_chosen)
        while request_by_place := dict(islice(requests, _METADATA_ROWS_AT_ONCE)):
            entries = stored.current[self._plan.places[list(request_by_place)]]
            for table in with_new_metadata(self._folder, stored, entries, list(request_by_place.values())):
                self.writer.add_table(table)
                self._summary.metadata_updates += len(table)
                self.flush_and_check_signals()

    def _next_versions(self, places: np.ndarray) -> np.ndarray:
        """Return the `row_version` for a new row at each place: the stored version plus 1, or 1 if none is stored."""
        stored_places = self._plan.places[places]  # Indices into `stored.current`, with -1 for no row.
        is_stored = stored_places >= 0
        versions = np.ones(len(places), np.int32)
        versions[is_stored] += self._shard.stored.current["version"][stored_places[is_stored]]
        return versions

    def _save_hidden_states(self, outcomes: OutcomeBatch, fingerprint: str) -> None:
        """Write the files of hidden states that the `taps` column refers to.

        A file's content is None if an earlier row shares that file, which is then already written.
        """
        for taps in filter(None, outcomes.columns.get("taps", ())):
            for name, content in taps.items():
                if content is not None:
                    self._folder.write(self._folder.path / tap_path(fingerprint, name), [content])
