"""Draws each sequence's next token, with its own settings and its own random stream."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.requests import Settings, content_hash
from batchrun.runtime.kernels.filters import filtered_weights
from batchrun.runtime.transfers import upload

_BLOCK = 256
_ROWS_AT_ONCE = {"cpu": 64, "cuda": 256}

Weigh = Callable[[Tensor, list[Settings]], Tensor]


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


def sample(logits: Tensor, settings: list[Settings], noise: list[Noise], weigh: Weigh = filtered_weights) -> Tensor:
    """One token for each row of logits: temperature, min-p, top-k and top-p, then a draw."""
    size = _ROWS_AT_ONCE[logits.device.type]
    pieces = [slice(start, start + size) for start in range(0, len(logits), size)]
    tokens = torch.cat([_draw(weigh(logits[rows], settings[rows]), noise[rows]) for rows in pieces])
    return tokens.clamp_(max=logits.shape[1] - 1)  # A row that is not finite may point into the padding.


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
