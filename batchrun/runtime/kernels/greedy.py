"""Picks each row's best token in plain PyTorch, among those that its constraint allows."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.transfers import upload

BLOCK_SIZE = 256  # The vocabulary is searched in blocks of this many tokens.
_BITS_PER_BYTE = 8


class Masks(NamedTuple):
    """The tokens that some rows of logits may take."""

    rows: list[int]
    bits: np.ndarray  # [len(rows), words] in int32. Token t is allowed if bit t % 32 of word t // 32 is set.

    def apply(self, scores: Tensor) -> None:
        """Set the other tokens' scores to -inf, in place."""
        device = scores.device
        # The bits are unpacked on the device, which keeps the copy small.
        shifts = torch.arange(_BITS_PER_BYTE, dtype=torch.uint8, device=device)
        packed = upload(self.bits.view(np.uint8), device, np.uint8)
        bits = (packed[..., None] >> shifts) & 1  # [rows, bytes, 8]
        is_forbidden = bits.flatten(1)[:, : scores.shape[1]] == 0
        rows = upload(self.rows, device)
        scores[rows] = scores[rows].masked_fill_(is_forbidden, -torch.inf)


def best_tokens(logits: Tensor, masks: Masks | None = None) -> tuple[Tensor, Tensor]:
    """Return the maximum of each row of `logits` [rows, vocabulary], and its best token that `masks` allows.

    The first token wins a tie, and the maximum is NaN if the row contains a NaN. On a CPU, `amax` is vectorised but
    `max` and `argmax` are not. So those two are only used to pick the best block, and then the best token inside it.
    """
    if masks is not None:
        scores = logits.clone()
        masks.apply(scores)
        _, tokens = best_tokens(scores)
        return logits.amax(-1), tokens
    blocks = in_blocks(logits, padding=-torch.inf)
    largest_logits, best_blocks = blocks.amax(-1).max(-1)
    offsets = select_blocks(blocks, best_blocks).argmax(-1)
    return largest_logits, best_blocks * BLOCK_SIZE + offsets


def in_blocks(rows: Tensor, padding: float) -> Tensor:
    """Reshape [rows, vocabulary] to [rows, blocks, block size], with the last block padded."""
    num_missing = -rows.shape[1] % BLOCK_SIZE
    if num_missing:
        rows = F.pad(rows, (0, num_missing), value=padding)
    return rows.unflatten(1, (-1, BLOCK_SIZE))


def select_blocks(blocks: Tensor, indices: Tensor) -> Tensor:
    """Return block `indices[row]` of each row, as [rows, block size]."""
    rows = torch.arange(len(blocks), device=blocks.device)
    return blocks[rows, indices]
