"""The means to declare a setting: `option` describes one field, and `table` registers a class of such fields.

The declarations themselves are in `table.py`.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from enum import StrEnum
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, dataclass_transform, get_args, get_origin

import msgspec

from batchrun.core import values

Class = TypeVar("Class", bound=type)


class Heading(StrEnum):
    """The sections of `--help` and of the flags' reference, in their order there. Rare features come last."""

    COMMON = "Common options"
    INPUT = "Input"
    PROMPTS = "Prompts"
    GENERATION = "Generation"
    DECISIONS = "Decisions"
    DOCUMENTS = "Long documents and PDFs"
    MODEL = "Model"
    RESUMING = "Sharding and resuming"
    HARDWARE = "Hardware and memory"
    ENGINE = "Engine"
    SPECULATION = "Speculative decoding"
    PRUNING = "KV cache pruning"
    EARLY_EXIT = "Early exit"
    STATES = "Evidence and hidden states"
    SINGLE_FILE = "Single-file models"


@dataclass(frozen=True)
class Option:
    """All that is known of one setting."""

    # How it is documented.
    help: str
    heading: Heading
    metavar: str | None = None
    default_text: str | None = None  # Describes the default, where its value does not.

    # Where it applies.
    group: str = ""  # A command or a function of the API takes whole groups of settings. See `options_in`.
    kinds: tuple[str, ...] = ()  # The kinds of request that it has an effect on, and whose hashes it therefore enters.
    in_records: bool = False  # Whether a manifest's field of this name gives it.

    # How its value is checked.
    check: values.Check | None = None  # Replaces the check that the type implies.
    wanted: str | None = None  # What an error asks for, where the type would not say it well.
    normalise: Callable[[Any], Any] | None = None  # Applied after the check.
    needs: str | None = None  # A setting without which this one is refused.
    conflicts: tuple[str, ...] = ()  # Settings together with which this one is refused.
    because: str = ""  # Why it conflicts, if that is not plain.

    # How it is written as a flag.
    spelling: str | None = None  # The flag, if it is not made from the name.
    parse: Callable[[str], Any] | None = None  # Turns the flag's text into a value, where the type does not say how.
    show: Callable[[Any], str] | None = None  # Turns a value back into the flag's text.
    bare: str | None = None  # The text that the flag stands for when it is given without one.
    is_repeatable: bool = False

    # `table` fills these in from the field.
    name: str = ""
    type: Any = None  # The annotation, without `| None`.
    default: Any = None
    owner: Any = None  # The class that has the field.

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

    @property
    def unbounded_type(self) -> Any:
        """Its type without any bounds: `int` for a `Count`."""
        if get_origin(self.type) is Annotated:
            return get_args(self.type)[0]
        return self.type

    @property
    def shown_default(self) -> str | None:
        """Its default as the help shows it, or None for a setting that is absent or switched off by default."""
        if self.default_text:
            return self.default_text
        if type(self.default) is float:
            return f"{self.default:g}"
        if type(self.default) in (int, str):
            return str(self.default)
        return None

    @cached_property
    def checked(self) -> Callable[[Any], Any]:
        """A function that returns a value as a job holds it, or raises RowError."""
        check = self.check or values.typed(self.type, self.wanted, is_strict=self.in_records)
        normalise = self.normalise

        def checked_value(value: Any) -> Any:
            value = check(self.name, value)
            return normalise(value) if normalise else value

        return checked_value


# Every setting by its name. It is complete once `table.py` has been imported.
OPTIONS: dict[str, Option] = {}


def option(default: Any, help: str, *, heading: Heading, **attributes: Any) -> Any:
    """Return a dataclass field that is a setting. The keywords are attributes of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, heading, **attributes)})


@dataclass_transform(frozen_default=True)
def table(group: str, as_struct: bool = False) -> Callable[[Class], Class]:
    """Return a decorator that makes a frozen class of settings, and adds them to OPTIONS.

    `group` is for the settings that name none. The class is a dataclass, or with `as_struct` a msgspec Struct, whose
    instances are quicker to make.
    """

    def declare(declaration: Any) -> Any:
        owner = dataclass(frozen=True)(declaration)
        fields = dataclasses.fields(owner)
        if as_struct:
            owner = _as_struct(owner)
        for field in fields:
            declared = field.metadata["option"]
            OPTIONS[field.name] = dataclasses.replace(
                declared,
                group=declared.group or group,
                name=field.name,
                type=_without_none(field.type),
                default=None if field.default is MISSING else field.default,
                owner=owner,
            )
        return owner

    return declare


def _as_struct(data_class: Any) -> Any:
    """Return a Struct with the same fields, which leaves those at their defaults out when it is serialised."""
    return msgspec.defstruct(
        data_class.__name__,
        [(field.name, field.type, field.default) for field in dataclasses.fields(data_class)],
        module=data_class.__module__,
        namespace={"__doc__": data_class.__doc__},
        frozen=True,
        omit_defaults=True,
        gc=False,
    )


def _without_none(annotation: Any) -> Any:
    """Return the first member of a union that is not None. Any other annotation is returned as it is."""
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    return next(member for member in get_args(annotation) if member is not NoneType)
