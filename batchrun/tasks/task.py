"""Typed structs for a task and its questions. `file.py` builds and validates them from the user's task file.

A task says what to ask about each row of a table. Its templates (which give text) and expressions (which give a value)
are Jinja source strings. A key that the user left out is None.

The result of `to_dict` is saved in output folders, and stored digests are computed from it.
"""

from typing import Any, Self

import msgspec

from batchrun.core.kinds import ENCODER_KINDS, LOGLIKELIHOOD, kind_named_by
from batchrun.core.requests import content_hash
from batchrun.manifests.record import Fields, folded

THE_TASK = "the task"  # Error messages use this name where the task's file name is not available.


class ExampleFile(msgspec.Struct, frozen=True):
    """A table from which a question takes its few-shot examples. At most one of `per_choice` and `n` is set."""

    path: str
    per_choice: int | None = None  # The number of examples to take for each option.
    n: int | None = None  # The number of examples to take in total.

    def to_dict(self) -> Fields:
        return _without_none({"from": self.path, "per_choice": self.per_choice, "n": self.n})


class Question(msgspec.Struct, frozen=True, kw_only=True):
    """One thing that a task asks of every row. It has one of `question`, `prompt`, `messages` and `context`.

    One for an encoder or a perplexity may have none of them, and is then about the document alone.
    """

    question: str | None = None  # A template for what is asked about the task's document.
    prompt: str | None = None  # A template for a whole prompt.
    messages: list[Any] | Fields | str | None = None  # Messages whose contents are templates, or an expression.
    context: str | None = None  # A template for a plain text, which `continuation` goes on from.
    continuation: str | None = None  # A template for a text whose log-likelihood is wanted.
    choices: list[Any] | dict[str, Any] | None = None  # A list of options, or {option: description}.
    choices_from: str | None = None  # An expression for a row's own options.
    type: str | None = None  # "multi_label" or "ordered", or a kind of request such as "embedding".
    condition: str | None = None  # The key `if`: an expression that says of which rows the question is asked.
    gold: str | None = None  # An expression for the right answer.
    extract: str | None = None  # The rule that finds the short answer in a generated text (`core/extraction.py`).
    tools: list[Any] | str | None = None  # The functions that the model may call, or an expression for them.
    examples: list[Fields] | ExampleFile | None = None  # Few-shot examples.
    head: str | None = None  # The path of a linear probe that `tune` fitted.
    prior: str | None = None  # "batch" corrects for the model's overall bias towards some options. "none" does not.
    # These three let a student answer. Each promises a share of agreement with the model: on all rows, or by option.
    agreement: float | None = None
    recall: dict[str, float] | None = None
    precision: dict[str, float] | None = None
    # Request settings for this question alone, keyed by their names in the OPTIONS table. `system` is a template.
    settings: Fields = {}

    @property
    def has_choices(self) -> bool:
        """Whether the answer is chosen from a set of options. Such a question is called a decision."""
        return self.choices is not None or self.choices_from is not None

    @property
    def named_kind(self) -> str | None:
        """The kind of request that it asks for, unless that is a generation or a language model's decision."""
        if self.type is None and self.continuation is not None:
            return LOGLIKELIHOOD
        return kind_named_by(self.type)

    @property
    def encoder_kind(self) -> str | None:
        """The kind of encoder that its `type` asks for, if any."""
        return self.named_kind if self.named_kind in ENCODER_KINDS else None

    @property
    def is_about_document(self) -> bool:
        """Whether the model is shown the task's document. With an input of its own, it is not."""
        return self.prompt is None and self.messages is None and self.context is None

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def with_settings(self, **settings: Any) -> Self:
        return self.replace(settings=self.settings | settings)

    def to_dict(self) -> Fields:
        """Return the keys and values that a task file has for this question."""
        content = _without_none({key: getattr(self, field_of(key)) for key in QUESTION_KEYS})
        if isinstance(self.examples, ExampleFile):
            content["examples"] = self.examples.to_dict()
        return content | self.settings

    @classmethod
    def from_dict(cls, content: Fields) -> Self:
        """Rebuild a question from the result of `to_dict`, without validating it."""
        keys = {field_of(key): value for key, value in content.items() if key in QUESTION_KEYS}
        settings = {name: value for name, value in content.items() if name not in QUESTION_KEYS}
        examples = keys.get("examples")
        if isinstance(examples, dict):
            keys["examples"] = ExampleFile(examples["from"], examples.get("per_choice"), examples.get("n"))
        return cls(**keys, settings=settings)


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """What to ask of each row of a table. Its paths are absolute."""

    id: str | None = None  # An expression for a row's id.
    where: str | None = None  # An expression that says which rows to take.
    document: str | None = None  # A template for the text that the questions are about.
    document_path: str | None = None  # An expression for the file that holds that text.
    images: str | None = None  # An expression for the paths of a row's images.
    unused: list[Any] | None = None  # Columns that are deliberately not shown to the model, so nothing warns of them.
    folder: str  # Relative paths written inside a template or expression are resolved against this folder.
    # Keys that correspond to command-line flags, by their names in the OPTIONS table. `system` is a template.
    settings: Fields = {}
    questions: dict[str, Question]  # Keyed by question id. A question at the top level of the file has the id "".

    @property
    def flags(self) -> Fields:
        """The settings to apply as flags. This excludes `system`, a template that the questions fill in per row."""
        return {name: value for name, value in self.settings.items() if name != "system"}

    @property
    def reads_files(self) -> bool:
        """Whether the task reads documents or images from paths in the rows."""
        return self.document_path is not None or self.images is not None

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def with_settings(self, **settings: Any) -> Self:
        return self.replace(settings=self.settings | settings)

    def strategy_key(self, question_id: str) -> str | None:
        """Return a digest of what a question asks, or None if it has no fixed choices or says how it is to be asked."""
        question = self.questions[question_id]
        has_fixed_choices = question.choices is not None and (
            question.type is None or folded(question.type) == "ordered"
        )
        says_how = question.examples is not None or question.head is not None or question.prior is not None
        if not has_fixed_choices or says_how or question.question is None or question.tools is not None:
            return None
        if question.condition is not None:  # A sample of all rows would mislead about those that it is asked of.
            return None
        system = question.settings.get("system", self.settings.get("system"))
        option_order = list(question.choices or ())  # A digest ignores the order of a dict's keys.
        wording = [self.document, self.document_path, system, question.question, option_order, question.choices]
        return content_hash(wording)

    def asking_only(self, question_id: str, question: Question) -> Self:
        """Return a copy of the task that asks only this question, and of every row."""
        return self.replace(questions={question_id: question.replace(condition=None)})

    def for_examples(self, question_id: str, question: Question) -> Self:
        """Return a copy for parsing few-shot examples: it asks only this question, and has no `id` or `where`."""
        return self.asking_only(question_id, question).replace(id=None, where=None)

    def to_dict(self) -> Fields:
        """Return the task as the keys and values of a task file."""
        content = _without_none({key: getattr(self, key) for key in TASK_KEYS})
        questions = {question_id: question.to_dict() for question_id, question in self.questions.items()}
        return content | self.settings | {"questions": questions}

    @classmethod
    def from_dict(cls, content: Fields) -> Self:
        """Rebuild a task from the result of `to_dict`, such as the copy in an output folder, without validating it."""
        keys: Fields = {"folder": "."} | {key: value for key, value in content.items() if key in TASK_KEYS}
        settings = {name: value for name, value in content.items() if name not in (*TASK_KEYS, "questions")}
        written_questions = content.get("questions", {})
        questions = {question_id: Question.from_dict(keys) for question_id, keys in written_questions.items()}
        return cls(**keys, settings=settings, questions=questions)


# The keys of a task file that are not settings.
QUESTION_KEYS = tuple("if" if key == "condition" else key for key in Question.__struct_fields__ if key != "settings")
TASK_KEYS = tuple(key for key in Task.__struct_fields__ if key not in ("settings", "questions"))


def field_of(key: str) -> str:
    """Return the field of `Question` that holds a key's value. Python does not allow a field that is named `if`."""
    return "condition" if key == "if" else key


def place_of(task_name: str, question_id: str) -> str:
    """Return a question's name for error messages, such as "the task, question 'topic'"."""
    return f"{task_name}, question '{question_id}'" if question_id else task_name


def _without_none(content: Fields) -> Fields:
    return {key: value for key, value in content.items() if value is not None}
