"""Draws one token from each row of logits, with the row's own random stream.

A random draw is an exponential race, which is equivalent to the Gumbel-max trick. Each candidate gets a random time
from the exponential distribution, and the one with the largest weight / time wins. Its chance of winning is
proportional to its weight. This is less sensitive to rounding than sampling from a cumulative sum: rounding errors
change the winner of a race only in a near tie, whereas they shift every boundary of the sum.

The vocabulary is cut into blocks. One race picks a block, and a second picks a token inside it. So a draw needs a few
hundred random numbers, and not one for every token of the vocabulary.
"""

import math

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.kernels.greedy import BLOCK_SIZE, in_blocks, select_blocks
from batchrun.runtime.kernels.plain import PlainKernels

_RANDOM_BITS = 52  # The number of random bits in each integer that `kernels.random_bits` returns.
# The most logits to process at once on each type of device. This limits the memory for temporary tensors.
_LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}


def numbers_per_token(num_logits: int) -> int:
    """Return how many random numbers one draw uses: one per block, plus one per token of the winning block."""
    return math.ceil(num_logits / BLOCK_SIZE) + BLOCK_SIZE


def sample(logits: Tensor, filters: np.ndarray, streams: np.ndarray, kernels: PlainKernels) -> Tensor:
    """Sample a token from each row of `logits` [rows, vocabulary].

    For each row, `filters` has the temperature, min-p, top-k and top-p, and `streams` has the state of the random
    number generator. The caller must advance the streams, since this function does not.
    """
    num_rows, num_logits = logits.shape
    bits = kernels.random_bits(streams, numbers_per_token(num_logits))
    uniform = bits.double().add_(0.5).mul_(2.0**-_RANDOM_BITS)  # Strictly between 0 and 1.
    times = uniform.log_().float().neg_()  # -log(uniform) is exponentially distributed.

    rows_at_once = max(_LOGITS_AT_ONCE[logits.device.type] // num_logits, 1)
    tokens = []
    for start in range(0, num_rows, rows_at_once):
        rows = slice(start, start + rows_at_once)
        # The weights are not assigned to a variable, so that they are freed before the next iteration allocates more.
        tokens.append(_race(kernels.sampling_weights(logits[rows], filters[rows]), times[rows]))
    return torch.cat(tokens).clamp_(max=num_logits - 1)  # With NaN or infinite logits, a padding index may win.


def _race(weights: Tensor, times: Tensor) -> Tensor:
    """Return the winning token of each row. `weights` is [rows, vocabulary], `times` is [rows, blocks + block size]."""
    block_times = times[:, :-BLOCK_SIZE]
    token_times = times[:, -BLOCK_SIZE:]
    blocks = in_blocks(weights, padding=0.0)
    winning_blocks = (blocks.sum(-1) / block_times).argmax(-1)
    offsets = (select_blocks(blocks, winning_blocks) / token_times).argmax(-1)
    return winning_blocks * BLOCK_SIZE + offsets
