"""Every form of the delta rule, against one that goes token by token."""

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


def token_by_token(q, k, v, g, beta, initial_state, output_final_state, cu_seqlens):
    """With the signature and the layouts of flash-linear-attention."""
    outputs, states = [], initial_state.clone()
    for index, state in enumerate(states):
        for t in range(cu_seqlens[index], cu_seqlens[index + 1]):
            state *= g[0, t].exp()[:, None, None]
            write = beta[0, t][:, None] * (v[0, t] - torch.einsum("hk,hkv->hv", k[0, t], state))
            state += k[0, t][:, :, None] * write[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q[0, t], state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs)[None], states


def random_spans(chance, lengths):
    """Slots 0 and 1 hold states of earlier steps."""
    spans = []
    for index in range(chance.randint(1, 8)):
        start, parent = spans[-1].row_end if spans else 0, chance.randrange(-1, index)
        source = spans[parent].target if parent >= 0 else chance.choice([-1, 0, 1])
        spans.append(Span(start, start + chance.choice(lengths), source, index + 2, parent))
    return spans


def assert_delta_rule_is_right(kernels, seeds=range(8), lengths=(1, 1, 2, 7, 64, 131)):
    for seed in seeds:
        chance = random.Random(seed)
        torch.manual_seed(seed)
        shape = DeltaShape(2, chance.choice([2, 6]), chance.choice([8, 20, 128]), chance.choice([6, 16, 48, 128]), 4)
        spans, heads = random_spans(chance, lengths), shape.value_heads
        rows = spans[-1].row_end
        mixed, log_decay, strength = (
            torch.randn(rows, shape.channels),
            -(torch.rand(rows, heads) ** 4),
            torch.rand(rows, heads),
        )
        states = torch.full((10, heads, shape.key_dim, shape.value_dim), torch.nan)
        states[:2].normal_()
        expected_states = states.clone()
        inputs = [each.to(kernels.device, copy=True) for each in (mixed, log_decay, strength, states)]
        got, states = kernels.plan_delta_rule(np.array(spans), shape)(*inputs).cpu(), inputs[-1].cpu()

        q, k, v = mixed.split([2 * shape.key_dim, 2 * shape.key_dim, heads * shape.value_dim], 1)
        q, k = (F.normalize(each.view(rows, 2, -1), dim=-1).repeat_interleave(heads // 2, 1) for each in (q, k))
        for span in spans:
            inputs = [each[None] for each in (q, k, v.view(rows, heads, -1), log_decay, strength)]
            first = expected_states[span.source][None] if span.source >= 0 else torch.zeros_like(states[:1])
            expected, expected_states[span.target] = token_by_token(*inputs, first, True, span[:2])
            torch.testing.assert_close(got[span.row_start : span.row_end], expected[0], atol=2e-5, rtol=1e-4)
        torch.testing.assert_close(states, expected_states, atol=2e-5, rtol=1e-4, equal_nan=True)


def test_plain():
    assert_delta_rule_is_right(PlainKernels(CPU, torch.float32))


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_native(variant, dtype):
    assert_delta_rule_is_right(native_kernels(variant, dtype))


@pytest.mark.parametrize("is_right", [True, False])
def test_linear_attention_is_used_only_if_it_passes_the_check(monkeypatch, is_right):
    def kernel(**named):
        outputs, states = token_by_token(**named)
        return outputs, states if is_right else states.mT

    library = types.ModuleType("fla")
    library.__spec__ = importlib.machinery.ModuleSpec("fla", None)
    library.chunk_gated_delta_rule = library.fused_recurrent_gated_delta_rule = kernel
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, library)
    kernels, notices = PlainKernels(CPU, torch.float32), []
    selection.add_linear_attention(kernels, types.SimpleNamespace(delta=DeltaShape(2, 4, 16, 16, 4)), notices.append)
    assert (kernels.name, len(notices)) == (("plain+fla", 0) if is_right else ("plain", 1))
    assert_delta_rule_is_right(kernels)
    del sys.modules["batchrun.runtime.kernels.linear_attention"]


def test_a_convolution_reads_its_own_path_across_spans_and_steps():
    recent = torch.tensor([[7.0, 8, 9], [0, 0, 0], [0, 0, 0], [0, 0, 0]])[..., None]
    history = History(np.array([Span(0, 1, 0, 1), Span(1, 3, 1, 2, parent=0), Span(3, 4, -1, 3)]), 4, Tables(CPU))
    table = history.advance(torch.tensor([[1.0], [2], [3], [4]]), recent)
    assert table[history.taps][..., 0].tolist() == [[7, 8, 9, 1], [8, 9, 1, 2], [9, 1, 2, 3], [0, 0, 0, 4]]
    assert recent[..., 0].tolist() == [[7, 8, 9], [8, 9, 1], [1, 2, 3], [0, 0, 4]]
