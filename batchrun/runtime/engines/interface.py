"""What a worker, or a session in the caller's own process, needs of an engine."""

from typing import TYPE_CHECKING, Any, Protocol

from batchrun.core.requests import Outcome, Query

if TYPE_CHECKING:
    from batchrun.runtime.prompts.renderer import Renderer
    from batchrun.runtime.sampling.generation import Generation


class Engine(Protocol):
    """Answers queries a step at a time."""

    @property
    def numerics(self) -> dict[str, Any]:
        """The facts that can change an answer only by rounding, such as the device and the kernels."""

    @property
    def is_idle(self) -> bool:
        """Whether every query that was submitted has been answered."""

    @property
    def wants_more(self) -> bool:
        """Whether it needs further queries to keep its batch full."""

    def submit(self, request_id: int, key: tuple[str, str | None], query: Query, /) -> None:
        """Queue a query. `key` is its row's id and question id, which seed its random stream."""

    def step(self) -> list[tuple[int, Outcome]]:
        """Do a short piece of work, and return the outcomes that it finished, each with its request id."""


class SessionEngine(Engine, Protocol):
    """An engine that can also serve `batchrun.Engine`, `ask` and `tune`, which run it in their own process."""

    @property
    def renderer(self) -> "Renderer":
        """What turns its queries into prompts."""

    def written_so_far(self, request_id: int, /) -> "Generation | None":
        """Return a request's unfinished generation, or None if the engine cannot show one."""

    def drop_all(self) -> None:
        """Forget the queries that have not been answered."""
