"""Helps to parametrize tests."""

import pytest


def quick(count, cases):
    """Return the cases for `parametrize`, with those after the first `count` left to scripts/test-slow."""
    params = []
    for index, case in enumerate(cases):
        values = case if type(case) is tuple else (case,)
        marks = [] if index < count else [pytest.mark.slow]
        params.append(pytest.param(*values, marks=marks))
    return params
