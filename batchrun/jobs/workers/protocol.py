"""The messages between a worker and its job, in the order in which they are first sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from batchrun.core.errors import JobError
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch, query_from
from batchrun.core.requests import Outcome, Query
from batchrun.io.identity import Facts
from batchrun.runtime.load_config import LoadConfig


@dataclass(frozen=True)
class Hello:
    """The worker has started, and has seen its devices."""

    native_precision: str


@dataclass(frozen=True)
class Load:
    """The job tells the worker which model to load."""

    load_config: LoadConfig
    memory_sharers: int  # The number of workers that share this one's memory.


@dataclass(frozen=True)
class Ready:
    """The worker has loaded the model, and asks for its first batch."""

    numerics: Facts
    notices: list[str]


@dataclass(frozen=True)
class WorkBatch:
    """Requests for a worker, as columns like those of a RequestBatch. It takes one each time that it has asked."""

    numbers: Sequence[int]  # They name the requests in the worker's reports.
    ids: Sequence[str]
    question_ids: Sequence[str | None]
    templates: Sequence[Query]
    documents: Sequence[str | None]

    @staticmethod
    def of_requests(numbers: Sequence[int], requests: RequestBatch) -> "WorkBatch":
        """Return what a worker needs of these requests, none of which may be bad."""
        templates = cast(Sequence[Query], requests.templates)
        return WorkBatch(numbers, requests.ids, requests.question_ids, templates, requests.documents)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Sequence[int]) -> "WorkBatch":
        """Return the requests at these rows, in that order."""
        return WorkBatch(*(list(map(column.__getitem__, rows)) for column in vars(self).values()))

    def slice(self, start: int, end: int) -> "WorkBatch":
        """Return the requests from row `start` up to row `end`."""
        return WorkBatch(*(column[start:end] for column in vars(self).values()))

    @staticmethod
    def joined(batches: Sequence["WorkBatch"]) -> "WorkBatch":
        """Return the requests of all these batches, in order."""
        whole = WorkBatch([], [], [], [], [])
        for batch in batches:
            for column, values in zip(vars(whole).values(), vars(batch).values(), strict=True):
                column.extend(values)
        return whole

    def submissions(self) -> Iterator[tuple[int, tuple[str, str | None], Query]]:
        """Yield the arguments of `Engine.submit` for each request: its number, its key and its query."""
        keys = zip(self.ids, self.question_ids, strict=True)
        queries = map(query_from, self.templates, self.documents)
        return zip(self.numbers, keys, queries, strict=True)


@dataclass(frozen=True)
class Report:
    """The worker has done a step."""

    numbers: Sequence[int]  # Of the requests that have ended.
    outcomes: OutcomeBatch
    wants_batch: bool
    notices: list[str]

    @staticmethod
    def of_step(finished: list[tuple[int, Outcome]], wants_batch: bool, notices: list[str]) -> "Report":
        """Return the report of what `Engine.step` returned."""
        numbers = [number for number, _ in finished]
        outcomes = OutcomeBatch.of_outcomes([outcome for _, outcome in finished])
        return Report(numbers, outcomes, wants_batch, notices)


@dataclass(frozen=True)
class Failed:
    """The worker gives up, for a reason that another worker would meet too."""

    error: JobError


@dataclass(frozen=True)
class Crashed:
    """The worker gives up, and another may do better."""

    problem: str
