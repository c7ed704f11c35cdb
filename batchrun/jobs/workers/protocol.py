"""The messages between a job and its workers, in the order in which they are first sent."""

from dataclasses import dataclass

from batchrun.errors import JobError
from batchrun.io.identity import Facts
from batchrun.requests import Outcome, Query
from batchrun.runtime.load_config import LoadConfig

Work = tuple[int, tuple[str, str | None], Query]  # A request's number, key and query.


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
