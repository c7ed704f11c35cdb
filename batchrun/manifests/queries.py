"""Builds a query from a request's fields, and refuses combinations in which a field would be ignored.

A query is all that decides a request's answer: its input, its choices and its settings. `reconcile.py` checks the
combinations of settings.
"""

from typing import Any, NamedTuple

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import INPUT_FIELDS, RequestKind, kind_asked_by
from batchrun.core.requests import Query
from batchrun.core.settings.table import RECORD_SETTINGS, Settings
from batchrun.manifests import reconcile
from batchrun.manifests.documents import Document
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.typed import typed_query

QUESTION_TYPES = ("multi_label", "ordered")

_DEFAULT_SETTINGS = Settings()
_FINAL_MESSAGE_SETTINGS = ("continue_final_message", "drop_final_message")
_SETTINGS_NOT_WITH_A_PROBE = ("scoring", "rotations", "reason", "effort", "tap_layers", "pass1_logits")
_QUESTION_FIELDS = frozenset(("question", "choices", "document", "document_path"))


class _DirectInput(NamedTuple):
    """A field that gives the model its input as it is, in place of a question."""

    check: values.Check
    excludes: frozenset[str]  # The fields that cannot go with it.


_DIRECT_INPUTS = {
    "prompt": _DirectInput(values.filled_text, _QUESTION_FIELDS | {"messages", "prompt_token_ids"}),
    "messages": _DirectInput(values.messages, _QUESTION_FIELDS | {"prompt_token_ids"}),
    "prompt_token_ids": _DirectInput(values.token_ids, _QUESTION_FIELDS),
}


def build_query(fields: Fields, document: Document, defaults: Fields, task_settings: Fields | None = None) -> Query:
    """Return the query that these fields ask, or raise RowError.

    The request states its settings in `fields`, or in `task_settings` if a task asks it. They override the job's
    `defaults`. A default that cannot apply is dropped, while a stated setting may be an error.
    """
    kind = kind_asked_by(fields)
    stated = task_settings or _checked_settings(fields)
    settings = defaults | stated
    if kind.is_named:
        _refuse_what_kind_ignores(kind, fields, stated)
        settings = _applying_to(kind, settings)
    is_typed = "primitive" in fields
    if settings:
        has_document = document.text is not None or is_typed
        can_be_cut = bool(document.text) and not document.images
        reconcile.for_any_kind(settings, has_document=has_document, can_be_cut=can_be_cut)
    if is_typed:
        _refuse_decision_settings(settings, stated)
        return typed_query(fields, Settings(**_applying_to(kind, settings)))
    if settings and kind.generates:
        reconcile.for_generation(settings, stated, has_images=bool(document.images))

    query_fields = _direct_input(fields, settings, stated, may_have_choices=task_settings is not None)
    if settings:
        settings = _applying_to(kind, settings)
    if "choices" in fields:
        query_fields |= _decision_fields(fields, settings, stated, has_document=document.text is not None)
    elif "type" in fields:
        raise RowError(ErrorCode.MISSING_FIELD, "choices", f"a question of type {fields['type']} needs them; add them")
    if "question" in fields:
        query_fields["question"] = values.filled_text("question", fields["question"])
        query_fields["images"] = document.images
    return Query(
        Settings(**settings) if settings else _DEFAULT_SETTINGS,
        document=document.text,
        data_spans=fields.get("data_spans"),
        examples=fields.get("examples", ()),
        head=fields.get("head"),
        named_kind=fields.get("kind"),
        **query_fields,
    )


def _checked_settings(fields: Fields) -> Fields:
    """Return the settings among a record's fields, or raise RowError if one has a bad value."""
    return {name: RECORD_SETTINGS[name].checked(value) for name, value in fields.items() if name in RECORD_SETTINGS}


def _applying_to(kind: RequestKind, settings: Fields) -> Fields:
    """Return the settings that affect this kind. A change to max_tokens, say, must not make a decision's row stale."""
    return {name: value for name, value in settings.items() if name in kind.settings}


def _refuse_what_kind_ignores(kind: RequestKind, fields: Fields, stated: Fields) -> None:
    """Raise RowError if a record that names its kind has an input or a setting which that kind does not take."""
    ignored = [name for name in (*INPUT_FIELDS, "primitive") if name in fields and name not in kind.inputs]
    ignored += [name for name in stated if name not in kind.settings]
    if ignored:
        problem = f"a request of the kind {fields['kind']} does not take it; remove it"
        raise RowError(ErrorCode.BAD_FIELD, ignored[0], problem)


def _refuse_decision_settings(settings: Fields, stated: Fields) -> None:
    """Raise RowError if a typed request states a setting that would change its prompt."""
    for name in reconcile.DECISION_SETTINGS:
        if name in stated and name in settings:
            raise RowError(ErrorCode.BAD_FIELD, name, "a typed request has a fixed prompt; remove the field")


def _direct_input(fields: Fields, settings: Fields, stated: Fields, may_have_choices: bool) -> Fields:
    """Return the checked prompt, messages or token ids by their field's name, or nothing if a question is asked.

    The settings that have no effect on that input are removed from `settings`.
    """
    for name, direct_input in _DIRECT_INPUTS.items():
        if name not in fields:
            continue
        excluded = direct_input.excludes.intersection(fields)
        if may_have_choices:
            excluded -= {"choices"}
        if excluded:
            remedy = "keep only one of them (a document or choices are asked about with 'question')"
            raise RowError(ErrorCode.BAD_FIELD, name, f"it cannot go with '{min(excluded)}'; {remedy}")
        value = direct_input.check(name, fields[name])
        if settings:
            _drop_settings_without_effect(name, value, settings, stated)
        return {name: value}

    if "question" not in fields:
        raise _nothing_is_asked(fields)
    if settings:
        for name in _FINAL_MESSAGE_SETTINGS:
            settings.pop(name, None)
    return {}


def _nothing_is_asked(fields: Fields) -> RowError:
    if not _QUESTION_FIELDS.isdisjoint(fields):
        return RowError(ErrorCode.MISSING_FIELD, "question", "nothing is asked; add 'question' or 'questions'")
    remedy = "add one of 'prompt', 'messages', 'prompt_token_ids', 'question' and 'questions'"
    return RowError(ErrorCode.MISSING_FIELD, "prompt", f"nothing is asked; {remedy}")


def _drop_settings_without_effect(input_name: str, value: Any, settings: Fields, stated: Fields) -> None:
    """Remove the settings that mean nothing for this input, or raise RowError if the request states one."""
    for name in _settings_without_effect(input_name, value):
        # A table's chats need not all end alike, so the settings about the last message are never an error.
        if stated.get(name) and name not in _FINAL_MESSAGE_SETTINGS:
            raise RowError(ErrorCode.BAD_FIELD, name, f"it would have no effect on this '{input_name}'; remove it")
        settings.pop(name, None)


def _settings_without_effect(input_name: str, value: Any) -> tuple[str, ...]:
    """Return the names of the settings that mean nothing for this prompt, these token ids or these messages."""
    if input_name == "prompt":
        return _FINAL_MESSAGE_SETTINGS
    if input_name == "prompt_token_ids":
        return ("system", "chat_template_kwargs", *_FINAL_MESSAGE_SETTINGS)
    names: tuple[str, ...] = ("raw",)
    if value[0]["role"] in ("system", "developer"):
        names += ("system",)
    if value[-1]["role"] != "assistant":
        names += _FINAL_MESSAGE_SETTINGS
    return names


def _decision_fields(fields: Fields, settings: Fields, stated: Fields, has_document: bool) -> Fields:
    """Return the fields of a query that describe its choices. `settings` are adjusted to suit them."""
    question_type = fields.get("type")
    descriptions = fields.get("descriptions")
    is_multi_label = question_type == "multi_label"
    are_lettered = "scoring" not in settings and not is_multi_label
    choices = values.choices("choices", fields["choices"], are_lettered)
    reconcile.for_decision(settings, stated, is_multi_label=is_multi_label, num_choices=len(choices))

    scoring = settings.get("scoring")
    if descriptions and scoring == "text":
        raise reconcile.conflict("scoring", "descriptions, which it would not show")
    if scoring == "name" and has_document:
        settings["layout"] = "question-first"  # The list of names is then a prefix that all documents share.
    if "head" in fields:
        _refuse_conflicts_with_probe(settings)
    if "question" not in fields and (is_multi_label or _ends_with_assistant(fields)):
        raise RowError(ErrorCode.BAD_FIELD, "choices", "they have no place in this prompt; ask a 'question'")
    return {
        "choices": choices,
        "question_type": question_type,
        "descriptions": descriptions,
        "options": fields.get("options") or values.without_markers(choices),
        "scores_ending": scoring == "text" and not settings.get("raw"),
    }


def _refuse_conflicts_with_probe(settings: Fields) -> None:
    """Raise RowError if a setting cannot go with a linear probe. Of the ways of scoring, only "name" can."""
    for name in _SETTINGS_NOT_WITH_A_PROBE:
        if settings.get(name) not in (None, "name"):
            raise reconcile.conflict("head", f"{name} {settings[name]}")


def _ends_with_assistant(fields: Fields) -> bool:
    return "messages" in fields and fields["messages"][-1].get("role") == "assistant"
