"""A task and its questions, as typed data. `file` makes them from what a user wrote, and checks them.

A key that was not given is None. `to_dict` gives the form that outputs keep and that stored digests are made of.
"""

from typing import Any, Self

import msgspec

from batchrun.manifests.record import Fields

THE_TASK = "the task"  # What messages call it, once its file's name is no longer at hand.


class ExampleFile(msgspec.Struct, frozen=True):
    """A table from which a question takes its few-shot examples. At most one of the two counts is given."""

    path: str
    per_choice: int | None = None
    n: int | None = None

    def to_dict(self) -> Fields:
        return _without_absent({"from": self.path, "per_choice": self.per_choice, "n": self.n})


class Question(msgspec.Struct, frozen=True, kw_only=True):
    """One thing that a task asks of every row. It has exactly one of `question`, `prompt` and `messages`."""

    question: str | None = None  # A template for what is asked about the task's document.
    prompt: str | None = None  # A template for a whole prompt.
    messages: list[Any] | Fields | str | None = None  # A chat of templates, or an expression that gives a chat.
    choices: list[Any] | dict[str, Any] | None = None  # The options, or their descriptions by option.
    choices_from: str | None = None  # An expression for a row's own options.
    type: str | None = None  # "multi_label" or "ordered".
    gold: str | None = None  # An expression for the right answer.
    tools: list[Any] | str | None = None  # The functions that the model may call, or an expression for them.
    examples: list[Fields] | ExampleFile | None = None  # Few-shot examples.
    head: str | None = None  # The path of a linear probe that `tune` fitted.
    prior: str | None = None  # "batch" or "none": whether a decision is corrected for a bias towards some options.
    settings: Fields = {}  # Its own request settings, by the names in OPTIONS. `system` is a template.

    @property
    def has_choices(self) -> bool:
        """Whether it is a decision: a question whose answer is one of some options."""
        return self.choices is not None or self.choices_from is not None

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def with_settings(self, **settings: Any) -> Self:
        return self.replace(settings=self.settings | settings)

    def to_dict(self) -> Fields:
        """Return the keys and values that a task file has for this question."""
        content = _without_absent({key: getattr(self, key) for key in QUESTION_KEYS})
        if isinstance(self.examples, ExampleFile):
            content["examples"] = self.examples.to_dict()
        return content | self.settings

    @classmethod
    def from_dict(cls, content: Fields) -> Self:
        """Return the question for which `to_dict` gave this. Nothing is checked."""
        keys = {key: value for key, value in content.items() if key in QUESTION_KEYS}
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
    unused: list[Any] | None = None  # Columns that are left out on purpose.
    folder: str  # What a path that a template spells out is relative to.
    settings: Fields = {}  # Keys that stand for flags, by the names in OPTIONS. `system` is a template.
    questions: dict[str, Question]  # By id, which is empty for a question at the top level of the file.

    @property
    def flags(self) -> Fields:
        """The settings that stand for flags. The system message is a template, and belongs to the questions."""
        return {name: value for name, value in self.settings.items() if name != "system"}

    @property
    def reads_files(self) -> bool:
        """Whether its rows name files: documents or images."""
        return self.document_path is not None or self.images is not None

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def with_settings(self, **settings: Any) -> Self:
        return self.replace(settings=self.settings | settings)

    def asking_only(self, question_id: str, question: Question) -> Self:
        """Return the task with this question in place of all of its own."""
        return self.replace(questions={question_id: question})

    def for_examples(self, question_id: str, question: Question) -> Self:
        """Return the task that asks this question of few-shot examples, which have no id and are never left out."""
        return self.replace(id=None, where=None, questions={question_id: question})

    def to_dict(self) -> Fields:
        """Return the content of a file that holds this task."""
        content = _without_absent({key: getattr(self, key) for key in TASK_KEYS})
        questions = {question_id: question.to_dict() for question_id, question in self.questions.items()}
        return content | self.settings | {"questions": questions}

    @classmethod
    def from_dict(cls, content: Fields) -> Self:
        """Return the task for which `to_dict` gave this, such as an output's copy. Nothing is checked."""
        keys: Fields = {"folder": "."} | {key: value for key, value in content.items() if key in TASK_KEYS}
        settings = {name: value for name, value in content.items() if name not in (*TASK_KEYS, "questions")}
        written_questions = content.get("questions", {})
        questions = {question_id: Question.from_dict(keys) for question_id, keys in written_questions.items()}
        return cls(**keys, settings=settings, questions=questions)


# The keys of a task file that are not settings.
QUESTION_KEYS = tuple(key for key in Question.__struct_fields__ if key != "settings")
TASK_KEYS = tuple(key for key in Task.__struct_fields__ if key not in ("settings", "questions"))


def place_of(task_name: str, question_id: str) -> str:
    """Return how a message names a question of a task."""
    return f"{task_name}, question '{question_id}'" if question_id else task_name


def _without_absent(content: Fields) -> Fields:
    return {key: value for key, value in content.items() if value is not None}
