"""Replays small steps, which decoding is made of, from CUDA graphs: their launches cost more than their work."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from batchrun.runtime import marks
from batchrun.runtime.kernels.self_check import is_within_rounding
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Cache, Network
from batchrun.runtime.scheduler import Scheduler
from batchrun.runtime.step import Span, Step
from batchrun.runtime.transfers import DoesNotFit

BUCKETS = (8, 16, 32, 64, 128, 256, 512, 768, 1024)

Work = Callable[[], Tensor]
Capture = Callable[[Work], Work]  # Gives a function that does the same launches again, on the same tensors.


def may_use_graphs(network: Network) -> bool:
    return isinstance(network, Decoder) and network.kernels.can_be_captured and len(network.devices) == 1


def cuda_capture() -> Capture:
    pool = torch.cuda.graph_pool_handle()

    def capture(work: Work) -> Work:
        work()  # Compiles kernels and sets up libraries, which a capture may not do.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


class _Graph(NamedTuple):
    tables: list[Tensor]
    inputs: Tensor
    replay: Work


class Graphs:
    """A step is padded to its bucket with rows that attend to nothing, and write to a spare slot and state."""

    def __init__(
        self, decoder: Decoder, cache: Cache, spare: tuple[int, int], most_rows: int, capture: Capture
    ) -> None:
        self._decoder, self._cache = decoder, cache
        self._spare_slot, self._spare_state = spare
        self._token = marks.ADAPTED if decoder.has_adapter else 0
        self._buckets = BUCKETS[: 1 + sum(size < most_rows for size in BUCKETS)]
        self.num_replays = 0
        # The largest first, so that the others fit in the memory that it has taken.
        self._graphs = {
            (stage, size): self._captured(stage, size, capture)
            for size in reversed(self._buckets)
            for stage in range(len(decoder.stage_bounds) - 1)
        }

    def forward(self, step: Step, cache: Cache) -> Tensor:
        """As the decoder's, which runs any step that no graph fits."""
        decoder, rows = self._decoder, len(step.slots)
        size = next((size for size in self._buckets if size >= rows), None)
        if size is None or cache is not self._cache or (decoder.state_bytes and len(step.spans) < rows):
            return decoder.forward(step, cache)
        graph = self._graphs[step.stage, size]
        try:
            with decoder.kernels.tables.fixed(graph.tables):
                decoder.plan(self._padded(step, size))
        except DoesNotFit:
            return decoder.forward(step, cache)
        graph.inputs[:rows] = decoder.inputs(step, cache)
        graph.inputs[rows:].zero_()
        self.num_replays += 1
        return graph.replay()[: len(step.logit_rows)].clone()  # The next replay of any graph may overwrite it.

    def check(self) -> None:
        """Raises ValueError unless a replayed decode step gives what a launched one does. It overwrites the cache."""
        launched, replayed = (self._decoded_rows(each).float() for each in (self._decoder.forward, self.forward))
        if not is_within_rounding(replayed, launched, self._decoder.kernels.dtype):
            raise ValueError("a replayed step disagreed with a launched one in the start-up check")

    def _decoded_rows(self, forward: Callable[[Step, Cache], Tensor]) -> Tensor:
        scheduler: Scheduler[None] = Scheduler(self._spare_slot, 64, 3, True, min(self._spare_state, 4))
        start = self._decoder.config.vocab_size // 3 | self._token
        for ending in ([1], [2, 3], [4, 5, 6]):
            scheduler.add(None, [start + token for token in (7, 8, 9, *ending)], 2)
        step, ready = scheduler.schedule()
        self._decoder.forward(step, self._cache)
        for sequence in ready:
            scheduler.extend(sequence, start)
        return forward(scheduler.schedule()[0], self._cache)

    def _captured(self, stage: int, size: int, capture: Capture) -> _Graph:
        decoder, tables = self._decoder, list[Tensor]()
        with decoder.kernels.tables.fixed(tables):
            plan = decoder.plan(self._padded(Step(stage=stage), size))
        inputs = torch.zeros((size, decoder.config.hidden_size), device=decoder.kernels.device)
        return _Graph(tables, inputs, capture(lambda: decoder.run(plan, inputs, self._cache)))

    def _padded(self, step: Step, size: int) -> Step:
        missing, spare, spans = size - len(step.slots), self._spare_state, step.spans
        if self._decoder.state_bytes:  # Every row stores a state, so that the tables' shapes never vary.
            spans = [span._replace(target=spare) if span.target < 0 else span for span in spans]
            spans += [Span(row, row + 1, spare, spare) for row in range(size - missing, size)]
        return replace(
            step,
            token_ids=step.token_ids + [self._token] * missing,
            positions=step.positions + [0] * missing,
            slots=step.slots + [self._spare_slot] * missing,
            spans=spans,
            logit_rows=step.logit_rows + [0] * (size - len(step.logit_rows)),
        )
