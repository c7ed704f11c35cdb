"""Turns a record into its requests. Each gives at least one, if only to carry an error, unless a task leaves it out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchrun.core import values
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.requests import GOLD, SEEN, Query, Request, canonical_json, content_hash
from batchrun.manifests import shapes
from batchrun.manifests.advice import Advice
from batchrun.manifests.columns import Columns, Required
from batchrun.manifests.documents import Document, DocumentLoader, images_of, names_files
from batchrun.manifests.earlier import refuse_as_earlier, with_earlier_defaults
from batchrun.manifests.extras import adoption
from batchrun.manifests.extras.record import Draft
from batchrun.manifests.extras.settings import refuse_task_keys
from batchrun.manifests.extras.slots import slots_in
from batchrun.manifests.fields import FieldSorter
from batchrun.manifests.hashes import as_first_worded, as_hashed, document_digest
from batchrun.manifests.options import spread_options
from batchrun.manifests.queries import QUESTION_TYPES, build_query
from batchrun.manifests.record import Asked, Fields, Source, Split, folded
from batchrun.manifests.shapes.context import JobContext

_encode = msgspec.json.Encoder(enc_hook=str).encode
_MOST_QUESTIONS = 100_000  # Of one record.
_LARGE_METADATA = 1000  # In bytes.
_OF_A_ROW = {"id", "document", "document_path", "questions"}
_NOT_IN_A_QUESTION = ("document", "document_path", "questions")
_NOT_BESIDE_QUESTIONS = ("question", "prompt", "messages", "prompt_token_ids")


class _Document(NamedTuple):
    """A record's document, hashed once for all of its questions."""

    content: Document = Document()
    digest: str | None = None
    error: RowError | None = None


_NO_DOCUMENT = _Document()


class Parsed(msgspec.Struct, gc=False):
    requests: list[Request]
    group: Any = None  # The record's value of the field to shard by.
    reads_file: bool = False  # Its requests can change while the manifest does not.
    has_id: bool = False  # Otherwise its requests are named by its position.


@dataclass(frozen=True)
class Reading:
    """All that decides, besides the files, which requests a manifest holds and in which shards."""

    defaults: dict[str, Any] = field(default_factory=dict)
    shard_by: str | None = None
    pdf: str = "text"
    columns: Columns | None = None
    hashes: bool = True  # Without them requests can be checked, but not run.
    encoding: str | None = None
    header: str | None = None
    table: str | None = None
    task: Fields | None = None
    attached: dict[str, Fields] = field(default_factory=dict)  # By question: what the files that the task names hold.
    any_columns: bool = False  # The table is only to be looked at.
    earlier_defaults: bool = False  # Release 0.3 or an earlier one began the output, which keeps their defaults.
    # Only such releases have written to the output, and it is only being read. So what they accepted is not refused.
    earlier_rules: bool = False
    model_name: str = ""  # Token ids in a body that names another model are an error.


class RecordParser:
    def __init__(self, reading: Reading, warn: Callable[[str], None], needs_ids: bool) -> None:
        self._defaults = reading.defaults
        self._earlier_defaults = reading.earlier_defaults
        self._earlier_rules = reading.earlier_rules
        self._job = JobContext(reading.defaults, reading.model_name, reading.earlier_defaults, reading.earlier_rules)
        self._shard_by = reading.shard_by and folded(reading.shard_by)
        self._needs_ids = needs_ids
        self._hash = content_hash if reading.hashes else _only_encode
        self._documents = DocumentLoader(reading.pdf)
        self._sorter = FieldSorter()
        self._columns, self._advice, self._task = reading.columns, Advice(warn), None
        self.required: Required = reading.columns.required if reading.columns else {}
        # Names in the header of a user's own table. None for a table of requests.
        self.sought: set[str] | None = set() if reading.any_columns else None
        self._given: dict[int, Asked] = {}  # Those of --questions, by their positions.
        self._latest: dict[str | None, tuple[Asked, bool, Query]] = {}  # By question id: with whether it had a text.
        self._folder, self._has_images = Path(), False  # Of the record at hand: whether a message of it has any.
        self._slots = {} if reading.earlier_rules else _slots_of_job(reading)
        if reading.task:
            from batchrun.tasks.rows import TaskRows  # Imports jinja2.

            self._task = TaskRows(reading.task, reading.defaults, reading.attached, self._advice, reading.earlier_rules)
            self.required = {(name,): f"mend the task's '{key}'" for key, name in self._task.needed_columns()}
            self.sought = {name for (name,) in self.required}
            self._refuse_bad_questions("the task", [x for each in self._task.questions if (x := each.trial())])
        elif reading.columns and reading.columns.questions:
            self.sought = set(list(self.required)[-1])
            self._refuse_bad_questions("--questions", reading.columns.questions)
        self._given.clear()

    def _refuse_bad_questions(self, origin: str, questions: list[Any]) -> None:
        requests = (
            self._requests("", origin, {"questions": questions}, {}, None, _Document(Document(""))) if questions else []
        )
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
        if (split := self._task.split(record, source, origin) if self._task else self._sorted(record, origin)) is None:
            return Parsed([])
        fields, metadata, clash = split
        if self._needs_ids and fields.get("id") is None:
            raise Refusal(f"{origin} has no id; with several manifests, every record needs one")
        try:
            request_id = self._id(fields.get("id"), position)
        except RowError as error:
            return Parsed([self._request(f"!{source.name}:{line}", None, origin, metadata, error)])
        group = None
        if self._shard_by:
            group = next((value for name, value in record.items() if folded(name) == self._shard_by), None)
        self._folder, self._has_images = source.folder, False
        has_document = "document" in fields or "document_path" in fields
        document = self._document(fields, source.folder) if has_document else _NO_DOCUMENT
        requests = self._requests(request_id, origin, fields, metadata, clash, document)
        reads_file = self._has_images or (has_document and names_files(fields))
        return Parsed(requests, group, reads_file, has_id=fields.get("id") is not None)

    def _sorted(self, record: Fields, origin: str) -> Split:
        """As FieldSorter.split, for any of the shapes of record."""
        if self._slots:
            adoption.refuse_slots_of_job(self._slots, record, origin)
        if columns := self._columns:
            named, passed, rest = columns.split(record)
            if columns.questions:
                self._advice.on_unused(passed, (columns.document_field or "").lower().split("."), named, origin)
                return named | {"questions": columns.questions}, passed, columns.missing_document(named)
            fields, metadata, clash = self._sorter.split(rest)
            fields, metadata = fields | named, metadata | passed
        else:
            fields, metadata, clash = self._sorter.split(record)
        if metadata:
            had_model = "model" in metadata
            clash = shapes.claim(fields, metadata, self._job) or clash
            if "model" in metadata and not had_model:
                self._advice.once("model", origin, "a body's 'model' does not choose the model; --model does")
            suspects = None
            if not clash and not self._earlier_rules:
                suspects = adoption.suspects_among(tuple(record))
                clash = self._use_extras(Draft(fields, metadata, self._defaults, origin), suspects)
            self._advice.on_unused(metadata, suspects.used if suspects else (), fields, origin)
        return fields, metadata, clash

    def _use_extras(
        self, draft: Draft, suspects: adoption.Suspects | None, of_record: Fields | None = None
    ) -> RowError | None:
        """Use what the metadata has for the model, and return the error if its value is bad."""
        try:
            if suspects:
                adoption.use_extras(draft, suspects, of_record)
        except RowError as error:
            return error
        if "{" in draft.text:
            adoption.refuse_slots_of_record(draft.text, draft.metadata, draft.origin)
        return None

    def shown_columns(self) -> list[str] | None:
        """Return the folded names of the columns that reach the model, or None if that differs from row to row."""
        if self._task:
            needed = self._task.needed_columns()
            return sorted({name for key, name in needed if key not in ("id", "where", "gold")})
        if self._columns and self._columns.questions:
            return sorted(self.sought or ())
        return None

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
            return [
                self._asked(
                    request_id, origin, Asked(None, _with_type(fields, metadata), {}, metadata, clash), document
                )
            ]
        if refused := _check_questions(fields):
            return [self._request(request_id, None, origin, metadata, refused)]

        is_given = self._columns is not None and fields["questions"] is self._columns.questions
        # The job's own questions are the same for every row, unless a template makes them differ.
        may_repeat = (is_given or self._task) and not (clash or document.error or document.content.images)
        may_repeat = may_repeat and fields.keys() <= _OF_A_ROW
        shared, requests = _encoded_if_large(metadata) if len(fields["questions"]) > 1 else "", []
        for position, item in enumerate(fields["questions"], 1):
            if isinstance(item, Asked):
                where = origin if item.id is None else f"{origin}, question '{item.id}'"
            else:
                where = f"{origin}, question {position}"
                item = self._given.get(position) or self._sorted_question(item, position, fields, metadata, where)
                if is_given:
                    self._given[position] = item
            own_metadata = item.metadata if shared else metadata | item.metadata
            if may_repeat and (query := self._as_last_time(item, document)):
                request = self._request(request_id, item.id, where, own_metadata, query, document, bool(query.choices))
            else:
                is_about_document = "question" in item.fields or not self._task
                own_fields = fields | item.fields if is_about_document else item.fields
                own = Asked(item.id, own_fields, item.settings, own_metadata, clash or item.error)
                request = self._asked(request_id, where, own, document if is_about_document else _NO_DOCUMENT)
                if may_repeat and _depends_on_text_alone(item) and isinstance(request.query, Query):
                    self._latest[item.id] = item, bool(document.content.text), request.query
            request.shared_metadata = shared
            requests.append(request)
        return requests

    def _as_last_time(self, asked: Asked, document: _Document) -> Query | None:
        """The query that the same question last gave, about this document."""
        if (latest := self._latest.get(asked.id)) is None or not (latest[1] and document.content.text):
            return None
        is_same = asked is latest[0] or (asked.settings is latest[0].settings and asked.fields == latest[0].fields)
        return (
            msgspec.structs.replace(latest[2], document=document.content.text) if is_same and not asked.error else None
        )

    def _sorted_question(
        self, item: Any, position: int, record_fields: Fields, of_record: Fields, origin: str
    ) -> Asked:
        fields, metadata, clash = self._sorter.split(item if type(item) is dict else {"question": item})
        problem = clash or _check_question(fields)
        try:
            question_id = self._id(fields.get("id"), position)
        except RowError as error:
            question_id, problem = f"!{position}", error
        is_of_job = bool(self._columns and self._columns.questions)
        if not problem and not self._earlier_rules:
            draft = Draft(fields, metadata, self._defaults, origin)
            if metadata:
                refuse_task_keys(draft, is_of_job)
                # With --questions there is always a document.
                beside = {"document": ""} if is_of_job else record_fields
                problem = self._use_extras(draft, adoption.suspects_among(tuple(item)), beside)
            if "{" in draft.text and not is_of_job:
                adoption.refuse_slots_of_record(draft.text, of_record, origin)
        # With --questions, a column called `type` is the user's own.
        typed = metadata if is_of_job else of_record | metadata
        return Asked(question_id, _with_type(fields, typed), {}, metadata, problem)

    def _asked(self, request_id: str, origin: str, asked: Asked, document: _Document) -> Request:
        question_id, fields, settings, metadata, error = asked
        if "choices" in fields and (type(given := fields["choices"]) is not list or {*map(type, given)} != {str}):
            fields, metadata = spread_options(fields, metadata)
        try:
            query = (
                error
                or document.error
                or build_query(fields, document.content, self._defaults, settings if self._task else None)
            )
            if isinstance(query, Query) and query.messages:
                query, metadata = self._with_final_message(query, metadata)
                self._refuse_final_reply(query, asked, origin)
                query = self._with_images(query)
            if isinstance(query, Query) and self._earlier_rules:
                refuse_as_earlier(query)
            if isinstance(query, Query) and self._earlier_defaults:
                query = with_earlier_defaults(query, self._earlier_rules)
            if "seen" in fields and isinstance(query, Query) and query.input_digest in fields["seen"]:
                metadata = metadata | {SEEN: True}
        except RowError as refused:
            query = refused
        is_decision = "choices" in fields or "primitive" in fields
        return self._request(request_id, question_id, origin, metadata, query, document, is_decision)

    def _with_images(self, query: Query) -> Query:
        if not any(values.IMAGES in message for message in query.messages or []):
            return query
        self._has_images = True
        if query.settings.window:
            raise RowError(ErrorCode.UNSUPPORTED, "messages", "--window cannot slide over images; leave it out")
        return msgspec.structs.replace(query, images=images_of(query.messages or [], self._folder))

    def _with_final_message(self, query: Query, metadata: Fields) -> tuple[Query, Fields]:
        messages, settings = query.messages or [], query.settings
        if settings.drop_final_message:
            if settings.continue_final_message or len(messages) == 1:
                raise RowError(ErrorCode.BAD_FIELD, "drop_final_message", "it leaves nothing to continue; remove it")
            return msgspec.structs.replace(query, messages=messages[:-1]), metadata | {GOLD: messages[-1]["content"]}
        return query, metadata

    def _refuse_final_reply(self, query: Query, asked: Asked, origin: str) -> None:
        """Refuse a chat that ends with the assistant, unless a setting says what to do with that message."""
        if not query.messages or query.messages[-1]["role"] != "assistant":
            return
        if self._earlier_defaults or self._earlier_rules:
            return
        # Where it is false in so many words, the user asks for another reply.
        is_stated = any("continue_final_message" in given for given in (asked.fields, asked.settings, self._defaults))
        if not is_stated and not query.settings.drop_final_message:
            raise Refusal(
                f"{origin}: the chat ends with the assistant's message; give --drop-final-message to answer in its "
                "place and keep it as the gold answer, or --continue-final-message to go on with it"
            )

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
                request_hash = self._hash(as_first_worded(query.describe(origin)))  # Another fault rewrites the row.
            else:
                request_hash = self._hash(as_hashed(query, document.digest))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            refused = RowError(ErrorCode.BAD_FIELD, None, f"a value cannot be stored as JSON ({error}); simplify it")
            return self._request(request_id, question_id, origin, {}, refused)
        kind = "decision" if has_choices else "generation"
        return Request(request_id, question_id, origin, metadata_json, request_hash, query, kind)

    def _id(self, value: Any, position: int) -> str:
        if value is None:
            return str(position)
        if type(value) is int or (type(value) is str and value):
            return str(value)
        raise RowError(ErrorCode.BAD_ID, "id", values.bad("id", value, "an integer or a string with text").problem)


def _slots_of_job(reading: Reading) -> dict[str, str]:
    """Return what --questions and --system have in braces."""
    questions = reading.columns.questions if reading.columns else None
    texts = [question.get(key) for question in questions or () for key in ("question", "system")]
    return slots_in([*texts, reading.defaults.get("system")])


def _encoded_if_large(metadata: Fields) -> str:
    try:
        encoded = _encode(metadata)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return ""  # Each request will say so.
    return encoded.decode() if len(encoded) > _LARGE_METADATA else ""


def _depends_on_text_alone(asked: Asked) -> bool:
    """Whether its query differs between rows only in the document, and adds nothing to their metadata."""
    options = asked.fields.get("choices", [])
    is_plain = type(options) is list and all(type(each) is str for each in options)
    return is_plain and "question" in asked.fields and "seen" not in asked.fields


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
    if len(fields["questions"]) > _MOST_QUESTIONS:
        problem = f"there are more than the limit of {_MOST_QUESTIONS:,}; split them among several records"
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
