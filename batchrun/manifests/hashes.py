"""Computes request hashes. A stored result row answers a request only if their hashes match.

The hash is taken over the query's JSON, so changing any byte of that JSON invalidates stored results. An invalid
request is hashed by its error message instead. Messages may still be reworded freely, because `jobs/plan.py` accepts
any stored error row for an invalid request.
"""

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

# A hash normally omits a setting at its default. These releases included the settings below whenever the user "spelt
# them out" (gave them explicitly), even at their default values.
RELEASES_WITH_SPELT_DEFAULTS = ("0.1.0", "0.2.0")
_SETTINGS_HASHED_IF_SPELT = ("temperature", "top_p", "effort", "escalate_below", "tap_norm")


def document_digest(text: str) -> str:
    """Return the digest that replaces a document's text in request hashes, so its questions need not rehash it."""
    return hashlib.sha256(text.encode()).hexdigest()


def as_hashed(query: Query, text_digest: str | None) -> Query:
    """Return the query as it is hashed: with `text_digest` in place of its document, and without image paths."""
    if query.generates:
        query = _with_limit_as_hashed(query)
    if text_digest is None and not query.images:
        return query
    images = tuple(msgspec.structs.replace(image, path="") for image in query.images)
    return msgspec.structs.replace(query, document=text_digest, images=images)


def hashes_for_documents(query: Query, document_digests: Iterable[bytes]) -> list[str]:
    """Return the hash that the query would have with each of these documents, whose digests are in hexadecimal.

    The JSON that is hashed differs only in the digest, so the rest is encoded once.
    """
    marker = secrets.token_hex(16)  # The placeholder is random, so it cannot occur elsewhere in the JSON.
    before, after = canonical_json(as_hashed(query, marker)).split(marker.encode())
    sha256 = hashlib.sha256  # This saves an attribute lookup per document.
    return [sha256(before + digest + after).hexdigest() for digest in document_digests]


def _with_limit_as_hashed(query: Query) -> Query:
    """Return a generation query with `max_tokens` in the form that keeps stored hashes valid.

    The default was once 256, so stored hashes omit that value. A limit of 256 therefore becomes None, which the JSON
    omits. Today's default (None) becomes the string "default", so that the two hash differently.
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


def known_hashes(request: Request) -> Iterator[str]:
    """Yield the request's own hash, and then those that an earlier release may have stored for it."""
    yield request.request_hash
    query = request.query
    if not isinstance(query, Query):
        return
    text_digest = None
    # A request with a `primitive` (a typed request) is hashed with its document's full text rather than a digest.
    if query.document is not None and not query.primitive:
        text_digest = document_digest(query.document)
    query = as_hashed(query, text_digest)
    for settings in _with_defaults_spelt_out(query.settings):
        yield content_hash(msgspec.structs.replace(query, settings=settings))


def _with_defaults_spelt_out(settings: Settings) -> Iterator[Any]:
    """Yield the settings once for each combination of defaults that a user may have spelt out."""
    values = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.owner is Settings}
    changed = {name for name, value in values.items() if value != OPTIONS[name].default}
    names_at_default = [name for name in _SETTINGS_HASHED_IF_SPELT if name not in changed]
    for count in range(1, len(names_at_default) + 1):
        for spelt_out in combinations(names_at_default, count):
            hashed = {name: value for name, value in values.items() if name in changed or name in spelt_out}
            struct_type = _struct_with_fields(tuple(hashed))
            yield struct_type(**hashed)


@cache
def _struct_with_fields(names: tuple[str, ...]) -> Any:
    """Return a class whose JSON has these keys. It keeps them in order, as the stored hashes require.

    A dict would have its keys sorted when encoded, and `Settings` would omit the values at their defaults.
    """
    return msgspec.defstruct(Settings.__name__, names)
