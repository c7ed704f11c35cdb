"""Draws each sequence's next token, with its own settings and its own random stream."""

from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.requests import Settings, content_hash
from batchrun.runtime.transfers import take_rows, upload

_BLOCK = 256
_TOP_P_CANDIDATES = 512
_ROWS_AT_ONCE = {"cpu": 64, "cuda": 256}


class Noise:
    """A request's own random numbers. Those for one token stay the same until it has been accepted.

    They are the bit generator's raw output, which is the same on every device and NumPy release.
    """

    def __init__(self, seed: int, request_id: str, question_id: str | None, sample: int = 0) -> None:
        self._key = [seed, request_id, question_id, *[sample] * (sample > 0)]
        self._bits: np.ndarray | None = None

    @property
    def seed(self) -> int:
        """For a generator that is not ours."""
        return int(content_hash(self._key)[:15], 16)

    @cached_property
    def _stream(self) -> np.random.PCG64:
        return np.random.PCG64(int(content_hash(self._key), 16))

    def bits(self, count: int) -> np.ndarray:
        if self._bits is None:
            self._bits = (self._stream.random_raw(count) >> np.uint64(12)).view(np.int64)
        return self._bits

    def advance(self) -> None:
        self._bits = None


def best_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, NaN if it has any, and the first token that has it.

    A maximum with indices is not vectorised on a CPU, so it is taken only over the blocks and inside the best one.
    """
    blocks = _in_blocks(logits, -torch.inf)
    peaks, block = blocks.amax(-1).max(-1)
    return peaks, block * _BLOCK + _one_block(blocks, block).argmax(-1)


def sample(logits: Tensor, settings: list[Settings], noise: list[Noise]) -> Tensor:
    """One token for each row of logits: temperature, min-p, top-k and top-p, then a draw."""
    size = _ROWS_AT_ONCE[logits.device.type]
    pieces = [slice(start, start + size) for start in range(0, len(logits), size)]
    tokens = torch.cat([_draw(filtered_weights(logits[rows], settings[rows]), noise[rows]) for rows in pieces])
    return tokens.clamp_(max=logits.shape[1] - 1)  # A row that is not finite may point into the padding.


def filtered_weights(logits: Tensor, settings: list[Settings]) -> Tensor:
    """Probabilities up to a factor per row, with zeros for the tokens that the filters drop."""
    vocab_size = logits.shape[1]

    def column(values: list[float] | list[int]) -> Tensor:
        return upload(values, logits.device, np.float32 if isinstance(values[0], float) else np.int64)[:, None]

    scaled = logits.float() - logits.amax(-1, keepdim=True)
    scaled /= column([float(max(each.temperature, 1e-6)) for each in settings])
    top_k = [each.top_k if each.top_k < vocab_size else 0 for each in settings]
    if any(top_k):
        kth = scaled.topk(max(top_k)).values.gather(1, (column(top_k) - 1).clamp(min=0))
        scaled.masked_fill_((scaled < kth) & (column(top_k) > 0), -torch.inf)
    weights = scaled.exp_()
    if any(each.min_p for each in settings):  # The largest weight is 1, and this filter commutes with top-k.
        weights.masked_fill_(weights < column([float(each.min_p) for each in settings]), 0)
    if rows := [row for row, each in enumerate(settings) if each.top_p < 1]:
        kept = _keep_top_p(take_rows(weights, rows), column([settings[row].top_p for row in rows]))
        weights = kept if len(rows) == len(weights) else weights.index_copy_(0, column(rows)[:, 0], kept)
    return weights


def _keep_top_p(weights: Tensor, top_p: Tensor) -> Tensor:
    """Keeps a token when the probability ranked before it is at most top_p. Lower ids rank first among equals."""
    allowed = top_p * weights.sum(-1, keepdim=True)
    # Seeing whether a few candidates are enough would make the host wait for a GPU.
    ranked = weights.topk(min(_TOP_P_CANDIDATES, weights.shape[1])).values if weights.is_cpu else None
    if ranked is None or (ranked.sum(-1, keepdim=True) <= allowed).any():
        ranked = weights.sort(descending=True).values
    num_kept = 1 + (ranked.cumsum(-1)[:, :-1] <= allowed).sum(-1, keepdim=True)
    cutoff = ranked.gather(1, num_kept - 1)
    num_tied_kept = num_kept - (ranked > cutoff).sum(-1, keepdim=True)
    tied = weights == cutoff
    return weights * ((weights > cutoff) | (tied & (tied.cumsum(-1, dtype=torch.int32) <= num_tied_kept)))


def _draw(weights: Tensor, noise: list[Noise]) -> Tensor:
    """An exponential race among blocks of the vocabulary, then one inside the winning block.

    Rounding changes the winner of a race only in a near tie, whereas it shifts every boundary of a cumulative sum.
    Two levels need a few hundred random numbers a token, not one per word.
    """
    blocks = _in_blocks(weights, 0.0)
    num_blocks = blocks.shape[1]
    bits = upload(np.stack([each.bits(num_blocks + _BLOCK) for each in noise]), weights.device)
    times = ((bits.double() + 0.5) * 2.0**-52).log().neg().float()
    block = (blocks.sum(-1) / times[:, :num_blocks]).argmax(-1)
    return block * _BLOCK + (_one_block(blocks, block) / times[:, num_blocks:]).argmax(-1)


def _one_block(blocks: Tensor, block: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device), block]


def _in_blocks(rows: Tensor, padding: float) -> Tensor:
    missing = -rows.shape[1] % _BLOCK
    return (F.pad(rows, (0, missing), value=padding) if missing else rows).unflatten(1, (-1, _BLOCK))
