"""The messages between a worker and the job's main process, in the order in which they are first sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

from batchrun.core.errors import JobError
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch, query_from
from batchrun.core.requests import Outcome, Query
from batchrun.io.identity import Facts
from batchrun.runtime.load_config import LoadConfig


@dataclass(frozen=True)
class Hello:
    """The worker has started and has inspected its devices."""

    native_precision: str  # The fastest precision that the devices support natively: "bf16", "fp16" or "fp32".


@dataclass(frozen=True)
class Load:
    """The job tells the worker which model to load."""

    load_config: LoadConfig
    memory_sharers: int  # The number of workers, including this one, that share the host's RAM. It is 1 on a GPU.


@dataclass(frozen=True)
class Ready:
    """The worker has loaded the model, and asks for its first batch."""

    numerics: Facts  # The device, the kernels and other details that can change floating-point results.
    notices: list[str]  # Messages to show to the user.


@dataclass(frozen=True)
class WorkBatch:
    """Requests for a worker, stored as parallel columns. A worker asks for each with `Ready` or a `Report`."""

    numbers: Sequence[int]  # These identify the requests in the worker's reports.
    # A request's id and question id form its key, which seeds its sampling. A lone prompt has no question id.
    ids: Sequence[str]
    question_ids: Sequence[str | None]
    templates: Sequence[Query]  # A template is a query with its document left out. Many requests may share one.
    documents: Sequence[str | None]

    @staticmethod
    def of_requests(numbers: Sequence[int], requests: RequestBatch) -> "WorkBatch":
        """Return the columns that a worker needs. Every request must hold a query, and not a parsing error."""
        templates = cast(Sequence[Query], requests.templates)
        return WorkBatch(numbers, requests.ids, requests.question_ids, templates, requests.documents)

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Sequence[int]) -> "WorkBatch":
        """Return the requests at these rows, in that order."""
        columns = [[column[row] for row in rows] for column in self._columns()]
        return WorkBatch(*columns)

    def slice(self, start: int, end: int) -> "WorkBatch":
        """Return the requests from row `start` up to, but not including, row `end`."""
        columns = [column[start:end] for column in self._columns()]
        return WorkBatch(*columns)

    @staticmethod
    def joined(batches: Sequence["WorkBatch"]) -> "WorkBatch":
        """Return the requests of all these batches, in order."""
        whole = WorkBatch([], [], [], [], [])
        for batch in batches:
            for column, values in zip(whole._columns(), batch._columns(), strict=True):
                column.extend(values)
        return whole

    def _columns(self) -> list[Any]:
        return [self.numbers, self.ids, self.question_ids, self.templates, self.documents]

    def submissions(self) -> Iterator[tuple[int, tuple[str, str | None], Query]]:
        """Yield the arguments of `Engine.submit` for each request: its number, its key and its query."""
        keys = zip(self.ids, self.question_ids, strict=True)
        queries = map(query_from, self.templates, self.documents)
        return zip(self.numbers, keys, queries, strict=True)


@dataclass(frozen=True)
class FollowUps:
    """Requests about documents that the worker has just read. It has not asked for them, and starts them at once."""

    work: WorkBatch


@dataclass(frozen=True)
class Report:
    """The worker has run one step of its engine."""

    numbers: Sequence[int]  # The numbers of the requests that finished in this step.
    outcomes: OutcomeBatch  # An answer or an error for each of those requests.
    wants_batch: bool
    notices: list[str]  # Messages to show to the user.

    @staticmethod
    def of_step(finished: list[tuple[int, Outcome]], wants_batch: bool, notices: list[str]) -> "Report":
        """Build a report from `finished`, the return value of `Engine.step`."""
        numbers = [number for number, _ in finished]
        outcomes = OutcomeBatch.of_outcomes([outcome for _, outcome in finished])
        return Report(numbers, outcomes, wants_batch, notices)


@dataclass(frozen=True)
class Failed:
    """The worker has stopped with an error that a replacement would hit too, so the job fails."""

    error: JobError


@dataclass(frozen=True)
class Crashed:
    """The worker has stopped with an unexpected exception. A replacement may succeed."""

    problem: str
