"""The interfaces that an engine implements: one for worker processes, and a larger one for in-process sessions."""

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
        """Whether the engine needs more queries to keep its batch full."""

    def submit(self, request_id: int, key: tuple[str, str | None], query: Query, /) -> None:
        """Queue a query. `key` is the input row's id and the question id, which seed the query's random stream."""

    def step(self) -> list[tuple[int, Outcome]]:
        """Run one step, and return the request id and outcome (an answer or an error) of each query that finished."""


class SessionEngine(Engine, Protocol):
    """An engine that can also serve `batchrun.Engine`, `ask` and `tune`, which run it in their own process."""

    @property
    def renderer(self) -> "Renderer":
        """The renderer that turns queries into tokenised prompts."""

    def written_so_far(self, request_id: int, /) -> "Generation | None":
        """Return a request's unfinished generation, or None if none is available."""

    def drop_all(self) -> None:
        """Forget the queries that have not been answered."""
