"""Rewrites the Jinja syntax tree of a task's template, so that operators, conditions and loops call our own filters.

Table cells are often strings. So `amount > 100`, for example, becomes a call of the `_compare` filter, which treats the
cell "250" as a number. The cells themselves are not converted, so a template that only prints them pays nothing extra.

The `_loop` and `_counted` filters charge loop iterations and generated characters to a per-row budget, which stops a
runaway template. `templates.py` rewrites each template once, and the filters are defined in `filters.py`.
"""

from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from batchrun.tasks.arithmetic import OPERATORS


def rewritten(tree: nodes.Template, is_expression: bool, is_condition: bool) -> nodes.Template:
    """Rewrite the tree in place, and return it.

    With `is_expression`, the tree is the single statement `{% set result = (...) %}`. With `is_condition` too, that
    expression is used only as true or false, as a task's `where` is.
    """
    tree = _Rewriter(is_expression).visit(tree)
    if is_condition:
        assignment: Any = tree.body[0]
        assignment.node = _as_condition(assignment.node)
    return tree.set_lineno(1)  # This gives a line number to the new nodes, which have none.


class _Rewriter(NodeTransformer):
    """Replaces nodes with calls of filters. Jinja calls `visit_X` for each node of class X."""

    def __init__(self, is_expression: bool) -> None:
        self._is_expression = is_expression
        self._loop_depth = 0
        self._may_repeat = False  # This is true while visiting the inside of a loop or a macro.

    def visit_Compare(self, node: nodes.Compare) -> nodes.Expr:
        """Replace each comparison with `_compare`. A chain like `1 < x < 5` becomes `1 < x and x < 5`."""
        sides = [node.expr, *(operand.expr for operand in node.ops)]
        are_literals = list(map(_is_literal, sides))
        sides = list(map(self.visit, sides))
        result: nodes.Expr | None = None
        for index, operand in enumerate(node.ops):
            has_literal = are_literals[index] or are_literals[index + 1]
            left = sides[index]
            right = sides[index + 1]
            pair = _filter_call("_compare", left, nodes.Const(operand.op), right, nodes.Const(has_literal))
            result = pair if result is None else nodes.And(result, pair)
        assert result is not None
        return result

    def _visit_arithmetic(self, node: nodes.BinExpr) -> nodes.Expr:
        """Replace an operator like `+` with `_calculate`, which is told if an operand is explicitly a string."""
        left_is_text = nodes.Const(_is_text(node.left))
        right_is_text = nodes.Const(_is_text(node.right))
        left = self.visit(node.left)
        right = self.visit(node.right)
        result = _filter_call("_calculate", left, nodes.Const(node.operator), right, left_is_text, right_is_text)
        return _filter_call("_counted", result) if self._may_repeat else result

    def get_visitor(self, node: nodes.Node) -> Any:
        """Dispatch every arithmetic operator to `_visit_arithmetic`, since Jinja has a node class for each."""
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
        """Rewrite a run of literal text (`TemplateData`) and `{{ ... }}` expressions."""
        self.generic_visit(node)
        node.nodes = list(map(_rewrite_printed_and_or, node.nodes))
        if self._may_repeat:
            node.nodes = [
                piece if isinstance(piece, nodes.TemplateData) else _filter_call("_counted", piece)
                for piece in node.nodes
            ]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        self.generic_visit(node)
        # Only rewrite a template's `{% set %}`. An expression keeps Jinja's `or`, so `id or ref` accepts the id "0".
        if not self._is_expression:
            node.node = _rewrite_and_or(node.node)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filter_call("_counted", node) if self._may_repeat else node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self._loop_depth += 1
        self._visit_repeated(node)
        self._loop_depth -= 1
        node.iter = _filter_call("_loop", node.iter, nodes.Const(self._loop_depth))
        if node.test is not None:  # This is the `if` in `{% for x in items if x %}`.
            node.test = _as_condition(node.test, node.body)
        return node

    def _visit_repeated(self, node: nodes.Node) -> nodes.Node:
        """Visit a loop or a macro, in which all generated text is charged to the budget."""
        outer_may_repeat = self._may_repeat
        self._may_repeat = True
        self.generic_visit(node)
        self._may_repeat = outer_may_repeat
        return node

    visit_Macro = _visit_repeated


def _filter_call(name: str, value: nodes.Node, *arguments: nodes.Node) -> nodes.Filter:
    """Return the node for `value|name(arguments)`."""
    keywords: list[nodes.Keyword] = []
    return nodes.Filter(value, name, list(arguments), keywords, None, None)  # The Nones stand for *args and **kwargs.


def _as_condition(test: Any, guarded: list[Any] | None = None) -> Any:
    """Wrap a test in `_is_true`, so that cells like "0" and "false" count as false.

    `guarded` holds the nodes that run if the test is true, such as the body of an `if`.
    """
    if isinstance(test, nodes.And):
        return nodes.And(_as_condition(test.left, guarded), _as_condition(test.right, guarded))
    if isinstance(test, nodes.Or):
        return nodes.Or(_as_condition(test.left, guarded), _as_condition(test.right, guarded))
    is_comparison = isinstance(test, nodes.Filter) and test.name == "_compare"
    if is_comparison or isinstance(test, nodes.Not | nodes.Test):  # These already give a bool.
        return test
    # If the guarded nodes use the tested value, as in {% if note %}{{ note }}{% endif %}, the test only asks whether
    # there is something to print. `_is_true` then treats cells like "no" and "000" as ordinary text.
    is_shown = any(test == part or test in part.find_all(nodes.Expr) for part in guarded or ())
    return _filter_call("_is_true", test, nodes.Const(is_shown))


def _rewrite_printed_and_or(printed: Any) -> Any:
    """Rewrite `and` and `or` inside `{{ ... }}`, so that a cell like "0" or "false" selects the false branch.

    `vip and "A" or "B"` becomes `("A" or "B") if vip else "B"`. A plain `a or b` is left alone, so it still prints "0".
    """
    if isinstance(printed, nodes.Or) and isinstance(printed.left, nodes.And):
        chosen = printed.left.right
        fallback = printed.right
        test = _as_condition(printed.left.left, guarded=[chosen])
        return nodes.CondExpr(test, nodes.Or(chosen, fallback), fallback)
    if isinstance(printed, nodes.And):
        return _rewrite_and_or(printed)
    return printed


def _rewrite_and_or(value: Any) -> Any:
    """Rewrite `a and b` as `b if a else a`, and `a or b` as `a if a else b`, testing `a` with `_as_condition`."""
    if not isinstance(value, nodes.And | nodes.Or):
        return value
    left = _rewrite_and_or(value.left)
    right = _rewrite_and_or(value.right)
    test = _as_condition(value.left, guarded=[left])
    if isinstance(value, nodes.And):
        return nodes.CondExpr(test, right, left)
    return nodes.CondExpr(test, left, right)


def _is_literal(node: nodes.Node) -> bool:
    """Return whether the node is a constant, or a list of constants."""
    if isinstance(node, nodes.List | nodes.Tuple):
        return all(map(_is_literal, node.items))
    return isinstance(node, nodes.Const)


def _is_text(node: nodes.Node) -> bool:
    """Return whether the node is a string whatever the cells hold, such as "abc", `a ~ b` or `a|string`."""
    if isinstance(node, nodes.Add):
        return _is_text(node.left) or _is_text(node.right)
    if isinstance(node, nodes.Filter):
        return node.name in ("string", "join", "format")
    if isinstance(node, nodes.Const):
        return isinstance(node.value, str)
    return isinstance(node, nodes.Concat)
