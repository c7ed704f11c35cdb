"""Applies a task to the rows of a table."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.requests import GOLD, GOLD_FIELDS
from batchrun.core.settings import checks
from batchrun.core.settings.option import OPTIONS
from batchrun.manifests.advice import Advice
from batchrun.manifests.extras.slots import slot_problem, slots_in
from batchrun.manifests.queries import QUESTION_TYPES
from batchrun.manifests.record import Asked, Fields, Notation, Source, Split, folded
from batchrun.tasks.cells import CellError
from batchrun.tasks.file import QUESTION_KEYS, place_of
from batchrun.tasks.leaks import leaked_column
from batchrun.tasks.omissions import Omissions
from batchrun.tasks.templates import Expression, Template

_LONGEST_REPEATED = 200  # A longer cell that the prompt shows is not stored with every answer.
_WHERE = "the task"


class _Question:
    def __init__(self, name: str, given: Fields, system: str | None, attached: Fields, earlier_rules: bool) -> None:
        where = place_of(_WHERE, name)
        self.id = name or None
        self.fixed: Fields = {key: given[key] for key in ("choices", "type") if key in given} | attached
        given = given if system is None else {"system": system} | given
        if "type" in given:
            self.fixed["type"] = folded(given["type"]).replace("-", "_")
            if self.fixed["type"] not in QUESTION_TYPES:
                raise Refusal(
                    f"{where}: 'type' is {given['type']}; give {' or '.join(QUESTION_TYPES)}, or leave it out"
                )
        try:
            self.settings = {key: _setting(key, each) for key, each in given.items() if key not in QUESTION_KEYS}
            listed = type(given.get("messages")) is list
            self.messages = values.messages("messages", given["messages"]) if listed else []
            if any(values.IMAGES in each for each in self.messages):
                raise RowError(
                    ErrorCode.UNSUPPORTED, "messages", "a task's own messages take no images; use 'document'"
                )
        except RowError as error:
            raise Refusal(error.describe(where)) from error
        self.templates: dict[str, Template] = {
            key: Template(key, given[key], where, earlier_rules)
            for key in ("question", "prompt", "system")
            if key in given
        }
        self.templates |= {
            str(at): Template("messages", each["content"], where, earlier_rules)
            for at, each in enumerate(self.messages)
        }
        computed = (key for key in ("choices_from", "messages", "tools", "gold") if type(given.get(key)) is str)
        self.expressions = {key: Expression(key, given[key], where, earlier_rules) for key in computed}
        self._unshown_gold_names: list[str] | None = None
        self.takes_chat = "messages" in self.expressions
        self._gold, self._tools = self.expressions.get("gold"), given.get("tools")

    def keep_gold_apart(self, templates: list[Template]) -> None:
        """See that no accuracy rests on a column that these templates show, since it would mean nothing."""
        shown = {folded(name) for template in templates for name in template.columns}
        if self._gold is None:
            usual_names = [folded(self.id or ""), *GOLD_FIELDS]  # Without `gold`, `evaluate` goes by these.
            if not shown.isdisjoint(usual_names):
                self._unshown_gold_names = [name for name in usual_names if name not in shown]
            return
        choices = self.expressions.get("choices_from")
        option_columns = set(map(folded, choices.columns)) if choices else set()
        for template in templates:
            column = leaked_column(self._gold.tree, template.tree)
            # A prompt that lists all the options lists the right one too.
            if column is not None and not (column in option_columns and option_columns <= shown):
                raise Refusal(
                    f"{place_of(_WHERE, self.id or '')}: '{template.key}' shows the model the gold column "
                    f"'{column}'; take it out of that template, or remove 'gold'"
                )

    def trial(self) -> Asked | None:
        """With what is the same in every row, so that a fault in that refuses the run."""
        options = {"choices": ["a", "b"]} if "choices_from" in self.expressions else {}
        return (
            Asked(self.id, self.fixed | options | {"question": "?"}, self.settings, {})
            if "question" in self.templates
            else None
        )

    def ask(self, row: Fields, notation: Notation) -> Asked:
        metadata: Fields = {}
        try:
            if self._gold:
                metadata[GOLD] = None
                metadata[GOLD] = _gold_value(self._gold, row, notation)
            elif self._unshown_gold_names is not None:
                metadata[GOLD] = _first_filled(row, self._unshown_gold_names)
            return Asked(self.id, *self._rendered(row, notation), metadata)
        except RowError as error:
            is_decision = "choices" in self.fixed or "choices_from" in self.expressions
            return Asked(self.id, {"choices": []} if is_decision else {}, {}, metadata, error)

    def _rendered(self, row: Fields, notation: Notation) -> tuple[Fields, Fields]:
        fields, settings, spans = dict(self.fixed), self.settings, dict[str, list[int]]()
        for key, template in self.templates.items():
            if key == "question":
                fields[key] = template(row, notation)
            else:
                fields[key], spans[key] = template.with_spans(row, notation)
        if "system" in fields:
            settings = settings | {"system": fields.pop("system")}
        if self.messages:
            fields["messages"] = [each | {"content": fields.pop(str(at))} for at, each in enumerate(self.messages)]
        elif chat := self.expressions.get("messages"):
            fields["messages"] = values.messages("messages", values.parsed_list(chat(row, notation)))
            spans |= {str(at): [0, len(each["content"])] for at, each in enumerate(fields["messages"])}
        if options := self.expressions.get("choices_from"):
            fields["choices"] = options(row, notation)
        tools = self.expressions["tools"](row, notation) if "tools" in self.expressions else self._tools
        if tools:
            variables = (settings.get("chat_template_kwargs") or {}) | {"tools": values.parsed_list(tools)}
            settings = settings | {"chat_template_kwargs": variables}
        if spans := {key: bounds for key, bounds in spans.items() if bounds}:
            fields["data_spans"] = spans
        return fields, settings


def _gold_value(gold: Expression, row: Fields, notation: Notation) -> Any:
    """Return None for a row without one, as most are. A cell that is there but cannot be read raises RowError."""
    try:
        return gold(row, notation)
    except RowError as error:
        if isinstance(error.__cause__, CellError):
            raise
        return None


def _first_filled(row: Fields, names: list[str]) -> Any:
    """Return the value of the first of these folded names that the row has one for."""
    cells = {folded(name): value for name, value in row.items()}
    return next((cells[name] for name in names if cells.get(name) not in (None, "")), None)


def _setting(name: str, value: Any) -> Any:
    try:
        return OPTIONS[name].checked(
            checks.read_json_text(value) if name == "json_schema" and type(value) is str else value
        )
    except ValueError as error:
        raise RowError(ErrorCode.BAD_FIELD, name, str(error)) from error


class TaskRows:
    def __init__(
        self,
        task: Fields,
        defaults: Fields,
        attached: dict[str, Fields],
        advice: Advice,
        earlier_rules: bool,
    ) -> None:
        system = None if "system" in defaults else task.get("system")  # A flag overrides it.
        self.questions = [
            _Question(name, each, system, attached.get(name, {}), earlier_rules)
            for name, each in task["questions"].items()
        ]
        self._document = Template("document", task["document"], _WHERE, earlier_rules) if "document" in task else None
        computed = (key for key in ("id", "where", "document_path", "images") if key in task)
        self._expressions = {key: Expression(key, task[key], _WHERE, earlier_rules) for key in computed}
        self._folder, self._advice = Path(task["folder"]), advice
        self._templates = [x for each in self.questions for x in each.templates.values()] + [
            *filter(None, [self._document])
        ]
        self._shown = {folded(name) for each in self._templates for name in each.columns}
        self._used = {name for _, name in self.needed_columns()}
        self._inputs = {
            key: "" for x in task["questions"].values() for key in x if key in ("question", "prompt", "messages")
        }
        self._inputs |= (
            {"choices": ""} if any({"choices", "choices_from"} & x.keys() for x in task["questions"].values()) else {}
        )
        self._used |= set(map(folded, task.get("unused", ())))
        self._slots: dict[str, str] = {}
        self._omissions: Omissions | None = None
        if not earlier_rules:
            if "images" in task and "document_path" in task:
                raise Refusal(f"{_WHERE}: the model would not see 'images' beside 'document_path'; keep only one")
            self._keep_gold_apart()
            self._slots = self._slots_in_braces()
            chats = [question.expressions["messages"] for question in self.questions if question.takes_chat]
            shown = self._shown | {folded(name) for chat in chats for name in chat.columns}
            omissions = Omissions(task, shown, self._used)
            self._omissions = omissions if omissions.are_possible else None

    def _keep_gold_apart(self) -> None:
        for question in self.questions:
            templates = list(question.templates.values())
            if self._document and "question" in question.templates:
                templates.append(self._document)
            question.keep_gold_apart(templates)

    def _slots_in_braces(self) -> dict[str, str]:
        """Return what the task has in braces that Jinja will not fill in."""
        templates = [template for template in self._templates if "endraw" not in template.source]
        texts = [text for template in templates for text in template.literals]
        texts += [str(option) for question in self.questions for option in question.fixed.get("choices", ())]
        return slots_in(texts)

    def _refuse_doubtful(self, row: Fields, source: Source, origin: str) -> None:
        for name in row if self._slots else ():
            if folded(name) in self._slots:
                raise Refusal(f"{_WHERE}: {slot_problem(self._slots[folded(name)])}")
        if self._omissions and not source.implied:
            self._omissions.check(row, origin)

    def needed_columns(self) -> Iterator[tuple[str, str]]:
        """Each key of the task, with each folded name that it uses."""
        computed = [*self._expressions.values(), *(x for each in self.questions for x in each.expressions.values())]
        return ((each.key, folded(name)) for each in (*self._templates, *computed) for name in each.columns)

    def split(self, row: Fields, source: Source, origin: str) -> Split | None:
        """None for a row that `where` leaves out."""
        notation = source.notation
        fields: Fields = {}
        problem, expressions = None, self._expressions
        metadata = {
            name: value
            for name, value in row.items()
            if value is not None
            and not (type(value) is str and len(value) > _LONGEST_REPEATED and folded(name) in self._shown)
            and name not in source.implied
        }
        try:
            fields["id"] = expressions["id"](row, notation) if "id" in expressions else _own_id(row, metadata)
            if type(fields["id"]) is float and fields["id"].is_integer():
                fields["id"] = int(fields["id"])
            if fields["id"] is None and "id" in expressions:
                fields["id"] = ""  # Its position could be another row's id.
        except RowError:
            fields["id"] = ""
        try:
            if "where" in expressions and not expressions["where"].holds(row, notation):
                return None
            fields |= self._document_of(row, source, notation)
        except RowError as error:
            problem = error
        self._advice.on_unused(metadata, self._used, self._inputs | fields, origin)
        if self._slots or self._omissions:
            self._refuse_doubtful(row, source, origin)
        fields["questions"] = [each.ask(row, notation) for each in self.questions]
        return fields, metadata, problem

    def _document_of(self, row: Fields, source: Source, notation: Notation) -> Fields:
        if path := self._expressions.get("document_path"):
            return {"document_path": self._located(path(row, notation), "document_path", source)}
        text = self._document(row, notation) if self._document else None
        if images := self._expressions.get("images"):
            found = values.parsed_list(images(row, notation))
            paths = [
                self._located(each, "images", source) for each in (found if type(found) is list else [found]) if each
            ]
            return {"document": [*({"image": each} for each in paths), {"text": text or ""}]}
        if text is None:
            return {"document_path": row["document_path"]} if "document_path" in source.implied else {}
        if not text.strip():
            raise RowError(ErrorCode.MISSING_FIELD, "document", "it is empty; add the text")
        return {"document": text}

    def _located(self, path: Any, key: str, source: Source) -> str:
        """A cell's path is relative to its table, and one that the task spells out to the task."""
        if type(path) is not str or not path:
            raise values.bad(key, path, "the path of a file")
        with contextlib.suppress(OSError, ValueError):
            if not (source.folder / path).exists() and (self._folder / path).exists():
                return str(self._folder / path)
        return path


def _own_id(row: Fields, metadata: Fields) -> Any:
    name = "id" if "id" in row else next((each for each in row if folded(each) == "id"), None)
    metadata.pop(name or "", None)
    return None if name is None else row[name]
