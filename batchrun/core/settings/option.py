"""Helpers for declaring settings: `option` declares one field, and `@table` registers a class of such fields.

The declarations themselves are in `table.py`. A setting can be given as a command-line flag, as a keyword of the Python
API or as a key of a task file. Some can also be given for a single record of the manifest, which is the job's input.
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
    """The sections of `--help` and of the flag reference in the docs, in display order. Rare features come last."""

    COMMON = "Common options"
    INPUT = "Input"
    PROMPTS = "Prompts"
    GENERATION = "Generation"
    DECISIONS = "Decisions"
    STUDENTS = "Students"
    EMBEDDINGS = "Embeddings"
    LIKELIHOODS = "Log-likelihood and perplexity"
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
    """The declaration of one setting."""

    # How it is documented.
    help: str
    heading: Heading
    metavar: str | None = None
    default_text: str | None = None  # The help shows this in place of the default value, like "one per GPU".

    # Where it applies.
    group: str = ""  # Commands and API functions accept settings by group. `options_in` in `table.py` lists the groups.
    # The kinds of request that it affects, such as "generation" or "decision". It is part of those requests' hashes.
    kinds: tuple[str, ...] = ()
    is_record_field: bool = False  # Whether a manifest record can set it, through a field of the same name.

    # How its value is checked.
    check: values.Check | None = None  # Replaces the check that the type implies.
    wanted: str | None = None  # Describes the valid values in error messages, in place of the type's description.
    normalise: Callable[[Any], Any] | None = None  # Applied after the check.
    needs: str | None = None  # Another setting that must be given whenever this one is.
    conflicts: tuple[str, ...] = ()  # Settings that cannot be combined with this one.
    conflict_reason: str = ""  # The reason for the conflict, for the error message, if it is not obvious.

    # How it is written as a flag.
    spelling: str | None = None  # The flag, if it is not derived from the name: --cache-size for `cache_bytes`.
    parse: Callable[[str], Any] | None = None  # Turns the flag's text into a value, if the type is not enough.
    to_text: Callable[[Any], str] | None = None  # Turns a value back into the flag's text.
    bare: str | None = None  # The value of the flag when it is given alone: --ignore-eos means --ignore-eos true.
    is_repeatable: bool = False

    # The `table` decorator fills these in from the dataclass field.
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
        """Whether its value in a cell of the manifest is taken as plain text, rather than parsed as JSON."""
        return self.parse is None and (self.type is str or get_origin(self.type) is Literal)

    @property
    def unbounded_type(self) -> Any:
        """Its type without any bounds, such as `int` for `Annotated[int, Meta(ge=1)]`."""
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
        """A function that validates a value and returns it in normalised form, or raises RowError."""
        check = self.check or values.typed(self.type, self.wanted, is_strict=self.is_record_field)
        normalise = self.normalise

        def checked_value(value: Any) -> Any:
            value = check(self.name, value)
            return normalise(value) if normalise else value

        return checked_value


# Every setting by its name. It is complete once `table.py` has been imported.
OPTIONS: dict[str, Option] = {}


def option(default: Any, help: str, *, heading: Heading, **attributes: Any) -> Any:
    """Return a dataclass field that declares a setting. The keywords are attributes of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, heading, **attributes)})


@dataclass_transform(frozen_default=True)
def table(group: str, as_struct: bool = False) -> Callable[[Class], Class]:
    """Return a decorator that makes a frozen class of settings, and adds them to OPTIONS.

    `group` is the default for fields that do not give their own. The class becomes a dataclass, or with `as_struct` a
    msgspec Struct, which is faster to instantiate.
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
    """Return a Struct class with the same fields. Serialising it omits the fields that have their default values."""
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
