"""Safetensors with a `quantization_config`: FP8, compressed-tensors, GPTQ and AWQ."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchrun.runtime.kernels.quantised import FP8, INT8, Quantised
from batchrun.runtime.models.weights import Sources

Described = dict[str, Any]
Parts = dict[str, Tensor]  # One module's tensors, by the last part of their names.

_PARTS = {"qweight", "qzeros", "scales", "g_idx", "weight"}
_PARTS |= {f"weight_{name}" for name in ("packed", "shape", "scale", "scale_inv", "zero_point", "g_idx")}
_MARKS = {"qweight", "weight_scale", "weight_scale_inv"}  # Only a quantised module has one of these.
# Activations and the cache are not quantised here.
_UNUSED = {"input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "k_scale", "v_scale", "kv_scale"}
_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision")


class Scheme(NamedTuple):
    read: Callable[[Parts], Quantised]
    quantises_activations: bool = False


def scheme_of(described: Described) -> Scheme:
    """Raises ValueError, with its name, for a scheme that we lack."""
    method = str(described.get("quant_method"))

    def require(section: Described, name: str, *supported: object) -> None:
        if (value := section.get(name) or None) not in supported:
            known = " or ".join(str(each) for each in supported if each is not None) or "none"
            raise ValueError(f"quantization_config: {method} with {name} {value!s:.60} is not supported, only {known}")

    if method in ("fp8", "fbgemm_fp8"):
        require(described, "fmt", "e4m3", None)
        return Scheme(partial(_compressed, [described.get("weight_block_size")]), quantises_activations=True)
    if method == "gptq":
        require(described, "bits", 4, 8)
        require(described, "rotation", None)
        for name in ("checkpoint_format", "format"):
            require(described, name, "gptq", "gptq_v2", None)
        return Scheme(partial(_gptq, "gptq_v2" not in (described.get("checkpoint_format"), described.get("format"))))
    if method == "awq":
        require(described, "bits", 4)
        require(
            {"version": str(described.get("version") or described.get("format") or "gemm").lower()}, "version", "gemm"
        )
        return Scheme(_awq)
    if method != "compressed-tensors":
        raise ValueError(f"quantization_config: {method} is not supported, only fp8, compressed-tensors, gptq or awq")
    require(described, "format", *_FORMATS)
    require(described, "transform_config", None)
    require(described.get("sparsity_config") or {}, "format", "dense", None)
    groups = list((described.get("config_groups") or {}).values())
    for group in groups:
        require(group, "format", *_FORMATS, None)
        weights = group.get("weights") or {}
        require(weights, "num_bits", *([8] if weights.get("type") == "float" else [4, 8, None]))
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    return Scheme(partial(_compressed, blocks), any(group.get("input_activations") for group in groups))


def with_scheme(sources: Sources, scheme: Scheme) -> Sources:
    def read(parts: Sources) -> Quantised:
        return scheme.read({name: source() for name, source in parts.items()})

    split = {name: name.rpartition(".")[::2] for name in sources}
    modules: dict[str, Sources] = {module: {} for module, part in split.values() if part in _MARKS}
    others = {}
    for name, (module, part) in split.items():
        if module in modules and part in _PARTS:
            modules[module][part] = sources[name]
        elif part not in _UNUSED:
            others[name] = sources[name]
    return others | {f"{module}.weight": partial(read, parts) for module, parts in modules.items()}


def _unpacked(words: Tensor, shape: tuple[int, ...], axis: int) -> tuple[Tensor, int]:
    """Signed values, each its code less half the range, and their number of bits."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32  # Slow to import.

    bits = next((each for each in (4, 8) if -(-shape[axis] * each // 32) == words.shape[axis]), None)
    if bits is None:
        raise ValueError("its codes have neither 4 nor 8 bits")
    return unpack_from_int32(words, bits, torch.Size(shape), 1 if axis else 0), bits


def _compressed(blocks: list[Any], parts: Parts) -> Quantised:
    """`blocks` has the shapes, if any, of the blocks of weights that share a scale."""
    scales, zeros = parts.get("weight_scale", parts.get("weight_scale_inv")), parts.get("weight_zero_point")
    if scales is None or not scales.is_floating_point():
        raise ValueError("its scales are not floating-point numbers")
    scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
    if "weight_packed" in parts:
        values, bits = _unpacked(parts["weight_packed"], tuple(parts["weight_shape"].tolist()), 1)
        if zeros is not None and zeros.dtype == torch.int32:
            zeros = _unpacked(zeros, scales.shape, 0)[0]
    elif (values := parts["weight"]).dtype in (INT8, FP8):
        bits = 8
    else:
        raise ValueError(f"its codes are of {values.dtype}")
    (outputs, inputs), offsets = values.shape, None if zeros is None else -zeros.float().view_as(scales) * scales
    fitting = (x for x in blocks if x and scales.shape == (-(-outputs // x[0]), -(-inputs // x[1])))
    block = next(fitting, None)
    if block is None and len(scales) not in (1, outputs):
        raise ValueError("its scales fit no block size of quantization_config")
    height, group = block or (outputs // len(scales), _group_size(inputs, scales.shape[1]))
    rows = torch.arange(outputs) // height
    offsets = None if offsets is None else offsets[rows]
    return _in_order(values, bits, scales[rows], offsets, group, parts.get("weight_g_idx"))


def _gptq(stores_one_less: bool, parts: Parts) -> Quantised:
    scales, words = parts["scales"].float().T, parts["qzeros"]
    bits = 32 * words.shape[1] // len(scales)
    if stores_one_less:  # Its writers subtract from the whole word, so a zero of 0 has borrowed from its neighbour.
        words = words + (0x11111111 if bits == 4 else 0x01010101)
    zeros, bits = _unpacked(words, scales.T.shape, 1)
    values = _unpacked(parts["qweight"], (32 * len(parts["qweight"]) // bits, len(scales)), 0)[0].T
    groups = parts.get("g_idx")
    group = _group_size(values.shape[1], scales.shape[1]) if groups is None else int((groups == 0).sum())
    return _in_order(values, bits, scales, -zeros.T.float() * scales, group, groups)


def _awq(parts: Parts) -> Quantised:
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter as Converter

    shuffled = Converter.unpack_awq(parts["qweight"], parts["qzeros"], 4)
    values, zeros = ((each.T & 15) - 8 for each in Converter.reverse_awq_order(*shuffled, 4) if each is not None)
    scales = parts["scales"].float().T
    return Quantised.of(values, 4, scales, -zeros.float() * scales, _group_size(values.shape[1], scales.shape[1]))


def _group_size(inputs: int, groups: int) -> int:
    if inputs % groups:
        raise ValueError(f"its {inputs} inputs do not make {groups} equal groups")
    return inputs // groups


def _in_order(
    values: Tensor, bits: int, scales: Tensor, offsets: Tensor | None, group: int, groups: Tensor | None
) -> Quantised:
    """`groups` has each input's, if they were quantised in the order of their activations."""
    usual = torch.arange(values.shape[1]) // group
    if groups is None or groups.long().equal(usual) or (groups < 0).all():
        return Quantised.of(values, bits, scales, offsets, group)
    ordered, columns = groups.long().sort(stable=True)
    if not ordered.equal(usual):
        raise ValueError("its g_idx does not make equal groups")
    return Quantised.of(values[:, columns], bits, scales, offsets, group, columns)
