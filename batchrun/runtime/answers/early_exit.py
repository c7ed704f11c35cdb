"""Decides which sequences stop at the early exit, and which must run through the remaining layers.

An early exit is a layer partway through the model, at which logits or a linear probe can already be read. The layers
up to it form the first stage. To escalate a sequence is to run it through the remaining layers as well.

`reader.py` consults this module for every row (one token's hidden state) that a step produces at the exit. A path is a
sequence in the scheduler, and `path.task` is its Branch: one prompt or sample of a query.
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
    """Applies the `effort` setting: low stops at the exit, high never does, and auto stops if confident."""

    def __init__(self, config: ModelConfig, branches: Branches) -> None:
        self._config = config
        self._branches = branches
        self._min_confidence = np.zeros(len(branches.scheduler.batch_slots.sequences))  # Indexed by batch slot.

    def ends_at_exit(self, step: Step) -> bool:
        """Return whether the step's rows come from the early exit, and not from the last layer."""
        return step.stage == FIRST_STAGE and self._config.exit_depth is not None

    def depth(self, at_exit: bool) -> int:
        """Return the number of layers that a row has been through."""
        if at_exit and self._config.exit_depth:
            return self._config.exit_depth
        return self._config.num_layers

    def note_generation(self, branch: Branch) -> None:
        """Record the confidence threshold of a generation that has just been given a batch slot."""
        self._min_confidence[branch.path.batch_slot] = _min_confidence(branch)

    def samples_after_first_stage(self, branch: Branch) -> bool:
        """Return whether a generation draws its tokens from the first stage, which ends at the exit if there is one."""
        return self._config.exit_depth is None or branch.task.query.settings.effort != "high"

    def escalate_if_needed(self, path: Path, reading: Reading | None = None) -> bool:
        """Escalate a path that needs later layers, or whose `reading` (its logits) is unsure. Return whether it was."""
        needs_more_layers = self.needs_more_layers(path.task, reading)
        if needs_more_layers:
            self._branches.scheduler.queue_layers_after_exit(path)
        return needs_more_layers

    def needs_more_layers(self, branch: Branch, reading: Reading | None = None) -> bool:
        """Return whether a branch cannot be answered at the exit."""
        probe = branch.prompt.head
        if probe:
            return max(probe.depths) > self.depth(at_exit=True)
        is_unsure = reading is not None and max(reading.probabilities) < _min_confidence(branch)
        return is_unsure or branch.task.query.settings.effort == "high"

    def may_escalate(self, batch_slots: np.ndarray) -> np.ndarray:
        """Return a mask of the batch slots whose generations are escalated when a token has low confidence."""
        return self._min_confidence[batch_slots] > 0

    def escalate_unsure(self, batch_slots: np.ndarray, drawn: Drawn) -> np.ndarray:
        """Escalate the generations with low confidence and return their mask. The caller discards their tokens."""
        if drawn.confidence is None:  # Confidence is computed only for tokens that were sampled at the exit.
            return np.zeros(len(batch_slots), bool)
        is_unsure = drawn.is_finite & (drawn.confidence < self._min_confidence[batch_slots])
        scheduler = self._branches.scheduler
        for path in scheduler.batch_slots.sequences[batch_slots[is_unsure]]:
            scheduler.queue_layers_after_exit(path)
        return is_unsure


def _min_confidence(branch: Branch) -> float:
    """Return the threshold for a branch: it is escalated if its highest probability is below this."""
    settings = branch.task.query.settings
    return settings.escalate_below if settings.effort == "auto" else 0.0
