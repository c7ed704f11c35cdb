"""What a shard is asked for, what the output holds of it, and so what is left to do."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from batchrun.core.shards import Shard
from batchrun.io.folder import DamagedPart, OutputFolder
from batchrun.io.stored import StoredIndex, load_index
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.plan import Plan, make_plan
from batchrun.jobs.resume.indexing import Indexer
from batchrun.jobs.resume.meaning import Meaning
from batchrun.manifests.index import ManifestIndex


@dataclass
class View:
    shard: Shard
    index: ManifestIndex
    stored: StoredIndex


class JobState:
    def __init__(
        self,
        job: Job,
        indexer: Indexer,
        shard: Shard,
        mends: bool = True,
        recover: Callable[[Job, OutputFolder, StoredIndex], None] | None = None,
    ) -> None:
        """Does all that can refuse a job without loading the model. It changes only damaged parts.

        `recover` may find the identities of stored rows that have lost them.
        """
        self.job, self.indexer, self.folder = job, indexer, indexer.folder
        self._mends = mends
        self.own = self.view(shard)
        started = time.monotonic()
        if recover and job.on_mismatch != "keep":
            recover(job, self.folder, self.own.stored)
        self.meaning = Meaning(job, self.folder, self.own.stored)
        self.model_seconds = time.monotonic() - started
        self.meaning.refuse_others(self.own.index.entries["key"], self.own.stored)

    def view(self, shard: Shard) -> View:
        index = self.indexer.index(shard)
        if shard.count > 1:
            shard = replace(shard, basis=index.basis)
        return View(shard, index, self._load_stored(shard, index))

    def refresh(self, view: View) -> None:
        if self.folder.parts(view.shard) != view.stored.parts:
            view.stored = StoredIndex()  # Two would take twice the memory.
            view.stored = self._load_stored(view.shard, view.index)

    def plan(self, view: View, retry_errors: bool = False) -> Plan:
        return make_plan(self.folder, view.index, view.stored, self.meaning.accepted(view.stored), retry_errors)

    def _load_stored(self, shard: Shard, index: ManifestIndex) -> StoredIndex:
        return load_index(self.folder, shard, index.entries["key"] if shard.count > 1 else None, self._on_damage)

    def _on_damage(self, damage: DamagedPart) -> None:
        moved = f"it is now {self.folder.quarantine(damage.part)}, and " if self._mends else ""
        console.warn(f"{damage.part} is damaged ({damage.problem}); {moved}its rows will be computed again")
