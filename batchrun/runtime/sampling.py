"""Draws each sequence's next token, with its own settings and its own random stream."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.requests import Settings, content_hash

_BLOCK = 256
_TOP_P_CANDIDATES = 512
_ROWS_AT_ONCE = 64


def random_stream(seed: int, request_id: str, question_id: str | None) -> np.random.PCG64:
    return np.random.PCG64(int(content_hash([seed, request_id, question_id]), 16))


def best_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, NaN if it has any, and the first token that has it.

    A maximum with indices is not vectorised on a CPU, so it is taken only over the blocks and inside the best one.
    """
    blocks = _in_blocks(logits, -torch.inf)
    peaks, block = blocks.amax(-1).max(-1)
    return peaks, block * _BLOCK + blocks[torch.arange(len(blocks)), block].argmax(-1)


def sample(logits: Tensor, settings: list[Settings], streams: list[np.random.PCG64]) -> list[int]:
    """One token for each row of finite logits: temperature, then top-k, then top-p, then a draw."""
    tokens: list[int] = []
    for start in range(0, len(logits), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        tokens += _draw(filtered_weights(logits[rows], settings[rows]), streams[rows]).tolist()
    return tokens


def filtered_weights(logits: Tensor, settings: list[Settings]) -> Tensor:
    """Probabilities up to a factor per row, with zeros for the tokens that top-k and top-p drop."""
    vocab_size = logits.shape[1]

    def column(values: list[float] | list[int]) -> Tensor:
        return torch.tensor(values, device=logits.device)[:, None]

    scaled = logits.float() - logits.amax(-1, keepdim=True)
    scaled /= column([max(each.temperature, 1e-6) for each in settings])
    top_k = [each.top_k if each.top_k < vocab_size else 0 for each in settings]
    if any(top_k):
        kth = scaled.topk(max(top_k)).values.gather(1, (column(top_k) - 1).clamp(min=0))
        scaled.masked_fill_((scaled < kth) & (column(top_k) > 0), -torch.inf)
    weights = scaled.exp_()
    if rows := [row for row, each in enumerate(settings) if each.top_p < 1]:
        weights[rows] = _keep_top_p(weights[rows], column([settings[row].top_p for row in rows]))
    return weights


def _keep_top_p(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keeps a token when the probability ranked before it is at most top_p. Lower ids rank first among equals."""
    allowed = top_p * weights.sum(-1, keepdim=True)
    ranked = weights.topk(min(_TOP_P_CANDIDATES, weights.shape[1])).values
    if (ranked.sum(-1, keepdim=True) <= allowed).any():
        ranked = weights.sort(descending=True).values
    num_kept = 1 + (ranked.cumsum(-1)[:, :-1] <= allowed).sum(-1, keepdim=True)
    cutoff = ranked.gather(1, num_kept - 1)
    num_tied_kept = num_kept - (ranked > cutoff).sum(-1, keepdim=True)
    tied = weights == cutoff
    return weights * ((weights > cutoff) | (tied & (tied.cumsum(-1, dtype=torch.int32) <= num_tied_kept)))


def _draw(weights: Tensor, streams: list[np.random.PCG64]) -> Tensor:
    """An exponential race among blocks of the vocabulary, then one inside the winning block.

    Rounding changes the winner of a race only in a near tie, whereas it shifts every boundary of a cumulative sum.
    Two levels need a few hundred random numbers a token, not one per word. They are the bit generator's raw output,
    which is the same on every device and NumPy release.
    """
    blocks = _in_blocks(weights, 0.0)
    num_blocks = blocks.shape[1]
    bits = np.stack([stream.random_raw(num_blocks + _BLOCK) for stream in streams])
    times = torch.from_numpy(-np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)).to(weights)
    block = (blocks.sum(-1) / times[:, :num_blocks]).argmax(-1)
    return block * _BLOCK + (blocks[torch.arange(len(blocks)), block] / times[:, num_blocks:]).argmax(-1)


def _in_blocks(rows: Tensor, padding: float) -> Tensor:
    missing = -rows.shape[1] % _BLOCK
    return (F.pad(rows, (0, missing), value=padding) if missing else rows).unflatten(1, (-1, _BLOCK))
