"""Matches up the rows of two outputs (results folders), so that `batchrun evaluate --compare` can compare them.

If a manifest (a job's input file) has no id column, a row's id is its position, which changes when the file is sorted.
Such rows are paired by their content (what the model was shown), or failing that by their metadata (the other columns).

"Ours" is the output that is being evaluated, and "theirs" is the one given to --compare. A key is a digest of a row's
id and question id, and a place is an index into one side's rows.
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
_RECORDS_TO_INSPECT = 1000  # The number of records that are read to find a manifest's columns and whether it has ids.
_BATCH_SIZE = 4096


class _Request(NamedTuple):
    """The fields of a request that are used for pairing."""

    id: str
    question_id: str | None
    content: object  # What the model was shown, or a digest of that.
    metadata: str


class _Rows(NamedTuple):
    """The ids and digests of one output's rows. The digests of content and metadata also cover the question id."""

    ids: pa.Array
    digests: np.ndarray  # Its dtype is `_DIGESTS`, and it is parallel to `ids`.


class Pairing:
    """Maps each of their rows to the id of the matching row of ours, its partner."""

    def __init__(self, their_keys: np.ndarray, our_ids: pa.Array) -> None:
        order = np.argsort(their_keys)
        self._their_keys = their_keys[order]
        self._our_ids = our_ids.take(order)

    def __len__(self) -> int:
        return len(self._their_keys)

    def rename_ids(self, table: pa.Table) -> pa.Table:
        """Return a table of their rows with each id replaced by its partner's. Rows without a partner are dropped."""
        places = look_up(self._their_keys, keys_of(table))
        has_partner = places >= 0
        partner_ids = self._our_ids.take(places[has_partner])
        return with_column(table.filter(pa.array(has_partner)), "id", partner_ids)


def pairing_of(ours: Results, theirs: Results, given: Mapping[str, Any]) -> Pairing | None:
    """Return the mapping from their rows to our ids, or None if rows with equal ids already correspond.

    `given` holds the settings that override those of our latest run. Raise if the rows cannot be matched.
    """
    our_manifest = _manifest_of(ours, given)
    their_manifest = _manifest_of(theirs, {})
    if our_manifest and their_manifest:
        # With a shared manifest, ids are safe: a row that has moved since its run is marked stale, and is not compared.
        if _files_of(our_manifest) == _files_of(their_manifest):
            return None
        if _has_ids(our_manifest) and _has_ids(their_manifest):
            return None
        columns = _shown_columns(our_manifest, their_manifest)
        our_rows = _rows_of(_current_requests(our_manifest, columns))
        their_rows = _rows_of(_current_requests(their_manifest, columns))
    else:  # A manifest is unavailable, so use what is stored with the results.
        our_rows = _rows_of(_stored_requests(ours))
        their_rows = _rows_of(_stored_requests(theirs))
        if not _may_be_positions(our_rows.ids) and not _may_be_positions(their_rows.ids):
            return None

    # Accept a way of pairing straight away if it matches at least half of the smaller side.
    enough_pairs = min(len(our_rows.ids), len(their_rows.ids)) / 2
    by_content = _paired(our_rows, their_rows, "content")
    if len(by_content) >= enough_pairs:
        return by_content
    # The two manifests seem to word their prompts differently, so try the metadata. If it agrees id by id, and varies
    # enough for that to be evidence, then the ids already correspond.
    if _ids_agree_on(our_rows, their_rows, "metadata") and _has_varied_metadata(our_rows):
        return None
    if _has_unique_metadata(our_rows) and _has_unique_metadata(their_rows):
        by_metadata = _paired(our_rows, their_rows, "metadata")
        if len(by_metadata) >= enough_pairs:
            return by_metadata
    if len(by_content):  # A few pairs are better than none.
        return by_content
    raise Refusal(
        f"nothing shows which rows of {ours.folder.path} and {theirs.folder.path} belong together: their ids may "
        "be positions, and they have no text in common. Give both manifests an 'id' column, and run them again"
    )


def _files_of(manifest: Manifest) -> list[Path]:
    return [path.resolve() for path in manifest.paths]


def _manifest_of(results: Results, given: Mapping[str, Any]) -> Manifest | None:
    """Return the output's manifest, or None if it is unavailable. `current.py` reports that to the user."""
    try:
        job = records.last_job(results.folder, given)
        return None if job is None else open_manifest(job, warn=lambda warning: None)
    except JobError:
        return None


def _has_ids(manifest: Manifest) -> bool:
    """Return whether the manifest has explicit ids: none of its first records uses its position as its id."""
    for source, line, position, record in islice(manifest.records(), _RECORDS_TO_INSPECT):
        parsed = manifest.parser.parse(source, line, position, record)
        if not parsed.has_id and any(request.id == str(position) for request in parsed.requests):
            return False
    return True


def _may_be_positions(ids: pa.Array) -> bool:
    """Return whether all the ids are whole numbers from 1 up."""
    return bool(pc.all(pc.match_substring_regex(ids, "^[1-9][0-9]*$")).as_py())


def _shown_columns(ours: Manifest, theirs: Manifest) -> list[str]:
    """Return the columns by which to compare content: those that either job shows to its model.

    A job's columns are included only if both manifests have all of them.
    """
    our_columns = _columns_of(ours)
    their_columns = _columns_of(theirs)
    in_either = our_columns | their_columns
    in_both = our_columns & their_columns
    shown: set[str] = set()
    for manifest in (ours, theirs):
        # With --questions, the parser lists every name that the text column might have. Keep those that exist.
        shown_by_job = set(manifest.parser.shown_columns() or ()) & in_either
        if shown_by_job <= in_both:
            shown |= shown_by_job
    return sorted(shown)


def _columns_of(manifest: Manifest) -> set[str]:
    """Return the names of the columns in the manifest's first records, trimmed and in lower case."""
    columns: set[str] = set()
    for _, _, _, record in islice(manifest.records(), _RECORDS_TO_INSPECT):
        if not isinstance(record, RowError):
            columns.update(folded(name) for name in record)
    return columns


def _current_requests(manifest: Manifest, columns: list[str]) -> Iterator[_Request]:
    """Yield the manifest's valid requests.

    Their content is the cells of `columns`, so that rows match even if the two jobs use different prompt templates. If
    `columns` is empty, it is a digest of the whole model input.
    """
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        by_name = {folded(name): value for name, value in record.items() if value is not None}
        # Compare cells as text, since a CSV file and its Parquet copy give the same value different types.
        cells = [str(by_name.get(name, "")) for name in columns]
        for request in manifest.parser.parse(source, line, position, record).requests:
            if isinstance(request.query, Query):  # An invalid request holds an error instead.
                content = cells or request.query.input_digest
                yield _Request(request.id, request.question_id, content, request.metadata)


def _stored_requests(results: Results) -> Iterator[_Request]:
    """Yield the requests that an output has answered, with their hashes as their content."""
    for row in results.rows(["id", "question_id", "request_hash", "metadata", "status"]):
        if row["status"] == "ok":
            yield _Request(row["id"], row["question_id"], row["request_hash"], row["metadata"])


def _rows_of(requests: Iterator[_Request]) -> _Rows:
    """Reduce the requests to their ids and digests, a batch at a time."""
    # Start with empty arrays, so that concatenation works even if there are no requests.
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
    """Return our places and their places for the keys that both sides have."""
    _, our_places, their_places = np.intersect1d(ours.digests["key"], theirs.digests["key"], return_indices=True)
    return our_places, their_places


def _ids_agree_on(ours: _Rows, theirs: _Rows, field: str) -> bool:
    """Return whether every row of the smaller side has a row on the other side with the same key and `field`."""
    our_places, their_places = _common_keys(ours, theirs)
    covers_smaller_side = len(our_places) == min(len(ours.ids), len(theirs.ids))
    return covers_smaller_side and np.array_equal(ours.digests[field][our_places], theirs.digests[field][their_places])


def _has_varied_metadata(rows: _Rows) -> bool:
    """Return whether the metadata differs between records, and not just between one record's questions."""
    questions_per_record = pc.value_counts(rows.ids).field("counts")
    most_questions = pc.max(questions_per_record).as_py()
    # The digests cover the question id, so even constant metadata gives one distinct digest per question.
    if len(np.unique(rows.digests["metadata"])) > most_questions:
        return True
    return bool(pc.count_distinct(rows.ids).as_py() == 1)  # A single record cannot be mistaken for another.


def _has_unique_metadata(rows: _Rows) -> bool:
    return len(np.unique(rows.digests["metadata"])) == len(rows.ids)


def _paired(ours: _Rows, theirs: _Rows, field: str) -> Pairing:
    """Pair the rows that have the same digest in `field`, which is "content" or "metadata".

    Rows that share a digest are paired one to one, in the order of their metadata digests.
    """
    if _ids_agree_on(ours, theirs, field):
        our_places, their_places = _common_keys(ours, theirs)
        return Pairing(theirs.digests["key"][their_places], ours.ids.take(our_places))
    # Sort each side by `field` (lexsort's last key is the primary one), and then by metadata.
    our_order = np.lexsort((ours.digests["metadata"], ours.digests[field]))
    their_order = np.lexsort((theirs.digests["metadata"], theirs.digests[field]))
    our_values = ours.digests[field][our_order]
    their_values = theirs.digests[field][their_order]
    # Pair their k-th row with a given value with our k-th row with that value, if there is one. `searchsorted` gives
    # the start of a run of equal values, or with "right" its end.
    rank_among_equals = np.arange(len(their_values)) - their_values.searchsorted(their_values)
    partners = our_values.searchsorted(their_values) + rank_among_equals
    has_partner = partners < our_values.searchsorted(their_values, "right")
    their_keys = theirs.digests["key"][their_order[has_partner]]
    our_ids = ours.ids.take(our_order[partners[has_partner]])
    return Pairing(their_keys, our_ids)
