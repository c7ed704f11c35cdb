"""Implements the task behind --questions: fixed plain-text questions about a document that comes from one column.

`compiled.py` assembles the task from these classes, and `manifests/task_protocol.py` documents their interface.

A slot is a placeholder in braces, like {text}. These questions are not templates, so slots are never filled in. A slot
that names a column is therefore refused as a mistake.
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
from batchrun.manifests.record import Fields, Notation, ParsedQuestion, Source, Split

QUESTIONS_FLAG = "--questions"


@dataclass
class PlainQuestion:
    """A question that is the same for every row. It implements the `TaskQuestion` protocol."""

    asked: ParsedQuestion  # The parsed question.
    origin_suffix: str  # Error messages append this to a row's location, like ", question 2".
    is_constant = True
    condition = None

    def ask(self, row: Fields, notation: Notation) -> ParsedQuestion:
        return self.asked

    def dummy_question(self) -> ParsedQuestion:
        """Return the question for validation before the run."""
        return self.asked


class ColumnRows:
    """Takes a row's id and document from two columns, and keeps the rest as metadata. It implements `TaskRows`."""

    def __init__(self, columns: Columns, slots: dict[str, str], advice: Advice) -> None:
        """Take the `slots` from `slots_of_job`. If a row has a column named like one of them, the run is refused."""
        self.columns = columns
        self.slots = slots
        self.required = columns.required(needs_document=True)
        self.sought = set(columns.document_names)
        self.shown_columns = sorted(self.sought)
        self._advice = advice
        document_field = columns.document_field or ""
        self._used_names = document_field.lower().split(".")  # The dotted path `post.body` uses the column `post`.

    def split(self, row: Fields, source: Source, origin: str) -> Split:
        """Return (fields with the id and document, metadata, error). The error is None unless the document is empty."""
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
    """Read the questions from a JSON or JSON Lines file. An error would affect every row, so it raises Refusal."""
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


def plain_questions(
    items: list[Fields], defaults: Fields, earlier_rules: bool, first_format: float
) -> list[PlainQuestion]:
    """Parse the items of --questions, in the same way as the `questions` list of a manifest record."""
    list_error = error_in_question_list({"questions": items})
    if list_error:
        raise Refusal(list_error.describe(QUESTIONS_FLAG))
    sorter = QuestionSorter(defaults, earlier_rules, is_of_job=True, first_format=first_format)
    questions = []
    for position, item in enumerate(items, 1):
        suffix = f", question {position}"
        # Every row will supply a document, so pass an empty placeholder. Pass no row metadata, so that a user's column
        # called `type` is not taken for the question's type.
        asked = sorter.sort(item, position, QUESTIONS_FLAG + suffix, record_fields={"document": ""}, record_metadata={})
        questions.append(PlainQuestion(asked, suffix))
    return questions


def slots_of_job(items: list[Fields], defaults: Fields) -> dict[str, str]:
    """Return the slots in the questions and system messages, as {lower-case name: name as written}."""
    texts = []
    for item in items:
        texts += [item.get("question"), item.get("system")]
    return slots_in([*texts, defaults.get("system")])


def _as_object(item: Any) -> Any:
    """Wrap a string as {"question": string}, and return any other item unchanged."""
    return {"question": item} if type(item) is str else item
