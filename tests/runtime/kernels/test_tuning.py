"""Tests how a GPU chooses among ways of doing the same work. The times are made up, so nothing here is timed."""

import random

import pytest
import torch

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.runtime.kernels import selection, tuning
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.kernels.triton import stack, ways
from batchrun.runtime.kernels.triton.card import Card
from batchrun.runtime.kernels.tuning import Tuner
from batchrun.runtime.models.config import read_config
from tests.runtime.kernels.test_products import assert_is_within_rounding, random_quantised
from tests.runtime.kernels.test_triton import DEVICE, HALF_PRECISION, on_any_gpu, triton_kernels
from tests.support.cases import slow_after


def failing():
    raise RuntimeError("out of shared memory")


def test_the_fastest_is_chosen_once_for_each_card(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "seconds_of", lambda work: work())
    assert Tuner(tmp_path, "A100").fastest("task", {"a": failing, "b": lambda: 2, "c": lambda: 1}) == "c"
    other_times = {"a": lambda: 1, "b": lambda: 2, "c": lambda: 3}
    assert Tuner(tmp_path, "A100").fastest("task", other_times) == "c"
    assert Tuner(tmp_path, "H100").fastest("task", other_times) == "a"


def test_no_choice_is_kept_if_every_candidate_fails(tmp_path):
    assert Tuner(tmp_path, "A100").fastest("task", {"a": failing, "b": failing}) == "a"
    assert not any(tmp_path.iterdir())


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "seconds_of", lambda work: work())
    candidates = {"a": lambda: 2, "b": lambda: 1}
    Tuner(tmp_path, "A100").fastest("task", candidates)
    (file,) = tmp_path.iterdir()
    file.write_bytes(b"\xff")
    assert Tuner(tmp_path, "A100").fastest("task", candidates) == file.read_text() == "b"
    assert Tuner(file / "folder", "A100").fastest("task", candidates) == "b"


@on_any_gpu
@pytest.mark.parametrize("seed", slow_after(2, range(8)))
def test_every_way_gives_the_product(seed, monkeypatch):
    monkeypatch.setattr(stack, "MAX_WIDENED_BYTES", 1)  # The matrix is then widened in three parts.
    torch.manual_seed(seed)
    matrix = random_quantised(random.Random(seed), width=150, depth=96)
    bias = torch.randn(1, 150).to(DEVICE, HALF_PRECISION)
    inputs = torch.randn(140, 96).to(DEVICE, HALF_PRECISION)
    stacked = stack.Stack([matrix.stored.to(DEVICE)], HALF_PRECISION, has_fp8=False, biases=bias)
    for way in {way for load in ways.loads_of(HALF_PRECISION, has_experts=False) for way in load.ways}:
        got = ways.multiply(stacked, way, inputs, routes=None)
        assert_is_within_rounding(got.cpu(), inputs.cpu().double() @ matrix.exact.T + bias.cpu())


def small_matrix(columns=None):
    codes = torch.randint(-8, 8, (32, 32), dtype=torch.int8)
    return Quantised.of(codes, 4, torch.rand(32, 2), None, group=16, columns=columns).to(DEVICE)


@on_any_gpu
def test_the_chosen_way_is_used_and_a_wrong_one_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "seconds_of", lambda work: 0 if work.args[1] is ways.WIDENED else 1)
    monkeypatch.setattr(ways, "_MAX_TRIED_PAIRS", 40)
    matrix = small_matrix()
    inputs = torch.randn(50, 32).to(DEVICE, HALF_PRECISION)
    expected = inputs.float() @ matrix.float().T

    kernels = triton_kernels(dtype=HALF_PRECISION)
    kernels.ways.tuner = Tuner(tmp_path, "card")
    product = kernels.product(matrix, None)
    with monkeypatch.context() as patch:
        patch.delattr(stack.Stack, "multiply")  # Without timing, 50 rows would take that way.
        assert_is_within_rounding(product(inputs), expected)
    assert kernels.failed == []

    right = stack.Stack.multiply_widened
    monkeypatch.setattr(stack.Stack, "multiply_widened", lambda *arguments: right(*arguments).roll(1, 1))
    kernels = triton_kernels(dtype=HALF_PRECISION)
    kernels.ways.tuner = Tuner(tmp_path, "card")
    assert_is_within_rounding(kernels.product(matrix, None)(inputs), expected)
    assert kernels.name == "triton+plain_quantised_linear"
    assert "on the model's weights" in kernels.notices[0]


@on_any_gpu
def test_experts_pass_the_check_on_their_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(ways, "_MAX_TRIED_PAIRS", 40)
    kernels = triton_kernels()
    kernels.ways.tuner = Tuner(tmp_path, "card")
    kernels.experts([(small_matrix(), small_matrix()) for _ in range(3)])
    assert (kernels.failed, kernels.notices) == ([], [])


@on_any_gpu
def test_experts_in_activation_order_get_a_notice():
    kernels = triton_kernels()
    matrix = small_matrix(columns=torch.randperm(32))
    kernels.experts([(matrix, matrix)])
    assert not kernels.can_be_captured
    assert "activation order" in kernels.notices[0]


@on_any_gpu
def test_attention_takes_the_tiling_that_is_fastest_and_is_then_checked(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(Card, "of", lambda device: Card(80, processors=4))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    monkeypatch.setattr(selection, "_TIMED_DOCUMENT_TOKENS", 8)
    monkeypatch.setattr(selection, "_TIMED_QUESTIONS", 1)
    seconds = iter([3, 1, 2])
    monkeypatch.setattr(tuning, "seconds_of", lambda work: work().isfinite().all() and next(seconds))
    config = read_config(find_checkpoint(str(tiny_model), revision=None))

    kernels = selection._triton_kernels(DEVICE, HALF_PRECISION, config, pytest.fail, ["plan_attention"])

    planner = kernels.attention_planner(config.heads)
    assert planner.wide_tiling == planner.wide_tilings[1]
    assert kernels.ways.tuner is not None
    assert len(list((tmp_path / "batchrun" / "tuning").iterdir())) == 1
