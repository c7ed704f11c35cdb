"""Handles extra fields that are probably meant for the model: passages, images, options and settings.

A field that batchrun does not know normally becomes metadata, which the model never sees. One whose name suggests
otherwise is called a suspect. The parser finds suspects with `suspects_among`, and then calls `use_extras`.

A slot is a name in braces, like {text}, which the user probably expected to be filled in from a column.
A folded name is one that is trimmed and in lower case.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from batchrun.core.errors import Refusal
from batchrun.core.requests import GOLD_FIELDS
from batchrun.manifests.extras import images, options, passages, settings
from batchrun.manifests.extras.record import IN_A_TASK, RecordInProgress
from batchrun.manifests.extras.slots import slot_problem, slots_in
from batchrun.manifests.record import Fields, folded


class ExtraFields(NamedTuple):
    """The names of a record's fields that may be meant for the model, as they are written."""

    passages: list[str]
    images: list[str]
    option_lists: list[str]  # Fields that hold all the options, like `endings`.
    option_columns: list[str]  # Fields that hold one option each, like A, B and C.
    settings: dict[str, str | None]  # Maps each name to the batchrun field that it may be a misspelling of, or to None.
    used: frozenset[str]  # The folded names of the options and settings, which get no warning about unused text.


@lru_cache(maxsize=1024)  # Records with the same fields share the work.
def suspects_among(names: tuple[str, ...]) -> ExtraFields | None:
    """Return the suspects among a record's field names, or None if there are none, as in most manifests."""
    option_columns = options.option_columns(names)
    setting_names = [name for name in names if settings.may_be_setting(folded(name))]
    option_lists = [name for name in names if folded(name) in options.OPTION_LISTS]
    suspects = ExtraFields(
        passages=[name for name in names if passages.is_passage_column(folded(name))],
        images=sorted(name for name in names if images.is_image_column(folded(name))),
        option_lists=option_lists,
        option_columns=option_columns,
        settings={name: settings.probably_meant(folded(name)) for name in setting_names},
        used=frozenset(map(folded, option_columns + option_lists + setting_names)),
    )
    has_any = any(len(group) > 0 for group in suspects)
    return suspects if has_any else None


def use_extras(record: RecordInProgress, suspects: ExtraFields, parent_fields: Fields | None = None) -> None:
    """Apply each unambiguous suspect to the record's request, and raise Refusal for an ambiguous one.

    If `record` is one item of a `questions` list, `parent_fields` holds the fields of the enclosing record. Such an
    item cannot have a document of its own.
    """
    for name, probably_meant in suspects.settings.items():
        if name in record.metadata:
            settings.use_setting(record, name, probably_meant)

    can_have_document = parent_fields is None
    outer_fields = record.fields if parent_fields is None else parent_fields
    if "document" not in outer_fields and "document_path" not in outer_fields:
        passages.use_passage(record, _in_metadata(suspects.passages, record), can_have_document)

    for name in _in_metadata(suspects.option_lists, record):
        options.use_option_list(record, name)
    if suspects.option_columns:
        options.use_option_columns(record, suspects.option_columns)

    # Images come last, because they are put before the text of a passage that has become the document.
    if suspects.images:
        images.use_images(record, _in_metadata(suspects.images, record), can_have_document)


def _in_metadata(names: list[str], record: RecordInProgress) -> list[str]:
    """Return the names that are still in the record's metadata, which excludes null and already consumed fields."""
    return [name for name in names if name in record.metadata]


def refuse_slots_of_job(slots: dict[str, str], names: Iterable[Any], origin: str) -> None:
    """Refuse the run if one of the column `names` appears as a slot in the job's questions or system message.

    `slots` holds the slots in those texts, and maps each folded name to the name as it is written.
    """
    for name in map(folded, names):
        if name in slots:
            raise Refusal(f"{origin}: {slot_problem(slots[name])} of {IN_A_TASK}")


def refuse_slots_of_record(text: str, metadata: Fields, origin: str) -> None:
    """Refuse the run if a record's own question or prompt was meant to be filled in from its other fields."""
    slots = slots_in([text])
    if not slots:
        return
    for written_name, value in metadata.items():
        name = folded(written_name)
        if name not in slots:
            continue
        describes_reply_format = name in GOLD_FIELDS  # In "Reply as {answer}", the braces are intended.
        is_filled_in = str(value) in text
        if not describes_reply_format and not is_filled_in:
            remedy = f"fill it in, or rename the field '{written_name}' if the braces are meant"
            in_braces = "{" + slots[name] + "}"
            raise Refusal(f"{origin}: {in_braces} would reach the model as it stands; {remedy}")
