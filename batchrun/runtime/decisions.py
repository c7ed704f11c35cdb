"""Reads a choice from the logits that follow a question."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Decision(NamedTuple):
    choice_index: int
    logits: list[float]
    probabilities: list[float]
    mass: float | None = None
    top_is_letter: bool | None = None
    projection: str = "full_head"


def decide(logits: Tensor, letter_ids: list[list[int]], best_tokens: list[int]) -> list[Decision]:
    """One decision for each row of logits [rows, vocabulary], given its letters' tokens and its best token."""
    width = max(map(len, letter_ids))
    padded = torch.tensor([ids + ids[:1] * (width - len(ids)) for ids in letter_ids], device=logits.device)
    letter_logits = logits.gather(1, padded).tolist()
    normalisers = logits.float().logsumexp(-1).tolist()
    decisions = []
    for ids, row, normaliser, best in zip(letter_ids, letter_logits, normalisers, best_tokens, strict=True):
        scores = row[: len(ids)]
        mass = min(float(np.exp(np.logaddexp.reduce(scores) - normaliser)), 1.0)
        decisions.append(_among(scores)._replace(mass=mass, top_is_letter=best in ids))
    return decisions


def decide_from_rows(letter_logits: list[float]) -> Decision:
    """When only the letters' rows of the head were multiplied, nothing is known of the other tokens."""
    return _among(letter_logits)._replace(projection="candidate_rows")


def _among(logits: list[float]) -> Decision:
    scores = np.array(logits)
    return Decision(int(scores.argmax()), logits, np.exp(scores - np.logaddexp.reduce(scores)).tolist())
