"""Matrix products that cuBLAS lacks: with quantised weights, and with a different expert's weights for each row.

"Codes" are the stored weights, which may be quantised (see kernels/quantised.py). A matrix has WIDTH outputs and DEPTH
inputs. stack.py launches the kernel.
"""

import triton
import triton.language as tl

# An FP8 number (E4M3) has a sign bit, 4 bits of exponent with a bias of 7, and 3 bits of mantissa.
FP8_MAGNITUDE_BITS = tl.constexpr(0x7F)
FP8_SHIFT_TO_FP32 = tl.constexpr(23 - 3)  # This shift aligns the 3 mantissa bits with the top of fp32's 23.
FP8_BIAS_TO_FP32 = tl.constexpr((127 - 7) << 23)  # Adding it corrects the exponent's bias.
FP8_SMALLEST_NORMAL = tl.constexpr(2.0**-6)


@triton.jit
def _load_values(
    codes: tl.tensor,
    in_bounds: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """Load the unscaled weights [outputs, STEP] from input `start` on. `codes` points to each output's first code."""
    if CODE == "int4":
        columns = start // 2 + tl.arange(0, STEP // 2)[None, :]
        packed = tl.load(codes + columns, in_bounds & (columns < DEPTH // 2), 0).to(tl.int32)
        nibbles = tl.interleave(packed & 0xF, packed >> 4)  # A byte holds two codes, the first in its low half.
        values = ((nibbles ^ 8) - 8).to(tl.float32)  # This extends the sign: 8 to 15 become -8 to -1.
    else:
        columns = start + tl.arange(0, STEP)[None, :]
        values = tl.load(codes + columns, in_bounds & (columns < DEPTH), 0)
        if CODE == "fp8":  # Decode the bits by hand, as csrc/codes.h does, since GPUs before Ada lack FP8.
            magnitude_bits = values.to(tl.int32) & FP8_MAGNITUDE_BITS
            fp32_bits = (magnitude_bits << FP8_SHIFT_TO_FP32) + FP8_BIAS_TO_FP32
            as_normal = fp32_bits.to(tl.float32, bitcast=True)
            # An exponent of 0 marks a subnormal number, which has no implicit leading 1. This formula gives its value.
            # It is below `as_normal` only for that exponent, so the minimum of the two is always the right one.
            as_subnormal = 2 * as_normal - FP8_SMALLEST_NORMAL
            is_negative = values > FP8_MAGNITUDE_BITS
            values = tl.minimum(as_normal, as_subnormal) * tl.where(is_negative, -1.0, 1.0)
    return values


@triton.jit(do_not_specialize=["num_pairs"])
def multiply(
    inputs: tl.tensor,  # [num_pairs / PAIRS_PER_INPUT, DEPTH]
    all_codes: tl.tensor,  # [matrices * WIDTH, DEPTH], or half as long for int4.
    scales: tl.tensor,  # [matrices * WIDTH, groups]
    offsets: tl.tensor,  # The same shape as `scales`.
    output: tl.tensor,  # [num_pairs, WIDTH]
    order: tl.tensor,  # [num_pairs]
    bounds: tl.tensor,  # [EXPERTS + 1]
    num_pairs: tl.tensor,
    EXPERTS: tl.constexpr,  # 0 for a single matrix, which reads neither `order` nor `bounds`.
    EXPERT_BLOCK: tl.constexpr,  # The number of matrices, rounded up to a power of two.
    PAIRS_PER_INPUT: tl.constexpr,  # The number of consecutive pairs that read the same row of `inputs`.
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,  # "dense", "int4", "int8" or "fp8".
    GROUP: tl.constexpr,  # The number of inputs that share a scale, or 0 if scaling can wait until after the sum.
    HAS_OFFSETS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,  # The number of inputs per loop iteration.
) -> None:
    """Multiply each pair's input by its expert's matrix. Each program handles a tile of ROWS pairs by OUTPUTS outputs.

    A pair is a token and one of the experts that it was routed to. Expert e gets `order[bounds[e] : bounds[e + 1]]`.
    With no experts, a pair is just a token. Programs past the last tile do nothing, so the grid can be sized for the
    worst case without knowing the routing.
    """
    tile = tl.program_id(0)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if EXPERTS:
        # Tiles are numbered expert by expert. This finds the tile's expert, and its range of indices into `order`.
        experts = tl.arange(0, EXPERT_BLOCK)
        expert_ends = tl.load(bounds + experts + 1, experts < EXPERTS, 0)
        pair_counts = expert_ends - tl.load(bounds + experts, experts < EXPERTS, 0)
        tile_counts = (pair_counts + ROWS - 1) // ROWS
        is_earlier = tl.cumsum(tile_counts, 0) <= tile  # This marks the experts whose tiles all come before this one.
        # Past the last tile, `expert` is EXPERTS, which gives an empty range below.
        expert = tl.minimum(tl.sum(is_earlier.to(tl.int32), 0), EXPERTS)
        expert_start = tl.load(bounds + expert)
        tile_in_expert = tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
        first_index = expert_start + tile_in_expert * ROWS
        end_index = tl.load(bounds + tl.minimum(expert + 1, EXPERTS))
    else:
        expert = 0
        first_index = tile * ROWS
        end_index = num_pairs
    if first_index < end_index:
        indices = first_index + tl.arange(0, ROWS)
        pairs = tl.minimum(indices, end_index - 1).to(tl.int64)  # Padding repeats the last pair.
        if EXPERTS:
            pairs = tl.load(order + pairs)
        input_rows = inputs + (pairs // PAIRS_PER_INPUT)[:, None] * DEPTH
        in_bounds = (outputs < WIDTH)[:, None]
        weight_rows = (expert * WIDTH + outputs).to(tl.int64)[:, None]
        codes = all_codes + weight_rows * (DEPTH // 2 if CODE == "int4" else DEPTH)
        sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for start in range(0, DEPTH, STEP):
            columns = start + tl.arange(0, STEP)[None, :]
            input_block = tl.load(input_rows + columns, columns < DEPTH, 0.0)
            weights = _load_values(codes, in_bounds, start, DEPTH, STEP, CODE)
            if GROUP:
                # stack.py chooses STEP so that all the inputs of one iteration are in the same group.
                group = weight_rows * ((DEPTH + GROUP - 1) // GROUP) + start // GROUP
                weights = weights.to(tl.float32) * tl.load(scales + group, in_bounds, 0.0)
                if HAS_OFFSETS:
                    weights += tl.load(offsets + group, in_bounds, 0.0)
            sums = tl.dot(input_block, tl.trans(weights.to(input_block.dtype)), sums, input_precision="ieee")
        if CODE != "dense" and not GROUP:  # The weights are quantised with one scale per output.
            sums *= tl.trans(tl.load(scales + weight_rows, in_bounds, 0.0))
        store_mask = (indices < end_index)[:, None] & (outputs < WIDTH)[None, :]
        tl.store(output + pairs[:, None] * WIDTH + outputs[None, :], sums.to(output.dtype.element_ty), store_mask)
