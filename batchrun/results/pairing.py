"""Finds which rows of two outputs answer the same thing.

A table without ids names its rows by position, and a position means nothing once the table has been sorted.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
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

_DIGESTS = np.dtype([("key", KEY_TYPE), ("content", "<u8"), ("metadata", "<u8")])
_RECORDS_LOOKED_AT = 1000
_AT_ONCE = 4096


class _Rows(NamedTuple):
    """What tells one output's rows apart. The digests of content and metadata include the question's id."""

    ids: pa.Array
    digests: np.ndarray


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
        return with_column(table.filter(pa.array(has_partner)), "id", self._our_ids.take(places[has_partner]))


def pairing_of(ours: Results, theirs: Results, given: Mapping[str, Any]) -> Pairing | None:
    """Return None if equal ids already mean equal rows. Refuse if nothing shows which rows belong together."""
    opened = [_manifest_of(ours, given), _manifest_of(theirs, {})]
    manifests = [manifest for manifest in opened if manifest]
    if len(manifests) == 2:
        our_files, their_files = ([path.resolve() for path in manifest.paths] for manifest in manifests)
        # In one manifest, a row that has moved since its run is stale, and is not compared.
        if our_files == their_files or all(map(_has_ids, manifests)):
            return None
        columns = _shown_columns(manifests)
        our_rows, their_rows = (_rows_of(_current_requests(manifest, columns)) for manifest in manifests)
    else:
        our_rows, their_rows = (_rows_of(_stored_requests(results)) for results in (ours, theirs))
        if not _may_be_positions(our_rows.ids) and not _may_be_positions(their_rows.ids):
            return None

    enough = min(len(our_rows.ids), len(their_rows.ids)) / 2
    by_content = _paired(our_rows, their_rows, "content")
    if len(by_content) >= enough:
        return by_content
    # Each manifest words its prompts in its own way, so only the other columns can tell.
    if _is_same_order(our_rows, their_rows, "metadata") and _has_varied_metadata(our_rows):
        return None
    if _has_unique_metadata(our_rows) and _has_unique_metadata(their_rows):
        by_metadata = _paired(our_rows, their_rows, "metadata")
        if len(by_metadata) >= enough:
            return by_metadata
    if len(by_content):
        return by_content
    raise Refusal(
        f"nothing shows which rows of {ours.folder.path} and {theirs.folder.path} belong together: their ids may "
        "be positions, and they have no text in common. Give both manifests an 'id' column, and run them again"
    )


def _manifest_of(results: Results, given: Mapping[str, Any]) -> Manifest | None:
    """Return None if the manifest has gone. Whatever reads the output's rows says so."""
    try:
        job = records.last_job(results.folder, given)
        return None if job is None else open_manifest(job, warn=lambda warning: None)
    except JobError:
        return None


def _has_ids(manifest: Manifest) -> bool:
    for source, line, position, record in islice(manifest.records(), _RECORDS_LOOKED_AT):
        parsed = manifest.parser.parse(source, line, position, record)
        if not parsed.has_id and any(request.id == str(position) for request in parsed.requests):
            return False
    return True


def _may_be_positions(ids: pa.Array) -> bool:
    return bool(pc.all(pc.match_substring_regex(ids, "^[1-9][0-9]*$")).as_py())


def _shown_columns(manifests: list[Manifest]) -> list[str]:
    """Return the columns that a job shows to its model, for each job whose columns both tables have."""
    our_columns, their_columns = map(_columns_of, manifests)
    shown: set[str] = set()
    for manifest in manifests:
        # With --questions, the names are alternatives, of which a table has one.
        own = set(manifest.parser.shown_columns() or ()) & (our_columns | their_columns)
        if own <= our_columns & their_columns:
            shown |= own
    return sorted(shown)


def _columns_of(manifest: Manifest) -> set[str]:
    first_records = (record for *_, record in islice(manifest.records(), _RECORDS_LOOKED_AT))
    return {folded(name) for record in first_records if not isinstance(record, RowError) for name in record}


def _current_requests(manifest: Manifest, columns: list[str]) -> Iterator[tuple[str, str | None, object, str]]:
    """The content is the cells of those columns, so that templates may differ. Failing those, it is the text asked."""
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        by_name = {folded(name): value for name, value in record.items() if value is not None}
        cells = [str(by_name.get(name, "")) for name in columns]  # A CSV file and its Parquet copy have other types.
        for request in manifest.parser.parse(source, line, position, record).requests:
            if isinstance(request.query, Query):
                yield request.id, request.question_id, cells or request.query.input_digest, request.metadata


def _stored_requests(results: Results) -> Iterator[tuple[str, str | None, object, str]]:
    for row in results.rows(["id", "question_id", "request_hash", "metadata", "status"]):
        if row["status"] == "ok":
            yield row["id"], row["question_id"], row["request_hash"], row["metadata"]


def _rows_of(requests: Iterable[tuple[str, str | None, object, str]]) -> _Rows:
    """Each request is its id, its question's id, its content and its metadata."""
    stream = iter(requests)
    ids = [pa.array([], pa.string())]
    pieces = [np.zeros(0, _DIGESTS)]
    while batch := list(islice(stream, _AT_ONCE)):
        digests = np.zeros(len(batch), _DIGESTS)
        digests["key"] = keys_for(request[:2] for request in batch)
        digests["content"] = [_digest(question_id, content) for _, question_id, content, _ in batch]
        digests["metadata"] = [_digest(question_id, metadata) for _, question_id, _, metadata in batch]
        pieces.append(digests)
        ids.append(pa.array([request[0] for request in batch], pa.string()))
    return _Rows(pa.concat_arrays(ids), np.concatenate(pieces))


def _digest(question_id: str | None, value: object) -> int:
    return xxh3_64_intdigest(msgspec.json.encode([question_id, value]))


def _common_keys(ours: _Rows, theirs: _Rows) -> tuple[np.ndarray, np.ndarray]:
    """Return the places, on either side, of the keys that both have."""
    _, our_places, their_places = np.intersect1d(ours.digests["key"], theirs.digests["key"], return_indices=True)
    return our_places, their_places


def _is_same_order(ours: _Rows, theirs: _Rows, field: str) -> bool:
    our_places, their_places = _common_keys(ours, theirs)
    is_whole = len(our_places) == min(len(ours.ids), len(theirs.ids))
    return is_whole and np.array_equal(ours.digests[field][our_places], theirs.digests[field][their_places])


def _has_varied_metadata(rows: _Rows) -> bool:
    """Return True if it differs between records, and not just between one record's questions."""
    most_questions = pc.max(pc.value_counts(rows.ids).field("counts")).as_py()
    return bool(len(np.unique(rows.digests["metadata"])) > most_questions or pc.count_distinct(rows.ids).as_py() == 1)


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
    turn = np.arange(len(their_values)) - their_values.searchsorted(their_values)
    partners = our_values.searchsorted(their_values) + turn
    has_partner = partners < our_values.searchsorted(their_values, "right")
    return Pairing(theirs.digests["key"][their_order[has_partner]], ours.ids.take(our_order[partners[has_partner]]))
