"""Picks, operation by operation, the fastest kernels that agree with the plain ones on this device."""

import importlib.util
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from batchrun.core.errors import one_line
from batchrun.runtime.config import DecoderConfig, DeltaShape
from batchrun.runtime.kernels import native
from batchrun.runtime.kernels.delta import DeltaRule
from batchrun.runtime.kernels.flash import plan_flash
from batchrun.runtime.kernels.plain import NO_WINDOW, Attention, PlainKernels
from batchrun.runtime.kernels.self_check import OPERATIONS, fault_of
from batchrun.runtime.scheduling.step import Segment, Step
from batchrun.runtime.transfers import launching_on

_CLEAR_LEAD = 1.1  # So that noise does not change the kernels, and with them the fingerprint, from run to run.
_RACE_PREFIX, _RACE_BRANCHES, _RACE_BRANCH = 3072, 16, 64

Notify = Callable[[str], None]


class Unusable(Exception):
    """Why there are no fast kernels for this device."""


def select_kernels(
    device: torch.device, dtype: torch.dtype, config: DecoderConfig, notify: Notify, operations: list[str] = OPERATIONS
) -> PlainKernels:
    """Only `operations` are checked, so only they may be used."""
    try:
        kernels = checked(_fast_kernels(device, dtype, config), config, notify, operations)
    except (Unusable, ImportError, OSError, AttributeError) as error:
        notify(f"using the plain kernels, which are slower: {one_line(error)}")
        kernels = PlainKernels(device, dtype, config.nonlinearities)
    if device.type == "cuda":
        if dtype != torch.float32 and "plan_attention" in operations and not config.nonlinearities.score_cap:
            add_flash_attention(kernels, config, notify)
        if config.delta:
            add_linear_attention(kernels, config, notify)
    return kernels


def checked(
    kernels: PlainKernels, config: DecoderConfig, notify: Notify, operations: list[str] = OPERATIONS
) -> PlainKernels:
    """Puts the plain twin in the place of each operation that fails, and says so in the set's name."""
    family, twin = kernels.name, kernels.twin()
    for operation in operations:
        if fault := fault_of(kernels, operation, config):
            title = operation.removeprefix("plan_")
            notify(f"using the plain {title} kernel, which is slower than {family}'s: {fault}")
            setattr(kernels, operation, getattr(twin, operation))
            kernels.failed.append(operation)
            kernels.name += f"+plain_{title}"
            if operation.startswith("plan_") or operation == "experts":
                kernels.can_be_captured = False
                kernels.plan_merge = twin.plan_merge  # type: ignore[method-assign]
    return kernels


def add_flash_attention(kernels: PlainKernels, config: DecoderConfig, notify: Notify) -> None:
    """For all steps if we have no attention of our own here, and else for prefill if it is faster on this card."""
    plan = partial(plan_flash, kernels)
    if fault := _fault_with(kernels, "plan_attention", plan, config):
        notify(f"not using PyTorch's flash attention: {fault}")
    elif not _has_own(kernels, "plan_attention") or (
        _prefill_seconds(kernels, kernels.plan_attention, config)
        > _CLEAR_LEAD * _prefill_seconds(kernels, plan, config)
    ):
        _adopt(kernels, "plan_attention", plan, "flash")


def add_linear_attention(kernels: PlainKernels, config: DecoderConfig, notify: Notify) -> None:
    def plan(spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        from batchrun.runtime.kernels.linear_attention import plan_with_fla

        return plan_with_fla(spans, shape, kernels.device)

    if not importlib.util.find_spec("fla"):
        notify("recurrent layers take a prompt one token after another; `pip install fla-core` takes it in chunks")
    elif fault := _fault_with(kernels, "plan_delta_rule", plan, config):
        notify(f"not using flash-linear-attention: {fault}")
    else:
        _adopt(kernels, "plan_delta_rule", plan, "fla")


def _has_own(kernels: PlainKernels, operation: str) -> bool:
    return type(kernels) is not PlainKernels and operation not in kernels.failed


def _fault_with(kernels: PlainKernels, operation: str, plan: Callable[..., Any], config: DecoderConfig) -> str | None:
    trial = kernels.twin()
    setattr(trial, operation, plan)
    return fault_of(trial, operation, config)


def _adopt(kernels: PlainKernels, operation: str, plan: Callable[..., Any], library: str) -> None:
    setattr(kernels, operation.replace("plan_", "prefill_") if _has_own(kernels, operation) else operation, plan)
    kernels.name += f"+{library}"


def _prefill_seconds(kernels: PlainKernels, plan: Callable[[Step, int], Attention], config: DecoderConfig) -> float:
    """Of one layer's attention over a document and its questions."""
    rows = _RACE_PREFIX + _RACE_BRANCHES * _RACE_BRANCH
    segments = [Segment(0, _RACE_PREFIX, rows, 0, 0, _RACE_PREFIX)]
    for start in range(_RACE_PREFIX, rows, _RACE_BRANCH):
        end = start + _RACE_BRANCH
        segments.append(Segment(start, end, end, start, _RACE_PREFIX, _RACE_BRANCH))
    positions = np.r_[:_RACE_PREFIX, _RACE_PREFIX + np.arange(rows - _RACE_PREFIX) % _RACE_BRANCH]
    step = Step(positions=positions, segments=np.array(segments))
    random = partial(torch.randn, device=kernels.device, dtype=kernels.dtype)
    queries = random(rows, config.num_heads, config.head_dim)
    cache = random(2, config.num_kv_heads, rows, config.head_dim)
    attend, times = plan(step, NO_WINDOW), []
    with launching_on(kernels.device):
        for _ in range(4):
            started = time.perf_counter()
            [attend(queries, cache) for _ in range(4)][-1][0, 0, 0].item()  # Reading a value waits for the device.
            times.append(time.perf_counter() - started)
    return min(times)


def _fast_kernels(device: torch.device, dtype: torch.dtype, config: DecoderConfig) -> PlainKernels:
    if device.type == "cuda":
        from batchrun.runtime.kernels.triton.launches import Card, TritonKernels  # It comes with CUDA builds of torch.

        if (card := Card.of(device)).capability < 8:
            raise Unusable("the Triton kernels need a GPU of compute capability 8.0 or later")
        heads = config.num_heads, config.num_kv_heads, config.head_dim
        return TritonKernels(device, dtype, card, heads, config.nonlinearities)
    if config.head_dim > native.MAX_HEAD_DIM:
        raise Unusable(f"the CPU kernels take heads of up to {native.MAX_HEAD_DIM} dimensions")
    variants = native.variants_for(dtype)
    if not variants:
        raise Unusable("the CPU kernels need an x86-64 processor with AVX2")
    for variant in variants:
        if path := native.library_path(variant):
            return native.NativeKernels(variant, path, dtype, config.nonlinearities)
    raise Unusable("the CPU kernels were not built; install batchrun again where g++ 10 or later is available")
