"""Compares batchrun's matrix products with the same products in double precision.

A matrix's "depth" is its number of inputs, and its "width" is its number of outputs. A "gated" product stacks two
matrices, gate and up, and returns SiLU(gate(x)) * up(x). "Plain" kernels are ordinary PyTorch, and "native" ones are
C++, with a "variant" for each instruction set.
"""

import gc
import math
import random
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from batchrun.runtime.kernels.dynamic_int8 import DynamicInt8
from batchrun.runtime.kernels.plain import PlainKernels, Weight
from batchrun.runtime.kernels.quantised import FP8, Quantised, in_int8
from tests.support.kernels import CPU, NATIVE, native_kernels

# These sizes lie near the boundaries at which the C++ kernel divides its work. It splits rows into tiles and blocks,
# inputs into groups and chunks, and outputs into vectors and panels (see csrc/product.h).
ROW_COUNTS = [0, 1, 5, 6, 7, 17, 50, 410, 530]
DEPTHS = [2, 7, 66, 128, 190, 578, 3100]
WIDTHS = [1, 17, 32, 64, 70]
NATIVE_AND_PLAIN = [*NATIVE, ("plain", torch.float32)]


class DenseCase(NamedTuple):
    inputs: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    is_gated: bool


class KnownMatrix(NamedTuple):
    stored: Weight  # The dense or quantised matrix that the kernel gets.
    exact: torch.Tensor  # The values that `stored` represents, in double precision.


class ExpertCase(NamedTuple):
    num_experts: int
    num_chosen: int  # The number of experts that each row is routed to.
    num_rows: int


def kernels_of(variant, dtype):
    return PlainKernels(CPU, dtype) if variant == "plain" else native_kernels(variant, dtype)


def gated(sums):
    gates, ups = sums.chunk(2, -1)
    return F.silu(gates) * ups


def with_bias_and_gate(sums, bias, is_gated):
    if bias is not None:
        sums = sums + bias.double()
    return gated(sums) if is_gated else sums


def assert_is_product(got, sums, bias, is_gated):
    """Check every output against the exact product `sums`, allowing for rounding to the output's dtype."""
    if got.dtype != torch.bfloat16:
        rounding = 1e-5
    elif is_gated:
        rounding = 2**-5  # If the gate is a separate operation, its inputs have been rounded to bf16 too.
    else:
        rounding = 2**-8
    torch.testing.assert_close(got.double(), with_bias_and_gate(sums, bias, is_gated), atol=1e-4, rtol=rounding)


def assert_is_within_rounding(got, expected):
    """Check that the norm of the error is small relative to the norm of the result.

    A weight is rounded when it is dequantised to 16 bits, so the error scales with the terms of a sum, not with the sum
    itself. An element-wise check would fail wherever the terms cancel out.
    """
    tolerance = 1e-5 if got.dtype == torch.float32 else 0.03
    assert got.shape == expected.shape
    assert (got - expected).norm() <= tolerance * (expected.norm() + 1)


def ragged_cases(dtype):
    """Yield random dense products, mostly of sizes that the kernel's tile sizes do not divide."""
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        num_rows = rng.choice(ROW_COUNTS)
        depth = rng.choice(DEPTHS)
        width = rng.choice(WIDTHS)
        is_gated = rng.random() < 0.4
        weight_dtype = rng.choice([dtype, torch.bfloat16])
        weight_rows = 2 * width if is_gated else width
        weight = (torch.randn(weight_rows, depth) / depth**0.5).to(weight_dtype)
        bias = rng.choice([torch.randn(weight_rows).to(dtype), None])
        yield DenseCase(torch.randn(num_rows, depth).to(dtype), weight, bias, is_gated)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
@pytest.mark.parametrize("threads", [1, 5])
def test_products_on_ragged_shapes(variant, dtype, threads):
    kernels = native_kernels(variant, dtype, threads)
    for inputs, weight, bias, is_gated in ragged_cases(dtype):
        product = kernels.linear(weight, bias, is_gated)
        assert_is_product(product(inputs), inputs.double() @ weight.double().T, bias, is_gated)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_int8_products_match_the_pytorch_version_on_ragged_shapes(variant, dtype):
    kernels = native_kernels(variant, dtype)
    for inputs, weight, bias, is_gated in ragged_cases(dtype):
        quantised = DynamicInt8.of(weight)
        product = kernels.dynamic_int8_linear(quantised, bias, is_gated)
        assert_is_product(product(inputs), quantised.multiply(inputs).double(), bias, is_gated)


def random_quantised(rng, width, depth):
    """Return a random INT4, INT8 or FP8 matrix, with a random group size, and with or without offsets."""
    bits, code_type = rng.choice([(4, torch.int8), (8, torch.int8), (8, FP8)])
    group = rng.choice([16, 32, 128, depth])
    limit = 2 ** (bits - 1)
    values = torch.randint(-limit, limit, (width, depth), dtype=torch.int8)
    value_range = limit
    if code_type == FP8:
        is_nan = (values & 127) == 127  # In FP8, NaN has every bit set below the sign.
        values = values.masked_fill(is_nan, 0).view(FP8)
        value_range = 3 * limit  # This is roughly FP8's largest value, 448.
    scales, offsets = torch.rand(2, width, math.ceil(depth / group)) / depth**0.5
    scales = scales / value_range
    has_offsets = rng.choice([False, True])
    if not has_offsets:
        offsets = torch.zeros_like(offsets)
    group_of_input = torch.arange(depth) // group
    exact = values.double() * scales.double()[:, group_of_input] + offsets.double()[:, group_of_input]
    return KnownMatrix(Quantised.of(values, bits, scales, offsets, group), exact)


def assert_quantised_products_are_right(kernels, num_cases, row_counts=ROW_COUNTS, depths=(7, 64, 136, 1096)):
    rng = random.Random(0)
    torch.manual_seed(0)
    device = kernels.device
    for _ in range(num_cases):
        num_rows = rng.choice(row_counts)
        depth = rng.choice(depths)
        width = rng.choice(WIDTHS)
        is_gated = rng.random() < 0.4
        weight_rows = 2 * width if is_gated else width
        matrix = random_quantised(rng, weight_rows, depth)
        inputs = torch.randn(num_rows, depth).to(kernels.dtype)
        bias = torch.randn(weight_rows).to(kernels.dtype)

        product = kernels.product(matrix.stored.to(device), bias.to(device), is_gated)
        got = product(inputs.to(device)).cpu()
        sums = inputs.double() @ matrix.exact.T
        if kernels.dtype == torch.float32:
            assert_is_product(got, sums, bias, is_gated)
        else:
            assert_is_within_rounding(got, with_bias_and_gate(sums, bias, is_gated))


@pytest.mark.parametrize(("variant", "dtype"), [*NATIVE_AND_PLAIN, ("plain", torch.bfloat16)])
def test_quantised_products_on_ragged_shapes(variant, dtype):
    assert_quantised_products_are_right(kernels_of(variant, dtype), num_cases=80)


def random_expert_matrix(case_number, width, depth):
    """Return a dense matrix for an even `case_number`, and a quantised one for an odd number.

    The number also seeds the choice of quantisation, so that all the experts of one case use the same kind.
    """
    if case_number % 2:
        return random_quantised(random.Random(case_number), width, depth)
    weight = (torch.randn(width, depth) / depth**0.5).bfloat16()
    return KnownMatrix(weight, weight.double())


def assert_experts_are_right(kernels, cases):
    torch.manual_seed(0)
    device = kernels.device
    size = 72
    inner_size = 40
    for case_number, (num_experts, num_chosen, num_rows) in enumerate(cases):
        experts = []
        for _ in range(num_experts):
            gate_up = random_expert_matrix(case_number, 2 * inner_size, size)
            down = random_expert_matrix(case_number, size, inner_size)
            experts.append((gate_up, down))
        inputs = torch.randn(num_rows, size).to(kernels.dtype)
        router_logits = torch.randn(num_rows, num_experts) + torch.randn(num_experts)  # Some experts are popular.
        routing_weights, chosen = router_logits.softmax(1).topk(num_chosen)

        expected = torch.zeros(num_rows, size, dtype=torch.float64)
        for row, rank in np.ndindex(num_rows, num_chosen):
            gate_up, down = experts[chosen[row, rank]]
            inner = gated(gate_up.exact @ inputs[row].double())
            expected[row] += routing_weights[row, rank] * (down.exact @ inner)

        mix = kernels.experts((gate_up.stored.to(device), down.stored.to(device)) for gate_up, down in experts)
        got = mix(inputs.to(device), chosen.to(device), routing_weights.to(device))
        assert_is_within_rounding(got.cpu(), expected)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE_AND_PLAIN)
def test_experts_match_a_row_by_row_reference(variant, dtype):
    cases = [
        ExpertCase(num_experts=1, num_chosen=1, num_rows=1),
        ExpertCase(num_experts=3, num_chosen=2, num_rows=600),
        ExpertCase(num_experts=30, num_chosen=4, num_rows=50),
        ExpertCase(num_experts=30, num_chosen=2, num_rows=3),
        ExpertCase(num_experts=4, num_chosen=4, num_rows=0),
        ExpertCase(num_experts=9, num_chosen=3, num_rows=130),
    ]
    assert_experts_are_right(kernels_of(variant, dtype), cases)


def test_quantised_weights_are_freed_without_a_garbage_collection():
    weight = torch.randn(8, 64)
    in_int8(weight)  # Warm up: the first call imports torchao, which keeps that call's local variables alive.
    gc.disable()
    try:
        weak_reference = weakref.ref(in_int8(weight).codes)
        assert weak_reference() is None
    finally:
        gc.enable()


def test_dynamic_int8_matches_its_documented_formula():
    """Follow dynamic_int8.py in NumPy: balance the channels, mix them by a Hadamard transform, and round to 8 bits."""

    def rounded(values):
        scales = np.abs(values).max(-1, keepdims=True) / 127
        return np.rint(values / scales) * scales

    inputs, weight = np.random.default_rng(0).normal(size=(2, 9, 256))
    hadamard = np.empty((64, 64))
    for row, column in np.ndindex(hadamard.shape):
        hadamard[row, column] = (-1) ** (row & column).bit_count()
    mixing = np.kron(np.eye(4), hadamard) / 8  # There are 4 blocks. Dividing by sqrt(64) makes each one orthogonal.
    channel_rms = np.sqrt((weight**2).mean(0))
    input_groups = (inputs * channel_rms @ mixing).reshape(9, 2, 128)  # A group of 128 inputs shares a scale.
    expected = rounded(input_groups).reshape(9, 256) @ rounded(weight / channel_rms @ mixing).T

    got = DynamicInt8.of(torch.tensor(weight).float()).multiply(torch.tensor(inputs).float())
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE_AND_PLAIN)
def test_int8_handles_outliers_and_zeros_and_propagates_nan_and_infinity(variant, dtype):
    torch.manual_seed(0)
    inputs = torch.randn(8, 320)
    weight = torch.randn(40, 320)
    outlier_channel = 3
    inputs[:, outlier_channel] *= 300
    weight[:, outlier_channel] /= 300
    zero_output = 7
    weight[zero_output] = 0
    unused_channel = 9
    weight[:, unused_channel] = 0
    # The first three rows are special, and the rest ordinary.
    inputs[0] = 0
    inputs[1, 200] = torch.nan
    inputs[2, 319] = torch.inf

    product = kernels_of(variant, dtype).dynamic_int8_linear(DynamicInt8.of(weight), None)
    got = product(inputs.to(dtype)).float()

    assert not got[0].any()
    assert not got[1:3].isfinite().any()
    assert not got[3:, zero_output].any()
    assert (got[3:] - inputs[3:] @ weight.T).norm() < 0.015 * got[3:].norm()


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
@pytest.mark.parametrize("store", [torch.clone, DynamicInt8.of, in_int8])
def test_a_rows_result_does_not_depend_on_its_batch(variant, dtype, store):
    torch.manual_seed(0)
    weight = store(torch.randn(70, 700).bfloat16())
    product = native_kernels(variant, dtype).product(weight, None)
    inputs = torch.randn(130, 700).to(dtype)
    assert product(inputs)[-3:].equal(product(inputs[-3:]))


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_codes_give_the_same_bits_for_a_few_rows_as_for_many(variant, dtype):
    """A few rows may widen the codes in registers, and many rows do it through a buffer."""
    rng = random.Random(0)
    torch.manual_seed(0)
    inputs = torch.randn(60, 1096).to(dtype)
    for _ in range(30):
        matrix = random_quantised(rng, 70, 1096)
        product = native_kernels(variant, dtype).product(matrix.stored, None)
        in_large_batch = product(inputs)
        for num_rows in range(1, 8):
            assert product(inputs[:num_rows]).equal(in_large_batch[:num_rows])
