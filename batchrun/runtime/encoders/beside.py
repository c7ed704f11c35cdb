"""Runs embedding models beside a language model, for a tuned task whose linear probes read embeddings.

A probe reads a hidden state of the language model, or an embedding, or both. Being linear, one that reads both is the
sum of two parts, and each model computes its own.
"""

from typing import Any

import msgspec
import numpy as np

from batchrun.core.errors import RowError
from batchrun.core.requests import Answer, Outcome, Query
from batchrun.runtime.engines.interface import SessionEngine
from batchrun.runtime.kinds import implementation_of
from batchrun.runtime.kinds.kind import Reading
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.sampling.generation import Generation


class EngineWithEncoders:
    """Passes each query to the engines that its probe needs. It implements `SessionEngine`."""

    def __init__(self, main: SessionEngine, encoders: dict[str, SessionEngine]) -> None:
        """Take the language model's engine, and the encoders' engines by the `encoder` field of a `Probe`."""
        self._main = main
        self._encoders = encoders
        self._engines = [*encoders.values(), main]
        # These two are keyed by request id, and hold only the queries that went to two engines.
        self._joined_queries: dict[int, Query] = {}
        self._first_outcomes: dict[int, Outcome] = {}

    @property
    def numerics(self) -> dict[str, Any]:
        numerics: dict[str, Any] = {}
        for engine in self._engines:
            numerics |= engine.numerics
        return numerics

    @property
    def is_idle(self) -> bool:
        return all(engine.is_idle for engine in self._engines)

    @property
    def wants_more(self) -> bool:
        return all(engine.wants_more for engine in self._engines)

    @property
    def renderer(self) -> Renderer:
        return self._main.renderer

    def written_so_far(self, request_id: int) -> Generation | None:
        return self._main.written_so_far(request_id)

    def drop_all(self) -> None:
        for engine in self._engines:
            engine.drop_all()
        self._joined_queries = {}
        self._first_outcomes = {}

    def submit(self, request_id: int, key: tuple[str, str | None], query: Query) -> None:
        if query.head is None or query.head.encoder is None:
            self._main.submit(request_id, key, query)
            return
        self._encoders[query.head.encoder].submit(request_id, key, query)
        if query.head.depths:
            self._joined_queries[request_id] = query
            self._main.submit(request_id, key, query)

    def step(self) -> list[tuple[int, Outcome]]:
        finished = []
        for engine in self._engines:
            for request_id, outcome in engine.step():
                if request_id not in self._joined_queries:
                    finished.append((request_id, outcome))
                elif request_id not in self._first_outcomes:
                    self._first_outcomes[request_id] = outcome
                else:
                    parts = [self._first_outcomes.pop(request_id), outcome]
                    finished.append((request_id, _joined(self._joined_queries.pop(request_id), parts)))
        return finished


def _joined(query: Query, parts: list[Outcome]) -> Outcome:
    """Return the answer whose logits are the sum of the two parts', or the error of a part that failed."""
    answers: list[Answer] = []
    for part in parts:
        if isinstance(part, RowError):
            return part
        answers.append(part)
    logits = np.sum([answer.logits or [] for answer in answers], axis=0).tolist()
    of_language_model = next(answer for answer in answers if answer.effort)  # An encoder's answer has no effort.
    return msgspec.structs.replace(of_language_model, **implementation_of(query).columns(query, [Reading(logits)]))
