"""A task file's question, compiled: its templates and expressions, and how they are filled in from a row.

`compiled` makes one for each question, and the record parser then calls `ask` for each row. A gold value is a row's
right answer, which is stored in its metadata for `batchrun evaluate`. A folded name is one in lower case.
"""

from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.requests import GOLD, GOLD_FIELDS
from batchrun.core.settings import checks
from batchrun.core.settings.option import OPTIONS
from batchrun.manifests.queries import QUESTION_TYPES
from batchrun.manifests.record import Asked, Fields, Notation, folded
from batchrun.tasks.cells import CellError
from batchrun.tasks.leaks import leaked_column
from batchrun.tasks.task import THE_TASK, Question, place_of
from batchrun.tasks.templates import Expression, Template


class TemplateQuestion:
    """A question whose wording may differ from row to row. It is the parser's `TaskQuestion`."""

    def __init__(
        self, question_id: str, question: Question, *, system: str | None, attached: Fields, earlier_rules: bool
    ) -> None:
        """`system` is the task's system message, and `attached` has the fields for the examples and the probe."""
        self.id = question_id or None
        self.origin_suffix = place_of("", question_id)
        where = place_of(THE_TASK, question_id)  # How a message names this question.
        self._where = where
        self._has_choices = question.has_choices
        self._listed_tools = question.tools if isinstance(question.tools, list) else None
        self.fixed_fields = _fixed_fields(question, where) | attached  # Those that are the same for every row.

        settings = question.settings if system is None else {"system": system} | question.settings
        try:
            self._settings = {name: _checked_setting(name, value) for name, value in settings.items()}
            self._messages = _listed_messages(question)
        except RowError as error:
            raise Refusal(error.describe(where)) from error

        # By the field that each one fills in, or for a listed message by its index.
        self.templates: dict[str, Template] = {}
        sources = {"question": question.question, "prompt": question.prompt, "system": settings.get("system")}
        for key, source in sources.items():
            if source is not None:
                self.templates[key] = Template(key, source, where, earlier_rules)
        for index, message in enumerate(self._messages):
            self.templates[str(index)] = Template("messages", message["content"], where, earlier_rules)

        def expression(key: str, source: object) -> Expression | None:
            return Expression(key, source, where, earlier_rules) if isinstance(source, str) else None

        self.choices_from = expression("choices_from", question.choices_from)
        self.chat = expression("messages", question.messages)
        self.tools = expression("tools", question.tools)
        self.gold = expression("gold", question.gold)
        # Without `gold`, `evaluate` takes the gold value from a column with a usual name, like `label`. If the prompt
        # shows one of those, this has the folded names of the others. The first that a row fills is its gold value.
        self.unshown_gold_names: list[str] | None = None

    @property
    def expressions(self) -> list[Expression]:
        return [expression for expression in (self.choices_from, self.chat, self.tools, self.gold) if expression]

    @property
    def is_about_document(self) -> bool:
        """Whether it is a `question`. A `prompt` and `messages` do not see the task's document."""
        return "question" in self.templates

    @property
    def is_constant(self) -> bool:
        """Whether it asks the same of every row. The gold value may still differ."""
        if self.choices_from or self.chat or self.tools:
            return False
        return all(template.is_constant for template in self.templates.values())

    def keep_gold_apart(self, document: Template | None) -> None:
        """Keep the gold value out of the prompt, since accuracy would otherwise mean nothing.

        Refuse a `gold` that a template shows. Without a `gold`, note which columns may still serve as one.
        """
        templates = list(self.templates.values())
        if document and self.is_about_document:
            templates.append(document)
        shown = {folded(name) for template in templates for name in template.columns}
        if self.gold is None:
            usual_names = [folded(self.id or ""), *GOLD_FIELDS]  # Without `gold`, `evaluate` goes by these.
            if not shown.isdisjoint(usual_names):
                self.unshown_gold_names = [name for name in usual_names if name not in shown]
            return
        option_columns = set(map(folded, self.choices_from.columns)) if self.choices_from else set()
        for template in templates:
            column = leaked_column(self.gold.tree, template.tree)
            # A prompt that lists all the options lists the right one too.
            is_among_options = column in option_columns and option_columns <= shown
            if column is not None and not is_among_options:
                raise Refusal(
                    f"{self._where}: '{template.key}' shows the model the gold column "
                    f"'{column}'; take it out of that template, or remove 'gold'"
                )

    def trial(self) -> Asked | None:
        """Return what is the same in every row, with stand-ins for the rest, so that a fault in it refuses the run."""
        if not self.is_about_document:
            return None
        fields = self.fixed_fields | {"question": "?"}
        if self.choices_from:
            fields["choices"] = ["a", "b"]
        return Asked(self.id, fields, self._settings, {})

    def ask(self, row: Fields, notation: Notation) -> Asked:
        """Return the question as it is asked of this row, with the row's gold value in its metadata."""
        metadata: Fields = {}
        try:
            if self.gold:
                metadata[GOLD] = None  # An error row has the key too.
                metadata[GOLD] = _gold_value(self.gold, row, notation)
            elif self.unshown_gold_names is not None:
                metadata[GOLD] = _first_filled(row, self.unshown_gold_names)
            fields, settings = self._render(row, notation)
        except RowError as error:
            # The error row of a decision is a decision too.
            return Asked(self.id, {"choices": []} if self._has_choices else {}, {}, metadata, error)
        return Asked(self.id, fields, settings, metadata)

    def _render(self, row: Fields, notation: Notation) -> tuple[Fields, Fields]:
        """Return the request's fields and its settings.

        The settings are the very same object for every row unless a row changes them, which the parser relies on.
        """
        fields = dict(self.fixed_fields)
        settings = self._settings
        # For each text, the starts and ends of the parts that came from the row. They are never read as control tokens.
        data_spans: dict[str, list[int]] = {}
        for key, template in self.templates.items():
            if key == "question":
                fields[key] = template(row, notation)
                continue
            fields[key], bounds = template.with_spans(row, notation)
            if bounds:
                data_spans[key] = bounds
        if "system" in fields:
            settings = settings | {"system": fields.pop("system")}
        if self._messages:
            fields["messages"] = [
                message | {"content": fields.pop(str(index))} for index, message in enumerate(self._messages)
            ]
        elif self.chat:
            chat = values.parsed_list(self.chat(row, notation))
            fields["messages"] = values.messages("messages", chat)
            for index, message in enumerate(fields["messages"]):
                data_spans[str(index)] = [0, len(message["content"])]
        if self.choices_from:
            fields["choices"] = self.choices_from(row, notation)
        tools = self.tools(row, notation) if self.tools else self._listed_tools
        if tools:
            variables = settings.get("chat_template_kwargs") or {}
            variables = variables | {"tools": values.parsed_list(tools)}
            settings = settings | {"chat_template_kwargs": variables}
        if data_spans:
            fields["data_spans"] = data_spans
        return fields, settings


def _fixed_fields(question: Question, where: str) -> Fields:
    fields: Fields = {}
    if question.choices is not None:
        fields["choices"] = question.choices
    if question.type is not None:
        fields["type"] = folded(question.type).replace("-", "_")
        if fields["type"] not in QUESTION_TYPES:
            raise Refusal(f"{where}: 'type' is {question.type}; give {' or '.join(QUESTION_TYPES)}, or leave it out")
    return fields


def _listed_messages(question: Question) -> list[Fields]:
    """Return the checked messages that the task spells out, if any."""
    if not isinstance(question.messages, list):
        return []
    messages = values.messages("messages", question.messages)
    if any(values.IMAGES in message for message in messages):
        raise RowError(ErrorCode.UNSUPPORTED, "messages", "a task's own messages take no images; use 'document'")
    return messages


def _checked_setting(name: str, value: Any) -> Any:
    try:
        if name == "json_schema" and type(value) is str:
            value = checks.read_json_text(value)
        return OPTIONS[name].checked(value)
    except ValueError as error:
        raise RowError(ErrorCode.BAD_FIELD, name, str(error)) from error


def _gold_value(gold: Expression, row: Fields, notation: Notation) -> Any:
    """Return the row's gold value, or None if it has none. A cell that is there but cannot be read raises RowError."""
    try:
        return gold(row, notation)
    except RowError as error:
        if isinstance(error.__cause__, CellError):
            raise
        return None


def _first_filled(row: Fields, names: list[str]) -> Any:
    """Return the value of the first of these folded names that the row has one for."""
    cells = {folded(name): value for name, value in row.items()}
    for name in names:
        if cells.get(name) not in (None, ""):
            return cells[name]
    return None
