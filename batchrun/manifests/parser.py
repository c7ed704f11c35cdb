"""Turns a record into its requests.

A record is one table row or one JSON object. It is either a ready-made request, in batchrun's format or another tool's
(see `shapes/`), or a row of a user's own table, about which a task asks its questions. A record is split into `fields`,
which batchrun reads, and `metadata`, which is copied to the results.

A bad record still gives a request, which carries the RowError and becomes an error row in the results. Only a record
that the task filters out gives none. A Refusal, in contrast, stops the whole run.

A folded name is one that is trimmed and in lower case. An origin is a location for messages, like "a.csv, line 3".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.kinds import KINDS
from batchrun.core.requests import Query, Request, canonical_json, content_hash
from batchrun.manifests import shapes
from batchrun.manifests.advice import Advice
from batchrun.manifests.columns import Columns, Required
from batchrun.manifests.documents import Document, DocumentLoader, refers_to_files
from batchrun.manifests.extras import adoption
from batchrun.manifests.extras.record import RecordInProgress
from batchrun.manifests.extras.slots import slots_in
from batchrun.manifests.fields import FieldSorter
from batchrun.manifests.hashes import document_digest
from batchrun.manifests.question_lists import (
    QuestionSorter,
    checked_id,
    error_in_question_list,
    take_fields_of_kind,
    use_extras,
    with_question_type,
)
from batchrun.manifests.record import Fields, ParsedQuestion, Source, Split, folded
from batchrun.manifests.request_builder import NO_DOCUMENT, HashedDocument, RequestBuilder, encoded_if_large
from batchrun.manifests.shapes.context import JobContext
from batchrun.manifests.task_protocol import RunnableTask, TaskSource

_TRIMMED_CONTINUATION = (
    "a table's cells are trimmed, and a space before a continuation changes its likelihood; write JSON Lines, or a "
    "task whose continuation is a template such as ' {{ answer }}'"
)


class Parsed(msgspec.Struct, gc=False):
    """The requests of one record."""

    requests: list[Request]
    group: Any = None  # The record's value in the column that --shard-by names.
    reads_file: bool = False  # The record refers to a file, so its requests can change while the manifest does not.
    has_id: bool = False  # If this is false, the record's position in the manifest serves as its id.


@dataclass(frozen=True)
class ParseOptions:
    """The options for reading a manifest. Together with its files, they determine its requests and their shards."""

    defaults: dict[str, Any] = field(default_factory=dict)  # The request settings from command-line flags.
    shard_by: str | None = None
    pdf: str = "text"  # The value of --pdf, which says how PDF documents are read.
    columns: Columns | None = None  # The --id-field and --document-field options, for a manifest of requests.
    hashes: bool = True  # Whether to hash the requests. Without hashes they can be checked, but not run.
    encoding: str | None = None
    header: str | None = None  # The value of --columns: comma-separated names for a file without a header row.
    table: str | None = None  # The name of the sheet to read in a workbook, or of the list to read in a JSON object.
    task: TaskSource | None = None  # The task comes from a task file, or from --questions.
    any_columns: bool = False  # Accept a table with any columns, because it is only being inspected and not run.
    # Use the default settings of releases up to 0.3, because one of them created the output folder.
    earlier_defaults: bool = False
    # Use the laxer input checks of releases up to 0.3. This is set when only those releases have written to the output
    # folder and the command only reads it, so that a manifest which they accepted is not refused now.
    earlier_rules: bool = False
    model_name: str = ""  # The job's model. An OpenAI request that has token ids and names another model is an error.
    # The format in which the output was begun. A `type` that names a later kind of request is the user's own data.
    first_format: float = math.inf


class _SharedParts(msgspec.Struct, gc=False):
    """What all the requests of a record have in common."""

    id: str
    origin: str  # The record's file and line, for messages.
    fields: Fields
    metadata: Fields
    error: RowError | None
    document: HashedDocument


class _LastQuery(NamedTuple):
    """A cached query for one of a task's questions, which later rows can reuse with their own document text."""

    asked: ParsedQuestion
    query: Query


class RecordParser:
    """Parses the records of one manifest, in any order."""

    def __init__(self, reading: ParseOptions, warn: Callable[[str], None], needs_ids: bool) -> None:
        """Compile the task, if there is one. With `needs_ids`, a record without an id raises Refusal."""
        self._reading = reading
        self.needs_ids = needs_ids
        self.shard_by = folded(reading.shard_by) if reading.shard_by else None
        self._job = JobContext(
            reading.defaults,
            reading.model_name,
            reading.earlier_defaults,
            reading.earlier_rules,
            reading.first_format,
        )
        self._advice = Advice(warn)
        self._document_loader = DocumentLoader(reading.pdf)
        self._field_sorter = FieldSorter(reading.first_format)
        self._question_sorter = QuestionSorter(
            reading.defaults, reading.earlier_rules, is_of_job=False, first_format=reading.first_format
        )
        self._builder = RequestBuilder(
            content_hash if reading.hashes else _check_hashable,
            defaults=reading.defaults,
            has_task=reading.task is not None,
            earlier_defaults=reading.earlier_defaults,
            earlier_rules=reading.earlier_rules,
        )
        # Slots are names in braces, like {text}. Nothing fills them in, so one that matches a column is refused.
        self._system_slots = {} if reading.earlier_rules else slots_in([reading.defaults.get("system")])
        self._last_queries: dict[str | None, _LastQuery] = {}  # The keys are question ids.

        self.task: RunnableTask | None = None
        # These are the columns that the manifest must have, each with the advice to show if it is missing.
        self.required: Required = reading.columns.required() if reading.columns else {}
        # The header row of a user's own table is found by these column names, or by its width if the set is empty.
        # None means that the table holds requests.
        self.sought: set[str] | None = set() if reading.any_columns else None
        if reading.task is not None:
            self.task = reading.task.compile(reading.defaults, self._advice, reading.earlier_rules)
            self.required = self.task.rows.required
            self.sought = self.task.rows.sought
            self._refuse_bad_questions(self.task)

    def parse(self, source: Source, line: int, position: int, record: Fields | RowError) -> Parsed:
        """Return the record's requests. `position` counts the records of the whole manifest from 1."""
        origin = f"{source.name}, {source.unit} {line}"
        if isinstance(record, RowError):
            return self._error_without_id(source, line, origin, {}, record)
        task = self.task
        split = self._split_request(record, origin) if task is None else task.rows.split(record, source, origin)
        if split is None:  # The task's `where` filter excludes the row.
            return Parsed([])
        fields, metadata, error = split
        if task is None and source.trims_cells and "continuation" in fields:
            error = error or RowError(ErrorCode.BAD_FIELD, "continuation", _TRIMMED_CONTINUATION)

        has_id = fields.get("id") is not None
        if self.needs_ids and not has_id:
            raise Refusal(f"{origin} has no id; with several manifests, every record needs one")
        try:
            request_id = checked_id(fields.get("id"), position)
        except RowError as id_error:
            return self._error_without_id(source, line, origin, metadata, id_error)

        builder = self._builder
        builder.folder = source.folder
        builder.has_images = False  # The builder sets it if any of this record's chats has images.
        has_document = "document" in fields or "document_path" in fields
        document = self._load_document(fields, source.folder) if has_document else NO_DOCUMENT
        if task is not None:
            common = _SharedParts(request_id, origin, fields, metadata, error, document)
            requests = self._requests_of_task(task, common, record, source)
        elif "questions" in fields:
            common = _SharedParts(request_id, origin, fields, metadata, error, document)
            requests = self._requests_of_own_questions(common)
        else:
            typed_fields = with_question_type(fields, metadata, self._reading.first_format)
            asked = ParsedQuestion(None, typed_fields, {}, metadata, error)
            requests = [builder.build(request_id, origin, asked, document)]

        group = self._group_of(record) if self.shard_by else None
        reads_file = builder.has_images or (has_document and refers_to_files(fields))
        return Parsed(requests, group, reads_file, has_id)

    def shown_columns(self) -> list[str] | None:
        """Return the folded names of the columns that the model sees. Without a task they vary by row: return None."""
        return None if self.task is None else self.task.rows.shown_columns

    def _error_without_id(self, source: Source, line: int, origin: str, metadata: Fields, error: RowError) -> Parsed:
        """Return the error request for a record that has no usable id. It gets an id like "!a.csv:3" instead."""
        return Parsed([self._builder.request(f"!{source.name}:{line}", None, origin, metadata, error)])

    def _group_of(self, record: Fields) -> Any:
        """Return the record's value in the column that --shard-by names, or None."""
        return next((value for name, value in record.items() if folded(name) == self.shard_by), None)

    def _load_document(self, fields: Fields, folder: Path) -> HashedDocument:
        try:
            content = self._document_loader.load(fields, folder)
        except RowError as error:
            return HashedDocument(error=error)
        return HashedDocument(content, document_digest(content.text or ""))

    # Parsing of records that are ready-made requests.

    def _split_request(self, record: Fields, origin: str) -> Split:
        """Split a request in any supported format into batchrun's fields, its metadata and its error, if any."""
        reading = self._reading
        if self._system_slots:
            adoption.refuse_slots_of_job(self._system_slots, record, origin)
        if reading.columns:
            cells = reading.columns.split(record)
            fields, metadata, error = self._field_sorter.split(cells.rest)
            fields = fields | cells.named
            metadata = metadata | cells.passed
        else:
            fields, metadata, error = self._field_sorter.split(record)
        if not metadata:  # batchrun knows every key, so there is nothing to convert or to warn about.
            return fields, metadata, error

        had_model = "model" in metadata
        # If the record is in another tool's format, this converts `fields` and `metadata` in place.
        error = shapes.claim(fields, metadata, self._job) or error
        if "model" in metadata and not had_model:  # The conversion found it in the body of an API request.
            self._advice.once("model", origin, "a body's 'model' does not choose the model; --model does")
        if "questions" not in fields:
            take_fields_of_kind(fields, metadata, reading.first_format)
        if "continuation" in metadata and not error:
            advice = "'continuation' is not scored beside a prompt; if it should be, add the type loglikelihood"
            self._advice.once("continuation", origin, advice)
        suspects = None  # Suspects are metadata keys that may be meant for the model, such as `passage`.
        if not error and not reading.earlier_rules:
            suspects = adoption.suspects_among(tuple(record))
            error = use_extras(RecordInProgress(fields, metadata, reading.defaults, origin), suspects)
        self._advice.on_unused(metadata, suspects.used if suspects else (), fields, origin)
        return fields, metadata, error

    def _requests_of_own_questions(self, record: _SharedParts) -> list[Request]:
        """Return a request for each item of the record's `questions`."""
        list_error = error_in_question_list(record.fields)
        if list_error:
            return [self._builder.request(record.id, None, record.origin, record.metadata, list_error)]
        items = record.fields["questions"]
        # Large metadata is encoded once for all the record's requests, and is left out of their own metadata.
        shared_metadata = encoded_if_large(record.metadata) if len(items) > 1 else ""
        requests = []
        for position, item in enumerate(items, 1):
            if isinstance(item, ParsedQuestion):  # `shapes.claim` has already converted this question.
                asked = item
                origin = record.origin if asked.id is None else f"{record.origin}, question '{asked.id}'"
            else:
                origin = f"{record.origin}, question {position}"
                asked = self._question_sorter.sort(item, position, origin, record.fields, record.metadata)
            metadata = asked.metadata if shared_metadata else record.metadata | asked.metadata
            fields = record.fields | asked.fields
            merged = ParsedQuestion(asked.id, fields, asked.settings, metadata, record.error or asked.error)
            request = self._builder.build(record.id, origin, merged, record.document)
            request.shared_metadata = shared_metadata
            requests.append(request)
        return requests

    # Parsing of table rows that a task asks questions about.

    def _refuse_bad_questions(self, task: RunnableTask) -> None:
        """Try the task's questions on a dummy document, and raise Refusal for an error that every row would have."""
        blank_document = HashedDocument(Document("?"))
        blank_record = _SharedParts(
            id="", origin=task.name, fields={"document": "?"}, metadata={}, error=None, document=blank_document
        )
        question_ids = set()
        for question in task.questions:
            asked = question.dummy_question()
            if asked is None:
                continue
            request = self._request_of_task(blank_record, task.name + question.origin_suffix, asked, asked.metadata)
            if isinstance(request.query, RowError):
                raise Refusal(request.query.describe(request.origin))
            if request.question_id in question_ids:
                raise Refusal(f"{request.origin} repeats the id {request.question_id!r}; ids must be unique")
            question_ids.add(request.question_id)

    def _requests_of_task(self, task: RunnableTask, record: _SharedParts, row: Fields, source: Source) -> list[Request]:
        """Return a request for each of the task's questions."""
        questions = task.questions
        shared_metadata = encoded_if_large(record.metadata) if len(questions) > 1 else ""
        requests: list[Request] = []
        for question in questions:
            asked = question.ask(row, source.notation)
            metadata = asked.metadata if shared_metadata else record.metadata | asked.metadata
            request = self._request_of_task(record, record.origin + question.origin_suffix, asked, metadata)
            if question.condition and isinstance(request.query, Query):
                condition_of = partial(question.condition.of_row, row, source.notation, requests)
                request = self._builder.with_condition(request, condition_of)
            request.shared_metadata = shared_metadata
            requests.append(request)
        return requests

    def _request_of_task(self, record: _SharedParts, origin: str, asked: ParsedQuestion, metadata: Fields) -> Request:
        """Return the request for one question of the task.

        A question is the same for every row, unless it uses a template. So if only the document's text has changed,
        the question's previous query is reused, which avoids validating its settings and choices again.
        """
        document = record.document
        text = document.content.text
        has_error = record.error or document.error
        is_plain_text = text and not has_error and not document.content.images
        last = self._last_queries.get(asked.id) if is_plain_text else None
        if last is not None and _is_same_question(asked, last.asked):
            query = msgspec.structs.replace(last.query, document=text)
            stored_kind = KINDS[query.kind].stored_as
            return self._builder.request(record.id, asked.id, origin, metadata, query, document, stored_kind)

        if _is_about_document(asked):
            fields = record.fields | asked.fields
        else:  # The task gives a complete prompt or chat, to which the document is not added.
            fields = asked.fields
            document = NO_DOCUMENT
        merged = ParsedQuestion(asked.id, fields, asked.settings, metadata, record.error or asked.error)
        request = self._builder.build(record.id, origin, merged, document)
        if is_plain_text and _is_query_reusable(asked) and isinstance(request.query, Query):
            self._last_queries[asked.id] = _LastQuery(asked, request.query)
        return request


def _is_about_document(asked: ParsedQuestion) -> bool:
    """Return whether a task's question shows the model the row's document, rather than a prompt or a chat."""
    return not asked.error and asked.fields.keys().isdisjoint(("prompt", "messages", "context"))


def _is_same_question(asked: ParsedQuestion, earlier: ParsedQuestion) -> bool:
    if asked.error:
        return False
    return asked is earlier or (asked.settings is earlier.settings and asked.fields == earlier.fields)


def _is_query_reusable(asked: ParsedQuestion) -> bool:
    """Return whether this question's query can be reused for another row by replacing only the document's text.

    Reuse skips `RequestBuilder.build`, so it is wrong where that adds to a row's metadata. It may do so for choices
    that are not a plain list of strings, and for `seen`, which marks rows used as few-shot examples or to fit a probe.
    """
    options = asked.fields.get("choices", [])
    has_plain_options = type(options) is list and all(type(option) is str for option in options)
    return has_plain_options and _is_about_document(asked) and "seen" not in asked.fields


def _check_hashable(value: object) -> str:
    """Replace `content_hash` when hashes are off: return "", but still raise if the value cannot be encoded as JSON."""
    canonical_json(value)
    return ""
