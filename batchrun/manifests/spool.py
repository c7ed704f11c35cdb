"""Caches the requests from the first pass over a manifest in a temporary file, to avoid parsing them twice.

The cache only saves time. If the requests are too large or a write fails, it is discarded as a whole, and the requests
are read from the manifest again.
"""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchrun.core.request_batch import RequestBatch

# The cache is discarded above this average size. For longer requests, parsing is negligible next to the model's work.
_MAX_BYTES_PER_REQUEST = 1000


class _StoredBatch(NamedTuple):
    """The location of one pickled batch of requests in the temporary file."""

    numbers: range  # The numbers of the batch's requests, counting the manifest's requests from 0.
    offset: int
    num_bytes: int


class Spool:
    """Holds a manifest's requests in order. It is usable only while `is_whole` says that none is missing."""

    def __init__(self, folder: Path) -> None:
        self.is_whole = False
        self._stored_batches: list[_StoredBatch] = []
        self._num_requests = 0
        self._num_bytes = 0
        with contextlib.suppress(OSError):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  It stays open for later reads.
            self.is_whole = True

    def add(self, requests: RequestBatch) -> None:
        """Append the manifest's next requests."""
        if not self.is_whole or not requests:
            return
        content = pickle.dumps(requests, pickle.HIGHEST_PROTOCOL)
        numbers = range(self._num_requests, self._num_requests + len(requests))
        self._stored_batches.append(_StoredBatch(numbers, self._num_bytes, len(content)))
        self._num_requests += len(requests)
        self._num_bytes += len(content)
        try:
            self._file.write(content)
            self._file.flush()
        except OSError:
            self.discard()
        if self._num_bytes > _MAX_BYTES_PER_REQUEST * self._num_requests:
            self.discard()

    def discard(self) -> None:
        """Stop caching, and delete the temporary file by closing it."""
        if self.is_whole:
            self.is_whole = False
            with contextlib.suppress(OSError):
                self._file.close()

    def request_batches(self, is_chosen: np.ndarray) -> Iterator[tuple[np.ndarray, RequestBatch]]:
        """Yield (request numbers, requests) for each batch. `is_chosen` is a mask over all the manifest's requests."""
        for stored in self._stored_batches:
            rows = np.flatnonzero(is_chosen[stored.numbers.start : stored.numbers.stop])
            if len(rows):
                requests = pickle.loads(os.pread(self._file.fileno(), stored.num_bytes, stored.offset))
                if len(rows) < len(requests):
                    requests = requests.take(rows.tolist())
                yield stored.numbers.start + rows, requests
