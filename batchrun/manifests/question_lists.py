"""Checks a list of plain-text questions: a record's own `questions`, or those of --questions.

To sort a question is to divide its keys into the fields that batchrun reads and the metadata that it passes through.
"""

from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import KINDS, LOGLIKELIHOOD, PERPLEXITY, kind_named_by
from batchrun.manifests.extras import adoption
from batchrun.manifests.extras.record import RecordInProgress
from batchrun.manifests.extras.settings import refuse_task_keys
from batchrun.manifests.fields import FieldSorter
from batchrun.manifests.queries import QUESTION_TYPES
from batchrun.manifests.record import Fields, ParsedQuestion, folded

_MAX_QUESTIONS = 100_000  # This is the limit for one record.
_NOT_IN_A_QUESTION = ("document", "document_path", "questions")
_NOT_BESIDE_QUESTIONS = ("question", "prompt", "messages", "prompt_token_ids")


class QuestionSorter:
    """Splits the keys of a question into batchrun's fields and pass-through metadata."""

    def __init__(self, defaults: Fields, earlier_rules: bool, is_of_job: bool, first_format: float) -> None:
        """Set up a sorter for the questions of --questions if `is_of_job`, and otherwise for those of a record.

        `defaults` holds the settings from command-line flags. `earlier_rules` skips the checks added after release 0.3.
        A question may name the kinds of request that results of the format `first_format` have.
        """
        self._defaults = defaults
        self._earlier_rules = earlier_rules
        self._is_from_questions_flag = is_of_job
        self._first_format = first_format
        self._field_sorter = FieldSorter(first_format)

    def sort(
        self, item: Any, position: int, origin: str, record_fields: Fields, record_metadata: Fields
    ) -> ParsedQuestion:
        """Parse one item of a question list, which is a string or an object. `position` counts the items from 1."""
        item_as_object = item if type(item) is dict else {"question": item}
        fields, metadata, error = self._field_sorter.split(item_as_object)
        error = error or _error_in_question(fields)
        try:
            question_id = checked_id(fields.get("id"), position)
        except RowError as id_error:
            question_id = f"!{position}"  # The error row still needs an id, and "!" marks it as a substitute.
            error = id_error
        take_fields_of_kind(fields, metadata, self._first_format)
        if not error and not self._earlier_rules:
            question = RecordInProgress(fields, metadata, self._defaults, origin)
            if metadata:
                refuse_task_keys(question, self._is_from_questions_flag)
                error = use_extras(question, adoption.suspects_among(tuple(item)), record_fields)
            # A placeholder like {text} is never filled in, so refuse one that names a column of the record.
            if "{" in question.text and not self._is_from_questions_flag:
                adoption.refuse_slots_of_record(question.text, record_metadata, origin)
        fields = with_question_type(fields, record_metadata | metadata, self._first_format)
        return ParsedQuestion(question_id, fields, settings={}, metadata=metadata, error=error)


def use_extras(
    record: RecordInProgress, suspects: adoption.ExtraFields | None, record_fields: Fields | None = None
) -> RowError | None:
    """Move metadata that is meant for the model into the record's fields, and return the RowError if that fails.

    `suspects` names the candidates, such as a `passage` column. If `record` is one item of a question list,
    `record_fields` holds the fields of the enclosing record. Raise Refusal if a candidate is ambiguous, or if the text
    has an unfilled placeholder like {text} that names a key of the metadata.
    """
    try:
        if suspects:
            adoption.use_extras(record, suspects, record_fields)
    except RowError as error:
        return error
    if "{" in record.text:
        adoption.refuse_slots_of_record(record.text, record.metadata, record.origin)
    return None


def checked_id(value: Any, position: int) -> str:
    """Return the id of a record or a question as text. If it has no id, use its position."""
    if value is None:
        return str(position)
    if type(value) is int or (type(value) is str and value):
        return str(value)
    raise RowError(ErrorCode.BAD_ID, "id", values.bad("id", value, "an integer or a string with text").problem)


def with_question_type(fields: Fields, metadata: Fields, first_format: float) -> Fields:
    """Return the fields with the question's type or its kind, if the metadata names one, and with that kind's fields.

    Many datasets have an unrelated `type` column. So it is used only if its value is in QUESTION_TYPES or names a kind
    that results of the format `first_format` have, and even then it also stays in the metadata.
    """
    type_name = _type_in(metadata)
    if type_name in QUESTION_TYPES and "question" in fields:
        return fields | {"type": type_name}
    kind = kind_named_by(type_name, first_format) or fields.get("kind")
    if kind is None:
        return fields
    own_fields = {folded(name): value for name, value in metadata.items() if folded(name) in KINDS[kind].own_fields}
    return own_fields | fields | {"kind": kind}


def take_fields_of_kind(fields: Fields, metadata: Fields, first_format: float) -> None:
    """Move the texts of a request for a likelihood out of its metadata, where they would seem hidden from the model."""
    kind = kind_named_by(_type_in(metadata), first_format) or fields.get("kind")
    if kind not in (LOGLIKELIHOOD, PERPLEXITY):
        return
    field_names = {name: name for name in KINDS[kind].own_fields}
    if kind == PERPLEXITY and fields.keys().isdisjoint(KINDS[kind].inputs):
        field_names["text"] = "document"  # Most corpora call it that.
    for written_name in list(metadata):
        if folded(written_name) in field_names:
            fields[field_names[folded(written_name)]] = metadata.pop(written_name)


def _type_in(metadata: Fields) -> str | None:
    """Return the value of the column `type`, in lower case and with underscores."""
    for name, value in metadata.items():
        if type(value) is str and folded(name) == "type":
            return folded(value).replace("-", "_")
    return None


def error_in_question_list(fields: Fields) -> RowError | None:
    """Return what is wrong with a record's `questions` as a whole, if anything."""
    questions = fields["questions"]
    if type(questions) is not list or not questions:
        problem = values.bad("questions", questions, "a list of at least one question").problem
        return RowError(ErrorCode.BAD_QUESTIONS, "questions", problem)
    if len(questions) > _MAX_QUESTIONS:
        problem = f"there are more than the limit of {_MAX_QUESTIONS:,}; split them among several records"
        return RowError(ErrorCode.BAD_QUESTIONS, "questions", problem)
    for name in _NOT_BESIDE_QUESTIONS:
        if name in fields:
            return RowError(ErrorCode.BAD_QUESTIONS, name, "it cannot go with 'questions'; keep only one of them")
    return None


def _error_in_question(fields: Fields) -> RowError | None:
    for name in _NOT_IN_A_QUESTION:
        if name in fields:
            return RowError(ErrorCode.BAD_FIELD, name, "a question cannot have it; move it to a record")
    if "question" not in fields:
        return RowError(ErrorCode.MISSING_FIELD, "question", "nothing is asked; add the question's text as 'question'")
    return None
