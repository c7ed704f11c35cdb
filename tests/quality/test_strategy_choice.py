"""Which strategy `batchrun tune` chooses, given where each is correct and what each costs."""

import numpy as np

from batchrun.quality import tuning

# Whether each of three strategies is correct on 100 rows.
ORIGINAL = np.arange(100) < 70  # The task's own.
LUCKIER = np.roll(np.arange(100) < 72, 20)  # Correct on two more rows, but on different ones.
BETTER = np.arange(100) < 80


def test_the_tasks_own_strategy_stays_against_a_luckier_one():
    assert tuning.best([ORIGINAL, LUCKIER], costs=[10, 10]) == 0


def test_a_much_cheaper_strategy_wins():
    assert tuning.best([ORIGINAL, LUCKIER], costs=[10, 4]) == 1


def test_a_clearly_better_strategy_wins_although_it_costs_more():
    assert tuning.best([ORIGINAL, LUCKIER, BETTER], costs=[10, 4, 30]) == 2


def test_without_a_strategy_of_the_tasks_own_the_most_accurate_wins():
    assert tuning.best([ORIGINAL, LUCKIER], costs=[10, 10], has_own=False) == 1


def test_a_strategy_is_poor_only_beside_a_clearly_better_one():
    assert tuning.is_poor(ORIGINAL, BETTER)
    assert not tuning.is_poor(ORIGINAL, LUCKIER)


def test_an_expensive_strategy_is_poor_on_less_evidence():
    assert tuning.is_poor(ORIGINAL[:72], BETTER, is_expensive=True)
    assert not tuning.is_poor(ORIGINAL[:72], BETTER)
