"""Keeps a run's record in the output up to date, so that `status` and other runs can see that it is alive."""

import time
from dataclasses import replace

from batchrun.io.files import unique_name
from batchrun.io.identity import Identity
from batchrun.jobs import records
from batchrun.jobs.resume.state import JobState
from batchrun.jobs.summary import Summary


class Heartbeat:
    """Owns one run's name and its record."""

    def __init__(self, state: JobState, summary: Summary) -> None:
        self._state = state
        self._summary = summary
        self.run_name = f"{unique_name()}-{state.own.shard.tag}"
        self.record = self._new_record()

    def start(self) -> None:
        """Save a fresh record, from whose time the run's rate is counted."""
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
        """Put an identity on record, before the first row that bears its fingerprint."""
        if identity.fingerprint not in self.record.fingerprints:
            self._state.folder.save_identity(identity)
            self.record.fingerprints.append(identity.fingerprint)

    def withdraw(self) -> None:
        """Remove the record of a run that was refused after all."""
        records.path_of(self._state.folder, self.run_name, self.record).unlink()

    def _new_record(self) -> records.RunRecord:
        state = self._state
        job = replace(state.job.with_absolute_paths(), shard=state.own.shard)
        return records.RunRecord(
            job=job.with_task(state.job.task_content),
            manifest_sha256=state.own.index.digest,
            commit=state.model_identity.checkpoint.commit,
        )
