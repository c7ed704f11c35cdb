"""The state of a query in progress: a Task has Branches, and each Branch has a Path in the radix tree.

A branch ends in one of two results. A generation is the text that the model writes. A reading is computed from a
prompt's logits without generating anything, such as the probability of each option.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from batchrun.core.errors import RowError
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Reading, TokenScore
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.scheduling.batch_slots import Sequence


@dataclass(eq=False, slots=True)
class Task:
    """A submitted query, and the data collected so far for its answer. It is unrelated to a user's task file."""

    request_id: int  # The engine returns the outcome together with this number.
    key: tuple[str, str | None]  # The input row's id and the question id, which seed the random streams.
    query: Query
    branches: list["Branch"] = field(default_factory=list)
    num_open: int = 0  # The number of branches that have not ended.
    prompt_tokens: int = 0
    reused_tokens: int = 0  # The number of prompt tokens that came from a shared prefix.
    executed_layers: int = 0  # The largest number of layers that any branch ran through.
    drafted_tokens: int = 0  # The number of tokens that speculative decoding proposed.
    accepted_tokens: int = 0  # The number of those proposals that were accepted.
    state_scores: np.ndarray | None = None  # With `evidence`, each document sentence's score from hidden states.
    taps: dict[str, bytes | None] = field(default_factory=dict)  # Files of saved hidden states, keyed by name.
    error: RowError | None = None  # The first error in any branch.


@dataclass(eq=False, slots=True)
class Branch:
    """One prompt of a task, or one of its samples. It produces either a generation or a reading."""

    task: Task
    prompt: Prompt
    generation: Generation | None = None
    reading: Reading | None = None
    token_scores: list[TokenScore] = field(default_factory=list)  # Those of the prompt's `scored_ids` so far.
    # With classifier-free guidance there are two sequences: this path, and the unguided `path.companion`.
    path: "Path" = field(init=False)
    # With guidance, each sequence's final hidden state is kept here until the other sequence's is ready too.
    rows: dict["Path", Tensor] = field(default_factory=dict)
    prunes: bool = False  # Whether a full path is handled by pruning its KV cache, rather than by sliding a window.
    is_counted: bool = False  # Whether this branch is already included in the task's token counts.
    memo: Any = None  # The drafter of speculative decoding can keep per-branch state here.


Path = Sequence[Branch]  # The scheduler's sequence. Its `task` attribute is the Branch.
