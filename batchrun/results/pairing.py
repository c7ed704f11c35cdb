"""Finds which rows of two outputs answer the same thing, so that `batchrun evaluate` can compare them.

A table without ids names its rows by position, and a position means nothing once the table has been sorted. Such rows
are paired by their content, or failing that by their metadata.

"Ours" is the output that is being evaluated, and "theirs" is the one of --compare. A key is a digest of a row's id and
question id, and a place is an index into one side's rows.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from batchrun.core.columns import with_column
from batchrun.core.errors import JobError, Refusal, RowError
from batchrun.core.requests import KEY_TYPE, Query
from batchrun.io.keys import keys_for, keys_of, look_up
from batchrun.jobs import records
from batchrun.jobs.inputs import open_manifest
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import folded
from batchrun.results.results import Results

# Only these digests are kept of a row's content and metadata, so that millions of rows fit in memory.
_DIGESTS = np.dtype([("key", KEY_TYPE), ("content", "<u8"), ("metadata", "<u8")])
_RECORDS_LOOKED_AT = 1000  # To learn a manifest's columns, and whether it has ids.
_BATCH_SIZE = 4096


class _Request(NamedTuple):
    """What a request can be recognised by."""

    id: str
    question_id: str | None
    content: object  # What the model was shown, or a digest of that.
    metadata: str


class _Rows(NamedTuple):
    """What tells one output's rows apart. The digests of content and metadata include the question's id."""

    ids: pa.Array
    digests: np.ndarray  # Of the type `_DIGESTS`, with one entry for each id.


class Pairing:
    """Gives the other output's rows the ids that the same content has in this one."""

    def __init__(self, their_keys: np.ndarray, our_ids: pa.Array) -> None:
        order = np.argsort(their_keys)
        self._their_keys = their_keys[order]
        self._our_ids = our_ids.take(order)

    def __len__(self) -> int:
        return len(self._their_keys)

    def renamed(self, table: pa.Table) -> pa.Table:
        """Return the rows that have a partner, each under the partner's id."""
        places = look_up(self._their_keys, keys_of(table))
        has_partner = places >= 0
        partner_ids = self._our_ids.take(places[has_partner])
        return with_column(table.filter(pa.array(has_partner)), "id", partner_ids)


def pairing_of(ours: Results, theirs: Results, given: Mapping[str, Any]) -> Pairing | None:
    """Return how to rename their rows, or None if equal ids already mean equal rows.

    `given` has the settings that override our latest run's. Refuse if nothing shows which rows belong together.
    """
    our_manifest = _manifest_of(ours, given)
    their_manifest = _manifest_of(theirs, {})
    if our_manifest and their_manifest:
        # In one manifest, a row that has moved since its run is stale, and is not compared.
        if _files_of(our_manifest) == _files_of(their_manifest):
            return None
        if _has_ids(our_manifest) and _has_ids(their_manifest):
            return None
        columns = _shown_columns(our_manifest, their_manifest)
        our_rows = _rows_of(_current_requests(our_manifest, columns))
        their_rows = _rows_of(_current_requests(their_manifest, columns))
    else:
        our_rows = _rows_of(_stored_requests(ours))
        their_rows = _rows_of(_stored_requests(theirs))
        if not _may_be_positions(our_rows.ids) and not _may_be_positions(their_rows.ids):
            return None

    enough_pairs = min(len(our_rows.ids), len(their_rows.ids)) / 2
    by_content = _paired(our_rows, their_rows, "content")
    if len(by_content) >= enough_pairs:
        return by_content
    # Each manifest words its prompts in its own way, so only the other columns can tell.
    if _is_same_order(our_rows, their_rows, "metadata") and _has_varied_metadata(our_rows):
        return None
    if _has_unique_metadata(our_rows) and _has_unique_metadata(their_rows):
        by_metadata = _paired(our_rows, their_rows, "metadata")
        if len(by_metadata) >= enough_pairs:
            return by_metadata
    if len(by_content):
        return by_content
    raise Refusal(
        f"nothing shows which rows of {ours.folder.path} and {theirs.folder.path} belong together: their ids may "
        "be positions, and they have no text in common. Give both manifests an 'id' column, and run them again"
    )


def _files_of(manifest: Manifest) -> list[Path]:
    return [path.resolve() for path in manifest.paths]


def _manifest_of(results: Results, given: Mapping[str, Any]) -> Manifest | None:
    """Return the output's manifest, or None if it has gone. Whatever reads the output's rows tells the user that."""
    try:
        job = records.last_job(results.folder, given)
        return None if job is None else open_manifest(job, warn=lambda warning: None)
    except JobError:
        return None


def _has_ids(manifest: Manifest) -> bool:
    """Return False if any of the manifest's first records is named by its position."""
    for source, line, position, record in islice(manifest.records(), _RECORDS_LOOKED_AT):
        parsed = manifest.parser.parse(source, line, position, record)
        if not parsed.has_id and any(request.id == str(position) for request in parsed.requests):
            return False
    return True


def _may_be_positions(ids: pa.Array) -> bool:
    """Return whether all the ids are whole numbers from 1 up."""
    return bool(pc.all(pc.match_substring_regex(ids, "^[1-9][0-9]*$")).as_py())


def _shown_columns(ours: Manifest, theirs: Manifest) -> list[str]:
    """Return the columns that a job shows to its model, for each job whose columns both tables have."""
    our_columns = _columns_of(ours)
    their_columns = _columns_of(theirs)
    in_either = our_columns | their_columns
    in_both = our_columns & their_columns
    shown: set[str] = set()
    for manifest in (ours, theirs):
        # With --questions, the names are alternatives, of which a table has one.
        shown_by_job = set(manifest.parser.shown_columns() or ()) & in_either
        if shown_by_job <= in_both:
            shown |= shown_by_job
    return sorted(shown)


def _columns_of(manifest: Manifest) -> set[str]:
    """Return the folded names of the columns in the manifest's first records."""
    columns: set[str] = set()
    for _, _, _, record in islice(manifest.records(), _RECORDS_LOOKED_AT):
        if not isinstance(record, RowError):
            columns.update(folded(name) for name in record)
    return columns


def _current_requests(manifest: Manifest, columns: list[str]) -> Iterator[_Request]:
    """Yield the manifest's valid requests.

    Their content is the cells of `columns`, so that two jobs' templates may differ. Without columns, it is the input.
    """
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        by_name = {folded(name): value for name, value in record.items() if value is not None}
        cells = [str(by_name.get(name, "")) for name in columns]  # A CSV file and its Parquet copy have other types.
        for request in manifest.parser.parse(source, line, position, record).requests:
            if isinstance(request.query, Query):
                content = cells or request.query.input_digest
                yield _Request(request.id, request.question_id, content, request.metadata)


def _stored_requests(results: Results) -> Iterator[_Request]:
    """Yield the requests that an output has answered, with their hashes as their content."""
    for row in results.rows(["id", "question_id", "request_hash", "metadata", "status"]):
        if row["status"] == "ok":
            yield _Request(row["id"], row["question_id"], row["request_hash"], row["metadata"])


def _rows_of(requests: Iterator[_Request]) -> _Rows:
    """Reduce the requests to their ids and digests, a batch at a time."""
    id_batches = [pa.array([], pa.string())]
    digest_batches = [np.zeros(0, _DIGESTS)]
    while batch := list(islice(requests, _BATCH_SIZE)):
        digests = np.zeros(len(batch), _DIGESTS)
        digests["key"] = keys_for((request.id, request.question_id) for request in batch)
        digests["content"] = [_digest(request.question_id, request.content) for request in batch]
        digests["metadata"] = [_digest(request.question_id, request.metadata) for request in batch]
        digest_batches.append(digests)
        id_batches.append(pa.array([request.id for request in batch], pa.string()))
    return _Rows(pa.concat_arrays(id_batches), np.concatenate(digest_batches))


def _digest(question_id: str | None, value: object) -> int:
    return xxh3_64_intdigest(msgspec.json.encode([question_id, value]))


def _common_keys(ours: _Rows, theirs: _Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the places, on either side, of the keys that both have."""
    _, our_places, their_places = np.intersect1d(ours.digests["key"], theirs.digests["key"], return_indices=True)
    return our_places, their_places


def _is_same_order(ours: _Rows, theirs: _Rows, field: str) -> bool:
    """Return whether every id of the smaller side has the same digest in that field on the other side."""
    our_places, their_places = _common_keys(ours, theirs)
    is_whole = len(our_places) == min(len(ours.ids), len(theirs.ids))
    return is_whole and np.array_equal(ours.digests[field][our_places], theirs.digests[field][their_places])


def _has_varied_metadata(rows: _Rows) -> bool:
    """Return whether the metadata differs between records, and not just between one record's questions."""
    questions_per_record = pc.value_counts(rows.ids).field("counts")
    most_questions = pc.max(questions_per_record).as_py()
    if len(np.unique(rows.digests["metadata"])) > most_questions:
        return True
    return bool(pc.count_distinct(rows.ids).as_py() == 1)  # A single record cannot be mistaken for another.


def _has_unique_metadata(rows: _Rows) -> bool:
    return len(np.unique(rows.digests["metadata"])) == len(rows.ids)


def _paired(ours: _Rows, theirs: _Rows, field: str) -> Pairing:
    """Pair the rows that are equal in that field. Repeats pair off in turn, in the order of their metadata."""
    if _is_same_order(ours, theirs, field):
        our_places, their_places = _common_keys(ours, theirs)
        return Pairing(theirs.digests["key"][their_places], ours.ids.take(our_places))
    our_order = np.lexsort((ours.digests["metadata"], ours.digests[field]))
    their_order = np.lexsort((theirs.digests["metadata"], theirs.digests[field]))
    our_values = ours.digests[field][our_order]
    their_values = theirs.digests[field][their_order]
    # The k-th of their rows with some value takes the k-th of ours with that value, if we have so many.
    rank_among_equals = np.arange(len(their_values)) - their_values.searchsorted(their_values)
    partners = our_values.searchsorted(their_values) + rank_among_equals
    has_partner = partners < our_values.searchsorted(their_values, "right")
    their_keys = theirs.digests["key"][their_order[has_partner]]
    our_ids = ours.ids.take(our_order[partners[has_partner]])
    return Pairing(their_keys, our_ids)
