"""The compiled task that the record parser applies to each row, and the two ways to make one.

A task says what to ask about each row of a table. It comes either from a task file, which has Jinja templates and
expressions, or from the --questions flag, which has plain strings and names an id column and a document column.

Both `compile` methods take the same arguments:
- `defaults` holds the request settings from command-line flags.
- `advice` issues warnings about the input, such as for a long column that the task does not use.
- `earlier_rules` compiles the task as releases up to 0.3 did, to read an output folder that one of them wrote.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from batchrun.manifests.advice import Advice
from batchrun.manifests.columns import Columns
from batchrun.manifests.record import Fields
from batchrun.tasks.columnwise import PlainSplitter, TemplateSplitter
from batchrun.tasks.plain import QUESTIONS_FLAG, ColumnRows, PlainQuestion, plain_questions, slots_of_job
from batchrun.tasks.task import THE_TASK, Task

if TYPE_CHECKING:
    from batchrun.tasks.questions import TemplateQuestion
    from batchrun.tasks.rows import TemplateRows


@dataclass(frozen=True)
class CompiledTask:
    """A task that is ready to be applied to rows. It implements the parser's `RunnableTask` protocol."""

    name: str  # Error messages refer to the task by this name.
    rows: "TemplateRows | ColumnRows"  # This extracts one row's id, document and metadata.
    questions: "Sequence[TemplateQuestion | PlainQuestion]"
    # This is a fast path that does the work of `rows` for a whole batch. It is None if the task is too complex for it.
    splitter: TemplateSplitter | PlainSplitter | None


@dataclass(frozen=True)
class FileTask:
    """A task from a task file. It implements the parser's `TaskSource` protocol."""

    task: Task
    # This maps a question id to extra request fields, loaded from the files of examples and probes that the task names.
    attached: dict[str, Fields] = field(default_factory=dict)
    # Whether the job chooses how to ask the questions that leave that open. If not, they are asked by letter.
    chooses_strategies: bool = False

    def compile(self, defaults: Fields, advice: Advice, earlier_rules: bool) -> CompiledTask:
        """Compile the templates and expressions, and refuse a task that could not give meaningful answers."""
        # These imports are deferred because they load jinja2.
        from batchrun.tasks.conditions import CompiledCondition
        from batchrun.tasks.questions import TemplateQuestion
        from batchrun.tasks.rows import TemplateRows

        # The --system flag, which arrives in `defaults`, overrides the task's own system message.
        system = None if "system" in defaults else self.task.settings.get("system")
        questions = [
            TemplateQuestion(
                question_id,
                question,
                system=system,
                attached=self._fields_added_to(question_id),
                condition=CompiledCondition(self.task, question_id, defaults) if question.condition else None,
                earlier_rules=earlier_rules,
            )
            for question_id, question in self.task.questions.items()
        ]
        rows = TemplateRows(self.task, questions, advice, earlier_rules)
        splitter = TemplateSplitter(rows, questions) if TemplateSplitter.suits(rows, questions) else None
        return CompiledTask(THE_TASK, rows, questions, splitter)

    def _fields_added_to(self, question_id: str) -> Fields:
        """Return the request fields of a question that its own keys do not hold."""
        added = self.attached.get(question_id, {})
        strategy_key = self.task.strategy_key(question_id) if self.chooses_strategies else None
        return added | {"strategy_key": strategy_key} if strategy_key else added


@dataclass(frozen=True)
class FlagTask:
    """A task from --questions, --id-field and --document-field. It implements the parser's `TaskSource` protocol."""

    columns: Columns  # This names the id column and the document column.
    questions: list[Fields]  # These are the entries of the --questions file, unchanged. They are never templates.
    first_format: float = math.inf  # The format in which the output was begun, which decides the kinds that it has.

    def compile(self, defaults: Fields, advice: Advice, earlier_rules: bool) -> CompiledTask:
        """Check the questions, and divide their keys into request fields and metadata, once for all rows."""
        # A "slot" is a name in braces, like {text}. It is never filled in, so it is an error if it names a column.
        slots = {} if earlier_rules else slots_of_job(self.questions, defaults)
        questions = plain_questions(self.questions, defaults, earlier_rules, self.first_format)
        rows = ColumnRows(self.columns, slots, advice)
        return CompiledTask(QUESTIONS_FLAG, rows, questions, PlainSplitter(rows, questions))
