"""Replays small steps, which decoding is made of, from CUDA graphs: their launches cost more than their work."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.kernels.self_check import is_within_rounding
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Cache, Network
from batchrun.runtime.prompts import marks
from batchrun.runtime.scheduling.layout import lay_out
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import Run
from batchrun.runtime.transfers import DoesNotFit, launching_on

_LEAST_GAP = 8
_MOST_ROWS = 2048
_CHECK_PREFIX = 3

Work = Callable[[], Tensor]
Capture = Callable[[Work], Work]  # Gives a function that does the same launches again, on the same tensors.


def graph_sizes(most_rows: int) -> list[int]:
    """Eight to each doubling. So a step gains fewer than 8 rows of padding, or less than an eighth."""
    sizes = [_LEAST_GAP]
    while sizes[-1] < min(most_rows, _MOST_ROWS):
        sizes.append(sizes[-1] + max(1 << sizes[-1].bit_length() >> 4, _LEAST_GAP))
    return sizes


def may_use_graphs(network: Network) -> bool:
    return isinstance(network, Decoder) and network.kernels.can_be_captured and len(network.devices) == 1


def cuda_capture(device: torch.device) -> Capture:
    # The stream that PyTorch would take belongs to whichever device was current at the first capture.
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(work: Work) -> Work:
        with launching_on(device):
            work()  # Compiles kernels and sets up libraries, which a capture may not do.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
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
    """A step is padded to a graph's size with rows that attend to nothing, and write to a spare slot and state.

    Every graph is compared with launched steps, which overwrites the cache. It raises ValueError if none agrees.
    """

    def __init__(self, decoder: Decoder, cache: Cache, scheduler: Scheduler[Any], capture: Capture) -> None:
        self._decoder, self._cache = decoder, cache
        self._spare_slot, self._spare_state = scheduler.cache.slots.capacity, scheduler.cache.states.capacity
        self._token = marks.ADAPTED if decoder.has_adapter else 0
        self._stages = range(len(decoder.stage_bounds) - 1)
        # At a full batch, most steps also hold the prompts that take the places of finished generations.
        most_rows = min(scheduler.max_batch * (1 if decoder.state_bytes else 2), scheduler.step_tokens)
        if self._spare_slot <= _CHECK_PREFIX:
            raise ValueError("the cache is too small to check them")
        self.sizes = graph_sizes(min(most_rows, self._spare_slot))
        self.num_replays = 0
        # The largest first, so that the others fit in the memory that it has taken.
        self._graphs = {
            (stage, size): self._captured(stage, size, capture) for size in self.sizes[::-1] for stage in self._stages
        }
        self.failed_sizes = self._check()
        self.sizes = [size for size in self.sizes if size not in self.failed_sizes]
        if not self.sizes:
            raise ValueError("a replayed step disagreed with a launched one in the start-up check")

    def forward(self, step: Step, cache: Cache) -> Tensor:
        """As the decoder's, which runs any step that no graph fits."""
        rows = len(step.slots)
        if (
            rows <= self.sizes[-1]
            and cache is self._cache
            and not (self._decoder.state_bytes and len(step.spans) < rows)
        ):
            with contextlib.suppress(DoesNotFit):
                return self._replayed(step, self.sizes[bisect_left(self.sizes, rows)])
        return self._decoder.forward(step, cache)

    def _replayed(self, step: Step, size: int) -> Tensor:
        decoder, graph, rows = self._decoder, self._graphs[step.stage, size], len(step.slots)
        with decoder.kernels.tables.fixed(graph.tables):
            decoder.plan(self._padded(step, size))
        graph.inputs[:rows] = decoder.inputs(step, self._cache)
        graph.inputs[rows:].zero_()
        self.num_replays += 1
        return graph.replay()[: len(step.logit_rows)].clone()  # The next replay of any graph may overwrite it.

    def _check(self) -> list[int]:
        """The sizes that fail. Each takes one-token branches of a prefix, all different, and one row of padding."""
        decoder, state = self._decoder, 0 if self._spare_state else None
        tokens = (np.arange(self.sizes[-1] * 2) * 7 % decoder.config.vocab_size | self._token).tolist()
        prefix = Run(Run(None, 0, [], 0), 0, tokens[1 : 1 + _CHECK_PREFIX], _CHECK_PREFIX, slot=0, state=state)
        for stage in self._stages:
            decoder.forward(lay_out({prefix: _CHECK_PREFIX}, {}, stage), self._cache)

        def agrees(size: int) -> bool:
            slots = range(_CHECK_PREFIX, min(_CHECK_PREFIX + size - 1, self._spare_slot))
            branches = {prefix.guess(token, slot): 1 for token, slot in zip(tokens[size:], slots, strict=False)}
            for step in (lay_out(branches, branches, stage) for stage in self._stages):
                replayed, launched = self._replayed(step, size).float(), decoder.forward(step, self._cache).float()
                if not is_within_rounding(replayed, launched, decoder.kernels.dtype):
                    return False
            return True

        return [size for size in self.sizes if not agrees(size)]

    def _captured(self, stage: int, size: int, capture: Capture) -> _Graph:
        decoder, tables = self._decoder, list[Tensor]()
        with decoder.kernels.tables.fixed(tables):
            plan = decoder.plan(self._padded(Step(stage=stage), size))
        inputs = torch.zeros((size, decoder.config.hidden_size), device=decoder.kernels.device)
        return _Graph(tables, inputs, capture(lambda: decoder.run(plan, inputs, self._cache)))

    def _padded(self, step: Step, size: int) -> Step:
        def filled(values: np.ndarray, padding: Any) -> np.ndarray:
            return np.concatenate([values, np.full((size - len(values), *values.shape[1:]), padding)])

        spans, spare = step.spans, self._spare_state
        if self._decoder.state_bytes:  # Every row stores a state, so that the tables' shapes never vary.
            spans = filled(spans, [0, 0, spare, spare, -1])
            spans[:, 0], spans[:, 1] = np.arange(size), np.arange(size) + 1
            spans[spans[:, 3] < 0, 3] = spare
        return replace(
            step,
            token_ids=filled(step.token_ids, self._token),
            positions=filled(step.positions, 0),
            slots=filled(step.slots, self._spare_slot),
            spans=spans,
            logit_rows=filled(step.logit_rows, 0),
        )
