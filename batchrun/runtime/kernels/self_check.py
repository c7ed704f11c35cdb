"""Runs one operation of a set of kernels beside its plain twin, on the same device and at the model's head shape."""

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor

from batchrun.core.errors import one_line
from batchrun.core.settings.table import Settings
from batchrun.runtime.config import DecoderConfig, DeltaShape, ExpertShape
from batchrun.runtime.kernels.delta import History
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.filters import filters_of
from batchrun.runtime.kernels.plain import NO_WINDOW, HeadNorms, Linear, Placement, PlainKernels, Weight
from batchrun.runtime.kernels.quantised import FP8, Quantised
from batchrun.runtime.kernels.streams import seeded
from batchrun.runtime.scheduling.step import Segment, Span, Step
from batchrun.runtime.transfers import launching_on

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 1e-2}
_SPREAD_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.02}
# Where no model gives a shape: that of a small hybrid, which uses every kernel.
TYPICAL = DecoderConfig(
    family="typical",
    vocab_size=50_001,
    num_layers=1,
    max_length=1,
    windows={},
    hidden_size=1024,
    intermediate_size=3072,
    num_heads=16,
    num_kv_heads=8,
    head_dim=128,
    delta=DeltaShape(4, 8, 128, 128, 4),
    experts=ExpertShape(8, 2, 512, frozenset()),
    is_quantised=True,
    norm_epsilon=1e-6,
    rope_frequencies=(),
    head_norms=True,
)
_WIDE = torch.float32
_SLOTS = 720
# A prefix of 600 tokens with two branches, in slots that are out of order: a prefill step, then a decode step.
_STEPS = [
    Step(
        positions=np.r_[570:600, 600:609, 620],
        slots=np.r_[670:700, 50:59, 23],
        segments=np.array(
            [Segment(0, 30, 40, 100, 0, 600), Segment(30, 39, 39, 50, 600, 9), Segment(39, 40, 40, 3, 600, 21)]
        ),
    ),
    Step(
        positions=np.array([609, 621]),
        slots=np.array([59, 24]),
        segments=np.array([Segment(0, 0, 2, 100, 0, 600), Segment(0, 1, 1, 50, 600, 10), Segment(1, 2, 2, 3, 600, 22)]),
    ),
]
# A new prefix with two branches, beside a sequence that decodes.
_SPANS = np.array([Span(0, 70, -1, 3), Span(70, 79, 3, -1, 0), Span(79, 80, 3, 1, 0), Span(80, 81, 2, 2)])
_ROWS = 81

Results = Iterator[Tensor]


class _Exercises:
    """One method for each operation of the kernels, under the same name."""

    def __init__(self, kernels: PlainKernels, config: DecoderConfig) -> None:
        self._kernels, self._config = kernels, config
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._kernels.device, dtype or self._kernels.dtype)

    def gate(self) -> Results:  # Before the products, which may call it.
        yield self._kernels.gate(self._random(19, 2 * self._config.intermediate_size))

    def linear(self) -> Results:
        return self._products(self._kernels.linear)

    def wide_linear(self) -> Results:
        weight, bias = self._random(11, 200, dtype=_WIDE) / 32, self._random(11, dtype=_WIDE)
        yield self._kernels.wide_linear(weight, bias)(self._random(19, 200, dtype=_WIDE))

    def quantised_linear(self) -> Results:
        if self._config.is_quantised:
            for rows, bits, kind, groups in ((5, 4, torch.int8, 6), (107, 8, torch.int8, 1), (5, 8, FP8, 3)):
                weight = self._quantised(80, 192, bits, kind, groups)
                yield self._kernels.quantised_linear(weight, self._random(80), rows > 5)(self._random(rows, 192))

    def _quantised(self, width: int, depth: int, bits: int, kind: torch.dtype, groups: int) -> Quantised:
        values = (2 * self._random(width, depth, dtype=_WIDE)).clamp(-8, 7).to(kind)
        scales, offsets = self._random(2, width, groups, dtype=_WIDE) / 64
        return Quantised.of(values, bits, scales, offsets if bits == 4 else None, depth // groups)

    def dynamic_int8_linear(self) -> Results:
        return self._products(lambda weight, *rest: self._kernels.dynamic_int8_linear(DynamicInt8.of(weight), *rest))

    def experts(self) -> Results:
        if not self._config.experts:
            return
        makers: list[Callable[[int, int], Weight]] = [lambda *shape: self._random(*shape) / 12]
        makers += [lambda width, depth: self._quantised(width, depth, 4, torch.int8, 2)] * self._config.is_quantised
        for make, rows in product(makers, (3, 107)):
            shares, chosen = self._random(rows, 5, dtype=_WIDE).softmax(1).topk(2)
            mix = self._kernels.experts([(make(128, 128), make(128, 64)) for _ in range(5)])
            yield mix(self._random(rows, 128), chosen, shares)

    def _products(self, linear: Callable[[Tensor, Tensor, bool], Linear]) -> Results:
        stored = {self._kernels.dtype, torch.bfloat16} if self._kernels.dtype == _WIDE else {self._kernels.dtype}
        for dtype, (rows, is_gated) in product(sorted(stored, key=str), ((5, False), (107, True))):
            weight, bias = self._random(80, 200, dtype=dtype) / 32, self._random(80)
            yield linear(weight, bias, is_gated)(self._random(rows, 200))

    def add_and_norm(self) -> Results:
        size = self._config.hidden_size
        residual, weight = self._random(19, size, dtype=_WIDE), self._random(size, dtype=_WIDE)
        yield self._kernels.add_and_norm(residual, self._random(19, size), weight, 1e-5)
        yield residual

    def rotate_and_store(self) -> Results:
        config, random, slots = self._config, self._random, _STEPS[0].slots
        dim = config.head_dim
        cache, angles = random(2, config.num_kv_heads, _SLOTS, dim), random(len(slots), dim // 2, dtype=_WIDE)
        placement = Placement(self._kernels.tables.upload(slots), angles.cos(), angles.sin())
        norms = HeadNorms(random(dim, dtype=_WIDE), random(dim, dtype=_WIDE), 1e-5) if config.head_norms else None
        qkv = random(len(slots), (config.num_heads + 2 * config.num_kv_heads) * dim)
        yield self._kernels.rotate_and_store(qkv, cache, placement, norms)
        yield cache

    def plan_attention(self) -> Results:
        config = self._config
        cache = self._random(2, config.num_kv_heads, _SLOTS, config.head_dim)
        for step in _STEPS:
            for window in (NO_WINDOW, 37):
                queries = 2 * self._random(len(step.slots), config.num_heads, config.head_dim)
                yield self._kernels.plan_attention(step, window)(queries, cache)

    def convolve(self) -> Results:
        if shape := self._config.delta:
            size, channels = shape.kernel_size, shape.channels
            history = History(_SPANS, size, self._kernels.tables)
            table = history.advance(self._random(_ROWS, channels), self._random(4, size - 1, channels))
            yield self._kernels.convolve(table, history.taps, self._random(size, channels, dtype=_WIDE))

    def plan_delta_rule(self) -> Results:
        if shape := self._config.delta:
            states = self._random(4, shape.value_heads, shape.key_dim, shape.value_dim, dtype=_WIDE)
            decay, strength = self._random(2, _ROWS, shape.value_heads, dtype=_WIDE)
            inputs = self._random(_ROWS, shape.channels, dtype=_WIDE), -decay.abs() / 20, strength.sigmoid()
            yield self._kernels.plan_delta_rule(_SPANS, shape)(*inputs, states) * shape.key_dim**0.5
            yield states

    def norm_and_gate(self) -> Results:
        if shape := self._config.delta:
            values = self._random(19, shape.value_heads, shape.value_dim, dtype=_WIDE)
            yield self._kernels.norm_and_gate(values, self._random(19, values[0].numel()), values[0, 0], 1e-6)

    def sampling_weights(self) -> Results:
        settings = [Settings(temperature=0.7, top_p=0.8), Settings(temperature=2.0, top_k=9, min_p=0.3)]
        logits = 3 * self._random(2, self._config.vocab_size, dtype=_WIDE)
        yield self._kernels.sampling_weights(logits.round().to(self._kernels.dtype), filters_of(settings))

    def random_bits(self) -> Results:
        bits = self._kernels.random_bits(np.stack([seeded(key) for key in "123"]), 300)
        yield torch.stack([bits >> shift & 1 for shift in range(0, 52, 3)])


OPERATIONS = [name for name in vars(_Exercises) if not name.startswith("_")]
SAMPLING = ["sampling_weights", "random_bits"]


def is_within_rounding(got: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """For what a whole network gives in two ways. Every row must be."""
    return bool(((got - expected).std(-1) <= _SPREAD_TOLERANCE[dtype] * expected.std(-1)).all())


def fault_of(kernels: PlainKernels, operation: str, config: DecoderConfig) -> str | None:
    """What is wrong with the operation, if anything."""

    def results(each: PlainKernels) -> Results:
        exercise: Callable[[], Results] = getattr(_Exercises(each, config), operation)
        return exercise()

    tolerance = TOLERANCE[kernels.dtype]
    try:
        with launching_on(kernels.device):
            twins = zip(results(kernels), results(kernels.twin()), strict=True)
            for got, expected in twins:
                if got.shape != expected.shape or not got.float().allclose(expected.float(), tolerance, tolerance):
                    return "it disagreed with its plain twin in the start-up check"
    except Exception as error:  # Triton's compiler has exceptions of its own.
        return one_line(error)
    return None
