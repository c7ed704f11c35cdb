"""Products that cuBLAS lacks: on quantised weights, and on the weights of each row's own expert.

stack.py launches the kernel. kernels/quantised.py says what the codes mean.
"""

import triton
import triton.language as tl

# An FP8 number (E4M3) has a sign bit, 4 bits of exponent with a bias of 7, and 3 bits of mantissa.
FP8_MAGNITUDE_BITS = tl.constexpr(0x7F)
FP8_SHIFT_TO_FP32 = tl.constexpr(23 - 3)  # It puts the mantissa at the top of fp32's.
FP8_BIAS_TO_FP32 = tl.constexpr((127 - 7) << 23)  # Adding it corrects the exponent's bias.
FP8_SMALLEST_NORMAL = tl.constexpr(2.0**-6)


@triton.jit
def _load_values(
    codes: tl.tensor, is_real: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, STEP: tl.constexpr, CODE: tl.constexpr
) -> tl.tensor:
    """Return the unscaled weights [outputs, STEP] from input `start` on. `codes` points at each output's first."""
    if CODE == "int4":
        columns = start // 2 + tl.arange(0, STEP // 2)[None, :]
        packed = tl.load(codes + columns, is_real & (columns < DEPTH // 2), 0).to(tl.int32)
        nibbles = tl.interleave(packed & 0xF, packed >> 4)  # A byte holds two codes, the first in its low half.
        values = ((nibbles ^ 8) - 8).to(tl.float32)  # This extends the sign: 8 to 15 become -8 to -1.
    else:
        columns = start + tl.arange(0, STEP)[None, :]
        values = tl.load(codes + columns, is_real & (columns < DEPTH), 0)
        if CODE == "fp8":  # It is decoded from its bits, since cards before Ada lack the type. See csrc/codes.h.
            magnitude_bits = values.to(tl.int32) & FP8_MAGNITUDE_BITS
            fp32_bits = (magnitude_bits << FP8_SHIFT_TO_FP32) + FP8_BIAS_TO_FP32
            as_normal = fp32_bits.to(tl.float32, bitcast=True)
            # An exponent of 0 implies no leading 1. Only then is this second reading the smaller one.
            as_subnormal = 2 * as_normal - FP8_SMALLEST_NORMAL
            is_negative = values > FP8_MAGNITUDE_BITS
            values = tl.minimum(as_normal, as_subnormal) * tl.where(is_negative, -1.0, 1.0)
    return values


@triton.jit(do_not_specialize=["num_pairs"])
def multiply(
    inputs: tl.tensor,  # [num_pairs / PAIRS_PER_INPUT, DEPTH]
    all_codes: tl.tensor,  # [matrices * WIDTH, DEPTH], or half as long for int4.
    scales: tl.tensor,  # [matrices * WIDTH, groups]
    offsets: tl.tensor,  # Like the scales.
    output: tl.tensor,  # [num_pairs, WIDTH]
    order: tl.tensor,  # [num_pairs]
    bounds: tl.tensor,  # [EXPERTS + 1]
    num_pairs: tl.tensor,
    EXPERTS: tl.constexpr,  # 0 for a single matrix, which reads neither `order` nor `bounds`.
    EXPERT_BLOCK: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,  # "dense", "int4", "int8" or "fp8".
    GROUP: tl.constexpr,  # The number of inputs that share a scale, or 0 if scaling can wait until after the sum.
    HAS_OFFSETS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,  # The number of inputs in one turn of the loop.
) -> None:
    """Multiply each pair's input by its expert's matrix. A program takes a tile of ROWS pairs and OUTPUTS outputs.

    A pair is a row and one of the experts that it chose. Expert e takes the pairs `order[bounds[e] : bounds[e + 1]]`.
    With no experts, a pair is a row. Programs past the last tile do nothing, so the grid need not know how rows chose.
    """
    tile = tl.program_id(0)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if EXPERTS:
        # Tiles are numbered expert by expert. This finds the tile's expert, and its range of places in `order`.
        experts = tl.arange(0, EXPERT_BLOCK)
        expert_ends = tl.load(bounds + experts + 1, experts < EXPERTS, 0)
        pair_counts = expert_ends - tl.load(bounds + experts, experts < EXPERTS, 0)
        tile_counts = (pair_counts + ROWS - 1) // ROWS
        is_earlier = tl.cumsum(tile_counts, 0) <= tile
        expert = tl.minimum(tl.sum(is_earlier.to(tl.int32), 0), EXPERTS)
        expert_start = tl.load(bounds + expert)
        tile_in_expert = tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
        first_place = expert_start + tile_in_expert * ROWS
        end_place = tl.load(bounds + tl.minimum(expert + 1, EXPERTS))
    else:
        expert = 0
        first_place = tile * ROWS
        end_place = num_pairs
    if first_place < end_place:
        places = first_place + tl.arange(0, ROWS)
        pairs = tl.minimum(places, end_place - 1).to(tl.int64)  # Padding repeats the last pair.
        if EXPERTS:
            pairs = tl.load(order + pairs)
        input_rows = inputs + (pairs // PAIRS_PER_INPUT)[:, None] * DEPTH
        is_real = (outputs < WIDTH)[:, None]
        weight_rows = (expert * WIDTH + outputs).to(tl.int64)[:, None]
        codes = all_codes + weight_rows * (DEPTH // 2 if CODE == "int4" else DEPTH)
        sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for start in range(0, DEPTH, STEP):
            columns = start + tl.arange(0, STEP)[None, :]
            input_block = tl.load(input_rows + columns, columns < DEPTH, 0.0)
            weights = _load_values(codes, is_real, start, DEPTH, STEP, CODE)
            if GROUP:
                group = weight_rows * ((DEPTH + GROUP - 1) // GROUP) + start // GROUP
                weights = weights.to(tl.float32) * tl.load(scales + group, is_real, 0.0)
                if HAS_OFFSETS:
                    weights += tl.load(offsets + group, is_real, 0.0)
            sums = tl.dot(input_block, tl.trans(weights.to(input_block.dtype)), sums, input_precision="ieee")
        if CODE != "dense" and not GROUP:
            sums *= tl.trans(tl.load(scales + weight_rows, is_real, 0.0))
        is_wanted = (places < end_place)[:, None] & (outputs < WIDTH)[None, :]
        tl.store(output + pairs[:, None] * WIDTH + outputs[None, :], sums.to(output.dtype.element_ty), is_wanted)
