"""Finds the Arrow type that holds all the values of a column unchanged, if there is one.

`table.py` needs it for a manifest whose format has no types of its own, such as JSON Lines.
"""

from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa

_SCALAR_TYPES = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}
_LARGEST_EXACT_FLOAT = 2**53  # A float64 represents every integer up to this one exactly.


class ColumnType:
    """Infers a column's type incrementally. It is given a few thousand values at a time, and stores none of them."""

    def __init__(self) -> None:
        self._python_types: set[type] = set()  # The types of the non-null values.
        self._min_integer = 0
        self._max_integer = 0
        self._item_type: ColumnType | None = None  # For list values, the type of their items.
        self._member_types: dict[str, ColumnType] = {}  # For dict values, the type under each key.
        self._other_types: set[pa.DataType] = set()  # The Arrow types of values that JSON lacks, such as dates.
        self._is_irregular = False  # True if the dicts do not fit one struct, or Arrow has no type for some value.

    def add(self, values: list[Any]) -> None:
        """Take more of the column's values into account."""
        python_types = set(map(type, values)) - {NoneType}
        for python_type in python_types - _SCALAR_TYPES.keys():
            values_of_type: list[Any] = [value for value in values if type(value) is python_type]
            if python_type is int:
                self._min_integer = min(self._min_integer, min(values_of_type))
                self._max_integer = max(self._max_integer, max(values_of_type))
            elif python_type is list:
                self._add_lists(values_of_type)
            elif python_type is dict:
                self._add_objects(values_of_type)
            else:
                self._add_others(values_of_type)
        self._python_types |= python_types

    def _add_lists(self, lists: list[list[Any]]) -> None:
        if self._item_type is None:
            self._item_type = ColumnType()
        self._item_type.add(list(chain.from_iterable(lists)))

    def _add_objects(self, objects: list[dict[str, Any]]) -> None:
        """Take more dicts into account. They fit an Arrow struct only if they all have the same string keys."""
        if dict not in self._python_types:  # The first dict in the column decides the keys.
            self._member_types = {key: ColumnType() for key in objects[0]}
        keys = self._member_types.keys()
        keys_are_names = bool(keys) and all(type(key) is str for key in keys)
        if not keys_are_names or any(value.keys() != keys for value in objects):
            self._is_irregular = True
        if self._is_irregular:
            return
        for key, member_type in self._member_types.items():
            member_type.add([value[key] for value in objects])

    def _add_others(self, values: list[Any]) -> None:
        try:
            self._other_types.add(pa.array(values).type)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            self._is_irregular = True

    def arrow_type(self, widens_integers: bool = False) -> pa.DataType | None:
        """Return the type of the values so far, or None if none fits. With `widens_integers`, 1 may become 1.0."""
        if widens_integers and self._python_types == {int, float}:
            is_exact = max(-self._min_integer, self._max_integer) <= _LARGEST_EXACT_FLOAT
            return pa.float64() if is_exact else None
        if len(self._python_types) > 1 or len(self._other_types) > 1 or self._is_irregular:
            return None
        if not self._python_types:  # All its values are null.
            return pa.string()

        (python_type,) = self._python_types
        if python_type in _SCALAR_TYPES:
            return _SCALAR_TYPES[python_type]
        if python_type is int:
            return self._integer_type()
        if self._item_type is not None:
            item_type = self._item_type.arrow_type(widens_integers)
            return None if item_type is None else pa.list_(item_type)
        if python_type is dict:
            return self._struct_type(widens_integers)
        (other_type,) = self._other_types
        return other_type

    def _integer_type(self) -> pa.DataType | None:
        if self._min_integer >= -(2**63) and self._max_integer < 2**63:
            return pa.int64()
        if self._min_integer >= 0 and self._max_integer < 2**64:
            return pa.uint64()
        return None

    def _struct_type(self, widens_integers: bool) -> pa.DataType | None:
        arrow_types = {key: member.arrow_type(widens_integers) for key, member in self._member_types.items()}
        if any(arrow_type is None for arrow_type in arrow_types.values()):
            return None
        return pa.struct(arrow_types)

    @property
    def survives_json_round_trip(self) -> bool:
        """Whether the values keep their types in a round trip through JSON. A date, for example, does not."""
        if self._other_types:
            return False
        if self._item_type is not None and not self._item_type.survives_json_round_trip:
            return False
        return all(member.survives_json_round_trip for member in self._member_types.values())
