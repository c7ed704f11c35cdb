"""Decides which rows are read at a model's early exit or a linear probe's layer, and sends the others on.

An early exit is a layer partway through the model, at which logits can already be read. To escalate a sequence is to
run it through the layers after the exit as well. `reader.py` asks about every row that a step gives at the exit.
"""

import numpy as np

from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.tasks import Branch, Path
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.kinds.kind import Reading
from batchrun.runtime.sampling.sampler import Drawn
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import FIRST_STAGE


class EarlyExit:
    """Applies the `effort` setting: low stops at the exit, high never does, and auto stops if it is sure enough."""

    def __init__(self, config: ModelConfig, branches: Branches) -> None:
        self._config = config
        self._branches = branches
        self._min_confidence = np.zeros(len(branches.scheduler.batch_slots.sequences))  # By batch slot.

    def ends_at_exit(self, step: Step) -> bool:
        """Return whether the step's rows come from the early exit, and not from the last layer."""
        return step.stage == FIRST_STAGE and self._config.exit_depth is not None

    def depth(self, at_exit: bool) -> int:
        """Return the number of layers that a row has been through."""
        if at_exit and self._config.exit_depth:
            return self._config.exit_depth
        return self._config.num_layers

    def note_generation(self, branch: Branch) -> None:
        """Remember the threshold of a generation that has taken a batch slot."""
        self._min_confidence[branch.path.batch_slot] = _min_confidence(branch)

    def samples_after_first_stage(self, branch: Branch) -> bool:
        """Return whether a generation draws its tokens from the first stage, which ends at the exit if there is one."""
        return self._config.exit_depth is None or branch.task.query.settings.effort != "high"

    def escalate_if_needed(self, path: Path, reading: Reading | None = None) -> bool:
        """Send a path on if it wants later layers or is not sure enough of its reading. Return whether it was sent."""
        branch = path.task
        probe = branch.prompt.head
        if probe:
            goes_on = max(probe.depths) > self.depth(at_exit=True)
        else:
            is_unsure = reading is not None and max(reading.probabilities) < _min_confidence(branch)
            goes_on = is_unsure or branch.task.query.settings.effort == "high"
        if goes_on:
            self._branches.scheduler.deepen(path)
        return goes_on

    def may_escalate(self, batch_slots: np.ndarray) -> np.ndarray:
        """Return which of the generations in these batch slots go on when they are unsure of a token."""
        return self._min_confidence[batch_slots] > 0

    def escalate_unsure(self, batch_slots: np.ndarray, drawn: Drawn) -> np.ndarray:
        """Send on the generations that are unsure of their tokens, which are dropped. Return which they are."""
        if drawn.confidence is None:
            return np.zeros(len(batch_slots), bool)
        is_unsure = drawn.is_finite & (drawn.confidence < self._min_confidence[batch_slots])
        scheduler = self._branches.scheduler
        for path in scheduler.batch_slots.sequences[batch_slots[is_unsure]]:
            scheduler.deepen(path)
        return is_unsure


def _min_confidence(branch: Branch) -> float:
    """Return the top probability below which a branch is escalated."""
    settings = branch.task.query.settings
    return settings.escalate_below if settings.effort == "auto" else 0.0
