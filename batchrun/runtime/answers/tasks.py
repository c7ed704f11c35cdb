"""The records of a query in progress: a Task has Branches, and each Branch has a Path in the radix tree.

A branch ends in one of two results. A generation is the text that the model writes. A reading is what is read off the
logits of a prompt without generating, such as the probability of each option.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from batchrun.core.errors import RowError
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Reading
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.scheduling.batch_slots import Sequence


@dataclass(eq=False, slots=True)
class Task:
    """A submitted query, and what has been gathered for its answer."""

    request_id: int  # Its outcome is returned under this number.
    key: tuple[str, str | None]  # Its id and question id, which seed its random streams.
    query: Query
    branches: list["Branch"] = field(default_factory=list)
    num_open: int = 0  # The branches that have not ended.
    prompt_tokens: int = 0
    reused_tokens: int = 0
    executed_layers: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    state_scores: np.ndarray | None = None  # For evidence: a score for each sentence of the document.
    taps: dict[str, bytes | None] = field(default_factory=dict)  # Files of hidden states, by name.
    error: RowError | None = None  # The first that any branch met.


@dataclass(eq=False, slots=True)
class Branch:
    """One prompt of a task, or one of its samples. It writes a generation, or else takes a reading."""

    task: Task
    prompt: Prompt
    generation: Generation | None = None
    reading: Reading | None = None
    path: "Path" = field(init=False)  # With guidance, the path's companion is the second, unguided stream.
    # With guidance, the output row of one of the two streams waits here until the other has got as far.
    rows: dict["Path", Tensor] = field(default_factory=dict)
    prunes: bool = False  # Whether KV pruning is what makes room once its path has none.
    is_counted: bool = False  # Whether its prompt has been added to the task's counts of tokens.
    memo: Any = None  # Whatever the drafter wants to remember about it.


Path = Sequence[Branch]  # The scheduler's sequence. Its `task` attribute is the Branch.
