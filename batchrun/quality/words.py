"""Splits a generated answer into normalised words, so that `matching.py` can compare it with the correct answer."""

import re
import unicodedata

_ARTICLES = ("a", "an", "the")
_UNSPACED_LETTER = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")  # Thai, Lao, kana and Chinese characters.
_NUMBER = re.compile(
    r"""
    (?<![\w.])                                  # Not in the middle of a word or another number.
    (?P<sign>-?) [$€£¥]? (?P<inner_sign>-?)     # The minus may precede or follow the currency: -$5 or $-5.
    (?=\.?\d)                                   # A digit must follow, as in 5 or .5.
    (?P<whole> \d{1,3} (?:,\d{3})+ (?!\d) | \d* )  # With or without thousands separators.
    (?: \. (?P<fraction>\d+) )?
    (?!\.?\d)                                   # Do not match the start of a version like 1.2.3.
    """,
    re.VERBOSE,
)
# Punctuation that is kept because it changes the meaning, as in C#, 1.2.3, 2,5, 1/2 and 3-4.
_MEANINGFUL_PUNCTUATION = re.compile(r"(?<=\w)#|(?<=\d)[.,:/-](?=\d)")
_OPERATOR = re.compile(r"([=+<>^])")  # Each becomes a word of its own, so that "x=1" equals "x = 1".


def words(text: str) -> list[str]:
    """Return the text's words, normalised as in the SQuAD benchmark: without case, punctuation or English articles.

    Unlike in SQuAD, a number keeps its sign and decimal point, so 1.5 differs from 15. In a script that is written
    without spaces, each character is a word.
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
    return without_articles or plain_text.split()  # Keep the articles if they are all there is, as in "A".


def _canonical_number(match: re.Match[str]) -> str:
    """Return the number without a currency, thousands separators or trailing zeros: "$1,200.50" gives "1200.5"."""
    number = match["whole"].replace(",", "") or "0"
    fraction = (match["fraction"] or "").rstrip("0")
    if fraction:
        number += f".{fraction}"
    has_minus = match["sign"] or match["inner_sign"]
    if has_minus and number != "0":
        return f"-{number}"
    return number


def _without_punctuation(text: str, start: int, end: int) -> str:
    """Return text[start:end] without punctuation, except where it is meaningful.

    The whole text is needed because a mark is judged by its neighbours, which may lie outside the slice.
    """
    kept = []
    for position in range(start, end):
        is_punctuation = unicodedata.category(text[position])[0] == "P"  # Unicode's punctuation categories.
        if not is_punctuation or _MEANINGFUL_PUNCTUATION.match(text, position):
            kept.append(text[position])
    return "".join(kept)
