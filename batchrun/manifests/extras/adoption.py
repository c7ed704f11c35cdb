"""Goes through the fields that a request would only pass on as metadata."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from batchrun.core.errors import Refusal
from batchrun.core.requests import GOLD_FIELDS
from batchrun.manifests.extras import images, options, passages, settings
from batchrun.manifests.extras.record import IN_A_TASK, Draft
from batchrun.manifests.extras.slots import slot_problem, slots_in
from batchrun.manifests.record import Fields, folded


class Suspects(NamedTuple):
    """The names of a record's fields that may be meant for the model, as they are written."""

    passages: list[str]
    images: list[str]
    option_lists: list[str]
    option_columns: list[str]
    settings: dict[str, str | None]  # With the name of ours that each may misspell.
    used: frozenset[str]  # The folded names of those that, if they are let pass, need no warning.


@lru_cache(maxsize=1024)
def suspects_among(names: tuple[str, ...]) -> Suspects | None:
    """Return None if there are none, as in most manifests. Records with the same fields share the work."""
    option_columns = options.option_columns(names)
    setting_names = [name for name in names if settings.may_be_setting(folded(name))]
    option_lists = [name for name in names if folded(name) in options.OPTION_LISTS]
    suspects = Suspects(
        passages=[name for name in names if passages.names_passage(folded(name))],
        images=sorted(name for name in names if images.names_image(folded(name))),
        option_lists=option_lists,
        option_columns=option_columns,
        settings={name: settings.probably_meant(folded(name)) for name in setting_names},
        used=frozenset(map(folded, option_columns + option_lists + setting_names)),
    )
    return suspects if any(suspects) else None


def use_extras(draft: Draft, suspects: Suspects, of_record: Fields | None = None) -> None:
    """Use each suspect that has one reading, and refuse the run for the others.

    `of_record` has the record's fields if the draft is one of its questions, which cannot have a document of its own.
    """
    is_record = of_record is None
    for name, meant in suspects.settings.items():
        if name in draft.metadata:
            settings.use_setting(draft, name, meant)
    record_fields = draft.fields if of_record is None else of_record
    if "document" not in record_fields and "document_path" not in record_fields:
        passages.use_passage(draft, _present(suspects.passages, draft), is_record)
    for name in _present(suspects.option_lists, draft):
        options.use_option_list(draft, name)
    if suspects.option_columns:
        options.use_option_columns(draft, suspects.option_columns)
    if suspects.images:
        images.use_images(draft, _present(suspects.images, draft), is_record)


def _present(names: list[str], draft: Draft) -> list[str]:
    return [name for name in names if name in draft.metadata]


def refuse_slots_of_job(slots: dict[str, str], names: Iterable[Any], origin: str) -> None:
    """Refuse the run if the job's own questions or system message have one of these columns' names in braces."""
    found = [slots[name] for name in map(folded, names) if name in slots]
    if found:
        raise Refusal(f"{origin}: {slot_problem(found[0])} of {IN_A_TASK}")


def refuse_slots_of_record(text: str, metadata: Fields, origin: str) -> None:
    """Refuse the run if a record's own question or prompt was meant to be filled in from its other fields."""
    slots = slots_in([text])
    if not slots:
        return
    for written, value in metadata.items():
        name = folded(written)
        # "Reply as {answer}" asks for a form, and a text that has the value was already filled in.
        if name in slots and name not in GOLD_FIELDS and str(value) not in text:
            remedy = f"fill it in, or rename the field '{written}' if the braces are meant"
            raise Refusal(f"{origin}: {{{slots[name]}}} would reach the model as it stands; {remedy}")
