"""Takes the short answer out of a generated text, compares such answers, and finds the majority among samples.

It works on stored text, so a change of the rule computes nothing. `core/extraction.py` has the rules.
"""

import re
import threading
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from batchrun.core.extraction import BOXED, NUMBER, WHOLE_TEXT
from batchrun.quality.formulas import are_formulas
from batchrun.quality.json_values import structure_of
from batchrun.quality.matching import boxed_content, final_answer, match_of_tokens

_UNSIGNED = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"  # LaTeX writes 1{,}000 or 1,\!000.
_NUMBER = re.compile(
    rf"""
    (?P<minus> (?<![\w)\]}}%]) - )?             # After a term, as in 20-2, a hyphen is no sign.
    (?: \\?[$€£¥] )?
    (?: \\[dt]?frac \{{ (?P<top>-?\d+) \}} \{{ (?P<bottom>\d+) \}}
      | (?<![\d.]) (?P<decimal>{_UNSIGNED}) (?: / (?P<divisor>\d+) | (?P<exponent>[eE][-+]?\d{{1,3}}\b) )?
    )
    """,
    re.VERBOSE,
)
# A text with only these marks around its number is that number, as in **18**, $18$, 18. or 18\%.
_BEFORE_A_NUMBER = " \t\n$*"
_AFTER_A_NUMBER = " \t\n$*.%\\"
_MAX_FORMULA_CHARACTERS = 500  # Algebra on a longer text takes long, and it is no short answer.
_ALGEBRA_SECONDS = 5


class Vote(NamedTuple):
    """The answer that the most samples give."""

    answer: str | None  # None if no sample has an answer.
    share: float  # The share of all the samples that give it.


def extract(text: str | None, rule: str) -> str | None:
    """Return the answer in a text, or None if it has none."""
    if text is None or rule == WHOLE_TEXT:
        return text
    if rule == NUMBER:
        reply = structure_of(text) if text.lstrip().startswith(("{", "`")) else None
        if isinstance(reply, dict) and "answer" in reply:  # A schema may put the working after the answer.
            text = str(reply["answer"])
        matches = list(_NUMBER.finditer(final_answer(text)))
        return _spelling_of(matches[-1]) if matches else None
    if rule == BOXED:
        answer = boxed_content(text)
    else:
        groups = re.findall(rule, text)
        answer = groups[-1] if groups else None
    return (answer or "").strip() or None


def _spelling_of(number: re.Match[str]) -> str:
    """Return a number as Python writes it, like -1200.5 or 1/2."""
    sign = number["minus"] or ""
    if number["top"]:
        return f"{sign}{number['top']}/{number['bottom']}".removeprefix("--")
    digits = re.sub(r"[^\d.]", "", number["decimal"])
    return sign + digits + (f"/{number['divisor']}" if number["divisor"] else number["exponent"] or "")


def number_in(text: str) -> Fraction | None:
    """Return the value of a text that is one number and nothing else. Return None for any other text."""
    number = _NUMBER.fullmatch(text.lstrip(_BEFORE_A_NUMBER).rstrip(_AFTER_A_NUMBER))
    if number is None:
        return None
    try:
        return Fraction(_spelling_of(number))
    except (ValueError, ZeroDivisionError):  # It may be like 1.5/2 or 1/0.
        return None


@lru_cache(maxsize=1 << 16)
def are_equal(answer: str, gold: str) -> bool:
    """Return whether two short answers are the same number, the same words, or mathematically equal."""
    number = number_in(answer)
    gold_number = number_in(gold)
    if number is not None and gold_number is not None:
        may_be_rounded = any("/" in text or "frac" in text for text in (answer, gold))  # 1/3 may be given as 0.333333.
        if number == gold_number or not may_be_rounded:
            return number == gold_number
    elif match_of_tokens(answer, gold).is_exact:
        return True
    # Algebra would read words as products of letters, and so take "east" for "seat".
    if not are_formulas(answer, gold) or max(len(answer), len(gold)) > _MAX_FORMULA_CHARACTERS:
        return False
    from math_verify import verify  # Imported late, because it loads sympy.

    return verify(_parsed(gold), _parsed(answer), timeout_seconds=_time_limit())


@lru_cache(maxsize=4096)
def _parsed(formula: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    # Only the LaTeX parser is used. The one for plain expressions has Python evaluate the text.
    boxed = "\\boxed{" + formula.strip("$") + "}"
    return parse(boxed, [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=_time_limit())


def _time_limit() -> int | None:
    """Return the seconds that one step of algebra may take. A limit needs a signal, and so the main thread."""
    return _ALGEBRA_SECONDS if threading.current_thread() is threading.main_thread() else None


def majority(answers: Sequence[str | None]) -> Vote:
    """Return the commonest of the samples' answers, where equal ones count together. The earliest wins a tie."""
    counts: dict[str, int] = {}
    for answer in answers:
        if answer is not None:
            first_equal = next((known for known in counts if are_equal(answer, known)), answer)
            counts[first_equal] = counts.get(first_equal, 0) + 1
    if not counts:
        return Vote(None, 0.0)
    winner = max(counts, key=counts.__getitem__)
    return Vote(winner, counts[winner] / len(answers))
