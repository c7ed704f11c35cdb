"""Applies the row-level keys of a task file: computes each row's id, `where` filter, document and metadata.

The record parser calls `split` for each row, and `manifests/task_protocol.py` documents the interface.

A folded name is a column name that is trimmed and in lower case. A slot is a placeholder in single braces, like {text},
which Jinja does not fill in. `earlier_rules` selects the laxer behaviour of releases up to 0.3.
"""

import contextlib
from pathlib import Path
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.advice import Advice
from batchrun.manifests.columns import Required
from batchrun.manifests.extras.slots import slot_problem, slots_in
from batchrun.manifests.record import Fields, Notation, Source, Split, folded
from batchrun.tasks.omissions import Omissions
from batchrun.tasks.questions import TemplateQuestion
from batchrun.tasks.task import THE_TASK, Task
from batchrun.tasks.templates import Expression, Template

_KEYS_NOT_SHOWN = ("id", "where", "gold")  # Using a column in one of these task keys does not show it to the model.


class TemplateRows:
    """Computes a row's id and document with a task file's Jinja. It implements the `TaskRows` protocol."""

    # A row's cells are copied into the metadata of each of its answers, except for longer cells that a template shows.
    MAX_REPEATED_CHARACTERS = 200

    def __init__(self, task: Task, questions: list[TemplateQuestion], advice: Advice, earlier_rules: bool) -> None:
        def expression(key: str, source: str | None) -> Expression | None:
            return None if source is None else Expression(key, source, THE_TASK, earlier_rules)

        self.document: Template | None = None
        if task.document is not None:
            self.document = Template("document", task.document, THE_TASK, earlier_rules)
        self.id = expression("id", task.id)
        self.where = expression("where", task.where)
        self.document_path = expression("document_path", task.document_path)
        self.images = expression("images", task.images)
        self._folder = Path(task.folder)
        self._advice = advice  # It warns about long texts in columns that the task does not use.

        templates = [template for question in questions for template in question.templates.values()]
        if self.document:
            templates.append(self.document)
        expressions = [part for part in (self.id, self.where, self.document_path, self.images) if part]
        for question in questions:
            expressions += question.expressions
        self._record_columns(templates, expressions)
        for condition in filter(None, (question.condition for question in questions)):
            self.sought.update(map(folded, condition.columns))
            self.required |= {(folded(name),): condition.remedy for name in condition.columns}
        self._mentioned_columns = self.sought | set(map(folded, task.unused or ()))
        self._input_fields = _input_fields_of(task)

        # These two checks refuse the run when a row reveals a probable mistake in the task: a slot that names one of
        # the row's columns, or options, passages, images or tools that the model would not see.
        self.slots: dict[str, str] = {}
        self.omissions: Omissions | None = None
        if not earlier_rules:
            self._prepare_checks(task, questions, templates)

    def _record_columns(self, templates: list[Template], expressions: list[Expression]) -> None:
        """Record the folded names of the columns that the task needs, and of those that the model sees."""
        # Each key is a tuple of alternative names (here always one), and its value is the hint if none is present.
        self.required: Required = {}
        self.sought: set[str] = set()  # The table's header is recognised by these names.
        shown = set()
        parts: list[Template | Expression] = [*templates, *expressions]
        for part in parts:
            for name in map(folded, part.columns):
                self.sought.add(name)
                if part.key != "gold":  # A task that was tuned on gold rows goes on to label a table without any.
                    self.required[(name,)] = f"fix the task's '{part.key}'"
                if part.key not in _KEYS_NOT_SHOWN:
                    shown.add(name)
        self.shown_columns = sorted(shown)
        self.template_columns = {folded(name) for template in templates for name in template.columns}

    def _prepare_checks(self, task: Task, questions: list[TemplateQuestion], templates: list[Template]) -> None:
        """Raise Refusal for mistakes that the task alone reveals, and set up the checks that run on each row."""
        if self.images and self.document_path:
            raise Refusal(f"{THE_TASK}: the model would not see 'images' beside 'document_path'; keep only one")
        prompt_columns = set(self.template_columns)
        for question in questions:
            question.prevent_gold_leak(self.document)
            if question.chat:
                prompt_columns.update(map(folded, question.chat.columns))
        self.slots = _unfilled_slots(templates, questions)
        omissions = Omissions(task, prompt_columns, self._mentioned_columns)
        if omissions.needs_row_checks:
            self.omissions = omissions

    def split(self, row: Fields, source: Source, origin: str) -> Split | None:
        """Return the row's id and document, its metadata and any error, or None if `where` leaves the row out."""
        notation = source.notation
        metadata = {name: cell for name, cell in row.items() if self._is_stored(name, cell, source)}
        fields: Fields = {"id": self._id_of(row, metadata, notation)}
        row_error = None
        try:
            if self.where and not self.where.holds(row, notation):
                return None
            fields |= self._document_fields(row, source, notation)
        except RowError as error:
            row_error = error
        self._advice.on_unused(metadata, self._mentioned_columns, self._input_fields | fields, origin)
        if self.slots:
            self._refuse_slots(row)
        # Implied columns are added by the reader. Only a folder of documents has one (`document_path`).
        if self.omissions and not source.implied:
            self.omissions.check(row, origin)
        return fields, metadata, row_error

    def _is_stored(self, name: str, cell: Any, source: Source) -> bool:
        """Return whether a cell goes into the metadata of the row's answers."""
        if cell is None or name in source.implied:
            return False
        is_long = type(cell) is str and len(cell) > self.MAX_REPEATED_CHARACTERS
        is_long_prompt_text = is_long and folded(name) in self.template_columns
        return not is_long_prompt_text

    def _id_of(self, row: Fields, metadata: Fields, notation: Notation) -> Any:
        """Return the row's id. For None the parser uses the row's position, and for "" it makes an error row."""
        if self.id is None:
            row_id = _take_id_column(row, metadata)
        else:
            try:
                row_id = self.id(row, notation)
            except RowError:
                return ""
            if row_id is None:
                return ""  # Do not fall back on the position, which could collide with another row's id.
        if type(row_id) is float and row_id.is_integer():
            return int(row_id)  # The id 7.0 becomes 7.
        return row_id

    def _document_fields(self, row: Fields, source: Source, notation: Notation) -> Fields:
        """Return the row's `document` or `document_path` field, in the format of a manifest record."""
        if self.document_path:
            return {"document_path": self._locate(self.document_path(row, notation), "document_path", source)}
        text = self.document(row, notation) if self.document else None
        if self.images:
            images = values.parsed_list(self.images(row, notation))
            paths = images if type(images) is list else [images]
            parts = [{"image": self._locate(path, "images", source)} for path in paths if path]
            return {"document": [*parts, {"text": text or ""}]}
        if text is None:
            return {"document_path": row["document_path"]} if "document_path" in source.implied else {}
        if not text.strip():
            raise RowError(ErrorCode.MISSING_FIELD, "document", "it is empty; add the text")
        return {"document": text}

    def _locate(self, path: Any, key: str, source: Source) -> str:
        """Return the path unchanged (relative to the table's folder), unless only the task's folder has the file."""
        if type(path) is not str or not path:
            raise values.bad(key, path, "the path of a file")
        with contextlib.suppress(OSError, ValueError):
            if not (source.folder / path).exists() and (self._folder / path).exists():
                return str(self._folder / path)
        return path

    def _refuse_slots(self, row: Fields) -> None:
        """Refuse the run if the task has one of the row's columns in single braces."""
        for name in map(folded, row):
            if name in self.slots:
                raise Refusal(f"{THE_TASK}: {slot_problem(self.slots[name])}")


def _input_fields_of(task: Task) -> Fields:
    """Return placeholder `prompt` and `messages` fields if a question uses those keys.

    They tell `Advice` that the model gets some text even if the row has no document.
    """
    fields: Fields = {}
    for question in task.questions.values():
        if question.prompt is not None:
            fields["prompt"] = ""
        if question.messages is not None:
            fields["messages"] = ""
    return fields


def _unfilled_slots(templates: list[Template], questions: list[TemplateQuestion]) -> dict[str, str]:
    """Return the slots in the task's literal text and choices, as {lower-case name: name as written}."""
    texts: list[str] = []
    for template in templates:
        if "endraw" not in template.source:  # A {% raw %} block suggests that literal braces are intended.
            texts += template.literals
    for question in questions:
        texts += map(str, question.fixed_fields.get("choices", ()))
    return slots_in(texts)


def _take_id_column(row: Fields, metadata: Fields) -> Any:
    """Return the value of the row's column `id`, in any letter case, and take that column out of the metadata."""
    column: str | None = "id"
    if column not in row:
        column = next((name for name in row if folded(name) == "id"), None)
    metadata.pop(column or "", None)
    return None if column is None else row[column]
