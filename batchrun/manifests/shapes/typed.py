"""Reads typed requests: the multiple-choice format that early-exit models were trained on, with a fixed prompt.

The `state` is the document, the `instructions` are the question, the `criteria` are the choices with their
descriptions, and the `primitive` is the type of question. For the primitive "choice", the user defines the criteria.
For "noul" (the format's name for a true/false question) and "score_level", they must be exactly `_YES_AND_NO`.
"""

from typing import Any, Literal

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.context import JobContext

TYPED_FIELDS = ("state", "instructions", "primitive", "criteria")

_FIELDS_THAT_CHANGE_THE_PROMPT = ("document", "document_path", "choices", "system", "raw", "chat_template_kwargs")
_MAX_CRITERIA = 16
_YES_AND_NO = [
    {"id": "yes", "description": "The stated proposition is true."},
    {"id": "no", "description": "The stated proposition is false."},
]

# This validator takes a field's name and value. It returns the value, or raises RowError.
_checked_primitive = values.typed(Literal["choice", "noul", "score_level"])


def claim(fields: Fields, metadata: Fields, written: dict[str, str], job: JobContext) -> bool:
    """Move a typed request's keys from `metadata` into `fields`. Return whether the record is a typed request.

    `written` maps each metadata key in lower case to its original spelling. `job` is unused, but every format's `claim`
    takes the same arguments.
    """
    if "primitive" not in written and "criteria" not in written:
        return False
    for name in TYPED_FIELDS:
        if name in written:
            fields[name] = metadata.pop(written[name])
    fields.setdefault("primitive", None)  # The key marks the request as typed, even if its value is missing.
    return True


def typed_query(fields: Fields, settings: Settings) -> Query:
    """Return the query of a typed request, or raise RowError."""
    for name in TYPED_FIELDS:
        if fields.get(name) is None:
            raise RowError(ErrorCode.MISSING_FIELD, name, f"a typed request needs {', '.join(TYPED_FIELDS)}; add it")
    for name in _FIELDS_THAT_CHANGE_THE_PROMPT:
        if fields.get(name):
            raise RowError(ErrorCode.BAD_FIELD, name, "a typed request has a fixed prompt; remove the field")

    state = _not_blank("state", fields["state"])
    instructions = _not_blank("instructions", fields["instructions"])
    primitive = _checked_primitive("primitive", fields["primitive"])
    ids, descriptions = _checked_criteria(fields["criteria"], primitive)
    return Query(
        settings, document=state, question=instructions, choices=ids, primitive=primitive, descriptions=descriptions
    )


def _checked_criteria(criteria: Any, primitive: str) -> tuple[list[str], list[str]]:
    """Return the ids and the descriptions of the criteria, or raise RowError."""
    is_list_of_objects = type(criteria) is list and all(type(criterion) is dict for criterion in criteria)
    if not is_list_of_objects or not 2 <= len(criteria) <= _MAX_CRITERIA:
        raise values.bad("criteria", criteria, f"a list of 2 to {_MAX_CRITERIA} objects with an id and a description")
    ids = [_not_blank("criteria", criterion.get("id")) for criterion in criteria]
    descriptions = [_not_blank("criteria", criterion.get("description")) for criterion in criteria]
    if len(set(ids)) < len(ids):
        raise values.bad("criteria", ids, "unique ids")
    # Arrow and Parquet give each object the keys of all the others, as nulls.
    criteria_as_written = [values.without_nulls(criterion) for criterion in criteria]
    if primitive != "choice" and criteria_as_written != _YES_AND_NO:
        raise values.bad("criteria", criteria, f"exactly {_YES_AND_NO} for {primitive}")
    return ids, descriptions


def _not_blank(field: str, value: Any) -> str:
    if type(value) is not str or not value.strip():
        raise values.bad(field, value, "a string that is not blank")
    return value
