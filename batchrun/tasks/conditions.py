"""Compiles a question's `if`, which may read a row's cells and the answers to earlier questions about that row.

An answer has the names of its columns in the wide table, such as `team_label`. `jobs/conditions.py` holds a request
back until those answers are there, and then calls `holds`.
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.kinds import KINDS
from batchrun.core.properties import member_at, property_types
from batchrun.core.requests import AnswerPart, Condition, Query, Request
from batchrun.manifests.record import Fields, Notation, folded
from batchrun.tasks.fixed_tests import refuse_fixed_tests, schema_in
from batchrun.tasks.task import THE_TASK, Question, Task, place_of
from batchrun.tasks.templates import ABSENT, Expression, cell_of

# The column of the results that gives each ending of an answer's name.
_COLUMN_OF_ENDING = {
    "label": "choice",
    "labels": "labels",
    "confidence": "probabilities",
    "expected": "expected_value",
    "text": "text",
    "score": "score",
    "loglikelihood": "loglikelihood",
    "perplexity": "perplexity",
}
ANSWER_COLUMNS = list(_COLUMN_OF_ENDING.values())


class CompiledCondition:
    """The `if` of one question of a task. It implements the parser's `TaskCondition` protocol."""

    def __init__(self, task: Task, question_id: str, defaults: Fields) -> None:
        """Compile it, or raise Refusal. `defaults` holds the request settings from command-line flags."""
        self._task = task
        self._where = place_of(THE_TASK, question_id)
        expression = Expression("if", str(task.questions[question_id].condition), self._where)
        self._source = expression.source

        question_ids = list(task.questions)
        earlier_ids = question_ids[: question_ids.index(question_id)]
        all_parts: dict[str, AnswerPart] = {}
        for other_id, other in task.questions.items():
            all_parts = _parts_of(other_id, other, task.settings | defaults | other.settings) | all_parts
        readable = [name for name, part in all_parts.items() if part.question_id in earlier_ids]
        # This is the advice for a table that lacks one of `columns`.
        self.remedy = "fix the task's 'if'"
        if readable:
            self.remedy += f", which may also read the earlier answers {', '.join(readable)}"

        self._parts = {name: all_parts[folded(name)] for name in expression.columns if folded(name) in all_parts}
        self.columns = [name for name in expression.columns if name not in self._parts]  # These are the table's own.
        self._refuse_bare_ids(earlier_ids)
        self._refuse_unreadable_answers(earlier_ids)
        refuse_fixed_tests(expression.tree, self._parts, task, defaults, self._where)

    def of_row(self, row: Fields, notation: Notation, earlier: Sequence[Request]) -> Condition:
        """Return the condition for a row, given the requests of its earlier questions, or raise RowError."""
        read_ids = {part.question_id for part in self._parts.values()}
        request_hashes = {}
        is_deterministic = True
        for request in earlier:
            if request.question_id not in read_ids:
                continue
            if not isinstance(request.query, Query):
                raise unanswered(request.question_id, ErrorCode.BAD_FIELD, remedy="fix that")
            request_hashes[request.question_id] = request.request_hash
            is_deterministic &= request.query.is_deterministic
        cells = {name: cell for name in self.columns if (cell := cell_of(row, name)) is not ABSENT}
        return Condition(self._source, cells, notation.value, self._parts, request_hashes, is_deterministic)

    def _refuse_bare_ids(self, earlier_ids: list[str]) -> None:
        """Refuse `team == "billing"`, which would read the table's column where the answer was probably meant."""
        for name in self.columns:
            if folded(name) in map(folded, earlier_ids):
                raise Refusal(
                    f"{self._where}: '{name}' is a question, and no value; {self.remedy}. To read a column of that "
                    "name, give the question another"
                )

    def _refuse_unreadable_answers(self, earlier_ids: list[str]) -> None:
        for name, part in self._parts.items():
            if part.question_id not in earlier_ids:
                raise Refusal(f"{self._where}: 'if' reads '{name}', but can read only the questions above its own")
            if self._task.questions[part.question_id].prior == "batch":
                raise Refusal(
                    f"{self._where}: 'if' reads '{name}', which 'prior: batch' changes once all rows are answered; "
                    "remove 'prior', or ask this question in a second pass"
                )


def holds(condition: Condition, answers: Mapping[str, Mapping[str, Any]]) -> bool:
    """Return whether the condition is true, or raise RowError. `answers` has ANSWER_COLUMNS by question id."""
    values = {name: _value_of(part, answers[part.question_id]) for name, part in condition.parts.items()}
    return _compiled(condition.source).holds(condition.cells | values, Notation(condition.notation))


def unanswered(question_id: str, code: ErrorCode, remedy: str) -> RowError:
    """Return the error of a request whose condition reads a request that has failed."""
    return RowError(code, None, f"its 'if' reads the question '{question_id}', which has an error here; {remedy}")


@lru_cache(maxsize=256)
def _compiled(source: str) -> Expression:
    return Expression("if", source, THE_TASK)


def _value_of(part: AnswerPart, answer: Mapping[str, Any]) -> Any:
    value = answer[part.column]
    if value is None:
        return None
    if part.column == "probabilities":
        return max(value)
    if part.path:
        return member_at(json.loads(value), part.path)
    return value


def _parts_of(question_id: str, question: Question, settings: Fields) -> dict[str, AnswerPart]:
    """Return what a condition can read of a question's answer, by name in lower case."""
    parts = {}
    endings = _endings_of(question)
    schema = schema_in(settings)
    has_one_json_text = schema and "text" in endings and settings.get("long") != "chunks"
    if has_one_json_text:
        for path in property_types(schema):
            parts["_".join((question_id, *path))] = AnswerPart(question_id, "text", path)
    for ending in endings:
        parts[f"{question_id}_{ending}"] = AnswerPart(question_id, _COLUMN_OF_ENDING[ending])
    return {folded(name): part for name, part in parts.items()}


def _endings_of(question: Question) -> list[str]:
    if question.named_kind:
        endings = [*KINDS[question.named_kind].wide_columns, *(["score"] if question.encoder_kind else [])]
        return [ending for ending in endings if ending in _COLUMN_OF_ENDING]
    if not question.has_choices:
        return ["text"]
    question_type = folded(question.type).replace("-", "_")
    if question_type == "multi_label":
        return ["labels"]
    if question_type == "ordered":
        return ["label", "confidence", "expected"]
    return ["label", "confidence"]
