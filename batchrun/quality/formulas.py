"""Detects short mathematical answers and splits them into tokens, so that `matching.py` can compare them with gold.

Formulas are compared differently from prose: spacing is ignored, and every symbol is significant.
"""

import re

_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|exp|sqrt|abs|mod|max|min|lim|det|gcd|lcm|inf"
# A LaTeX command or the name of a function.
_COMMAND_OR_FUNCTION = re.compile(rf"\\[a-z]+|(?<![a-z])(?:{_FUNCTIONS})(?![a-z])", re.IGNORECASE)
# Three or more Latin or Greek letters (fewer are probably variables), or any run of letters in another script.
_PROSE_WORD = re.compile(r"[a-z\u0370-\u03ff]{3,}|[^\W\d_a-z\u0370-\u03ff]+", re.IGNORECASE)
_PLAIN_TEXT = re.compile(r"[A-Za-z0-9 .:?]*")
_OPERATOR = re.compile(
    r"""
    [=^+<>|\u221a\u2264\u2265\u2260\u00b1]  # The escapes are square root, <=, >=, != and plus-minus.
    | \\[A-Za-z]                            # A LaTeX command.
    | ^-\w                                  # A leading minus.
    """,
    re.VERBOSE,
)
# These symbols are also ordinary punctuation, so they indicate a formula only if neither text has a prose word.
_AMBIGUOUS_SIGN = re.compile(
    r"""
    [*/()\[\]{}_]
    | (?<![A-Z])- | -(?!\d)             # A minus, but not in a name like F-16.
    | ,(?!\d{3}(?!\d))                  # A comma that is not a thousands separator.
    | (?<![A-Za-z]{2})!                 # A factorial, as in "n!" but not "Yes!".
    | (?<![A-Za-z]{2})'(?![A-Za-z])     # A prime, as in "f'(x)" but not "it's".
    """,
    re.VERBOSE,
)
# A text that is enclosed as a whole in delimiters. The named group that matches, other than `mark`, is the content.
_WRAPPED = re.compile(
    r"""
    (?P<mark>\$\$?|\*\*?|["'`]) (?P<marked>.+) (?P=mark)    # Dollars, bold marks or quotes.
    | \\[(\[] (?P<latex>.+) \\[)\]]                         # LaTeX's delimiters.
    | \( (?=.*\w) (?P<bracketed>[^(),\[\]]+) \)             # Brackets, but not those of a pair or an interval.
    | \[? (?P<marker>\w+) [)\]]                             # An option's marker, like [B] or B).
    """,
    re.DOTALL | re.VERBOSE,
)
# Patterns and their replacements, which give different spellings of one formula the same form. Their order matters.
_RESPELLINGS = [
    # Remove \left and \right, LaTeX spacing commands and currency symbols.
    (re.compile(r"\\(?:left|right)(?![a-zA-Z])|\\[!,;: ]|\\?[$\u20ac\u00a3\u00a5]"), ""),
    # Remove font commands but keep their content: \text{cm} becomes cm.
    (re.compile(r"\\(?:text|mathrm|textbf|mathbf|mbox)\s*\{([^{}]*)\}"), r"\1"),
    # \dfrac{1}{2} and \frac12 become \frac{1}{2}, and that becomes 1/2.
    (re.compile(r"\\[dt]frac"), r"\\frac"),
    (re.compile(r"\\frac\s*(\d)\s*(\d)"), r"\\frac{\1}{\2}"),
    (re.compile(r"\\frac\s*\{\s*(-?(?:\d+|[a-zA-Z]))\s*\}\s*\{\s*(\d+|[a-zA-Z])\s*\}"), r" \1/\2 "),
    # x^{2} and x**2 become x^2.
    (re.compile(r"(\^|_|\\sqrt)\s*\{\s*(-?(?:\d+|\\[a-zA-Z]+|[a-zA-Z]))\s*\}"), r"\1 \2 "),
    (re.compile(r"(?<=[\w)])\*\*(?=[\w(-])"), "^"),
    # Use a single spelling for each of multiplication, <=, >=, pi and per cent.
    (re.compile(r"\\(?:cdot|times)(?![a-zA-Z])|[\u00d7\u00b7]"), "*"),
    (re.compile(r"\\leq?(?![a-zA-Z])|\u2264"), "<="),
    (re.compile(r"\\geq?(?![a-zA-Z])|\u2265"), ">="),
    (re.compile(r"\\pi(?![a-zA-Z])"), "\u03c0"),
    (re.compile(r"\\%"), "%"),
]
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
# A decimal, an integer, a LaTeX command, or any one character.
_TOKEN = re.compile(r"(?P<whole>\d*)\.(?P<fraction>\d+)|\d+|\\[a-z]+|\S")


def are_formulas(first: str, second: str) -> bool:
    """Return True if neither text is prose, and one of them has a mathematical symbol."""
    if _PLAIN_TEXT.fullmatch(first + second):  # Fast path: most answers have no mathematical symbol at all.
        return False
    texts = [_unwrapped(first), _unwrapped(second)]
    num_words = max(_num_prose_words(text) for text in texts)
    if num_words == 0 and any(_AMBIGUOUS_SIGN.search(text) for text in texts):
        return True
    # Allow one word, since it may be a unit or a product of variables like xyz.
    return num_words <= 1 and any(_OPERATOR.search(text) for text in texts)


def _num_prose_words(text: str) -> int:
    return len(_PROSE_WORD.findall(_COMMAND_OR_FUNCTION.sub(" ", text)))


def formula_tokens(text: str) -> list[str]:
    """Return the numbers, letters and symbols of a formula. It does no algebra: x+1 is not 1+x."""
    text = _unwrapped(text)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    text = _unwrapped(text)  # Respelling can expose more delimiters, as in \left( x \right).
    if not re.search(r"[(\[]", text):  # With brackets, as in (1,200), a comma always separates two items.
        text = _THOUSANDS_SEPARATOR.sub("", text).replace(",", " ")
    tokens = []
    for match in _TOKEN.finditer(text.casefold()):
        if match["fraction"] is None:
            tokens.append(match[0])
        else:
            # Normalise decimals: .50 becomes 0.5, and 2.0 becomes 2.
            decimal = f"{match['whole'] or 0}.{match['fraction']}"
            tokens.append(decimal.rstrip("0").rstrip("."))
    return tokens


def _unwrapped(text: str) -> str:
    """Strip a final full stop, and any quotes, bold marks, LaTeX delimiters or brackets around the whole text."""
    while True:
        text = text.strip().removesuffix(".").strip()
        match = _WRAPPED.fullmatch(text)
        if match is None:
            return text
        text = match["marked"] or match["latex"] or match["bracketed"] or match["marker"]
