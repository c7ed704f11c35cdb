"""The body that vLLM and SGLang take at /v1/systemone: a state, and typed questions by id."""

import json
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.record import Asked, Fields

URL = "/v1/systemone"


def claim_body(fields: Fields, metadata: Fields) -> None:
    """`fields` has its `questions`, and `metadata` the rest."""
    questions = values.without_nulls(fields.pop("questions"))
    for name in ("images", "decision_template"):
        if metadata.get(name):
            raise values.unsupported(name, "this option of a System One request")
    fields["document"] = _text(metadata.pop("state"))
    if "instructions" in metadata:
        fields["system"] = _text(metadata.pop("instructions"))
    fields["questions"] = [_asked(str(name), each) for name, each in questions.items()]


def _text(value: Any) -> str:
    return value if type(value) is str else "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _asked(name: str, given: Any) -> Asked:
    try:
        return Asked(name, _question(given), {}, {})
    except RowError as error:
        return Asked(name, {"choices": []}, {}, {}, error)


def _question(given: Any) -> Fields:
    if type(given) is not dict:
        raise values.bad("questions", given, "an object with a type, instructions and criteria")
    for name in sorted(values.without_nulls(given).keys() - {"type", "instructions", "criteria"}):
        raise RowError(ErrorCode.BAD_FIELD, name, "a question has only a type, instructions and criteria; remove it")
    criteria, asked = given.get("criteria"), {"question": _text(given.get("instructions")) or "Which of these applies?"}
    match given.get("type"), criteria:
        case "choice", dict():
            return asked | {"choices": list(criteria)} | _described(list(criteria.values()))
        case "noul", None | dict() if (criteria or {}).keys() <= {"true", "false"}:
            meanings = _described([(criteria or {}).get(name) for name in ("true", "false")])
            if meanings or given.get("instructions"):
                return asked | {"choices": ["yes", "no"], "type": "noul"} | meanings
            raise RowError(ErrorCode.MISSING_FIELD, "instructions", "nothing is asked; add them, or criteria")
        case "score", list():
            levels = {"choices": list(map(str, range(len(criteria)))), "options": list(map(_text, criteria))}
            return asked | levels | {"type": "ordered"}
        case (("choice" | "noul" | "score"), _):
            wanted = "names with descriptions for choice, true and false for noul, or a list of levels for score"
            raise values.bad("criteria", criteria, wanted)
    raise values.bad("type", given.get("type"), "one of choice, noul, score")


def _described(descriptions: list[Any]) -> Fields:
    return {"descriptions": texts} if any(texts := list(map(_text, descriptions))) else {}
