"""Tests how `batchrun tune` chooses among strategies, which are different ways to ask the model the same question.

`tuning.best` returns the index of the winner. By default, index 0 is the task's own strategy: the one that it had
before tuning. `tuning.is_poor(strategy, leader)` says whether a strategy is far enough behind to be dropped.
"""

import numpy as np

from batchrun.quality import tuning

# Each array says whether a strategy is correct on each of 100 rows.
ORIGINAL = np.arange(100) < 70  # This is the task's own strategy.
LUCKIER = np.roll(np.arange(100) < 72, 20)  # It wins 22 rows and loses 20, so its lead may be chance.
BETTER = np.arange(100) < 80  # It wins 10 rows and loses none.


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
    # On the first 72 rows, BETTER leads by only two. That is enough to drop an expensive strategy, but no other.
    assert tuning.is_poor(ORIGINAL[:72], BETTER, is_expensive=True)
    assert not tuning.is_poor(ORIGINAL[:72], BETTER)
