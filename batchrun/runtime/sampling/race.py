"""Draws each sequence's next token, with its own settings and its own random stream."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.kernels.plain import PlainKernels

_BLOCK = 256
_LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}


def numbers_per_token(num_logits: int) -> int:
    """What one draw takes from a stream."""
    return -(-num_logits // _BLOCK) + _BLOCK


def best_tokens(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, NaN if it has any, and the first token that has it.

    A maximum with indices is not vectorised on a CPU, so it is taken only over the blocks and inside the best one.
    """
    blocks = _in_blocks(logits, -torch.inf)
    peaks, block = blocks.amax(-1).max(-1)
    return peaks, block * _BLOCK + _one_block(blocks, block).argmax(-1)


def sample(logits: Tensor, filters: np.ndarray, streams: np.ndarray, kernels: PlainKernels) -> Tensor:
    """One token for each row of logits: temperature, min-p, top-k and top-p, then a draw. No stream is advanced."""
    bits = kernels.random_bits(streams, numbers_per_token(logits.shape[1]))
    times = bits.double().add_(0.5).mul_(2.0**-52).log_().float().neg_()
    size = max(_LOGITS_AT_ONCE[logits.device.type] // logits.shape[1], 1)
    pieces = [slice(start, start + size) for start in range(0, len(logits), size)]
    tokens = torch.cat([_race(kernels.sampling_weights(logits[rows], filters[rows]), times[rows]) for rows in pieces])
    return tokens.clamp_(max=logits.shape[1] - 1)  # A row that is not finite may point into the padding.


def _race(weights: Tensor, times: Tensor) -> Tensor:
    """An exponential race among blocks of the vocabulary, then one inside the winning block.

    Rounding changes the winner of a race only in a near tie, whereas it shifts every boundary of a cumulative sum.
    Two levels need a few hundred random numbers a token, not one per word.
    """
    blocks = _in_blocks(weights, 0.0)
    block = (blocks.sum(-1) / times[:, :-_BLOCK]).argmax(-1)
    return block * _BLOCK + (_one_block(blocks, block) / times[:, -_BLOCK:]).argmax(-1)


def _one_block(blocks: Tensor, block: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device), block]


def _in_blocks(rows: Tensor, padding: float) -> Tensor:
    missing = -rows.shape[1] % _BLOCK
    return (F.pad(rows, (0, missing), value=padding) if missing else rows).unflatten(1, (-1, _BLOCK))
