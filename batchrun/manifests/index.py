"""One pass over a manifest, kept as a few dozen bytes a request: enough to plan a run and to find each record."""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, tee

import numpy as np
from xxhash import xxh3_64_hexdigest

from batchrun.core.errors import ErrorCode, JobError, Refusal, RowError, changed_during_run
from batchrun.core.requests import (
    KEY_TYPE,
    METADATA_TYPE,
    REQUEST_TYPE,
    Request,
    content_hash,
    key_digest,
    metadata_digest,
    request_digest,
)
from batchrun.core.shards import Shard
from batchrun.manifests.catalogue import Catalogue
from batchrun.manifests.equal import equal_requests
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Parsed
from batchrun.manifests.record import Fields, Place, folded

ENTRY = np.dtype(
    [
        *[("key", KEY_TYPE), ("request", REQUEST_TYPE), ("metadata", METADATA_TYPE), ("shard_hash", "<u4")],
        *[("number", "<u4"), ("position", "<u4"), ("line", "<u4"), ("offset", "<i8"), ("question", "<u2")],
        *[("is_bad", "?"), ("is_decision", "?"), ("flags", "u1")],
    ]
)
_pack = struct.Struct("<12s8s6s4sIIIqH??B").pack
_pack_content = struct.Struct("<12s8s6s").pack  # An entry starts with these: its key, request and metadata.
_CONTENT_BYTES = 26
AT_ONCE = 1 << 16  # Entries.

# The bits of an entry's `flags`.
READS_FILE = 1  # Its record names a file, so the request can change while the manifest does not.
IS_DETERMINISTIC = 2  # Its answer depends on the request alone, and not on its id.
HAS_ID = 4  # Otherwise its id is its record's position.


@dataclass(frozen=True)
class ManifestIndex:
    """`entries` has an ENTRY for each request of the manifest or of a shard, in the manifest's order.

    An entry's `number` counts the requests of the whole manifest from 0, and its `position` the records from 1.
    """

    manifest: Manifest
    entries: np.ndarray
    digest: str
    num_requests: int  # This and the next are of the whole manifest.
    num_records: int
    file_starts: list[int]  # The position of each file's first record.
    questions: Catalogue
    num_left_out: int  # The records of the whole manifest that a task's `where` leaves out.
    basis: str  # A digest of all entries. An edit can move any request to another shard, and it changes this too.

    def has_flag(self, flag: int) -> np.ndarray:
        return (self.entries["flags"] & flag).astype(bool)

    def shard_indices(self, count: int) -> np.ndarray:
        starts = [Shard(index, count).hashes.start for index in range(1, count)]
        return np.searchsorted(np.array(starts, np.uint32), self.entries["shard_hash"], side="right")

    def select(self, shard: Shard) -> "ManifestIndex":
        if shard.count == 1:
            return self
        hashes = self.entries["shard_hash"]
        return replace(self, entries=self.entries[(hashes >= shard.hashes[0]) & (hashes <= shard.hashes[-1])])

    def within(self, limit: int | None) -> np.ndarray:
        """Which of the entries are among the manifest's first `limit` requests."""
        return self.entries["number"] < min(limit or self.num_requests, self.num_requests)

    def sampled_positions(self, count: int, seed: int) -> np.ndarray:
        """Of `count` records, drawn by their ids. So a larger sample holds a smaller one, whatever the order."""
        positions, firsts = np.unique(self.entries["position"], return_index=True)
        keys = self.entries["key"][firsts].astype("S8").view(np.uint64)
        odd = np.uint64(int(content_hash(seed)[:16], 16) | 1)
        return positions[np.argsort(keys * odd, kind="stable")[:count]]

    def requests(self, chosen: np.ndarray) -> Iterator[tuple[int, Request]]:
        """Reads again the requests at these places in `entries`, or under this mask, in order."""
        wanted = np.zeros(len(self.entries), bool)
        wanted[chosen] = True
        is_wanted = wanted.data
        scanned = self.entries.view(np.uint8).data
        for span, _, parsed in self._read_again(wanted):
            # A shard may have only some of a record's requests, so they are found by their content.
            by_content = {_content_of(request): request for request in parsed.requests}
            for at in span:
                start = at * ENTRY.itemsize
                request = by_content.get(scanned[start : start + _CONTENT_BYTES].tobytes())
                if request is None:
                    raise self._changed_record(parsed)
                if is_wanted[at]:
                    yield at, request

    def records(self, is_chosen: np.ndarray) -> Iterator[tuple[Fields | RowError, Parsed]]:
        """Read again, in order, the records that hold the entries under this mask."""
        return ((record, parsed) for _, record, parsed in self._read_again(is_chosen))

    def refresh_documents(self) -> None:
        """Brings entries from an earlier scan up to date with the files that their records name."""
        for span, _, parsed in self._read_again(self.has_flag(READS_FILE)):
            fresh = np.frombuffer(_entries(parsed, 0, 0, (0, 0), self.questions), ENTRY)
            by_key = dict(zip(fresh["key"].tolist(), fresh, strict=True))
            for at in span:
                fresh_entry = by_key.get(self.entries["key"][at])
                if fresh_entry is None:
                    raise self._changed_record(parsed)
                for name in ("request", "metadata", "question", "is_bad", "is_decision", "flags"):
                    self.entries[name][at] = fresh_entry[name]

    def _read_again(self, is_chosen: np.ndarray) -> Iterator[tuple[range, Fields | RowError, Parsed]]:
        """Parse each record that holds a chosen entry, and give it with the places of all its entries."""
        parse, starts = self.manifest.parser.parse, self.file_starts
        for after, in_file in groupby(self._heads(is_chosen), lambda head: bisect_right(starts, head[2])):
            try:
                (reader, source), (heads, ahead) = self.manifest.open(after - 1), tee(in_file)
                records = reader.read_at(head[3:] for head in ahead)
                for (first, end, position, _, _), (place, record) in zip(heads, records, strict=True):
                    yield range(first, end), record, parse(source, place[0], position, record)
            except (Refusal, OSError, ValueError) as error:  # It could be read, and was long enough, in the scan.
                raise self._changed(f"manifest {self.manifest.name}") from error

    def _heads(self, is_chosen: np.ndarray) -> Iterator[tuple[int, int, int, int, int]]:
        """Of each record that holds a chosen entry: where its entries start and end, its position, line and offset."""
        if not is_chosen.any():
            return
        positions, last = np.ascontiguousarray(self.entries["position"]), 0
        for start in range(0, len(positions), AT_ONCE):
            own = np.unique(positions[start : start + AT_ONCE][is_chosen[start : start + AT_ONCE]])
            new_positions = own[own > last]
            last = own.max(initial=last)
            firsts = positions.searchsorted(new_positions)
            ends = positions.searchsorted(new_positions, "right")
            columns = (self.entries[name][firsts].tolist() for name in ("position", "line", "offset"))
            yield from zip(firsts.tolist(), ends.tolist(), *columns, strict=True)

    def _changed_record(self, parsed: Parsed) -> JobError:
        return self._changed(parsed.requests[0].origin if parsed.requests else f"manifest {self.manifest.name}")

    @staticmethod
    def _changed(what: str) -> JobError:
        return changed_during_run(f"{what} or its document")


def scan(manifest: Manifest, on_bad: Callable[[Request, RowError], None] | None = None) -> ManifestIndex:
    """Refuses a file with no readable record. Keys may repeat: see `repeats`."""
    digest, parse = manifest.digest(), manifest.parser.parse
    packed, file_starts, questions = bytearray(), [], Catalogue()
    number = position = num_left_out = 0
    has_groups, unseen, names = False, manifest.parser.required, dict[str, None]()
    for file, path in enumerate(manifest.paths):
        reader, source = manifest.open(file)
        first_unreadable, any_readable = None, False
        file_starts.append(position + 1)
        for place, record in reader.read_all():
            position += 1
            parsed = parse(source, place[0], position, record)
            try:
                packed += _entries(parsed, number, position, place, questions)
            except struct.error as error:
                raise Refusal(f"manifest {manifest.name} has over 2^32 requests or lines; split it") from error
            number += len(parsed.requests)
            if not parsed.requests:
                num_left_out += 1
            has_groups = has_groups or parsed.group is not None
            if unseen and not isinstance(record, RowError):
                names |= dict.fromkeys(map(folded, record))
                unseen = {wanted: remedy for wanted, remedy in unseen.items() if names.keys().isdisjoint(wanted)}
            if isinstance(record, RowError) and record.code == ErrorCode.UNREADABLE_LINE:
                first_unreadable = first_unreadable or record.describe(parsed.requests[0].origin)
            else:
                any_readable = True
            for request in parsed.requests if on_bad else ():
                if on_bad and isinstance(request.query, RowError):
                    on_bad(request, request.query)
        if first_unreadable and not any_readable:
            raise Refusal(f"manifest {path} has no row that can be read ({first_unreadable})")
    for wanted, remedy in unseen.items() if position else ():
        raise Refusal(f"manifest {manifest.name} has no column '{wanted[0]}', only {', '.join(names)[:400]}; {remedy}")
    if not number:
        cause = f": the task's 'where' leaves out all its {position:,} rows" * bool(position)
        raise Refusal(f"manifest {manifest.name} has no requests{cause}")
    if manifest.shard_by and not has_groups:
        raise Refusal(f"--shard-by: no record of {manifest.name} has a field '{manifest.shard_by}'")
    entries = np.frombuffer(packed, ENTRY)
    basis = xxh3_64_hexdigest(packed)[:12]
    index = ManifestIndex(manifest, entries, digest, number, position, file_starts, questions, num_left_out, basis)
    # Shards cannot wait for each other, so equal requests go to the shard of the first, which computes it once.
    for later, first in equal_requests(entries["request"], index.has_flag(IS_DETERMINISTIC)):
        entries["shard_hash"][later] = entries["shard_hash"][first]
    return index


def _content_of(request: Request) -> bytes:
    key = key_digest(request.id, request.question_id)
    return _pack_content(key, request_digest(request.request_hash), metadata_digest(request.metadata))


def _entries(parsed: Parsed, number: int, position: int, place: Place, questions: Catalogue) -> bytes:
    packed: list[bytes] = []
    shard_hash = b"" if parsed.group is None else key_digest(str(parsed.group), None)
    record_flags = (READS_FILE if parsed.reads_file else 0) | (HAS_ID if parsed.has_id else 0)
    for request in parsed.requests:
        query = request.query
        is_bad = isinstance(query, RowError)
        is_deterministic = not isinstance(query, RowError) and query.settings.temperature == 0
        key = key_digest(request.id, request.question_id)
        shard_hash = shard_hash or (key if request.question_id is None else key_digest(request.id, None))
        packed.append(
            _pack(
                key,
                request_digest(request.request_hash),
                metadata_digest(request.metadata),
                shard_hash,
                number + len(packed),
                position,
                place[0],
                place[1],
                questions.note(request),
                is_bad,
                request.kind == "decision",
                record_flags | IS_DETERMINISTIC if is_deterministic else record_flags,
            )
        )
    return b"".join(packed)


def repeats(index: ManifestIndex, most: int | None = None) -> tuple[int, list[str]]:
    """How many requests repeat an earlier key, and messages for the first `most` of them."""
    keys = index.entries["key"]
    halves = keys.astype("S8").view(np.uint64)  # Far quicker to sort, and nearly always enough.
    halves.sort()
    if (halves[1:] != halves[:-1]).all():
        return 0, []
    _, firsts, of_entry = np.unique(keys, return_index=True, return_inverse=True)
    later = np.flatnonzero(firsts[of_entry] != np.arange(len(keys)))
    pairs = np.stack([firsts[of_entry[later[:most]]], later[:most]], 1)
    seen = {at: (each.id, each.question_id, each.origin) for at, each in index.requests(pairs.flatten())}
    messages = []
    for first, second in pairs.tolist():
        request_id, question_id, origin = seen[first]
        question = "" if question_id is None else f" with question id {question_id!r}"
        messages.append(f"the id {request_id!r}{question} is in both {origin} and {seen[second][2]}")
    return len(later), messages


def scan_unique(manifest: Manifest) -> ManifestIndex:
    index = scan(manifest)
    count, messages = repeats(index, most=1)
    if count:
        more = f" (`batchrun check` lists {count - 1:,} more)" if count > 1 else ""
        raise Refusal(f"{messages[0]}{more}; ids must be unique")
    return index
