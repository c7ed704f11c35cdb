"""Builds the index of a job's manifest. A large manifest's index is cached in the output folder for later runs.

The index has one small entry for each request. A stamp is a file's size and timestamps, which reveal a change without
reading the file.
"""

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

MIN_BYTES_TO_CACHE = 4 << 20  # A smaller manifest is scanned each time, and its index is not stored.


class Indexer:
    """Opens a job's manifest, indexes it, and notices if it changes while the job runs."""

    def __init__(self, job: Job, warn: Callable[[str], None] = console.warn) -> None:
        self.manifest = open_manifest(job, warn=warn)
        self.folder = OutputFolder(job.output_path)
        self._stamps = self.manifest.stamps()
        num_bytes = sum(stamp.size for stamp in self._stamps if stamp)
        self._is_large = num_bytes >= MIN_BYTES_TO_CACHE
        if self._is_large and not all(stamp and stamp.is_settled for stamp in self._stamps):
            # A file was modified very recently. Timestamps are coarse, so a second write within the same clock tick
            # could leave its stamp unchanged. Wait for that tick to pass before reading the file.
            time.sleep(CLOCK_TICK_SECONDS)
        # The cache file's name is a hash of everything that the index depends on, so a stale index is never read.
        paths = [bytes(path.absolute()) for path in self.manifest.paths]
        cache_key = [__version__, ENTRY.descr, paths, self._stamps, job.reading]
        self._cache_file = self.folder.state / "index" / f"{content_hash(cache_key)[:32]}.index"
        self._scanned: ManifestIndex | None = None  # The whole manifest's index, from its scan until it is cached.
        self._digest: str | None = None  # The manifest's digest when it was first indexed.
        self._sampled_positions: np.ndarray | None = None

    def index(self, shard: Shard) -> ManifestIndex:
        """Return the index of a shard's requests. The manifest is scanned only if no cached index is valid."""
        index = None
        if self._scanned is None:
            index = index_file.read(self._cache_file, self.manifest, shard)
        if index:
            index.refresh_documents()  # Files that the records name may have changed since the index was cached.
        else:
            self._scanned = self._scanned or scan_unique(self.manifest)
            index = self._scanned.select(shard)
        self._digest = self._digest or index.digest
        return index

    def wanted(self, index: ManifestIndex, job: Job) -> np.ndarray:
        """Return a mask of the index's entries that are within --limit or --sample."""
        if job.sample is None:
            return index.within(job.limit)
        if self._sampled_positions is None:
            # The sample is drawn from the whole manifest, so that all shards agree on it.
            is_whole = len(index.entries) == index.num_requests
            whole_index = index if is_whole else self.index(WHOLE)
            self._sampled_positions = whole_index.sampled_positions(job.sample, job.defaults.get("seed", 0))
        return np.isin(index.entries["position"], self._sampled_positions)

    def keep(self) -> None:
        """Cache a large manifest's index in the output folder, replacing any older one, and free its memory."""
        if self._scanned is None or not self._is_large:
            return
        if self.manifest.stamps() != self._stamps:  # The manifest has changed, so the index may be stale.
            return
        with contextlib.suppress(JobError, OSError):  # The cache is optional, so a failed write is harmless.
            outdated = set(self._cache_file.parent.glob("*.index")) - {self._cache_file}
            self.folder.write(self._cache_file, index_file.encode(self._scanned))
            self._scanned = None
            for path in outdated:
                path.unlink()

    def check_unchanged(self) -> None:
        """Remove _SUCCESS and raise an error if the manifest's content is no longer what was indexed."""
        if self._is_large and self.manifest.stamps() == self._stamps:
            return
        with contextlib.suppress(OSError):
            if self.manifest.digest() == self._digest:
                return
        self.folder.success.clear()
        raise changed_during_run(self.manifest.name)
