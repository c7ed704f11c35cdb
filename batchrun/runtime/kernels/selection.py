"""Picks, operation by operation, the fastest kernels that give correct results on this device.

The "plain" kernels are the PyTorch reference. The "fast" ones are batchrun's own: Triton on CUDA, and C++ on the CPU.
An operation is a method of `PlainKernels`. Each fast operation is compared with the plain one at start-up, and replaced
by it if they disagree. On CUDA, flash attention and flash-linear-attention may then take over some of the work.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from batchrun.core.errors import one_line
from batchrun.core.stamps import cache_folder
from batchrun.runtime.config import DecoderConfig, DeltaShape, Heads
from batchrun.runtime.kernels import native
from batchrun.runtime.kernels.delta import DeltaRule
from batchrun.runtime.kernels.flash import plan_flash
from batchrun.runtime.kernels.plain import NO_WINDOW, Attention, PlainKernels
from batchrun.runtime.kernels.self_check import OPERATIONS, fault_of
from batchrun.runtime.kernels.tuning import Tuner, Work, seconds_of
from batchrun.runtime.scheduling.step import Segment, Step
from batchrun.runtime.transfers import launching_on
from batchrun.version import __version__

if TYPE_CHECKING:
    from batchrun.runtime.kernels.triton.launches import TritonKernels

# Flash attention replaces our Triton attention only if it is faster by this factor. Otherwise timing noise could change
# the choice from run to run, and with it the fingerprint that records how results were computed.
_MIN_FLASH_SPEEDUP = 1.1
_MAX_FLASH_HEAD_DIM = 256
# Both are timed on the prefill of one document followed by several questions.
_TIMED_DOCUMENT_TOKENS = 3072
_TIMED_QUESTIONS = 16
_TIMED_QUESTION_TOKENS = 64

Notify = Callable[[str], None]


class Unusable(Exception):
    """There are no fast kernels for this device. The message says why."""


def select_kernels(
    device: torch.device, dtype: torch.dtype, config: DecoderConfig, notify: Notify, operations: list[str] = OPERATIONS
) -> PlainKernels:
    """Return the best kernels for a model on a device. Only `operations` are checked, so only they may be used."""
    try:
        if device.type == "cuda":
            kernels = _triton_kernels(device, dtype, config, notify, operations)
        else:
            kernels = checked(_native_kernels(dtype, config), config, notify, operations)
    except (Unusable, ImportError, OSError, AttributeError) as error:
        # Triton may be missing, or the compiled library may fail to load or lack a function.
        notify(f"using the plain kernels, which are slower: {one_line(error)}")
        kernels = PlainKernels(device, dtype, config.nonlinearities)
    if device.type == "cuda":
        if _flash_supports(dtype, config) and "plan_attention" in operations:
            add_flash_attention(kernels, config, notify)
        if config.delta:
            add_linear_attention(kernels, config, notify)
    return kernels


def _flash_supports(dtype: torch.dtype, config: DecoderConfig) -> bool:
    # Layers that share a cache run for some rows only, and flash attention cannot mask those by their positions.
    has_usual_layers = not config.nonlinearities.score_cap and not config.shared_kv
    return dtype != torch.float32 and has_usual_layers and _largest_head_dim(config) <= _MAX_FLASH_HEAD_DIM


def _largest_head_dim(config: DecoderConfig) -> int:
    return max(kind.head_dim for kind in config.layer_kinds)


def checked(
    kernels: PlainKernels, config: DecoderConfig, notify: Notify, operations: list[str] = OPERATIONS
) -> PlainKernels:
    """Replace each operation that fails its check with the plain version, and note that in `kernels.name`."""
    for operation in operations:
        fault = fault_of(kernels, operation, config)
        if fault:
            kernels.fall_back(operation, fault)
    kernels.give_notices(notify)
    return kernels


def add_flash_attention(kernels: PlainKernels, config: DecoderConfig, notify: Notify) -> None:
    """Use PyTorch's flash attention where it helps, if it passes the check.

    If our Triton attention works, flash attention takes over only prefill, and only if it is clearly faster. Otherwise
    it handles every step.
    """
    plan = partial(plan_flash, kernels)
    fault = _fault_of_candidate(kernels, "plan_attention", plan, config)
    if fault:
        notify(f"not using PyTorch's flash attention: {fault}")
        return
    if _has_fast_kernel(kernels, "plan_attention"):
        our_seconds = _prefill_seconds(kernels, kernels.plan_attention, config)
        flash_seconds = _prefill_seconds(kernels, plan, config)
        if our_seconds <= _MIN_FLASH_SPEEDUP * flash_seconds:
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
    # The fast kernels are subclasses of PlainKernels, so `isinstance` could not tell them apart.
    return type(kernels) is not PlainKernels and operation not in kernels.failed


def _fault_of_candidate(
    kernels: PlainKernels, operation: str, plan: Callable[..., Any], config: DecoderConfig
) -> str | None:
    """Check `plan` as an implementation of `operation`, without changing `kernels`. Return its fault, or None."""
    trial = kernels.twin()
    setattr(trial, operation, plan)
    return fault_of(trial, operation, config)


def _adopt(kernels: PlainKernels, operation: str, plan: Callable[..., Any], library: str) -> None:
    """Use a library's `plan` for an operation: in prefill only if we have a fast kernel for it, otherwise always."""
    if _has_fast_kernel(kernels, operation):
        # This sets `prefill_attention` or `prefill_delta_rule`, which `TritonKernels` uses for prefill steps.
        setattr(kernels, operation.replace("plan_", "prefill_"), plan)
    else:
        setattr(kernels, operation, plan)
    kernels.name += f"+{library}"


def _prefill_seconds(kernels: PlainKernels, plan: Callable[[Step, int], Attention], config: DecoderConfig) -> float:
    """Time one layer's attention over a document and its questions. Return the seconds of the fastest round."""
    with launching_on(kernels.device):
        return seconds_of(_prefill(kernels, plan, config.heads))


def _prefill(kernels: PlainKernels, plan: Callable[[Step, int], Attention], heads: Heads) -> Work:
    """Return a function that runs one layer's attention over a document and its questions."""
    step = _document_with_questions()
    num_rows = len(step.positions)
    random = partial(torch.randn, device=kernels.device, dtype=kernels.dtype)
    queries = random(num_rows, heads.query_heads, heads.dim)
    cache = random(2, heads.kv_heads, num_rows, heads.dim)
    return partial(plan(step, NO_WINDOW), queries, cache)


def choose_attention_tiling(kernels: "TritonKernels", heads: Heads, tuner: Tuner) -> None:
    """Give the layers with these heads the tiling that prefills fastest."""
    planner = kernels.attention_planner(heads)
    tilings = {str(tiling): tiling for tiling in planner.wide_tilings}
    candidates = {}
    for name, tiling in tilings.items():
        planner.wide_tiling = tiling
        candidates[name] = _prefill(kernels, planner.plan, heads)
    with launching_on(kernels.device):
        fastest = tuner.fastest(f"attention {heads} {kernels.dtype} {kernels.nonlinearities}", candidates)
    planner.wide_tiling = tilings[fastest]


def _document_with_questions() -> Step:
    """Return the prefill step on which attention is timed. Token i uses slot i of the KV cache."""
    document_tokens = _TIMED_DOCUMENT_TOKENS
    question_tokens = _TIMED_QUESTION_TOKENS
    num_rows = document_tokens + _TIMED_QUESTIONS * question_tokens
    # Every row attends to the document. Each question's rows also attend to that question, which follows the document.
    segments = [Segment(0, own_end=document_tokens, row_end=num_rows, slot=0, position=0, length=document_tokens)]
    positions = list(range(document_tokens))
    for start in range(document_tokens, num_rows, question_tokens):
        end = start + question_tokens
        segments.append(
            Segment(start, own_end=end, row_end=end, slot=start, position=document_tokens, length=question_tokens)
        )
        positions.extend(range(document_tokens, document_tokens + question_tokens))
    return Step(positions=np.array(positions), segments=np.array(segments))


def _triton_kernels(
    device: torch.device, dtype: torch.dtype, config: DecoderConfig, notify: Notify, operations: list[str]
) -> PlainKernels:
    """Return the Triton kernels, tuned for the card and checked, or raise Unusable."""
    # The imports are here because Triton comes only with CUDA builds of torch.
    import triton

    from batchrun.runtime.kernels.triton.card import Card
    from batchrun.runtime.kernels.triton.launches import TritonKernels

    card = Card.of(device)
    if card.capability < 80:
        raise Unusable("the Triton kernels need a GPU of compute capability 8.0 or later")
    kernels = TritonKernels(device, dtype, card, config.heads, config.nonlinearities)
    versions = f"batchrun {__version__}, torch {torch.__version__}, triton {triton.__version__}"
    tuner = Tuner(cache_folder() / "tuning", f"{torch.cuda.get_device_name(device)} {card}, {versions}")
    if "plan_attention" in operations:
        for kind in config.layer_kinds:
            choose_attention_tiling(kernels, kind.heads, tuner)
    checked(kernels, config, notify, operations)
    kernels.ways.tuner = tuner  # From here on, products are built from the model's own weights.
    return kernels


def _native_kernels(dtype: torch.dtype, config: DecoderConfig) -> PlainKernels:
    if _largest_head_dim(config) > native.MAX_HEAD_DIM:
        raise Unusable(f"the CPU kernels take heads of up to {native.MAX_HEAD_DIM} dimensions")
    variants = native.variants_for(dtype)
    if not variants:
        raise Unusable("the CPU kernels need an x86-64 processor with AVX2")
    for variant in variants:
        path = native.library_path(variant)
        if path:
            return native.NativeKernels(variant, path, dtype, config.nonlinearities)
    raise Unusable("the CPU kernels were not built; install batchrun again where g++ 10 or later is available")
