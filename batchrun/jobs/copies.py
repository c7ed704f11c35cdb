"""Answers a request with a stored row that has the same hash, whatever the key of that row."""

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import has_value
from batchrun.core.requests import Request
from batchrun.io.folder import DamagedPart, OutputFolder
from batchrun.io.identity import Facts, differences
from batchrun.io.keys import request_digests_of
from batchrun.io.schema import SCHEMA
from batchrun.io.tables import Sorter, in_batches
from batchrun.manifests.index import ManifestIndex

# A copy takes these from its own request.
_OWN_COLUMNS = ["id", "question_id", "metadata", "row_version"]
_BYTES_AT_ONCE = 8 << 20
_ROWS_AT_ONCE = 4096

Versions = Callable[[np.ndarray], np.ndarray]  # Gives the `row_version` of new rows for the requests at some places.


class Copies:
    """Holds the stored answers to some of an index's requests. They wait on disk, in the manifest's order."""

    def __init__(self, folder: OutputFolder, index: ManifestIndex, is_sought: np.ndarray) -> None:
        self._folder = folder
        self._index = index
        self._is_sought = is_sought
        self._sorter: Sorter | None = None
        self.is_found = np.zeros(len(is_sought), bool)

    def search(self, parts: Collection[Path], meaning: Facts | None) -> None:
        """Look through the parts for answers of this meaning, or of any if it is None. An error is no answer."""
        if not parts or not self._is_sought.any():
            return
        digests = self._index.entries["request"][self._is_sought].view(np.uint64)
        order = np.argsort(digests).astype(np.uint32)
        places = np.flatnonzero(self._is_sought).astype(np.uint32)[order]
        del order
        digests.sort()
        for part in parts:
            try:
                table = self._folder.read_part(part)
            except (FileNotFoundError, DamagedPart):
                continue  # At worst its rows are computed again.
            row_digests = request_digests_of(table).view(np.uint64)
            rows = np.flatnonzero(self._are_answers(table, meaning))
            _, first_of_digest = np.unique(row_digests[rows], return_index=True)
            rows = rows[first_of_digest]
            starts = digests.searchsorted(row_digests[rows], "left")
            counts = digests.searchsorted(row_digests[rows], "right") - starts
            is_needed = (counts > 0) & ~self.is_found[places[starts.clip(max=len(places) - 1)]]
            if is_needed.any():
                answers = table.drop_columns(_OWN_COLUMNS).take(rows[is_needed])
                self._keep(answers, places, starts[is_needed], counts[is_needed])

    def tables(self, versions: Versions) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Yield, once, the places of the requests that were found, with their new rows."""
        if self._sorter is None:
            return
        requests = self._index.requests(self.is_found)
        for answers in in_batches(self._sorter.tables(), _ROWS_AT_ONCE):
            while len(answers):
                batch = _next_batch(requests, len(answers))
                yield _as_rows_of(batch, answers.slice(0, len(batch)), versions)
                answers = answers.slice(len(batch))

    def _are_answers(self, table: pa.Table, meaning: Facts | None) -> np.ndarray:
        is_ok = has_value(table["status"], "ok")
        if meaning is None:
            return is_ok
        fingerprints = table["fingerprint"].unique().to_pylist()
        identities = self._folder.identities_of(fingerprints)
        accepted = [identity.fingerprint for identity in identities if not differences(identity.meaning, meaning)]
        return is_ok & pc.is_in(table["fingerprint"], pa.array(accepted, pa.string())).to_numpy()

    def _keep(self, answers: pa.Table, places: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> None:
        """Answer number i is for `counts[i]` requests, which are listed in `places` from `starts[i]` on."""
        row_bytes = answers.nbytes // len(answers) + 1
        ends = counts.cumsum()
        total = int(ends[-1])
        step = max(_BYTES_AT_ONCE // row_bytes, 1)  # One answer may be for millions of requests.
        try:
            if self._sorter is None:
                num_requests = len(self.is_found)
                self._sorter = Sorter(num_requests, 2 * row_bytes * num_requests, self._folder.scratch())
            for first in range(0, total, step):
                numbers = np.arange(first, min(first + step, total))
                rows = ends.searchsorted(numbers, "right")
                own_places = places[starts[rows] + numbers - (ends - counts)[rows]]
                self._sorter.add(answers.take(rows), own_places)
                self.is_found[own_places] = True
        except OSError as error:
            raise self._folder.write_error(error) from error


def _next_batch(requests: Iterator[tuple[int, Request]], most: int) -> dict[int, Request]:
    """Take so many requests, or fewer if their metadata is large. They are given by their places."""
    batch = {}
    size = 0
    for place, request in islice(requests, most):
        batch[place] = request
        size += len(request.own_metadata) + len(request.shared_metadata)
        if size >= _BYTES_AT_ONCE:
            break
    return batch


def _as_rows_of(batch: dict[int, Request], answers: pa.Table, versions: Versions) -> tuple[np.ndarray, pa.Table]:
    places = np.array(list(batch))
    requests = list(batch.values())
    columns = dict(zip(answers.schema.names, answers.columns, strict=True))
    columns["id"] = [request.id for request in requests]
    columns["question_id"] = [request.question_id for request in requests]
    columns["metadata"] = [request.metadata for request in requests]
    columns["row_version"] = versions(places)
    columns["reused_tokens"] = answers["prompt_tokens"]
    table = pa.table({name: columns[name] for name in SCHEMA.names}, SCHEMA)
    # The search went by the first 64 bits of each hash, which two of many millions may share.
    request_hashes = pa.array([request.request_hash for request in requests])
    is_same = pc.equal(table["request_hash"], request_hashes).to_numpy()
    return places[is_same], table.filter(is_same)
