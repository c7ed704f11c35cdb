"""Translates a GGUF file's metadata and tensor names into the config and the names that transformers uses."""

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

# These four tables map GGUF's names to those of transformers.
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

# Any other metadata key of the architecture is refused, with these exceptions.
_HARMLESS_KEYS = ("vocab_size", "rope.scaling.finetuned")  # These are ignored.
_KEYS_EQUAL_TO_HEAD_DIM = ("attention.value_length", "rope.dimension_count")  # These must equal head_dim.


def written_config(checkpoint: GgufCheckpoint) -> dict[str, Any]:
    """Return the equivalent of config.json. Raise ValueError for unsupported tensor types or options."""
    architecture = checkpoint.metadata["general.architecture"]
    entries = checkpoint.entries
    supported_types = [*FLOAT_TYPES, *BLOCK_TYPES]
    for name, entry in entries.items():
        if entry.kind not in supported_types:
            raise ValueError(
                f"{name} is of type {entry.kind}, which is not supported, only {', '.join(supported_types)}"
            )

    prefix = f"{architecture}."
    # Options are popped as they are translated. A value of 0, false or "" counts as unset.
    remaining = {
        key.removeprefix(prefix): value
        for key, value in checkpoint.metadata.items()
        if key.startswith(prefix) and value
    }
    config = {name: remaining.pop(key) for key, name in _CONFIG_OPTIONS.items() if key in remaining}
    rope = {name: remaining.pop(key) for key, name in _ROPE_OPTIONS.items() if key in remaining}
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    for key, value in remaining.items():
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
    """Return the divisor of each RoPE frequency, or 1.0 if there are none. GGUF stores Llama 3's scaling this way."""
    entry = checkpoint.entries.get(_ROPE_DIVISORS)
    return 1.0 if entry is None else read_tensor(checkpoint, entry).float()


def gguf_sources(checkpoint: GgufCheckpoint) -> Sources:
    """Return a dict from each weight's name in transformers to a function that reads the weight."""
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
    """Read a Llama's q_proj or k_proj, and undo the GGUF converter's reordering of each head's outputs.

    RoPE in llama.cpp pairs dimension 2i with 2i + 1, whereas transformers pairs i with i + head_dim / 2.
    """
    tensor = read_tensor(checkpoint, entry)
    neighbours = torch.arange(len(tensor)).view(-1, head_dim // 2, 2)
    return tensor[neighbours.mT.flatten()]  # Within each head: the even rows, then the odd rows.


def _renamed(gguf_name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Yield a tensor's name in transformers, with its entry. A stack of experts yields one matrix for each expert."""
    # "blk.3.attn_q.weight" splits into the block ["blk", "3"], a module and a suffix. "output.weight" has no block.
    components = gguf_name.split(".") if "." in gguf_name else [gguf_name, ""]
    *block, module, suffix = components
    layer = ["model.layers", *block[1:]] if block else []
    name = ".".join([*layer, _MODULES.get(module, module), suffix])
    if "{}" not in name:  # Only a stack of experts has braces, which stand for the expert's index.
        yield name, entry
        return
    num_experts = entry.shape[0]
    size = entry.size // num_experts
    for index in range(num_experts):
        yield name.format(index), Entry(entry.kind, entry.shape[1:], entry.offset + index * size, size)
