"""Typed requests: a state, instructions, a primitive and criteria."""

from typing import Any, Literal

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext

TYPED_FIELDS = ("state", "instructions", "primitive", "criteria")
_MAX_CRITERIA = 16
_primitive = values.typed(Literal["choice", "noul", "score_level"])
_YES_AND_NO = [
    {"id": "yes", "description": "The stated proposition is true."},
    {"id": "no", "description": "The stated proposition is false."},
]


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    if is_typed := "primitive" in written or "criteria" in written:
        fields |= {name: metadata.pop(written[name]) for name in TYPED_FIELDS if name in written}
        fields.setdefault("primitive", None)
    return is_typed


def typed_query(fields: Fields, settings: Settings) -> Query:
    for name in TYPED_FIELDS:
        if fields.get(name) is None:
            raise RowError(ErrorCode.MISSING_FIELD, name, f"a typed request needs {', '.join(TYPED_FIELDS)}; add it")
    for name in ("document", "document_path", "choices", "system", "raw", "chat_template_kwargs"):
        if fields.get(name):
            raise RowError(ErrorCode.BAD_FIELD, name, "a typed request has a fixed prompt; remove the field")
    state, instructions = (_not_blank(name, fields[name]) for name in ("state", "instructions"))
    primitive = _primitive("primitive", fields["primitive"])
    criteria = fields["criteria"]
    if type(criteria) is not list or not 2 <= len(criteria) <= _MAX_CRITERIA or {*map(type, criteria)} != {dict}:
        raise values.bad("criteria", criteria, f"a list of 2 to {_MAX_CRITERIA} objects with an id and a description")
    ids, descriptions = ([_not_blank("criteria", each.get(key)) for each in criteria] for key in ("id", "description"))
    if len(set(ids)) < len(ids):
        raise values.bad("criteria", ids, "each an id of its own")
    if primitive != "choice" and list(map(values.without_nulls, criteria)) != _YES_AND_NO:
        raise values.bad("criteria", criteria, f"exactly {_YES_AND_NO} for {primitive}")
    return Query(
        settings, document=state, question=instructions, choices=ids, primitive=primitive, descriptions=descriptions
    )


def _not_blank(field: str, value: Any) -> str:
    if type(value) is not str or not value.strip():
        raise values.bad(field, value, "a string that is not blank")
    return value
