"""A helper for `pytest.mark.parametrize` that keeps the default test run short."""

import pytest


def slow_after(count, cases):
    """Return the cases for `parametrize`, with all but the first `count` marked as slow.

    The default test run skips slow cases, and scripts/test-slow runs them.
    """
    params = []
    for index, case in enumerate(cases):
        # A plain tuple holds several arguments. Anything else, including a NamedTuple, is a single argument.
        values = case if type(case) is tuple else (case,)
        marks = [] if index < count else [pytest.mark.slow]
        params.append(pytest.param(*values, marks=marks))
    return params
