"""A request's hash, by which its stored row is known to answer it."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import combinations
from typing import Any

import msgspec

from batchrun.core.requests import Example, Query, Request, canonical_json, content_hash
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import Settings
from batchrun.manifests.earlier import EARLIER_MAX_TOKENS
from batchrun.manifests.formats.jsonl import ENCODING_REMEDY

# These releases hashed some settings even at their defaults, if the user had spelt them out.
RELEASES_WITH_SPELT_DEFAULTS = ("0.1.0", "0.2.0")
_SPELT = ("temperature", "top_p", "effort", "escalate_below", "tap_norm")


def document_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def as_hashed(query: Query, text_digest: str | None) -> Query:
    """With its document's digest for the text, and without the paths of its images."""
    if not query.choices:
        query = _with_limit_as_hashed(query)
    if text_digest is None and not query.images:
        return query
    images = tuple(msgspec.structs.replace(image, path="") for image in query.images)
    return msgspec.structs.replace(query, document=text_digest, images=images)


def hashes_for_documents(query: Query, document_digests: Iterable[bytes]) -> list[str]:
    """Return the hash that the query would have with each of these documents, whose digests are in hexadecimal.

    The JSON that is hashed differs only in the digest, so the rest is encoded once.
    """
    marker = secrets.token_hex(16)
    before, after = canonical_json(as_hashed(query, marker)).split(marker.encode())
    sha256 = hashlib.sha256
    return [sha256(before + digest + after).hexdigest() for digest in document_digests]


def _with_limit_as_hashed(query: Query) -> Query:
    """Return the generation with its token limit in the form that keeps stored hashes valid.

    A hash leaves out a limit of 256, which was once the default. So today's default has to be spelt out.
    """
    limit = query.settings.max_tokens
    if limit is None:
        return query.with_settings(max_tokens="default")
    if limit != EARLIER_MAX_TOKENS:
        return query
    examples = tuple(
        Example(example.query.with_settings(max_tokens=None), example.answer) for example in query.examples
    )
    return msgspec.structs.replace(query.with_settings(max_tokens=None), examples=examples)


def as_first_worded(message: str) -> str:
    """An error row is hashed by its message, which must not change as a setting gains a value."""
    message = message.removesuffix(ENCODING_REMEDY)
    return message.replace("one of letter, text, name", "one of letter, text")


def known_hashes(request: Request) -> Iterator[str]:
    """Its own hash, and then those that an earlier release may have stored for it."""
    yield request.request_hash
    if isinstance(query := request.query, Query):
        query = as_hashed(query, None if query.primitive or query.document is None else document_digest(query.document))
        values = {name: getattr(query.settings, name) for name, each in OPTIONS.items() if each.owner is Settings}
        changed = {name for name, value in values.items() if value != OPTIONS[name].default}
        others = [name for name in _SPELT if name not in changed]
        for spelt in (each for count in range(len(others)) for each in combinations(others, count + 1)):
            shown = {name: value for name, value in values.items() if name in changed or name in spelt}
            yield content_hash(msgspec.structs.replace(query, settings=_struct_of(*shown)(**shown)))


@cache
def _struct_of(*names: str) -> Any:
    """Unlike a dict, it is written in this order, and unlike Settings, whole."""
    return msgspec.defstruct(Settings.__name__, names)
