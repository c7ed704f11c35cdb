"""Tests attention and the row operations (norms, gates and RoPE) in the plain, native and flash kernels.

"Plain" kernels are ordinary PyTorch, and "native" ones are C++, with a "variant" for each instruction set. Attention is
compared with a row-by-row reference. A row operation is compared with its "twin", the equivalent plain kernel.

A "step" is one forward pass, with a "row" for each token. A "slot" is one token's place in the KV cache, and a
"segment" is a range of slots that a range of rows attends to.
"""

import random
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from batchrun.runtime.config import Nonlinearities
from batchrun.runtime.kernels import native
from batchrun.runtime.kernels.flash import plan_flash
from batchrun.runtime.kernels.greedy import Masks
from batchrun.runtime.kernels.plain import NO_WINDOW, ExpertBiases, HeadNorms, Placement, PlainKernels
from batchrun.runtime.models.quantised.schemes import mxfp4_matrix
from batchrun.runtime.scheduling.scheduler import Scheduler
from tests.support import torch_signatures
from tests.support.engines import engine_of
from tests.support.kernels import CPU, NATIVE, native_kernels

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}
NUM_SLOTS = 2500
GEMMA_NONLINEARITIES = Nonlinearities(is_gelu=True, score_cap=3.0)

needs_native_kernels = pytest.mark.skipif(not NATIVE, reason="needs an x86-64 processor with AVX2")


def random_steps(rng):
    """Yield the steps that prefill some prompts with shared prefixes, and then decode two tokens of each."""
    step_tokens = rng.choice([40, 150, 400])
    scheduler = Scheduler(NUM_SLOTS, step_tokens, max_batch=32)
    document = [rng.randrange(9) for _ in range(rng.choice([1, 63, 200]))]
    for _ in range(rng.choice([1, 3, 12])):
        ending = [rng.randrange(3) for _ in range(rng.choice([0, 1, 9, 33]))]
        prefix = document[: rng.choice([1, 50, 999])]
        scheduler.add(None, prefix + ending, room=2)  # `room` is the number of tokens that may be generated.
    while not scheduler.is_idle:
        step, ready = scheduler.schedule()
        yield step
        for index, sequence in enumerate(ready):
            last_position = step.positions[step.logit_rows[index]]
            if last_position > sequence.prompt_length:
                scheduler.finish(sequence)
            else:
                # Append token 0, as if it had been sampled.
                scheduler.batch_slots.extend(np.array([sequence.batch_slot]), np.array([0]))


def slots_seen_by(row, step, window):
    """Return the KV cache slots that this row attends to."""
    slots = []
    position = step.positions[row]
    for segment in step.segment_list():
        if segment.row_start <= row < segment.row_end:
            for key in range(segment.length):
                distance = position - (segment.position + key)
                if 0 <= distance < window:
                    slots.append(segment.slot + key)
    return slots


def attend_row_by_row(step, window, queries, cache, score_cap=0, sinks=None):
    """Compute attention directly from its definition, in double precision."""
    num_rows, heads, dim = queries.shape
    group = heads // cache.shape[1]
    outputs = []
    for row in range(num_rows):
        slots = slots_seen_by(row, step, window)
        keys, values = cache[:, :, slots].double().repeat_interleave(group, 1)
        scores = torch.einsum("hd,hkd->hk", queries[row].double(), keys) / dim**0.5
        if score_cap:
            scores = score_cap * (scores / score_cap).tanh()
        if sinks is not None:
            scores = torch.cat([scores, sinks.double()[:, None]], 1)
            values = torch.cat([values, torch.zeros_like(values[:, :1])], 1)
        outputs.append(torch.einsum("hk,hkd->hd", scores.softmax(-1), values))
    return torch.stack(outputs)


def assert_attention_is_right(kernels_for, num_seeds=12, dims=(16, 24, 64, 128, 256, 512)):
    """Check attention on random prompts with shared prefixes.

    `kernels_for` returns the kernels to test, given the tuple (query heads, KV heads, head size).
    """
    for seed in range(num_seeds):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        kv_heads = rng.choice([1, 3])
        heads = kv_heads * rng.choice([1, 3, 4])
        dim = dims[seed % len(dims)]
        window = rng.choice([NO_WINDOW, NO_WINDOW, 1, 30, 100])
        kernels = kernels_for((heads, kv_heads, dim))
        # The first axis is keys or values. NaN exposes a kernel that uses a slot before it is written.
        cache = torch.full((2, kv_heads, NUM_SLOTS, dim), torch.nan, dtype=kernels.dtype)
        for step in random_steps(rng):
            num_rows = len(step.slots)
            cache[:, :, step.slots] = torch.randn(2, kv_heads, num_rows, dim).to(kernels.dtype)
            queries = (2 * torch.randn(num_rows, heads, dim)).to(kernels.dtype)
            attend = kernels.plan_attention(step, window)
            got = attend(queries.to(kernels.device), cache.to(kernels.device))
            expected = attend_row_by_row(step, window, queries, cache, kernels.nonlinearities.score_cap)
            torch.testing.assert_close(got.cpu().double(), expected, atol=TOLERANCE[kernels.dtype], rtol=0)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_plain_attention(dtype):
    assert_attention_is_right(lambda heads: PlainKernels(CPU, dtype))


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_native_attention(variant, dtype):
    assert_attention_is_right(lambda heads: native_kernels(variant, dtype))


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_native_attention_with_a_soft_cap(variant, dtype):
    kernels = native.NativeKernels(variant, native.library_path(variant), dtype, GEMMA_NONLINEARITIES)
    assert_attention_is_right(lambda heads: kernels, num_seeds=4)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
def test_a_native_gelu_gate_alone_and_after_a_product(variant, dtype):
    torch.manual_seed(0)
    kernels = native.NativeKernels(variant, native.library_path(variant), dtype, GEMMA_NONLINEARITIES)
    gate_up = (4 * torch.randn(9, 140)).to(dtype)
    gates, ups = gate_up.chunk(2, 1)
    expected = F.gelu(gates.double(), approximate="tanh") * ups
    # Multiplying by the identity matrix changes nothing, so this tests only the gate that is fused into the product.
    gated_identity = kernels.linear(torch.eye(140), None, is_gated=True)
    for got in (kernels.gate(gate_up), gated_identity(gate_up)):
        torch.testing.assert_close(got.double(), expected, atol=1e-4, rtol=TOLERANCE[dtype])


def row_operation_results(kernels, num_rows, size):
    """Yield every tensor that the row operations return or change, on seeded random inputs."""
    torch.manual_seed(0)
    device = kernels.device

    def activations(*shape):
        return torch.randn(shape).to(device, kernels.dtype)

    def floats(*shape):
        return torch.randn(shape).to(device)

    residual = floats(num_rows, size)
    cache = activations(2, 2, 50, size)
    angles = floats(num_rows, size // 2)
    yield kernels.add_and_norm(residual, activations(num_rows, size), floats(size), 1e-5)
    yield residual

    # The first half of a row, which goes through the activation function, gets the large values: up to about 300.
    magnitudes = torch.logspace(-2, 2.5, 2 * size).flip(0)
    yield kernels.gate((torch.randn(num_rows, 2 * size) * magnitudes).to(device, kernels.dtype))

    placement = Placement(torch.randperm(50)[:num_rows].to(device), angles.cos(), angles.sin())
    for norms in (None, HeadNorms(floats(size), floats(size), 1e-6)):
        qkv = activations(num_rows, (6 + 2 + 2) * size)  # Six query heads, and two each of keys and values.
        yield kernels.rotate_and_store(qkv, cache, placement, norms)
        yield cache.clone()

    # `taps` picks the four rows of `table` that each output row convolves.
    table = activations(9, size)
    taps = torch.randint(len(table), (num_rows, 4)).to(device)
    yield kernels.convolve(table, taps, floats(4, size))
    yield kernels.norm_and_gate(floats(num_rows, 3, size), activations(num_rows, 3 * size), floats(size), 1e-6)


def assert_row_operations_match_their_twins(kernels, num_rows, size, **tolerance):
    got = list(row_operation_results(kernels, num_rows, size))
    expected = list(row_operation_results(kernels.twin(), num_rows, size))
    torch.testing.assert_close(got, expected, **tolerance)


@pytest.mark.parametrize(("variant", "dtype"), NATIVE)
@pytest.mark.parametrize(("num_rows", "size"), [(1, 6), (17, 70), (40, 128)])
def test_native_row_operations_match_their_twins(variant, dtype, num_rows, size):
    assert_row_operations_match_their_twins(native_kernels(variant, dtype), num_rows, size)


def assert_gpt_oss_kernels_are_right(kernels):
    """Check sinks, the clamped gate, and experts with biases in MXFP4. The kernels must be for heads (4, 2, 16)."""
    torch.manual_seed(0)
    device = kernels.device
    tolerance = TOLERANCE[kernels.dtype]
    cache = torch.randn(2, 2, NUM_SLOTS, 16).to(kernels.dtype)
    sinks = torch.tensor([-200.0, 1.0, 5.0, 200.0])
    for step in random_steps(random.Random(0)):
        queries = torch.randn(len(step.slots), 4, 16).to(kernels.dtype)
        got = kernels.plan_attention(step, 30)(queries.to(device), cache.to(device), sinks.to(device))
        expected = attend_row_by_row(step, 30, queries, cache, sinks=sinks)
        torch.testing.assert_close(got.cpu().double(), expected, atol=tolerance, rtol=0)

    def exact(blocks, exponents):
        magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
        codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(2).long()
        return (torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** (exponents[..., None] - 127.0)).flatten(1)

    # These weights are large enough that a third of the sums pass the gate's limit.
    stored = [
        (torch.randint(256, (outputs, 2, 16), dtype=torch.uint8), torch.randint(124, 127, (outputs, 2)).byte())
        for outputs in (128, 64)
    ]
    biases = ExpertBiases(*(torch.randn(1, outputs).to(kernels.dtype) for outputs in (128, 64)))
    inputs = torch.randn(40, 64).to(kernels.dtype)
    gates, ups = (inputs.double() @ exact(*stored[0]).T + biases.gate_up).chunk(2, 1)
    gates = gates.clamp(max=7)
    expected = (gates * (1.702 * gates).sigmoid() * (ups.clamp(-7, 7) + 1)) @ exact(*stored[1]).T + biases.down
    matrices = tuple(mxfp4_matrix(*parts).to(device) for parts in stored)
    mix = kernels.experts([matrices], ExpertBiases(*(bias.to(device) for bias in biases)))
    got = mix(inputs.to(device), torch.zeros(40, 1, dtype=torch.int64, device=device), torch.ones(40, 1, device=device))
    assert (got.cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(("variant", "dtype"), [*NATIVE, ("plain", torch.float32)])
def test_the_kernels_of_gpt_oss(variant, dtype):
    clamped = Nonlinearities(is_clamped=True)
    if variant == "plain":
        assert_gpt_oss_kernels_are_right(PlainKernels(CPU, dtype, clamped))
    else:
        assert_gpt_oss_kernels_are_right(native.NativeKernels(variant, native.library_path(variant), dtype, clamped))


def flash_stand_in(
    queries, keys, values, row_offsets, key_offsets, max_rows, max_keys, dropout, is_causal, debug, **keywords
):
    """Imitate PyTorch's FlashAttention on packed sequences, and return the outputs and the scores' log-sum-exp.

    As in FlashAttention, the causal mask aligns a sequence's last query with its last key.
    """
    assert key_offsets.dtype == torch.int32
    _, heads, dim = queries.shape
    group = heads // keys.shape[1]
    window = keywords["window_size_left"]
    outputs = []
    log_sums = []
    for sequence, num_keys in enumerate(keywords["seqused_k"].tolist()):
        sequence_queries = queries[row_offsets[sequence] : row_offsets[sequence + 1]].float()
        num_rows = len(sequence_queries)
        assert 0 < num_rows <= max_rows
        assert 0 < num_keys <= max_keys
        slots = slice(key_offsets[sequence], key_offsets[sequence] + num_keys)
        sequence_keys = keys[slots].float().repeat_interleave(group, 1)
        sequence_values = values[slots].float().repeat_interleave(group, 1)
        scores = torch.einsum("qhd,khd->hqk", sequence_queries, sequence_keys) / dim**0.5
        distances = torch.arange(num_keys - num_rows, num_keys)[:, None] - torch.arange(num_keys)
        if is_causal:
            scores[:, distances < 0] = -torch.inf
        if window is not None:
            scores[:, distances > window] = -torch.inf
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), sequence_values))
        log_sums.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(queries.dtype), torch.cat(log_sums, 1)


def with_flash(kernels):
    kernels.plan_attention = partial(plan_flash, kernels)
    return kernels


def test_flash_calls_fit_the_signatures_and_give_the_right_result_on_a_stand_in(monkeypatch):
    installed_schema = torch.ops.aten._flash_attention_forward.default._schema
    oldest_schema = torch._C.parse_schema(torch_signatures.OLDEST["aten::_flash_attention_forward"])

    def checked_stand_in(*arguments, **keywords):
        for schema in (installed_schema, oldest_schema):
            required = [parameter for parameter in schema.arguments if not parameter.has_default_value()]
            assert len(arguments) == len(required)
            assert keywords.keys() <= {parameter.name for parameter in schema.arguments}
        return flash_stand_in(*arguments, **keywords)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", checked_stand_in)
    assert_attention_is_right(lambda heads: with_flash(PlainKernels(CPU, torch.float32)))


@pytest.mark.gpu
def test_flash_attention():
    assert_attention_is_right(lambda heads: with_flash(PlainKernels(torch.device("cuda"), torch.bfloat16)))


@needs_native_kernels
def test_the_native_kernels_pass_the_start_up_check_silently(tiny_model, capsys):
    assert "plain" not in engine_of(tiny_model).kernels
    assert capsys.readouterr().out == ""


@needs_native_kernels
def test_a_kernel_that_disagrees_at_start_up_is_replaced_with_a_notice(tiny_model, monkeypatch, capsys):
    plan_attention = native.NativeKernels.plan_attention

    def plan_with_too_wide_a_window(self, step, window):
        return plan_attention(self, step, window + 1)

    monkeypatch.setattr(native.NativeKernels, "plan_attention", plan_with_too_wide_a_window)
    engine = engine_of(tiny_model)
    assert re.fullmatch(r"native-\w+\+plain_attention float32", engine.kernels)
    assert "using the plain attention kernel" in capsys.readouterr().out
    assert engine.network.kernels.plan_attention.__func__ is PlainKernels.plan_attention


@pytest.mark.parametrize(("variant", "dtype"), [*NATIVE, ("plain", torch.float32)])
@pytest.mark.parametrize("size", [1, 31, 32, 601])
def test_the_best_token_is_the_first_allowed_one_with_the_largest_logit(variant, dtype, size):
    kernels = PlainKernels(CPU, dtype) if variant == "plain" else native_kernels(variant, dtype)
    rng = np.random.default_rng(size)
    logits = rng.integers(-9, 0, (9, size)).astype(np.float32)  # There are many ties, and padding with 0 would win.
    logits[0, -1] = 0
    logits[1, -1] = np.inf
    logits[2, -1] = np.nan
    masked_rows = [8, 2, 5, 6]
    is_allowed = rng.random((len(masked_rows), -(-size // 32) * 32)) < 0.1
    is_allowed[1, size - 1] = False  # A NaN must show, even where no token could be taken.
    is_allowed[2] = np.arange(is_allowed.shape[1]) >= size - 1
    bits = np.packbits(is_allowed, axis=1, bitorder="little").view(np.int32)

    largest, tokens = kernels.best_tokens(torch.from_numpy(logits).to(dtype), Masks(masked_rows, bits))

    np.testing.assert_array_equal(largest.float(), logits.max(axis=1))
    logits[masked_rows] = np.where(is_allowed[:, :size], logits[masked_rows], -np.inf)
    assert tokens.tolist() == logits.argmax(axis=1).tolist()
