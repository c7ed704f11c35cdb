"""A question's options, in the forms that datasets give them."""

from typing import Any

from batchrun.core import values
from batchrun.core.requests import OPTION_LABELS
from batchrun.core.values import are_markers
from batchrun.manifests.record import Fields


def spread_options(fields: Fields, metadata: Fields) -> tuple[Fields, Fields]:
    """With `choices` as a list. Descriptions become a field, and the labels that gold values use metadata."""
    given, labels = values.parsed_list(fields["choices"]), None
    if type(given) is list and given and all(type(each) is dict and "text" in each for each in given):
        given = {name: [each.get(name) for each in given] for name in ("text", "label")}
    if type(given) is dict and type(given.get("text")) is list:
        given, labels = given["text"], given.get("label")
    elif type(given) is dict and are_markers(filled := values.without_nulls(given)):
        given, labels = [*filled.values()], [*filled]
    elif type(given) is dict and all(type(each) in (str, type(None)) for each in given.values()):
        descriptions = [each or "" for each in given.values()]
        given, fields = [*given], fields | {"descriptions": descriptions} if any(descriptions) else fields
    if type(given) is list:
        given = list(map(_as_text, given))
        while given[-1:] == [None]:  # A row with fewer options than the table has columns.
            given.pop()
    if type(labels) is list and len(labels) >= len(given) and None not in labels:
        metadata = metadata | {OPTION_LABELS: list(map(str, labels))}
    return fields | {"choices": given}, metadata


def _as_text(option: Any) -> Any:
    return None if option != option else str(option) if type(option) in (float, bool) else option
