"""Speeds up small steps, such as those of decoding, where launching the kernels costs more than running them.

A step is one forward pass, with one row for each token. A CUDA graph records its kernel launches for a fixed number of
rows, called the graph's size, and replays them in one call. The engine uses `Graphs.forward` in place of the decoder's
own. An "eager" step is one that runs without a graph.
"""

import contextlib
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.runtime.config import Feature
from batchrun.runtime.kernels.merge import max_partials_in_graph
from batchrun.runtime.kernels.self_check import is_within_rounding
from batchrun.runtime.models.decoder import Decoder, decoder_supporting
from batchrun.runtime.models.network import KVCache, Network
from batchrun.runtime.models.workspace import row_bytes
from batchrun.runtime.prompts import marks
from batchrun.runtime.scheduling.layout import lay_out
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.step import Span, Step
from batchrun.runtime.scheduling.tree import RadixNode
from batchrun.runtime.transfers import DoesNotFit, launching_on

_MIN_SIZE_GAP = 8  # The smallest graph size, and the smallest difference between two sizes.
_SIZES_PER_DOUBLING = 8
_MAX_ROWS = 2048
_DRIVER_BYTES_PER_GRAPH = 4 << 20  # An allowance for its recorded launches and its index tensors.
_CHECK_PREFIX_LENGTH = 3  # The number of tokens in the prefix that the start-up check's sequences share.
_CHECK_TOKEN_STRIDE = 7  # Spreads the start-up check's tokens over the vocabulary.
# Columns of `Step.spans`.
_ROW_START = Span._fields.index("row_start")
_ROW_END = Span._fields.index("row_end")
_TARGET = Span._fields.index("target")

Work = Callable[[], Tensor]  # Launches some kernels, and returns their output.
Capture = Callable[[Work], Work]  # Records the launches, and returns a function that repeats them on the same tensors.


def graph_sizes(max_rows: int) -> list[int]:
    """Return the numbers of rows to capture graphs for.

    The sizes go 8, 16, ... 128, then 144, 160, ... 256, then 288, 320 and so on. So padding a step to the next size
    adds fewer than 8 rows, or less than an eighth of its rows.
    """
    sizes = [_MIN_SIZE_GAP]
    while sizes[-1] < min(max_rows, _MAX_ROWS):
        power_of_two = 1 << (sizes[-1].bit_length() - 1)  # The last size, rounded down to a power of two.
        gap = max(power_of_two // _SIZES_PER_DOUBLING, _MIN_SIZE_GAP)
        sizes.append(sizes[-1] + gap)
    return sizes


def _max_rows(decoder: Decoder, step_tokens: int, max_batch: int) -> int:
    # With a full batch, most steps also hold new prompts that replace finished generations, so allow twice as many
    # rows. Graphs cannot run prompts through recurrent layers, so such a model needs no extra rows.
    return min(max_batch if decoder.state_bytes else 2 * max_batch, step_tokens)


def graph_bytes(network: Network, step_tokens: int, max_batch: int) -> int:
    """Estimate the memory that the graphs hold for good. They share their workspace, but each has its own output."""
    decoder = decoder_supporting(network, Feature.CUDA_GRAPHS)
    if decoder is None or not may_use_graphs(network):
        return 0
    config = decoder.config
    dtype = decoder.kernels.dtype
    sizes = graph_sizes(_max_rows(decoder, step_tokens, max_batch))
    partials_per_row = math.ceil(max_partials_in_graph(sizes[-1]) / sizes[-1])
    workspace_bytes = sizes[-1] * row_bytes(config, dtype, partials_per_row)
    output_bytes = sum(sizes) * config.hidden_size * dtype.itemsize
    num_stages = len(decoder.stage_bounds) - 1
    return workspace_bytes + num_stages * (output_bytes + len(sizes) * _DRIVER_BYTES_PER_GRAPH)


def may_use_graphs(network: Network) -> bool:
    decoder = decoder_supporting(network, Feature.CUDA_GRAPHS)
    return decoder is not None and decoder.kernels.can_be_captured and len(decoder.devices) == 1


def cuda_capture(device: torch.device) -> Capture:
    """Return a function that captures work as a CUDA graph. All its graphs share one pool of memory."""
    pool = torch.cuda.graph_pool_handle()
    # Use our own stream, since PyTorch's default one belongs to whichever device was current at the first capture.
    stream = torch.cuda.Stream(device)

    def capture(work: Work) -> Work:
        # If a capture fails, PyTorch leaves our stream current. The outer context then puts back the earlier one.
        with launching_on(device), torch.cuda.stream(torch.cuda.current_stream(device)):
            work()  # Warm up first: compiling kernels and setting up libraries is not allowed during capture.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


class _Graph(NamedTuple):
    """A captured step, with the buffers that are filled before each replay."""

    tables: list[Tensor]  # The index tensors that describe the step to the kernels, such as positions and cache slots.
    inputs: Tensor  # [rows, the decoder's input_size]
    replay: Work


class Graphs:
    """Holds a CUDA graph for each combination of stage and size.

    A stage is a range of layers. A model has two stages if it has an early exit, and otherwise one.
    A step is padded to a graph's size with rows that attend to nothing. They write to a spare KV cache slot and a spare
    recurrent state, which lie just past the ones that the scheduler hands out.
    """

    def __init__(self, decoder: Decoder, cache: KVCache, scheduler: Scheduler[Any], capture: Capture) -> None:
        """Capture the graphs, and check each against an eager step. The check overwrites the cache.

        Raise ValueError if no size passes the check.
        """
        self._decoder = decoder
        self._cache = cache
        self._spare_slot = scheduler.cache.slots.capacity
        self._spare_state = scheduler.cache.states.capacity
        # This bit in a token id means that the token is computed with the LoRA adapter.
        self._adapter_mark = marks.ADAPTED if decoder.has_adapter else 0
        self._stages = range(len(decoder.stage_bounds) - 1)
        self._is_recurrent = decoder.state_bytes > 0  # Whether some of its layers keep a recurrent state.
        self.num_replays = 0
        num_slots = scheduler.cache.slots.capacity
        if num_slots <= _CHECK_PREFIX_LENGTH:
            raise ValueError("the cache is too small to check the graphs")

        self.sizes = graph_sizes(min(_max_rows(decoder, scheduler.step_tokens, scheduler.max_batch), num_slots))
        # All graphs read their inputs from one buffer, since only one runs at a time.
        self._inputs = torch.zeros((self.sizes[-1], decoder.input_size), device=decoder.kernels.device)
        self._graphs: dict[tuple[int, int], _Graph] = {}
        for size in reversed(self.sizes):  # Capture the largest first, so that the others can reuse its memory.
            for stage in self._stages:
                self._graphs[stage, size] = self._capture(stage, size, capture)

        self.failed_sizes = self._find_failing_sizes()
        self.sizes = [size for size in self.sizes if size not in self.failed_sizes]
        if not self.sizes:
            raise ValueError("a replayed step disagreed with an eager one in the start-up check")

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        """Run the step by replaying a graph, or fall back to `Decoder.forward` if no graph fits it."""
        num_rows = len(step.slots)
        # A span is a run of consecutive tokens of one sequence. A recurrent model's graphs need one token per span.
        has_long_spans = self._is_recurrent and len(step.spans) < num_rows
        uses_captured_cache = cache is self._cache
        if num_rows <= self.sizes[-1] and uses_captured_cache and not has_long_spans:
            smallest_fitting_size = self.sizes[bisect_left(self.sizes, num_rows)]
            with contextlib.suppress(DoesNotFit):  # The step's index tensors may be too large for the buffers.
                return self._replay(step, smallest_fitting_size)
        return self._decoder.forward(step, cache)

    def _replay(self, step: Step, size: int) -> Tensor:
        decoder = self._decoder
        graph = self._graphs[step.stage, size]
        num_rows = len(step.slots)
        with decoder.kernels.tables.fixed(graph.tables):
            decoder.plan(self._padded(step, size))  # Inside `fixed`, this uploads into the graph's index tensors.
        graph.inputs[:num_rows] = decoder.inputs(step, self._cache)
        graph.inputs[num_rows:].zero_()
        self.num_replays += 1
        padded_output = graph.replay()
        return padded_output[: len(step.logit_rows)].clone()  # The next replay of any graph may overwrite it.

    def _find_failing_sizes(self) -> list[int]:
        """Return the sizes whose graphs disagree with eager steps, when both continue the same short prefix."""
        decoder = self._decoder
        # Each size is checked on different tokens, starting at index `size`, so twice the largest size is enough.
        token_ids = np.arange(2 * self.sizes[-1]) * _CHECK_TOKEN_STRIDE % decoder.config.vocab_size
        tokens = (token_ids | self._adapter_mark).tolist()
        root = RadixNode(parent=None, position=0, tokens=[], size=0)
        has_recurrent_states = self._spare_state > 0
        state = 0 if has_recurrent_states else None
        prefix_tokens = tokens[1 : 1 + _CHECK_PREFIX_LENGTH]
        prefix = RadixNode(root, position=0, tokens=prefix_tokens, size=_CHECK_PREFIX_LENGTH, slot=0, state=state)
        for stage in self._stages:
            # `read` lists the nodes whose logits are wanted.
            step = lay_out(counts={prefix: _CHECK_PREFIX_LENGTH}, read={}, stage=stage)
            decoder.forward(step, self._cache)
        return [size for size in self.sizes if not self._agrees(size, prefix, tokens[size:])]

    def _agrees(self, size: int, prefix: RadixNode, tokens: list[int]) -> bool:
        """Return whether the graphs of this size give the same output as eager steps, up to rounding.

        The test step continues `prefix` with a different token in each row, and leaves one row for padding.
        """
        num_branches = size - 1
        slots = range(_CHECK_PREFIX_LENGTH, min(_CHECK_PREFIX_LENGTH + num_branches, self._spare_slot))
        # A draft child is a temporary node of one token, which the tree does not keep.
        children = [prefix.draft_child(token, slot) for token, slot in zip(tokens, slots, strict=False)]
        branches = dict.fromkeys(children, 1)  # `lay_out` takes each node's number of tokens.
        for stage in self._stages:
            step = lay_out(counts=branches, read=branches, stage=stage)
            replayed = self._replay(step, size).float()
            eager = self._decoder.forward(step, self._cache).float()
            if not is_within_rounding(replayed, eager, self._decoder.kernels.dtype):
                return False
        return True

    def _capture(self, stage: int, size: int, capture: Capture) -> _Graph:
        decoder = self._decoder
        tables: list[Tensor] = []
        with decoder.kernels.tables.fixed(tables):  # Given an empty list, `fixed` allocates the buffers into it.
            plan = decoder.plan(self._padded(Step(stage=stage), size))
        inputs = self._inputs[:size]
        replay = capture(lambda: decoder.run(plan, inputs, self._cache))
        return _Graph(tables, inputs, replay)

    def _padded(self, step: Step, size: int) -> Step:
        """Return the step with rows of padding, up to `size` rows."""
        spans = step.spans
        if self._is_recurrent:
            # Give every row its own span, which reads the recurrent state `source` and writes the state `target`. A
            # span without a target (a negative one) writes the spare state, so that every step has the same shapes.
            spare = self._spare_state
            spans = _pad_rows(size, spans, Span(row_start=0, row_end=0, source=spare, target=spare))
            spans[:, _ROW_START] = np.arange(size)
            spans[:, _ROW_END] = np.arange(size) + 1
            spans[spans[:, _TARGET] < 0, _TARGET] = spare
        padding_token = self._adapter_mark  # This is token 0, with the adapter's bit if there is an adapter.
        return replace(
            step,
            token_ids=_pad_rows(size, step.token_ids, padding_token),
            positions=_pad_rows(size, step.positions, 0),
            slots=_pad_rows(size, step.slots, self._spare_slot),
            spans=spans,
            logit_rows=_pad_rows(size, step.logit_rows, 0),
        )


def _pad_rows(size: int, values: np.ndarray, padding: Any) -> np.ndarray:
    """Return a copy of `values`, extended to `size` rows by repeating `padding`."""
    padding_shape = (size - len(values), *values.shape[1:])
    return np.concatenate([values, np.full(padding_shape, padding)])
