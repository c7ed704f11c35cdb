"""The points at which speculative decoding takes part in a step. `speculation/speculator.py` fills them in."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.scheduling.step import Step

# Given batch slots and a row of logits for each, it has their generations sample one token each.
Take = Callable[[np.ndarray, Tensor], object]


class Speculation:
    """The base class, which drafts nothing. After `start`, a step calls the methods in the order given here."""

    name: str | None = None

    def start(self, branches: Branches, cache: KVCache) -> None:
        """Prepare for the first step, once the cache exists."""

    def begin_step(self) -> bool:
        """Return whether this step needs every generation's newest token on the host."""
        return False

    def add_branches(self) -> None:
        """Add draft tokens to the radix tree, just before the step is scheduled."""

    def rows_to_verify(self, rows: dict[Branch, int], first: int) -> list[int]:
        """Return the rows of draft tokens that need logits, given each generation's own row.

        Among the states and logits that `verify` gets, they will start at row `first`.
        """
        return []

    def verify(self, batch_slots: np.ndarray, states: Tensor, logits: Tensor | None, take: Take) -> None:
        """Accept draft tokens, once each batch slot has taken a token from its row of `states`."""

    def end_step(self, step: Step) -> None:
        """Finish a step that has been run and read."""
