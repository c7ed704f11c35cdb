"""The index of a manifest: a few dozen bytes for each request, which is enough to plan a run and to find each record.

The index is built by the "scan", a first pass over the whole manifest. A record is one row of the manifest, and may
hold several requests. Each request has one entry, whose fields are listed in `entries.py`. There are two numberings:

- A request's "place" is its row in `ManifestIndex.entries`. (The `Place` type is different: a line and a file offset.)
- A record's "position" is its number in the whole manifest, from 1.

The requests themselves are not kept in memory. Unless the scan saved them in a temporary file (the spool), they are
parsed again when needed, and checked against their entries to detect a manifest that has changed since the scan.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from batchrun.core.errors import JobError, Refusal, RowError, changed_during_run
from batchrun.core.request_batch import RequestBatch
from batchrun.core.requests import Request, content_hash
from batchrun.core.shards import Shard
from batchrun.manifests.batch_parser import ParsedBatch, parse_batch
from batchrun.manifests.catalogue import Catalogue
from batchrun.manifests.entries import CONTENT, READS_FILE, content_of, entries_of
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Parsed
from batchrun.manifests.record import Fields, Place, Reader, Source
from batchrun.manifests.record_batch import RecordBatch, in_batches, read_batches
from batchrun.manifests.spool import Spool

AT_ONCE = 1 << 16  # The number of entries to process at a time, where copying them all would take too much memory.
# If at least this fraction of the records is needed, reading from the start is quicker than seeking to each one.
_MIN_FRACTION_TO_READ_FROM_START = 0.5
# These fields of an entry can change when a document file that its record names is edited.
_DOCUMENT_DEPENDENT_FIELDS = ("request", "metadata", "question", "is_bad", "is_decision", "flags")


@dataclass(frozen=True)
class ManifestIndex:
    """Has an entry for each request of a manifest or of one shard, in the manifest's order.

    Only `entries` is narrowed to the shard. The counts, digests and other fields describe the whole manifest.
    """

    manifest: Manifest
    entries: np.ndarray
    digest: str  # A digest of the manifest's files.
    num_requests: int
    num_records: int
    file_starts: list[int]  # The position of each file's first record.
    questions: Catalogue  # The distinct questions that the manifest asks.
    num_left_out: int  # The number of records that a task's `where` filters out.
    # A digest of all the entries, which identifies the version of the manifest that shards were split from. Editing
    # the manifest can move any request to another shard, so shards with different digests may overlap.
    basis: str
    spool: Spool | None = None  # All the requests, if the scan kept them.

    def has_flag(self, flag: int) -> np.ndarray:
        """Return which of the entries have this bit in their `flags`."""
        return (self.entries["flags"] & flag).astype(bool)

    def shard_indices(self, count: int) -> np.ndarray:
        """Return each entry's shard index when the manifest is split into `count` shards."""
        starts = [Shard(index, count).hashes.start for index in range(1, count)]
        return np.searchsorted(np.array(starts, np.uint32), self.entries["shard_hash"], side="right")

    def select(self, shard: Shard) -> "ManifestIndex":
        """Return the index of one shard."""
        if shard.count == 1:
            return self
        hashes = self.entries["shard_hash"]
        is_in_shard = (hashes >= shard.hashes[0]) & (hashes <= shard.hashes[-1])
        return replace(self, entries=self.entries[is_in_shard], spool=None)

    def within(self, limit: int | None) -> np.ndarray:
        """Return which of the entries are among the manifest's first `limit` requests."""
        return self.entries["number"] < min(limit or self.num_requests, self.num_requests)

    def sampled_positions(self, count: int, seed: int, is_candidate: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the positions of `count` random records, among those with an entry that `is_candidate` selects.

        Records are ranked by a seeded hash of their ids. So a larger sample contains a smaller one with the same seed,
        and the order of the manifest does not matter.
        """
        positions, first_places = np.unique(self.entries["position"][is_candidate], return_index=True)
        # A key is a digest of the request's id and question id. Use its first 8 bytes as an integer.
        keys = self.entries["key"][is_candidate][first_places].astype("S8").view(np.uint64)
        # Multiplying by an odd number permutes the 64-bit integers.
        multiplier = np.uint64(int(content_hash(seed)[:16], 16) | 1)
        random_order = np.argsort(keys * multiplier, kind="stable")
        return positions[random_order[:count]]

    def request_batches(self, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, RequestBatch]]:
        """Yield the chosen requests in order, with their places. `chosen` is an array of places or a boolean mask."""
        is_chosen = np.zeros(len(self.entries), bool)
        is_chosen[chosen] = True
        if self.spool:
            yield from self.spool.request_batches(is_chosen)
            return
        for places, parsed in self._parse_again(is_chosen):
            if len(places):
                yield places, self._indexed_requests(places, parsed)

    def requests(self, chosen: np.ndarray) -> Iterator[tuple[int, Request]]:
        """Yield the same requests as `request_batches`, one at a time, each with its place."""
        for places, requests in self.request_batches(chosen):
            yield from zip(places.tolist(), requests.requests(), strict=True)

    def records(self, is_chosen: np.ndarray) -> Iterator[tuple[Fields | RowError, Parsed]]:
        """Yield each record that has an entry selected by the mask, in order, both as written and as parsed."""
        parse = self.manifest.parser.parse
        for source, positions, batch in self._read_again(is_chosen):
            for position, line, record in zip(positions.tolist(), batch.lines.tolist(), batch.records(), strict=True):
                yield record, parse(source, line, position, record)

    def refresh_documents(self) -> None:
        """Bring entries from an earlier scan up to date with the files that their records name."""
        for places, parsed in self._parse_again(self.has_flag(READS_FILE)):
            fresh_entries = entries_of(parsed, 0, self.questions)  # Their numbers are unused, so they can start at 0.
            rows = self._matching_rows(places, fresh_entries, fields=["position", "key"], parsed=parsed)
            for name in _DOCUMENT_DEPENDENT_FIELDS:
                self.entries[name][places] = fresh_entries[name][rows]

    def _indexed_requests(self, places: np.ndarray, parsed: ParsedBatch) -> RequestBatch:
        """Return the requests at these places. Their records may hold others too, which are in other shards."""
        content = content_of(parsed)  # These are the entry fields that show whether a request has changed.
        fields = list(CONTENT.names or ())
        entries = self.entries[places]
        if all(np.array_equal(content[name], entries[name]) for name in fields):
            return parsed.requests
        return parsed.requests.take(self._matching_rows(places, content, fields, parsed))

    def _matching_rows(
        self, places: np.ndarray, fresh: np.ndarray, fields: list[str], parsed: ParsedBatch
    ) -> list[int]:
        """Return, for each place, the row of `fresh` that matches its entry in these fields.

        Raise a JobError if there is no such row, since the manifest or a document must have changed.
        """
        row_by_values = {values: row for row, values in enumerate(fresh[fields].tolist())}
        entries = self.entries[places]
        rows = []
        for entry, values in zip(entries, entries[fields].tolist(), strict=True):
            if values not in row_by_values:
                raise self._changed_error(f"{parsed.source.name}, {parsed.source.unit} {entry['line']}")
            rows.append(row_by_values[values])
        return rows

    def _parse_again(self, is_chosen: np.ndarray) -> Iterator[tuple[np.ndarray, ParsedBatch]]:
        """Parse the records that hold chosen entries. Yield each batch with the places of those entries."""
        if not is_chosen.any():
            return
        entry_positions = np.ascontiguousarray(self.entries["position"])
        for source, positions, batch in self._read_again(is_chosen):
            try:
                for parsed in parse_batch(self.manifest.parser, source, positions, batch):
                    start = entry_positions.searchsorted(np.uint32(parsed.positions[0]))
                    end = entry_positions.searchsorted(np.uint32(parsed.positions[-1]), "right")
                    yield start + np.flatnonzero(is_chosen[start:end]), parsed
            except Refusal as error:  # The scan accepted these records, so the manifest must have changed.
                raise self._changed_error(f"manifest {self.manifest.name}") from error

    def _read_again(self, is_chosen: np.ndarray) -> Iterator[tuple[Source, np.ndarray, RecordBatch]]:
        """Read the records that hold chosen entries. Yield each batch with its file and its records' positions."""
        is_first_chosen = self._first_chosen_of_each_record(is_chosen)
        positions = self.entries["position"][is_first_chosen]
        needs_many_records = len(positions) >= _MIN_FRACTION_TO_READ_FROM_START * self.num_records
        read = self._read_from_start if needs_many_records else self._read_by_seeking
        # The chosen records of file i are positions[file_bounds[i] : file_bounds[i + 1]].
        file_bounds = positions.searchsorted(np.array([*self.file_starts, self.num_records + 1], np.uint32))
        files_with_chosen_records = np.flatnonzero(np.diff(file_bounds)).tolist()
        for file_number in files_with_chosen_records:
            positions_in_file = positions[file_bounds[file_number] : file_bounds[file_number + 1]]
            num_read = 0
            try:
                reader, source = self.manifest.open(file_number)
                for batch in read(reader, self.file_starts[file_number], positions_in_file):
                    yield source, positions_in_file[num_read : num_read + len(batch)], batch
                    num_read += len(batch)
            except (Refusal, OSError, ValueError) as error:  # The scan could read the file, so it has changed.
                raise self._changed_error(f"manifest {self.manifest.name}") from error
            if num_read < len(positions_in_file):
                raise self._changed_error(f"manifest {self.manifest.name}")

    def _first_chosen_of_each_record(self, is_chosen: np.ndarray) -> np.ndarray:
        """Return a copy of the mask that keeps only the first chosen entry of each record."""
        positions = self.entries["position"][is_chosen]
        is_new_record = np.ones(len(positions), bool)
        is_new_record[1:] = positions[1:] != positions[:-1]
        is_first = is_chosen.copy()
        is_first[is_chosen] = is_new_record
        return is_first

    def _read_from_start(self, reader: Reader, file_start: int, positions: np.ndarray) -> Iterator[RecordBatch]:
        """Yield a file's records at these positions, by reading it in order and skipping the others."""
        batch_start = file_start
        for batch in read_batches(reader):
            batch_end = batch_start + len(batch)
            start, end = positions.searchsorted(np.array([batch_start, batch_end], np.uint32))
            if start < end:
                yield batch.take(positions[start:end].astype(np.int64) - batch_start)
            if end == len(positions):
                return
            batch_start = batch_end

    def _read_by_seeking(self, reader: Reader, file_start: int, positions: np.ndarray) -> Iterator[RecordBatch]:
        """Yield a file's records at these positions, by seeking to each one.

        `file_start` is unused. It is here so that the signature matches `_read_from_start`.
        """
        return in_batches(reader.read_at(self._lines_and_offsets_of(positions)))

    def _lines_and_offsets_of(self, positions: np.ndarray) -> Iterator[Place]:
        """Yield the line and the offset of the record at each position."""
        for start in range(0, len(positions), AT_ONCE):
            entries = self.entries[self._first_places_of(positions[start : start + AT_ONCE])]
            yield from zip(entries["line"].tolist(), entries["offset"].tolist(), strict=True)

    def _first_places_of(self, positions: np.ndarray) -> np.ndarray:
        """Return the place of the first entry of the record at each position."""
        entry_positions = self.entries["position"]
        # NumPy would copy the whole column to search it, so the search is narrowed first.
        start = bisect_left(entry_positions, positions[0])
        end = bisect_right(entry_positions, positions[-1])
        return start + entry_positions[start:end].searchsorted(positions)

    @staticmethod
    def _changed_error(what: str) -> JobError:
        return changed_during_run(f"{what} or its document")
