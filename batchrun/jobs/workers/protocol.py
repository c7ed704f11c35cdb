"""The messages between a worker and its job, in the order of their first use."""

from dataclasses import dataclass

from batchrun.core.errors import JobError
from batchrun.core.requests import Outcome, Query
from batchrun.io.identity import Facts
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
