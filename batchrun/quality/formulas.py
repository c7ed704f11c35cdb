"""The form in which a short mathematical answer is compared: spacing is ignored, and every sign counts."""

import re

_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|exp|sqrt|abs|mod|max|min|lim|det|gcd|lcm|inf"
_NOT_PROSE = re.compile(rf"\\[a-z]+|(?<![a-z])(?:{_FUNCTIONS})(?![a-z])", re.IGNORECASE)
_PROSE_WORD = re.compile(r"[a-z\u0370-\u03ff]{3,}|[^\W\d_a-z\u0370-\u03ff]+", re.IGNORECASE)
_ONLY_WORDS = re.compile(r"[A-Za-z0-9 .:?]*")
_OPERATOR = re.compile(r"[=^+<>|\u221a\u2264\u2265\u2260\u00b1]|\\[A-Za-z]|^-\w")
# These are also punctuation, so they make a formula only where there is no word. F-16 is a name.
_SIGN = re.compile(
    r"[*/()\[\]{}_]|(?<![A-Z])-|-(?!\d)|,(?!\d{3}(?!\d))|(?<![A-Za-z]{2})!|(?<![A-Za-z]{2})'(?![A-Za-z])"
)
_WRAPPED = re.compile(
    r"""(\$\$?|\*\*?|["'`])(.+)\1|\\[(\[](.+)\\[)\]]|\((?=.*\w)([^(),\[\]]+)\)|\[?(\w+)[)\]]""", re.DOTALL
)
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:left|right)(?![a-zA-Z])|\\[!,;: ]|\\?[$\u20ac\u00a3\u00a5]", ""),
        (r"\\(?:text|mathrm|textbf|mathbf|mbox)\s*\{([^{}]*)\}", r"\1"),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\frac\s*(\d)\s*(\d)", r"\\frac{\1}{\2}"),
        (r"\\frac\s*\{\s*(-?(?:\d+|[a-zA-Z]))\s*\}\s*\{\s*(\d+|[a-zA-Z])\s*\}", r" \1/\2 "),
        (r"(\^|_|\\sqrt)\s*\{\s*(-?(?:\d+|\\[a-zA-Z]+|[a-zA-Z]))\s*\}", r"\1 \2 "),
        (r"(?<=[\w)])\*\*(?=[\w(-])", "^"),
        (r"\\(?:cdot|times)(?![a-zA-Z])|[\u00d7\u00b7]", "*"),
        (r"\\leq?(?![a-zA-Z])|\u2264", "<="),
        (r"\\geq?(?![a-zA-Z])|\u2265", ">="),
        (r"\\pi(?![a-zA-Z])", "\u03c0"),
        (r"\\%", "%"),
    )
]
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_TOKEN = re.compile(r"(?P<whole>\d*)\.(?P<part>\d+)|\d+|\\[a-z]+|\S")


def are_formulas(first: str, second: str) -> bool:
    """Return True if neither text is prose, and one of them has a mathematical sign."""
    if _ONLY_WORDS.fullmatch(first + second):  # Most answers are, and this is quicker to see.
        return False
    texts = [_unwrapped(first), _unwrapped(second)]
    num_words = max(len(_PROSE_WORD.findall(_NOT_PROSE.sub(" ", text))) for text in texts)
    if num_words == 0 and any(_SIGN.search(text) for text in texts):
        return True
    # The one word may be a unit, or a product like xyz.
    return num_words <= 1 and any(_OPERATOR.search(text) for text in texts)


def formula_tokens(text: str) -> list[str]:
    """Return the numbers, letters and signs of a formula. It does no algebra: x+1 is not 1+x."""
    text = _unwrapped(text)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    text = _unwrapped(text)
    if not re.search(r"[(\[]", text):  # Between brackets, a comma always parts two items.
        text = _THOUSANDS.sub("", text).replace(",", " ")
    tokens = []
    for match in _TOKEN.finditer(text.casefold()):
        if match["part"] is None:
            tokens.append(match[0])
        else:
            tokens.append(f"{match['whole'] or 0}.{match['part']}".rstrip("0").rstrip("."))
    return tokens


def _unwrapped(text: str) -> str:
    """Take off a full stop, and the quotes, bold marks, LaTeX delimiters or brackets around the whole."""
    while True:
        text = text.strip().removesuffix(".").strip()
        match = _WRAPPED.fullmatch(text)
        if match is None:
            return text
        text = match[2] or match[3] or match[4] or match[5]
