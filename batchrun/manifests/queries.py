"""Builds a query from a request's fields, and refuses combinations in which a field would be ignored.

A query holds everything that determines a request's answer: its input, its choices and its settings. Settings without
effect are left out, because the query is hashed, and a changed hash makes a stored result stale. `reconcile.py` checks
the combinations of settings.

A decision is a request with `choices`. A typed request is a decision with a fixed prompt, marked by the field
`primitive` (see `shapes/typed.py`). Throughout, `stated` holds the settings that the request gives itself, and
`settings` holds those on top of the job's defaults.
"""

from typing import Any, NamedTuple

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import ENCODER_KINDS, INPUT_FIELDS, LOGLIKELIHOOD, PERPLEXITY, RequestKind, kind_asked_by
from batchrun.core.requests import Query, content_hash
from batchrun.core.settings.table import RECORD_SETTINGS, Settings
from batchrun.manifests import reconcile
from batchrun.manifests.documents import Document
from batchrun.manifests.encoder_queries import encoder_query
from batchrun.manifests.likelihood_queries import context_query, perplexity_query, with_continuation
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.typed import typed_query

QUESTION_TYPES = ("multi_label", "ordered")

_DEFAULT_SETTINGS = Settings()
_FINAL_MESSAGE_SETTINGS = ("continue_final_message", "drop_final_message")
_SETTINGS_NOT_WITH_A_PROBE = ("scoring", "rotations", "reason", "effort", "tap_layers", "pass1_logits")
# These settings say nothing of how a question is worded or read.
_SETTINGS_OF_ANY_STRATEGY = {"system", "chat_template_kwargs", "long", "chunk_tokens", "overlap", "merge"}
_QUESTION_FIELDS = frozenset(("question", "choices", "document", "document_path"))


class _DirectInput(NamedTuple):
    """The rules for a field that gives the model's input directly, without a `question`."""

    check: values.Check
    excludes: frozenset[str]  # A request must not have any of these fields as well.


_DIRECT_INPUTS = {
    "prompt": _DirectInput(values.filled_text, _QUESTION_FIELDS | {"messages", "prompt_token_ids"}),
    "messages": _DirectInput(values.messages, _QUESTION_FIELDS | {"prompt_token_ids"}),
    "prompt_token_ids": _DirectInput(values.token_ids, _QUESTION_FIELDS),
}


def build_query(fields: Fields, document: Document, defaults: Fields, task_settings: Fields | None = None) -> Query:
    """Return the query for these fields, or raise RowError.

    The request's own settings come from `task_settings` if a task made it, and otherwise from `fields`. They override
    the job's `defaults`. A default that does not apply is dropped, whereas a stated setting that does not apply may be
    an error.
    """
    kind = kind_asked_by(fields)
    stated = task_settings or _checked_settings(fields)
    settings = defaults | stated
    has_scoring = "scoring" in settings  # `reconcile` removes it if it is "letter", which is the default value.
    if kind.is_named:  # The record chose its kind explicitly, with a `kind` field.
        _refuse_what_kind_ignores(kind, fields, stated)
        if fields["kind"] in ENCODER_KINDS:
            return encoder_query(fields, document, settings)
        settings = _settings_for_kind(kind, settings)
        if fields["kind"] == PERPLEXITY:
            return perplexity_query(fields, document, settings)
        if "context" in fields:
            return with_continuation(context_query(fields, settings, stated), fields)
    is_typed = "primitive" in fields
    if settings:
        has_document = document.text is not None or is_typed
        can_be_cut = bool(document.text) and not document.images
        reconcile.for_any_kind(settings, has_document=has_document, can_be_cut=can_be_cut)
    if is_typed:
        _refuse_decision_settings(settings, stated)
        return typed_query(fields, Settings(**_settings_for_kind(kind, settings)))
    if settings and kind.generates:
        reconcile.for_generation(settings, stated, has_images=bool(document.images))

    # Only a task may combine `choices` with a direct input such as a prompt.
    query_fields = _checked_direct_input(fields, settings, stated, may_have_choices=task_settings is not None)
    if settings:
        settings = _settings_for_kind(kind, settings)
    if "choices" in fields:
        is_chosen = "strategy_key" in fields and not has_scoring and _leaves_strategy_open(settings, document)
        if is_chosen:
            # A flag like --system changes the prompts too, so it needs a strategy of its own.
            wording_flags = [defaults.get("system"), settings.get("chat_template_kwargs")]
            query_fields["strategy_key"] = content_hash([fields["strategy_key"], wording_flags])[:16]
        query_fields |= _decision_fields(fields, settings, stated, document, has_scoring, is_chosen)
    elif "type" in fields:
        raise RowError(ErrorCode.MISSING_FIELD, "choices", f"a question of type {fields['type']} needs them; add them")
    if "question" in fields:
        query_fields["question"] = values.filled_text("question", fields["question"])
        query_fields["images"] = document.images
    query = Query(
        Settings(**settings) if settings else _DEFAULT_SETTINGS,
        document=document.text,
        data_spans=fields.get("data_spans"),
        examples=fields.get("examples", ()),
        head=fields.get("head"),
        named_kind=fields.get("kind"),
        echoes="echoes" in fields,
        **query_fields,
    )
    return with_continuation(query, fields) if query.kind == LOGLIKELIHOOD else query


def _checked_settings(fields: Fields) -> Fields:
    """Return the settings among a record's fields, or raise RowError if one has a bad value."""
    return {name: RECORD_SETTINGS[name].checked(value) for name, value in fields.items() if name in RECORD_SETTINGS}


def _settings_for_kind(kind: RequestKind, settings: Fields) -> Fields:
    """Return only the settings that affect this kind. For example, max_tokens must not change a decision's hash."""
    return {name: value for name, value in settings.items() if name in kind.settings}


def _refuse_what_kind_ignores(kind: RequestKind, fields: Fields, stated: Fields) -> None:
    """Raise RowError if a record with an explicit `kind` has an input or a setting which that kind does not accept."""
    ignored = [name for name in (*INPUT_FIELDS, "primitive") if name in fields and name not in kind.inputs]
    ignored += [name for name in stated if name not in kind.settings]
    if ignored:
        problem = f"a request of the kind {fields['kind']} does not take it; remove it"
        raise RowError(ErrorCode.BAD_FIELD, ignored[0], problem)


def _refuse_decision_settings(settings: Fields, stated: Fields) -> None:
    """Raise RowError if a typed request states a setting that would change its prompt."""
    for name in reconcile.DECISION_SETTINGS:
        if name in stated and name in settings:  # A setting at its default value is no longer in `settings`.
            raise RowError(ErrorCode.BAD_FIELD, name, "a typed request has a fixed prompt; remove the field")


def _checked_direct_input(fields: Fields, settings: Fields, stated: Fields, may_have_choices: bool) -> Fields:
    """Validate the request's direct input, and return it like {"prompt": ...}. Return {} if it has a `question`.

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
        raise _missing_input_error(fields)
    if settings:
        for name in _FINAL_MESSAGE_SETTINGS:
            settings.pop(name, None)
    return {}


def _missing_input_error(fields: Fields) -> RowError:
    """Return the error for a request that has neither a question nor a direct input."""
    if not _QUESTION_FIELDS.isdisjoint(fields):
        return RowError(ErrorCode.MISSING_FIELD, "question", "nothing is asked; add 'question' or 'questions'")
    remedy = "add one of 'prompt', 'messages', 'prompt_token_ids', 'question' and 'questions'"
    return RowError(ErrorCode.MISSING_FIELD, "prompt", f"nothing is asked; {remedy}")


def _drop_settings_without_effect(input_name: str, value: Any, settings: Fields, stated: Fields) -> None:
    """Remove the settings that mean nothing for this input, or raise RowError if the request states one."""
    for name in _settings_without_effect(input_name, value):
        # In one table, only some chats may end with an assistant message. So the settings for it are never an error.
        if stated.get(name) and name not in _FINAL_MESSAGE_SETTINGS:
            raise RowError(ErrorCode.BAD_FIELD, name, f"it would have no effect on this '{input_name}'; remove it")
        settings.pop(name, None)


def _settings_without_effect(input_name: str, value: Any) -> tuple[str, ...]:
    """Return the names of the settings that mean nothing for this prompt, these token ids or these messages."""
    if input_name == "prompt":
        return _FINAL_MESSAGE_SETTINGS
    if input_name == "prompt_token_ids":
        return ("system", "chat_template_kwargs", *_FINAL_MESSAGE_SETTINGS)
    messages = value
    names: tuple[str, ...] = ("raw",)
    if messages[0]["role"] in ("system", "developer"):  # The chat has its own system message.
        names += ("system",)
    if messages[-1]["role"] != "assistant":
        names += _FINAL_MESSAGE_SETTINGS
    return names


def _leaves_strategy_open(settings: Fields, document: Document) -> bool:
    """Return whether the job may choose how to ask about this document, since no setting needs a particular prompt."""
    return bool(document.text) and not document.images and settings.keys() <= _SETTINGS_OF_ANY_STRATEGY


def _decision_fields(
    fields: Fields, settings: Fields, stated: Fields, document: Document, has_scoring: bool, is_chosen: bool
) -> Fields:
    """Return the fields of a query that describe its choices. This also adjusts `settings` in place.

    `has_scoring` says that the user has set `scoring`, and `is_chosen` that the job will choose a strategy.
    """
    question_type = fields.get("type")
    descriptions = fields.get("descriptions")
    is_multi_label = question_type == "multi_label"
    # Defaults have been removed from `settings` by now, so a `scoring` that was set and is gone is "letter".
    must_have_letters = has_scoring and "scoring" not in settings and not is_multi_label
    choices = values.choices("choices", fields["choices"], are_lettered=must_have_letters)
    if len(choices) > len(values.LETTERS) and not (has_scoring or is_multi_label or is_chosen):
        settings["scoring"] = "name"
    reconcile.for_decision(settings, stated, is_multi_label=is_multi_label, num_choices=len(choices))

    scoring = settings.get("scoring")
    if descriptions and scoring == "text":
        raise reconcile.conflict("scoring", "descriptions, which it would not show")
    if scoring == "name" and has_scoring and document.text is not None:
        settings["layout"] = "question-first"  # The option names then form a prompt prefix shared by all documents.
    if "head" in fields:  # `head` is a linear probe on the model's hidden states.
        _refuse_conflicts_with_probe(settings)
    if "question" not in fields and (is_multi_label or _ends_with_assistant(fields)):
        raise RowError(ErrorCode.BAD_FIELD, "choices", "they have no place in this prompt; ask a 'question'")
    return {
        "choices": choices,
        "question_type": question_type,
        "descriptions": descriptions,
        # `options` is what the model is shown if that differs from `choices`, such as "Wren" for "(a) Wren".
        "options": fields.get("options") or values.without_markers(choices),
        # In a chat, text scoring also scores the end of the reply after each option.
        "scores_ending": scoring == "text" and not settings.get("raw"),
    }


def _refuse_conflicts_with_probe(settings: Fields) -> None:
    """Raise RowError if a setting conflicts with a linear probe. The one value that is allowed is `scoring: name`."""
    for name in _SETTINGS_NOT_WITH_A_PROBE:
        if settings.get(name) not in (None, "name"):
            raise reconcile.conflict("head", f"{name} {settings[name]}")


def _ends_with_assistant(fields: Fields) -> bool:
    return "messages" in fields and fields["messages"][-1].get("role") == "assistant"
