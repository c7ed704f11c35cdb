"""Finds a gold value (a row's right answer) that a template shows to the model, which would make accuracy meaningless.

`questions.py` calls it before the run. The check is static: it inspects Jinja's syntax trees, and never reads a row.
"""

from collections.abc import Iterator
from typing import Any

from jinja2 import nodes

from batchrun.manifests.record import folded

# A path is a column's lower-case name followed by any nested keys, so post.label is ("post", "label"). The empty path
# stands for the whole row.
CellPath = tuple[Any, ...]

# The output of these filters and methods still reveals their input, as in label|upper.
_TEXT_FILTERS = ("trim", "lower", "upper", "title", "capitalize", "truncate")
_CONVERTING_FILTERS = ("string", "int", "float", "number", "round", "default", "d", "tojson")
_LIST_FILTERS = ("join", "list", "first", "last", "sort")
_REVEALING_FILTERS = _TEXT_FILTERS + _CONVERTING_FILTERS + _LIST_FILTERS
_REVEALING_METHODS = ("strip", "lower", "upper", "title", "capitalize", "items", "values")


def leaked_column(gold: nodes.Template, template: nodes.Template) -> str | None:
    """Return the column that `gold` takes its value from, if the template shows that value.

    A computed gold value, like `a + b`, does not count as leaked when the template shows `a` and `b`.
    """
    assignment: Any = gold.body[0]  # An expression is compiled as {% set result = ... %}.
    for source in _sources(assignment.node):
        for shown in _shown(template):
            # It is a leak if either path is a prefix of the other. For example, printing post reveals post.label.
            depth = min(len(source), len(shown))
            if source and source[:depth] == shown[:depth]:
                return str(source[0])
    return None


def _sources(node: Any) -> Iterator[CellPath]:
    """Yield the cells that a gold expression reads its value from."""
    match node:
        # This takes part of a cell, like the result of a worked solution in answer.split("####")[-1].
        case nodes.Getitem(node=nodes.Call(node=nodes.Getattr(node=whole, attr="split" | "rsplit"))):
            yield from _revealed(whole)
        case nodes.Filter(node=inner, name=name) if name in _REVEALING_FILTERS:
            yield from _sources(inner)
        case nodes.Call(node=nodes.Getattr(node=inner, attr=name)) if name in _REVEALING_METHODS:
            yield from _sources(inner)
        case _:
            yield from _revealed(node, is_gold=True)


def _shown(template: nodes.Template) -> Iterator[CellPath]:
    """Yield the cells whose values the template prints, or that the model could infer from what it prints."""
    for output in template.find_all(nodes.Output):
        for printed in output.nodes:
            yield from _revealed(printed)
    for loop in template.find_all(nodes.For):
        yield from _revealed(loop.iter)
    for assignment in template.find_all(nodes.Assign):
        yield from _revealed(assignment.node)
    for branch in template.find_all(nodes.If):
        if isinstance(branch.test, nodes.Compare):
            yield from _revealed(branch.test)


def _revealed(node: Any, is_gold: bool = False) -> Iterator[CellPath]:
    """Yield the cells whose values can be inferred from the value of the expression `node`.

    Printing `a + b` or `a ~ b` reveals both cells. But in the gold expression, which `is_gold` marks, those operators
    compute a new value, so neither cell counts as its source.
    """
    path = _path(node)
    if path is not None:
        yield path
        return
    parts: list[Any] = []
    match node:
        case nodes.Filter(name=name) if name in _REVEALING_FILTERS:
            parts = [node.node]
        case nodes.Call(node=nodes.Getattr(node=inner, attr=name)) if name in _REVEALING_METHODS:
            parts = [inner]
        case nodes.Getitem(arg=key) if not isinstance(key, nodes.Slice):  # Like names[label].
            parts = [key]
        # Like label == "spam". A comparison with "" is harmless, since it only reveals whether the cell is empty.
        case nodes.Compare(ops=[nodes.Operand(op="eq" | "ne", expr=nodes.Const(value=value))]) if value != "":
            parts = [node.expr]
        case nodes.CondExpr():  # Like a if test else b.
            parts = [node.expr1, node.expr2]
            if isinstance(node.test, nodes.Compare):
                parts.append(node.test)
        case nodes.Filter(name="replace", args=[nodes.Const(value="_"), *_]):  # Like label|replace("_", " ").
            parts = [node.node]
        case nodes.Filter(name="format", args=arguments):  # Like "%s"|format(label).
            parts = arguments
        case nodes.Or():
            parts = [node.left, node.right]
        case nodes.Add() if not is_gold:
            parts = [node.left, node.right]
        case nodes.Concat() if not is_gold:
            parts = node.nodes
    for part in parts:
        yield from _revealed(part, is_gold)


def _path(node: Any) -> CellPath | None:
    """Return the path of a plain reference like post.label, or None for any other expression."""
    match node:
        case nodes.Name(name=name):
            return () if name == "row" else (folded(name),)
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=key)):
            parent = _path(node.node)
            if parent is None:
                return None
            # An empty parent is `row` itself, so the key is a column name. Those are compared in lower case.
            return (*parent, key) if parent else (folded(key),)
        case nodes.Call(node=nodes.Getattr(node=owner, attr="get"), args=[key, *_]):  # post.get(key) is post[key].
            return _path(nodes.Getitem(owner, key, "load"))
    return None
