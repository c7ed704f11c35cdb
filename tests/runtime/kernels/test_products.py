"""Our matrix products, against the same sums in double precision."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.quantised import FP8, Quantised, in_int8
from tests.support.kernels import CPU, NATIVE, native_kernels

# Beside each edge: of a tile, a block of rows, a group, a chunk, a vector and a panel.
ROWS, DEPTHS, WIDTHS = [0, 1, 5, 6, 7, 17, 50, 410, 530], [2, 7, 66, 128, 190, 578, 3100], [1, 17, 32, 64, 70]


def ragged_cases(dtype):
    chance = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        rows, depth, width = map(chance.choice, (ROWS, DEPTHS, WIDTHS))
        is_gated, stored = chance.random() < 0.4, chance.choice([dtype, torch.bfloat16])
        weight = (torch.randn(width * (1 + is_gated), depth) / depth**0.5).to(stored)
        bias = chance.choice([torch.randn(len(weight)).to(dtype), None])
        yield torch.randn(rows, depth).to(dtype), weight, bias, is_gated


def assert_is_product(got, sums, bias, is_gated):
    sums = sums + (0 if bias is None else bias.double())
    expected = F.silu(sums.chunk(2, 1)[0]) * sums.chunk(2, 1)[1] if is_gated else sums
    # Where the gate is a step of its own, bf16 is rounded before it too.
    rounding = 2**-8 * (1 + 7 * is_gated) if got.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(got.double(), expected, atol=1e-4, rtol=rounding)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
@pytest.mark.parametrize("threads", [1, 5])
def test_products_on_ragged_shapes(variant, dtype, threads):
    kernels = native_kernels(variant, dtype, threads)
    for inputs, weight, bias, is_gated in ragged_cases(dtype):
        got = kernels.linear(weight, bias, is_gated)(inputs)
        assert_is_product(got, inputs.double() @ weight.double().T, bias, is_gated)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_int8_products_match_their_twin_on_ragged_shapes(variant, dtype):
    kernels = native_kernels(variant, dtype)
    for inputs, weight, bias, is_gated in ragged_cases(dtype):
        got = kernels.dynamic_int8_linear(DynamicInt8.of(weight), bias, is_gated)(inputs)
        assert_is_product(got, DynamicInt8.of(weight).multiply(inputs).double(), bias, is_gated)


def random_quantised(chance, width, depth):
    """And what it stands for, in double precision."""
    bits, kind = chance.choice([(4, torch.int8), (8, torch.int8), (8, FP8)])
    group, size = chance.choice([16, 32, 128, depth]), 2 ** (bits - 1) * (3 if kind == FP8 else 1)
    values = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (width, depth), dtype=torch.int8)
    values = values.masked_fill(values & 127 == 127, 0).view(FP8) if kind == FP8 else values  # But for NaN, any byte.
    scales, offsets = torch.rand(2, width, -(-depth // group)) / depth**0.5
    scales, offsets, groups = scales / size, offsets * chance.choice([0, 1]), torch.arange(depth) // group
    weight = values.double() * scales.double()[:, groups] + offsets.double()[:, groups]
    return Quantised.of(values, bits, scales, offsets, group), weight


def assert_quantised_products_are_right(kernels, count, all_rows=ROWS, depths=(7, 64, 136, 1096)):
    chance = random.Random(0)
    torch.manual_seed(0)
    for _ in range(count):
        rows, depth, width, is_gated = *map(chance.choice, (all_rows, depths, WIDTHS)), chance.random() < 0.4
        (quantised, weight), inputs = random_quantised(chance, width * (1 + is_gated), depth), torch.randn(rows, depth)
        bias, inputs = torch.randn(len(weight)).to(kernels.dtype), inputs.to(kernels.dtype)
        product = kernels.product(quantised.to(kernels.device), bias.to(kernels.device), is_gated)
        got, sums = product(inputs.to(kernels.device)).cpu(), inputs.double() @ weight.T
        if kernels.dtype == torch.float32:
            assert_is_product(got, sums, bias, is_gated)
        else:
            assert_is_within_rounding(got, gated(sums + bias) if is_gated else sums + bias)


def gated(sums):
    return F.silu(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1]


def assert_is_within_rounding(got, expected):
    """In 16 bits a widened weight is rounded, so an error follows the size of the terms and not that of their sum."""
    assert got.shape == expected.shape
    assert (got - expected).norm() <= (1e-5 if got.dtype == torch.float32 else 0.03) * (expected.norm() + 1)


@pytest.mark.parametrize(("variant", "dtype"), [*NATIVE, (None, torch.float32), (None, torch.bfloat16)])
def test_quantised_products_on_ragged_shapes(variant, dtype):
    assert_quantised_products_are_right(native_kernels(variant, dtype) if variant else PlainKernels(CPU, dtype), 80)


def assert_experts_are_right(kernels, cases):
    torch.manual_seed(0)
    for seed, (count, num_chosen, rows) in enumerate(cases):

        def matrix(width, depth, seed=seed):
            if seed % 2:
                return random_quantised(random.Random(seed), width, depth)
            weight = (torch.randn(width, depth) / depth**0.5).bfloat16()
            return weight, weight.double()

        experts, inputs = [(matrix(2 * 40, 72), matrix(72, 40)) for _ in range(count)], torch.randn(rows, 72)
        shares, chosen = (torch.randn(rows, count) + torch.randn(count)).softmax(1).topk(num_chosen)
        inputs, expected = inputs.to(kernels.dtype), torch.zeros(rows, 72, dtype=torch.float64)
        for row, place in np.ndindex(rows, num_chosen):
            (_, first), (_, second) = experts[chosen[row, place]]
            expected[row] += shares[row, place] * (second @ gated(first @ inputs[row].double()))
        mix = kernels.experts((x.to(kernels.device), y.to(kernels.device)) for (x, _), (y, _) in experts)
        assert_is_within_rounding(mix(*(x.to(kernels.device) for x in (inputs, chosen, shares))).cpu(), expected)


@pytest.mark.parametrize(("variant", "dtype"), [*NATIVE, (None, torch.float32)])
def test_experts_against_each_rows_own_sum(variant, dtype):
    kernels = native_kernels(variant, dtype) if variant else PlainKernels(CPU, dtype)
    assert_experts_are_right(kernels, [(1, 1, 1), (3, 2, 600), (30, 4, 50), (30, 2, 3), (4, 4, 0), (9, 3, 130)])


def test_quantised_weights_are_freed_without_a_garbage_collection():
    weight = torch.randn(8, 64)
    in_int8(weight)  # The first call imports torchao, which keeps that call's frame.
    gc.disable()
    try:
        integers = weakref.ref(in_int8(weight).codes)
        assert integers() is None
    finally:
        gc.enable()


def test_the_int8_recipe_is_the_documented_one():
    def rounded(values):
        step = np.abs(values).max(-1, keepdims=True) / 127
        return np.rint(values / step) * step

    inputs, weight = np.random.default_rng(0).normal(size=(2, 9, 256))
    signs = [[(-1) ** (i & j).bit_count() for i in range(64)] for j in range(64)]
    mixing, sizes = np.kron(np.eye(4), signs) / 8, np.sqrt((weight**2).mean(0))
    expected = (
        rounded((inputs * sizes @ mixing).reshape(9, 2, 128)).reshape(9, 256) @ rounded(weight / sizes @ mixing).T
    )
    got = DynamicInt8.of(torch.tensor(weight).float()).multiply(torch.tensor(inputs).float())
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(("variant", "dtype"), [*NATIVE, (None, torch.float32)])
def test_int8_survives_outliers_and_zeros_and_passes_on_what_is_not_finite(variant, dtype):
    kernels = native_kernels(variant, dtype) if variant else PlainKernels(CPU, dtype)
    torch.manual_seed(0)
    inputs, weight = torch.randn(8, 320), torch.randn(40, 320)
    inputs[:, 3], weight[:, 3] = 300 * inputs[:, 3], weight[:, 3] / 300
    inputs[0], weight[:, 9], weight[7] = 0, 0, 0
    inputs[1, 200], inputs[2, 319] = torch.nan, torch.inf
    got = kernels.dynamic_int8_linear(DynamicInt8.of(weight), None)(inputs.to(dtype)).float()
    assert not got[0].any() and not got[3:, 7].any() and not got[1:3].isfinite().any()
    assert (got[3:] - inputs[3:] @ weight.T).norm() < 0.015 * got[3:].norm()


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
@pytest.mark.parametrize("kind", [torch.clone, DynamicInt8.of, in_int8])
def test_a_rows_result_does_not_depend_on_its_batch(variant, dtype, kind):
    torch.manual_seed(0)
    product = native_kernels(variant, dtype).product(kind(torch.randn(70, 700).bfloat16()), None)
    inputs = torch.randn(130, 700).to(dtype)
    assert product(inputs)[-3:].equal(product(inputs[-3:]))
