"""Adds to stored rows the short answers that their questions' `extract` rules find in the texts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from batchrun.core.columns import has_value
from batchrun.core.extraction import WHOLE_TEXT
from batchrun.core.kinds import GENERATION
from batchrun.io.keys import strings_of
from batchrun.quality.answers import Vote, extract, majority
from batchrun.quality.text_grading import samples_in
from batchrun.tasks.task import Task


@dataclass(frozen=True)
class Extraction:
    """The rule for each question."""

    by_question: Mapping[str | None, str] = field(default_factory=dict)
    for_all: str | None = None  # The value of --extract, which overrides the task.

    @classmethod
    def of_task(cls, task: Task | None, for_all: str | None) -> "Extraction":
        questions = task.questions.items() if task else ()
        return cls({name or None: question.extract for name, question in questions if question.extract}, for_all)

    def rule_of(self, question_id: str | None) -> str | None:
        """Return a question's rule, or None if nothing says what it is."""
        return self.for_all or self.by_question.get(question_id)

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the table with the columns `answer` and `votes`, the share of the samples that give that answer."""
        if not (self.by_question or self.for_all):
            return table
        votes: list[Vote | None] = [None] * len(table)
        rows = np.flatnonzero(has_value(table["status"], "ok") & has_value(table["kind"], GENERATION))
        question_ids = strings_of(table["question_id"].take(rows))
        for row, question_id, texts in zip(rows, question_ids, samples_in(table, rows), strict=True):
            rule = self.rule_of(question_id)
            if rule and rule != WHOLE_TEXT:
                votes[row] = majority([extract(text, rule) for text in texts])
        table = table.append_column("answer", pa.array([vote and vote.answer for vote in votes], pa.string()))
        return table.append_column("votes", pa.array([vote and vote.share for vote in votes], pa.float64()))
