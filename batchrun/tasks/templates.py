"""Compiles and runs a task's Jinja: a `Template` gives a string for each row, and an `Expression` gives a value.

`rows.py` and `questions.py` compile each once, and call it for every row. The `notation` argument says how the row's
file writes numbers, such as with a decimal comma.

A control token is a special token like <|im_end|>. A template's literal text may use one, but text from a row's cells
must never be tokenised as one.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jinja2 import Environment, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes

from batchrun.core.errors import ErrorCode, Refusal, RowError, one_line
from batchrun.manifests.earlier import EarlierCell
from batchrun.manifests.record import Fields, Notation, folded
from batchrun.tasks import filters, limits
from batchrun.tasks.cells import MAX_QUOTED_CHARACTERS, CellError
from batchrun.tasks.null import NULL, or_null
from batchrun.tasks.rewrite import rewritten
from batchrun.tasks.sandbox import HELPERS, ByValueEnvironment, DataText, TextEnvironment

_ENVIRONMENT = ByValueEnvironment()
_EARLIER_ENVIRONMENT = TextEnvironment()  # This reproduces the prompts of releases up to 0.3.
ABSENT = object()  # This marks a missing column, since None is an empty cell.
_JINJA_MARKS = ("{{", "{%", "{#")
_CONTROL_TOKEN_MARKS = "<>[]|"  # A text without any of these characters cannot contain a control token.
# This matches Python's error messages for a numeric format, like %.2f or {:d}, that is applied to a string.
_NUMBER_FORMAT_ON_TEXT = re.compile(r"real number|Unknown format code|Cannot specify ',' with")
_LONE_EQUALS_SIGN = re.compile(r"(?<![=!<>])=(?!=)")


class ColumnReference(NamedTuple):
    """A plain `{{ column }}` or `{{ row["column"] }}` in a template."""

    name: str


class _Compiled:
    """The base class of `Template` and `Expression`. It compiles Jinja and runs it on a row."""

    def __init__(self, key: str, source: str, where: str, earlier_rules: bool = False) -> None:
        """Compile `source`, the value of the task file's `key`. `where` names the task or question in error messages.

        With `earlier_rules`, cells are treated as plain strings, as in releases up to 0.3.
        """
        self.key = key
        self.source = source
        self._earlier_rules = earlier_rules
        environment = _EARLIER_ENVIRONMENT if earlier_rules else _ENVIRONMENT
        jinja_source = self._as_jinja(source)
        try:
            # Parse twice: `rewritten` changes its tree in place, and `self.tree` must stay as the user wrote it.
            self.tree = environment.parse(jinja_source)
            runnable = environment.parse(jinja_source)
            if not earlier_rules:
                _refuse_chained_powers(environment, jinja_source)
                is_condition = key in ("where", "if")
                runnable = rewritten(runnable, is_expression=isinstance(self, Expression), is_condition=is_condition)
                runnable.set_environment(environment)
            variables = meta.find_undeclared_variables(runnable)
            self._template = environment.from_string(runnable)
        except TemplateSyntaxError as error:
            hint = self._syntax_hint(source)
            raise Refusal(f"{where}: '{key}' is not valid Jinja ({one_line(error)}); {hint}") from error
        # A template refers to a column either directly, as `price`, or through the whole row, as `row["price"]`.
        self._variables = sorted(variables - {"row"})
        self._uses_row_variable = "row" in variables
        self._columns_of_row = list(_columns_of_row(self.tree))
        # Only filters, tests and calls use the notation and the budget (the limit on a template's work for one row).
        computing_node = runnable.find((nodes.Filter, nodes.Test, nodes.Call))  # type: ignore[arg-type]
        self._computes = computing_node is not None
        # These are all the columns that the source refers to.
        self.columns = sorted({*self._variables, *self._columns_of_row} - HELPERS.keys())

    def _as_jinja(self, source: str) -> str:
        """Return the Jinja template that runs for this source."""
        raise NotImplementedError

    def _syntax_hint(self, source: str) -> str:
        return 'a column with a space in its name is row["its name"]'

    def _run(self, row: Fields, notation: Notation, wrap: Callable[[Any], Any] = or_null) -> tuple[list[str], Any]:
        """Run the Jinja on a row, applying `wrap` to each cell that it names. Raise RowError if it fails.

        Return (printed strings, value of the variable `result`). A template uses the first, an expression the second.
        """
        variables = _cells_named(self._variables, row, wrap)
        if self._uses_row_variable:
            variables["row"] = row | _cells_named(self._columns_of_row, row, wrap)
        if self._computes:
            variables[filters.NOTATION] = notation
            variables[filters.BUDGET] = limits.Budget()
        # `render` would join the printed strings and discard `result`, so use Jinja's lower-level API.
        context = self._template.new_context(HELPERS | variables, shared=True)
        try:
            pieces = list(self._template.root_render_func(context))
            return pieces, _as_plain_data(context.vars.get("result"))
        except CellError as error:
            raise self._cell_error(error, row) from error
        except UndefinedError as error:
            problem = f"the task's '{self.key}' needs what this row lacks ({one_line(error)}); add it, or use |default"
            raise RowError(ErrorCode.MISSING_FIELD, None, problem) from error
        except Exception as error:  # An expression can raise anything.
            remedy = "fix one or the other"
            if _NUMBER_FORMAT_ON_TEXT.search(str(error)) and not self._earlier_rules:
                remedy = "to format a cell as a number, give it |number, and |default(0) if it may be empty"
            problem = f"the task's '{self.key}' fails on this row ({one_line(error)}); {remedy}"
            raise RowError(ErrorCode.BAD_FIELD, None, problem) from error

    def _cell_error(self, error: CellError, row: Fields) -> RowError:
        """Convert a CellError to a RowError. It names a column only if the bad value equals that column's cell."""
        column = next((name for name in self.columns if cell_of(row, name) == error.cell), None)
        if column is None:
            reference = "it"
        elif column.isidentifier():
            reference = column
        else:
            reference = f"row[{column!r}]"
        problem = error.problem.replace("COLUMN", reference)  # COLUMN is a placeholder in CellError messages.
        quoted = str(error.cell)[:MAX_QUOTED_CHARACTERS]
        return RowError(ErrorCode.BAD_FIELD, column, f"in the task's '{self.key}', {quoted!r} {problem}")


class Template(_Compiled):
    """A text into which a row's cells are inserted, such as a task's `document`."""

    def __init__(self, key: str, source: str, where: str, earlier_rules: bool = False) -> None:
        super().__init__(key, source, where, earlier_rules)
        # These are the pieces of text outside Jinja's tags.
        self.literals = {node.data for node in self.tree.find_all(nodes.TemplateData)}
        self.is_constant = not any(mark in source for mark in _JINJA_MARKS)

    def _as_jinja(self, source: str) -> str:
        return source + "\n"  # Jinja drops one trailing newline, so add one to preserve the source's own.

    def plain_parts(self) -> list[str | ColumnReference] | None:
        """Return the literal texts and column references in order, or None if the template uses any other Jinja."""
        if self.is_constant:
            return [self.source]
        parts: list[str | ColumnReference] = []
        for statement in self.tree.body:
            if not isinstance(statement, nodes.Output):
                return None
            for node in statement.nodes:
                match node:
                    case nodes.TemplateData(data=text):
                        parts.append(text)
                    case nodes.Name(name=name) if name in self.columns and name != "row":
                        parts.append(ColumnReference(name))
                    case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=str(name))):
                        parts.append(ColumnReference(name))
                    case _:
                        return None
        return parts

    def __call__(self, row: Fields, notation: Notation) -> str:
        """Return the text for this row, or raise RowError."""
        if self.is_constant:
            return self.source
        pieces, _ = self._run(row, notation)
        return _joined(pieces)

    def with_spans(self, row: Fields, notation: Notation) -> tuple[str, list[int]]:
        """Return the text, and the spans in it that came from the row, as [start, end, start, end, ...].

        The list is empty if those spans cannot contain a control token.
        """
        if self.is_constant:
            return self.source, []
        pieces, _ = self._run(row, notation)
        bounds: list[int] = []
        data_pieces = []
        start = 0
        for piece in pieces:
            end = start + len(piece)
            is_from_row = type(piece) is DataText or piece not in self.literals
            if is_from_row:
                data_pieces.append(piece)
                if bounds and bounds[-1] == start:
                    bounds[-1] = end  # Merge adjacent spans, since each could hold half of a control token.
                else:
                    bounds += (start, end)
            start = end
        data = "".join(data_pieces)
        may_hold_control_token = any(mark in data for mark in _CONTROL_TOKEN_MARKS)
        if not may_hold_control_token:
            bounds = []
        return _joined(pieces), bounds


class Expression(_Compiled):
    """A value that is computed from a row's cells, such as a task's `id` or `where`."""

    def __init__(self, key: str, source: str, where: str, earlier_rules: bool = False) -> None:
        source = source.strip()
        is_in_braces = source.startswith("{{") and source.endswith("}}") and source.count("{{") == 1
        if is_in_braces:
            source = source.removeprefix("{{").removesuffix("}}").strip()
        super().__init__(key, source, where, earlier_rules)
        # If the whole expression is just a column's name, this is that name.
        self.column = source if [source] == self.columns else None

    def _as_jinja(self, source: str) -> str:
        return "{% set result = (" + source + ") %}"

    def _syntax_hint(self, source: str) -> str:
        if "{{" in source:
            return "it is an expression, so leave out the braces, and join texts with ~"
        if _LONE_EQUALS_SIGN.search(source):
            return "to compare, write =="
        return super()._syntax_hint(source)

    def __call__(self, row: Fields, notation: Notation) -> Any:
        """Return the value for this row, or raise RowError. An empty cell is None."""
        if self.column:
            cell = row.get(self.column)
            if type(cell) in (str, int):  # This is a fast path: Jinja would return the cell unchanged.
                return cell
        _, result = self._run(row, notation)
        return result

    def holds(self, row: Fields, notation: Notation) -> bool:
        """Return whether the expression, as a condition, is true of this row."""
        wrap = _as_earlier_cell if self._earlier_rules else or_null
        _, result = self._run(row, notation, wrap)
        return bool(result)


def _refuse_chained_powers(environment: Environment, source: str) -> None:
    """Refuse `a ** b ** c`. Jinja reads it as `(a ** b) ** c`, but Python and mathematics as `a ** (b ** c)`."""
    tokens = [token.type for token in environment.lexer.tokenize(source)]
    # Look for two `**` tokens with a single operand token between them.
    if any(first == third == "pow" for first, third in zip(tokens, tokens[2:], strict=False)):
        raise TemplateSyntaxError("a ** b ** c has two readings, so it needs parentheses", 1)


def _joined(pieces: list[str]) -> str:
    """Join the pieces. The leading "" ensures a plain str, even if the only piece is a `DataText`."""
    return "".join(["", *pieces])


def _as_earlier_cell(value: Any) -> Any:
    """Wrap a cell so that it compares as it did in a task's `where` in releases up to 0.3."""
    return EarlierCell(value) if type(value) is str else or_null(value)


def _cells_named(names: list[str], row: Fields, wrap: Callable[[Any], Any]) -> Fields:
    """Return {name: wrap(cell)} for these column names, skipping any that the row lacks."""
    cells = {}
    for name in names:
        cell = cell_of(row, name)
        if cell is not ABSENT:
            cells[name] = wrap(cell)
    return cells


def cell_of(row: Fields, name: str) -> Any:
    """Return the column's cell, or ABSENT. Try the exact name first, and then ignore letter case."""
    if name in row:
        return row[name]
    return next((cell for column, cell in row.items() if folded(column) == folded(name)), ABSENT)


def _columns_of_row(tree: nodes.Template) -> Iterator[str]:
    """Yield the columns that the template names as row.name or row["name"]."""
    for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
        match node:
            # Names like `row.items` and `row.get` are taken for dict methods, not columns.
            case nodes.Getattr(node=nodes.Name(name="row"), attr=name) if not hasattr(dict, name):
                yield name
            case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=str(name))):
                yield name


def _as_plain_data(value: Any) -> Any:
    """Return an expression's result without Jinja's own types in it."""
    if value is NULL:
        return None
    if isinstance(value, Undefined):
        return str(value)  # Converting an undefined variable raises Jinja's UndefinedError, which `_run` reports.
    if isinstance(value, list | tuple | Iterator | range):
        return [_as_plain_data(item) for item in value]
    return value
