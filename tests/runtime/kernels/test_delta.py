"""Compares each implementation of the gated delta rule with a reference that runs token by token.

The gated delta rule is the recurrence of Qwen3.5's linear-attention layers. A "step" is one forward pass, with a row
for each token. A "span" is a range of rows from one sequence. Recurrent states are kept in numbered "slots": a span
starts from the state in slot `source`, or from zeros if that is -1, and writes its final state to slot `target`.
"""

import importlib.machinery
import random
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from batchrun.runtime.config import DeltaShape
from batchrun.runtime.kernels import selection
from batchrun.runtime.kernels.delta import History
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.scheduling.step import Span
from batchrun.runtime.transfers import Tables
from tests.support.kernels import CPU, NATIVE, native_kernels

NUM_SLOTS = 10
NUM_EARLIER_STATES = 2  # The first slots hold states of earlier steps.


def token_by_token(q, k, v, g, beta, initial_state, output_final_state, cu_seqlens):
    """Run the delta rule as it is defined, with the signature and the layouts of flash-linear-attention."""
    outputs = []
    states = initial_state.clone()
    for sequence, state in enumerate(states):
        for token in range(cu_seqlens[sequence], cu_seqlens[sequence + 1]):
            state *= g[0, token].exp()[:, None, None]
            recalled = torch.einsum("hk,hkv->hv", k[0, token], state)
            write = beta[0, token][:, None] * (v[0, token] - recalled)
            state += k[0, token][:, :, None] * write[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[0, token], state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs)[None], states


def random_spans(rng, lengths):
    """Return spans that form random trees, and that each write to a different slot.

    A child continues from its parent's state. A root (parent -1) starts from zeros or from an earlier step's state.
    """
    spans = []
    row_start = 0
    for index in range(rng.randint(1, NUM_SLOTS - NUM_EARLIER_STATES)):
        parent = rng.randrange(-1, index)
        source = spans[parent].target if parent >= 0 else rng.choice([-1, 0, 1])
        row_end = row_start + rng.choice(lengths)
        spans.append(Span(row_start, row_end, source, target=NUM_EARLIER_STATES + index, parent=parent))
        row_start = row_end
    return spans


def expected_outputs_and_states(spans, shape, mixed, log_decay, strength, states):
    """Return a step's expected outputs and final states, by running the reference on one span at a time.

    Each row of `mixed` holds a token's queries, keys and values, concatenated.
    """
    key_channels = shape.key_heads * shape.key_dim
    queries, keys, values = mixed.split([key_channels, key_channels, shape.value_heads * shape.value_dim], 1)

    def normalised_heads(channels):
        heads = F.normalize(channels.view(len(mixed), shape.key_heads, -1), dim=-1)
        return heads.repeat_interleave(shape.value_heads // shape.key_heads, 1)

    inputs = {
        "q": normalised_heads(queries)[None],
        "k": normalised_heads(keys)[None],
        "v": values.view(len(mixed), shape.value_heads, -1)[None],
        "g": log_decay[None],
        "beta": strength[None],
    }
    outputs = []
    states = states.clone()
    for span in spans:
        first_state = states[span.source] if span.source >= 0 else torch.zeros_like(states[0])
        span_outputs, last_states = token_by_token(
            **inputs,
            initial_state=first_state[None],
            output_final_state=True,
            cu_seqlens=(span.row_start, span.row_end),
        )
        outputs.append(span_outputs[0])
        states[span.target] = last_states[0]
    return torch.cat(outputs), states


def assert_delta_rule_is_right(kernels, seeds=range(8), lengths=(1, 1, 2, 7, 64, 131)):
    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        shape = DeltaShape(
            key_heads=2,
            value_heads=rng.choice([2, 6]),
            key_dim=rng.choice([8, 20, 128]),
            value_dim=rng.choice([6, 16, 48, 128]),
            kernel_size=4,
        )
        spans = random_spans(rng, lengths)
        num_rows = spans[-1].row_end
        mixed = torch.randn(num_rows, shape.channels)
        log_decay = -(torch.rand(num_rows, shape.value_heads) ** 4)
        strength = torch.rand(num_rows, shape.value_heads)
        # The other slots hold NaN, which exposes a kernel that reads a slot before it is written.
        states = torch.full((NUM_SLOTS, shape.value_heads, shape.key_dim, shape.value_dim), torch.nan)
        states[:NUM_EARLIER_STATES].normal_()
        expected = expected_outputs_and_states(spans, shape, mixed, log_decay, strength, states)
        expected_outputs, expected_states = expected

        device = kernels.device
        states = states.to(device)
        delta_rule = kernels.plan_delta_rule(np.array(spans), shape)
        outputs = delta_rule(mixed.to(device), log_decay.to(device), strength.to(device), states)
        torch.testing.assert_close(outputs.cpu(), expected_outputs, atol=2e-5, rtol=1e-4)
        torch.testing.assert_close(states.cpu(), expected_states, atol=2e-5, rtol=1e-4, equal_nan=True)


def test_the_plain_delta_rule():
    assert_delta_rule_is_right(PlainKernels(CPU, torch.float32))


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_the_native_delta_rule(variant, dtype):
    assert_delta_rule_is_right(native_kernels(variant, dtype))


def like_the_library(chunk_indices=None, **inputs):
    """Act as the library's kernel, and check the inputs without which it would wait for the device."""
    assert not inputs["cu_seqlens"].is_inference()
    lengths = inputs["cu_seqlens"].diff().tolist()
    if max(lengths) > 1:
        chunks = [[sequence, first // 64] for sequence, length in enumerate(lengths) for first in range(0, length, 64)]
        assert chunk_indices.tolist() == chunks
    return token_by_token(**inputs)


def with_transposed_states(**inputs):
    """Act as a faulty kernel, which returns its states in the wrong layout."""
    outputs, states = like_the_library(**inputs)
    return outputs, states.mT


@pytest.mark.parametrize(
    ("kernel", "expected_name", "num_notices"),
    [(like_the_library, "plain+fla", 0), (with_transposed_states, "plain", 1)],
)
def test_linear_attention_is_used_only_if_it_passes_the_check(monkeypatch, kernel, expected_name, num_notices):
    # Install a fake flash-linear-attention package, whose two kernels are both `kernel`.
    library = types.ModuleType("fla")
    library.__spec__ = importlib.machinery.ModuleSpec("fla", None)
    library.chunk_gated_delta_rule = kernel
    library.fused_recurrent_gated_delta_rule = kernel
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, library)
    kernels = PlainKernels(CPU, torch.float32)
    shape = DeltaShape(key_heads=2, value_heads=4, key_dim=16, value_dim=16, kernel_size=4)
    config = types.SimpleNamespace(delta=shape)
    notices = []

    selection.add_linear_attention(kernels, config, notices.append)

    assert kernels.name == expected_name
    assert len(notices) == num_notices
    with torch.inference_mode():
        assert_delta_rule_is_right(kernels)
    # This module has imported the fake kernel, so make the next test import it afresh.
    del sys.modules["batchrun.runtime.kernels.linear_attention"]


def test_the_convolution_reads_each_sequences_earlier_inputs_across_spans_and_steps():
    spans = [
        Span(row_start=0, row_end=1, source=0, target=1),
        Span(row_start=1, row_end=3, source=1, target=2, parent=0),
        Span(row_start=3, row_end=4, source=-1, target=3),
    ]
    # Each slot holds a sequence's last three inputs, of one channel. Only slot 0 has any from an earlier step.
    recent_inputs = torch.tensor([[7.0, 8, 9], [0, 0, 0], [0, 0, 0], [0, 0, 0]])[..., None]
    history = History(np.array(spans), kernel_size=4, tables=Tables(CPU))
    table = history.advance(torch.tensor([[1.0], [2], [3], [4]]), recent_inputs)
    # For each row, `taps` indexes the four inputs that the convolution reads, the row's own being the last.
    assert table[history.taps][..., 0].tolist() == [[7, 8, 9, 1], [8, 9, 1, 2], [9, 1, 2, 3], [0, 0, 0, 4]]
    assert recent_inputs[..., 0].tolist() == [[7, 8, 9], [8, 9, 1], [1, 2, 3], [0, 0, 4]]
