"""Builds the query of a request for an encoder: an embedding, or a classifier's scores.

An encoder has no prompt to word. It reads a text as it stands, or a pair of a question and a document, or a chat.
"""

from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import KINDS
from batchrun.core.requests import Query
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import Settings
from batchrun.manifests import reconcile
from batchrun.manifests.documents import Document
from batchrun.manifests.record import Fields


def encoder_query(fields: Fields, document: Document, settings: Fields) -> Query:
    """Return the query, or raise RowError. `settings` are the request's own on top of the job's defaults."""
    kind = KINDS[fields["kind"]]
    if document.images:
        raise RowError(ErrorCode.UNSUPPORTED, "document", "an encoder takes no images; give text")
    settings = settings | {name: OPTIONS[name].checked(fields[name]) for name in kind.own_fields if name in fields}
    settings = {name: value for name, value in settings.items() if name in kind.settings}
    reconcile.for_any_kind(settings, has_document=True, can_be_cut=True)

    inputs = _inputs_of(fields, document)
    if "question" in fields:
        inputs["question"] = values.filled_text("question", fields["question"])
    if "choices" in fields:
        inputs["choices"] = values.choices("choices", fields["choices"], are_lettered=False)
    return Query(Settings(**settings), named_kind=fields["kind"], **inputs)


def _inputs_of(fields: Fields, document: Document) -> dict[str, Any]:
    """Return the one field of the query that holds what the encoder reads."""
    given = [name for name in ("document", "document_path", "prompt", "messages", "texts") if name in fields]
    if not given:
        raise RowError(ErrorCode.MISSING_FIELD, "document", "there is nothing to read; add the text as 'document'")
    if len(given) > 1:
        raise RowError(ErrorCode.BAD_FIELD, given[1], f"it cannot go with '{given[0]}'; keep only one of them")
    if "texts" in fields:
        return {"texts": [values.filled_text("body.input", text) for text in fields["texts"]]}
    if "prompt" in fields:
        return {"document": values.filled_text("prompt", fields["prompt"])}
    if "messages" not in fields:
        return {"document": values.filled_text("document", document.text)}
    if "question" in fields:
        raise RowError(ErrorCode.BAD_FIELD, "messages", "it cannot go with 'question'; keep only one of them")
    messages = values.messages("messages", fields["messages"])
    if any(values.IMAGES in message for message in messages):
        raise RowError(ErrorCode.UNSUPPORTED, "messages", "an encoder takes no images; give text")
    return {"messages": messages}
