"""Triton kernels for the work between the matrix products. Each makes one pass over a row, which is one token.

kernels/plain.py has the PyTorch reference for each operation. Triton needs sizes that are powers of two, so the sizes
named BLOCK or ..._BLOCK may overshoot the real ones, and the excess is masked.
"""

import triton
import triton.language as tl

from batchrun.runtime.config import CLAMPED_GATE_LIMIT, CLAMPED_GATE_SLOPE

GATE_LIMIT = tl.constexpr(CLAMPED_GATE_LIMIT)
GATE_SLOPE = tl.constexpr(CLAMPED_GATE_SLOPE)
# GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3).
GELU_LINEAR = tl.constexpr(1.595769122)
GELU_CUBIC = tl.constexpr(0.07135481627)


@triton.jit
def _silu(values: tl.tensor) -> tl.tensor:
    return values * tl.sigmoid(values)


@triton.jit
def add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add the update to the residual [rows, SIZE] in place, and write the RMS-normalised sum. One program per row."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    in_bounds = columns < SIZE
    hidden = tl.load(residual + offsets, in_bounds, 0.0) + tl.load(update + offsets, in_bounds, 0.0).to(tl.float32)
    tl.store(residual + offsets, hidden, in_bounds)
    inverse_rms = tl.rsqrt(tl.sum(hidden * hidden, 0) / SIZE + epsilon)
    normed = hidden * inverse_rms * tl.load(weight + columns, in_bounds, 0.0)
    tl.store(output + offsets, normed.to(output.dtype.element_ty), in_bounds)


@triton.jit
def gate(
    gate_up: tl.tensor,
    output: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_GELU: tl.constexpr,
    IS_CLAMPED: tl.constexpr,
) -> None:
    """Write activation(gate) * up, from gate_up [rows, 2 * SIZE]. Each program handles BLOCK columns of one row."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row_start = tl.program_id(0).to(tl.int64) * SIZE
    in_bounds = columns < SIZE
    gates = tl.load(gate_up + 2 * row_start + columns, in_bounds, 0.0).to(tl.float32)
    ups = tl.load(gate_up + 2 * row_start + SIZE + columns, in_bounds, 0.0).to(tl.float32)
    # Every activation is x * sigmoid(...), and they differ only in the sigmoid's input.
    sigmoid_inputs = gates * (GELU_LINEAR + GELU_CUBIC * gates * gates) if IS_GELU else gates
    if IS_CLAMPED:
        gates = tl.minimum(gates, GATE_LIMIT, tl.PropagateNan.ALL)
        ups = tl.clamp(ups, -GATE_LIMIT, GATE_LIMIT, tl.PropagateNan.ALL) + 1
        sigmoid_inputs = GATE_SLOPE * gates
    activations = gates * tl.sigmoid(sigmoid_inputs)
    tl.store(output + row_start + columns, (activations * ups).to(output.dtype.element_ty), in_bounds)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    COUNT: tl.constexpr,
    COUNT_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    """Apply RoPE to COUNT adjacent heads of 2 * HALF values, after an RMS norm if NORMED."""
    heads = tl.arange(0, COUNT_BLOCK)[:, None]
    dims = tl.arange(0, HALF_BLOCK)[None, :]
    offsets = heads * 2 * HALF + dims
    in_bounds = (heads < COUNT) & (dims < HALF)
    first = tl.load(source + offsets, in_bounds, 0.0).to(tl.float32)
    second = tl.load(source + HALF + offsets, in_bounds, 0.0).to(tl.float32)
    if NORMED:
        inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first = first * inverse_rms * tl.load(norm + dims, dims < HALF, 0.0)
        second = second * inverse_rms * tl.load(norm + HALF + dims, dims < HALF, 0.0)
    cosines = tl.load(cos + dims, dims < HALF, 0.0)
    sines = tl.load(sin + dims, dims < HALF, 0.0)
    tl.store(target + offsets, (first * cosines - second * sines).to(target.dtype.element_ty), in_bounds)
    tl.store(target + HALF + offsets, (second * cosines + first * sines).to(target.dtype.element_ty), in_bounds)


@triton.jit(do_not_specialize=["num_slots"])
def rotate_and_store(
    qkv: tl.tensor,  # [rows, KV_HEADS * (GROUP + 2), 2 * HALF]: all query heads, then key heads, then value heads.
    queries: tl.tensor,  # [rows, KV_HEADS * GROUP, 2 * HALF]
    keys: tl.tensor,  # [KV_HEADS, num_slots, 2 * HALF]
    values: tl.tensor,  # The same shape as `keys`.
    slots: tl.tensor,  # [rows]: where in the KV cache each row's key and value go.
    all_cos: tl.tensor,  # [rows, HALF]
    all_sin: tl.tensor,  # [rows, HALF]
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    num_slots: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # The number of query heads that share a KV head.
    GROUP_BLOCK: tl.constexpr,
    HALF: tl.constexpr,  # Half the head size.
    HALF_BLOCK: tl.constexpr,
    NORMED: tl.constexpr,  # Whether to RMS-normalise the heads first, with the weights `query_norm` and `key_norm`.
) -> None:
    """Apply RoPE and fill the KV cache. Each program handles one KV head of one row, with its query heads."""
    row = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1).to(tl.int64)
    cos = all_cos + row * HALF
    sin = all_sin + row * HALF

    query_source = qkv + (row * KV_HEADS * (GROUP + 2) + kv_head * GROUP) * 2 * HALF
    query_target = queries + (row * KV_HEADS + kv_head) * GROUP * 2 * HALF
    _rotate_heads(
        query_source, query_target, cos, sin, query_norm, epsilon, GROUP, GROUP_BLOCK, HALF, HALF_BLOCK, NORMED
    )

    key_source = qkv + (row * KV_HEADS * (GROUP + 2) + KV_HEADS * GROUP + kv_head) * 2 * HALF
    cache_offset = (kv_head * num_slots + tl.load(slots + row)) * 2 * HALF
    _rotate_heads(
        key_source,
        keys + cache_offset,
        cos,
        sin,
        key_norm,
        epsilon,
        COUNT=1,
        COUNT_BLOCK=1,
        HALF=HALF,
        HALF_BLOCK=HALF_BLOCK,
        NORMED=NORMED,
    )

    # The value is copied unchanged. In `qkv`, it is KV_HEADS heads after its key.
    dims = tl.arange(0, 2 * HALF_BLOCK)
    value_target = values + cache_offset + dims
    value = tl.load(key_source + KV_HEADS * 2 * HALF + dims, dims < 2 * HALF)
    tl.store(value_target, value, dims < 2 * HALF)


@triton.jit
def convolve(
    table: tl.tensor,  # [any, CHANNELS]: the current and earlier inputs.
    taps: tl.tensor,  # [rows, KERNEL_SIZE]: the rows of `table` that each output row reads.
    weight: tl.tensor,  # [KERNEL_SIZE, CHANNELS]
    output: tl.tensor,  # [rows, CHANNELS]
    KERNEL_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the SiLU of each channel's convolution. Each program handles BLOCK channels of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(KERNEL_SIZE):
        table_row = tl.load(taps + row * KERNEL_SIZE + tap)
        inputs = tl.load(table + table_row * CHANNELS + columns, columns < CHANNELS, 0.0)
        total += inputs.to(tl.float32) * tl.load(weight + tap * CHANNELS + columns, columns < CHANNELS, 0.0)
    tl.store(output + row * CHANNELS + columns, _silu(total), columns < CHANNELS)


@triton.jit
def norm_and_gate(
    heads: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
) -> None:
    """Write rms_norm(heads) * silu(gates), all [rows, HEADS, DIM]. Each program handles HEAD_BLOCK heads of a row."""
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    offsets = (tl.program_id(0).to(tl.int64) * HEADS + head) * DIM + dims
    in_bounds = (head < HEADS) & (dims < DIM)
    values = tl.load(heads + offsets, in_bounds, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
    activations = _silu(tl.load(gates + offsets, in_bounds, 0.0).to(tl.float32))
    factors = activations * tl.load(weight + dims, dims < DIM, 0.0)
    tl.store(output + offsets, (values * inverse_rms * factors).to(output.dtype.element_ty), in_bounds)
