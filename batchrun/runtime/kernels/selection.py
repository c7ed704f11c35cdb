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

# Flash attention must be this many times faster than ours, so that noise does not change the kernels, and with them
# the fingerprint, from run to run.
_CLEAR_LEAD = 1.1
# The two are timed on a document with several questions after it.
_TIMED_DOCUMENT_TOKENS = 3072
_TIMED_QUESTIONS = 16
_TIMED_QUESTION_TOKENS = 64
_TIMING_ROUNDS = 4
_CALLS_PER_ROUND = 4

Notify = Callable[[str], None]


class Unusable(Exception):
    """There are no fast kernels for this device. The message says why."""


def select_kernels(
    device: torch.device, dtype: torch.dtype, config: DecoderConfig, notify: Notify, operations: list[str] = OPERATIONS
) -> PlainKernels:
    """Return the best kernels for a model on a device. Only `operations` are checked, so only they may be used."""
    try:
        kernels = checked(_fast_kernels(device, dtype, config), config, notify, operations)
    except (Unusable, ImportError, OSError, AttributeError) as error:
        notify(f"using the plain kernels, which are slower: {one_line(error)}")
        kernels = PlainKernels(device, dtype, config.nonlinearities)
    if device.type == "cuda":
        flash_supports_model = dtype != torch.float32 and not config.nonlinearities.score_cap
        if flash_supports_model and "plan_attention" in operations:
            add_flash_attention(kernels, config, notify)
        if config.delta:
            add_linear_attention(kernels, config, notify)
    return kernels


def checked(
    kernels: PlainKernels, config: DecoderConfig, notify: Notify, operations: list[str] = OPERATIONS
) -> PlainKernels:
    """Put the plain twin in the place of each operation that fails its check, and say so in the set's name."""
    original_name = kernels.name
    twin = kernels.twin()
    for operation in operations:
        fault = fault_of(kernels, operation, config)
        if not fault:
            continue
        title = operation.removeprefix("plan_")
        notify(f"using the plain {title} kernel, which is slower than {original_name}'s: {fault}")
        setattr(kernels, operation, getattr(twin, operation))
        kernels.failed.append(operation)
        kernels.name += f"+plain_{title}"
        if operation.startswith("plan_") or operation == "experts":
            # What the plain versions of these launch depends on the step's contents, so no graph can replay them.
            kernels.can_be_captured = False
            kernels.plan_merge = twin.plan_merge  # type: ignore[method-assign]
    return kernels


def add_flash_attention(kernels: PlainKernels, config: DecoderConfig, notify: Notify) -> None:
    """Use flash attention for all steps if we have no attention of our own here, and else for prefill if it wins."""
    plan = partial(plan_flash, kernels)
    fault = _fault_of_candidate(kernels, "plan_attention", plan, config)
    if fault:
        notify(f"not using PyTorch's flash attention: {fault}")
        return
    if _has_fast_kernel(kernels, "plan_attention"):
        our_seconds = _prefill_seconds(kernels, kernels.plan_attention, config)
        flash_seconds = _prefill_seconds(kernels, plan, config)
        if our_seconds <= _CLEAR_LEAD * flash_seconds:
            return
    _adopt(kernels, "plan_attention", plan, library="flash")


def add_linear_attention(kernels: PlainKernels, config: DecoderConfig, notify: Notify) -> None:
    """Use flash-linear-attention for the delta rule, if it is installed and passes the check."""
    if not importlib.util.find_spec("fla"):
        notify("recurrent layers take a prompt one token after another; `pip install fla-core` takes it in chunks")
        return

    def plan(spans: np.ndarray, shape: DeltaShape) -> DeltaRule:
        # It is imported here so that a broken installation counts as a failed check.
        from batchrun.runtime.kernels.linear_attention import plan_with_fla

        return plan_with_fla(spans, shape, kernels.device)

    fault = _fault_of_candidate(kernels, "plan_delta_rule", plan, config)
    if fault:
        notify(f"not using flash-linear-attention: {fault}")
    else:
        _adopt(kernels, "plan_delta_rule", plan, library="fla")


def _has_fast_kernel(kernels: PlainKernels, operation: str) -> bool:
    return type(kernels) is not PlainKernels and operation not in kernels.failed


def _fault_of_candidate(
    kernels: PlainKernels, operation: str, plan: Callable[..., Any], config: DecoderConfig
) -> str | None:
    """Return what is wrong with `plan` as this operation, or None. `kernels` is left as it is."""
    trial = kernels.twin()
    setattr(trial, operation, plan)
    return fault_of(trial, operation, config)


def _adopt(kernels: PlainKernels, operation: str, plan: Callable[..., Any], library: str) -> None:
    """Give a library the prefill of an operation, or all of it if we have no fast kernel for it."""
    if _has_fast_kernel(kernels, operation):
        setattr(kernels, operation.replace("plan_", "prefill_"), plan)
    else:
        setattr(kernels, operation, plan)
    kernels.name += f"+{library}"


def _prefill_seconds(kernels: PlainKernels, plan: Callable[[Step, int], Attention], config: DecoderConfig) -> float:
    """Return the best time of a few calls of one layer's attention over a document and its questions."""
    step = _document_with_questions()
    num_rows = len(step.positions)
    random = partial(torch.randn, device=kernels.device, dtype=kernels.dtype)
    queries = random(num_rows, config.num_heads, config.head_dim)
    cache = random(2, config.num_kv_heads, num_rows, config.head_dim)
    attend = plan(step, NO_WINDOW)
    durations = []
    with launching_on(kernels.device):
        for _ in range(_TIMING_ROUNDS):
            started = time.perf_counter()
            outputs = [attend(queries, cache) for _ in range(_CALLS_PER_ROUND)]
            outputs[-1][0, 0, 0].item()  # Reading a value waits for the device.
            durations.append(time.perf_counter() - started)
    return min(durations)


def _document_with_questions() -> Step:
    """Return the prefill step on which attention is timed. Each row lies in the slot of its own number."""
    document_tokens = _TIMED_DOCUMENT_TOKENS
    question_tokens = _TIMED_QUESTION_TOKENS
    num_rows = document_tokens + _TIMED_QUESTIONS * question_tokens
    segments = [Segment(0, own_end=document_tokens, row_end=num_rows, slot=0, position=0, length=document_tokens)]
    positions = list(range(document_tokens))
    for start in range(document_tokens, num_rows, question_tokens):
        end = start + question_tokens
        segments.append(
            Segment(start, own_end=end, row_end=end, slot=start, position=document_tokens, length=question_tokens)
        )
        positions.extend(range(document_tokens, document_tokens + question_tokens))
    return Step(positions=np.array(positions), segments=np.array(segments))


def _fast_kernels(device: torch.device, dtype: torch.dtype, config: DecoderConfig) -> PlainKernels:
    """Return the device's fast kernels, unchecked, or raise Unusable."""
    if device.type == "cuda":
        return _triton_kernels(device, dtype, config)
    return _native_kernels(dtype, config)


def _triton_kernels(device: torch.device, dtype: torch.dtype, config: DecoderConfig) -> PlainKernels:
    # Triton comes only with CUDA builds of torch.
    from batchrun.runtime.kernels.triton.launches import Card, TritonKernels

    card = Card.of(device)
    if card.capability < 8:
        raise Unusable("the Triton kernels need a GPU of compute capability 8.0 or later")
    heads = (config.num_heads, config.num_kv_heads, config.head_dim)
    return TritonKernels(device, dtype, card, heads, config.nonlinearities)


def _native_kernels(dtype: torch.dtype, config: DecoderConfig) -> PlainKernels:
    if config.head_dim > native.MAX_HEAD_DIM:
        raise Unusable(f"the CPU kernels take heads of up to {native.MAX_HEAD_DIM} dimensions")
    variants = native.variants_for(dtype)
    if not variants:
        raise Unusable("the CPU kernels need an x86-64 processor with AVX2")
    for variant in variants:
        path = native.library_path(variant)
        if path:
            return native.NativeKernels(variant, path, dtype, config.nonlinearities)
    raise Unusable("the CPU kernels were not built; install batchrun again where g++ 10 or later is available")
