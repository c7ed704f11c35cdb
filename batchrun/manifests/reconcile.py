"""Makes a request's settings agree with each other, before `queries.py` puts them into its query.

The `for_*` functions change `settings` in place, and raise RowError for settings that conflict. They drop settings that
have no effect, because the query is hashed, and changing such a setting must not make a stored result stale. `stated`
holds the settings that the request gives itself, as opposed to those from the job's flags.

A decision is a request with choices. A generation is a request whose answer is generated text.
"""

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.manifests.record import Fields

# These are the settings that a record may give and that apply only to decisions.
DECISION_SETTINGS = [name for name, option in RECORD_SETTINGS.items() if option.kinds == ("decision",)]

_CONSTRAINTS = ("json_schema", "regex")
_STOP_SETTINGS = ("stop", "stop_token_ids", "ignore_eos")
_LONG_DOCUMENT_SETTINGS = ("long", "chunk_tokens", "overlap", "merge")
# `long` says what to do with a document that does not fit: fail ("error"), read its start ("head") or read it in
# chunks. This maps each of those values to the settings that have no effect with it.
_UNUSED_WITH_LONG = {"error": _LONG_DOCUMENT_SETTINGS, "head": ("overlap", "merge"), "chunks": ()}
_NOT_WITH_PROMPT_LOGPROBS = ("long", "window", "guidance", "effort", "tap_layers", "pass1_logits")
_NEED_A_WHOLE_DOCUMENT = ("evidence", "tap_layers", "pass1_logits", "window")


def conflict(field: str, other: str) -> RowError:
    """Return the error for a field that conflicts with `other`, which is a phrase like "effort auto"."""
    return RowError(ErrorCode.BAD_FIELD, field, f"it cannot be honoured together with {other}; keep only one of them")


def for_any_kind(settings: Fields, *, has_document: bool, can_be_cut: bool) -> None:
    """Apply the rules that all kinds of request share, and remove every setting that has its default value.

    `can_be_cut` says that the document can be truncated or chunked, which needs text without images.
    """
    if settings.get("effort") != "auto":
        settings.pop("escalate_below", None)
    if not has_document:
        settings.pop("evidence", None)
        settings.pop("layout", None)
    if not settings.keys().isdisjoint(_LONG_DOCUMENT_SETTINGS):
        _for_long_document(settings, can_be_cut)
    for name in settings.keys() - without_defaults(settings).keys():
        del settings[name]
    if "tap_layers" in settings and settings.get("effort", "high") != "high":
        raise RowError(ErrorCode.BAD_FIELD, "effort", "--tap-layers needs every layer to run; use effort high")


def without_defaults(settings: Fields) -> Fields:
    """Return the settings that are not at their defaults. An empty list, as in `stop: []`, also counts as one."""
    return {name: value for name, value in settings.items() if value not in (OPTIONS[name].default, [])}


def _for_long_document(settings: Fields, can_be_cut: bool) -> None:
    """Drop the settings that the value of `long` does not use, and refuse those that need the whole document."""
    strategy = settings.get("long", "error") if can_be_cut else "error"
    for name in _UNUSED_WITH_LONG[strategy]:
        settings.pop(name, None)
    if strategy == "error":
        return
    for name in _NEED_A_WHOLE_DOCUMENT:
        if settings.get(name):
            raise conflict("long", OPTIONS[name].flag)


def for_generation(settings: Fields, stated: Fields, *, has_images: bool) -> None:
    """Apply the rules of a request that generates its answer."""
    if stated.get("reason"):
        raise RowError(ErrorCode.BAD_FIELD, "reason", "it comes before a decision; add 'choices', or remove it")
    for constraint in _CONSTRAINTS:
        # A schema or a regex determines the whole output, including where it ends. So it conflicts with the other
        # constraint, and with the stop settings.
        for other in (*_CONSTRAINTS, *_STOP_SETTINGS):
            if other != constraint and settings.get(constraint) and settings.get(other):
                _resolve_constraint_conflict(settings, stated, constraint, other)
    if "n" in settings and "pass1_logits" in settings:
        raise conflict("n", "--pass1-logits")
    if "n" in settings and settings.get("long") == "chunks":
        raise conflict("n", "long chunks")
    if "guidance" in settings and settings.get("effort") == "auto":
        raise conflict("guidance", "effort auto")
    if "prompt_logprobs" in settings:
        for name in _NOT_WITH_PROMPT_LOGPROBS:
            if name in settings:
                raise conflict("prompt_logprobs", OPTIONS[name].flag)
    if "window" in settings and has_images:
        raise RowError(ErrorCode.UNSUPPORTED, "document", "--window cannot slide over images; leave it out")


def _resolve_constraint_conflict(settings: Fields, stated: Fields, constraint: str, other: str) -> None:
    """Resolve a conflict between a constraint and another setting. The request's own constraint overrides a flag."""
    if other in _CONSTRAINTS and other in stated and constraint not in stated:
        del settings[constraint]
    elif constraint in stated and other not in stated:
        del settings[other]
    elif (constraint, other) != ("json_schema", "stop"):  # This pair is allowed, because OpenAI's API allows it.
        raise conflict(constraint, other)


def for_decision(settings: Fields, stated: Fields, *, is_multi_label: bool, num_choices: int) -> None:
    """Apply the rules of a request with choices. `scoring` is absent from `settings` if it is "letter", the default."""
    if is_multi_label and "scoring" in settings:
        if "scoring" in stated:
            raise conflict("scoring", "the type multi_label")
        del settings["scoring"]
    if "scoring" in settings:
        # Rotating the options cancels a model's bias towards some letters, but this scoring does not use letters.
        settings.pop("rotations", None)
        if settings["scoring"] == "text" and "reason" in settings:
            raise conflict("reason", "scoring text")
        if settings.get("effort") == "auto":
            raise conflict("scoring", "effort auto")
    if settings.get("merge") == "list":
        raise RowError(ErrorCode.BAD_FIELD, "merge", "a list is for generations; give mean, max or any")
    if "rotations" in settings:
        options_per_prompt = 2 if is_multi_label else num_choices  # Each label is asked as a yes/no question.
        settings["rotations"] = min(settings["rotations"], options_per_prompt)

    is_plain_letter_scoring = settings.keys().isdisjoint((*DECISION_SETTINGS, "reason"))
    has_many_prompts = is_multi_label or not is_plain_letter_scoring
    if has_many_prompts and ("tap_layers" in settings or "pass1_logits" in settings):
        problem = "--tap-layers and --pass1-logits need a single prompt; use scoring letter, without rotations"
        raise RowError(ErrorCode.UNSUPPORTED, "choices", problem)
