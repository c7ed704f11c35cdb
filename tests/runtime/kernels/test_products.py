"""Our matrix products, against the same sums in double precision."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from batchrun.runtime.kernels.dynamic_int8 import QuantisedWeight
from batchrun.runtime.kernels.int8 import quantised
from batchrun.runtime.kernels.plain import PlainKernels
from tests.support.kernels import CPU, NATIVE, native_kernels

# Beside each edge: of a tile, a block of rows, a group, a chunk, a vector and a panel.
ROWS, DEPTHS, WIDTHS = [0, 1, 5, 6, 7, 50, 410], [2, 7, 66, 128, 190, 578, 3100], [1, 17, 32, 64, 70]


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
        got = kernels.dynamic_int8_linear(weight, bias, is_gated)(inputs)
        assert_is_product(got, QuantisedWeight.of(weight).multiply(inputs).double(), bias, is_gated)


@pytest.mark.parametrize("variant", [variant for variant, dtype in NATIVE if dtype == torch.float32])
def test_products_with_int8_weights_on_ragged_shapes(variant):
    kernels = native_kernels(variant, torch.float32)
    for inputs, weight, bias, is_gated in ragged_cases(torch.float32):
        integers = torch.randint(-128, 128, weight.shape, dtype=torch.int8)
        scales = (torch.rand(len(weight)) / 64 / weight.shape[1] ** 0.5).bfloat16()
        got = kernels.int8_linear(integers, scales, bias, is_gated)(inputs)
        assert_is_product(got, inputs.double() @ integers.double().T * scales.double(), bias, is_gated)


def test_quantised_weights_are_freed_without_a_garbage_collection():
    weight = torch.randn(8, 64)
    quantised(weight)  # The first call imports torchao, which keeps that call's frame.
    gc.disable()
    try:
        integers = weakref.ref(quantised(weight)[0])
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
    got = QuantisedWeight.of(torch.tensor(weight).float()).multiply(torch.tensor(inputs).float())
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(("variant", "dtype"), [*NATIVE, (None, torch.float32)])
def test_int8_survives_outliers_and_zeros_and_passes_on_what_is_not_finite(variant, dtype):
    kernels = native_kernels(variant, dtype) if variant else PlainKernels(CPU, dtype)
    torch.manual_seed(0)
    inputs, weight = torch.randn(8, 320), torch.randn(40, 320)
    inputs[:, 3], weight[:, 3] = 300 * inputs[:, 3], weight[:, 3] / 300
    inputs[0], weight[:, 9], weight[7] = 0, 0, 0
    inputs[1, 200], inputs[2, 319] = torch.nan, torch.inf
    got = kernels.dynamic_int8_linear(weight, None)(inputs.to(dtype)).float()
    assert not got[0].any() and not got[3:, 7].any() and not got[1:3].isfinite().any()
    assert (got[3:] - inputs[3:] @ weight.T).norm() < 0.015 * got[3:].norm()


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
@pytest.mark.parametrize("kind", ["linear", "dynamic_int8_linear"])
def test_a_rows_result_does_not_depend_on_its_batch(variant, dtype, kind):
    torch.manual_seed(0)
    product = getattr(native_kernels(variant, dtype), kind)(torch.randn(70, 700).bfloat16(), None)
    inputs = torch.randn(130, 700).to(dtype)
    if dtype == torch.bfloat16 and kind == "linear" and torch.cpu._is_amx_tile_supported():
        pytest.skip("oneDNN multiplies here")
    assert product(inputs)[-3:].equal(product(inputs[-3:]))
