"""Picks the fastest kernels that agree with the plain ones on this device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from batchrun.errors import one_line
from batchrun.runtime.kernels import native
from batchrun.runtime.kernels.flash import FlashKernels
from batchrun.runtime.kernels.plain import NO_WINDOW, HeadNorms, Placement, PlainKernels
from batchrun.runtime.models.config import DecoderConfig
from batchrun.runtime.step import Segment, Step

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 4e-2}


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
        fast = _fast_kernels(device, dtype, config)
        check_against_plain(fast, config)
        return fast
    except (Unusable, RuntimeError, OSError, AttributeError, TypeError) as error:
        notify(f"using the plain kernels, which are slower: {one_line(error)}")
        return PlainKernels(device, dtype)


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


def check_against_plain(fast: PlainKernels, config: DecoderConfig) -> None:
    """Runs every operation at the model's head shape, on a prefill step and a decode step."""
    tolerance = _TOLERANCE[fast.dtype]
    twin = PlainKernels(fast.device, fast.dtype)
    for (name, got), (_, expected) in zip(_exercise(fast, config), _exercise(twin, config), strict=True):
        if got.shape != expected.shape or not torch.allclose(got.float(), expected.float(), tolerance, tolerance):
            raise Unusable(f"{fast.name} {name} disagreed with its plain twin in the start-up check")


def _exercise(kernels: PlainKernels, config: DecoderConfig) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(kernels.device, dtype)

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
