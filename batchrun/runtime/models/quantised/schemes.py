"""Reads safetensors that have a `quantization_config`: FP8, compressed-tensors, GPTQ, AWQ and MXFP4.

Each scheme stores a linear module as several tensors, called its "parts" here. They are combined into one
`Quantised`, in which a weight is a low-precision "code" times a scale, plus an offset. A "group" of inputs shares one
scale and offset. Most formats store a zero point ("zeros") instead of the offset: offset = -zero * scale.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.runtime.kernels.quantised import FP4, FP8, INT8, Quantised
from batchrun.runtime.models.weights import Sources

Options = dict[str, Any]  # A quantization_config, or a section of it.
Parts = dict[str, Tensor]  # One module's tensors, by the last part of their names.

_PARTS = {
    "qweight",
    "qzeros",
    "scales",
    "g_idx",
    "weight",
    "weight_packed",
    "weight_shape",
    "weight_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "weight_g_idx",
}
_QUANTISED_ONLY_PARTS = {"qweight", "weight_scale", "weight_scale_inv"}  # Any of these marks a quantised module.
# These tensors are dropped, because batchrun does not use the checkpoint's quantisation of activations or the KV cache.
_IGNORED = {"input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "k_scale", "v_scale", "kv_scale"}
# The supported values of `format` in compressed-tensors.
_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
MX_GROUP = 32  # The number of inputs that share a scale in MXFP4.
_MX_EXPONENT_BIAS = 127
_WORD_BITS = 32  # Codes are packed into int32 words.


class Scheme(NamedTuple):
    """One way in which a checkpoint's modules are quantised."""

    read: Callable[[Parts], Quantised]
    quantises_activations: bool = False  # Whether the checkpoint asks for quantised activations. batchrun ignores that.


def scheme_of(options: Options) -> Scheme:
    """Return the scheme of a quantization_config. Raise ValueError, naming the option, for one that is unsupported."""
    method = str(options.get("quant_method"))
    require = partial(_require, method)
    if method in ("fp8", "fbgemm_fp8"):
        require(options, "fmt", ["e4m3", None])
        return Scheme(partial(_read_compressed, [options.get("weight_block_size")]), quantises_activations=True)
    if method == "gptq":
        require(options, "bits", [4, 8])
        require(options, "rotation", [None])
        require(options, "checkpoint_format", ["gptq", "gptq_v2", None])
        require(options, "format", ["gptq", "gptq_v2", None])
        is_v2 = "gptq_v2" in (options.get("checkpoint_format"), options.get("format"))
        return Scheme(partial(_read_gptq, stores_zeros_minus_one=not is_v2))
    if method == "awq":
        require(options, "bits", [4])
        version = str(options.get("version") or options.get("format") or "gemm").lower()
        require({"version": version}, "version", ["gemm"])
        return Scheme(_read_awq)
    if method == "mxfp4":
        return Scheme(_read_no_module)
    if method == "compressed-tensors":
        return _compressed_tensors_scheme(options)
    raise ValueError(
        f"quantization_config: {method} is not supported, only fp8, compressed-tensors, gptq, awq or mxfp4"
    )


def _compressed_tensors_scheme(options: Options) -> Scheme:
    require = partial(_require, "compressed-tensors")
    require(options, "format", list(_FORMATS))
    require(options, "transform_config", [None])
    require(options.get("sparsity_config") or {}, "format", ["dense", None])
    groups = list((options.get("config_groups") or {}).values())
    block_shapes = []
    for group in groups:
        require(group, "format", [*_FORMATS, None])
        weights = group.get("weights") or {}
        require(weights, "num_bits", [8] if weights.get("type") == "float" else [4, 8, None])
        block_shapes.append(weights.get("block_structure"))
    quantises_activations = any(group.get("input_activations") for group in groups)
    return Scheme(partial(_read_compressed, block_shapes), quantises_activations)


def _require(method: str, options: Options, name: str, supported: list[Any]) -> None:
    """Raise ValueError unless an option has a supported value. None stands for one that is absent or empty."""
    value = options.get(name) or None
    if value not in supported:
        listed = " or ".join(str(choice) for choice in supported if choice is not None) or "none"
        raise ValueError(f"quantization_config: {method} with {name} {value!s:.60} is not supported, only {listed}")


def with_scheme(sources: Sources, scheme: Scheme) -> Sources:
    """Return `sources` with the tensors of each quantised module replaced by one source, named as its weight."""

    def read(parts: Sources) -> Quantised:
        return scheme.read({part: source() for part, source in parts.items()})

    parts_by_module: dict[str, Sources] = {}
    for name in sources:
        module, _, part = name.rpartition(".")
        if part in _QUANTISED_ONLY_PARTS:
            parts_by_module[module] = {}

    other_sources = {}
    for name, source in sources.items():
        module, _, part = name.rpartition(".")
        if module in parts_by_module and part in _PARTS:
            parts_by_module[module][part] = source
        elif part not in _IGNORED:
            other_sources[name] = source
    return other_sources | {f"{module}.weight": partial(read, parts) for module, parts in parts_by_module.items()}


def _unpack(words: Tensor, shape: tuple[int, ...], axis: int) -> tuple[Tensor, int]:
    """Unpack int32 words along `axis` into codes of this shape, and return them with their bit width.

    The bit width is inferred from the shapes. The codes are shifted to be signed: 0 to 15 becomes -8 to 7.
    """
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32  # Slow to import.

    for bits in (4, 8):
        if math.ceil(shape[axis] * bits / _WORD_BITS) == words.shape[axis]:
            return unpack_from_int32(words, bits, torch.Size(shape), 1 if axis else 0), bits
    raise ValueError("its codes have neither 4 nor 8 bits")


def _read_compressed(block_shapes: list[Any], parts: Parts) -> Quantised:
    """Read an FP8 or compressed-tensors module.

    `block_shapes` lists the config's [outputs, inputs] sizes of blocks that share a scale. An entry may be None.
    """
    scales = parts.get("weight_scale", parts.get("weight_scale_inv"))
    if scales is None or not scales.is_floating_point():
        raise ValueError("its scales are not floating-point numbers")
    num_scale_rows = len(scales) if scales.dim() else 1  # A scalar scale applies to the whole matrix.
    scales = scales.float().reshape(num_scale_rows, -1)

    zeros = parts.get("weight_zero_point")
    if "weight_packed" in parts:
        codes, bits = _unpack(parts["weight_packed"], tuple(parts["weight_shape"].tolist()), axis=1)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros, _ = _unpack(zeros, scales.shape, axis=0)
    else:
        codes = parts["weight"]
        bits = 8
        if codes.dtype not in (INT8, FP8):
            raise ValueError(f"its codes are of {codes.dtype}")
    offsets = None if zeros is None else -zeros.float().view_as(scales) * scales

    block_height, group_size = _block_shape(block_shapes, codes.shape, scales.shape)
    # `Quantised` has a row of scales for each output, so repeat each block's scales for all of its rows.
    block_of_row = torch.arange(len(codes)) // block_height
    if offsets is not None:
        offsets = offsets[block_of_row]
    return _sorted_by_group(codes, bits, scales[block_of_row], offsets, group_size, parts.get("weight_g_idx"))


def _block_shape(block_shapes: list[Any], matrix_shape: torch.Size, scales_shape: torch.Size) -> tuple[int, int]:
    """Return the numbers of outputs and of inputs that share one scale."""
    outputs, inputs = matrix_shape
    for block in block_shapes:
        if block and scales_shape == (math.ceil(outputs / block[0]), math.ceil(inputs / block[1])):
            height, width = block
            return height, width
    scale_rows, scale_columns = scales_shape
    if scale_rows not in (1, outputs):
        raise ValueError("its scales fit no block size of quantization_config")
    return outputs // scale_rows, _group_size(inputs, scale_columns)


def _read_gptq(parts: Parts, stores_zeros_minus_one: bool) -> Quantised:
    scales = parts["scales"].float().T  # [outputs, groups]
    outputs, num_groups = scales.shape
    zero_words = parts["qzeros"]
    if stores_zeros_minus_one:
        # GPTQ v1 stores each zero point minus 1. Its writers subtract from the packed word, so a zero point of 0
        # borrows from its neighbour. Adding to the packed word, before unpacking, undoes that too.
        has_4_bits = _WORD_BITS * zero_words.shape[1] // outputs == 4
        one_in_every_code = 0x11111111 if has_4_bits else 0x01010101
        zero_words = zero_words + one_in_every_code
    zeros, bits = _unpack(zero_words, (num_groups, outputs), axis=1)
    inputs = _WORD_BITS * len(parts["qweight"]) // bits
    codes, _ = _unpack(parts["qweight"], (inputs, outputs), axis=0)
    group_of_input = parts.get("g_idx")
    # With g_idx, the group size is the number of inputs that it assigns to group 0.
    group_size = _group_size(inputs, num_groups) if group_of_input is None else int((group_of_input == 0).sum())
    offsets = -zeros.T.float() * scales
    return _sorted_by_group(codes.T, bits, scales, offsets, group_size, group_of_input)


def _read_awq(parts: Parts) -> Quantised:
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter as Converter

    bits = 4
    shuffled = Converter.unpack_awq(parts["qweight"], parts["qzeros"], bits)
    codes, zeros = Converter.reverse_awq_order(*shuffled, bits)
    assert zeros is not None
    # Only the lowest four bits count. They run from 0 to 15, but the kernels expect -8 to 7.
    codes = (codes.T & 0b1111) - 8
    zeros = (zeros.T & 0b1111) - 8
    scales = parts["scales"].float().T
    group_size = _group_size(codes.shape[1], scales.shape[1])
    offsets = -zeros.float() * scales
    return Quantised.of(codes, bits, scales, offsets, group_size)


def _read_no_module(parts: Parts) -> Quantised:
    raise ValueError("mxfp4 is supported only for the experts of gpt-oss")


def mxfp4_matrix(blocks: Tensor, exponents: Tensor) -> Quantised:
    """Return a matrix in MXFP4, given its codes as bytes [outputs, groups, 16] and its scales' biased exponents."""
    scales = torch.exp2(exponents.float() - _MX_EXPONENT_BIAS)
    return Quantised(blocks.flatten(1).view(FP4), scales, offsets=None, group=MX_GROUP)


def _group_size(inputs: int, num_groups: int) -> int:
    if inputs % num_groups:
        raise ValueError(f"its {inputs} inputs do not make {num_groups} equal groups")
    return inputs // num_groups


def _sorted_by_group(
    codes: Tensor, bits: int, scales: Tensor, offsets: Tensor | None, group_size: int, group_of_input: Tensor | None
) -> Quantised:
    """Return a matrix in which each group's columns are adjacent.

    A checkpoint that was quantised in activation order ("act-order") scatters them. `group_of_input` is its g_idx
    tensor, which gives the group of each column. If that is absent or all negative, the columns are already in order.
    """
    in_order = torch.arange(codes.shape[1]) // group_size
    if group_of_input is None or group_of_input.long().equal(in_order) or (group_of_input < 0).all():
        return Quantised.of(codes, bits, scales, offsets, group_size)
    sorted_groups, columns = group_of_input.long().sort(stable=True)
    if not sorted_groups.equal(in_order):
        raise ValueError("its g_idx does not make equal groups")
    return Quantised.of(codes[:, columns], bits, scales, offsets, group_size, columns)
