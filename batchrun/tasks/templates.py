"""Jinja's templates and expressions, in a sandbox, over one row at a time."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

from batchrun.core.errors import ErrorCode, Refusal, RowError, one_line
from batchrun.manifests.earlier import EarlierCell
from batchrun.manifests.record import Fields, Notation, folded
from batchrun.tasks import filters, limits
from batchrun.tasks.cells import CellError
from batchrun.tasks.comparisons import as_list
from batchrun.tasks.null import NULL, or_null
from batchrun.tasks.rewrite import rewritten

_HELPERS: dict[str, Any] = {
    "dict": dict,
    "enumerate": enumerate,
    "zip": zip,
    "range": safe_range,
    "namespace": Namespace,
}
_ABSENT = object()
_PADDING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")
# What Python says when a format like %.2f or {:d} gets a text.
_NUMBER_FORMAT_ON_TEXT = re.compile(r"real number|Unknown format code|Cannot specify ',' with")


class _Data(str):
    """What an expression put into a template."""

    def __str__(self) -> str:
        return self


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(
        value, ensure_ascii=False, indent=indent, default=lambda each: None if each is NULL else str(each)
    )


def _as_data(value: Any) -> _Data:
    if isinstance(value, bytes):
        raise TypeError("it holds bytes, which are not text")
    if isinstance(value, dict | list):
        return _Data(_as_json(value))
    return _Data("" if value is None else value)


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_as_data, optimized=False)
        self.tests["none"] = lambda value: value is None or value is NULL
        self.filters["tojson"] = _as_json  # Jinja's own escapes for HTML.
        self.globals.clear()  # So that a column may be called `range`.

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field called `items` or `values` is the user's, and not a method."""
        return or_null(obj[attribute] if type(obj) is dict and attribute in obj else super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return or_null(super().getitem(obj, argument))


class _ByValueEnvironment(_Environment):
    """It takes a cell for the number or the list that it spells, and keeps to the limits."""

    def __init__(self) -> None:
        super().__init__()
        filters.install(self)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(argument) is int:
            obj = as_list(obj)
        is_index = isinstance(argument, str) and argument.isdecimal()
        if is_index and (isinstance(obj, list | tuple) or (type(obj) is dict and argument not in obj)):
            argument = int(argument)
        return super().getitem(obj, argument)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context.parent[filters.BUDGET].take_steps(limits.STEPS_OF_A_MACRO if isinstance(function, Macro) else 1)
        if function is safe_range:
            args = tuple(int(bound) if isinstance(bound, str) else bound for bound in args)
        elif getattr(function, "__name__", None) in _PADDING_METHODS and args:
            limits.check_size(args[0])
        return super().call(context, function, *args, **kwargs)


_ENVIRONMENT = _ByValueEnvironment()
_EARLIER_ENVIRONMENT = _Environment()


class _Compiled:
    def __init__(self, key: str, source: str, where: str, earlier_rules: bool = False) -> None:
        """With `earlier_rules`, cells are text, as they were when the stored prompts were made."""
        self.key, self.source = key, source
        self._earlier_rules = earlier_rules
        environment = _EARLIER_ENVIRONMENT if earlier_rules else _ENVIRONMENT
        try:
            self.tree = environment.parse(self._as_template(source))
            runnable = environment.parse(self._as_template(source))
            if not earlier_rules:
                _refuse_chained_powers(environment, self._as_template(source))
                runnable = rewritten(runnable, isinstance(self, Expression), is_condition=key == "where")
                runnable.set_environment(environment)
            variables = meta.find_undeclared_variables(runnable)
            self._template = environment.from_string(runnable)
        except TemplateSyntaxError as error:
            raise Refusal(f"{where}: '{key}' is not valid Jinja ({one_line(error)}){self._hint(source)}") from error
        self._variables, self._takes_row = sorted(variables - {"row"}), "row" in variables
        self._computes = runnable.find((nodes.Filter, nodes.Test, nodes.Call)) is not None  # type: ignore[arg-type]
        self._of_row = list(_columns_of_row(self.tree))
        self.columns = sorted({*self._variables, *self._of_row} - _HELPERS.keys())

    def _as_template(self, source: str) -> str:
        return source

    def _hint(self, source: str) -> str:
        return '; a column with a space in its name is row["its name"]'

    def _run(self, row: Fields, notation: Notation, wrap: Callable[[Any], Any] = or_null) -> tuple[list[str], Any]:
        variables = {name: wrap(value) for name in self._variables if (value := _cell(row, name)) is not _ABSENT}
        if self._takes_row:
            named = {name: wrap(value) for name in self._of_row if (value := _cell(row, name)) is not _ABSENT}
            variables["row"] = row | named
        if self._computes:
            variables[filters.NOTATION] = notation
            variables[filters.BUDGET] = limits.Budget()
        context = self._template.new_context(_HELPERS | variables, shared=True)
        try:
            pieces = list(self._template.root_render_func(context))
            return pieces, _plain(context.vars.get("result"))
        except CellError as error:
            raise self._cell_error(error, row) from error
        except UndefinedError as error:
            problem = f"the task's '{self.key}' needs what this row lacks ({one_line(error)}); add it, or use |default"
            raise RowError(ErrorCode.MISSING_FIELD, None, problem) from error
        except Exception as error:  # An expression can raise anything.
            remedy = "mend one or the other"
            if _NUMBER_FORMAT_ON_TEXT.search(str(error)) and not self._earlier_rules:
                remedy = "to format a cell as a number, give it |number, and |default(0) if it may be empty"
            problem = f"the task's '{self.key}' fails on this row ({one_line(error)}); {remedy}"
            raise RowError(ErrorCode.BAD_FIELD, None, problem) from error

    def _cell_error(self, error: CellError, row: Fields) -> RowError:
        """Name the column that has the cell, unless the text is a part of one or was computed."""
        column = next((name for name in self.columns if _cell(row, name) == error.cell), None)
        written = "it" if column is None else column if column.isidentifier() else f"row[{column!r}]"
        problem = error.problem.replace("COLUMN", written)
        return RowError(ErrorCode.BAD_FIELD, column, f"in the task's '{self.key}', {str(error.cell)[:60]!r} {problem}")


class ColumnReference(NamedTuple):
    """A plain `{{ column }}` or `{{ row["column"] }}` in a template."""

    name: str


class Template(_Compiled):
    def __init__(self, key: str, source: str, where: str, earlier_rules: bool = False) -> None:
        super().__init__(key, source, where, earlier_rules)
        self.literals = {each.data for each in self.tree.find_all(nodes.TemplateData)}
        self.is_constant = not any(mark in source for mark in ("{{", "{%", "{#"))

    def _as_template(self, source: str) -> str:
        return source + "\n"  # Jinja drops the last one.

    def plain_parts(self) -> list[str | ColumnReference] | None:
        """Return its literal texts and its columns in order, or None if it has any other Jinja."""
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
        return self.source if self.is_constant else "".join(["", *self._run(row, notation)[0]])

    def with_spans(self, row: Fields, notation: Notation) -> tuple[str, list[int]]:
        """With the start and end of each piece that came from the row, unless none could hold a control token."""
        text, bounds = "", list[int]()
        for piece in [self.source] if self.is_constant else self._run(row, notation)[0]:
            if not self.is_constant and (type(piece) is _Data or piece not in self.literals):
                # Neighbours are joined, since each could hold half of a token.
                bounds = bounds[:-1] if bounds[-1:] == [len(text)] else [*bounds, len(text)]
                bounds.append(len(text) + len(piece))
            text = "".join([text, piece])
        data = "".join(text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
        return text, bounds if any(mark in data for mark in "<>[]|") else []


class Expression(_Compiled):
    def __init__(self, key: str, source: str, where: str, earlier_rules: bool = False) -> None:
        source = source.strip()
        if source.startswith("{{") and source.endswith("}}") and source.count("{{") == 1:
            source = source[2:-2].strip()
        super().__init__(key, source, where, earlier_rules)
        self.column = source if [source] == self.columns else None  # If it is nothing but a column's name.

    def _as_template(self, source: str) -> str:
        return f"{{% set result = ({source}) %}}"

    def _hint(self, source: str) -> str:
        return (
            "; it is an expression, so leave out the braces, and join texts with ~"
            if "{{" in source
            else super()._hint(source)
        )

    def __call__(self, row: Fields, notation: Notation) -> Any:
        """An empty cell is None."""
        if self.column and type(value := row.get(self.column)) in (str, int):
            return value
        return self._run(row, notation)[1]

    def holds(self, row: Fields, notation: Notation) -> bool:
        return bool(self._run(row, notation, _as_earlier_cell if self._earlier_rules else or_null)[1])


def _refuse_chained_powers(environment: _Environment, source: str) -> None:
    """Jinja groups 10**10**10 from the left, where Python and mathematics start from the right."""
    tokens = [token.type for token in environment.lexer.tokenize(source)]
    if any(first == third == "pow" for first, third in zip(tokens, tokens[2:], strict=False)):
        raise TemplateSyntaxError("a ** b ** c has two readings, so it needs parentheses", 1)


def _as_earlier_cell(value: Any) -> Any:
    return EarlierCell(value) if type(value) is str else or_null(value)


def _cell(row: Fields, name: str) -> Any:
    """Its exact name wins over one in another letter case."""
    if (value := row.get(name, _ABSENT)) is not _ABSENT:
        return value
    return next((each for written, each in row.items() if folded(written) == folded(name)), _ABSENT)


def _columns_of_row(tree: nodes.Template) -> Iterator[str]:
    for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
        if isinstance(owner := getattr(node, "node", None), nodes.Name) and owner.name == "row":
            name = node.attr if isinstance(node, nodes.Getattr) else getattr(getattr(node, "arg", None), "value", None)
            if type(name) is str and not (isinstance(node, nodes.Getattr) and hasattr(dict, name)):
                yield name


def _plain(value: Any) -> Any:
    if isinstance(value, Undefined):
        return None if value is NULL else str(value)  # The latter raises.
    return list(map(_plain, value)) if isinstance(value, list | tuple | Iterator | range) else value
