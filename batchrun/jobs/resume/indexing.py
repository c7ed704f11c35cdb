"""Gives the index of a job's manifest: from the output folder if a large manifest has not changed, else by a scan."""

import contextlib
import time
from collections.abc import Callable

import numpy as np

from batchrun.core.errors import JobError, changed_during_run
from batchrun.core.requests import content_hash
from batchrun.core.shards import WHOLE, Shard
from batchrun.core.stamps import CLOCK_TICK_SECONDS
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.manifests import index_file
from batchrun.manifests.entries import ENTRY
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.scanning import scan_unique
from batchrun.version import __version__

KEPT_FROM_BYTES = 4 << 20


class Indexer:
    def __init__(self, job: Job, warn: Callable[[str], None] = console.warn) -> None:
        self.manifest = open_manifest(job, warn=warn)
        self.folder = OutputFolder(job.output_path)
        self._stamps = self.manifest.stamps()
        self._is_large = sum(stamp.size for stamp in self._stamps if stamp) >= KEPT_FROM_BYTES
        if self._is_large and not all(stamp and stamp.is_settled for stamp in self._stamps):
            time.sleep(CLOCK_TICK_SECONDS)  # From then on, any write shows in the stamps.
        paths = [bytes(path.absolute()) for path in self.manifest.paths]
        made_from = [__version__, ENTRY.descr, paths, self._stamps, job.reading]
        self._file = self.folder.state / "index" / f"{content_hash(made_from)[:32]}.index"
        self._scanned: ManifestIndex | None = None
        self._digest: str | None = None
        self._sampled: np.ndarray | None = None

    def index(self, shard: Shard) -> ManifestIndex:
        if self._scanned is None and (index := index_file.read(self._file, self.manifest, shard)):
            index.refresh_documents()
        else:
            self._scanned = self._scanned or scan_unique(self.manifest)
            index = self._scanned.select(shard)
        self._digest = self._digest or index.digest
        return index

    def wanted(self, index: ManifestIndex, job: Job) -> np.ndarray:
        """Which of its entries --limit or --sample leave."""
        if job.sample is None:
            return index.within(job.limit)
        if self._sampled is None:
            whole = index if len(index.entries) == index.num_requests else self.index(WHOLE)
            self._sampled = whole.sampled_positions(job.sample, job.defaults.get("seed", 0))
        return np.isin(index.entries["position"], self._sampled)

    def keep(self) -> None:
        """Stores the scan of a large manifest, in place of any earlier one, and frees its memory."""
        if self._scanned is None or not self._is_large or self.manifest.stamps() != self._stamps:
            return
        with contextlib.suppress(JobError, OSError):  # It only saves time.
            outdated = set(self._file.parent.glob("*.index")) - {self._file}
            self.folder.write(self._file, index_file.encode(self._scanned))
            self._scanned = None
            for path in outdated:
                path.unlink()

    def check_unchanged(self) -> None:
        if self._is_large and self.manifest.stamps() == self._stamps:
            return
        with contextlib.suppress(OSError):
            if self.manifest.digest() == self._digest:
                return
        self.folder.success.clear()
        raise changed_during_run(self.manifest.name)
