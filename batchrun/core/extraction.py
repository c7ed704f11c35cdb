"""The rules by which a short answer is taken out of a generated text. `quality/answers.py` applies them."""

import re
from typing import Any

NUMBER = "number"  # The last number.
BOXED = "boxed"  # The content of the last \boxed{}.
WHOLE_TEXT = "none"
NAMED_RULES = (NUMBER, BOXED, WHOLE_TEXT)


def checked_rule(rule: Any) -> str:
    """Return one of NAMED_RULES, or a regular expression with a group around the answer. Raise ValueError otherwise."""
    if rule in NAMED_RULES:
        return rule
    wanted = f"give {', '.join(NAMED_RULES)}, or a pattern with one group around the answer, like 'answer is (\\w+)'"
    try:
        num_groups = re.compile(rule).groups
    except (re.error, TypeError) as error:
        raise ValueError(f"it is no regular expression ({error}); {wanted}") from error
    if num_groups != 1:
        raise ValueError(f"it has {num_groups} groups; {wanted}")
    return rule
