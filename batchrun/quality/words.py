"""Splits a written answer into the words by which `matching.py` compares it with a gold one."""

import re
import unicodedata

_ARTICLES = ("a", "an", "the")
_UNSPACED_LETTER = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")  # Thai, Lao, kana and Chinese characters.
_NUMBER = re.compile(
    r"""
    (?<![\w.])                                  # It does not continue a word or another number.
    (?P<sign>-?) [$€£¥]? (?P<inner_sign>-?)     # A minus may stand before or after a currency.
    (?=\.?\d)
    (?P<whole> \d{1,3} (?:,\d{3})+ (?!\d) | \d* )
    (?: \. (?P<fraction>\d+) )?
    (?!\.?\d)                                   # 1.2.3 is no number.
    """,
    re.VERBOSE,
)
_MEANINGFUL_PUNCTUATION = re.compile(r"(?<=\w)#|(?<=\d)[.,:/-](?=\d)")  # As in C#, 1.2.3, 2,5, 1/2 and 3-4.
_OPERATOR = re.compile(r"([=+<>^])")


def words(text: str) -> list[str]:
    """Return a text's words as SQuAD compares them: without case, punctuation or English articles.

    Unlike in SQuAD, a number keeps its value, and in a script without spaces each letter is a word.
    """
    text = _OPERATOR.sub(r" \1 ", text.casefold())
    pieces = []
    position = 0
    for number in _NUMBER.finditer(text):
        pieces.append(_without_punctuation(text, position, number.start()))
        pieces.append(_canonical_number(number))
        position = number.end()
    pieces.append(_without_punctuation(text, position, len(text)))
    plain_text = "".join(pieces)

    all_words = _UNSPACED_LETTER.sub(r" \1 ", plain_text).split()
    without_articles = [word for word in all_words if word not in _ARTICLES]
    return without_articles or plain_text.split()  # The answer may be just "A".


def _canonical_number(match: re.Match[str]) -> str:
    """Spell a number without a currency, separators of thousands or trailing zeros."""
    number = match["whole"].replace(",", "") or "0"
    fraction = (match["fraction"] or "").rstrip("0")
    if fraction:
        number += f".{fraction}"
    has_minus = match["sign"] or match["inner_sign"]
    if has_minus and number != "0":
        return f"-{number}"
    return number


def _without_punctuation(text: str, start: int, end: int) -> str:
    """Return text[start:end] without punctuation. It takes the whole text, since a mark's neighbours may matter."""
    kept = []
    for position in range(start, end):
        is_punctuation = unicodedata.category(text[position])[0] == "P"
        if not is_punctuation or _MEANINGFUL_PUNCTUATION.match(text, position):
            kept.append(text[position])
    return "".join(kept)
