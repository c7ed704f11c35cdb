"""The points at which speculation takes part in a step."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.models.network import Cache
from batchrun.runtime.scheduling.step import Step

Take = Callable[[np.ndarray, Tensor], object]  # Has the generations in some lanes take a token each, from its logits.


class Speculation:
    """This one guesses nothing."""

    name: str | None = None

    def start(self, branches: Branches, cache: Cache) -> None:
        pass

    def begin_step(self) -> bool:
        """Whether this step needs every generation's newest token on the host."""
        return False

    def add_branches(self) -> None:
        """Just before the step is scheduled."""

    def rows_to_verify(self, rows: dict[Branch, int], first: int) -> list[int]:
        """Given the generations' own rows, the others that need logits. Those will start at row `first`."""
        return []

    def verify(self, lanes: np.ndarray, states: Tensor, logits: Tensor | None, take: Take) -> None:
        """Once `lanes` have each taken a token from their rows of `states`."""

    def end_step(self, step: Step) -> None:
        pass
