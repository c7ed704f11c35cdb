"""Gathers what a run or a submission starts from: a shard's requests, its stored rows, and the model identity.

The model identity is the description of everything that decides the answers: weights, tokenizer, precision and so on.
A part is one Arrow file of result rows in the output folder.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from batchrun.core.shards import WHOLE, Shard
from batchrun.io.folder import DamagedPart, OutputFolder
from batchrun.io.stored import StoredIndex, load_index
from batchrun.jobs import console
from batchrun.jobs.cohorts import Register, Standing, read_register, standing_of, stored_name
from batchrun.jobs.job import Job
from batchrun.jobs.plan import Plan, make_plan
from batchrun.jobs.promises import check_promises, promises_of
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.model_identity import ModelIdentity
from batchrun.manifests.index import ManifestIndex


@dataclass
class View:
    """One shard of a job: the requests that the manifest has for it, and the rows that the output has."""

    shard: Shard
    index: ManifestIndex
    stored: StoredIndex


class JobState:
    """A job, checked against its output. `own` is the view of the shard that this process is to run."""

    def __init__(
        self,
        job: Job,
        indexer: Indexer,
        shard: Shard,
        quarantines_damage: bool = True,
        recover: Callable[[Job, OutputFolder, StoredIndex], None] | None = None,
    ) -> None:
        """Make every check that can refuse a job without loading the model.

        Nothing in the output changes, except that damaged parts are moved aside if `quarantines_damage` is set.
        `recover` is called to rebuild any lost records of which model produced the stored rows.
        """
        self.job = job
        self.indexer = indexer
        self.folder = indexer.folder
        self._quarantines_damage = quarantines_damage
        self.own = self.view(shard)

        started = time.monotonic()
        if recover and job.on_mismatch != "keep":
            recover(job, self.folder, self.own.stored)
        self.model_identity = ModelIdentity(job, self.folder, self.own.stored)
        self.model_seconds = time.monotonic() - started  # The time spent finding and hashing the model's files.
        self.model_identity.refuse_others(self.own.index.entries["key"], self.own.stored)
        check_promises(job, self.own.index.questions)
        self.promises = promises_of(job, self.own.index.questions)
        self._register: Register | None = None  # The register that `_standing` comes from.
        self._standing = Standing()

    def view(self, shard: Shard) -> View:
        """Index a shard's requests and its stored rows."""
        index = self.indexer.index(shard)
        if shard.count > 1:
            # An edit to the manifest can move requests between shards, so tag the shard with a digest of all requests.
            shard = replace(shard, basis=index.basis)
        return View(shard, index, self._load_stored(shard, index))

    def whole_index(self, view: View) -> ManifestIndex:
        """Return the index of all shards, which is the view's own if that is not split."""
        return view.index if view.shard.count == 1 else self.indexer.index(WHOLE)

    def standing(self) -> Standing:
        """Return the cohorts whose students' rows count as done, which another shard may change at any time."""
        register = read_register(self.folder) if self.promises else None
        if register and self.job.student and stored_name(self.job.student) != register.student.name:
            register = None
        if register != self._register:
            self._register = register
            facts = self.model_identity.current_facts()
            self._standing = standing_of(self.folder, register, self.job, self.whole_index(self.own), facts)
        return self._standing

    def refresh(self, view: View) -> None:
        """Read the view's stored rows again if its part files have changed."""
        if self.folder.parts(view.shard) != view.stored.parts:
            view.stored = StoredIndex()  # Free the old index first, since two would take twice the memory.
            view.stored = self._load_stored(view.shard, view.index)

    def plan(self, view: View) -> Plan:
        """Return what each of the view's requests still needs before the job is complete."""
        return make_plan(self.folder, view.index, view.stored, self._accepted(view, self.standing()))

    def plan_to_run(self, view: View, standing: Standing) -> Plan:
        """Return what a run will do.

        Unlike `plan`, this also redoes error rows whose message has changed, and all error rows with --retry-errors.
        """
        accepted = self._accepted(view, standing)
        retry_errors = self.job.retry_errors
        return make_plan(self.folder, view.index, view.stored, accepted, retry_errors=retry_errors, renew_messages=True)

    def _accepted(self, view: View, standing: Standing) -> np.ndarray:
        return self.model_identity.accepted(view.stored) & standing.vouches_for(self.folder, view.stored.fingerprints)

    def _load_stored(self, shard: Shard, index: ManifestIndex) -> StoredIndex:
        keys = index.entries["key"] if shard.count > 1 else None
        return load_index(self.folder, shard, keys, self._on_damage)

    def _on_damage(self, damage: DamagedPart) -> None:
        consequence = "its rows will be computed again"
        if self._quarantines_damage:
            new_path = self.folder.quarantine(damage.part)
            consequence = f"it is now {new_path}, and {consequence}"
        console.warn(f"{damage.part} is damaged ({damage.problem}); {consequence}")
