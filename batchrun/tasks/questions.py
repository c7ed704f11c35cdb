"""Compiles one question of a task file into Jinja templates and expressions, and fills them in from each row.

`compiled.py` creates a `TemplateQuestion` for each question, and the record parser calls its `ask` for each row.

A gold value is a row's correct answer, which is stored in its metadata for `batchrun evaluate`. A folded name is a
column name that is trimmed and in lower case. The document is the text of a row that all its questions are about.
A `Notation` says how the row's file writes numbers, for example whether a comma may be a decimal mark.
"""

from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.kinds import KINDS
from batchrun.core.requests import GOLD, GOLD_FIELDS
from batchrun.core.settings import checks
from batchrun.core.settings.option import OPTIONS
from batchrun.manifests.queries import QUESTION_TYPES
from batchrun.manifests.record import Fields, Notation, ParsedQuestion, folded
from batchrun.tasks.cells import CellError
from batchrun.tasks.conditions import CompiledCondition
from batchrun.tasks.leaks import leaked_column
from batchrun.tasks.task import THE_TASK, Question, place_of
from batchrun.tasks.templates import Expression, Template

_WHOLLY_DATA = ("question", "continuation")  # The renderer treats the whole of these as data, so they need no spans.


class TemplateQuestion:
    """A question whose wording may differ from row to row. It implements the `TaskQuestion` protocol."""

    def __init__(
        self,
        question_id: str,
        question: Question,
        *,
        system: str | None,
        attached: Fields,
        condition: CompiledCondition | None,
        earlier_rules: bool,
    ) -> None:
        """Compile the question, or raise Refusal if it is invalid.

        `system` is the task-wide system message, which the question's own overrides. `attached` holds the request
        fields for few-shot examples and a linear probe. `earlier_rules` selects the behaviour of releases up to 0.3.
        """
        self.id = question_id or None
        self.origin_suffix = place_of("", question_id)  # For example, ", question 'topic'".
        where = place_of(THE_TASK, question_id)  # Error messages start with this.
        self._where = where
        self.condition = condition
        self._has_choices = question.has_choices
        self.is_about_document = question.is_about_document
        self._listed_tools = question.tools if isinstance(question.tools, list) else None
        self.fixed_fields = _fixed_fields(question, where) | attached  # These request fields are the same for all rows.

        kind = question.named_kind
        has_no_system = (
            system is None or question.context is not None or (kind and "system" not in KINDS[kind].settings)
        )
        settings = question.settings if has_no_system else {"system": system} | question.settings
        try:
            self._settings = {name: _checked_setting(name, value) for name, value in settings.items()}
            self._messages = _listed_messages(question)
        except RowError as error:
            raise Refusal(error.describe(where)) from error

        # The keys are those of `sources`, and "0", "1", ... for the messages that the task lists.
        self.templates: dict[str, Template] = {}
        sources = {
            "question": question.question,
            "prompt": question.prompt,
            "context": question.context,
            "continuation": question.continuation,
            "system": settings.get("system"),
        }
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
        # If the question has no `gold`, `evaluate` falls back on conventional column names, like `label`. A column that
        # the prompt shows must not serve. If there is one, `prevent_gold_leak` lists here the names that may, and the
        # first of them with a value gives a row's gold. None means that there is no such restriction.
        self.fallback_gold_names: list[str] | None = None

    @property
    def expressions(self) -> list[Expression]:
        return [expression for expression in (self.choices_from, self.chat, self.tools, self.gold) if expression]

    @property
    def is_constant(self) -> bool:
        """Whether it asks the same of every row. The gold value may still differ."""
        if self.choices_from or self.chat or self.tools or self.condition:
            return False
        return all(template.is_constant for template in self.templates.values())

    def prevent_gold_leak(self, document: Template | None) -> None:
        """Keep the gold value out of the prompt, since accuracy would otherwise mean nothing.

        Raise Refusal if a template shows the `gold` column. If there is no `gold`, set `fallback_gold_names` instead.
        """
        templates = list(self.templates.values())
        if document and self.is_about_document:
            templates.append(document)
        shown = {folded(name) for template in templates for name in template.columns}
        if self.gold is None:
            fallback_names = [folded(self.id or ""), *GOLD_FIELDS]  # `evaluate` looks for columns with these names.
            if not shown.isdisjoint(fallback_names):
                self.fallback_gold_names = [name for name in fallback_names if name not in shown]
            return
        option_columns = set(map(folded, self.choices_from.columns)) if self.choices_from else set()
        for template in templates:
            column = leaked_column(self.gold.tree, template.tree)
            # Showing the gold column gives nothing away if it is one of the options, and all the options are shown.
            is_among_options = column in option_columns and option_columns <= shown
            if column is not None and not is_among_options:
                raise Refusal(
                    f"{self._where}: '{template.key}' shows the model the gold column "
                    f"'{column}'; take it out of that template, or remove 'gold'"
                )

    def dummy_question(self) -> ParsedQuestion | None:
        """Return the question with dummy values for its row-dependent parts, so it can be validated before the run.

        Return None for a prompt or a chat, which is validated with each row.
        """
        if not self.is_about_document:
            return None
        fields = dict(self.fixed_fields)
        for key in _WHOLLY_DATA:
            if key in self.templates:
                fields[key] = "?"
        if self.choices_from:
            fields["choices"] = ["a", "b"]
        return ParsedQuestion(self.id, fields, self._settings, {})

    def ask(self, row: Fields, notation: Notation) -> ParsedQuestion:
        """Return the question as it is asked of this row, with the row's gold value in its metadata."""
        metadata: Fields = {}
        try:
            if self.gold:
                # Set the key first. If the next line raises, `evaluate` must not fall back on another column.
                metadata[GOLD] = None
                metadata[GOLD] = _gold_value(self.gold, row, notation)
            elif self.fallback_gold_names is not None:
                metadata[GOLD] = _first_non_empty(row, self.fallback_gold_names)
            fields, settings = self._render(row, notation)
        except RowError as error:
            # An empty `choices` makes the resulting error row count as a decision (a question with options).
            error_fields: Fields = {"choices": []} if self._has_choices else {}
            if "kind" in self.fixed_fields:
                error_fields = {"kind": self.fixed_fields["kind"]}
            return ParsedQuestion(self.id, error_fields, {}, metadata, error)
        return ParsedQuestion(self.id, fields, settings, metadata)

    def _render(self, row: Fields, notation: Notation) -> tuple[Fields, Fields]:
        """Return the request's fields and its settings.

        Unless a row changes the settings, the same dict is returned each time. The parser compares them with `is`.
        """
        fields = dict(self.fixed_fields)
        settings = self._settings
        # For each template, this holds [start, end, start, end, ...] of the text that came from the row's cells.
        # Control tokens like <|im_end|> in those spans are treated as ordinary text.
        data_spans: dict[str, list[int]] = {}
        for key, template in self.templates.items():
            if key in _WHOLLY_DATA:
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
                # The whole chat came from the row, so each span covers a whole message.
                data_spans[str(index)] = [0, len(message["content"])]
        if self.choices_from:
            fields["choices"] = self.choices_from(row, notation)
        tools = self.tools(row, notation) if self.tools else self._listed_tools
        if tools:
            template_kwargs = settings.get("chat_template_kwargs") or {}
            template_kwargs = template_kwargs | {"tools": values.parsed_list(tools)}
            settings = settings | {"chat_template_kwargs": template_kwargs}
        if data_spans:
            fields["data_spans"] = data_spans
        return fields, settings


def _fixed_fields(question: Question, where: str) -> Fields:
    fields: Fields = {}
    if question.choices is not None:
        fields["choices"] = question.choices
    if question.named_kind:
        fields["kind"] = question.named_kind
    elif question.type is not None:
        fields["type"] = folded(question.type).replace("-", "_")
        if fields["type"] not in QUESTION_TYPES:
            named_kinds = [key for key, kind in KINDS.items() if kind.is_named]
            known_types = ", ".join((*QUESTION_TYPES, *named_kinds))
            raise Refusal(f"{where}: 'type' is {question.type}; give one of {known_types}, or leave it out")
    return fields


def _listed_messages(question: Question) -> list[Fields]:
    """Validate and return the question's `messages` if they are a list. Return [] if absent or an expression."""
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
    """Return the row's gold value, or None if it has none. Raise RowError only for a cell with an invalid value."""
    try:
        return gold(row, notation)
    except RowError as error:
        if isinstance(error.__cause__, CellError):
            raise
        return None  # For example, the row lacks the gold column.


def _first_non_empty(row: Fields, names: list[str]) -> Any:
    """Return the first non-empty cell among the columns with these folded names, or None."""
    cells = {folded(name): value for name, value in row.items()}
    for name in names:
        if cells.get(name) not in (None, ""):
            return cells[name]
    return None
