"""The engine's hooks for speculative decoding. `speculation/speculator.py` implements them.

A row is the hidden state of one token, and a batch slot is a running sequence's index in the batch.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.scheduling.step import Step

# A callback that takes batch slots and one row of logits for each, and samples the next token of their generations.
Take = Callable[[np.ndarray, Tensor], object]


class Speculation:
    """The base class, which drafts nothing. Each step calls the methods after `start` in the order listed here."""

    name: str | None = None  # The drafter that the user asked for, which is stored among the numerics.

    def start(self, branches: Branches, cache: KVCache) -> None:
        """Prepare for the first step, once the cache exists."""

    def begin_step(self) -> bool:
        """Return whether this step needs every generation's newest token on the host."""
        return False

    def add_draft_tokens(self) -> None:
        """Add draft tokens to the radix tree, just before the step is scheduled."""

    def rows_to_verify(self, rows: dict[Branch, int], first: int) -> list[int]:
        """Return the indices of the step's output rows that belong to draft tokens, and so need logits.

        `rows` maps each generation to the row of its newest token. In the `states` and `logits` that are later passed
        to `verify`, the draft tokens' rows start at index `first`.
        """
        return []

    def verify(self, batch_slots: np.ndarray, states: Tensor, logits: Tensor | None, take: Take) -> None:
        """Accept or reject draft tokens. Each batch slot has already sampled one token from its row of `states`."""

    def end_step(self, step: Step) -> None:
        """Do any bookkeeping after the step has run and its output has been read."""
