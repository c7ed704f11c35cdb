"""The Triton kernels: on a GPU if there is one, and else under Triton's interpreter, which has no bf16."""

import inspect
import json
import random
import subprocess
import sys
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.runtime.kernels import selection
from batchrun.runtime.kernels.plain import NO_WINDOW, USUAL, PlainKernels
from batchrun.runtime.kernels.triton import attention, delta, pieces, product, rowwise, sampling
from batchrun.runtime.kernels.triton.launches import Card, TritonKernels
from batchrun.runtime.models.config import read_config
from batchrun.runtime.scheduling.layout import lay_out
from batchrun.runtime.scheduling.step import Segment, Step
from batchrun.runtime.scheduling.tree import Run
from tests.runtime.kernels import test_kernels as common
from tests.runtime.kernels.test_delta import assert_delta_rule_is_right
from tests.runtime.kernels.test_products import assert_experts_are_right, assert_quantised_products_are_right
from tests.runtime.test_decoding import assert_filters_are_right, assert_random_bits_are_numpys
from tests.support import torch_signatures
from tests.support.cases import quick

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPES = [torch.float32, torch.bfloat16 if HAS_GPU else torch.float16]
on_any_gpu = pytest.mark.gpu if HAS_GPU else lambda test: test


def triton_kernels(heads, dtype=torch.float32, nonlinearities=USUAL):
    return TritonKernels(DEVICE, dtype, Card.of(DEVICE) if HAS_GPU else Card(9, 4), heads, nonlinearities)


def assert_step_is_right(step, heads, window=NO_WINDOW, nonlinearities=USUAL):
    torch.manual_seed(0)
    cache, queries = torch.randn(2, heads[1], 3000, heads[2]), 2 * torch.randn(len(step.positions), *heads[::2])
    got = triton_kernels(heads, nonlinearities=nonlinearities).plan_attention(step, window)(
        queries.to(DEVICE), cache.to(DEVICE)
    )
    expected = common.attend_row_by_row(step, window, queries, cache, nonlinearities.score_cap)
    torch.testing.assert_close(got.cpu().double(), expected, atol=2e-5, rtol=0)


@on_any_gpu
@pytest.mark.parametrize("dtype", quick(HAS_GPU, DTYPES[::-1]))
def test_attention_on_random_trees(dtype):
    seeds = 4 if HAS_GPU or dtype == torch.float32 else 1  # The interpreter is slow.
    common.assert_attention_is_right(partial(triton_kernels, dtype=dtype), seeds, dims=(64, 256, 128, 24))


@on_any_gpu
@pytest.mark.parametrize("window", [NO_WINDOW, 700])
def test_a_long_decode_splits_its_keys(window):
    segments = np.array([Segment(0, 1, 1, 900, 0, 1802), Segment(1, 2, 2, 5, 1990, 12)])
    step = Step(positions=np.array([1801, 2001]), segments=segments)
    assert len(pieces.cut(step.segments, 2, 64, 8).partial_rows) > 4
    assert_step_is_right(step, (4, 2, 64), window)


@on_any_gpu
def test_a_draft_tree_needs_no_mask_besides_its_segments():
    chance, root = random.Random(0), Run(None, 0, [], 0)
    nodes = [Run(root, 0, [0] * 90, 90, slot=0, num_computed=[89, 0, 0])]
    for slot in range(90, 115):
        parent = chance.choice(nodes[-4:])
        nodes.append(Run(parent, parent.position + parent.size, [0], 1, slot=slot))
    step = lay_out(dict.fromkeys(nodes, 1), {}, 0)
    assert len(set(step.positions)) < len(nodes) == len(step.slots)
    assert_step_is_right(step, (4, 1, 64))


def test_every_key_of_every_query_is_in_exactly_one_piece():
    for seed in range(40):
        chance = random.Random(seed)
        group, wide = chance.choice([1, 3, 7, 32]), chance.choice([32, 128])
        for step in common.random_steps(chance):
            segments = [each._replace(length=each.length * 5) for each in step.each_segment()]
            plan, keys_read = pieces.cut(np.array(segments), group, wide, chance.choice([1, 300])), 0
            for table, most in ((plan.wide, wide), (plan.narrow, pieces.NARROW)):
                assert table[0, 0] == len(table) - 1
                for first, end, _, _, length, shift in table[1:].tolist():
                    assert 0 < end - first <= most and plan.partial_rows[first // group + shift] == first // group
                    keys_read += (end - first) * length
            assert keys_read == sum((each.row_end - each.row_start) * group * each.length for each in segments)


@on_any_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "size"), [(1, 6), (5, 70), (3, 128), (2, 1100)])
def test_row_operations(dtype, rows, size):
    tolerance = {"rtol": 1e-4, "atol": 1e-5} if dtype == torch.float32 else {"rtol": 2e-2, "atol": 1e-3}
    common.assert_row_operations_match_their_twins(triton_kernels((6, 2, size), dtype), rows, size, **tolerance)


@on_any_gpu
@pytest.mark.parametrize("dtype", quick(1, DTYPES))
def test_quantised_products_and_experts(dtype):
    kernels = triton_kernels((1, 1, 16), dtype)
    assert_quantised_products_are_right(kernels, 16 if HAS_GPU else 8, (0, 5, 70), (64, 136))
    assert_experts_are_right(kernels, [(5, 2, 3), (3, 2, 90), (4, 4, 0), (9, 3, 20)])
    assert kernels.can_be_captured


@on_any_gpu
def test_a_soft_cap_and_a_gelu_gate():
    step = Step(positions=np.arange(90, 99), segments=np.array([Segment(0, 9, 9, 5, 0, 99)]))
    assert_step_is_right(step, (4, 2, 64), nonlinearities=common.GEMMAS)
    kernels = triton_kernels((6, 2, 70), nonlinearities=common.GEMMAS)
    common.assert_row_operations_match_their_twins(kernels, 3, 70, rtol=1e-4, atol=1e-4)


@on_any_gpu
def test_sampling():
    assert_filters_are_right(triton_kernels((1, 1, 16)), 64 if HAS_GPU else 12)
    assert_random_bits_are_numpys(triton_kernels((1, 1, 16)))


@on_any_gpu
def test_delta_rule():
    assert_delta_rule_is_right(triton_kernels((1, 1, 16)), range(4), (1, 1, 2, 131 if HAS_GPU else 5))


@pytest.mark.skipif(HAS_GPU, reason="a stand-in takes the place of flash attention")
@pytest.mark.parametrize(("flash_seconds", "name"), quick(1, [(0.5, "triton+flash"), (0.95, "triton")]))
def test_flash_attention_takes_the_prefill_only_where_it_is_clearly_faster(
    tiny_model, monkeypatch, flash_seconds, name
):
    calls, seconds = [], iter([1, flash_seconds])

    def flash(*arguments, **named):
        calls.append(1)
        return common.flash_stand_in(*arguments, **named)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    race, plain = selection._prefill_seconds, PlainKernels(DEVICE, torch.float32)
    monkeypatch.setattr(selection, "_RACE_PREFIX", 8)
    monkeypatch.setattr(
        selection, "_prefill_seconds", lambda *given: race(plain, plain.plan_attention, given[2]) and next(seconds)
    )
    kernels = triton_kernels((4, 2, 16))
    selection.add_flash_attention(kernels, read_config(find_checkpoint(str(tiny_model), None)), pytest.fail)
    assert kernels.name == name
    for rows in (1, 40):
        calls.clear()
        step = Step(positions=np.arange(rows), segments=np.array([Segment(0, rows, rows, 0, 0, rows)]))
        kernels.plan_attention(step, NO_WINDOW)(torch.ones(rows, 4, 16), torch.ones(2, 2, 40, 16))
        assert bool(calls) == (rows == 40 and "flash" in name)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "most_shared_bytes"), [(90, 227 << 10), (80, 99 << 10)])
def test_every_kernel_compiles_ahead_of_time_and_spills_nothing(capability, most_shared_bytes, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, "-m", "tests.support.triton_compile", str(capability)]
    done = subprocess.run(command, cwd=torch_signatures.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    used = json.loads(done.stdout)
    kernels = {
        name
        for module in (attention, delta, product, rowwise, sampling)
        for name, each in vars(module).items()
        if hasattr(each, "fn")
    }
    assert {name.split()[0] for name in used} == {name for name in kernels if name[0] != "_"}
    assert max(shared for shared, _ in used.values()) <= most_shared_bytes
    assert [name for name, (_, spilled) in used.items() if spilled] == []


def test_cuda_calls_fit_the_signatures_of_the_oldest_and_the_installed_torch():
    calls = list(torch_signatures.cuda_calls())
    assert {"graph", "Event.record", "mem_get_info"} <= {name for name, _, _ in calls}
    for name, count, keywords in calls:
        oldest = inspect.signature(eval(f"lambda {torch_signatures.OLDEST[name]}: None"))
        oldest.bind(*range(count), **dict.fromkeys(keywords))
        installed = inspect.signature(attrgetter(name)(torch.cuda))
        installed.bind(*range(count + ("." in name)), **dict.fromkeys(keywords))
