"""Runs made-up steps through a decoder on a GPU before any request, to check its kernels and to measure its memory."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from batchrun.core.settings.table import Settings
from batchrun.runtime.kernels.filters import filters_of
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.self_check import is_mostly_within_rounding
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.scheduling.scheduler import Scheduler

_QUESTIONS = 15
_TOKEN_STRIDE = 7  # Spreads the made-up tokens over the vocabulary.
_CHECKED_TOKENS = 600
# A layer looks these operations up each time that it runs. Matrix products are built once, and are checked then.
_LOOKED_UP_OPERATIONS = (
    "gate",
    "add_and_norm",
    "rotate_and_store",
    "plan_attention",
    "convolve",
    "plan_delta_rule",
    "norm_and_gate",
)


def _last_states(decoder: Decoder, num_tokens: int) -> Tensor:
    """Run a document and its questions in one step of about `num_tokens`, and return each question's last state."""
    question_tokens = max(num_tokens // (2 * _QUESTIONS), 1)
    document_tokens = _QUESTIONS * question_tokens
    num_slots = 2 * document_tokens
    token_ids = np.arange(num_slots) * _TOKEN_STRIDE % decoder.config.vocab_size
    document = token_ids[:document_tokens].tolist()
    num_states = 2 * _QUESTIONS if decoder.state_bytes else 0
    scheduler: Scheduler[None] = Scheduler(num_slots, num_slots, _QUESTIONS, share=True, num_states=num_states)
    for question in token_ids[document_tokens:].reshape(_QUESTIONS, -1).tolist():
        scheduler.add(task=None, prompt=document + question)
    step, _ = scheduler.schedule()
    return decoder.forward(step, decoder.new_cache(num_slots, num_states))


@torch.inference_mode()
def check_whole_pass(decoder: Decoder) -> None:
    """Compare a pass through the real weights with the plain kernels' pass. If they differ, keep the plain kernels."""
    if all(type(kernels) is PlainKernels for kernels in decoder.kernel_sets):
        return
    fast = _last_states(decoder, _CHECKED_TOKENS).float()
    with _plain_operations(decoder.kernel_sets):
        plain = _last_states(decoder, _CHECKED_TOKENS).float()
    is_model_at_fault = not plain.isfinite().all()  # The engine's own check reports that.
    if is_model_at_fault or is_mostly_within_rounding(fast, plain, decoder.kernels.dtype):
        return
    for kernels in decoder.kernel_sets:
        for operation in _LOOKED_UP_OPERATIONS:
            if operation not in kernels.failed:
                kernels.fall_back(operation, "a whole forward pass disagreed with that of the plain kernels")


@contextlib.contextmanager
def _plain_operations(kernel_sets: list[PlainKernels]) -> Iterator[None]:
    """Make the kernels run their plain twins' operations within this context."""
    earlier_attributes = [dict(vars(kernels)) for kernels in kernel_sets]
    for kernels in kernel_sets:
        twin = kernels.twin()
        vars(kernels).update({operation: getattr(twin, operation) for operation in _LOOKED_UP_OPERATIONS})
    try:
        yield
    finally:
        for kernels, attributes in zip(kernel_sets, earlier_attributes, strict=True):
            kernels.__dict__ = attributes


@torch.inference_mode()
def measured_workspace(decoder: Decoder, step_tokens: int, max_batch: int) -> int:
    """Return the most memory that a full step and its sampling take on any one GPU, besides the cache."""
    allocated_before = {device: torch.cuda.memory_allocated(device) for device in decoder.devices}
    for device in decoder.devices:
        torch.cuda.reset_peak_memory_stats(device)
    states = _last_states(decoder, step_tokens)
    logits = decoder.logits(states[:1].repeat(max_batch, 1))
    decoder.head_kernels.sampling_weights(
        logits.float(), filters_of([Settings(temperature=1.0, top_p=0.9)] * max_batch)
    )

    cache_bytes = step_tokens * decoder.slot_bytes + 2 * _QUESTIONS * decoder.state_bytes
    peaks = [
        torch.cuda.max_memory_allocated(device) - allocated_before[device] - share * cache_bytes
        for device, share in decoder.devices.items()
    ]
    return int(max(peaks))
