"""The parts of a task that --questions makes: questions of plain text, and a document that is one column.

`compiled` puts them together, and `manifests/task_protocol.py` says what their methods and attributes are for. A slot
is a name in braces, like {text}. Nothing fills it in here, so one that names a column is refused as a mistake.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.advice import Advice
from batchrun.manifests.columns import Columns
from batchrun.manifests.extras import adoption
from batchrun.manifests.extras.slots import slots_in
from batchrun.manifests.formats import json_array
from batchrun.manifests.formats.jsonl import JsonLines
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.question_lists import QuestionSorter, error_in_question_list
from batchrun.manifests.record import Asked, Fields, Notation, Source, Split

QUESTIONS_FLAG = "--questions"


@dataclass
class PlainQuestion:
    """A question that is the same for every row. It is the parser's `TaskQuestion`."""

    asked: Asked
    origin_suffix: str
    is_constant = True

    def ask(self, row: Fields, notation: Notation) -> Asked:
        return self.asked

    def trial(self) -> Asked:
        return self.asked


class ColumnRows:
    """Takes a row's id and document from two columns, and passes the others through. It is the parser's `TaskRows`."""

    def __init__(self, columns: Columns, slots: dict[str, str], advice: Advice) -> None:
        """`slots` has what the questions have in braces. A row with such a column refuses the run."""
        self.columns = columns
        self.slots = slots
        self.required = columns.required(needs_document=True)
        self.sought = set(columns.document_names)
        self.shown_columns = sorted(self.sought)
        self._advice = advice
        document_field = columns.document_field or ""
        self._used_names = document_field.lower().split(".")  # post.body uses the column `post`.

    def split(self, row: Fields, source: Source, origin: str) -> Split:
        """Return the row's id and document, its metadata, and the error if the document is empty."""
        if self.slots:
            adoption.refuse_slots_of_job(self.slots, row, origin)
        fields, metadata, _ = self.columns.split(row, passes_all=True)
        self._advice.on_unused(metadata, self._used_names, fields, origin)
        document = fields.get("document", fields.get("document_path", ""))
        if type(document) is str and not document.strip():
            column = self.columns.document_field or "document"
            return fields, metadata, RowError(ErrorCode.MISSING_FIELD, column, "it is empty; add the text")
        return fields, metadata, None


def read_questions(path: Path) -> list[Fields]:
    """Return the questions in a file of JSON or JSON Lines. A fault would spoil every row, so it refuses the run."""
    if not path.is_file():
        raise Refusal(f"--questions {path} is not a file")
    try:
        text = TextFile(path)
    except OSError as error:
        raise Refusal(f"cannot read --questions {path}: {error.strerror}") from error
    reader_class = json_array.JsonArray if json_array.is_array(text) else JsonLines
    reader = reader_class(text, _as_object)
    questions = []
    for (line, _), question in reader.read_all():
        if isinstance(question, RowError):
            raise Refusal(question.describe(f"--questions {path}, {reader.unit} {line}"))
        questions.append(question)
    if not questions:
        raise Refusal(f"--questions {path} has no questions")
    return questions


def plain_questions(items: list[Fields], defaults: Fields, earlier_rules: bool) -> list[PlainQuestion]:
    """Return the questions of --questions, with their keys sorted as those of a record's own questions are."""
    list_error = error_in_question_list({"questions": items})
    if list_error:
        raise Refusal(list_error.describe(QUESTIONS_FLAG))
    sorter = QuestionSorter(defaults, earlier_rules, is_of_job=True)
    questions = []
    for position, item in enumerate(items, 1):
        suffix = f", question {position}"
        # There is always a document. A row's metadata has no say, so a column called `type` is the user's own.
        asked = sorter.sort(item, position, QUESTIONS_FLAG + suffix, record_fields={"document": ""}, record_metadata={})
        questions.append(PlainQuestion(asked, suffix))
    return questions


def slots_of_job(items: list[Fields], defaults: Fields) -> dict[str, str]:
    """Return what the questions and --system have in braces."""
    texts = []
    for item in items:
        texts += [item.get("question"), item.get("system")]
    return slots_in([*texts, defaults.get("system")])


def _as_object(item: Any) -> Any:
    """Return a question that is only a text as an object, and any other as it is."""
    return {"question": item} if type(item) is str else item
