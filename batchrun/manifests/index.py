"""One pass over a manifest, kept as a few dozen bytes a request: enough to plan a run and to find each record."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from batchrun.errors import ErrorCode, JobError, Refusal, RowError, changed_during_run
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Parsed
from batchrun.manifests.record import Place, folded
from batchrun.requests import Request, content_hash, key_digest, metadata_digest, request_digest
from batchrun.shards import Shard

ENTRY = np.dtype(
    [
        *[("key", "S16"), ("request", "S16"), ("metadata", "S8"), ("shard_hash", "<u4"), ("number", "<i8")],
        *[("file", "<i4"), ("position", "<i8"), ("line", "<i8"), ("offset", "<i8")],
        *[("is_bad", "?"), ("is_decision", "?"), ("reads_file", "?")],
    ]
)
_pack = struct.Struct("<16s16s8s4sqiqqq???").pack


@dataclass(frozen=True)
class ManifestIndex:
    """`entries` has an ENTRY for each request of some whole records, in the manifest's order.

    An entry's `number` counts the requests of the whole manifest from 0, and its `position` the records from 1.
    """

    manifest: Manifest
    entries: np.ndarray
    digest: str
    num_requests: int  # This and the next are of the whole manifest.
    num_records: int

    def shard_indices(self, count: int) -> np.ndarray:
        starts = [Shard(index, count).hashes.start for index in range(1, count)]
        return np.searchsorted(starts, self.entries["shard_hash"], side="right")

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
        """Reads again the requests at these places in `entries`, in order."""
        wanted = np.zeros(len(self.entries), bool)
        wanted[chosen] = True
        for first, requests, packed in self._read_again(chosen):
            if packed != self.entries[first : first + len(requests)].tobytes():
                raise self._changed(requests[0].origin)
            for at, request in enumerate(requests, first):
                if wanted[at]:
                    yield at, request

    def refresh_documents(self) -> None:
        """Brings entries from an earlier scan up to date with the files that their records name."""
        for first, requests, packed in self._read_again(np.flatnonzero(self.entries["reads_file"])):
            fresh, span = np.frombuffer(packed, ENTRY), slice(first, first + len(requests))
            if not np.array_equal(fresh["key"], self.entries["key"][span]):
                raise self._changed(requests[0].origin)
            self.entries[span] = fresh

    def _read_again(self, chosen: np.ndarray) -> Iterator[tuple[int, list[Request], bytes]]:
        """For each record that holds a chosen entry: where its entries start, its requests, and their entries now."""
        positions = self.entries["position"]
        firsts = np.searchsorted(positions, np.unique(positions[chosen]))
        heads = self.entries[["file", "number", "position", "line", "offset"]]
        for in_file in np.split(firsts, np.flatnonzero(np.diff(heads["file"][firsts])) + 1) if len(firsts) else []:
            try:
                reader, source = self.manifest.open(heads[in_file[0]]["file"])
                records = reader.read_at(heads[first].item()[3:] for first in in_file)
                for first, (place, record) in zip(in_file.tolist(), records, strict=True):
                    file, number, position, _, _ = heads[first].item()
                    parsed = self.manifest.parser.parse(source, place[0], position, record)
                    yield first, parsed.requests, _entries(parsed, number, file, position, place)
            except (Refusal, OSError, ValueError) as error:  # It could be read, and was long enough, in the scan.
                raise self._changed(f"manifest {self.manifest.name}") from error

    @staticmethod
    def _changed(what: str) -> JobError:
        return changed_during_run(f"{what} or its document")


def scan(manifest: Manifest, on_bad: Callable[[Request, RowError], None] | None = None) -> ManifestIndex:
    """Refuses a file with no readable record. Keys may repeat: see `repeats`."""
    digest, parse = manifest.digest(), manifest.parser.parse
    packed = bytearray()
    number = position = 0
    has_groups, unseen, names = False, manifest.parser.required, dict[str, None]()
    for file, path in enumerate(manifest.paths):
        reader, source = manifest.open(file)
        first_unreadable, any_readable = None, False
        for place, record in reader.read_all():
            position += 1
            parsed = parse(source, place[0], position, record)
            packed += _entries(parsed, number, file, position, place)
            number += len(parsed.requests)
            has_groups = has_groups or parsed.group is not None
            if unseen and not isinstance(record, RowError):
                names |= dict.fromkeys(map(folded, record))
                unseen = {wanted: remedy for wanted, remedy in unseen.items() if names.keys().isdisjoint(wanted)}
            if isinstance(record, RowError) and record.code == ErrorCode.UNREADABLE_LINE:
                first_unreadable = first_unreadable or record.describe(parsed.requests[0].origin)
            else:
                any_readable = True
            for request in parsed.requests:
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
    return ManifestIndex(manifest, np.frombuffer(packed, ENTRY), digest, number, position)


def _entries(parsed: Parsed, number: int, file: int, position: int, place: Place) -> bytes:
    packed: list[bytes] = []
    shard_hash = b"" if parsed.group is None else key_digest(str(parsed.group), None)
    for request in parsed.requests:
        key = key_digest(request.id, request.question_id)
        shard_hash = shard_hash or (key if request.question_id is None else key_digest(request.id, None))
        packed.append(
            _pack(
                key,
                request_digest(request.request_hash),
                metadata_digest(request.metadata),
                shard_hash,
                number + len(packed),
                file,
                position,
                place[0],
                place[1],
                isinstance(request.query, RowError),
                request.kind == "decision",
                parsed.reads_file,
            )
        )
    return b"".join(packed)


def repeats(index: ManifestIndex, most: int | None = None) -> tuple[int, list[str]]:
    """How many requests repeat an earlier key, and messages for the first `most` of them."""
    keys = index.entries["key"]
    halves = np.sort(keys.astype("S8").view(np.uint64))  # Far quicker to sort, and nearly always enough.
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
