"""Builds the entries of a manifest's index. An entry is a fixed-size summary of one request, a few dozen bytes long.

A record is one row of the manifest, and gives a request for each question that is asked about it.
"""

import binascii
from collections.abc import Iterable

import numpy as np

from batchrun.core.kinds import DECISION, GENERATION
from batchrun.core.request_batch import RequestBatch, group_rows
from batchrun.core.requests import (
    KEY_TYPE,
    METADATA_TYPE,
    REQUEST_TYPE,
    Query,
    key_digests,
    metadata_digests,
)
from batchrun.manifests.batch_parser import ParsedBatch
from batchrun.manifests.catalogue import Catalogue

ENTRY = np.dtype(
    [
        ("key", KEY_TYPE),  # The digest of the request's id and question id.
        ("request", REQUEST_TYPE),  # The first bytes of the request's hash.
        ("metadata", METADATA_TYPE),  # The digest of the request's metadata.
        ("shard_hash", "<u4"),  # Each shard takes one range of these values.
        ("number", "<u4"),  # The request's number in the whole manifest, counted from 0.
        ("position", "<u4"),  # The record's number in the whole manifest, counted from 1.
        ("line", "<u4"),  # The record's line or row in its file.
        ("offset", "<i8"),  # The offset at which the file's reader can find the record again.
        ("question", "<u2"),  # The question's number in the `Catalogue`.
        ("is_bad", "?"),  # Whether the request holds an error instead of a query.
        ("is_decision", "?"),  # Whether the model chooses among options, rather than generating text.
        ("flags", "u1"),
    ]
)
MAX_COUNT = 2**32 - 1  # The largest request number, record position or line that the 32-bit fields can hold.

# The bits of an entry's `flags`.
READS_FILE = 1  # The record names a file, so the request can change while the manifest does not.
IS_DETERMINISTIC = 2  # Nothing is sampled, so the answer does not depend on the request's id, which seeds sampling.
HAS_ID = 4  # The record has an id of its own. Without one, its position is used as its id.
IS_GENERATION = 8  # This is not the opposite of `is_decision`, since some kinds of request are neither.
IS_LINKED = 16  # A question about the record has a condition, so its requests must stay in one shard.

# The fields that tell whether a request which is read again is still the one that was indexed.
CONTENT = np.dtype([(name, ENTRY[name]) for name in ("position", "key", "request", "metadata")])


def entries_of(parsed: ParsedBatch, first_number: int, questions: Catalogue) -> np.ndarray:
    """Return an entry for each request of the batch, and note its questions in the catalogue."""
    requests = parsed.requests
    entries = np.zeros(len(requests), ENTRY)
    if not requests:
        return entries
    content = content_of(parsed)
    for name in CONTENT.names or ():  # `names` is never None here, but its type allows that.
        entries[name] = content[name]
    if _is_hashed(requests):
        entries["shard_hash"] = _shard_hashes(parsed)
    entries["number"] = np.arange(first_number, first_number + len(requests))
    entries["line"] = parsed.lines[parsed.record_rows]
    entries["offset"] = parsed.offsets[parsed.record_rows]
    _describe_queries(requests, entries, questions)
    record_flags = np.where(parsed.reads_file, READS_FILE, 0) | np.where(parsed.has_id, HAS_ID, 0)
    records_with_conditions = parsed.record_rows[entries["flags"] & IS_LINKED > 0]
    record_flags[records_with_conditions] |= IS_LINKED
    entries["flags"] |= record_flags[parsed.record_rows].astype(np.uint8)
    return entries


def content_of(parsed: ParsedBatch) -> np.ndarray:
    """Return the fields in CONTENT for each request of the batch."""
    requests = parsed.requests
    content = np.zeros(len(requests), CONTENT)
    content["position"] = parsed.positions[parsed.record_rows]
    # "S16", "S32" and "S8" are the digests' full sizes. Assigning them to the narrower fields keeps their first bytes.
    content["key"] = _as_array(key_digests(zip(requests.ids, requests.question_ids, strict=True)), "S16")
    if _is_hashed(requests):
        content["request"] = np.frombuffer(binascii.a2b_hex("".join(requests.request_hashes)), "S32")
        content["metadata"] = _as_array(metadata_digests(requests.metadata()), "S8")
    return content


def _is_hashed(requests: RequestBatch) -> bool:
    """Return whether the requests have hashes. They have none when the manifest is only being checked."""
    return any(requests.request_hashes)


def _shard_hashes(parsed: ParsedBatch) -> np.ndarray:
    """Return each request's shard hash, which comes from its record's --shard-by value or else from its id.

    All of a record's requests get the same hash, so that they land in one shard and the document is prefilled once.
    """
    records, first_rows, record_of_request = np.unique(parsed.record_rows, return_index=True, return_inverse=True)
    names = list(map(parsed.requests.ids.__getitem__, first_rows.tolist()))
    if parsed.groups:
        groups = map(parsed.groups.__getitem__, records.tolist())
        names = [name if group is None else str(group) for name, group in zip(names, groups, strict=True)]
    no_question_ids = [None] * len(names)
    digests = _as_array(key_digests(zip(names, no_question_ids, strict=True)), "S16")
    hash_of_record = digests.astype("S4").view("<u4")  # Read the first four bytes of each digest as an integer.
    return hash_of_record[record_of_request]


def _describe_queries(requests: RequestBatch, entries: np.ndarray, questions: Catalogue) -> None:
    """Fill in the fields that depend only on a request's question and template (its query apart from the document).

    Many requests share these, so each field is computed once per group and then copied to the group's requests.
    """
    first_rows, group_of_request = group_rows(requests.question_ids, list(map(id, requests.templates)), requests.kinds)
    templates = [requests.templates[row] for row in first_rows]
    numbers = [questions.note(requests.question_ids[row], requests.templates[row]) for row in first_rows]
    is_bad = [not isinstance(template, Query) for template in templates]
    is_decision = [requests.kinds[row] == DECISION for row in first_rows]
    is_generation = [requests.kinds[row] == GENERATION for row in first_rows]
    is_greedy = [isinstance(template, Query) and template.is_deterministic for template in templates]
    entries["question"] = np.array(numbers)[group_of_request]
    entries["is_bad"] = np.array(is_bad)[group_of_request]
    entries["is_decision"] = np.array(is_decision)[group_of_request]
    flags = np.where(is_greedy, IS_DETERMINISTIC, 0) | np.where(is_generation, IS_GENERATION, 0)
    has_condition = [isinstance(template, Query) and template.condition is not None for template in templates]
    flags |= np.where(has_condition, IS_LINKED, 0)
    entries["flags"] = flags[group_of_request]


def _as_array(digests: Iterable[bytes], digest_type: str) -> np.ndarray:
    return np.frombuffer(b"".join(digests), digest_type)
