"""Refuses a test in a question's `if` that the task alone shows to come out the same in every row, or to fail.

Such a test is a slip, like a misspelt label. Left alone, it would silently ask the question of no row, or of all.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from jinja2 import nodes

from batchrun.core.errors import Refusal
from batchrun.core.properties import listed_values
from batchrun.core.requests import AnswerPart
from batchrun.core.settings import checks
from batchrun.manifests.record import Fields
from batchrun.tasks.task import Task

_EQUALITIES = ("eq", "ne")
_MEMBERSHIPS = ("in", "notin")


class _Comparison(NamedTuple):
    """A variable that is compared with a constant."""

    name: str
    constant: Any
    is_searched: bool  # Whether the test is `constant in name`.


def refuse_fixed_tests(
    tree: nodes.Template, parts: dict[str, AnswerPart], task: Task, defaults: Fields, where: str
) -> None:
    """Raise Refusal for a slip in a condition. `parts` has the answers that it reads, by their names in `tree`."""
    for operand in _truth_tests(tree):
        if isinstance(operand, nodes.Const) and isinstance(operand.value, str):
            raise Refusal(f"{where}: in 'if', {operand.value!r} alone is always true; write name in ['one', 'other']")
        if isinstance(operand, nodes.Name) and operand.name in parts and parts[operand.name].column == "choice":
            raise Refusal(f"{where}: in 'if', a label is no truth value; compare it, as in {operand.name} == 'yes'")

    for comparison in _comparisons(tree):
        if comparison.name in parts:
            problem = _problem_with(comparison, parts[comparison.name], task, defaults)
            if problem:
                raise Refusal(f"{where}: 'if' compares '{comparison.name}' with {comparison.constant!r}, but {problem}")


def schema_in(settings: Fields) -> str | None:
    """Return the JSON text of the settings' schema, if they have one."""
    schema = settings.get("json_schema")
    try:
        return schema and json.dumps(checks.read_json_text(schema) if type(schema) is str else schema)
    except ValueError:  # The schema's own question is refused for this, with a better message.
        return None


def _problem_with(comparison: _Comparison, part: AnswerPart, task: Task, defaults: Fields) -> str | None:
    constant = comparison.constant
    if part.column == "probabilities":
        is_out_of_range = type(constant) in (int, float) and not 0 <= constant <= 1
        return "a confidence lies between 0 and 1" if is_out_of_range else None
    if not isinstance(constant, str) or not constant:
        return None
    if part.column == "labels" and not comparison.is_searched:
        return f"that is a list; write {constant!r} in {comparison.name}"
    if part.column != "labels" and comparison.is_searched:  # This looks for a part of a text.
        return None

    question = task.questions[part.question_id]
    choices = list(question.choices or ())
    schema = schema_in(task.settings | defaults | question.settings)
    if part.path and schema:
        choices = listed_values(schema, part.path)
    if choices and constant not in map(str, choices):
        return f"its choices are {', '.join(map(str, choices))}"
    return None


def _truth_tests(tree: nodes.Template) -> Iterator[nodes.Expr]:
    """Yield the operands whose truth alone counts: the whole condition, or those of its `and`, `or` and `not`."""
    assignment = tree.find(nodes.Assign)  # An expression is compiled as one assignment.
    assert assignment is not None
    pending = [assignment.node]
    while pending:
        node = pending.pop()
        if isinstance(node, nodes.And | nodes.Or):
            pending += (node.left, node.right)
        elif isinstance(node, nodes.Not):
            pending.append(node.node)
        elif isinstance(node, nodes.Expr):
            yield node


def _comparisons(tree: nodes.Template) -> Iterator[_Comparison]:
    """Yield each test like `name == "a"`, `name > 1`, `name in ["a", "b"]` or `"a" in name`."""
    for node in tree.find_all(nodes.Compare):
        left = node.expr
        operator = node.ops[0].op
        right = node.ops[0].expr
        is_membership = operator in _MEMBERSHIPS
        if isinstance(left, nodes.Name) and isinstance(right, nodes.List | nodes.Tuple) and is_membership:
            constants = (item.value for item in right.items if isinstance(item, nodes.Const))
            yield from (_Comparison(left.name, constant, is_searched=False) for constant in constants)
        for one, other in ((left, right), (right, left)):
            if not (isinstance(one, nodes.Name) and isinstance(other, nodes.Const)):
                continue
            if is_membership and one is right:
                yield _Comparison(one.name, other.value, is_searched=True)
            elif operator in _EQUALITIES or not (is_membership or isinstance(other.value, str)):
                yield _Comparison(one.name, other.value, is_searched=False)
