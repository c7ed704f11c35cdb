"""Makes a request's settings agree with each other, before `queries.py` puts them into its query.

Each function changes `settings` in place. It drops those that have no effect, since a change to one of them must not
make a stored row stale, and it raises RowError for those that conflict. `stated` holds the settings that the request
gives itself, as opposed to the job's flags.
"""

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.manifests.record import Fields

# Those that a record may give, and that apply to decisions alone.
DECISION_SETTINGS = [name for name, option in RECORD_SETTINGS.items() if option.kinds == ("decision",)]

_CONSTRAINTS = ("json_schema", "regex")
_ENDINGS = ("stop", "stop_token_ids", "ignore_eos")
_LONG_DOCUMENT_SETTINGS = ("long", "chunk_tokens", "overlap", "merge")
# By the value of `long`: the settings that have no effect with it.
_UNUSED_WITH_LONG = {"error": _LONG_DOCUMENT_SETTINGS, "head": ("overlap", "merge"), "chunks": ()}
_NEED_A_WHOLE_DOCUMENT = ("evidence", "tap_layers", "pass1_logits", "window")


def conflict(field: str, other: str) -> RowError:
    """Return the error for a field that cannot go with something else."""
    return RowError(ErrorCode.BAD_FIELD, field, f"it cannot be honoured together with {other}; keep only one of them")


def for_any_kind(settings: Fields, *, has_document: bool, can_be_cut: bool) -> None:
    """Apply the rules that all kinds of request share. Afterwards no setting that is left is at its default."""
    if settings.get("effort") != "auto":
        settings.pop("escalate_below", None)
    if not has_document:
        settings.pop("evidence", None)
        settings.pop("layout", None)
    if not settings.keys().isdisjoint(_LONG_DOCUMENT_SETTINGS):
        _for_long_document(settings, can_be_cut)
    at_default = [name for name, value in settings.items() if value in (OPTIONS[name].default, [])]
    for name in at_default:
        del settings[name]
    if "tap_layers" in settings and settings.get("effort", "high") != "high":
        raise RowError(ErrorCode.BAD_FIELD, "effort", "--tap-layers needs every layer to run; use effort high")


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
        # A constraint decides the whole output, and so also where it ends.
        for other in (*_CONSTRAINTS, *_ENDINGS):
            if other != constraint and settings.get(constraint) and settings.get(other):
                _settle_constraint(settings, stated, constraint, other)
    if "n" in settings and "pass1_logits" in settings:
        raise conflict("n", "--pass1-logits")
    if "n" in settings and settings.get("long") == "chunks":
        raise conflict("n", "long chunks")
    if "guidance" in settings and settings.get("effort") == "auto":
        raise conflict("guidance", "effort auto")
    if "window" in settings and has_images:
        raise RowError(ErrorCode.UNSUPPORTED, "document", "--window cannot slide over images; leave it out")


def _settle_constraint(settings: Fields, stated: Fields, constraint: str, other: str) -> None:
    """Choose between a constraint and a setting that conflicts with it. A request's own constraint beats a flag."""
    if other in _CONSTRAINTS and other in stated and constraint not in stated:
        del settings[constraint]
    elif constraint in stated and other not in stated:
        del settings[other]
    elif (constraint, other) != ("json_schema", "stop"):  # OpenAI takes these two together.
        raise conflict(constraint, other)


def for_decision(settings: Fields, stated: Fields, *, is_multi_label: bool, num_choices: int) -> None:
    """Apply the rules of a request with choices. `scoring` is among the settings only if it is not by letter."""
    if is_multi_label and "scoring" in settings:
        if "scoring" in stated:
            raise conflict("scoring", "the type multi_label")
        del settings["scoring"]
    if "scoring" in settings:
        settings.pop("rotations", None)  # They cancel a model's bias towards some letters, and there are none.
        if settings["scoring"] == "text" and "reason" in settings:
            raise conflict("reason", "scoring text")
        if settings.get("effort") == "auto":
            raise conflict("scoring", "effort auto")
    if settings.get("merge") == "list":
        raise RowError(ErrorCode.BAD_FIELD, "merge", "a list is for generations; give mean, max or any")
    if "rotations" in settings:
        options_per_prompt = 2 if is_multi_label else num_choices  # Each label is a question of yes or no.
        settings["rotations"] = min(settings["rotations"], options_per_prompt)

    has_many_prompts = is_multi_label or not settings.keys().isdisjoint((*DECISION_SETTINGS, "reason"))
    if has_many_prompts and ("tap_layers" in settings or "pass1_logits" in settings):
        problem = "--tap-layers and --pass1-logits need a single prompt; use scoring letter, without rotations"
        raise RowError(ErrorCode.UNSUPPORTED, "choices", problem)
