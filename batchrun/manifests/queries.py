"""Builds a query from a request's fields, refusing combinations in which a field would be ignored."""

from typing import Any

from batchrun.errors import ErrorCode, RowError
from batchrun.manifests import values
from batchrun.manifests.documents import Document
from batchrun.manifests.record import Fields
from batchrun.manifests.settings import SETTING_NAMES, checked_settings
from batchrun.manifests.typed import typed_query
from batchrun.requests import Query, Settings

_DEFAULTS = Settings()
_TEMPLATE_SETTINGS = ("system", "raw", "chat_template_kwargs")
_READOUT_SETTINGS = ("effort", "escalate_below", "evidence", "tap_layers", "tap_norm")
# Each kind of input, its check, and the fields that cannot go with it.
_OTHER_THAN_QUESTION = ("question", "choices", "document", "document_path")
_INPUTS = {
    "prompt": (values.filled_text, frozenset(("messages", "prompt_token_ids", *_OTHER_THAN_QUESTION))),
    "messages": (values.messages, frozenset(("prompt_token_ids", *_OTHER_THAN_QUESTION))),
    "prompt_token_ids": (values.token_ids, frozenset(_OTHER_THAN_QUESTION)),
}


def build_query(fields: Fields, document: Document, defaults: dict[str, Any]) -> Query:
    """A setting in `fields` that cannot apply is an error. One in `defaults` holds only where it can apply."""
    own = {} if SETTING_NAMES.isdisjoint(fields) else checked_settings(fields)
    settings = defaults | own
    if settings:
        _reconcile(settings, has_document=document.text is not None or "primitive" in fields)
    if "primitive" in fields:
        return typed_query(fields, Settings(**_only(settings, _READOUT_SETTINGS)))
    for name, (check, excluded) in _INPUTS.items():
        if name in fields:
            if not excluded.isdisjoint(fields):
                other = min(excluded.intersection(fields))
                remedy = "keep only one of them (a document or choices are asked about with 'question')"
                raise RowError(ErrorCode.BAD_FIELD, name, f"it cannot go with '{other}'; {remedy}")
            value = check(name, fields[name])
            for setting in _settings_without_effect(name, value) if settings else ():
                if own.get(setting):
                    raise RowError(ErrorCode.BAD_FIELD, setting, f"it would have no effect on this '{name}'; remove it")
                settings.pop(setting, None)
            return Query(Settings(**settings) if settings else _DEFAULTS, **{name: value})  # type: ignore[arg-type]

    if "question" not in fields:
        if document.text is not None or "choices" in fields:
            raise RowError(ErrorCode.MISSING_FIELD, "question", "nothing is asked; add 'question' or 'questions'")
        remedy = "add one of 'prompt', 'messages', 'prompt_token_ids', 'question' and 'questions'"
        raise RowError(ErrorCode.MISSING_FIELD, "prompt", f"nothing is asked; {remedy}")
    choices = None
    if "choices" in fields:
        choices = values.choices("choices", fields["choices"])
        # Nothing is generated, so a change to max_tokens, say, must not make the row stale.
        settings = _only(settings, _TEMPLATE_SETTINGS + _READOUT_SETTINGS)
    question = values.filled_text("question", fields["question"])
    return Query(
        Settings(**settings), document=document.text, images=document.images, question=question, choices=choices
    )


def _only(settings: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}


def _reconcile(settings: dict[str, Any], has_document: bool) -> None:
    """Drops what has no effect on this request, and so must not make its row stale."""
    if settings.get("effort") != "auto":
        settings.pop("escalate_below", None)
    if not has_document:
        settings.pop("evidence", None)
    if "tap_layers" in settings and settings.get("effort", "high") != "high":
        raise RowError(ErrorCode.BAD_FIELD, "effort", "--tap-layers needs every layer to run; use effort high")


def _settings_without_effect(name: str, value: Any) -> tuple[str, ...]:
    if name == "prompt":
        return ()
    if name == "messages":
        return ("raw", "system") if value[0]["role"] == "system" else ("raw",)
    return ("system", "chat_template_kwargs")
