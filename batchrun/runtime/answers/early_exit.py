"""Decides which rows are read at a model's early exit or a fitted head's layer, and sends the others on."""

import numpy as np

from batchrun.runtime.answers.branches import Branches
from batchrun.runtime.answers.tasks import Branch, Path
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.kinds.kind import Reading
from batchrun.runtime.sampling.sampler import Drawn
from batchrun.runtime.scheduling.step import Step


class EarlyExit:
    def __init__(self, config: ModelConfig, branches: Branches) -> None:
        self._config, self._branches = config, branches
        self._least_confidence = np.zeros(len(branches.scheduler.lanes.sequences))  # By lane.

    def is_at(self, step: Step) -> bool:
        return step.stage == 0 and self._config.exit_depth is not None

    def depth(self, at_exit: bool) -> int:
        return self._config.exit_depth if at_exit and self._config.exit_depth else self._config.num_layers

    def enter(self, branch: Branch) -> bool:
        """Whether a generation's tokens are drawn after the first stage."""
        self._least_confidence[branch.path.lane] = _least_confidence(branch)
        return self._config.exit_depth is None or branch.task.query.settings.effort != "high"

    def escalates(self, path: Path, reading: Reading | None = None) -> bool:
        """Sends it on if it wants later layers, or if it has a reading and is not sure enough of that."""
        branch = path.task
        is_unsure = reading and max(reading.probabilities) < _least_confidence(branch)
        goes_on = bool(is_unsure or branch.task.query.settings.effort == "high")
        if head := branch.prompt.head:
            goes_on = max(head.depths) > self.depth(at_exit=True)
        if goes_on:
            self._branches.scheduler.deepen(path)
        return goes_on

    def may_escalate(self, lanes: np.ndarray) -> np.ndarray:
        return self._least_confidence[lanes] > 0

    def escalate_unsure(self, lanes: np.ndarray, drawn: Drawn) -> np.ndarray:
        """Returns which of the generations it sent on. Their tokens are dropped."""
        if drawn.confidence is None:
            return np.zeros(len(lanes), bool)
        is_unsure = drawn.is_finite & (drawn.confidence < self._least_confidence[lanes])
        for path in self._branches.scheduler.lanes.sequences[lanes[is_unsure]]:
            self._branches.scheduler.deepen(path)
        return is_unsure


def _least_confidence(branch: Branch) -> float:
    settings = branch.task.query.settings
    return settings.escalate_below if settings.effort == "auto" else 0.0
