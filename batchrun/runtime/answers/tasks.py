"""A query in progress."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from batchrun.core.errors import RowError
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Reading
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.scheduling.lanes import Sequence


@dataclass(eq=False, slots=True)
class Task:
    ticket: int
    key: tuple[str, str | None]
    query: Query
    branches: list["Branch"] = field(default_factory=list)
    num_open: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    executed_layers: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    state_scores: np.ndarray | None = None  # For evidence.
    taps: dict[str, bytes | None] = field(default_factory=dict)
    error: RowError | None = None


@dataclass(eq=False, slots=True)
class Branch:
    """One prompt of a task, or one of its samples. It writes a generation, or else takes a reading."""

    task: Task
    prompt: Prompt
    generation: Generation | None = None
    reading: Reading | None = None
    path: "Path" = field(init=False)  # Its companion is guidance's second stream.
    rows: dict["Path", Tensor] = field(default_factory=dict)  # Of one of the two, until the other has got as far.
    prunes: bool = False  # Whether pruning is what makes room once its path has none.
    is_counted: bool = False
    memo: Any = None  # The drafter's.


Path = Sequence[Branch]
