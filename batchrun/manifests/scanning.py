"""Reads a manifest once, from start to end, to build its index. A manifest that cannot be run raises Refusal.

The index has one small fixed-size entry per request (see `entries.py`). A request's key is its id together with its
question id. The scan may also save the parsed requests in a temporary file, the spool, to avoid parsing them twice.
"""

from collections.abc import Callable

import numpy as np
from xxhash import xxh3_64_hexdigest

from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.requests import Request
from batchrun.manifests.batch_parser import ParsedBatch, parse_batch
from batchrun.manifests.catalogue import Catalogue
from batchrun.manifests.entries import ENTRY, IS_DETERMINISTIC, IS_LINKED, MAX_COUNT, entries_of
from batchrun.manifests.equal import equal_requests
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import folded
from batchrun.manifests.record_batch import RecordBatch, read_batches
from batchrun.manifests.spool import Spool

OnBad = Callable[[Request, RowError], None]

_MAX_COLUMN_LIST_CHARACTERS = 400  # An error message cuts its list of column names to this length.


def scan(manifest: Manifest, on_bad: OnBad | None = None) -> ManifestIndex:
    """Return the manifest's index, in which keys may repeat. Call `on_bad` for each request that has an error."""
    digest = manifest.digest()
    scanner = _Scanner(manifest, on_bad)
    for file_number in range(len(manifest.paths)):
        scanner.scan_file(file_number)
    scanner.refuse_unusable()
    index = ManifestIndex(
        manifest=manifest,
        entries=np.frombuffer(scanner.packed_entries, ENTRY),
        digest=digest,
        num_requests=scanner.num_requests,
        num_records=scanner.num_records,
        file_starts=scanner.file_starts,
        questions=scanner.questions,
        num_left_out=scanner.num_left_out,
        # `basis` is a short digest of all entries. It changes with any edit that could move a request to another shard.
        basis=xxh3_64_hexdigest(scanner.packed_entries)[:12],
        spool=scanner.spool if scanner.spool and scanner.spool.is_whole else None,
    )
    _put_equal_requests_in_one_shard(index)
    return index


def scan_unique(manifest: Manifest) -> ManifestIndex:
    """Return the manifest's index, and refuse it if two requests have the same key."""
    index = scan(manifest)
    num_repeats, messages = repeated_keys(index, max_messages=1)
    if num_repeats:
        more = f" (`batchrun check` lists {num_repeats - 1:,} more)" if num_repeats > 1 else ""
        remedy = "ids must be unique. Correct them, or do without an id column, so that rows go by position"
        raise Refusal(f"{messages[0]}{more}; {remedy}")
    return index


def repeated_keys(index: ManifestIndex, max_messages: int | None = None) -> tuple[int, list[str]]:
    """Return the number of requests that repeat an earlier request's key, and messages for up to `max_messages`."""
    keys = index.entries["key"]
    # If the first 8 bytes of all keys differ, so do the keys. As integers they sort far quicker than whole keys.
    key_prefixes = keys.astype("S8").view(np.uint64)
    key_prefixes.sort()
    if (key_prefixes[1:] != key_prefixes[:-1]).all():
        return 0, []
    # A row here is a position in `index.entries`. `first_rows[i]` is the first row that has the same key as row i.
    _, first_row_of_key, key_of_entry = np.unique(keys, return_index=True, return_inverse=True)
    first_rows = first_row_of_key[key_of_entry]
    repeat_rows = np.flatnonzero(first_rows != np.arange(len(keys)))
    reported_rows = repeat_rows[:max_messages]
    rows_to_read = np.concatenate([first_rows[reported_rows], reported_rows])
    keys_and_origins = {
        row: (request.id, request.question_id, request.origin) for row, request in index.requests(rows_to_read)
    }
    messages = []
    for first_row, repeat_row in zip(first_rows[reported_rows].tolist(), reported_rows.tolist(), strict=True):
        request_id, question_id, first_origin = keys_and_origins[first_row]
        _, _, repeat_origin = keys_and_origins[repeat_row]
        with_question = "" if question_id is None else f" with question id {question_id!r}"
        messages.append(f"the id {request_id!r}{with_question} is in both {first_origin} and {repeat_origin}")
    return len(repeat_rows), messages


class _Scanner:
    """Accumulates the index entries and the counts while a manifest's files are read."""

    def __init__(self, manifest: Manifest, on_bad: OnBad | None) -> None:
        self._manifest = manifest
        self._on_bad = on_bad
        self.packed_entries = bytearray()  # The raw bytes of the entries. Unlike a NumPy array, this grows in place.
        self.spool = Spool(manifest.spool_folder) if manifest.spool_folder else None
        self.file_starts: list[int] = []  # The position of each file's first record, counting all records from 1.
        self.questions = Catalogue()
        self.num_requests = 0
        self.num_records = 0
        self.num_left_out = 0  # The number of records that the task's `where` filter excludes.
        self._has_shard_by_value = False  # Whether any record has a value in the column that --shard-by names.
        # For each required column not yet seen, this maps its alternative names to the advice for the error message.
        self._missing_columns = manifest.parser.required
        self._seen_columns: dict[str, None] = {}  # An ordered set. It is updated only while a column is missing.

    def scan_file(self, file_number: int) -> None:
        """Add one file's requests, and refuse it if none of its records can be read."""
        reader, source = self._manifest.open(file_number)
        self.file_starts.append(self.num_records + 1)
        first_problem = None
        has_readable_record = False
        for batch in read_batches(reader):
            positions = np.arange(self.num_records + 1, self.num_records + 1 + len(batch))
            self.num_records += len(batch)
            for parsed in parse_batch(self._manifest.parser, source, positions, batch):
                self._add(parsed)
            self._note_columns(batch)
            unreadable = [(row, error) for row, error in batch.errors() if error.code == ErrorCode.UNREADABLE_LINE]
            if unreadable and first_problem is None:
                row, error = unreadable[0]
                first_problem = error.describe(f"{source.name}, {source.unit} {batch.lines[row]}")
            if len(unreadable) < len(batch):
                has_readable_record = True
        if first_problem and not has_readable_record:
            raise Refusal(f"manifest {self._manifest.paths[file_number]} has no row that can be read ({first_problem})")

    def refuse_unusable(self) -> None:
        """Refuse a manifest that lacks a column which the job needs, or that has no requests."""
        name = self._manifest.name
        if self._missing_columns and self.num_records:
            alternatives, remedy = next(iter(self._missing_columns.items()))
            seen = ", ".join(self._seen_columns)[:_MAX_COLUMN_LIST_CHARACTERS]
            raise Refusal(f"manifest {name} has no column '{alternatives[0]}', only {seen}; {remedy}")
        if not self.num_requests:
            cause = f": the task's 'where' leaves out all its {self.num_records:,} rows" if self.num_records else ""
            raise Refusal(f"manifest {name} has no requests{cause}")
        if self._manifest.shard_by and not self._has_shard_by_value:
            raise Refusal(f"--shard-by: no record of {name} has a field '{self._manifest.shard_by}'")

    def _add(self, parsed: ParsedBatch) -> None:
        if max(self.num_requests + len(parsed.requests), self.num_records, parsed.lines[-1]) > MAX_COUNT:
            raise Refusal(f"manifest {self._manifest.name} has over 2^32 requests or lines; split it")
        entries = entries_of(parsed, self.num_requests, self.questions)
        self.packed_entries += entries.tobytes()
        self.num_requests += len(entries)
        requests_per_record = np.bincount(parsed.record_rows)
        num_records_with_requests = int(np.count_nonzero(requests_per_record))
        self.num_left_out += len(parsed.positions) - num_records_with_requests
        if any(group is not None for group in parsed.groups):
            self._has_shard_by_value = True
        if self.spool and parsed.reads_file.any():
            # A record refers to a document or image file. Only parsing it again would notice a change to that file.
            self.spool.discard()
        elif self.spool:
            self.spool.add(parsed.requests)
        if self._on_bad:
            for request in map(parsed.requests.request, np.flatnonzero(entries["is_bad"]).tolist()):
                assert isinstance(request.query, RowError)
                self._on_bad(request, request.query)

    def _note_columns(self, batch: RecordBatch) -> None:
        if not self._missing_columns:
            return
        self._seen_columns |= dict.fromkeys(map(folded, batch.names()))
        self._missing_columns = {
            alternatives: remedy
            for alternatives, remedy in self._missing_columns.items()
            if self._seen_columns.keys().isdisjoint(alternatives)
        }


def _put_equal_requests_in_one_shard(index: ManifestIndex) -> None:
    """Move each duplicate of a deterministic request to the shard of its first occurrence.

    A duplicate copies the first occurrence's answer, and one shard cannot wait for the answers of another.
    """
    shard_hashes = index.entries["shard_hash"]
    can_move = index.has_flag(IS_DETERMINISTIC) & ~index.has_flag(IS_LINKED)
    for repeat_rows, first_rows in equal_requests(index.entries["request"], can_move):
        shard_hashes[repeat_rows] = shard_hashes[first_rows]
