"""An engine in this process, for requests that are in memory and results that are not stored."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Outcome, Request
from batchrun.io.identity import Identity
from batchrun.io.schema import Result, Row, result_columns
from batchrun.jobs.job import Job
from batchrun.jobs.resume.meaning import first_facts, load_config_for
from batchrun.jobs.workers.devices import assign_for, usable_cores
from batchrun.manifests.formats.jsonl import decode_line
from batchrun.manifests.parser import RecordParser
from batchrun.manifests.record import Source
from batchrun.runtime.device.hardware import native_precision
from batchrun.runtime.engines.loading import load_named_engine
from batchrun.runtime.load_config import LoadConfig


class Session:
    def __init__(
        self,
        job: Job,
        notify: Callable[[str], None],
        load_config: LoadConfig | None = None,
        keeps_documents: bool = False,
    ) -> None:
        self.job, self._notify = job, notify
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        devices, load_config = _devices(job), load_config or load_config_for(job, None)
        facts = first_facts(load_config, job.set_precision)
        facts["precision"] = precision = facts["precision"] or native_precision(devices)
        load_config = replace(load_config, precision=precision, date=facts.get("date"), keeps_documents=keeps_documents)
        self.engine = load_named_engine(load_config, devices, notify)
        self.identity = Identity(facts, self.engine.numerics)

    def requests(self, records: Iterable[Mapping[str, Any]], job: Job | None = None) -> Iterator[Request]:
        """With the settings of `job`, if it is given."""
        parser = RecordParser((job or self.job).reading, self._notify, needs_ids=False)
        source = Source("requests", "item", Path.cwd())
        for position, record in enumerate(records, 1):
            if not isinstance(record, Mapping):
                raise Refusal(f"request {position} is a {type(record).__name__}; give a dict like {{'prompt': 'Hi'}}")
            yield from parser.parse(source, position, position, _as_if_read(record)).requests

    def answer(self, requests: list[Request], after_step: Callable[[], None] = lambda: None) -> list[Row]:
        outcomes = zip(requests, self.outcomes(requests, after_step), strict=True)
        columns = result_columns([Result(*each, self.identity.fingerprint, 1) for each in outcomes]) if requests else {}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def outcomes(self, requests: list[Request], after_step: Callable[[], None] = lambda: None) -> list[Outcome]:
        """In the requests' order. A request's ticket in the engine is its place in the list."""
        engine, outcomes = self.engine, dict[int, Outcome]()
        try:
            for ticket, request in enumerate(requests):
                if isinstance(request.query, RowError):
                    outcomes[ticket] = request.query
                else:
                    engine.submit(ticket, (request.id, request.question_id), request.query)
                while not engine.is_idle and (ticket == len(requests) - 1 or not engine.wants_more):
                    outcomes.update(engine.step())
                    after_step()
        except BaseException:  # An interrupt, say. What is left must not turn up among a later call's answers.
            engine.drop_all()
            raise
        return [outcomes[at] for at in range(len(requests))]


def _as_if_read(record: Mapping[str, Any]) -> Any:
    """Through JSON, so that tuples and NumPy's values count as they would in a manifest, under the same limits."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else dict(value) if isinstance(value, Mapping) else str(value)

    try:
        return decode_line(msgspec.json.encode(record, enc_hook=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise Refusal(f"a request cannot be written as JSON: {error}") from error


def _devices(job: Job) -> list[torch.device]:
    """Those of a job's first worker."""
    count = torch.cuda.device_count() if job.devices != "cpu" and torch.cuda.is_available() else 0
    (assignment,) = assign_for(job, list(map(str, range(count))), 1, 1)
    return (
        [torch.device("cuda", int(each)) for each in assignment.gpu.split(",")]
        if assignment.gpu
        else [torch.device("cpu")] * assignment.cpu_ranks
    )
