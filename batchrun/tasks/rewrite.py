"""Rewrites a template's operators, conditions and loops into calls of our filters.

Cells thus stay plain text, and a template that only prints them costs nothing more.
"""

from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from batchrun.tasks.arithmetic import OPERATORS


def rewritten(tree: nodes.Template, is_expression: bool, is_condition: bool) -> nodes.Template:
    """Change the tree in place. An expression is one assignment, and of a condition only the truth counts."""
    tree = _Rewriter(is_expression).visit(tree)
    if is_condition:
        assignment: Any = tree.body[0]
        assignment.node = _as_condition(assignment.node)
    return tree.set_lineno(1)


class _Rewriter(NodeTransformer):
    """Jinja calls `visit_X` for each node of class X. The filters that it inserts are in `filters`."""

    def __init__(self, is_expression: bool) -> None:
        self._is_expression = is_expression  # In one, `id or ref` takes an id of 0.
        self._loop_depth = 0
        self._may_repeat = False  # Whether the node at hand is in a loop or a macro.

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        """Split a chain like 1 < x < 5 into its pairs."""
        sides = [node.expr, *(operand.expr for operand in node.ops)]
        are_literals = list(map(_is_literal, sides))
        sides = list(map(self.visit, sides))
        result: nodes.Expr | None = None
        for index, operand in enumerate(node.ops):
            has_literal = are_literals[index] or are_literals[index + 1]
            pair = _filter_call(
                "_compare", sides[index], nodes.Const(operand.op), sides[index + 1], nodes.Const(has_literal)
            )
            result = pair if result is None else nodes.And(result, pair)
        assert result is not None
        return result

    def _visit_arithmetic(self, node: nodes.BinExpr) -> nodes.Expr:
        left_is_text = nodes.Const(_is_text(node.left))
        right_is_text = nodes.Const(_is_text(node.right))
        left = self.visit(node.left)
        right = self.visit(node.right)
        result = _filter_call("_calculate", left, nodes.Const(node.operator), right, left_is_text, right_is_text)
        return _filter_call("_counted", result) if self._may_repeat else result

    def get_visitor(self, node: nodes.Node) -> Any:
        if isinstance(node, nodes.BinExpr) and node.operator in OPERATORS:
            return self._visit_arithmetic
        return super().get_visitor(node)

    def visit_Neg(self, node: nodes.Neg) -> nodes.Expr:
        if isinstance(node.node, nodes.Const):
            return node
        return nodes.Neg(_filter_call("number", self.visit(node.node)))

    def visit_Not(self, node: nodes.Not) -> nodes.Expr:
        return nodes.Not(_as_condition(self.visit(node.node)))

    def visit_If(self, node: nodes.If) -> nodes.Node:
        self.generic_visit(node)
        node.test = _as_condition(node.test, node.body)
        return node

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.Node:
        self.generic_visit(node)
        node.test = _as_condition(node.test, [node.expr1])
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = list(map(_with_choice_by_truth, node.nodes))
        if self._may_repeat:
            node.nodes = [
                piece if isinstance(piece, nodes.TemplateData) else _filter_call("_counted", piece)
                for piece in node.nodes
            ]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        self.generic_visit(node)
        if not self._is_expression:
            node.node = _logic_by_truth(node.node)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filter_call("_counted", node) if self._may_repeat else node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self._loop_depth += 1
        self._visit_repeated(node)
        self._loop_depth -= 1
        node.iter = _filter_call("_loop", node.iter, nodes.Const(self._loop_depth))
        if node.test is not None:
            node.test = _as_condition(node.test, node.body)
        return node

    def _visit_repeated(self, node: nodes.Node) -> nodes.Node:
        """Visit a loop or a macro. The text that is made in one counts against the budget."""
        outer_may_repeat = self._may_repeat
        self._may_repeat = True
        self.generic_visit(node)
        self._may_repeat = outer_may_repeat
        return node

    visit_Macro = _visit_repeated


def _filter_call(name: str, value: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
    """Return the node for `value|name(arguments)`."""
    keywords: list[nodes.Keyword] = []
    return nodes.Filter(value, name, list(arguments), keywords, None, None)


def _as_condition(test: Any, guarded: list[Any] | None = None) -> Any:
    """Return the test with the truth of each cell in it read by value. `guarded` is what it lets through."""
    if isinstance(test, nodes.And | nodes.Or):
        return type(test)(_as_condition(test.left, guarded), _as_condition(test.right, guarded))
    if isinstance(test, nodes.Not | nodes.Test) or (isinstance(test, nodes.Filter) and test.name == "_compare"):
        return test
    is_shown = any(test == part or test in part.find_all(nodes.Expr) for part in guarded or ())
    return _filter_call("_is_true", test, nodes.Const(is_shown))


def _with_choice_by_truth(printed: Any) -> Any:
    """Return `vip and "A" or "B"` as the choice that it stands for. A plain `a or b` still prints a cell of 0."""
    if isinstance(printed, nodes.Or) and isinstance(printed.left, nodes.And):
        chosen = printed.left.right
        return nodes.CondExpr(
            _as_condition(printed.left.left, [chosen]), nodes.Or(chosen, printed.right), printed.right
        )
    return _logic_by_truth(printed) if isinstance(printed, nodes.And) else printed


def _logic_by_truth(value: Any) -> Any:
    """Return `and` and `or` as choices between their sides, by the truth of the left one."""
    if not isinstance(value, nodes.And | nodes.Or):
        return value
    left = _logic_by_truth(value.left)
    right = _logic_by_truth(value.right)
    test = _as_condition(value.left, [left])
    return nodes.CondExpr(test, right, left) if isinstance(value, nodes.And) else nodes.CondExpr(test, left, right)


def _is_literal(node: nodes.Node) -> bool:
    """Return whether the task spells the value out."""
    if isinstance(node, nodes.List | nodes.Tuple):
        return all(map(_is_literal, node.items))
    return isinstance(node, nodes.Const)


def _is_text(node: nodes.Node) -> bool:
    """Return whether the task itself makes a text of it, whatever the cells hold."""
    if isinstance(node, nodes.Add):
        return _is_text(node.left) or _is_text(node.right)
    if isinstance(node, nodes.Filter):
        return node.name in ("string", "join", "format")
    return isinstance(node, nodes.Concat) or (isinstance(node, nodes.Const) and isinstance(node.value, str))
