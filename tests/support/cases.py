import pytest


def quick(count, cases):
    """For parametrize: the cases after the first `count` are left to scripts/test-slow."""
    cases = [each if type(each) is tuple else (each,) for each in cases]
    return [pytest.param(*each, marks=[pytest.mark.slow] * (at >= count)) for at, each in enumerate(cases)]
