"""Every set of kernels that this machine can run, against attention written out row by row."""

import random
import re
from functools import partial

import numpy as np
import pytest
import torch

from batchrun.runtime.config import Nonlinearities
from batchrun.runtime.kernels import native
from batchrun.runtime.kernels.flash import plan_flash
from batchrun.runtime.kernels.plain import NO_WINDOW, HeadNorms, Placement, PlainKernels
from batchrun.runtime.scheduling.scheduler import Scheduler
from tests.support import torch_signatures
from tests.support.engines import engine_of
from tests.support.kernels import CPU, NATIVE, native_kernels

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
NUM_SLOTS = 2500


def random_steps(chance):
    scheduler = Scheduler(NUM_SLOTS, chance.choice([40, 150, 400]), 32)
    document = [chance.randrange(9) for _ in range(chance.choice([1, 63, 200]))]
    for _ in range(chance.choice([1, 3, 12])):
        ending = [chance.randrange(3) for _ in range(chance.choice([0, 1, 9, 33]))]
        scheduler.add(None, document[: chance.choice([1, 50, 999])] + ending, 2)
    while not scheduler.is_idle:
        step, ready = scheduler.schedule()
        yield step
        for sequence in ready:
            if step.positions[step.logit_rows[ready.index(sequence)]] > sequence.prompt_length:
                scheduler.finish(sequence)
            else:
                scheduler.lanes.extend(np.array([sequence.lane]), np.array([0]))


def attend_row_by_row(step, window, queries, cache, cap=0):
    rows = []
    for row, position in enumerate(step.positions):
        slots = [
            segment.slot + key
            for segment in step.each_segment()
            if segment.row_start <= row < segment.row_end
            for key in range(segment.length)
            if 0 <= position - segment.position - key < window
        ]
        keys, values = cache[:, :, slots].double().repeat_interleave(queries.shape[1] // cache.shape[1], 1)
        scores = torch.einsum("hd,hkd->hk", queries[row].double(), keys) / queries.shape[2] ** 0.5
        scores = cap * (scores / cap).tanh() if cap else scores
        rows.append(torch.einsum("hk,hkd->hd", scores.softmax(-1), values))
    return torch.stack(rows)


def assert_attention_is_right(kernels_for, seeds=12, dims=(16, 24, 64, 128, 256)):
    """`kernels_for` takes the numbers of query and key-value heads, and their size."""
    for seed in range(seeds):
        chance = random.Random(seed)
        torch.manual_seed(seed)
        kv_heads, group, dim = chance.choice([1, 3]), chance.choice([1, 3, 4]), dims[seed % len(dims)]
        window = chance.choice([NO_WINDOW, NO_WINDOW, 1, 30, 100])
        kernels = kernels_for((kv_heads * group, kv_heads, dim))
        cache = torch.full((2, kv_heads, NUM_SLOTS, dim), torch.nan, dtype=kernels.dtype)
        for step in random_steps(chance):
            cache[:, :, step.slots] = torch.randn(2, kv_heads, len(step.slots), dim).to(kernels.dtype)
            queries = (2 * torch.randn(len(step.slots), kv_heads * group, dim)).to(kernels.dtype)
            got = kernels.plan_attention(step, window)(queries.to(kernels.device), cache.to(kernels.device))
            expected = attend_row_by_row(step, window, queries, cache, kernels.nonlinearities.score_cap)
            torch.testing.assert_close(got.cpu().double(), expected, atol=TOLERANCE[kernels.dtype], rtol=0)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_plain_attention(dtype):
    assert_attention_is_right(lambda _: PlainKernels(CPU, dtype))


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_native_attention(variant, dtype):
    assert_attention_is_right(lambda _: native_kernels(variant, dtype))


GEMMAS = Nonlinearities(is_gelu=True, score_cap=3.0)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_a_soft_cap_and_a_gelu_gate(variant, dtype):
    kernels = native.NativeKernels(variant, native.library_path(variant), dtype, GEMMAS)
    assert_attention_is_right(lambda _: kernels, 4)
    gate_up = (4 * torch.randn(9, 140)).to(dtype)
    expected = torch.nn.functional.gelu(gate_up[:, :70].double(), approximate="tanh") * gate_up[:, 70:]
    for got in (kernels.gate(gate_up), kernels.linear(torch.eye(140), None, True)(gate_up)):
        torch.testing.assert_close(got.double(), expected, atol=1e-4, rtol=TOLERANCE[dtype])


ROW_SHAPES = [(1, 6), (17, 70), (40, 128)]


def assert_row_operations_match_their_twins(fast, rows, size, **tolerance):
    def results(kernels):
        def random(*shape, dtype=kernels.dtype):
            return torch.randn(shape).to(kernels.device, dtype)

        torch.manual_seed(0)
        wide, device = torch.float32, kernels.device
        residual, cache, angles = (
            random(rows, size, dtype=wide),
            random(2, 2, 50, size),
            random(rows, size // 2, dtype=wide),
        )
        yield kernels.add_and_norm(residual, random(rows, size), random(size, dtype=wide), 1e-5)
        yield residual
        spread = torch.logspace(-2, 2.5, 2 * size).flip(0)
        yield kernels.gate((torch.randn(rows, 2 * size) * spread).to(device, kernels.dtype))
        placement = Placement(torch.randperm(50)[:rows].to(device), angles.cos(), angles.sin())
        for norms in (None, HeadNorms(random(size, dtype=wide), random(size, dtype=wide), 1e-6)):
            yield kernels.rotate_and_store(random(rows, 10 * size), cache, placement, norms)
            yield cache.clone()
        yield kernels.convolve(random(9, size), torch.randint(9, (rows, 4)).to(device), random(4, size, dtype=wide))
        yield kernels.norm_and_gate(
            random(rows, 3, size, dtype=wide), random(rows, 3 * size), random(size, dtype=wide), 1e-6
        )

    torch.testing.assert_close([*results(fast)], [*results(fast.twin())], **tolerance)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
@pytest.mark.parametrize(("rows", "size"), ROW_SHAPES)
def test_native_row_operations_match_their_twins(variant, dtype, rows, size):
    assert_row_operations_match_their_twins(native_kernels(variant, dtype), rows, size)


def flash_stand_in(
    queries, keys, values, row_offsets, key_offsets, max_rows, max_keys, dropout, causal, debug, **named
):
    """What FlashAttention documents for packed sequences: a causal mask is aligned to the last row and key."""
    outputs, log_sums = [], []
    for index, length in enumerate(named["seqused_k"].tolist()):
        own = queries[row_offsets[index] : row_offsets[index + 1]].float()
        assert 0 < len(own) <= max_rows and 0 < length <= max_keys and key_offsets.dtype == torch.int32
        seen = slice(key_offsets[index], key_offsets[index] + length)
        k, v = (each[seen].float().repeat_interleave(own.shape[1] // keys.shape[1], 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", own, k) / own.shape[2] ** 0.5
        distance = torch.arange(length - len(own), length)[:, None] - torch.arange(length)
        if causal:
            scores[:, distance < 0] = -torch.inf
        if named["window_size_left"] is not None:
            scores[:, distance > named["window_size_left"]] = -torch.inf
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(queries.dtype), torch.cat(log_sums, 1)


def with_flash(kernels):
    kernels.plan_attention = partial(plan_flash, kernels)
    return kernels


def test_flash_calls_fit_the_signatures_and_give_the_right_result_on_a_stand_in(monkeypatch):
    installed = torch.ops.aten._flash_attention_forward.default._schema
    oldest = torch._C.parse_schema(torch_signatures.OLDEST["aten::_flash_attention_forward"])

    def checked(*arguments, **named):
        for real in (installed, oldest):
            required = [each.name for each in real.arguments if not each.has_default_value()]
            assert len(arguments) == len(required) and named.keys() <= {each.name for each in real.arguments}
        return flash_stand_in(*arguments, **named)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", checked)
    assert_attention_is_right(lambda _: with_flash(PlainKernels(CPU, torch.float32)))


@pytest.mark.gpu
def test_flash_attention():
    assert_attention_is_right(lambda _: with_flash(PlainKernels(torch.device("cuda"), torch.bfloat16)))


@pytest.mark.skipif(not NATIVE, reason="needs an x86-64 processor with AVX2")
def test_a_kernel_that_disagrees_at_start_up_is_replaced_with_a_notice(tiny_model, monkeypatch, capsys):
    assert "plain" not in engine_of(tiny_model).kernels and not capsys.readouterr().out
    right = native.NativeKernels.plan_attention
    monkeypatch.setattr(
        native.NativeKernels, "plan_attention", lambda self, step, window: right(self, step, window + 1)
    )
    engine = engine_of(tiny_model)
    assert re.fullmatch(r"native-\w+\+plain_attention float32", engine.kernels)
    assert "using the plain attention kernel" in capsys.readouterr().out
    assert engine.network.kernels.plan_attention.__func__ is PlainKernels.plan_attention
