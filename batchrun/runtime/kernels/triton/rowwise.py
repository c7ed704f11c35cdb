"""The work between the matrix products, in one pass over each row. plain.py says what each kernel means."""

import triton
import triton.language as tl


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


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
    columns = tl.arange(0, BLOCK)
    at, is_real = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    state = tl.load(residual + at, is_real, 0.0) + tl.load(update + at, is_real, 0.0).to(tl.float32)
    tl.store(residual + at, state, is_real)
    normed = state * tl.rsqrt(tl.sum(state * state, 0) / SIZE + epsilon) * tl.load(weight + columns, is_real, 0.0)
    tl.store(output + at, normed.to(output.dtype.element_ty), is_real)


@triton.jit
def gate(gate_up: tl.tensor, output: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, IS_GELU: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, is_real = tl.program_id(0).to(tl.int64) * SIZE, columns < SIZE
    gates = tl.load(gate_up + 2 * start + columns, is_real, 0.0).to(tl.float32)
    ups = tl.load(gate_up + 2 * start + SIZE + columns, is_real, 0.0).to(tl.float32)
    gates = gates * tl.sigmoid(gates * (1.595769122 + 0.07135481627 * gates * gates) if IS_GELU else gates)
    tl.store(output + start + columns, (gates * ups).to(output.dtype.element_ty), is_real)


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
    heads, dims = tl.arange(0, COUNT_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    at, is_real = heads * 2 * HALF + dims, (heads < COUNT) & (dims < HALF)
    first = tl.load(source + at, is_real, 0.0).to(tl.float32)
    second = tl.load(source + HALF + at, is_real, 0.0).to(tl.float32)
    if NORMED:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + epsilon)[:, None]
        first = first * factor * tl.load(norm + dims, dims < HALF, 0.0)
        second = second * factor * tl.load(norm + HALF + dims, dims < HALF, 0.0)
    cosines, sines = tl.load(cos + dims, dims < HALF, 0.0), tl.load(sin + dims, dims < HALF, 0.0)
    tl.store(target + at, (first * cosines - second * sines).to(target.dtype.element_ty), is_real)
    tl.store(target + HALF + at, (second * cosines + first * sines).to(target.dtype.element_ty), is_real)


@triton.jit(do_not_specialize=["num_slots"])
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    all_cos: tl.tensor,
    all_sin: tl.tensor,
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
    """A program takes one row's key and value head, with the query heads that read it."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cos, sin = all_cos + row * HALF, all_sin + row * HALF
    source = qkv + (row * KV_HEADS * (GROUP + 2) + kv_head * GROUP) * 2 * HALF
    target = queries + (row * KV_HEADS + kv_head) * GROUP * 2 * HALF
    _rotate_heads(source, target, cos, sin, query_norm, epsilon, GROUP, GROUP_BLOCK, HALF, HALF_BLOCK, NORMED)
    source = qkv + (row * KV_HEADS * (GROUP + 2) + KV_HEADS * GROUP + kv_head) * 2 * HALF
    stored = (kv_head * num_slots + tl.load(slots + row)) * 2 * HALF
    _rotate_heads(source, keys + stored, cos, sin, key_norm, epsilon, 1, 1, HALF, HALF_BLOCK, NORMED)
    dims = tl.arange(0, 2 * HALF_BLOCK)
    tl.store(values + stored + dims, tl.load(source + KV_HEADS * 2 * HALF + dims, dims < 2 * HALF), dims < 2 * HALF)


@triton.jit
def convolve(
    table: tl.tensor,
    taps: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    KERNEL: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(KERNEL):
        inputs = tl.load(table + tl.load(taps + row * KERNEL + tap) * SIZE + columns, columns < SIZE, 0.0)
        total += inputs.to(tl.float32) * tl.load(weight + tap * SIZE + columns, columns < SIZE, 0.0)
    tl.store(output + row * SIZE + columns, _silu(total), columns < SIZE)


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
    head, dims = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    at, is_real = (tl.program_id(0).to(tl.int64) * HEADS + head) * DIM + dims, (head < HEADS) & (dims < DIM)
    state = tl.load(heads + at, is_real, 0.0)
    factor = tl.rsqrt(tl.sum(state * state, 1) / DIM + epsilon)[:, None]
    gated = _silu(tl.load(gates + at, is_real, 0.0).to(tl.float32)) * tl.load(weight + dims, dims < DIM, 0.0)
    tl.store(output + at, (state * factor * gated).to(output.dtype.element_ty), is_real)
