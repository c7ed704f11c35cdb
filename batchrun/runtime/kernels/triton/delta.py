"""The gated delta rule in Triton, a token at a time with the state in registers. kernels/delta.py has the formula.

A row is one token, and a span is a run of consecutive rows of one sequence. A span reads its initial state from its
source slot, or starts from zeros if that is -1. It writes its final state to its target slot, unless that is -1.
"""

import triton
import triton.language as tl


@triton.jit
def _unit_length(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector, 0) + 1e-6)


@triton.jit
def delta_rule(
    mixed: tl.tensor,  # [rows, channels]: each row's query heads, then its key heads, then its value heads.
    log_decay: tl.tensor,  # [rows, VALUE_HEADS]
    strength: tl.tensor,  # [rows, VALUE_HEADS]: how strongly each token updates the state, usually called beta.
    states: tl.tensor,  # [slots, VALUE_HEADS, KEY_DIM, VALUE_DIM]
    output: tl.tensor,  # [rows, VALUE_HEADS, VALUE_DIM]
    spans: tl.tensor,  # [spans, 4]: the first row, the end row, the source slot and the target slot.
    SCALE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,  # KEY_DIM rounded up to a power of two.
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """Run spans that do not depend on each other. Each program handles VALUE_BLOCK columns of one head and span."""
    span = spans + 4 * tl.program_id(0)
    head = tl.program_id(1)
    # Adding `zero` turns the slots into [1, 1] tensors. Triton's interpreter cannot `&` a scalar condition with a mask.
    zero = tl.zeros([1, 1], tl.int64)
    source_slot = tl.load(span + 2) + zero
    target_slot = tl.load(span + 3) + zero
    key_dims = tl.arange(0, KEY_BLOCK)
    value_dims = tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key = key_dims < KEY_DIM
    is_value = value_dims < VALUE_DIM
    # These point to this program's part of the state in slot 0. A slot's offset is added on loading and storing.
    cells = states + (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    state = tl.load(cells + source_slot * (VALUE_HEADS * KEY_DIM * VALUE_DIM), is_cell & (source_slot >= 0), 0.0)
    # Each query and key head is shared by VALUE_HEADS // KEY_HEADS adjacent value heads.
    key_offsets = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key_dims
    for row in range(tl.load(span), tl.load(span + 1)):
        channels = mixed + row * (2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM)
        query = _unit_length(tl.load(channels + key_offsets, is_key, 0.0))[:, None]
        key = _unit_length(tl.load(channels + KEY_HEADS * KEY_DIM + key_offsets, is_key, 0.0))[:, None]
        value = tl.load(channels + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + value_dims, is_value, 0.0)
        row_head = row * VALUE_HEADS + head
        state *= tl.exp(tl.load(log_decay + row_head))
        value_update = tl.load(strength + row_head) * (value - tl.sum(key * state, 0))
        state += key * value_update[None, :]
        tl.store(output + row_head * VALUE_DIM + value_dims, tl.sum(query * state, 0) * SCALE, is_value)
    tl.store(cells + target_slot * (VALUE_HEADS * KEY_DIM * VALUE_DIM), state, is_cell & (target_slot >= 0))
