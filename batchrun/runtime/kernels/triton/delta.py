"""The gated delta rule, a token at a time with the state in registers. kernels/delta.py has the formula."""

import triton
import triton.language as tl


@triton.jit
def _unit_length(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + 1e-6)


@triton.jit
def delta_rule(
    mixed: tl.tensor,
    log_decay: tl.tensor,
    strength: tl.tensor,
    states: tl.tensor,
    output: tl.tensor,
    spans: tl.tensor,
    SCALE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state through one span. The spans must not depend on each other."""
    span, head = spans + 4 * tl.program_id(0), tl.program_id(1)
    # As blocks, because Triton's interpreter cannot join a scalar condition to a mask.
    zero = tl.zeros([1, 1], tl.int64)
    source, target = tl.load(span + 2) + zero, tl.load(span + 3) + zero
    key_dims, value_dims = tl.arange(0, KEY_BLOCK), tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key, is_value = key_dims < KEY_DIM, value_dims < VALUE_DIM
    cells = states + (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    state = tl.load(cells + source * (VALUE_HEADS * KEY_DIM * VALUE_DIM), is_cell & (source >= 0), 0.0)
    key_at = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key_dims
    for row in range(tl.load(span), tl.load(span + 1)):
        channels = mixed + row * (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
        query = _unit_length(tl.load(channels + key_at, is_key, 0.0))[:, None]
        key = _unit_length(tl.load(channels + KEY_HEADS * KEY_DIM + key_at, is_key, 0.0))[:, None]
        value = tl.load(channels + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value_dims, is_value, 0.0)
        at = row * VALUE_HEADS + head
        state *= tl.exp(tl.load(log_decay + at))
        state += key * (tl.load(strength + at) * (value - tl.sum(key * state, 0)))[None, :]
        tl.store(output + at * VALUE_DIM + value_dims, tl.sum(query * state, 0) * SCALE, is_value)
    tl.store(cells + target * (VALUE_HEADS * KEY_DIM * VALUE_DIM), state, is_cell & (target >= 0))
