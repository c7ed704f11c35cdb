"""Matrix products that cuBLAS lacks: with quantised weights, and with a different expert's weights for each row.

"Codes" are the stored weights, which may be quantised (see kernels/quantised.py). A matrix has WIDTH outputs and DEPTH
inputs. stack.py launches the kernel.
"""

import triton
import triton.language as tl

# A small float becomes an fp32 if its sign, exponent and mantissa are moved to their places there. A signed shift does
# that, and these masks then clear the copies of the sign. They are written as negative numbers to stay signed.
FP8_IN_FP32 = tl.constexpr(0x87F00000 - (1 << 32))
FP4_IN_FP32 = tl.constexpr(0x81C00000 - (1 << 32))
# The result is too small by the difference between the two biases of the exponent, which these factors undo.
FP8_FACTOR = tl.constexpr(2.0 ** (127 - 7))
FP4_FACTOR = tl.constexpr(2.0 ** (127 - 1))
# Programs go through this many tiles of rows before they move on to the next outputs. Those that run at one time then
# share both their inputs and their weights, which stay in the L2 cache.
TILES_PER_BAND = tl.constexpr(8)


@triton.jit
def _load(pointers: tl.tensor, columns: tl.tensor, END: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Load a block of BLOCK columns. A mask costs instructions, so it is used only if a block can pass the END."""
    return tl.load(pointers + columns) if END % BLOCK == 0 else tl.load(pointers + columns, columns < END, 0)


@triton.jit
def _load_values(
    all_codes: tl.tensor,
    weight_rows: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tensor:
    """Load the unscaled weights [outputs, STEP] from input `start` on. `weight_rows` is [outputs, 1]."""
    if CODE == "int4" or CODE == "fp4":
        columns = start // 2 + tl.arange(0, STEP // 2)[None, :]
        packed = _load(all_codes + weight_rows * (DEPTH // 2), columns, DEPTH // 2, STEP // 2)
        # A byte holds two codes, the first in its low half.
        if CODE == "int4":
            signed = packed.to(tl.int8, bitcast=True)
            values = tl.interleave((signed << 4) >> 4, signed >> 4)  # A signed shift extends the sign.
        else:
            wide = packed.to(tl.int32)
            in_top_bits = tl.interleave(wide << 28, wide << 24)
            values = ((in_top_bits >> 6) & FP4_IN_FP32).to(tl.float32, bitcast=True) * FP4_FACTOR
    else:
        columns = start + tl.arange(0, STEP)[None, :]
        values = _load(all_codes + weight_rows * DEPTH, columns, DEPTH, STEP)
        if CODE == "fp8":
            values = values.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        if CODE == "fp8 bits":  # GPUs before Ada cannot convert FP8.
            in_top_bits = values.to(tl.int32) << 24
            values = ((in_top_bits >> 4) & FP8_IN_FP32).to(tl.float32, bitcast=True) * FP8_FACTOR
    return values


@triton.jit
def _load_weights(
    all_codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    weight_rows: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
) -> tl.tensor:
    """Load the weights [outputs, STEP] from input `start` on. They are unscaled if GROUP is 0."""
    weights = _load_values(all_codes, weight_rows, start, DEPTH, STEP, CODE)
    if GROUP:
        # stack.py chooses STEP so that all the inputs of one step are in the same group.
        group = weight_rows * ((DEPTH + GROUP - 1) // GROUP) + start // GROUP
        weights = weights.to(tl.float32) * tl.load(scales + group)
        if HAS_OFFSETS:
            weights += tl.load(offsets + group)
    return weights


@triton.jit(do_not_specialize=["first_output", "end_output"])
def widen(
    all_codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    dense: tl.tensor,  # [end_output - first_output, DEPTH]
    first_output: tl.tensor,
    end_output: tl.tensor,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_OFFSETS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write some rows of a quantised matrix as dense weights, for cuBLAS. Each program writes OUTPUTS by STEP."""
    outputs = first_output + tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    weight_rows = tl.minimum(outputs, end_output - 1).to(tl.int64)
    start = tl.program_id(0) * STEP
    weights = _load_weights(all_codes, scales, offsets, weight_rows, start, DEPTH, STEP, CODE, GROUP, HAS_OFFSETS)
    columns = start + tl.arange(0, STEP)[None, :]
    targets = dense + (weight_rows - first_output) * DEPTH + columns
    tl.store(targets, weights.to(dense.dtype.element_ty), (outputs < end_output) & (columns < DEPTH))


@triton.jit(do_not_specialize=["num_pairs", "num_tiles", "pairs_per_input"])
def multiply(
    inputs: tl.tensor,  # [num_pairs / pairs_per_input, DEPTH]
    all_codes: tl.tensor,  # [matrices * WIDTH, DEPTH], or half as long with 4 bits.
    scales: tl.tensor,  # [matrices * WIDTH, groups]
    offsets: tl.tensor,  # The same shape as `scales`.
    biases: tl.tensor,  # [matrices * WIDTH]
    output: tl.tensor,  # [num_pairs, WIDTH]
    order: tl.tensor,  # [num_pairs]
    bounds: tl.tensor,  # [EXPERTS + 1]
    num_pairs: tl.tensor,
    num_tiles: tl.tensor,  # The most tiles of rows that these pairs can need.
    pairs_per_input: tl.tensor,  # The number of consecutive pairs that read the same row of `inputs`.
    EXPERTS: tl.constexpr,  # 0 for a single matrix, which reads neither `order` nor `bounds`.
    EXPERT_BLOCK: tl.constexpr,  # The number of matrices, rounded up to a power of two.
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    CODE: tl.constexpr,  # "dense", "int4", "int8", "fp4", "fp8" or "fp8 bits".
    GROUP: tl.constexpr,  # The number of inputs that share a scale, or 0 if scaling can wait until after the sum.
    HAS_OFFSETS: tl.constexpr,
    HAS_BIASES: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,  # The number of inputs per loop iteration.
) -> None:
    """Multiply each pair's input by its expert's matrix. Each program handles a tile of ROWS pairs by OUTPUTS outputs.

    A pair is a token and one of the experts that it was routed to. Expert e gets `order[bounds[e] : bounds[e + 1]]`.
    With no experts, a pair is just a token. Programs past the last tile do nothing, so the grid can be sized for the
    worst case without knowing the routing.
    """
    programs_per_band = TILES_PER_BAND * ((WIDTH + OUTPUTS - 1) // OUTPUTS)
    first_tile = tl.program_id(0) // programs_per_band * TILES_PER_BAND
    band_tiles = tl.minimum(num_tiles - first_tile, TILES_PER_BAND)
    program_in_band = tl.program_id(0) % programs_per_band
    tile = first_tile + program_in_band % band_tiles
    outputs = program_in_band // band_tiles * OUTPUTS + tl.arange(0, OUTPUTS)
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
        input_rows = inputs + (pairs // pairs_per_input)[:, None] * DEPTH
        weight_rows = (expert * WIDTH + tl.minimum(outputs, WIDTH - 1)).to(tl.int64)[:, None]
        sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for start in range(0, DEPTH, STEP):
            input_block = _load(input_rows, start + tl.arange(0, STEP)[None, :], DEPTH, STEP)
            weights = _load_weights(
                all_codes, scales, offsets, weight_rows, start, DEPTH, STEP, CODE, GROUP, HAS_OFFSETS
            )
            sums = tl.dot(input_block, tl.trans(weights.to(input_block.dtype)), sums, input_precision="ieee")
        if CODE != "dense" and not GROUP:  # The weights are quantised with one scale per output.
            sums *= tl.trans(tl.load(scales + weight_rows))
        if HAS_BIASES:
            sums += tl.trans(tl.load(biases + weight_rows)).to(tl.float32)
        store_mask = (indices < end_index)[:, None] & (outputs < WIDTH)[None, :]
        tl.store(output + pairs[:, None] * WIDTH + outputs[None, :], sums.to(output.dtype.element_ty), store_mask)
