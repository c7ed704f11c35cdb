"""A query in progress."""

from dataclasses import dataclass, field

from batchrun.errors import RowError
from batchrun.requests import Query
from batchrun.runtime.decisions import Reading
from batchrun.runtime.generation import Generation
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.scheduler import Sequence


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
    error: RowError | None = None


@dataclass(eq=False, slots=True)
class Branch:
    """One path through the tree. It writes a generation, or else takes a reading."""

    task: Task
    prompt: Prompt
    generation: Generation | None = None
    reading: Reading | None = None
    is_ahead: bool = False  # Its sequence was extended with a token that is still on the device.


Path = Sequence[Branch]
