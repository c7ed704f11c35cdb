"""Reads safetensors that have a `quantization_config`: FP8, compressed-tensors, GPTQ and AWQ.

Each stores a linear module as several tensors. These are put together as one `Quantised`, in which a weight is its
code times its group's scale, plus its group's offset.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.runtime.kernels.quantised import FP8, INT8, Quantised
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
_TELLTALE_PARTS = {"qweight", "weight_scale", "weight_scale_inv"}  # Only a quantised module has one of these.
# Activations and the KV cache are not quantised here.
_UNUSED = {"input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "k_scale", "v_scale", "kv_scale"}
_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")
_WORD_BITS = 32  # Codes are packed into int32 words.


class Scheme(NamedTuple):
    """One way in which a checkpoint's modules are quantised."""

    read: Callable[[Parts], Quantised]
    quantises_activations: bool = False  # Whether the checkpoint asks for that. It is not done.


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
        return Scheme(partial(_read_gptq, zeros_are_one_less=not is_v2))
    if method == "awq":
        require(options, "bits", [4])
        version = str(options.get("version") or options.get("format") or "gemm").lower()
        require({"version": version}, "version", ["gemm"])
        return Scheme(_read_awq)
    if method == "compressed-tensors":
        return _compressed_tensors_scheme(options)
    raise ValueError(f"quantization_config: {method} is not supported, only fp8, compressed-tensors, gptq or awq")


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
        if part in _TELLTALE_PARTS:
            parts_by_module[module] = {}

    other_sources = {}
    for name, source in sources.items():
        module, _, part = name.rpartition(".")
        if module in parts_by_module and part in _PARTS:
            parts_by_module[module][part] = source
        elif part not in _UNUSED:
            other_sources[name] = source
    return other_sources | {f"{module}.weight": partial(read, parts) for module, parts in parts_by_module.items()}


def _unpack(words: Tensor, shape: tuple[int, ...], axis: int) -> tuple[Tensor, int]:
    """Unpack codes that are packed along `axis`. Return each less half the range, and their number of bits."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32  # Slow to import.

    for bits in (4, 8):
        if math.ceil(shape[axis] * bits / _WORD_BITS) == words.shape[axis]:
            return unpack_from_int32(words, bits, torch.Size(shape), 1 if axis else 0), bits
    raise ValueError("its codes have neither 4 nor 8 bits")


def _read_compressed(block_shapes: list[Any], parts: Parts) -> Quantised:
    """Read a module of FP8 or compressed-tensors. `block_shapes` has any shapes of blocks that share a scale."""
    scales = parts.get("weight_scale", parts.get("weight_scale_inv"))
    if scales is None or not scales.is_floating_point():
        raise ValueError("its scales are not floating-point numbers")
    num_scale_rows = len(scales) if scales.dim() else 1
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


def _read_gptq(parts: Parts, zeros_are_one_less: bool) -> Quantised:
    scales = parts["scales"].float().T  # [outputs, groups]
    outputs, num_groups = scales.shape
    zero_words = parts["qzeros"]
    if zeros_are_one_less:
        # Its writers subtract from the whole word, so a zero of 0 has borrowed from its neighbour.
        has_4_bits = _WORD_BITS * zero_words.shape[1] // outputs == 4
        one_in_every_code = 0x11111111 if has_4_bits else 0x01010101
        zero_words = zero_words + one_in_every_code
    zeros, bits = _unpack(zero_words, (num_groups, outputs), axis=1)
    inputs = _WORD_BITS * len(parts["qweight"]) // bits
    codes, _ = _unpack(parts["qweight"], (inputs, outputs), axis=0)
    group_of_input = parts.get("g_idx")
    group_size = _group_size(inputs, num_groups) if group_of_input is None else int((group_of_input == 0).sum())
    offsets = -zeros.T.float() * scales
    return _sorted_by_group(codes.T, bits, scales, offsets, group_size, group_of_input)


def _read_awq(parts: Parts) -> Quantised:
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter as Converter

    bits = 4
    shuffled = Converter.unpack_awq(parts["qweight"], parts["qzeros"], bits)
    codes, zeros = Converter.reverse_awq_order(*shuffled, bits)
    assert zeros is not None
    # Only the lowest four bits count. They run from 0 to 15, and the kernels' codes from -8 to 7.
    codes = (codes.T & 0b1111) - 8
    zeros = (zeros.T & 0b1111) - 8
    scales = parts["scales"].float().T
    group_size = _group_size(codes.shape[1], scales.shape[1])
    offsets = -zeros.float() * scales
    return Quantised.of(codes, bits, scales, offsets, group_size)


def _group_size(inputs: int, num_groups: int) -> int:
    if inputs % num_groups:
        raise ValueError(f"its {inputs} inputs do not make {num_groups} equal groups")
    return inputs // num_groups


def _sorted_by_group(
    codes: Tensor, bits: int, scales: Tensor, offsets: Tensor | None, group_size: int, group_of_input: Tensor | None
) -> Quantised:
    """Return a matrix in which each group's columns are adjacent.

    They are scattered if the inputs were quantised in the order of their activations, which `group_of_input` tells.
    """
    in_order = torch.arange(codes.shape[1]) // group_size
    if group_of_input is None or group_of_input.long().equal(in_order) or (group_of_input < 0).all():
        return Quantised.of(codes, bits, scales, offsets, group_size)
    sorted_groups, columns = group_of_input.long().sort(stable=True)
    if not sorted_groups.equal(in_order):
        raise ValueError("its g_idx does not make equal groups")
    return Quantised.of(codes[:, columns], bits, scales, offsets, group_size, columns)
