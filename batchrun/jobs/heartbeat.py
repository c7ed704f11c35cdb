"""Keeps a run's record up to date, so that `batchrun status` and other runs can see that the run is alive.

The record is a JSON file in the output folder, which holds the run's job, its process and its progress.
"""

import time
from dataclasses import replace

from batchrun.io.files import unique_name
from batchrun.io.identity import Identity
from batchrun.jobs import records
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.summary import Summary


class Heartbeat:
    """Gives a run its unique name, and saves its record periodically."""

    def __init__(self, state: JobState, summary: Summary) -> None:
        self._state = state
        self._summary = summary
        self.run_name = f"{unique_name()}-{state.own.shard.tag}"  # `state.own` is this run's share of the job.
        self.record = self._new_record()

    def start(self) -> None:
        """Save a new record. Its start time is the point from which the run's throughput is measured."""
        self.record = self._new_record()
        self.save()

    def save(self, ended: bool = False) -> None:
        """Write the record, with the run's progress so far."""
        self.record.computed = self._summary.computed
        self.record.updated_at = time.time()
        self.record.ended = ended
        records.save(self._state.folder, self.run_name, self.record)

    def beat_if_due(self) -> None:
        """Write the record if it has not been written lately."""
        if time.time() - self.record.updated_at > records.HEARTBEAT_SECONDS:
            self.save()

    def note_identity(self, identity: Identity) -> None:
        """Save an identity (the model, software and hardware). Call this before storing any row that it produced."""
        if identity.fingerprint not in self.record.fingerprints:
            self._state.folder.save_identity(identity)
            self.record.fingerprints.append(identity.fingerprint)

    def withdraw(self) -> None:
        """Delete the record, for a run that is refused after `start` has already saved it."""
        records.path_of(self._state.folder, self.run_name, self.record).unlink()

    def _new_record(self) -> records.RunRecord:
        state = self._state
        job = replace(state.job.with_absolute_paths(), shard=state.own.shard)
        return records.RunRecord(
            # Reuse the task that was already parsed, since a new copy of the job would read the task file again.
            job=job.with_task(state.job.task_content),
            manifest_sha256=state.own.index.digest,
            commit=state.model_identity.checkpoint.commit,
        )
