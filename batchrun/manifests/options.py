"""Turns a question's `choices`, in any of the forms that datasets give them, into a plain list."""

from typing import Any

from batchrun.core import values
from batchrun.core.requests import OPTION_LABELS
from batchrun.manifests.record import Fields


def spread_options(fields: Fields, metadata: Fields) -> tuple[Fields, Fields]:
    """Normalise `fields["choices"]` to a list, and return the new fields and metadata. Neither argument is changed.

    Any descriptions of the options move to `fields["descriptions"]`. Any labels, such as "A" and "B", are saved in the
    metadata, because a dataset's correct answers may refer to them. An unrecognised form is left as it is, so that
    `build_query` reports it.
    """
    choices = values.parsed_list(fields["choices"])
    labels: Any = None
    if _is_list_of_labelled_texts(choices):
        # [{"label": "A", "text": "x"}, ...]
        labels = [option.get("label") for option in choices]
        choices = [option["text"] for option in choices]
    elif type(choices) is dict:
        non_null_choices = values.without_nulls(choices)
        if type(choices.get("text")) is list:
            # {"label": ["A", ...], "text": ["x", ...]}
            labels = choices.get("label")
            choices = choices["text"]
        elif values.are_markers(non_null_choices):
            # {"A": "x", "B": "y"}
            labels = list(non_null_choices)
            choices = list(non_null_choices.values())
        elif all(value is None or type(value) is str for value in choices.values()):
            # {"cat": "It purrs", "dog": null}
            descriptions = [description or "" for description in choices.values()]
            if any(descriptions):
                fields = fields | {"descriptions": descriptions}
            choices = list(choices)

    if type(choices) is list:
        choices = [_as_text(option) for option in choices]
        # Trailing nulls are padding, in a row that has fewer options than the table has option columns.
        while choices and choices[-1] is None:
            choices.pop()
    every_choice_has_label = type(labels) is list and len(labels) >= len(choices) and None not in labels
    if every_choice_has_label:
        metadata = metadata | {OPTION_LABELS: [str(label) for label in labels]}
    return fields | {"choices": choices}, metadata


def _is_list_of_labelled_texts(choices: Any) -> bool:
    if type(choices) is not list or not choices:
        return False
    return all(type(option) is dict and "text" in option for option in choices)


def _as_text(option: Any) -> Any:
    """Return a float or a boolean as text, NaN as None, and anything else as it is."""
    if option != option:  # Only NaN is unequal to itself, and pandas writes it for a missing value.
        return None
    if type(option) in (float, bool):
        return str(option)
    return option
