"""Finds the Arrow type that holds all the values of a column unchanged, if there is one."""

from itertools import chain
from types import NoneType
from typing import Any

import pyarrow as pa

_SCALAR_TYPES = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}
_LARGEST_EXACT_FLOAT = 2**53


class ColumnType:
    """Takes the values a few thousand at a time, and keeps none of them."""

    def __init__(self) -> None:
        self._kinds: set[type] = set()
        self._least_integer = 0
        self._greatest_integer = 0
        self._items: ColumnType | None = None
        self._members: dict[str, ColumnType] = {}
        self._other_types: set[pa.DataType] = set()  # Of values from typed files, such as dates.
        self._is_irregular = False

    def add(self, values: list[Any]) -> None:
        kinds = set(map(type, values)) - {NoneType}
        for kind in kinds - _SCALAR_TYPES.keys():
            of_kind: list[Any] = [value for value in values if type(value) is kind]
            if kind is int:
                self._least_integer = min(self._least_integer, min(of_kind))
                self._greatest_integer = max(self._greatest_integer, max(of_kind))
            elif kind is list:
                self._items = self._items or ColumnType()
                self._items.add(list(chain.from_iterable(of_kind)))
            elif kind is dict:
                self._add_objects(of_kind)
            else:
                self._add_others(of_kind)
        self._kinds |= kinds

    def _add_objects(self, objects: list[dict[str, Any]]) -> None:
        if dict not in self._kinds:
            self._members = {key: ColumnType() for key in objects[0]}
        has_names = self._members and all(type(key) is str for key in self._members)
        if not has_names or any(item.keys() != self._members.keys() for item in objects):
            self._is_irregular = True
        if not self._is_irregular:
            for key, member in self._members.items():
                member.add([item[key] for item in objects])

    def _add_others(self, values: list[Any]) -> None:
        try:
            self._other_types.add(pa.array(values).type)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            self._is_irregular = True

    def arrow_type(self, widens_integers: bool = False) -> pa.DataType | None:
        """Return None if no type fits. With `widens_integers`, 1 may become 1.0 beside 2.5."""
        if self._kinds == {int, float} and widens_integers:
            is_exact = max(-self._least_integer, self._greatest_integer) <= _LARGEST_EXACT_FLOAT
            return pa.float64() if is_exact else None
        if len(self._kinds) > 1 or len(self._other_types) > 1 or self._is_irregular:
            return None
        kind = next(iter(self._kinds), str)
        if kind is int:
            return self._integer_type()
        if self._items is not None:
            item_type = self._items.arrow_type(widens_integers)
            return None if item_type is None else pa.list_(item_type)
        if kind is dict:
            types = {key: member.arrow_type(widens_integers) for key, member in self._members.items()}
            return None if any(member is None for member in types.values()) else pa.struct(types)
        return _SCALAR_TYPES[kind] if kind in _SCALAR_TYPES else next(iter(self._other_types))

    def _integer_type(self) -> pa.DataType | None:
        if self._least_integer >= -(2**63) and self._greatest_integer < 2**63:
            return pa.int64()
        if self._least_integer >= 0 and self._greatest_integer < 2**64:
            return pa.uint64()
        return None

    @property
    def is_from_json(self) -> bool:
        """Tell whether JSON text gives its values back with their types, as it does not for a date."""
        inner = [*self._members.values(), *filter(None, [self._items])]
        return not self._other_types and all(part.is_from_json for part in inner)
