"""Turns a record into its requests.

A record is either a request in one of the shapes that we know, or a row of a user's own table, of which a task asks its
questions. Each gives at least one request, if only to carry an error, unless a task leaves it out.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchrun.core.errors import Refusal, RowError
from batchrun.core.kinds import KINDS
from batchrun.core.requests import Query, Request, canonical_json, content_hash
from batchrun.manifests import shapes
from batchrun.manifests.advice import Advice
from batchrun.manifests.columns import Columns, Required
from batchrun.manifests.documents import Document, DocumentLoader, names_files
from batchrun.manifests.extras import adoption
from batchrun.manifests.extras.record import RecordInProgress
from batchrun.manifests.extras.slots import slots_in
from batchrun.manifests.fields import FieldSorter
from batchrun.manifests.hashes import document_digest
from batchrun.manifests.question_lists import (
    QuestionSorter,
    checked_id,
    error_in_question_list,
    use_extras,
    with_question_type,
)
from batchrun.manifests.record import Asked, Fields, Source, Split, folded
from batchrun.manifests.request_builder import NO_DOCUMENT, HashedDocument, RequestBuilder, encoded_if_large
from batchrun.manifests.shapes.context import JobContext
from batchrun.manifests.task_protocol import RunnableTask, TaskSource


class Parsed(msgspec.Struct, gc=False):
    """The requests of one record."""

    requests: list[Request]
    group: Any = None  # The record's value of the field to shard by.
    reads_file: bool = False  # Its requests can change while the manifest does not.
    has_id: bool = False  # Otherwise its requests are named by its position.


@dataclass(frozen=True)
class Reading:
    """All that decides, besides the files, which requests a manifest holds and in which shards."""

    defaults: dict[str, Any] = field(default_factory=dict)  # The request settings that flags give.
    shard_by: str | None = None
    pdf: str = "text"
    columns: Columns | None = None  # Other names for the id and the document, in a manifest of requests.
    hashes: bool = True  # Without them requests can be checked, but not run.
    encoding: str | None = None
    header: str | None = None  # The value of --columns.
    table: str | None = None  # The sheet of a workbook, or the list in a JSON object.
    task: TaskSource | None = None  # From a task file, or from --questions.
    any_columns: bool = False  # No column is required, since the table is only to be looked at.
    earlier_defaults: bool = False  # Release 0.3 or an earlier one began the output, which keeps their defaults.
    # Only such releases have written to the output, and it is only being read. So what they accepted is not refused.
    earlier_rules: bool = False
    model_name: str = ""  # Token ids in a body that names another model are an error.


class _Record(msgspec.Struct, gc=False):
    """What all the requests of a record have in common."""

    id: str
    origin: str  # Its file and line, for messages.
    fields: Fields
    metadata: Fields
    error: RowError | None
    document: HashedDocument


class _LastQuery(NamedTuple):
    """The query that a task's question gave for the latest row that had a document."""

    asked: Asked
    query: Query


class RecordParser:
    """Parses the records of one manifest, in any order."""

    def __init__(self, reading: Reading, warn: Callable[[str], None], needs_ids: bool) -> None:
        """Compile the task, if there is one. With `needs_ids`, a record without an id refuses the run."""
        self._reading = reading
        self.needs_ids = needs_ids
        self.shard_by = folded(reading.shard_by) if reading.shard_by else None
        self._job = JobContext(reading.defaults, reading.model_name, reading.earlier_defaults, reading.earlier_rules)
        self._advice = Advice(warn)
        self._document_loader = DocumentLoader(reading.pdf)
        self._field_sorter = FieldSorter()
        self._question_sorter = QuestionSorter(reading.defaults, reading.earlier_rules, is_of_job=False)
        self._builder = RequestBuilder(
            content_hash if reading.hashes else _check_hashable,
            defaults=reading.defaults,
            has_task=reading.task is not None,
            earlier_defaults=reading.earlier_defaults,
            earlier_rules=reading.earlier_rules,
        )
        self._system_slots = {} if reading.earlier_rules else slots_in([reading.defaults.get("system")])
        self._last_queries: dict[str | None, _LastQuery] = {}  # By question id.

        self.task: RunnableTask | None = None
        self.required: Required = reading.columns.required() if reading.columns else {}
        # Names in the header of a user's own table. None for a table of requests.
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
            return self._without_id(source, line, origin, {}, record)
        task = self.task
        split = self._split_request(record, origin) if task is None else task.rows.split(record, source, origin)
        if split is None:  # The task's `where` leaves the row out.
            return Parsed([])
        fields, metadata, error = split

        has_id = fields.get("id") is not None
        if self.needs_ids and not has_id:
            raise Refusal(f"{origin} has no id; with several manifests, every record needs one")
        try:
            request_id = checked_id(fields.get("id"), position)
        except RowError as id_error:
            return self._without_id(source, line, origin, metadata, id_error)

        builder = self._builder
        builder.folder = source.folder
        builder.has_images = False  # The builder sets it if any of this record's chats has images.
        has_document = "document" in fields or "document_path" in fields
        document = self._load_document(fields, source.folder) if has_document else NO_DOCUMENT
        if task is not None:
            common = _Record(request_id, origin, fields, metadata, error, document)
            requests = self._requests_of_task(task, common, record, source)
        elif "questions" in fields:
            common = _Record(request_id, origin, fields, metadata, error, document)
            requests = self._requests_of_own_questions(common)
        else:
            asked = Asked(None, with_question_type(fields, metadata), {}, metadata, error)
            requests = [builder.build(request_id, origin, asked, document)]

        group = self._group_of(record) if self.shard_by else None
        reads_file = builder.has_images or (has_document and names_files(fields))
        return Parsed(requests, group, reads_file, has_id)

    def shown_columns(self) -> list[str] | None:
        """Return the folded names of the columns that reach the model, or None if that differs from row to row."""
        return None if self.task is None else self.task.rows.shown_columns

    def _without_id(self, source: Source, line: int, origin: str, metadata: Fields, error: RowError) -> Parsed:
        """Return the error row of a record whose id cannot be told. It is named by its file and line."""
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

    # Records that are requests.

    def _split_request(self, record: Fields, origin: str) -> Split:
        """Sort a record of any shape into our fields, its metadata, and what is wrong with it."""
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
        if not metadata:
            return fields, metadata, error

        had_model = "model" in metadata
        error = shapes.claim(fields, metadata, self._job) or error  # It rewrites a record of another tool's shape.
        if "model" in metadata and not had_model:
            self._advice.once("model", origin, "a body's 'model' does not choose the model; --model does")
        suspects = None  # The names in the metadata that may be meant for the model, such as `passage`.
        if not error and not reading.earlier_rules:
            suspects = adoption.suspects_among(tuple(record))
            error = use_extras(RecordInProgress(fields, metadata, reading.defaults, origin), suspects)
        self._advice.on_unused(metadata, suspects.used if suspects else (), fields, origin)
        return fields, metadata, error

    def _requests_of_own_questions(self, record: _Record) -> list[Request]:
        """Return a request for each item of the record's `questions`."""
        list_error = error_in_question_list(record.fields)
        if list_error:
            return [self._builder.request(record.id, None, record.origin, record.metadata, list_error)]
        items = record.fields["questions"]
        # Large metadata is encoded once for all the record's requests, and is then left out of each one's own.
        shared_metadata = encoded_if_large(record.metadata) if len(items) > 1 else ""
        requests = []
        for position, item in enumerate(items, 1):
            if isinstance(item, Asked):  # The record's shape has sorted it already.
                asked = item
                origin = record.origin if asked.id is None else f"{record.origin}, question '{asked.id}'"
            else:
                origin = f"{record.origin}, question {position}"
                asked = self._question_sorter.sort(item, position, origin, record.fields, record.metadata)
            metadata = asked.metadata if shared_metadata else record.metadata | asked.metadata
            whole = Asked(asked.id, record.fields | asked.fields, asked.settings, metadata, record.error or asked.error)
            request = self._builder.build(record.id, origin, whole, record.document)
            request.shared_metadata = shared_metadata
            requests.append(request)
        return requests

    # Rows that a task asks about.

    def _refuse_bad_questions(self, task: RunnableTask) -> None:
        """Ask the task's questions about an empty document, and refuse a fault that would spoil every row."""
        blank_document = HashedDocument(Document(""))
        blank_record = _Record(id="", origin=task.name, fields={}, metadata={}, error=None, document=blank_document)
        question_ids = set()
        for question in task.questions:
            asked = question.trial()
            if asked is None:
                continue
            request = self._request_of_task(blank_record, task.name + question.origin_suffix, asked, asked.metadata)
            if isinstance(request.query, RowError):
                raise Refusal(request.query.describe(request.origin))
            if request.question_id in question_ids:
                raise Refusal(f"{request.origin} repeats the id {request.question_id!r}; ids must be unique")
            question_ids.add(request.question_id)

    def _requests_of_task(self, task: RunnableTask, record: _Record, row: Fields, source: Source) -> list[Request]:
        """Return a request for each of the task's questions."""
        questions = task.questions
        shared_metadata = encoded_if_large(record.metadata) if len(questions) > 1 else ""
        requests = []
        for question in questions:
            asked = question.ask(row, source.notation)
            metadata = asked.metadata if shared_metadata else record.metadata | asked.metadata
            request = self._request_of_task(record, record.origin + question.origin_suffix, asked, metadata)
            request.shared_metadata = shared_metadata
            requests.append(request)
        return requests

    def _request_of_task(self, record: _Record, origin: str, asked: Asked, metadata: Fields) -> Request:
        """Return the request for one question of the task.

        A question is the same for every row, unless a template makes it differ. So its last query is reused where
        only the document's text has changed, which spares the checks of its settings and choices.
        """
        document = record.document
        text = document.content.text
        is_plain_text = text and not (record.error or document.error or document.content.images)
        last = self._last_queries.get(asked.id) if is_plain_text else None
        if last is not None and _is_same_question(asked, last.asked):
            query = msgspec.structs.replace(last.query, document=text)
            stored_kind = KINDS[query.kind].stored_as
            return self._builder.request(record.id, asked.id, origin, metadata, query, document, stored_kind)

        if "question" in asked.fields:
            fields = record.fields | asked.fields
        else:  # A prompt or a chat does not see the document.
            fields = asked.fields
            document = NO_DOCUMENT
        whole = Asked(asked.id, fields, asked.settings, metadata, record.error or asked.error)
        request = self._builder.build(record.id, origin, whole, document)
        if is_plain_text and _depends_on_text_alone(asked) and isinstance(request.query, Query):
            self._last_queries[asked.id] = _LastQuery(asked, request.query)
        return request


def _is_same_question(asked: Asked, earlier: Asked) -> bool:
    if asked.error:
        return False
    return asked is earlier or (asked.settings is earlier.settings and asked.fields == earlier.fields)


def _depends_on_text_alone(asked: Asked) -> bool:
    """Return whether its query differs between rows only in the document, and adds nothing to their metadata."""
    options = asked.fields.get("choices", [])
    has_plain_options = type(options) is list and all(type(option) is str for option in options)
    return has_plain_options and "question" in asked.fields and "seen" not in asked.fields


def _check_hashable(value: object) -> str:
    """Stand in for a hash that nobody needs, but fail where it would."""
    canonical_json(value)
    return ""
