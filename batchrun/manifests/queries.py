"""Builds a query from a request's fields, refusing combinations in which a field would be ignored."""

from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import RECORD_SETTINGS, Settings
from batchrun.manifests.documents import Document
from batchrun.manifests.record import Fields
from batchrun.manifests.shapes.typed import typed_query

_DEFAULTS = Settings()
_DECISION_SETTINGS = [name for name, each in OPTIONS.items() if each.kinds == ("decision",) and each.in_records]
_CONSTRAINTS = ("json_schema", "regex")
_ENDINGS = ("stop", "stop_token_ids", "ignore_eos")
_CHUNKING = ("chunk_tokens", "overlap", "merge")
_FINAL_MESSAGE = ("continue_final_message", "drop_final_message")
_NOT_WITH_A_HEAD = ("scoring", "rotations", "reason", "effort", "tap_layers", "pass1_logits")
QUESTION_TYPES = ("multi_label", "ordered")
# Each kind of input, its check, and the fields that cannot go with it.
_OTHER_THAN_QUESTION = ("question", "choices", "document", "document_path")
_INPUTS = {
    "prompt": (values.filled_text, frozenset(("messages", "prompt_token_ids", *_OTHER_THAN_QUESTION))),
    "messages": (values.messages, frozenset(("prompt_token_ids", *_OTHER_THAN_QUESTION))),
    "prompt_token_ids": (values.token_ids, frozenset(_OTHER_THAN_QUESTION)),
}


def build_query(fields: Fields, document: Document, defaults: Fields, of_task: Fields | None = None) -> Query:
    """A setting in `fields`, or among a task's question's, that cannot apply is an error. A default is then dropped."""
    own = of_task or {name: RECORD_SETTINGS[name].checked(x) for name, x in fields.items() if name in RECORD_SETTINGS}
    settings = defaults | own
    if settings:
        _reconcile(
            settings,
            has_document=document.text is not None or "primitive" in fields,
            is_cut=bool(document.text) and not document.images,
        )
    if "primitive" in fields:
        for name in _DECISION_SETTINGS:
            if name in own and name in settings:
                raise RowError(ErrorCode.BAD_FIELD, name, "a typed request has a fixed prompt; remove the field")
        return typed_query(fields, Settings(**_applying_to("typed", settings)))
    if settings and "choices" not in fields:
        _reconcile_generation(settings, own, document)
    asked = _input(fields, settings, own, may_have_choices=of_task is not None)
    if "choices" in fields:
        settings = _applying_to("decision", settings)
        asked |= _choices(fields, settings, own, document.text is not None)
    elif "type" in fields:
        raise RowError(ErrorCode.MISSING_FIELD, "choices", f"a question of type {fields['type']} needs them; add them")
    if "question" in fields:
        asked |= {"question": values.filled_text("question", fields["question"]), "images": document.images}
    return Query(
        Settings(**settings) if settings else _DEFAULTS,
        document=document.text,
        data_spans=fields.get("data_spans"),
        examples=fields.get("examples", ()),
        head=fields.get("head"),
        **asked,
    )


def _input(fields: Fields, settings: Fields, own: Fields, may_have_choices: bool) -> Fields:
    """The checked prompt, messages or token ids. Nothing for a question."""
    for name, (check, excluded) in _INPUTS.items():
        if name in fields:
            if others := excluded.intersection(fields) - ({"choices"} if may_have_choices else set()):
                remedy = "keep only one of them (a document or choices are asked about with 'question')"
                raise RowError(ErrorCode.BAD_FIELD, name, f"it cannot go with '{min(others)}'; {remedy}")
            value = check(name, fields[name])
            for setting in _settings_without_effect(name, value) if settings else ():
                if own.get(setting) and setting not in _FINAL_MESSAGE:  # A table's chats need not all end alike.
                    raise RowError(ErrorCode.BAD_FIELD, setting, f"it would have no effect on this '{name}'; remove it")
                settings.pop(setting, None)
            return {name: value}
    if "question" in fields:
        for name in _FINAL_MESSAGE if settings else ():
            settings.pop(name, None)
        return {}
    if not {"document", "document_path", "choices"}.isdisjoint(fields):
        raise RowError(ErrorCode.MISSING_FIELD, "question", "nothing is asked; add 'question' or 'questions'")
    remedy = "add one of 'prompt', 'messages', 'prompt_token_ids', 'question' and 'questions'"
    raise RowError(ErrorCode.MISSING_FIELD, "prompt", f"nothing is asked; {remedy}")


def _choices(fields: Fields, settings: Fields, own: Fields, has_document: bool) -> Fields:
    kind, descriptions = fields.get("type"), fields.get("descriptions")
    choices = values.choices("choices", fields["choices"], "scoring" not in settings and kind != "multi_label")
    _reconcile_decision(settings, own, kind, len(choices))
    if descriptions and settings.get("scoring") == "text":
        raise _conflict("scoring", "descriptions, which it would not show")
    if settings.get("scoring") == "name" and has_document:
        settings["layout"] = "question-first"
    for name in _NOT_WITH_A_HEAD if "head" in fields else ():
        if settings.get(name) not in (None, "name"):
            raise _conflict("head", f"{name} {settings[name]}")
    if "question" not in fields and (
        kind == "multi_label" or fields.get("messages", [{}])[-1].get("role") == "assistant"
    ):
        raise RowError(ErrorCode.BAD_FIELD, "choices", "they have no place in this prompt; ask a 'question'")
    options = fields.get("options") or values.without_markers(choices)
    asked = {"choices": choices, "question_type": kind, "descriptions": descriptions, "options": options}
    return asked | {"scores_ending": settings.get("scoring") == "text" and not settings.get("raw")}


def _applying_to(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    """A change to max_tokens, say, must not make a decision's row stale."""
    return {name: value for name, value in settings.items() if kind in OPTIONS[name].kinds}


def _reconcile(settings: dict[str, Any], has_document: bool, is_cut: bool) -> None:
    """Drops what has no effect on this request, and so must not make its row stale."""
    if settings.get("effort") != "auto":
        settings.pop("escalate_below", None)
    if not has_document:
        settings.pop("evidence", None)
        settings.pop("layout", None)
    if "long" in settings or "chunk_tokens" in settings or "overlap" in settings or "merge" in settings:
        _reconcile_chunks(settings, is_cut)
    for name in [name for name, value in settings.items() if value in (OPTIONS[name].default, [])]:
        del settings[name]
    if "tap_layers" in settings and settings.get("effort", "high") != "high":
        raise RowError(ErrorCode.BAD_FIELD, "effort", "--tap-layers needs every layer to run; use effort high")


def _reconcile_chunks(settings: dict[str, Any], can_be_cut: bool) -> None:
    way = settings.get("long", "error") if can_be_cut else "error"
    for name in {"error": ("long", *_CHUNKING), "head": ("overlap", "merge"), "chunks": ()}[way]:
        settings.pop(name, None)
    for name in ("evidence", "tap_layers", "pass1_logits", "window") if way != "error" else ():
        if settings.get(name):
            raise _conflict("long", OPTIONS[name].flag)


def _reconcile_generation(settings: dict[str, Any], own: dict[str, Any], document: Document) -> None:
    if own.get("reason"):
        raise RowError(ErrorCode.BAD_FIELD, "reason", "it comes before a decision; add 'choices', or remove it")
    for name in (*_DECISION_SETTINGS, "merge", "reason"):
        settings.pop(name, None)
    # A constraint decides where the output ends. Of two settings that conflict, the request's own beats a flag.
    for constraint in _CONSTRAINTS:
        for other in (*_CONSTRAINTS, *_ENDINGS):
            if other != constraint and settings.get(constraint) and settings.get(other):
                if other in _CONSTRAINTS and other in own and constraint not in own:
                    del settings[constraint]
                elif constraint in own and other not in own:
                    del settings[other]
                elif (constraint, other) != ("json_schema", "stop"):  # OpenAI takes these two together.
                    raise _conflict(constraint, other)
    if "n" in settings and "pass1_logits" in settings:
        raise _conflict("n", "--pass1-logits")
    if "n" in settings and settings.get("long") == "chunks":
        raise _conflict("n", "long chunks")
    if "guidance" in settings and settings.get("effort") == "auto":
        raise _conflict("guidance", "effort auto")
    if "window" in settings and document.images:
        raise RowError(ErrorCode.UNSUPPORTED, "document", "--window cannot slide over images; leave it out")


def _reconcile_decision(settings: dict[str, Any], own: dict[str, Any], question_type: str | None, count: int) -> None:
    is_multi = question_type == "multi_label"
    if is_multi and settings.pop("scoring", None) and "scoring" in own:
        raise _conflict("scoring", "the type multi_label")
    if "scoring" in settings:
        settings.pop("rotations", None)  # They cancel a liking for letters, and there are none.
        if settings["scoring"] == "text" and "reason" in settings:
            raise _conflict("reason", "scoring text")
        if settings.get("effort") == "auto":
            raise _conflict("scoring", "effort auto")
    if settings.get("merge") == "list":
        raise RowError(ErrorCode.BAD_FIELD, "merge", "a list is for generations; give mean, max or any")
    if "rotations" in settings:
        settings["rotations"] = min(settings["rotations"], 2 if is_multi else count)
    has_many_prompts = is_multi or not settings.keys().isdisjoint((*_DECISION_SETTINGS, "reason"))
    if has_many_prompts and ("tap_layers" in settings or "pass1_logits" in settings):
        problem = "--tap-layers and --pass1-logits need a single prompt; use scoring letter, without rotations"
        raise RowError(ErrorCode.UNSUPPORTED, "choices", problem)


def _conflict(field: str, other: str) -> RowError:
    return RowError(ErrorCode.BAD_FIELD, field, f"it cannot be honoured together with {other}; keep only one of them")


def _settings_without_effect(name: str, value: Any) -> tuple[str, ...]:
    if name == "messages":
        unused = ("raw", "system") if value[0]["role"] in ("system", "developer") else ("raw",)
        return unused if value[-1]["role"] == "assistant" else (*unused, *_FINAL_MESSAGE)
    return _FINAL_MESSAGE if name == "prompt" else ("system", "chat_template_kwargs", *_FINAL_MESSAGE)
