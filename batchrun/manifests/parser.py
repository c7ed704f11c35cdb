"""Turns a record into its requests. Every record gives at least one, if only to carry an error."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchrun import values
from batchrun.errors import ErrorCode, Refusal, RowError
from batchrun.manifests import openai
from batchrun.manifests.columns import Columns
from batchrun.manifests.documents import Document, DocumentLoader, names_files
from batchrun.manifests.fields import FieldSorter
from batchrun.manifests.hashes import as_hashed, document_digest
from batchrun.manifests.queries import QUESTION_TYPES, build_query
from batchrun.manifests.record import Fields, folded
from batchrun.manifests.typed import OTHER_INPUTS, claim_typed_fields
from batchrun.requests import Query, Request, canonical_json, content_hash

_encode = msgspec.json.Encoder(enc_hook=str).encode
_NOT_IN_A_QUESTION = ("document", "document_path", "questions")
_NOT_BESIDE_QUESTIONS = ("question", "prompt", "messages", "prompt_token_ids")


class _Document(NamedTuple):
    """A record's document, hashed once for all of its questions."""

    content: Document = Document()
    digest: str | None = None
    error: RowError | None = None


_NO_DOCUMENT = _Document()


class Source(NamedTuple):
    """The file that a record comes from."""

    name: str
    unit: str
    folder: Path


class Parsed(msgspec.Struct, gc=False):
    requests: list[Request]
    group: Any = None  # The record's value of the field to shard by.
    reads_file: bool = False  # Its requests can change while the manifest does not.


@dataclass(frozen=True)
class Reading:
    """All that decides, besides the files, which requests a manifest holds and in which shards."""

    defaults: dict[str, Any] = field(default_factory=dict)
    shard_by: str | None = None
    pdf: str = "text"
    columns: Columns | None = None
    hashes: bool = True  # Without them requests can be checked, but not run.
    encoding: str | None = None


class RecordParser:
    def __init__(self, reading: Reading, warn: Callable[[str], None], needs_ids: bool, is_stored: bool = True) -> None:
        self._defaults = reading.defaults
        self._warn = warn
        self._shard_by = reading.shard_by and folded(reading.shard_by)
        self._needs_ids = needs_ids
        self._hash = content_hash if reading.hashes else _only_encode
        self._documents = DocumentLoader(reading.pdf, warn)
        self._sorter = FieldSorter(warn)
        self._columns = reading.columns
        self._warned_of_ids, self._warned_of_model = True, False
        if reading.columns and reading.columns.questions:
            self._refuse_bad_questions(reading.columns.questions)
        self._warned_of_ids = not is_stored  # Ids that shift matter only to stored rows.

    def _refuse_bad_questions(self, questions: list[Fields]) -> None:
        requests = self._requests("", "--questions", {"questions": questions}, {}, None, _Document(Document("")))
        for number, request in enumerate(requests):
            if isinstance(request.query, RowError):
                raise Refusal(request.query.describe(request.origin))
            if request.question_id in [each.question_id for each in requests[:number]]:
                raise Refusal(f"{request.origin} repeats the id {request.question_id!r}; ids must be unique")

    def parse(self, source: Source, line: int, position: int, record: Fields | RowError) -> Parsed:
        """`position` counts the records from 1."""
        origin = f"{source.name}, {source.unit} {line}"
        if isinstance(record, RowError):
            return Parsed([self._request(f"!{source.name}:{line}", None, origin, {}, record)])
        fields, metadata, clash = self._sorted(record, origin)
        if self._needs_ids and "id" not in fields:
            raise Refusal(f"{origin} has no id; with several manifests, every record needs one")
        try:
            request_id = self._id(fields.get("id"), position, origin)
        except RowError as error:
            return Parsed([self._request(f"!{source.name}:{line}", None, origin, metadata, error)])
        group = None
        if self._shard_by:
            group = next((value for name, value in record.items() if folded(name) == self._shard_by), None)
        if "document" not in fields and "document_path" not in fields:
            return Parsed(self._requests(request_id, origin, fields, metadata, clash, _NO_DOCUMENT), group)
        requests = self._requests(request_id, origin, fields, metadata, clash, self._document(fields, source.folder))
        return Parsed(requests, group, names_files(fields))

    def _sorted(self, record: Fields, origin: str) -> tuple[Fields, Fields, RowError | None]:
        """As FieldSorter.split, for any of the kinds of record."""
        if columns := self._columns:
            named, passed, rest = columns.split(record)
            if columns.questions:
                return named | {"questions": columns.questions}, passed, columns.missing_document(named)
            fields, metadata, clash = self._sorter.split(rest, origin)
            fields, metadata = fields | named, metadata | passed
        else:
            fields, metadata, clash = self._sorter.split(record, origin)
        if metadata and OTHER_INPUTS.isdisjoint(fields):
            if not openai.is_batch_line(metadata):
                claim_typed_fields(fields, metadata)
                return fields, metadata, clash
            clash = openai.claim_batch_line(fields, metadata, self._defaults) or clash
            if "model" in metadata and not self._warned_of_model:
                self._warned_of_model = True
                self._warn(f"{origin}: a body's 'model' does not choose the model; --model does")
        return fields, metadata, clash

    def _document(self, fields: Fields, folder: Path) -> _Document:
        try:
            content = self._documents.load(fields, folder)
        except RowError as error:
            return _Document(error=error)
        return _Document(content, document_digest(content.text or ""))

    def _requests(
        self,
        request_id: str,
        origin: str,
        fields: Fields,
        metadata: Fields,
        clash: RowError | None,
        document: _Document,
    ) -> list[Request]:
        if "questions" not in fields:
            query = clash or self._query(_with_type(fields, metadata), document)
            return [
                self._request(
                    request_id, None, origin, metadata, query, document, "choices" in fields or "primitive" in fields
                )
            ]
        if refused := _check_questions(fields):
            return [self._request(request_id, None, origin, metadata, refused)]

        requests = []
        for position, item in enumerate(fields["questions"], 1):
            where = f"{origin}, question {position}"
            own, own_metadata, own_clash = self._sorter.split(item if type(item) is dict else {"question": item}, where)
            problem = clash or own_clash or _check_question(own)
            try:
                question_id = self._id(own.get("id"), position, where)
            except RowError as error:
                question_id, problem = f"!{position}", error
            # With --questions, a column called `type` is the user's own.
            typed = own_metadata if self._columns and self._columns.questions else metadata | own_metadata
            own, own_metadata = _with_type(fields | own, typed), metadata | own_metadata
            query = problem or self._query(own, document)
            requests.append(
                self._request(request_id, question_id, where, own_metadata, query, document, "choices" in own)
            )
        return requests

    def _request(
        self,
        request_id: str,
        question_id: str | None,
        origin: str,
        metadata: Fields,
        query: Query | RowError,
        document: _Document = _NO_DOCUMENT,
        has_choices: bool = False,
    ) -> Request:
        try:
            metadata_json = _encode(metadata).decode() if metadata else "{}"
            if isinstance(query, RowError):
                request_hash = self._hash(query.describe(origin))  # So the row is rewritten when its message changes.
            else:
                request_hash = self._hash(as_hashed(query, document.digest))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            refused = RowError(ErrorCode.BAD_FIELD, None, f"a value cannot be stored as JSON ({error}); simplify it")
            return self._request(request_id, question_id, origin, {}, refused)
        kind = "decision" if has_choices else "generation"
        return Request(request_id, question_id, origin, metadata_json, request_hash, query, kind)

    def _id(self, value: Any, position: int, origin: str) -> str:
        if value is None:
            if not self._warned_of_ids:
                self._warned_of_ids = True
                self._warn(
                    f"{origin}: there is no id, so the position is used; inserting one before it will shift the ids"
                )
            return str(position)
        if type(value) is int or (type(value) is str and value):
            return str(value)
        raise RowError(ErrorCode.BAD_ID, "id", values.bad("id", value, "an integer or a string with text").problem)

    def _query(self, fields: Fields, document: _Document) -> Query | RowError:
        try:
            return document.error or build_query(fields, document.content, self._defaults)
        except RowError as error:
            return error


def _with_type(fields: Fields, metadata: Fields) -> Fields:
    """`type` is a common column, so it counts only with one of our values, and stays in the metadata too."""
    for name, value in metadata.items() if "question" in fields else ():
        if (
            type(value) is str
            and folded(name) == "type"
            and (kind := folded(value).replace("-", "_")) in QUESTION_TYPES
        ):
            return fields | {"type": kind}
    return fields


def _check_questions(fields: Fields) -> RowError | None:
    if type(fields["questions"]) is not list or not fields["questions"]:
        problem = values.bad("questions", fields["questions"], "a list of at least one question").problem
        return RowError(ErrorCode.BAD_QUESTIONS, "questions", problem)
    for name in _NOT_BESIDE_QUESTIONS:
        if name in fields:
            return RowError(ErrorCode.BAD_QUESTIONS, name, "it cannot go with 'questions'; keep only one of them")
    return None


def _check_question(fields: Fields) -> RowError | None:
    for name in _NOT_IN_A_QUESTION:
        if name in fields:
            return RowError(ErrorCode.BAD_FIELD, name, "a question cannot have it; move it to a record")
    if "question" not in fields:
        return RowError(ErrorCode.MISSING_FIELD, "question", "nothing is asked; add the question's text as 'question'")
    return None


def _only_encode(value: object) -> str:
    canonical_json(value)  # Fails where a hash would.
    return ""
