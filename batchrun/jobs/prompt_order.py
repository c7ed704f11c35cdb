"""Sorts a large job's long requests by their prompts, so that a shared prefix is computed once however they lie.

`workers/batching.py` sorts one window of requests at a time. This is an external merge sort in front of it: each window
is sorted and written to a nameless file as a "run", and the runs are then merged. Short requests have little to share,
so they pass straight through. A request's "place" is its position in the manifest's index.
"""

import heapq
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np

from batchrun.core.request_batch import RequestBatch, RequestRow
from batchrun.core.requests import Query
from batchrun.jobs.workers import batching

_MIN_CHARACTERS = 256  # A request with a shorter text is not sorted.
# The workers wait while runs are written. So a huge job is merged in stretches, which end at the first of these limits.
_MAX_SECONDS = 120
_MAX_BYTES = 4 << 30
_MAX_SHARE_OF_FREE_DISK = 0.1
_CHUNKS_PER_RUN = 128  # Merging holds one chunk of each run in memory.

Placed = tuple[list[int], RequestBatch]  # Valid requests, with their places.


class _Item(NamedTuple):
    key: tuple[Any, ...]
    place: int
    row: RequestRow


def in_prompt_order(batches: Iterable[Placed], scratch: Path) -> Iterator[Placed]:
    """Yield the same requests, with the long ones in the order of their prompts. `scratch` is a folder with room."""
    window: list[_Item] = []
    num_characters = 0
    runs = _Runs(scratch)
    for places, requests in batches:
        templates = cast(list[Query], requests.templates)
        sizes = batching.text_sizes(templates, requests.documents)
        is_long = sizes >= _MIN_CHARACTERS
        if not is_long.all():
            yield _taken(places, requests, ~is_long)
        if not is_long.any():
            continue
        places, requests = _taken(places, requests, is_long)
        keys = batching.prompt_keys(cast(list[Query], requests.templates), requests.documents)
        window += map(_Item, keys, places, requests.rows())
        num_characters += int(sizes[is_long].sum())
        if len(window) < batching.WINDOW_REQUESTS and num_characters < batching.WINDOW_CHARACTERS:
            continue

        is_written = runs.write(window)
        if not is_written:
            yield from runs.merged_with(window)
            runs = _Runs(scratch)
        window = []
        num_characters = 0
    yield from runs.merged_with(window)


def _taken(places: list[int], requests: RequestBatch, is_taken: np.ndarray) -> Placed:
    if is_taken.all():
        return places, requests
    rows = np.flatnonzero(is_taken).tolist()
    return [places[row] for row in rows], requests.take(rows)


class _Runs:
    """The sorted windows of one stretch."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._file: IO[bytes] | None = None
        self._chunks_by_run: list[list[range]] = []  # Each chunk's range of bytes in the file.
        self._num_bytes = 0
        self._deadline = 0.0

    def write(self, window: list[_Item]) -> bool:
        """Write a window as a run. Return False instead if the stretch has reached a limit, or the disk is full."""
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._scratch, buffering=0)  # noqa: SIM115  Merging closes it.
                self._deadline = time.monotonic() + _MAX_SECONDS
            max_bytes = min(_MAX_BYTES, _MAX_SHARE_OF_FREE_DISK * shutil.disk_usage(self._scratch).free)
            if self._num_bytes + batching.WINDOW_CHARACTERS > max_bytes or time.monotonic() > self._deadline:
                return False
            window.sort(key=itemgetter(0))
            chunk_size = len(window) // _CHUNKS_PER_RUN + 1
            starts = range(0, len(window), chunk_size)
            self._chunks_by_run.append([self._append(window[start : start + chunk_size]) for start in starts])
        except OSError:  # Sorting only saves time, and writing the results will report a disk that stays full.
            return False
        return True

    def merged_with(self, window: list[_Item]) -> Iterator[Placed]:
        """Yield the requests of all runs and of one more window, in order. This can be done only once."""
        window.sort(key=itemgetter(0))
        runs = [chain.from_iterable(map(self._read, chunks)) for chunks in self._chunks_by_run]
        items = heapq.merge(*runs, window, key=itemgetter(0))
        try:
            while batch := list(islice(items, batching.BATCH_REQUESTS)):
                yield [item.place for item in batch], RequestBatch.of_rows(item.row for item in batch)
        finally:
            if self._file:
                self._file.close()

    def _append(self, chunk: list[_Item]) -> range:
        assert self._file is not None
        content = pickle.dumps(chunk, pickle.HIGHEST_PROTOCOL)
        if self._file.write(content) != len(content):
            raise OSError("the disk is full")
        self._num_bytes += len(content)
        return range(self._num_bytes - len(content), self._num_bytes)

    def _read(self, chunk: range) -> list[_Item]:
        assert self._file is not None
        return pickle.loads(os.pread(self._file.fileno(), len(chunk), chunk.start))
