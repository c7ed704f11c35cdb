"""A GGUF file's model as transformers would describe it: its config, and its tensors under their usual names."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchrun.checkpoints.gguf_file import Entry, GgufCheckpoint
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.models.weights import Sources

_ROPE_DIVISORS = "rope_freqs.weight"
_WITH_EXPERTS = {"llama": "mixtral", "qwen3moe": "qwen3_moe"}
_CONFIG = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
}
_ROPE = {"freq_base": "rope_theta", "scaling.type": "rope_type", "scaling.factor": "factor"}
_ROPE |= {"scaling.original_context_length": "original_max_position_embeddings"}
_IMPLIED = ("vocab_size", "attention.value_length", "rope.dimension_count", "rope.scaling.finetuned")
_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MODULES |= {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
_MODULES |= {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"} | {"ffn_gate_inp": "mlp.gate"}
_MODULES |= {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
_MODULES |= {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_MODULES |= {f"ffn_{name}_exps": f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")}

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ONE, _ZERO = b"\0\x3c", b"\0\0"  # In fp16.


class _Blocks(NamedTuple):
    bits: int
    group: int
    neutral: bytes  # Scales of 1 and offsets of 0, with which the gguf library gives the bare codes.
    start: int = 0  # Of those bytes.


_K_NEUTRAL = _ONE + _ZERO + bytes([1] * 4 + [0] * 4 + [1] * 4)
_BLOCKS = {f"Q{bits}_0": _Blocks(bits, 32, _ONE) for bits in (4, 5, 8)}
_BLOCKS |= {f"Q{bits}_1": _Blocks(bits, 32, _ONE + _ZERO) for bits in (4, 5)}
_BLOCKS |= {f"Q{bits}_K": _Blocks(bits, 32, _K_NEUTRAL) for bits in (4, 5)}
_BLOCKS["Q6_K"] = _Blocks(6, 16, bytes([1] * 16) + _ONE, start=192)


def written_config(checkpoint: GgufCheckpoint) -> dict[str, Any]:
    """What config.json would hold. Raises ValueError for what we would get wrong."""
    kind, entries = checkpoint.metadata["general.architecture"], checkpoint.entries
    for name, entry in entries.items():
        if entry.kind not in _FLOATS | _BLOCKS:
            raise ValueError(
                f"{name} is of type {entry.kind}, which is not supported, only {', '.join(_FLOATS | _BLOCKS)}"
            )
    own = {
        key.removeprefix(f"{kind}."): x for key, x in checkpoint.metadata.items() if key.startswith(f"{kind}.") and x
    }
    config = {name: own.pop(key) for key, name in _CONFIG.items() if key in own}
    rope = {name: own.pop(f"rope.{key}") for key, name in _ROPE.items() if f"rope.{key}" in own}
    head_dim = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    for key, value in own.items():
        if key not in _IMPLIED or (key.endswith(("value_length", "dimension_count")) and value != head_dim):
            raise ValueError(f"it sets {kind}.{key} to {value!s:.60}, which batchrun does not support")
    if rope.setdefault("rope_type", "linear" if "factor" in rope else "none") == "none":
        rope["rope_type"] = "default"
    return config | {
        "model_type": _WITH_EXPERTS.get(kind, kind) if "num_local_experts" in config else kind,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "rope_parameters": {"rope_theta": 10000.0} | rope,
        "norm_topk_prob": True,
    }


def is_quantised(checkpoint: GgufCheckpoint) -> bool:
    return any(entry.kind in _BLOCKS for entry in checkpoint.entries.values())


def rope_divisors(checkpoint: GgufCheckpoint) -> Tensor | float:
    """Llama 3's scaling is stored as what each frequency is divided by."""
    entry = checkpoint.entries.get(_ROPE_DIVISORS)
    return 1.0 if entry is None else _read(checkpoint, entry).float()


def gguf_sources(checkpoint: GgufCheckpoint) -> Sources:
    config = written_config(checkpoint)
    is_llama = checkpoint.metadata["general.architecture"] == "llama"

    def read(entry: Entry, is_interleaved: bool) -> Tensor | Quantised:
        tensor = _read(checkpoint, entry)
        # llama.cpp turns a Llama's dimension with its neighbour, so its converter reorders queries and keys.
        return (
            tensor[torch.arange(len(tensor)).view(-1, config["head_dim"] // 2, 2).mT.flatten()]
            if is_interleaved
            else tensor
        )

    return {
        name: partial(read, entry, is_llama and (".q_proj." in name or ".k_proj." in name))
        for stored, whole in checkpoint.entries.items()
        for name, entry in _renamed(stored, whole)
        if stored != _ROPE_DIVISORS
    }


def _renamed(stored: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    *layer, module, part = stored.split(".") if "." in stored else (stored, "")
    name = ".".join([*["model.layers"] * bool(layer), *layer[1:], _MODULES.get(module, module), part])
    if "{}" not in name:
        yield name, entry
        return
    count, size = entry.shape[0], entry.size // entry.shape[0]
    for index in range(count):
        yield name.format(index), Entry(entry.kind, entry.shape[1:], entry.offset + index * size, size)


def _read(checkpoint: GgufCheckpoint, entry: Entry) -> Tensor | Quantised:
    import gguf

    data = np.fromfile(checkpoint.file, np.uint8, entry.size, offset=entry.offset)  # A mapping would stay resident.
    if entry.kind in _FLOATS:
        return torch.from_numpy(data).view(_FLOATS[entry.kind]).view(entry.shape)
    kind, (bits, group, neutral, start) = gguf.GGMLQuantizationType[entry.kind], _BLOCKS[entry.kind]
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    header = blocks[:, start : start + len(neutral)]
    scales, offsets = _scales_and_offsets(entry.kind, header.copy())
    header[:] = np.frombuffer(neutral, np.uint8)
    rows = data.reshape(entry.shape[0], -1)
    codes = np.concatenate(
        [gguf.dequantize(x, kind).astype(np.int8) for x in np.array_split(rows, len(rows) // 1024 + 1)]
    )
    if offsets is not None and bits == 4:  # Ours are signed.
        codes, offsets = codes - 8, offsets + 8 * scales
    shaped = [None if each is None else torch.from_numpy(each.reshape(len(rows), -1)) for each in (scales, offsets)]
    assert shaped[0] is not None
    return Quantised.of(torch.from_numpy(codes), bits, shaped[0], shaped[1], group)


def _scales_and_offsets(kind: str, header: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    from gguf.quants import Q4_K

    halves = header.view(np.float16).astype(np.float32)
    if kind == "Q6_K":
        return halves[:, -1:] * header[:, :16].view(np.int8), None
    if kind.endswith("K"):
        scales, minima = Q4_K.get_scale_min(header[:, 4:])
        return halves[:, :1] * scales, -halves[:, 1:2] * minima
    return halves[:, :1], halves[:, 1:] if kind.endswith("1") else None
