"""Finds the fields in which a JSON reply differs from its gold object, for the accuracy of each field.

A field is a member that is not itself an object. One inside an object is named like "address.city". Lists are compared
as sets, so the order of their items and any repeats do not count.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from batchrun.quality.json_values import match_of_values, structure_of
from batchrun.quality.matching import is_real_object, object_in


class FieldGrade(NamedTuple):
    """How one reply fared, field by field."""

    gold_fields: frozenset[str]
    # The fields that either object has, and in which they differ. It is None if the reply has no object.
    wrong_fields: frozenset[str] | None


def grade_fields(text: str | None, gold: Any) -> FieldGrade | None:
    """Compare a reply with its gold value. Return None unless that value is an object."""
    gold_object = structure_of(gold)
    if not is_real_object(gold_object):
        return None
    gold_values = dict(_fields_of(gold_object))
    reply = object_in(text or "")
    if reply is None:
        return FieldGrade(frozenset(gold_values), None)
    reply_values = dict(_fields_of(reply))
    names = gold_values.keys() | reply_values.keys()
    wrong = frozenset(name for name in names if not _is_same(reply_values.get(name), gold_values.get(name)))
    return FieldGrade(frozenset(gold_values), wrong)


def _fields_of(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, member in value.items():
        if isinstance(member, dict):
            yield from _fields_of(member, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", member


def _is_same(reply: Any, gold: Any) -> bool:
    """Compare two values. A missing field, a null, an empty text and an empty list all say that there is none."""
    if isinstance(reply, list) and isinstance(gold, str):  # A CSV cell holds a list as text.
        gold = structure_of(gold) or gold
    if reply in (None, "", []) or gold in (None, "", [], "[]"):
        return reply in (None, "", []) and gold in (None, "", [], "[]")
    if isinstance(reply, list) and isinstance(gold, list):
        is_each_given = all(any(_is_same(item, gold_item) for item in reply) for gold_item in gold)
        return is_each_given and all(any(_is_same(item, gold_item) for gold_item in gold) for item in reply)
    if isinstance(reply, dict) and isinstance(gold, dict):
        return all(_is_same(reply.get(key), gold.get(key)) for key in reply.keys() | gold.keys())
    return match_of_values(reply, gold).is_exact
