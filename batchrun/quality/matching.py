"""Compares a generated text with its gold value (the known right answer): as JSON, as a formula, or as words."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import Any

import msgspec

from batchrun.quality.formulas import are_formulas, formula_tokens
from batchrun.quality.json_values import Match, match_of_values, structure_of
from batchrun.quality.readings import acceptable_texts
from batchrun.quality.words import words

_NO_MATCH = Match(is_exact=False, f1=0.0)
# Matches a reply that says there is no answer, after `words` has normalised it. It has an optional opening ("it is"),
# the phrase itself ("not stated", which may also be empty), and an optional ending ("in text").
_ABSTENTION = re.compile(
    r"(?:(?:it|this|there|question|answer|text|document|passage|context|is|i) )*"
    r"(?:|unanswerable|unknown|none|null|nil|na|impossible|no ?answer|(?:do not|dont) know"
    r"|(?:cannot|can not|cant) ?(?:answer|be answered|be determined)|(?:does not|doesnt) say"
    r"|not ?(?:answerable|found|stated|mentioned|given|specified|provided|available|known|applicable)"
    r"|(?:no|not enough|insufficient) information)"
    r"(?: (?:in|from) (?:text|document|passage|context))?"
)
_SPAN_KEYS = {"text", "answer_start", "answer_end"}  # The keys of an answer object in SQuAD's format.
_SUPERSCRIPTS = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")  # The superscript minus and digits.
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")  # A fraction in one character, such as a half.
# Maps the Unicode minus sign, hyphen, en dash, fraction slash and curly apostrophe to ASCII.
_PLAIN_SIGNS = str.maketrans({"\u2212": "-", "\u2010": "-", "\u2013": "-", "\u2044": "/", "\u2019": "'"})
_GSM8K_MARKER = re.compile(r"####(?=\s*[-$]*\d)")  # Four hashes before a number.
_BOX_OPENING = "\\boxed{"


@lru_cache(maxsize=4096)
def match_of(text: str, encoded_gold: bytes) -> Match:
    """Return the reply's best match with a gold value, which is passed as JSON so that the cache can hash it."""
    gold = msgspec.json.decode(encoded_gold)
    acceptable = acceptable_texts(gold)
    reply = structure_of(text)
    if reply is not None:
        matches = _matches_of_structure(reply, gold, acceptable)
        return _best(matches) if matches else _match_of_text(text, gold, acceptable)

    gold_structure = structure_of(gold)
    # An object with "text" (SQuAD) or "aliases" (TriviaQA) only describes a plain answer. Any other must be matched.
    if isinstance(gold_structure, dict) and "text" not in gold_structure and "aliases" not in gold_structure:
        reply = object_in(text)
        return _NO_MATCH if reply is None else match_of_values(reply, gold_structure)
    return _match_of_text(text, gold, acceptable)


def object_in(text: str) -> dict[Any, Any] | None:
    """Return the JSON object that a reply is, or that its prose holds. A truncated one does not parse, and is None."""
    text_in_braces = text[text.find("{") : text.rfind("}") + 1]
    for reply in map(structure_of, (text, text_in_braces)):
        if isinstance(reply, dict):
            return reply
    return None


def _matches_of_structure(reply: dict[Any, Any] | list[Any], gold: Any, acceptable: list[str]) -> list[Match]:
    """Compare a JSON reply with each interpretation of the gold value. Return [] if none is comparable with it."""
    gold_structure = structure_of(gold)
    candidates = [gold_structure] + [structure_of(text) for text in acceptable]
    if isinstance(gold_structure, list):  # Its items may be several right answers.
        candidates += [item for item in gold_structure if isinstance(item, dict)]
    matches = [match_of_values(reply, candidate) for candidate in candidates if type(candidate) is type(reply)]

    # A schema may wrap a plain answer, as in {"answer": "Paris"}.
    if isinstance(reply, dict) and (len(reply) == 1 or "answer" in reply) and not is_real_object(gold_structure):
        answer = reply.get("answer", next(iter(reply.values())))
        if not isinstance(answer, str):
            answer = msgspec.json.Encoder(enc_hook=str).encode(answer).decode()
        matches.append(match_of(answer, msgspec.json.encode(gold)))
    return matches


def is_real_object(gold_structure: Any) -> bool:
    """Return whether the gold value is itself an object, rather than a SQuAD or TriviaQA wrapper of a text."""
    if not isinstance(gold_structure, dict):
        return False
    describes_plain_answer = gold_structure.keys() <= _SPAN_KEYS or "aliases" in gold_structure
    return not describes_plain_answer


def _match_of_text(text: str, gold: Any, acceptable: list[str]) -> Match:
    """Return a plain reply's best match with any of the acceptable texts."""
    if _has_no_answer(gold):
        reply_words = " ".join(words(text.replace("_", " ")))
        abstains = _ABSTENTION.fullmatch(reply_words) is not None
        return Match(is_exact=abstains, f1=float(abstains))
    if isinstance(gold, bool):
        acceptable = [*acceptable, "yes" if gold else "no"]
    answer = final_answer(text)
    return _best([match_of_tokens(answer, final_answer(gold_text)) for gold_text in acceptable])


def match_of_tokens(answer: str, gold_answer: str) -> Match:
    """Compare two short answers by their signs if they are formulas, and otherwise by their words."""
    tokenize = formula_tokens if are_formulas(answer, gold_answer) else words
    tokens = tokenize(answer)
    gold_tokens = tokenize(gold_answer)
    if not gold_tokens:  # The gold answer is all punctuation, which the tokeniser drops, so compare the raw text.
        tokens = answer.split()
        gold_tokens = gold_answer.split()
    return Match(is_exact=tokens == gold_tokens, f1=_token_f1(tokens, gold_tokens))


def _has_no_answer(gold: Any) -> bool:
    """Return whether the gold value is an empty list of answers, which is how SQuAD 2.0 marks "unanswerable"."""
    answers = structure_of(gold)
    if isinstance(answers, dict):
        answers = answers.get("text")
    return answers in ([], [""])


def final_answer(text: str) -> str:
    """Return what follows GSM8K's #### or is inside MATH's \\boxed{}, or else the whole text.

    Unicode variants of digits and symbols are replaced by their plain forms.
    """
    if not text.isascii():
        # NFKC turns these into ordinary digits, so separate them from the number before: 2 cubed must be 2^3, not 23.
        text = _SUPERSCRIPTS.sub(r"^\g<0>", text)
        text = _VULGAR_FRACTION.sub(r" \g<0>", text)
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_SIGNS)
    text = _GSM8K_MARKER.split(text)[-1]
    boxed = boxed_content(text)
    return boxed if boxed and boxed.strip() else text


def boxed_content(text: str) -> str | None:
    """Return what is inside the last \\boxed{}, or None if the text has none that closes."""
    if _BOX_OPENING not in text:
        return None
    _, _, after_opening = text.rpartition(_BOX_OPENING)
    depth = 1  # Find the brace that closes the box. Its content may have braces of its own.
    for brace in re.finditer("[{}]", after_opening):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return after_opening[: brace.start()]
    return None


def _best(matches: list[Match]) -> Match:
    if len(matches) == 1:
        return matches[0]
    return Match(is_exact=any(match.is_exact for match in matches), f1=max(match.f1 for match in matches))


def _token_f1(tokens: list[str], gold_tokens: list[str]) -> float:
    if not tokens and not gold_tokens:
        return 1.0
    num_common = (Counter(tokens) & Counter(gold_tokens)).total()
    return 2 * num_common / (len(tokens) + len(gold_tokens))
