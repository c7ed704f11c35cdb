"""Declares a setting as a field of a class, with all that is to be known of it."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, dataclass_transform, get_args, get_origin

import msgspec

from batchrun.core import values

Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    group: str = ""  # Commands and functions take options by groups.
    kinds: tuple[str, ...] = ()  # The requests that it has an effect on, and whose hashes it therefore enters.
    in_records: bool = False  # Whether a manifest's field of this name gives it.
    wanted: str | None = None  # What an error asks for, where the type would not say it well.
    check: values.Check | None = None  # In place of the type's.
    normalise: Callable[[Any], Any] | None = None  # After the check.
    parse: Callable[[str], Any] | None = None  # From a flag's text, where the type does not say how.
    show: Callable[[Any], str] | None = None  # And back.
    bare: str | None = None  # The text that the flag stands for when it has none.
    is_repeatable: bool = False
    needs: str | None = None
    conflicts: tuple[str, ...] = ()
    because: str = ""  # Why it conflicts, if that is not plain.
    spelling: str | None = None  # Of the flag, if it is not the name.
    # These come from the field.
    name: str = ""
    type: Any = None
    default: Any = None
    owner: Any = None

    @property
    def flag(self) -> str:
        return self.spelling or "--" + self.name.replace("_", "-")

    @property
    def is_switch(self) -> bool:
        """Whether its flag never takes a value."""
        return self.type is bool and self.bare is None

    @property
    def is_text(self) -> bool:
        """Whether a table's cell holds it as it is, and not as JSON."""
        return self.parse is None and (self.type is str or get_origin(self.type) is Literal)

    @cached_property
    def checked(self) -> Callable[[Any], Any]:
        """Gives a value as a job holds it, or raises RowError."""
        check, normalise = self.check or values.typed(self.type, self.wanted, self.in_records), self.normalise
        return lambda value: normalise(check(self.name, value)) if normalise else check(self.name, value)


OPTIONS: dict[str, Option] = {}


def option(default: Any, help: str, metavar: Any = None, **facts: Any) -> Any:
    return field(default=default, metadata={"option": Option(help, metavar, **facts)})


@dataclass_transform(frozen_default=True)
def table(group: str, as_struct: bool = False) -> Callable[[Class], Class]:
    """Makes a frozen dataclass, or a Struct, which is quicker to make. Its options go into OPTIONS."""

    def declare(declared: Any) -> Any:
        made = dataclass(frozen=True)(declared)
        own = fields(made)
        if as_struct:
            members, namespace = [(x.name, x.type, x.default) for x in own], {"__doc__": made.__doc__}
            settings: Any = {"frozen": True, "omit_defaults": True, "gc": False}
            made = msgspec.defstruct(made.__name__, members, module=made.__module__, namespace=namespace, **settings)
        for each in (each for each in own if each.metadata):
            given, default = each.metadata["option"], None if each.default is MISSING else each.default
            found = {"name": each.name, "type": _without_none(each.type), "default": default, "owner": made}
            OPTIONS[each.name] = replace(given, group=given.group or group, **found)
        return made

    return declare


def _without_none(kind: Any) -> Any:
    return next(x for x in get_args(kind) if x is not NoneType) if get_origin(kind) in (Union, UnionType) else kind
