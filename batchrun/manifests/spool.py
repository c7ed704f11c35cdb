"""Keeps the requests that a scan has parsed in a nameless file, so that the run need not parse them again.

It only saves time. Whatever it cannot keep, or the disk cannot hold, is read from the manifest again.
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

_MAX_BYTES_PER_REQUEST = 1000  # Beside the model's work on a longer request, parsing it again costs nothing.


class _Piece(NamedTuple):
    """Where a batch lies among the manifest's requests, and in the file."""

    numbers: range
    offset: int
    num_bytes: int


class Spool:
    """Holds all of a manifest's requests in order, for as long as `is_whole` stays true."""

    def __init__(self, folder: Path) -> None:
        self.is_whole = False
        self._pieces: list[_Piece] = []
        self._num_requests = 0
        self._num_bytes = 0
        with contextlib.suppress(OSError):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  It lives as long as the index.
            self.is_whole = True

    def add(self, requests: RequestBatch) -> None:
        """Append the manifest's next requests."""
        if not self.is_whole or not requests:
            return
        content = pickle.dumps(requests, pickle.HIGHEST_PROTOCOL)
        numbers = range(self._num_requests, self._num_requests + len(requests))
        self._pieces.append(_Piece(numbers, self._num_bytes, len(content)))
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
        """Give up, and free the disk."""
        if self.is_whole:
            self.is_whole = False
            with contextlib.suppress(OSError):
                self._file.close()

    def request_batches(self, is_chosen: np.ndarray) -> Iterator[tuple[np.ndarray, RequestBatch]]:
        """Yield the requests under this mask, which covers the whole manifest, with their numbers."""
        for piece in self._pieces:
            rows = np.flatnonzero(is_chosen[piece.numbers.start : piece.numbers.stop])
            if len(rows):
                requests = pickle.loads(os.pread(self._file.fileno(), piece.num_bytes, piece.offset))
                if len(rows) < len(requests):
                    requests = requests.take(rows.tolist())
                yield piece.numbers.start + rows, requests
