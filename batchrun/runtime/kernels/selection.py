"""Picks the fastest kernels that agree with the plain ones on this device."""

import importlib.util
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from batchrun.errors import one_line
from batchrun.runtime.kernels import native
from batchrun.runtime.kernels.delta import History, plan_chunked
from batchrun.runtime.kernels.flash import FlashKernels
from batchrun.runtime.kernels.plain import NO_WINDOW, HeadNorms, Placement, PlainKernels
from batchrun.runtime.models.config import DecoderConfig, DeltaShape
from batchrun.runtime.step import Segment, Span, Step

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 4e-2}

Results = Iterator[tuple[str, Tensor]]


class Unusable(Exception):
    """Why the fast kernels cannot be used."""


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return native.has_native_bf16()


def select_kernels(
    device: torch.device, dtype: torch.dtype, config: DecoderConfig, notify: Callable[[str], None]
) -> PlainKernels:
    try:
        kernels = _fast_kernels(device, dtype, config)
        _compare(kernels, lambda each: _exercise(each, config), _TOLERANCE[dtype])
    except (Unusable, RuntimeError, OSError, AttributeError, TypeError) as error:
        notify(f"using the plain kernels, which are slower: {one_line(error)}")
        kernels = PlainKernels(device, dtype)
    if device.type == "cuda" and config.delta:
        add_linear_attention(kernels, config.delta, notify)
    return kernels


def add_linear_attention(kernels: PlainKernels, shape: DeltaShape, notify: Callable[[str], None]) -> None:
    try:
        if importlib.util.find_spec("fla") is None:
            raise Unusable("flash-linear-attention is not installed")
        from batchrun.runtime.kernels.linear_attention import plan_with_fla

        kernels.delta_planner = plan_with_fla
        _compare(kernels, lambda each: _exercise_delta(each, shape), _TOLERANCE[kernels.dtype])
        kernels.name += "+fla"
    except Exception as error:  # Triton's compiler has exceptions of its own.
        notify(f"using the plain delta rule, which is slower: {one_line(error)}")
        kernels.delta_planner = plan_chunked


def _fast_kernels(device: torch.device, dtype: torch.dtype, config: DecoderConfig) -> PlainKernels:
    if device.type == "cuda":
        if dtype == torch.float32:
            raise Unusable("flash attention needs bf16")
        return FlashKernels(device, dtype)
    if config.head_dim > native.MAX_HEAD_DIM:
        raise Unusable(f"the CPU kernels take heads of up to {native.MAX_HEAD_DIM} dimensions")
    variants = native.supported_variants()
    if not variants:
        raise Unusable("the CPU kernels need an x86-64 processor with AVX2")
    for variant in variants[:1] if dtype == torch.bfloat16 else variants:
        if path := native.library_path(variant):
            return native.NativeKernels(variant, path, dtype)
    raise Unusable("the CPU kernels were not built; install batchrun again where g++ 10 or later is available")


def _compare(fast: PlainKernels, exercise: Callable[[PlainKernels], Results], tolerance: float) -> None:
    twin = PlainKernels(fast.device, fast.dtype)
    for (name, got), (_, expected) in zip(exercise(fast), exercise(twin), strict=True):
        if got.shape != expected.shape or not torch.allclose(got.float(), expected.float(), tolerance, tolerance):
            raise Unusable(f"{fast.name} {name} disagreed with its plain twin in the start-up check")


def _seeded(kernels: PlainKernels) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(kernels.device, dtype)

    return random


def _exercise(kernels: PlainKernels, config: DecoderConfig) -> Results:
    """Runs every operation at the model's head shape, on a prefill step and a decode step."""
    random = _seeded(kernels)
    dim, wide = config.head_dim, torch.float32
    yield "linear", kernels.linear(random(48, 40) / 8, random(48))(random(19, 40))
    yield "norm", kernels.add_and_norm(random(19, 40, dtype=wide), random(19, 40), random(40, dtype=wide), 1e-5)
    yield "gate", kernels.gate(random(19, 80))
    for step in _sample_steps():
        rows = len(step.slots)
        cache = random(2, config.num_kv_heads, 256, dim)
        angles = random(rows, dim // 2, dtype=wide)
        placement = Placement(torch.tensor(step.slots, device=kernels.device), angles.cos(), angles.sin())
        norms = HeadNorms(random(dim, dtype=wide), random(dim, dtype=wide), 1e-5) if config.head_norms else None
        qkv = random(rows, (config.num_heads + 2 * config.num_kv_heads) * dim)
        stored = cache.clone()
        yield "rotation", kernels.rotate_and_store(qkv, stored, placement, norms)
        yield "cache write", stored
        for window in (NO_WINDOW, 37):
            yield "attention", kernels.plan_attention(step, window)(random(rows, config.num_heads, dim), cache)
    if config.delta:
        yield from _exercise_delta(kernels, config.delta)


def _exercise_delta(kernels: PlainKernels, shape: DeltaShape) -> Results:
    """A new prefix with two branches, beside a sequence that decodes."""
    random, wide, rows, heads = _seeded(kernels), torch.float32, 81, shape.value_heads
    spans = [Span(0, 70, -1, 3), Span(70, 79, 3, -1, parent=0), Span(79, 80, 3, 1, parent=0), Span(80, 81, 2, 2)]
    history = History(spans, shape.kernel_size, kernels.device)
    table = history.advance(random(rows, shape.channels), random(4, shape.kernel_size - 1, shape.channels))
    yield "convolution", kernels.convolve(table, history.taps, random(shape.kernel_size, shape.channels, dtype=wide))
    states = random(4, heads, shape.key_dim, shape.value_dim, dtype=wide)
    gates = -random(rows, heads, dtype=wide).abs() / 20, random(rows, heads, dtype=wide).sigmoid()
    recalled = kernels.plan_delta_rule(spans, shape)(random(rows, shape.channels, dtype=wide), *gates, states)
    yield "delta rule", recalled * shape.key_dim**0.5
    yield "recurrent state", states
    values = random(rows, heads, shape.value_dim, dtype=wide)
    yield "gated norm", kernels.norm_and_gate(values, random(rows, values[0].numel()), values[0, 0], 1e-6)


def _sample_steps() -> list[Step]:
    """A prefix of 150 tokens with two branches, in slots that are out of order."""
    prefill = Step(
        positions=[*range(120, 150), *range(150, 159), 170],
        slots=[*range(220, 250), *range(50, 59), 23],
        segments=[Segment(0, 30, 40, 100, 0, 150), Segment(30, 39, 39, 50, 150, 9), Segment(39, 40, 40, 3, 150, 21)],
    )
    decode = Step(
        positions=[159, 171],
        slots=[59, 24],
        segments=[Segment(0, 0, 2, 100, 0, 150), Segment(0, 1, 1, 50, 150, 10), Segment(1, 2, 2, 3, 150, 22)],
    )
    return [prefill, decode]
