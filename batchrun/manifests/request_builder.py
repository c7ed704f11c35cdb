"""The parser's last step: builds a `Request`, with its hash, from one question's fields and metadata.

A request holds either a query, which is everything that determines the model's answer, or a RowError. Its `origin` is
its location for messages, like "a.csv, line 3".
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from batchrun.core import values
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.kinds import GENERATION, kind_asked_by
from batchrun.core.requests import GOLD, SEEN, Condition, Query, Request
from batchrun.manifests.documents import Document, images_of
from batchrun.manifests.earlier import refuse_as_earlier, with_earlier_defaults, with_todays_spellings
from batchrun.manifests.hashes import as_hashed
from batchrun.manifests.options import spread_options
from batchrun.manifests.queries import build_query
from batchrun.manifests.record import Fields, ParsedQuestion

METADATA_ENCODER = msgspec.json.Encoder(enc_hook=str)
ENCODING_ERRORS = (TypeError, ValueError, OverflowError, RecursionError)
LARGE_METADATA_BYTES = 1000


class HashedDocument(NamedTuple):
    """A record's document, hashed once for all of its questions."""

    content: Document = Document()
    digest: str | None = None
    error: RowError | None = None


NO_DOCUMENT = HashedDocument()


class RequestBuilder:
    """Builds the requests of one record at a time."""

    def __init__(
        self,
        hash_of: Callable[[object], str],
        *,
        defaults: Fields,
        has_task: bool,
        earlier_defaults: bool,
        earlier_rules: bool,
    ) -> None:
        self._hash_of = hash_of
        self._defaults = defaults
        self._has_task = has_task
        # These two select the default settings and the input checks of releases up to 0.3. See `earlier.py`.
        self._earlier_defaults = earlier_defaults
        self._earlier_rules = earlier_rules
        # These two describe the current record. The parser resets them before each record.
        self.folder = Path()  # The record's image paths are relative to this folder.
        self.has_images = False  # `build` sets this when it finds an image in one of the record's chats.

    def build(self, request_id: str, origin: str, asked: ParsedQuestion, document: HashedDocument) -> Request:
        """Return the request for a question about this document. If it is faulty, the request carries the error."""
        fields = asked.fields
        metadata = asked.metadata
        if self._earlier_defaults:
            fields = with_todays_spellings(fields)
        if "choices" in fields and not _is_list_of_texts(fields["choices"]):
            fields, metadata = spread_options(fields, metadata)
        query: Query | RowError | None = asked.error or document.error
        if query is None:
            try:
                task_settings = asked.settings if self._has_task else None
                query = build_query(fields, document.content, self._defaults, task_settings)
                if query.messages:
                    query, metadata = _without_final_message(query, metadata)
                    self._refuse_trailing_assistant_message(query, asked, origin)
                    query = self._with_images(query)
                if self._earlier_rules:
                    refuse_as_earlier(query)
                if self._earlier_defaults:
                    query = with_earlier_defaults(query, self._earlier_rules)
                # `seen` has the digests of the inputs that were used as few-shot examples or to fit a linear probe.
                if "seen" in fields and query.input_digest in fields["seen"]:
                    metadata = metadata | {SEEN: True}
            except RowError as error:
                query = error
        stored_kind = kind_asked_by(fields).stored_as
        return self.request(request_id, asked.id, origin, metadata, query, document, stored_kind)

    def request(
        self,
        request_id: str,
        question_id: str | None,
        origin: str,
        metadata: Fields,
        query: Query | RowError,
        document: HashedDocument = NO_DOCUMENT,
        stored_kind: str = GENERATION,
    ) -> Request:
        """Return the request for a finished query or an error, with its hash and its metadata as JSON.

        `stored_kind` is the value for the `kind` column of the results.
        """
        try:
            metadata_json = METADATA_ENCODER.encode(metadata).decode() if metadata else "{}"
            if isinstance(query, RowError):
                # Hash the message, so that the stored error row is replaced if the record later has a different error.
                request_hash = self._hash_of(query.describe(origin))
            else:
                request_hash = self._hash_of(as_hashed(query, document.digest))
        except ENCODING_ERRORS as error:
            return self.request(request_id, question_id, origin, {}, _not_json(error))
        return Request(request_id, question_id, origin, metadata_json, request_hash, query, stored_kind)

    def with_condition(self, request: Request, condition_of: Callable[[], Condition]) -> Request:
        """Return a valid request with a condition, or with the error that `condition_of` raises.

        The hash covers the condition, so a row is redone whenever its question's `if` might come out differently.
        """
        assert isinstance(request.query, Query)
        try:
            condition = condition_of()
            request_hash = self._hash_of([request.request_hash, condition])
        except ENCODING_ERRORS as error:
            refused = _not_json(error)
        except RowError as error:
            refused = error
        else:
            query = msgspec.structs.replace(request.query, condition=condition)
            return msgspec.structs.replace(request, query=query, request_hash=request_hash)
        request_hash = self._hash_of(refused.describe(request.origin))
        return msgspec.structs.replace(request, query=refused, request_hash=request_hash)

    def _with_images(self, query: Query) -> Query:
        """Return the query with `images` set to the images that its messages refer to, if there are any."""
        messages = query.messages or []
        if not any(values.IMAGES in message for message in messages):
            return query
        self.has_images = True
        if query.settings.window:
            raise RowError(ErrorCode.UNSUPPORTED, "messages", "--window cannot slide over images; leave it out")
        return msgspec.structs.replace(query, images=images_of(messages, self.folder))

    def _refuse_trailing_assistant_message(self, query: Query, asked: ParsedQuestion, origin: str) -> None:
        """Refuse a chat that ends with the assistant, unless a setting says what to do with that message."""
        ends_with_assistant = query.messages and query.messages[-1]["role"] == "assistant"
        if not (ends_with_assistant and query.generates):
            return
        if self._earlier_defaults or self._earlier_rules:
            return
        # An explicit `continue_final_message: false` asks for a new reply after the last one. In `query.settings` it
        # looks the same as the default, so check where the user could have written it.
        setting_sources = (asked.fields, asked.settings, self._defaults)
        is_stated = any("continue_final_message" in source for source in setting_sources)
        if not is_stated and not query.settings.drop_final_message:
            raise Refusal(
                f"{origin}: the chat ends with the assistant's message; give --drop-final-message to answer in its "
                "place and keep it as the gold answer, or --continue-final-message to go on with it"
            )


def encoded_if_large(metadata: Fields) -> str:
    """Return a record's metadata as JSON if it is large enough for its requests to share one copy, otherwise ""."""
    try:
        encoded = METADATA_ENCODER.encode(metadata)
    except ENCODING_ERRORS:
        return ""  # `RequestBuilder.request` will hit the same error, and report it for each request.
    return encoded.decode() if len(encoded) > LARGE_METADATA_BYTES else ""


def _not_json(error: Exception) -> RowError:
    return RowError(ErrorCode.BAD_FIELD, None, f"a value cannot be stored as JSON ({error}); simplify it")


def _is_list_of_texts(value: object) -> bool:
    return type(value) is list and set(map(type, value)) == {str}


def _without_final_message(query: Query, metadata: Fields) -> tuple[Query, Fields]:
    """Move a chat's last message into the metadata as its gold answer, if `drop_final_message` says so."""
    if not query.settings.drop_final_message:
        return query, metadata
    messages = query.messages or []
    if query.settings.continue_final_message or len(messages) == 1:
        raise RowError(ErrorCode.BAD_FIELD, "drop_final_message", "it leaves nothing to continue; remove it")
    shortened = msgspec.structs.replace(query, messages=messages[:-1])
    return shortened, metadata | {GOLD: messages[-1]["content"]}
