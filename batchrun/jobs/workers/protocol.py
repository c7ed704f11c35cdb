"""What a worker needs of its engine, and the messages between it and its job, in the order of their first use."""

from dataclasses import dataclass
from typing import Protocol

from batchrun.core.errors import JobError
from batchrun.core.requests import Outcome, Query
from batchrun.io.identity import Facts
from batchrun.runtime.load_config import LoadConfig

Work = tuple[int, tuple[str, str | None], Query]  # A request's number, key and query.


class Engine(Protocol):
    @property
    def numerics(self) -> Facts: ...

    @property
    def is_idle(self) -> bool: ...

    @property
    def wants_more(self) -> bool: ...

    def submit(self, ticket: int, key: tuple[str, str | None], query: Query) -> None:
        """`key` seeds its random stream."""

    def step(self) -> list[tuple[int, Outcome]]:
        """Does a short piece of work. Returns what has ended, by ticket."""


@dataclass(frozen=True)
class Hello:
    native_precision: str


@dataclass(frozen=True)
class Load:
    load_config: LoadConfig
    memory_sharers: int


@dataclass(frozen=True)
class Ready:
    """Also asks for the first unit."""

    numerics: Facts
    notices: list[str]


@dataclass(frozen=True)
class Unit:
    """A worker gets one unit each time that it asks."""

    requests: list[Work]


@dataclass(frozen=True)
class Report:
    outcomes: list[tuple[int, Outcome]]
    wants_unit: bool
    notices: list[str]


@dataclass(frozen=True)
class Failed:
    """Another worker would fail too."""

    error: JobError


@dataclass(frozen=True)
class Crashed:
    """Another worker may do better."""

    problem: str
