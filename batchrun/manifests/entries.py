"""An entry of a manifest's index: the few dozen bytes by which a job knows one request."""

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
        ("key", KEY_TYPE),  # The digest of its id and question id.
        ("request", REQUEST_TYPE),  # The start of its request hash.
        ("metadata", METADATA_TYPE),  # The digest of its metadata.
        ("shard_hash", "<u4"),  # A shard is a range of these.
        ("number", "<u4"),  # It counts the requests of the whole manifest from 0.
        ("position", "<u4"),  # It counts the records of the whole manifest from 1.
        ("line", "<u4"),  # This and the next are its record's place in its file.
        ("offset", "<i8"),
        ("question", "<u2"),  # Its question's number in the catalogue.
        ("is_bad", "?"),  # It has an error in place of a query.
        ("is_decision", "?"),
        ("flags", "u1"),
    ]
)
MAX_COUNT = 2**32 - 1  # Of requests, records or lines.

# The bits of an entry's `flags`.
READS_FILE = 1  # Its record names a file, so the request can change while the manifest does not.
IS_DETERMINISTIC = 2  # Its answer depends on the request alone, and not on its id.
HAS_ID = 4  # Otherwise its id is its record's position.
IS_GENERATION = 8  # A request of another kind may be neither a generation nor a decision.

# The fields that tell whether a request which is read again is still the one that was indexed.
CONTENT = np.dtype([(name, ENTRY[name]) for name in ("position", "key", "request", "metadata")])


def entries_of(parsed: ParsedBatch, first_number: int, questions: Catalogue) -> np.ndarray:
    """Return an entry for each request of the batch, and note its questions in the catalogue."""
    requests = parsed.requests
    entries = np.zeros(len(requests), ENTRY)
    if not requests:
        return entries
    content = content_of(parsed)
    for name in CONTENT.names or ():
        entries[name] = content[name]
    if _is_hashed(requests):
        entries["shard_hash"] = _shard_hashes(parsed)
    entries["number"] = np.arange(first_number, first_number + len(requests))
    entries["line"] = parsed.lines[parsed.record_rows]
    entries["offset"] = parsed.offsets[parsed.record_rows]
    _describe_queries(requests, entries, questions)
    record_flags = np.where(parsed.reads_file, READS_FILE, 0) | np.where(parsed.has_id, HAS_ID, 0)
    entries["flags"] |= record_flags[parsed.record_rows].astype(np.uint8)
    return entries


def content_of(parsed: ParsedBatch) -> np.ndarray:
    """Return the CONTENT of each request of the batch."""
    requests = parsed.requests
    content = np.zeros(len(requests), CONTENT)
    content["position"] = parsed.positions[parsed.record_rows]
    content["key"] = _as_array(key_digests(zip(requests.ids, requests.question_ids, strict=True)), "S16")
    if _is_hashed(requests):
        content["request"] = np.frombuffer(binascii.a2b_hex("".join(requests.request_hashes)), "S32")
        content["metadata"] = _as_array(metadata_digests(requests.metadata()), "S8")
    return content


def _is_hashed(requests: RequestBatch) -> bool:
    """Return False if the manifest is only being checked, for which the keys are enough."""
    return any(requests.request_hashes)


def _shard_hashes(parsed: ParsedBatch) -> np.ndarray:
    """Return each request's. All of a record's requests get the same, so that its document is prefilled once."""
    records, first_rows, record_of_request = np.unique(parsed.record_rows, return_index=True, return_inverse=True)
    names = list(map(parsed.requests.ids.__getitem__, first_rows.tolist()))
    if parsed.groups:
        groups = map(parsed.groups.__getitem__, records.tolist())
        names = [name if group is None else str(group) for name, group in zip(names, groups, strict=True)]
    digests = _as_array(key_digests(zip(names, [None] * len(names), strict=True)), "S16")
    return digests.astype("S4").view("<u4")[record_of_request]


def _describe_queries(requests: RequestBatch, entries: np.ndarray, questions: Catalogue) -> None:
    """Fill in the fields that are the same for all requests with one question and one template."""
    first_rows, group_of_request = group_rows(requests.question_ids, list(map(id, requests.templates)), requests.kinds)
    templates = [requests.templates[row] for row in first_rows]
    numbers = [questions.note(requests.question_ids[row], requests.templates[row]) for row in first_rows]
    is_bad = [not isinstance(template, Query) for template in templates]
    is_decision = [requests.kinds[row] == DECISION for row in first_rows]
    is_generation = [requests.kinds[row] == GENERATION for row in first_rows]
    is_greedy = [isinstance(template, Query) and template.settings.temperature == 0 for template in templates]
    entries["question"] = np.array(numbers)[group_of_request]
    entries["is_bad"] = np.array(is_bad)[group_of_request]
    entries["is_decision"] = np.array(is_decision)[group_of_request]
    flags = np.where(is_greedy, IS_DETERMINISTIC, 0) | np.where(is_generation, IS_GENERATION, 0)
    entries["flags"] = flags[group_of_request]


def _as_array(digests: Iterable[bytes], digest_type: str) -> np.ndarray:
    return np.frombuffer(b"".join(digests), digest_type)
