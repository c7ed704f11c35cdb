"""Draws the rows of a review with known probabilities, and weighs the labelled rows so that they stand for the table.

A review favours the rows that the model doubts, since their labels teach the most. A plain mean over them would
understate the accuracy. So each row counts in inverse proportion to its probability of being drawn (Horvitz and
Thompson, 1952). A review's "pool" is the number of rows that it was drawn from: those that had no gold value then.
"""

from dataclasses import replace

import numpy as np

from batchrun.quality.graded import Decisions, GradedQuestion, Texts

# This part of the draws is spread evenly. So no row's weight is more than twice what it has in a uniform sample, even
# if the model is sure and wrong.
_UNIFORM_SHARE = 0.5
# A review no longer stands for a table that has this many times the rows that it was drawn from.
_MAX_GROWTH = 1.05


def draw_probabilities(doubts: np.ndarray, count: int) -> np.ndarray:
    """Return the probability with which each row is to be among the `count` that are drawn.

    A doubt is the model's own chance of being wrong. Drawing by its square root minimises an estimate's variance.
    """
    spreads = np.sqrt(doubts)
    shares = np.full(len(doubts), 1 / len(doubts))
    if spreads.any():
        shares = _UNIFORM_SHARE * shares + (1 - _UNIFORM_SHARE) * spreads / spreads.sum()
    is_certain = np.zeros(len(shares), bool)
    while not is_certain.all():
        num_left = count - is_certain.sum()
        probabilities = np.where(is_certain, 1, num_left * shares / shares[~is_certain].sum())
        if probabilities.max() <= 1:
            return probabilities
        is_certain = probabilities >= 1  # No row can be drawn twice, so the others share what these leave.
    return np.ones(len(shares))


def draw(probabilities: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return the indices of rows that are drawn with exactly these probabilities, whose sum is a whole number.

    This is systematic sampling from a shuffled list. The result is shuffled too, so its start is a sample as well.
    """
    order = generator.permutation(len(probabilities))
    ends = probabilities[order].cumsum()
    points = generator.random() + np.arange(round(ends[-1]))
    places = ends.searchsorted(points, "right").clip(max=len(order) - 1)  # Rounding may leave the last end short.
    return generator.permutation(order[np.unique(places)])


def weighted(question: GradedQuestion, trusts_other_gold: bool = True) -> GradedQuestion:
    """Return the question with a weight for each gold row, if a review with known probabilities gave some of them.

    Each source of labels is a round: first the gold values from outside any review, which are taken for a uniform
    sample if `trusts_other_gold`, and then each review. A round estimates the whole table from its own rows and the
    exact values of earlier rounds' rows. The rounds' estimates are averaged by their sizes.
    """
    blocks = question.blocks
    if all(block.draws is None for block in blocks):
        return question
    probabilities, pools = np.concatenate([_draws_of(block) for block in blocks]).T
    is_drawn = np.isfinite(pools)
    if not is_drawn.any():
        return question
    is_latest = pools == pools[is_drawn].min()
    num_covered = pools[is_drawn].min() + (~is_latest).sum() + question.unmatched + question.seen
    if question.num_answered > _MAX_GROWTH * num_covered:
        return replace(question, has_outgrown_review=True)

    is_uniform = pools == np.inf
    rounds = [pools == pool for pool in np.unique(pools[is_drawn])[::-1]]  # A later review has a smaller pool.
    if trusts_other_gold and is_uniform.any():
        rounds.insert(0, is_uniform)
    num_rows = max(question.num_answered - question.seen, len(pools))
    weights = np.zeros(len(pools))
    is_known = np.zeros(len(pools), bool)
    for is_in_round in rounds:
        if is_in_round is not is_uniform:
            is_known |= ~is_drawn  # These had their gold values before any review was drawn.
        inverses = 1 / probabilities[is_in_round]
        # Scaling to the number of rows that are left also makes up for rows that the reviewer did not reach.
        size = is_in_round.sum()
        weights[is_in_round] += size * inverses / inverses.sum() * (num_rows - is_known.sum())
        weights[is_known] += size
        is_known |= is_in_round

    block_ends = np.cumsum([len(block) for block in blocks])
    by_block = iter(np.split(weights / weights.mean(), block_ends[:-1]))
    return replace(
        question,
        decisions=[replace(block, weights=next(by_block), is_from_review=False) for block in question.decisions],
        texts=[replace(block, weights=next(by_block), is_from_review=False) for block in question.texts],
    )


def _draws_of(block: Decisions | Texts) -> np.ndarray:
    """Return each row's probability and pool. Gold from outside any review is a draw from an infinite pool."""
    if block.draws is None:
        return np.tile([1, np.inf], (len(block), 1))
    return block.draws
