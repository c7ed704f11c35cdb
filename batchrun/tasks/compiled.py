"""The compiled task that the record parser applies to each row, and the two ways to make one.

A task file gives templates and expressions. The flag --questions gives plain texts and the names of two columns.
`earlier_rules` says that the task is compiled as releases up to 0.3 did, to read an output that one of them wrote.
"""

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
    """A task that is ready for rows. It is the parser's `RunnableTask`."""

    name: str  # What a message calls it.
    rows: "TemplateRows | ColumnRows"  # Finds a row's id, its document and its metadata.
    questions: "Sequence[TemplateQuestion | PlainQuestion]"
    splitter: TemplateSplitter | PlainSplitter | None  # Does the same for many rows at once, if the task allows it.


@dataclass(frozen=True)
class FileTask:
    """A task file's task, with what the files that it names hold. It is a `TaskSource` for a `Reading`."""

    task: Task
    attached: dict[str, Fields] = field(default_factory=dict)  # By question id: further fields for its requests.

    def compile(self, defaults: Fields, advice: Advice, earlier_rules: bool) -> CompiledTask:
        """Compile the templates and expressions, and refuse a task that could not give meaningful answers."""
        # These import jinja2.
        from batchrun.tasks.questions import TemplateQuestion
        from batchrun.tasks.rows import TemplateRows

        system = None if "system" in defaults else self.task.settings.get("system")  # A flag overrides the task's.
        questions = [
            TemplateQuestion(
                question_id,
                question,
                system=system,
                attached=self.attached.get(question_id, {}),
                earlier_rules=earlier_rules,
            )
            for question_id, question in self.task.questions.items()
        ]
        rows = TemplateRows(self.task, questions, advice, earlier_rules)
        splitter = TemplateSplitter(rows, questions) if TemplateSplitter.suits(rows, questions) else None
        return CompiledTask(THE_TASK, rows, questions, splitter)


@dataclass(frozen=True)
class FlagTask:
    """The task that --questions makes with --id-field and --document-field. It is a `TaskSource` for a `Reading`."""

    columns: Columns
    questions: list[Fields]  # As the file has them. Their texts are never templates.

    def compile(self, defaults: Fields, advice: Advice, earlier_rules: bool) -> CompiledTask:
        """Check the questions, and sort their keys into request fields and metadata, once for all rows."""
        slots = {} if earlier_rules else slots_of_job(self.questions, defaults)
        questions = plain_questions(self.questions, defaults, earlier_rules)
        rows = ColumnRows(self.columns, slots, advice)
        return CompiledTask(QUESTIONS_FLAG, rows, questions, PlainSplitter(rows, questions))
