"""Runs an engine in this process, for requests that are in memory and results that are not stored.

`batchrun.Engine`, `batchrun ask` and the commands that train or tune use it. A job uses worker processes instead.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from batchrun.core.errors import Refusal, RowError
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.request_batch import RequestBatch
from batchrun.core.requests import Outcome, Query, Request
from batchrun.io.identity import Identity
from batchrun.io.result_batch import ResultBatch
from batchrun.io.schema import Row
from batchrun.jobs.job import Job
from batchrun.jobs.resume.model_identity import initial_model_identity, load_config_for
from batchrun.jobs.workers.devices import assign_for, usable_cores
from batchrun.manifests.formats.jsonl import decode_line
from batchrun.manifests.parser import RecordParser
from batchrun.manifests.record import Source
from batchrun.runtime.device.hardware import native_precision
from batchrun.runtime.engines import spec_of
from batchrun.runtime.engines.interface import SessionEngine
from batchrun.runtime.engines.loading import load_named_engine
from batchrun.runtime.load_config import LoadConfig


class Session:
    """Loads a job's model once, and answers any number of requests with it."""

    def __init__(
        self,
        job: Job,
        notify: Callable[[str], None],
        load_config: LoadConfig | None = None,
        keeps_documents: bool = False,
    ) -> None:
        """Load the model. With `keeps_documents`, documents stay in the KV cache for questions in later calls."""
        if not spec_of(job.engine).serves_sessions:
            raise Refusal(f"--engine {job.engine.engine} can only run a manifest; leave the flag out")
        self.job = job
        self._notify = notify
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        devices = devices_of_first_worker(job)
        load_config = load_config or load_config_for(job, folder=None)
        facts = initial_model_identity(load_config, job.fixed_precision)
        precision = facts["precision"] or load_config.checkpoint.precision_on(native_precision(devices))
        facts["precision"] = precision
        load_config = replace(load_config, precision=precision, date=facts.get("date"), keeps_documents=keeps_documents)
        self.engine = load_named_engine(load_config, devices, notify)
        self.identity = Identity(facts, self.engine.numerics)

    def requests(self, records: Iterable[Mapping[str, Any]], job: Job | None = None) -> Iterator[Request]:
        """Parse records into requests as if they came from a manifest. `job` overrides the session's own job."""
        parser = RecordParser((job or self.job).reading, self._notify, needs_ids=False)
        source = Source(name="requests", unit="item", folder=Path.cwd())
        for position, record in enumerate(records, 1):
            if not isinstance(record, Mapping):
                raise Refusal(f"request {position} is a {type(record).__name__}; give a dict like {{'prompt': 'Hi'}}")
            line = position  # Error messages cite a line number. A list has none, so use the item's position.
            yield from parser.parse(source, line, position, _json_round_trip(record)).requests

    def answer(self, requests: list[Request], after_step: Callable[[], None] = lambda: None) -> list[Row]:
        """Return, in order, the rows that a job would store for these requests."""
        if not requests:
            return []
        results = ResultBatch(
            requests=RequestBatch.of_requests(requests),
            outcomes=OutcomeBatch.of_outcomes(self.outcomes(requests, after_step)),
            fingerprints=[self.identity.fingerprint] * len(requests),
            row_versions=[1] * len(requests),
        )
        columns = results.columns()
        values_by_row = zip(*columns.values(), strict=True)
        return [dict(zip(columns, values, strict=True)) for values in values_by_row]

    def outcomes(self, requests: list[Request], after_step: Callable[[], None] = lambda: None) -> list[Outcome]:
        """Return each request's answer or error, in order. `after_step` is called after every step of the engine."""
        keys = [(request.id, request.question_id) for request in requests]
        return answer_queries(self.engine, [request.query for request in requests], keys, lambda _: after_step())


def answer_queries(
    engine: SessionEngine,
    queries: Sequence[Query | RowError],
    keys: Sequence[tuple[str, str | None]] = (),
    after_step: Callable[[list[tuple[int, Outcome]]], None] = lambda finished: None,
) -> list[Outcome]:
    """Return each query's outcome, in order. `keys` seed any sampling, and `after_step` gets each step's outcomes."""
    outcomes: dict[int, Outcome] = {}
    try:
        for number, query in enumerate(queries):
            if isinstance(query, RowError):
                outcomes[number] = query
            else:  # The list index is the engine's id for the query.
                engine.submit(number, keys[number] if keys else ("", None), query)
            # Step the engine while it has enough queries waiting. After the last query, step it until it is idle.
            is_last = number == len(queries) - 1
            while not engine.is_idle and (is_last or not engine.wants_more):
                finished = engine.step()
                outcomes.update(finished)
                after_step(finished)
    except BaseException:
        # Even after Ctrl-C, drop the unfinished queries, or their answers would be returned by the next call.
        engine.drop_all()
        raise
    return [outcomes[number] for number in range(len(queries))]


def _json_round_trip(record: Mapping[str, Any]) -> Any:
    """Pass a record through JSON, so that tuples and NumPy values become the types that a manifest would give."""
    try:
        return decode_line(msgspec.json.encode(record, enc_hook=_as_plain_value))
    except (TypeError, ValueError, RecursionError) as error:
        raise Refusal(f"a request cannot be written as JSON: {error}") from error


def _as_plain_value(value: Any) -> Any:
    """Convert a value that msgspec cannot encode, such as a NumPy array, to one that it can."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


def devices_of_first_worker(job: Job) -> list[torch.device]:
    """Return the devices that the job's first worker process would get. A session uses the same ones."""
    can_use_gpus = job.devices != "cpu" and torch.cuda.is_available()
    num_gpus = torch.cuda.device_count() if can_use_gpus else 0
    (assignment,) = assign_for(job, gpus=[str(number) for number in range(num_gpus)], workers=1, cores=1)
    if assignment.gpu:
        return [torch.device("cuda", int(number)) for number in assignment.gpu.split(",")]
    return [torch.device("cpu")] * assignment.cpu_ranks  # vLLM can split a model among several CPU processes.
