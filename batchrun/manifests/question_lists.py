"""Checks a list of plain-text questions: a record's own `questions`, or those of --questions.

To sort a question is to divide its keys into the fields that batchrun reads and the metadata that it passes through.
"""

from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.extras import adoption
from batchrun.manifests.extras.record import RecordInProgress
from batchrun.manifests.extras.settings import refuse_task_keys
from batchrun.manifests.fields import FieldSorter
from batchrun.manifests.queries import QUESTION_TYPES
from batchrun.manifests.record import Asked, Fields, folded

_MAX_QUESTIONS = 100_000  # Of one record.
_NOT_IN_A_QUESTION = ("document", "document_path", "questions")
_NOT_BESIDE_QUESTIONS = ("question", "prompt", "messages", "prompt_token_ids")


class QuestionSorter:
    """Sorts the keys of a question into our fields and its metadata."""

    def __init__(self, defaults: Fields, earlier_rules: bool, is_of_job: bool) -> None:
        """`is_of_job` says that the questions come from --questions, and not from a record."""
        self._defaults = defaults
        self._earlier_rules = earlier_rules
        self._is_of_job = is_of_job
        self._field_sorter = FieldSorter()

    def sort(self, item: Any, position: int, origin: str, record_fields: Fields, record_metadata: Fields) -> Asked:
        """Return the question at this position, counted from 1, of a record with these fields and metadata."""
        written = item if type(item) is dict else {"question": item}
        fields, metadata, error = self._field_sorter.split(written)
        error = error or _error_in_question(fields)
        try:
            question_id = checked_id(fields.get("id"), position)
        except RowError as id_error:
            question_id = f"!{position}"
            error = id_error
        if not error and not self._earlier_rules:
            question = RecordInProgress(fields, metadata, self._defaults, origin)
            if metadata:
                refuse_task_keys(question, self._is_of_job)
                error = use_extras(question, adoption.suspects_among(tuple(item)), record_fields)
            if "{" in question.text and not self._is_of_job:
                adoption.refuse_slots_of_record(question.text, record_metadata, origin)
        fields = with_question_type(fields, record_metadata | metadata)
        return Asked(question_id, fields, settings={}, metadata=metadata, error=error)


def use_extras(
    record: RecordInProgress, suspects: adoption.ExtraFields | None, record_fields: Fields | None = None
) -> RowError | None:
    """Use the `suspects`, which are fields of the metadata that may be meant for the model. Return any error in them.

    If `record` is one of a record's questions, `record_fields` has the fields of the record that holds it.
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
    """Return the id of a record or a question as text. Its position stands in if it has none."""
    if value is None:
        return str(position)
    if type(value) is int or (type(value) is str and value):
        return str(value)
    raise RowError(ErrorCode.BAD_ID, "id", values.bad("id", value, "an integer or a string with text").problem)


def with_question_type(fields: Fields, metadata: Fields) -> Fields:
    """Return the fields with the question's type, if the metadata names one.

    `type` is a common column, so it counts only with one of our values, and stays in the metadata too.
    """
    if "question" not in fields:
        return fields
    for name, value in metadata.items():
        if type(value) is str and folded(name) == "type":
            question_type = folded(value).replace("-", "_")
            if question_type in QUESTION_TYPES:
                return fields | {"type": question_type}
    return fields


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
