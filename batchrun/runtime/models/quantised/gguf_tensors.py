"""Reads one tensor of a GGUF file, without dequantising it.

A quantised weight is an integer "code" times a scale, plus an offset. A "group" of weights shares one scale and offset.
The file stores "blocks" of one or more groups, and a block's "header" is the bytes that hold its scales and offsets.

The gguf library can only dequantise, and does not expose the codes. So each header is read, and then overwritten with
scales of 1 and offsets of 0. Dequantising the result gives the codes themselves.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.checkpoints.gguf_file import Entry, GgufCheckpoint
from batchrun.runtime.kernels.quantised import Quantised

_FP16_ONE = b"\0\x3c"
_FP16_ZERO = b"\0\0"
# A K-quant block starts with a scale and a minimum in fp16. Then come the 6-bit scales and minima of eight groups,
# packed into 12 bytes. The bytes below encode eight scales of 1 and eight minima of 0.
_K_NEUTRAL = _FP16_ONE + _FP16_ZERO + bytes([1] * 4 + [0] * 4 + [1] * 4)
_Q6_GROUPS = 16  # A Q6_K block ends with a scale in int8 for each group, then the block's scale in fp16.
_ROWS_AT_ONCE = 64  # The library dequantises to fp32, which is fastest while the result stays in the cache.


class BlockType(NamedTuple):
    """The layout of one of GGUF's quantised types."""

    bits: int
    group_size: int  # The number of weights that share a scale.
    neutral_header: bytes  # A header in which every scale is 1 and every offset is 0.
    header_start: int = 0  # The header's byte offset within a block.


FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
BLOCK_TYPES = {
    "Q4_0": BlockType(4, 32, _FP16_ONE),
    "Q5_0": BlockType(5, 32, _FP16_ONE),
    "Q8_0": BlockType(8, 32, _FP16_ONE),
    "Q4_1": BlockType(4, 32, _FP16_ONE + _FP16_ZERO),
    "Q5_1": BlockType(5, 32, _FP16_ONE + _FP16_ZERO),
    "Q4_K": BlockType(4, 32, _K_NEUTRAL),
    "Q5_K": BlockType(5, 32, _K_NEUTRAL),
    "Q6_K": BlockType(6, 16, bytes([1] * _Q6_GROUPS) + _FP16_ONE, header_start=192),
}


def read_tensor(checkpoint: GgufCheckpoint, entry: Entry) -> Tensor | Quantised:
    # The file is read rather than memory-mapped, because mapped pages would stay resident.
    data = np.fromfile(checkpoint.file, np.uint8, entry.size, offset=entry.offset)
    if entry.kind in FLOAT_TYPES:
        return torch.from_numpy(data).view(FLOAT_TYPES[entry.kind]).view(entry.shape)
    return _quantised(data, entry)


def _quantised(data: np.ndarray, entry: Entry) -> Quantised:
    """Decode a quantised matrix from its bytes. This overwrites the headers in `data`."""
    import gguf

    block_type = BLOCK_TYPES[entry.kind]
    ggml_type = gguf.GGMLQuantizationType[entry.kind]
    _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    header_end = block_type.header_start + len(block_type.neutral_header)
    headers = data.reshape(-1, block_bytes)[:, block_type.header_start : header_end]
    scales, offsets = _scales_and_offsets(entry.kind, headers.copy())
    headers[:] = np.frombuffer(block_type.neutral_header, np.uint8)

    num_rows = entry.shape[0]
    chunks = np.array_split(data.reshape(num_rows, -1), num_rows // _ROWS_AT_ONCE + 1)
    codes = np.concatenate([gguf.dequantize(chunk, ggml_type).astype(np.int8) for chunk in chunks])
    if offsets is not None and block_type.bits == 4:
        # Q4_1 and Q4_K codes run from 0 to 15, but the kernels expect -8 to 7. The offsets make up for the shift.
        codes = codes - 8
        offsets = offsets + 8 * scales

    row_scales = torch.from_numpy(scales.reshape(num_rows, -1))
    row_offsets = None if offsets is None else torch.from_numpy(offsets.reshape(num_rows, -1))
    return Quantised.of(torch.from_numpy(codes), block_type.bits, row_scales, row_offsets, block_type.group_size)


def _scales_and_offsets(type_name: str, headers: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the scale of each group, and its offset if the type has any. Both are [blocks, groups in a block]."""
    from gguf.quants import Q4_K

    floats = headers.view(np.float16).astype(np.float32)
    if type_name == "Q6_K":
        block_scales = floats[:, -1:]
        group_scales = headers[:, :_Q6_GROUPS].view(np.int8)
        return block_scales * group_scales, None
    if type_name.endswith("K"):
        block_scales = floats[:, :1]
        block_minima = floats[:, 1:2]
        group_scales, group_minima = Q4_K.get_scale_min(headers[:, 4:])  # Skip the two fp16 values.
        return block_scales * group_scales, -block_minima * group_minima
    # In the other types a block is one group. It starts with its scale, and in Q4_1 and Q5_1 its offset follows.
    if type_name.endswith("1"):
        return floats[:, :1], floats[:, 1:]
    return floats[:, :1], None
