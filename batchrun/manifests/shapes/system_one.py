"""Converts a request body for /v1/systemone, an endpoint of vLLM and SGLang, to batchrun's format.

The body has a `state`, which becomes the document, and `questions`, which maps ids to questions. A question has
`instructions` (its text), `criteria` (its options) and a `type`: "choice", "noul" (the API's name for a true/false
question) or "score" (ordered levels).
"""

import json
from typing import Any

from batchrun.core import values
from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.record import Fields, ParsedQuestion

URL = "/v1/systemone"

_QUESTION_KEYS = {"type", "instructions", "criteria"}
_QUESTION_TYPES = ("choice", "noul", "score")
_DEFAULT_QUESTION = "Which of these applies?"


def claim_body(fields: Fields, metadata: Fields) -> None:
    """Convert a body in place. On entry, `fields` holds the body's `questions`, and `metadata` holds its other keys."""
    questions = values.without_nulls(fields.pop("questions"))
    for name in ("images", "decision_template"):
        if metadata.get(name):
            raise values.unsupported(name, "this option of a System One request")
    fields["document"] = _as_text(metadata.pop("state"))
    if "instructions" in metadata:
        fields["system"] = _as_text(metadata.pop("instructions"))
    fields["questions"] = [_convert_question(str(question_id), question) for question_id, question in questions.items()]


def _as_text(value: Any) -> str:
    """Return text as it is, null as empty text, and any other value as JSON."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    return json.dumps(value, ensure_ascii=False, default=str)


def _convert_question(question_id: str, question: Any) -> ParsedQuestion:
    """Convert one question. An invalid one is returned with its error, so that the other questions still run."""
    try:
        return ParsedQuestion(question_id, _fields_of(question), settings={}, metadata={})
    except RowError as error:
        # Having a `choices` key makes the results record this error row as a decision, and not as a generation.
        return ParsedQuestion(question_id, {"choices": []}, settings={}, metadata={}, error=error)


def _fields_of(question: Any) -> Fields:
    """Return batchrun's fields for one question, or raise RowError."""
    if type(question) is not dict:
        raise values.bad("questions", question, "an object with a type, instructions and criteria")
    unknown_keys = values.without_nulls(question).keys() - _QUESTION_KEYS
    if unknown_keys:
        problem = "a question has only a type, instructions and criteria; remove it"
        raise RowError(ErrorCode.BAD_FIELD, min(unknown_keys), problem)

    question_type = question.get("type")
    instructions = question.get("instructions")
    criteria = question.get("criteria")
    if question_type not in _QUESTION_TYPES:
        raise values.bad("type", question_type, "one of choice, noul, score")

    fields: Fields = {"question": _as_text(instructions) or _DEFAULT_QUESTION}
    if question_type == "choice" and isinstance(criteria, dict):
        fields["choices"] = list(criteria)
        _add_descriptions(fields, list(criteria.values()))
    elif question_type == "noul" and _describes_true_and_false(criteria):
        descriptions = criteria or {}
        fields["choices"] = ["yes", "no"]
        fields["type"] = "noul"
        _add_descriptions(fields, [descriptions.get("true"), descriptions.get("false")])
        if "descriptions" not in fields and not instructions:
            raise RowError(ErrorCode.MISSING_FIELD, "instructions", "nothing is asked; add them, or criteria")
    elif question_type == "score" and isinstance(criteria, list):
        fields["choices"] = [str(level) for level in range(len(criteria))]
        fields["options"] = [_as_text(description) for description in criteria]
        fields["type"] = "ordered"
    else:
        wanted = "names with descriptions for choice, true and false for noul, or a list of levels for score"
        raise values.bad("criteria", criteria, wanted)
    return fields


def _describes_true_and_false(criteria: Any) -> bool:
    """Tell whether the criteria suit a "noul" question: {"true": ..., "false": ...}, with both keys optional."""
    if criteria is None:
        return True
    return isinstance(criteria, dict) and criteria.keys() <= {"true", "false"}


def _add_descriptions(fields: Fields, descriptions: list[Any]) -> None:
    """Add the descriptions of the choices, unless all are empty."""
    texts = [_as_text(description) for description in descriptions]
    if any(texts):
        fields["descriptions"] = texts
