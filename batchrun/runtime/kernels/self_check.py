"""Checks a fast kernel against its "plain twin": the same operation in `PlainKernels`, the PyTorch reference.

Both run on the same device and the same random inputs, with the model's own head counts and sizes. This happens at
every start-up, so that a kernel that is wrong on some CPU or GPU is never used there.
"""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from batchrun.core.errors import one_line
from batchrun.core.settings.table import Settings
from batchrun.runtime.config import DecoderConfig, DeltaShape, ExpertShape, Heads
from batchrun.runtime.kernels.delta import History
from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.filters import filters_of
from batchrun.runtime.kernels.greedy import Masks
from batchrun.runtime.kernels.plain import (
    NO_WINDOW,
    ExpertBiases,
    HeadNorms,
    LayerNorm,
    Linear,
    Placement,
    PlainKernels,
    Weight,
)
from batchrun.runtime.kernels.quantised import FP4, FP8, Quantised
from batchrun.runtime.kernels.streams import seeded
from batchrun.runtime.scheduling.step import Segment, Span, Step, bidirectional_step
from batchrun.runtime.transfers import launching_on

# How far one operation's results may differ, both absolutely and relatively.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 1e-2}
# How far a whole network's results may differ, as a fraction of their standard deviation.
_SPREAD_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.02}
# The configuration to check with when no model supplies one. It has attention, recurrent layers, experts and quantised
# weights, so that every kernel is exercised.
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
    delta=DeltaShape(key_heads=4, value_heads=8, key_dim=128, value_dim=128, kernel_size=4),
    experts=ExpertShape(count=8, chosen=2, size=512, layers=frozenset()),
    is_quantised=True,
    norm_epsilon=1e-6,
    rope_frequencies=(),
    head_norms=True,
    is_encoder=True,
)

# Most sizes are odd on purpose, so that the last tile or vector is only partly filled. Kernels take different code
# paths for few rows and for many, so both are checked.
_FEW_ROWS = 5
_SOME_ROWS = 19
_MANY_ROWS = 107
_SLIDING_WINDOW = 37

# These two forward passes have a shared prefix of 600 tokens and two branches, stored out of order in the KV cache.
# The first computes the prefix's last 30 tokens, 9 tokens of one branch and 1 of the other. The second decodes one more
# token of each branch.
_NUM_SLOTS = 720
_PREFILL_STEP = Step(
    positions=np.r_[570:600, 600:609, 620],
    slots=np.r_[670:700, 50:59, 23],
    segments=np.array(
        [
            Segment(row_start=0, own_end=30, row_end=40, slot=100, position=0, length=600),
            Segment(row_start=30, own_end=39, row_end=39, slot=50, position=600, length=9),
            Segment(row_start=39, own_end=40, row_end=40, slot=3, position=600, length=21),
        ]
    ),
)
_DECODE_STEP = Step(
    positions=np.array([609, 621]),
    slots=np.array([59, 24]),
    segments=np.array(
        [
            Segment(row_start=0, own_end=0, row_end=2, slot=100, position=0, length=600),
            Segment(row_start=0, own_end=1, row_end=1, slot=50, position=600, length=10),
            Segment(row_start=1, own_end=2, row_end=2, slot=3, position=600, length=22),
        ]
    ),
)
_ENCODER_STEP = bidirectional_step(np.array([5, 70, 1, 19]))
# The input of the recurrent layers: a new prefix, its two branches, and a separate sequence that decodes one token.
# `source` and `target` are the slots that a span's state is read from and written to, and -1 means none.
_SPANS = np.array(
    [
        Span(row_start=0, row_end=70, source=-1, target=3),
        Span(row_start=70, row_end=79, source=3, target=-1, parent=0),
        Span(row_start=79, row_end=80, source=3, target=1, parent=0),
        Span(row_start=80, row_end=81, source=2, target=2),
    ]
)
_SPAN_ROWS = 81
_STATE_SLOTS = 4

Results = Iterator[Tensor]


class _Exercises:
    """Calls a set of kernels on seeded random inputs.

    Each public method exercises the operation of the same name, and yields every tensor that it returns or changes.
    It yields nothing if the model does not use that operation. Methods are checked in the order of their definition.
    Random weights are divided by a constant to keep the outputs small, since the tolerance is partly absolute.
    """

    def __init__(self, kernels: PlainKernels, config: DecoderConfig) -> None:
        self._kernels = kernels
        self._config = config
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(self._kernels.device, dtype or self._kernels.dtype)

    def _random_fp32(self, *shape: int) -> Tensor:
        return self._random(*shape, dtype=torch.float32)

    def _random_quantised(
        self, num_outputs: int, num_inputs: int, bits: int, code_type: torch.dtype, groups: int
    ) -> Quantised:
        values = (2 * self._random_fp32(num_outputs, num_inputs)).clamp(-8, 7).to(code_type)  # The range of int4.
        scales, offsets = self._random_fp32(2, num_outputs, groups) / 64
        return Quantised.of(values, bits, scales, offsets if bits == 4 else None, group=num_inputs // groups)

    def _dense_products(self, make_product: Callable[[Tensor, Tensor, bool], Linear]) -> Results:
        weight_dtypes = [self._kernels.dtype]
        if self._kernels.dtype == torch.float32:
            weight_dtypes.insert(0, torch.bfloat16)  # An fp32 model may keep its weights in bfloat16.
        for dtype in weight_dtypes:
            for num_rows, is_gated in ((_FEW_ROWS, False), (_MANY_ROWS, True)):
                weight = self._random(80, 200, dtype=dtype) / 32
                product = make_product(weight, self._random(80), is_gated)
                yield product(self._random(num_rows, 200))

    def gate(self) -> Results:  # This is checked first, because the gated matrix products may call it.
        yield self._kernels.gate(self._random(_SOME_ROWS, 2 * self._config.intermediate_size))

    def linear(self) -> Results:
        return self._dense_products(self._kernels.linear)

    def gelu_linear(self) -> Results:
        if self._config.is_encoder:
            product = self._kernels.gelu_linear(self._random(80, 200) / 8, self._random(80))
            yield product(self._random(_MANY_ROWS, 200))

    def wide_linear(self) -> Results:
        weight = self._random_fp32(11, 200) / 32
        product = self._kernels.wide_linear(weight, self._random_fp32(11))
        yield product(self._random_fp32(_SOME_ROWS, 200))

    def quantised_linear(self) -> Results:
        if not self._config.is_quantised:
            return
        yield self._quantised_product(_FEW_ROWS, bits=4, code_type=torch.int8, groups=6, is_gated=False)
        yield self._quantised_product(_MANY_ROWS, bits=8, code_type=torch.int8, groups=1, is_gated=True)
        yield self._quantised_product(_FEW_ROWS, bits=8, code_type=FP8, groups=3, is_gated=False)

    def _quantised_product(
        self, num_rows: int, bits: int, code_type: torch.dtype, groups: int, is_gated: bool
    ) -> Tensor:
        weight = self._random_quantised(80, 192, bits, code_type, groups)
        product = self._kernels.quantised_linear(weight, self._random(80), is_gated)
        return product(self._random(num_rows, 192))

    def dynamic_int8_linear(self) -> Results:
        def make_product(weight: Tensor, bias: Tensor, is_gated: bool) -> Linear:
            return self._kernels.dynamic_int8_linear(DynamicInt8.of(weight), bias, is_gated)

        return self._dense_products(make_product)

    def experts(self) -> Results:
        if not self._config.experts:
            return
        yield from self._mixtures(lambda outputs, inputs: self._random(outputs, inputs) / 12)
        if self._config.is_quantised:
            yield from self._mixtures(
                lambda outputs, inputs: self._random_quantised(outputs, inputs, bits=4, code_type=torch.int8, groups=2)
            )
            if self._config.experts.has_biases:  # Such experts are those of gpt-oss.
                yield from self._mixtures(self._random_fp4)

    def _random_fp4(self, num_outputs: int, num_inputs: int) -> Quantised:
        packed = torch.randint(256, (num_outputs, num_inputs // 2), dtype=torch.uint8, generator=self._generator)
        scales = self._random_fp32(num_outputs, num_inputs // 32) / 48
        return Quantised(packed.to(self._kernels.device).view(FP4), scales, offsets=None, group=32)

    def _mixtures(self, make_weight: Callable[[int, int], Weight]) -> Results:
        num_experts = 5
        for num_rows in (3, _MANY_ROWS):
            routing_weights, chosen = self._random_fp32(num_rows, num_experts).softmax(1).topk(2)
            # Each expert has a stacked gate and up weight (128 inputs to 2 * 64), and a down weight (64 inputs to 128).
            weights = [(make_weight(128, 128), make_weight(128, 64)) for _ in range(num_experts)]
            has_biases = self._config.experts and self._config.experts.has_biases
            biases = ExpertBiases(*self._random(2, num_experts, 128) / 2) if has_biases else None
            mix = self._kernels.experts(weights, biases)
            yield mix(self._random(num_rows, 128), chosen, routing_weights)

    def add_and_norm(self) -> Results:
        size = self._config.hidden_size
        residual = self._random_fp32(_SOME_ROWS, size)
        weight = self._random_fp32(size)
        update = self._random(_SOME_ROWS, size)
        yield self._kernels.add_and_norm(residual, update, weight, 1e-5)
        yield residual

    def add_and_layer_norm(self) -> Results:
        if not self._config.is_encoder:
            return
        size = self._config.hidden_size
        residual = self._random_fp32(_SOME_ROWS, size) + 1  # The norm must remove the mean.
        norm = LayerNorm(self._random_fp32(size), self._random_fp32(size), epsilon=1e-12)
        yield self._kernels.add_and_layer_norm(residual, self._random(_SOME_ROWS, size), norm)
        yield residual

    def rotate_and_store(self) -> Results:
        slots = _PREFILL_STEP.slots
        for query_heads, kv_heads, dim in self._distinct_heads():
            cache = self._random(2, kv_heads, _NUM_SLOTS, dim)
            angles = self._random_fp32(len(slots), dim // 2)
            placement = Placement(self._kernels.tables.upload(slots), angles.cos(), angles.sin())
            norms = None
            if self._config.head_norms:
                norms = HeadNorms(self._random_fp32(dim), self._random_fp32(dim), epsilon=1e-5)
            qkv = self._random(len(slots), (query_heads + 2 * kv_heads) * dim)
            yield self._kernels.rotate_and_store(qkv, cache, placement, norms)
            yield cache

    def plan_attention(self) -> Results:
        for heads in self._distinct_heads():
            cache = self._random(2, heads.kv_heads, _NUM_SLOTS, heads.dim)
            # The sinks must be about as large as a log-sum-exp of the scores to have an effect.
            sinks = 6 + 2 * self._random_fp32(heads.query_heads) if self._config.has_sinks else None
            cases = list(itertools.product((_PREFILL_STEP, _DECODE_STEP), (NO_WINDOW, _SLIDING_WINDOW)))
            if self._config.is_encoder:
                cases.append((_ENCODER_STEP, NO_WINDOW))
            for step, window in cases:
                queries = 2 * self._random(len(step.slots), heads.query_heads, heads.dim)
                yield self._kernels.plan_attention(step, window, heads)(queries, cache, sinks)

    def _distinct_heads(self) -> list[Heads]:
        return sorted({kind.heads for kind in self._config.layer_kinds})

    def convolve(self) -> Results:
        shape = self._config.delta
        if not shape:
            return
        history = History(_SPANS, shape.kernel_size, self._kernels.tables)
        inputs = self._random(_SPAN_ROWS, shape.channels)
        recent_inputs = self._random(_STATE_SLOTS, shape.kernel_size - 1, shape.channels)
        weight = self._random_fp32(shape.kernel_size, shape.channels)
        yield self._kernels.convolve(history.advance(inputs, recent_inputs), history.taps, weight)

    def plan_delta_rule(self) -> Results:
        shape = self._config.delta
        if not shape:
            return
        states = self._random_fp32(_STATE_SLOTS, shape.value_heads, shape.key_dim, shape.value_dim)
        raw_decay, raw_strength = self._random_fp32(2, _SPAN_ROWS, shape.value_heads)
        mixed = self._random_fp32(_SPAN_ROWS, shape.channels)
        delta_rule = self._kernels.plan_delta_rule(_SPANS, shape)
        log_decay = -raw_decay.abs() / 20
        outputs = delta_rule(mixed, log_decay, raw_strength.sigmoid(), states)
        # Undo the rule's division by sqrt(key_dim), or the outputs would be too small for the tolerance to matter.
        yield outputs * shape.key_dim**0.5
        yield states

    def norm_and_gate(self) -> Results:
        shape = self._config.delta
        if not shape:
            return
        heads = self._random_fp32(_SOME_ROWS, shape.value_heads, shape.value_dim)
        gates = self._random(_SOME_ROWS, shape.value_heads * shape.value_dim)
        weight = heads[0, 0]  # Any vector of this size will do.
        yield self._kernels.norm_and_gate(heads, gates, weight, 1e-6)

    def best_tokens(self) -> Results:
        vocab_size = self._config.vocab_size
        logits_with_ties = (3 * self._random_fp32(3, vocab_size)).round().to(self._kernels.dtype)
        bits = torch.randint(1 << 31, (2, math.ceil(vocab_size / 32)), dtype=torch.int32, generator=self._generator)
        largest_logits, tokens = self._kernels.best_tokens(logits_with_ties, Masks([2, 0], bits.numpy()))
        yield largest_logits
        # In a whole id, the tolerance would hide a token that is near the right one.
        yield torch.stack([(tokens >> shift) & 1 for shift in range(vocab_size.bit_length())])

    def sampling_weights(self) -> Results:
        settings = [Settings(temperature=0.7, top_p=0.8), Settings(temperature=2.0, top_k=9, min_p=0.3)]
        logits = 3 * self._random_fp32(len(settings), self._config.vocab_size)
        logits_with_ties = logits.round().to(self._kernels.dtype)
        yield self._kernels.sampling_weights(logits_with_ties, filters_of(settings))

    def random_bits(self) -> Results:
        streams = np.stack([seeded(key) for key in ("1", "2", "3")])
        numbers = self._kernels.random_bits(streams, 300)
        # Compare every third of the 52 bits separately. In a whole number, the tolerance would hide a wrong low bit.
        yield torch.stack([(numbers >> shift) & 1 for shift in range(0, 52, 3)])


# The names of all operations that can be checked, in checking order.
OPERATIONS = [name for name in vars(_Exercises) if not name.startswith("_")]
# The operations that sampling a token needs.
SAMPLING = ["best_tokens", "sampling_weights", "random_bits"]


def is_within_rounding(got: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether two ways of running a whole network differ by no more than rounding, in every row."""
    return bool(_rows_within_rounding(got, expected, dtype).all())


def is_mostly_within_rounding(got: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether most rows are within rounding. In the others, rounding may have chosen another expert."""
    return bool(_rows_within_rounding(got, expected, dtype).float().mean() > 0.5)


def _rows_within_rounding(got: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    return (got - expected).std(-1) <= _SPREAD_TOLERANCE[dtype] * expected.std(-1)


def fault_of(kernels: PlainKernels, operation: str, config: DecoderConfig) -> str | None:
    """Return what is wrong with one operation of the kernels, or None if it agrees with its plain twin."""
    tolerance = TOLERANCE[kernels.dtype]
    try:
        with launching_on(kernels.device):
            fast_results = _results(kernels, operation, config)
            plain_results = _results(kernels.twin(), operation, config)
            for got, expected in zip(fast_results, plain_results, strict=True):
                if not _is_close(got, expected, tolerance):
                    return "it disagreed with its plain twin in the start-up check"
    except Exception as error:  # Any failure counts, including the Triton compiler's own exception types.
        return one_line(error)
    return None


def _results(kernels: PlainKernels, operation: str, config: DecoderConfig) -> Results:
    exercise: Callable[[], Results] = getattr(_Exercises(kernels, config), operation)
    return exercise()


def _is_close(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    return got.shape == expected.shape and got.float().allclose(expected.float(), rtol=tolerance, atol=tolerance)
