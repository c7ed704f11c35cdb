"""A request's hash, by which a stored row is known to answer it.

The hash is that of the query's JSON, so stored outputs depend on every byte of that. A bad request's hash is that of
its error message. Those may be reworded freely: see `jobs/plan.py`.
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

# These releases hashed the following settings even at their defaults, if the user had spelt them out.
RELEASES_WITH_SPELT_DEFAULTS = ("0.1.0", "0.2.0")
_SETTINGS_HASHED_IF_SPELT = ("temperature", "top_p", "effort", "escalate_below", "tap_norm")


def document_digest(text: str) -> str:
    """Return what stands for a document's text in a hash, so that the text is hashed once for all its questions."""
    return hashlib.sha256(text.encode()).hexdigest()


def as_hashed(query: Query, text_digest: str | None) -> Query:
    """Return the query as it is hashed: with its document's digest for the text, and without its images' paths."""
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


def known_hashes(request: Request) -> Iterator[str]:
    """Yield the request's own hash, and then those that an earlier release may have stored for it."""
    yield request.request_hash
    query = request.query
    if not isinstance(query, Query):
        return
    text_digest = None
    if query.document is not None and not query.primitive:  # A typed request's state is hashed as it is.
        text_digest = document_digest(query.document)
    query = as_hashed(query, text_digest)
    for settings in _with_defaults_spelt_out(query.settings):
        yield content_hash(msgspec.structs.replace(query, settings=settings))


def _with_defaults_spelt_out(settings: Settings) -> Iterator[Any]:
    """Yield the settings once for each combination of defaults that a user may have spelt out."""
    values = {name: getattr(settings, name) for name, option in OPTIONS.items() if option.owner is Settings}
    changed = {name for name, value in values.items() if value != OPTIONS[name].default}
    at_default = [name for name in _SETTINGS_HASHED_IF_SPELT if name not in changed]
    for count in range(1, len(at_default) + 1):
        for spelt_out in combinations(at_default, count):
            hashed = {name: value for name, value in values.items() if name in changed or name in spelt_out}
            struct_type = _struct_with_fields(tuple(hashed))
            yield struct_type(**hashed)


@cache
def _struct_with_fields(names: tuple[str, ...]) -> Any:
    """Return a class whose JSON has these keys. A dict would sort them, and Settings would leave out defaults."""
    return msgspec.defstruct(Settings.__name__, names)
