"""Reads a choice from the logits that follow a question."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Decision(NamedTuple):
    choice_index: int
    logits: list[float]
    probabilities: list[float]
    mass: float
    top_is_letter: bool


def decide(logits: Tensor, letter_ids: list[list[int]], best_tokens: list[int]) -> list[Decision]:
    """One decision for each row of logits [rows, vocabulary], given its letters' tokens and its best token."""
    width = max(map(len, letter_ids))
    padded = torch.tensor([ids + ids[:1] * (width - len(ids)) for ids in letter_ids], device=logits.device)
    letter_logits = logits.gather(1, padded).tolist()
    normalisers = logits.float().logsumexp(-1).tolist()
    decisions = []
    for ids, row, normaliser, best in zip(letter_ids, letter_logits, normalisers, best_tokens, strict=True):
        scores = np.array(row[: len(ids)])
        total = np.logaddexp.reduce(scores)
        mass = min(float(np.exp(total - normaliser)), 1.0)
        decisions.append(
            Decision(int(scores.argmax()), scores.tolist(), np.exp(scores - total).tolist(), mass, best in ids)
        )
    return decisions
