"""Defines what competes in `batchrun tune`: a strategy's variants, each with its predictions and its score.

A strategy is one way to ask a question, and gold rows are those whose correct answer is known. A variant reads the
strategy's output unchanged, with a batch prior, or with a linear probe.
"""

from typing import NamedTuple

import numpy as np

from batchrun.checkpoints.head_file import ProbeEncoder
from batchrun.jobs.job import Job
from batchrun.quality.decisions import Probabilities
from batchrun.quality.tuning import Score, macro_f1, score_of
from batchrun.training.tune.gold_rows import GoldRows
from batchrun.training.tune.strategies import Strategy, task_of

# These are the values of `Variant.addition`. They appear in the variant's name, as in "letters, prior".
PLAIN = ""
WITH_PRIOR = "prior"
WITH_PROBE = "head"
WITH_JOINED_PROBE = "head with encoder"

# This maps a row's index to its `probabilities`, as a row of results holds them. A row that failed is absent.
RowProbabilities = dict[int, np.ndarray]


class Entrant:
    """A strategy on a question's gold rows."""

    def __init__(self, job: Job, rows: GoldRows, strategy: Strategy) -> None:
        self.rows = rows
        self.strategy = strategy
        self.job = job.with_task(task_of(job).asking_only(rows.question_id, strategy.question))


class FittedProbe(NamedTuple):
    """A linear probe on a hidden state, on an embedding, or on both."""

    weight: np.ndarray  # [options, hidden]. It has no columns if no hidden state is read.
    bias: np.ndarray
    depth: int  # The number of model layers that run before the probe.
    row_indices: list[int]  # The indices of the gold rows that it was fitted on.
    encoder: ProbeEncoder | None = None
    encoder_weight: np.ndarray | None = None


class Variant(NamedTuple):
    """One way to turn a strategy's outputs into predictions, with its score."""

    trial: Entrant
    addition: str
    probabilities: RowProbabilities  # A probe's are cross-validated.
    is_correct: np.ndarray  # One boolean for each answered row that is not a few-shot example.
    score: Score
    probe: FittedProbe | None = None

    @property
    def cost(self) -> float:
        """The language model's work for one row, as tokens times layers. An encoder's is too small to count."""
        return (self.score.tokens or 0) * (self.score.layers or 0)


def scored_variant(
    entrant: Entrant,
    addition: str,
    probabilities: RowProbabilities,
    *,
    num_rows: int,
    tokens: float,
    layers: int,
    probe: FittedProbe | None = None,
) -> Variant:
    """Score the probabilities on the first `num_rows` rows, except few-shot examples. An error counts as wrong."""
    rows = entrant.rows
    judged = np.flatnonzero(~rows.is_example[:num_rows]).tolist()
    gold = [rows.graded[index].gold for index in judged]
    predictions = []
    for index in judged:
        if index in probabilities:
            predictions.append(Probabilities(probabilities[index][None], rows.is_multi_label).predictions()[0])
        else:
            predictions.append(np.array([-1]))
    is_correct = np.array([np.array_equal(*pair) for pair in zip(predictions, gold, strict=True)], bool)
    name = f"{entrant.strategy.name}, {addition}" if addition else entrant.strategy.name
    weights = rows.sampling_weights[judged]
    score = score_of(name, is_correct, tokens, layers, weights)
    if rows.is_skewed:
        score.macro_f1 = macro_f1(np.concatenate(gold), np.concatenate(predictions), weights)
    return Variant(entrant, addition, probabilities, is_correct, score, probe)
