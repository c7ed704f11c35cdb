"""The form in which a written answer is compared with a gold one."""

import re
import unicodedata

_UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")
_NUMBER = re.compile(
    r"(?<![\w.])(?P<sign>-?)[$€£¥]?(?P<inner>-?)(?=\.?\d)(?P<whole>\d{1,3}(?:,\d{3})+(?!\d)|\d*)(?:\.(?P<part>\d+))?(?!\.?\d)"
)
_MEANINGFUL = re.compile(r"(?<=\w)#|(?<=\d)[.,:/-](?=\d)")  # As in C#, 1.2.3, 2,5, 1/2 and 3-4.
_OPERATOR = re.compile(r"([=+<>^])")


def words(text: str) -> list[str]:
    """As SQuAD has them: without case, punctuation or English articles. But a number keeps its value.

    A script without spaces goes by letter.
    """
    text = _OPERATOR.sub(r" \1 ", text.casefold())
    pieces, done = [], 0
    for match in _NUMBER.finditer(text):
        part = (match["part"] or "").rstrip("0")
        number = (match["whole"].replace(",", "") or "0") + f".{part}" * bool(part)
        pieces += [
            _bare(text, done, match.start()),
            "-" * bool((match["sign"] or match["inner"]) and number != "0"),
            number,
        ]
        done = match.end()
    bare = "".join([*pieces, _bare(text, done, len(text))])
    return [word for word in _UNSPACED.sub(r" \1 ", bare).split() if word not in ("a", "an", "the")] or bare.split()


def _bare(text: str, start: int, end: int) -> str:
    return "".join(
        text[at] for at in range(start, end) if unicodedata.category(text[at])[0] != "P" or _MEANINGFUL.match(text, at)
    )
