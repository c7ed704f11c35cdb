"""Answers a request by copying a stored row that has the same request hash, whatever the id of that row.

This avoids running the model when a manifest (the job's input) repeats a request, or when its rows have been sorted or
given new ids. A request's "place" is its position in the manifest's index, and its "digest" is the first 64 bits of its
hash. A "part" is one Arrow file of stored rows.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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

# A copy takes these from its own request, and all other columns from the stored row.
_REQUEST_COLUMNS = ["id", "question_id", "metadata", "row_version"]
_BYTES_AT_ONCE = 8 << 20
_ROWS_AT_ONCE = 4096

# A function that maps the places of requests to the `row_version` that each one's new row should get.
Versions = Callable[[np.ndarray], np.ndarray]


class _SoughtRequests(NamedTuple):
    """The requests that need an answer, sorted by digest, so that equal ones are neighbours."""

    digests: np.ndarray
    places: np.ndarray


class Copies:
    """Finds stored answers to requests, and buffers them on disk until `tables` yields them in manifest order.

    `is_sought` and `is_found` are masks over the index. They mark the requests to look for, and those found so far.
    """

    def __init__(self, folder: OutputFolder, index: ManifestIndex, is_sought: np.ndarray) -> None:
        self._folder = folder
        self._index = index
        self._is_sought = is_sought
        self._sorter: Sorter | None = None
        self.is_found = np.zeros(len(is_sought), bool)

    def search(self, parts: Collection[Path], model_identity: Facts | None) -> None:
        """Search the parts for answers from the model that `model_identity` describes, or from any model if None."""
        if not parts or not self._is_sought.any():
            return
        sought = self._sought_requests()
        for part in parts:
            try:
                table = self._folder.read_part(part)
            except (FileNotFoundError, DamagedPart):
                continue  # At worst its rows are computed again.
            self._search_table(table, sought, model_identity)

    def tables(self, versions: Versions) -> Iterator[tuple[np.ndarray, pa.Table]]:
        """Yield the places of the requests that were found, with their new rows. This can be done only once."""
        if self._sorter is None:
            return
        requests = self._index.requests(self.is_found)
        for answers in in_batches(self._sorter.tables(), _ROWS_AT_ONCE):
            while len(answers):
                batch = _next_batch(requests, max_requests=len(answers))
                yield _copied_rows(batch, answers.slice(0, len(batch)), versions)
                answers = answers.slice(len(batch))

    def _sought_requests(self) -> _SoughtRequests:
        digests = self._index.entries["request"][self._is_sought].view(np.uint64)
        order = np.argsort(digests).astype(np.uint32)
        places = np.flatnonzero(self._is_sought).astype(np.uint32)[order]
        digests.sort()  # In place, to save memory.
        return _SoughtRequests(digests, places)

    def _search_table(self, table: pa.Table, sought: _SoughtRequests, model_identity: Facts | None) -> None:
        """Keep the rows of one part that answer requests which have no answer yet."""
        row_digests = request_digests_of(table).view(np.uint64)
        rows = np.flatnonzero(self._copyable_mask(table, model_identity))
        distinct_digests, first_of_digest = np.unique(row_digests[rows], return_index=True)
        rows = rows[first_of_digest]

        # For each stored digest, find the range of sought requests that share it.
        starts = sought.digests.searchsorted(distinct_digests, "left")
        counts = sought.digests.searchsorted(distinct_digests, "right") - starts
        # Equal requests are always found together, so it is enough to check the first of them. The clip keeps a
        # digest that sorts after all sought ones in bounds; its count is 0, so it is dropped anyway.
        first_places = sought.places[starts.clip(max=len(sought.places) - 1)]
        is_needed = (counts > 0) & ~self.is_found[first_places]
        if is_needed.any():
            answers = table.drop_columns(_REQUEST_COLUMNS).take(rows[is_needed])
            self._buffer_copies(answers, sought.places, starts=starts[is_needed], counts=counts[is_needed])

    def _copyable_mask(self, table: pa.Table, model_identity: Facts | None) -> np.ndarray:
        """Return, for each row, whether it may be copied: it succeeded, and it comes from the right model."""
        # A student's test covers only the rows of its cohort, so its answers are never passed on.
        is_ok = has_value(table["status"], "ok") & table["student"].is_null().to_numpy()
        if model_identity is None:
            return is_ok
        fingerprints = table["fingerprint"].unique().to_pylist()
        identities = self._folder.identities_of(fingerprints)
        accepted = [identity.fingerprint for identity in identities if not differences(identity.model, model_identity)]
        is_same_model = pc.is_in(table["fingerprint"], pa.array(accepted, pa.string())).to_numpy()
        return is_ok & is_same_model

    def _buffer_copies(self, answers: pa.Table, places: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> None:
        """Write one copy of an answer to the on-disk buffer for each request that it answers.

        Row i of `answers` is for the requests at `places[starts[i] : starts[i] + counts[i]]`.
        """
        row_bytes = answers.nbytes // len(answers) + 1  # Round up, so that this is never 0.
        copies_at_once = max(_BYTES_AT_ONCE // row_bytes, 1)  # One answer may be for millions of requests.
        # The copies are numbered, so that those of answer i run from `copy_starts[i]` up to `copy_ends[i]`.
        copy_ends = counts.cumsum()
        copy_starts = copy_ends - counts
        num_copies = int(copy_ends[-1])
        try:
            if self._sorter is None:
                num_requests = len(self.is_found)
                estimated_bytes = 2 * row_bytes * num_requests  # Doubled, since other rows may be larger.
                self._sorter = Sorter(num_requests, estimated_bytes, self._folder.scratch())
            for first_copy in range(0, num_copies, copies_at_once):
                copy_numbers = np.arange(first_copy, min(first_copy + copies_at_once, num_copies))
                rows = copy_ends.searchsorted(copy_numbers, "right")
                offsets = copy_numbers - copy_starts[rows]
                request_places = places[starts[rows] + offsets]
                self._sorter.add(answers.take(rows), request_places)
                self.is_found[request_places] = True
        except OSError as error:
            raise self._folder.write_error(error) from error


def _next_batch(requests: Iterator[tuple[int, Request]], max_requests: int) -> dict[int, Request]:
    """Return the next `max_requests` requests, keyed by place, or fewer if their metadata is large."""
    batch = {}
    metadata_bytes = 0
    for place, request in islice(requests, max_requests):
        batch[place] = request
        metadata_bytes += len(request.own_metadata) + len(request.shared_metadata)
        if metadata_bytes >= _BYTES_AT_ONCE:
            break
    return batch


def _copied_rows(batch: dict[int, Request], answers: pa.Table, versions: Versions) -> tuple[np.ndarray, pa.Table]:
    """Join each request to its stored answer, and return the requests' places with their new rows."""
    places = np.array(list(batch))
    requests = list(batch.values())
    columns = dict(zip(answers.schema.names, answers.columns, strict=True))
    columns["id"] = [request.id for request in requests]
    columns["question_id"] = [request.question_id for request in requests]
    columns["metadata"] = [request.metadata for request in requests]
    columns["row_version"] = versions(places)
    columns["reused_tokens"] = answers["prompt_tokens"]  # A copy computes nothing, so its whole prompt is reused.
    table = pa.table({name: columns[name] for name in SCHEMA.names}, SCHEMA)

    # The search compared only 64 bits of each hash, which can collide among millions. Drop any false matches.
    request_hashes = pa.array([request.request_hash for request in requests])
    is_same = pc.equal(table["request_hash"], request_hashes).to_numpy()
    return places[is_same], table.filter(is_same)
