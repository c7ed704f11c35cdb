"""A GGUF file's model as transformers would describe it: its config, and its tensors under their usual names."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from batchrun.checkpoints.gguf_file import Entry, GgufCheckpoint
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.models.quantised.gguf_tensors import BLOCK_TYPES, FLOAT_TYPES, read_tensor
from batchrun.runtime.models.weights import Sources

_ROPE_DIVISORS = "rope_freqs.weight"
_DEFAULT_ROPE_THETA = 10000.0

# These four tables lead from GGUF's names to those of transformers.
_MODEL_TYPES_WITH_EXPERTS = {"llama": "mixtral", "qwen3moe": "qwen3_moe"}
_CONFIG_OPTIONS = {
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
_ROPE_OPTIONS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}

_HARMLESS_KEYS = ("vocab_size", "rope.scaling.finetuned")
_KEYS_EQUAL_TO_HEAD_DIM = ("attention.value_length", "rope.dimension_count")


def written_config(checkpoint: GgufCheckpoint) -> dict[str, Any]:
    """Return what config.json would hold. Raise ValueError for what the decoder would get wrong."""
    architecture = checkpoint.metadata["general.architecture"]
    entries = checkpoint.entries
    supported_types = [*FLOAT_TYPES, *BLOCK_TYPES]
    for name, entry in entries.items():
        if entry.kind not in supported_types:
            raise ValueError(
                f"{name} is of type {entry.kind}, which is not supported, only {', '.join(supported_types)}"
            )

    prefix = f"{architecture}."
    unread = {
        key.removeprefix(prefix): value
        for key, value in checkpoint.metadata.items()
        if key.startswith(prefix) and value
    }
    config = {name: unread.pop(key) for key, name in _CONFIG_OPTIONS.items() if key in unread}
    rope = {name: unread.pop(key) for key, name in _ROPE_OPTIONS.items() if key in unread}
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    for key, value in unread.items():
        is_implied = key in _KEYS_EQUAL_TO_HEAD_DIM and value == config["head_dim"]
        if not is_implied and key not in _HARMLESS_KEYS:
            raise ValueError(f"it sets {prefix}{key} to {value!s:.60}, which batchrun does not support")

    rope.setdefault("rope_type", "linear" if "factor" in rope else "default")
    if rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    model_type = architecture
    if "num_local_experts" in config:
        model_type = _MODEL_TYPES_WITH_EXPERTS.get(architecture, architecture)
    return config | {
        "model_type": model_type,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "rope_parameters": {"rope_theta": _DEFAULT_ROPE_THETA} | rope,
        "norm_topk_prob": True,
    }


def is_quantised(checkpoint: GgufCheckpoint) -> bool:
    return any(entry.kind in BLOCK_TYPES for entry in checkpoint.entries.values())


def rope_divisors(checkpoint: GgufCheckpoint) -> Tensor | float:
    """Return what each RoPE frequency is divided by, which is how Llama 3's scaling is stored."""
    entry = checkpoint.entries.get(_ROPE_DIVISORS)
    return 1.0 if entry is None else read_tensor(checkpoint, entry).float()


def gguf_sources(checkpoint: GgufCheckpoint) -> Sources:
    """Return a function that reads each of the file's weights, by the name that transformers gives it."""
    head_dim = written_config(checkpoint)["head_dim"]
    is_llama = checkpoint.metadata["general.architecture"] == "llama"
    sources: Sources = {}
    for gguf_name, gguf_entry in checkpoint.entries.items():
        if gguf_name == _ROPE_DIVISORS:
            continue
        for name, entry in _renamed(gguf_name, gguf_entry):
            if is_llama and (".q_proj." in name or ".k_proj." in name):
                sources[name] = partial(_read_interleaved, checkpoint, entry, head_dim)
            else:
                sources[name] = partial(read_tensor, checkpoint, entry)
    return sources


def _read_interleaved(checkpoint: GgufCheckpoint, entry: Entry, head_dim: int) -> Tensor | Quantised:
    """Read a Llama's queries or keys, and undo the converter's reordering of each head's outputs.

    llama.cpp rotates a dimension with its neighbour, and transformers with the one half a head further on.
    """
    tensor = read_tensor(checkpoint, entry)
    neighbours = torch.arange(len(tensor)).view(-1, head_dim // 2, 2)
    return tensor[neighbours.mT.flatten()]


def _renamed(gguf_name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Yield a tensor under its usual name. A stack of experts is yielded as one matrix for each."""
    # A name is like "blk.3.attn_q.weight" or "output.weight".
    pieces = gguf_name.split(".") if "." in gguf_name else [gguf_name, ""]
    *block, module, part = pieces
    layer = ["model.layers", *block[1:]] if block else []
    name = ".".join([*layer, _MODULES.get(module, module), part])
    if "{}" not in name:  # The braces take an expert's number.
        yield name, entry
        return
    num_experts = entry.shape[0]
    size = entry.size // num_experts
    for index in range(num_experts):
        yield name.format(index), Entry(entry.kind, entry.shape[1:], entry.offset + index * size, size)
