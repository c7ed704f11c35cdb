"""Turns a question's `choices`, in any of the forms that datasets give them, into a plain list."""

from typing import Any

from batchrun.core import values
from batchrun.core.requests import OPTION_LABELS
from batchrun.manifests.record import Fields


def spread_options(fields: Fields, metadata: Fields) -> tuple[Fields, Fields]:
    """Return the fields with `choices` as a list, and the metadata. Neither argument is changed.

    The options' descriptions become a field. Their labels, which gold values may use, become metadata. A form that is
    not recognised is left as it is, for the query's own checks to report.
    """
    choices = values.parsed_list(fields["choices"])
    labels: Any = None
    if _is_list_of_labelled_texts(choices):
        # [{"label": "A", "text": "x"}, ...]
        labels = [option.get("label") for option in choices]
        choices = [option["text"] for option in choices]
    elif type(choices) is dict:
        filled = values.without_nulls(choices)
        if type(choices.get("text")) is list:
            # {"label": ["A", ...], "text": ["x", ...]}
            labels = choices.get("label")
            choices = choices["text"]
        elif values.are_markers(filled):
            # {"A": "x", "B": "y"}
            labels = list(filled)
            choices = list(filled.values())
        elif all(value is None or type(value) is str for value in choices.values()):
            # {"cat": "It purrs", "dog": null}
            descriptions = [description or "" for description in choices.values()]
            if any(descriptions):
                fields = fields | {"descriptions": descriptions}
            choices = list(choices)

    if type(choices) is list:
        choices = [_as_text(option) for option in choices]
        while choices and choices[-1] is None:  # The row has fewer options than the table has columns.
            choices.pop()
    if type(labels) is list and len(labels) >= len(choices) and None not in labels:
        metadata = metadata | {OPTION_LABELS: [str(label) for label in labels]}
    return fields | {"choices": choices}, metadata


def _is_list_of_labelled_texts(choices: Any) -> bool:
    if type(choices) is not list or not choices:
        return False
    return all(type(option) is dict and "text" in option for option in choices)


def _as_text(option: Any) -> Any:
    """Return a float or a boolean as text, NaN as None, and anything else as it is."""
    if option != option:  # NaN is how pandas writes a gap.
        return None
    if type(option) in (float, bool):
        return str(option)
    return option
