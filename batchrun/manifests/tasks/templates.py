"""Jinja's templates and expressions, in a sandbox, over one row at a time."""

import contextlib
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import ChainableUndefined, StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchrun.errors import ErrorCode, Refusal, RowError, one_line
from batchrun.manifests.record import Fields, folded

_HELPERS: dict[str, Any] = {"dict": dict, "enumerate": enumerate, "zip": zip}
_ABSENT = object()


class _Null(ChainableUndefined):
    """An empty cell. Unlike None it is no text in any filter, and it is neither more nor less than anything."""

    def __eq__(self, other: object) -> bool:
        return other is None or other is self or other == ""

    def __ne__(self, other: object) -> bool:
        return not self == other

    def _never(self, other: object) -> bool:
        return False

    __hash__ = ChainableUndefined.__hash__
    __lt__ = __le__ = __gt__ = __ge__ = _never  # type: ignore[assignment]


_NULL = _Null("a cell that it computes with is empty")


def _by_value(compare: Callable[[Any, Any], bool]) -> Any:
    def compared(cell: str, other: Any) -> bool:
        if type(other) is bool and cell.lower() in ("true", "false"):
            return compare(cell.lower() == "true", other)
        with contextlib.suppress(ValueError):
            if type(other) in (int, float, bool):
                return compare(int(cell) if cell.isdecimal() else float(cell), other)
        return compare(str(cell), other)

    return compared


class _Cell(str):
    """In a CSV file all is text, so in a condition it compares with a number or a truth value by what it says."""

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _by_value, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )
    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return self.lower() not in ("", "0", "0.0", "false")


class _Data(str):
    """What an expression put into a template."""

    def __str__(self) -> str:
        return self


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(
        value, ensure_ascii=False, indent=indent, default=lambda each: None if each is _NULL else str(each)
    )


def _as_data(value: Any) -> _Data:
    if isinstance(value, bytes):
        raise TypeError("it holds bytes, which are not text")
    if isinstance(value, dict | list):
        return _Data(_as_json(value))
    return _Data("" if value is None else value)


def _or_null(value: Any) -> Any:
    return _NULL if value is None or (type(value) is float and value != value) else value


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field called `items` or `values` is the user's, and not a method."""
        return _or_null(obj[attribute] if type(obj) is dict and attribute in obj else super().getattr(obj, attribute))

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _or_null(super().getitem(obj, argument))


_ENVIRONMENT = _Environment(undefined=StrictUndefined, finalize=_as_data, optimized=False)
_ENVIRONMENT.tests["none"] = lambda value: value is None or value is _NULL
_ENVIRONMENT.filters["tojson"] = _as_json  # Jinja's own escapes for HTML.
_HELPERS |= {name: _ENVIRONMENT.globals[name] for name in ("range", "namespace")}
_ENVIRONMENT.globals.clear()  # So that a column may be called `range`.


class _Compiled:
    def __init__(self, key: str, source: str, where: str) -> None:
        self.key, self.source = key, source
        try:
            self._tree = _ENVIRONMENT.parse(self._as_template(source))
            variables = meta.find_undeclared_variables(self._tree)
            self._template = _ENVIRONMENT.from_string(self._as_template(source))
        except TemplateSyntaxError as error:
            raise Refusal(f"{where}: '{key}' is not valid Jinja ({one_line(error)}){self._hint(source)}") from error
        self._variables, self._takes_row = sorted(variables - {"row"}), "row" in variables
        self._of_row = list(_columns_of_row(self._tree))
        self.columns = sorted({*self._variables, *self._of_row} - _HELPERS.keys())

    def _as_template(self, source: str) -> str:
        return source

    def _hint(self, source: str) -> str:
        return '; a column with a space in its name is row["its name"]'

    def _run(self, row: Fields, wrap: Callable[[Any], Any] = _or_null) -> tuple[list[str], Any]:
        variables = {name: wrap(value) for name in self._variables if (value := _cell(row, name)) is not _ABSENT}
        if self._takes_row:
            named = {name: wrap(value) for name in self._of_row if (value := _cell(row, name)) is not _ABSENT}
            variables["row"] = row | named
        context = self._template.new_context(_HELPERS | variables, shared=True)
        try:
            pieces = list(self._template.root_render_func(context))
            return pieces, _plain(context.vars.get("result"))
        except UndefinedError as error:
            problem = f"the task's '{self.key}' needs what this row lacks ({one_line(error)}); add it, or use |default"
            raise RowError(ErrorCode.MISSING_FIELD, None, problem) from error
        except Exception as error:  # An expression can raise anything.
            problem = f"the task's '{self.key}' fails on this row ({one_line(error)}); mend one or the other"
            raise RowError(ErrorCode.BAD_FIELD, None, problem) from error


class Template(_Compiled):
    def __init__(self, key: str, source: str, where: str) -> None:
        super().__init__(key, source, where)
        self.literals = {each.data for each in self._tree.find_all(nodes.TemplateData)}
        self._is_constant = not any(mark in source for mark in ("{{", "{%", "{#"))

    def _as_template(self, source: str) -> str:
        return source + "\n"  # Jinja drops the last one.

    def __call__(self, row: Fields) -> str:
        return self.source if self._is_constant else "".join(["", *self._run(row)[0]])

    def with_spans(self, row: Fields) -> tuple[str, list[int]]:
        """With the start and end of each piece that came from the row, unless none could hold a control token."""
        text, bounds = "", list[int]()
        for piece in [self.source] if self._is_constant else self._run(row)[0]:
            if not self._is_constant and (type(piece) is _Data or piece not in self.literals):
                # Neighbours are joined, since each could hold half of a token.
                bounds = bounds[:-1] if bounds[-1:] == [len(text)] else [*bounds, len(text)]
                bounds.append(len(text) + len(piece))
            text = "".join([text, piece])
        data = "".join(text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True))
        return text, bounds if any(mark in data for mark in "<>[]|") else []


class Expression(_Compiled):
    def __init__(self, key: str, source: str, where: str) -> None:
        source = source.strip()
        if source.startswith("{{") and source.endswith("}}") and source.count("{{") == 1:
            source = source[2:-2].strip()
        super().__init__(key, source, where)
        self.column = source if [source] == self.columns else None  # If it is nothing but a column's name.

    def _as_template(self, source: str) -> str:
        return f"{{% set result = ({source}) %}}"

    def _hint(self, source: str) -> str:
        return (
            "; it is an expression, so leave out the braces, and join texts with ~"
            if "{{" in source
            else super()._hint(source)
        )

    def __call__(self, row: Fields) -> Any:
        """An empty cell is None."""
        if self.column and type(value := row.get(self.column)) in (str, int):
            return value
        return self._run(row)[1]

    def holds(self, row: Fields) -> bool:
        return bool(self._run(row, lambda value: _Cell(value) if type(value) is str else _or_null(value))[1])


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
        return None if value is _NULL else str(value)  # The latter raises.
    return list(map(_plain, value)) if isinstance(value, list | tuple | Iterator | range) else value
