"""Products that cuBLAS lacks: on quantised weights, and on the weights of each row's own expert."""

import triton
import triton.language as tl


@triton.jit
def _values(
    codes: tl.tensor, is_real: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, STEP: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """[outputs, STEP] from input `start` on. `codes` points at each output's first."""
    if CODE == "int4":
        at = start // 2 + tl.arange(0, STEP // 2)[None, :]
        pairs = tl.load(codes + at, is_real & (at < DEPTH // 2), 0).to(tl.int32)
        values = ((tl.interleave(pairs & 15, pairs >> 4) ^ 8) - 8).to(tl.float32)
    else:
        at = start + tl.arange(0, STEP)[None, :]
        values = tl.load(codes + at, is_real & (at < DEPTH), 0)
        if CODE == "fp8":  # From its bits, since cards before Ada lack the type. See csrc/codes.h.
            normal = (((values.to(tl.int32) & 127) << 20) + (120 << 23)).to(tl.float32, bitcast=True)
            values = tl.minimum(normal, 2 * normal - 0.015625) * tl.where(values > 127, -1.0, 1.0)
    return values


@triton.jit(do_not_specialize=["num_pairs"])
def multiply(
    inputs: tl.tensor,
    all_codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    output: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    num_pairs: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Expert e takes the pairs `order[bounds[e] : bounds[e + 1]]`. With no experts, a pair is a row.

    Programs past the last tile do nothing, so the grid need not know how the rows chose.
    """
    tile, outputs = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if EXPERTS:
        experts = tl.arange(0, EXPERT_BLOCK)
        counts = tl.load(bounds + experts + 1, experts < EXPERTS, 0) - tl.load(bounds + experts, experts < EXPERTS, 0)
        tiles = (counts + ROWS - 1) // ROWS
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.minimum(tl.sum(is_before.to(tl.int32), 0), EXPERTS)
        first = tl.load(bounds + expert) + (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * ROWS
        end = tl.load(bounds + tl.minimum(expert + 1, EXPERTS))
    else:
        expert, first, end = 0, tile * ROWS, num_pairs
    if first < end:
        places = first + tl.arange(0, ROWS)
        pairs = tl.minimum(places, end - 1).to(tl.int64)
        if EXPERTS:
            pairs = tl.load(order + pairs)
        rows, is_real = inputs + (pairs // PAIRS_PER_INPUT)[:, None] * DEPTH, (outputs < WIDTH)[:, None]
        stored = (expert * WIDTH + outputs).to(tl.int64)[:, None]
        codes = all_codes + stored * (DEPTH // 2 if CODE == "int4" else DEPTH)
        sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for start in range(0, DEPTH, STEP):
            at = start + tl.arange(0, STEP)[None, :]
            block, weights = tl.load(rows + at, at < DEPTH, 0.0), _values(codes, is_real, start, DEPTH, STEP, CODE)
            if GROUP:
                group = stored * ((DEPTH + GROUP - 1) // GROUP) + start // GROUP
                weights = weights.to(tl.float32) * tl.load(scales + group, is_real, 0.0)
                if HAS_OFFSETS:
                    weights += tl.load(offsets + group, is_real, 0.0)
            sums = tl.dot(block, tl.trans(weights.to(block.dtype)), sums, input_precision="ieee")
        if CODE != "dense" and not GROUP:
            sums *= tl.trans(tl.load(scales + stored, is_real, 0.0))
        is_wanted = (places < end)[:, None] & (outputs < WIDTH)[None, :]
        tl.store(output + pairs[:, None] * WIDTH + outputs[None, :], sums.to(output.dtype.element_ty), is_wanted)
