"""Judges a generated text against its gold value: as JSON, as a formula, or as words."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import Any

import msgspec

from batchrun.quality.formulas import are_formulas, formula_tokens
from batchrun.quality.json_values import match_of_values, structure_of
from batchrun.quality.readings import acceptable_texts
from batchrun.quality.words import words

Match = tuple[bool, float]  # Whether it is exact, and its F1.

_NO_MATCH = (False, 0.0)
# A reply's words, where it says that the question has no answer.
_ABSTENTION = re.compile(
    r"(?:(?:it|this|there|question|answer|text|document|passage|context|is|i) )*"
    r"(?:|unanswerable|unknown|none|null|nil|na|impossible|no ?answer|(?:do not|dont) know"
    r"|(?:cannot|can not|cant) ?(?:answer|be answered|be determined)|(?:does not|doesnt) say"
    r"|not ?(?:answerable|found|stated|mentioned|given|specified|provided|available|known|applicable)"
    r"|(?:no|not enough|insufficient) information)"
    r"(?: (?:in|from) (?:text|document|passage|context))?"
)
_SPAN_KEYS = {"text", "answer_start", "answer_end"}
_SUPERSCRIPTS = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\u2010": "-", "\u2013": "-", "\u2044": "/", "\u2019": "'"})
_BEFORE_ANSWER = re.compile(r"####(?=\s*[-$]*\d)")
_BOXED = "\\boxed{"


@lru_cache(maxsize=4096)
def match_of(text: str, encoded_gold: bytes) -> Match:
    """Return the reply's best match with a gold value, which comes as JSON so that it can be cached."""
    gold = msgspec.json.decode(encoded_gold)
    acceptable = acceptable_texts(gold)
    structure = structure_of(gold)
    reply = structure_of(text)
    if reply is not None:
        return _match_of_structure(reply, text, gold, acceptable)
    if isinstance(structure, dict) and not structure.keys() & {"text", "aliases"}:
        # The object may stand inside a sentence. One that was cut short is no object, and is wrong.
        reply = structure_of(text[text.find("{") : text.rfind("}") + 1])
        return _NO_MATCH if reply is None else match_of_values(reply, structure)
    return _match_of_text(text, gold, acceptable)


def _match_of_structure(reply: dict[Any, Any] | list[Any], text: str, gold: Any, acceptable: list[str]) -> Match:
    whole = structure_of(gold)
    structures = [whole, *map(structure_of, acceptable)]
    if isinstance(whole, list):  # Its items may be several right answers.
        structures += [item for item in whole if isinstance(item, dict)]
    matches = [match_of_values(reply, structure) for structure in structures if type(structure) is type(reply)]
    if isinstance(reply, list):
        return _best(matches) if matches else _match_of_text(text, gold, acceptable)

    # A schema may wrap a plain answer, as in {"answer": "Paris"}.
    is_gold_an_object = isinstance(whole, dict) and not (whole.keys() <= _SPAN_KEYS or "aliases" in whole)
    if not is_gold_an_object and (len(reply) == 1 or "answer" in reply):
        answer = reply.get("answer", next(iter(reply.values())))
        if not isinstance(answer, str):
            answer = msgspec.json.Encoder(enc_hook=str).encode(answer).decode()
        matches.append(match_of(answer, msgspec.json.encode(gold)))
    return _best(matches) if matches else _match_of_text(text, gold, acceptable)


def _match_of_text(text: str, gold: Any, acceptable: list[str]) -> Match:
    if _has_no_answer(gold):
        abstains = _ABSTENTION.fullmatch(" ".join(words(text.replace("_", " ")))) is not None
        return abstains, float(abstains)
    if isinstance(gold, bool):
        acceptable = [*acceptable, "yes" if gold else "no"]
    answer = _final_answer(text)
    matches = []
    for right in map(_final_answer, acceptable):
        tokens_of = formula_tokens if are_formulas(answer, right) else words
        given = tokens_of(answer)
        wanted = tokens_of(right)
        if not wanted:  # It is all punctuation, which must then count.
            given = answer.split()
            wanted = right.split()
        matches.append((given == wanted, _overlap(given, wanted)))
    return _best(matches)


def _has_no_answer(gold: Any) -> bool:
    """SQuAD 2.0 gives an empty list of answers to a question that its passage does not answer."""
    answers = structure_of(gold)
    if isinstance(answers, dict):
        answers = answers.get("text")
    return answers in ([], [""])


def _final_answer(text: str) -> str:
    """Return what follows GSM8K's #### or stands in MATH's \\boxed{}, or else all, with plain signs."""
    if not text.isascii():
        text = _SUPERSCRIPTS.sub(r"^\g<0>", text)  # Or 2 cubed would become 23.
        text = _VULGAR_FRACTION.sub(r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_SIGNS)
    text = _BEFORE_ANSWER.split(text)[-1]
    _, boxed, rest = text.rpartition(_BOXED)
    if not boxed:
        return text
    depth = 1
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return rest[: brace.start()]
    return text


def _best(matches: list[Match]) -> Match:
    return any(is_exact for is_exact, _ in matches), max(f1 for _, f1 in matches)


def _overlap(given: list[str], gold: list[str]) -> float:
    if not given and not gold:
        return 1.0
    return 2 * (Counter(given) & Counter(gold)).total() / (len(given) + len(gold))
