"""The work between the matrix products, in one pass over each row. kernels/plain.py defines each operation."""

import triton
import triton.language as tl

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
    """Add the update to the residual [rows, SIZE] in place, and write the sum's RMS norm. A program takes one row."""
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * SIZE + columns
    is_real = columns < SIZE
    hidden = tl.load(residual + offsets, is_real, 0.0) + tl.load(update + offsets, is_real, 0.0).to(tl.float32)
    tl.store(residual + offsets, hidden, is_real)
    inverse_rms = tl.rsqrt(tl.sum(hidden * hidden, 0) / SIZE + epsilon)
    normed = hidden * inverse_rms * tl.load(weight + columns, is_real, 0.0)
    tl.store(output + offsets, normed.to(output.dtype.element_ty), is_real)


@triton.jit
def gate(gate_up: tl.tensor, output: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, IS_GELU: tl.constexpr) -> None:
    """Turn gate_up [rows, 2 * SIZE] into output [rows, SIZE]. A program takes BLOCK columns of one row."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row_start = tl.program_id(0).to(tl.int64) * SIZE
    is_real = columns < SIZE
    gates = tl.load(gate_up + 2 * row_start + columns, is_real, 0.0).to(tl.float32)
    ups = tl.load(gate_up + 2 * row_start + SIZE + columns, is_real, 0.0).to(tl.float32)
    logits = gates * (GELU_LINEAR + GELU_CUBIC * gates * gates) if IS_GELU else gates
    activations = gates * tl.sigmoid(logits)
    tl.store(output + row_start + columns, (activations * ups).to(output.dtype.element_ty), is_real)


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
    is_real = (heads < COUNT) & (dims < HALF)
    first = tl.load(source + offsets, is_real, 0.0).to(tl.float32)
    second = tl.load(source + HALF + offsets, is_real, 0.0).to(tl.float32)
    if NORMED:
        inverse_rms = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first = first * inverse_rms * tl.load(norm + dims, dims < HALF, 0.0)
        second = second * inverse_rms * tl.load(norm + HALF + dims, dims < HALF, 0.0)
    cosines = tl.load(cos + dims, dims < HALF, 0.0)
    sines = tl.load(sin + dims, dims < HALF, 0.0)
    tl.store(target + offsets, (first * cosines - second * sines).to(target.dtype.element_ty), is_real)
    tl.store(target + HALF + offsets, (second * cosines + first * sines).to(target.dtype.element_ty), is_real)


@triton.jit(do_not_specialize=["num_slots"])
def rotate_and_store(
    qkv: tl.tensor,  # [rows, KV_HEADS * (GROUP + 2), 2 * HALF]
    queries: tl.tensor,  # [rows, KV_HEADS * GROUP, 2 * HALF]
    keys: tl.tensor,  # [KV_HEADS, num_slots, 2 * HALF]
    values: tl.tensor,  # Like the keys.
    slots: tl.tensor,  # [rows]
    all_cos: tl.tensor,  # [rows, HALF]
    all_sin: tl.tensor,  # [rows, HALF]
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    num_slots: tl.tensor,
    epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    """Rotate queries and keys, and fill the KV cache. A program takes one row's KV head, with its query heads."""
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

    dims = tl.arange(0, 2 * HALF_BLOCK)
    value_target = values + cache_offset + dims
    value = tl.load(key_source + KV_HEADS * 2 * HALF + dims, dims < 2 * HALF)
    tl.store(value_target, value, dims < 2 * HALF)


@triton.jit
def convolve(
    table: tl.tensor,  # [any, CHANNELS]
    taps: tl.tensor,  # [rows, KERNEL_SIZE]
    weight: tl.tensor,  # [KERNEL_SIZE, CHANNELS]
    output: tl.tensor,  # [rows, CHANNELS]
    KERNEL_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the SiLU of each channel's convolution. A program takes BLOCK channels of one row."""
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
    """Write each head's RMS norm [rows, HEADS, DIM], times the SiLU of its gates. A program takes a few heads."""
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    offsets = (tl.program_id(0).to(tl.int64) * HEADS + head) * DIM + dims
    is_real = (head < HEADS) & (dims < DIM)
    values = tl.load(heads + offsets, is_real, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
    activations = _silu(tl.load(gates + offsets, is_real, 0.0).to(tl.float32))
    factors = activations * tl.load(weight + dims, dims < DIM, 0.0)
    tl.store(output + offsets, (values * inverse_rms * factors).to(output.dtype.element_ty), is_real)
