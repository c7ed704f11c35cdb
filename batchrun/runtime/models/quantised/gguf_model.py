"""Translates a GGUF file's metadata and tensor names into the config and the names that transformers uses."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from batchrun.checkpoints.gguf_file import Entry, GgufCheckpoint
from batchrun.runtime.models.quantised.gguf_architectures import ARCHITECTURES, DEFAULT_ROPE_THETA, Architecture, Stored
from batchrun.runtime.models.quantised.gguf_tensors import BLOCK_TYPES, FLOAT_TYPES, read_tensor
from batchrun.runtime.models.weights import Sources

_ROPE_DIVISORS = "rope_freqs.weight"

# These three tables map GGUF's names to those of transformers. gguf_architectures.py adds to them.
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
    return _translated(checkpoint).config


def _translated(checkpoint: GgufCheckpoint) -> Architecture:
    """Return the file's architecture, with its config."""
    entries = checkpoint.entries
    supported_types = [*FLOAT_TYPES, *BLOCK_TYPES]
    for name, entry in entries.items():
        if entry.kind not in supported_types:
            raise ValueError(
                f"{name} is of type {entry.kind}, which is not supported, only {', '.join(supported_types)}"
            )

    prefix = f"{checkpoint.architecture}."
    # Options are popped as they are translated. A value of 0, false or "" counts as unset.
    remaining = {
        key.removeprefix(prefix): value
        for key, value in checkpoint.metadata.items()
        if key.startswith(prefix) and value
    }
    config = {name: remaining.pop(key) for key, name in _CONFIG_OPTIONS.items() if key in remaining}
    rope = {name: remaining.pop(key) for key, name in _ROPE_OPTIONS.items() if key in remaining}
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config["num_hidden_layers"] -= remaining.pop("nextn_predict_layers", 0)  # They predict tokens after the next.
    rope.setdefault("rope_type", "linear" if "factor" in rope else "default")
    if rope["rope_type"] == "none":
        rope["rope_type"] = "default"
    architecture = ARCHITECTURES[checkpoint.architecture](checkpoint, config)
    model_type_with_experts = architecture.model_type_with_experts if "num_local_experts" in config else None
    config |= {
        "model_type": model_type_with_experts or architecture.model_type or checkpoint.architecture,
        "vocab_size": entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in entries,
        "rope_parameters": {"rope_theta": DEFAULT_ROPE_THETA} | rope,
        "norm_topk_prob": True,
    }
    try:
        architecture.complete_config(remaining)
    except KeyError as error:
        raise ValueError(f"it lacks {error.args[0]}") from error

    for key, value in remaining.items():
        is_implied = key in _KEYS_EQUAL_TO_HEAD_DIM and value == config["head_dim"]
        if not is_implied and key not in _HARMLESS_KEYS:
            raise ValueError(f"it sets {prefix}{key} to {value!s:.60}, which batchrun does not support")
    return architecture


def is_quantised(checkpoint: GgufCheckpoint) -> bool:
    return any(entry.kind in BLOCK_TYPES for entry in checkpoint.entries.values())


def rope_divisors(checkpoint: GgufCheckpoint) -> Tensor | float:
    """Return the divisor of each RoPE frequency, or 1.0 if there are none. GGUF stores Llama 3's scaling this way."""
    entry = checkpoint.entries.get(_ROPE_DIVISORS)
    return 1.0 if entry is None else read_tensor(checkpoint, entry).float()


def gguf_sources(checkpoint: GgufCheckpoint) -> Sources:
    """Return a dict from each weight's name in transformers to a function that reads the weight."""
    architecture = _translated(checkpoint)

    def read(name: str, entry: Entry) -> Stored:
        return architecture.restored(name, read_tensor(checkpoint, entry))

    sources: Sources = {}
    for gguf_name, gguf_entry in checkpoint.entries.items():
        # A layer's tensor is named like "blk.3.attn_q.weight", and any other like "output.weight".
        in_layer = re.fullmatch(r"blk\.(\d+)\.(.*)", gguf_name)
        is_past_last_layer = in_layer and int(in_layer[1]) in _prediction_layers(architecture)
        if gguf_name in architecture.config_tensors or is_past_last_layer:
            continue
        prefix = f"model.layers.{in_layer[1]}." if in_layer else ""
        for name, entry in _renamed(architecture, in_layer[2] if in_layer else gguf_name, gguf_entry):
            sources[prefix + name] = partial(read, prefix + name, entry)
    return sources


def _prediction_layers(architecture: Architecture) -> range:
    """Return the layers that only predict tokens after the next."""
    checkpoint = architecture.checkpoint
    return range(
        architecture.config["num_hidden_layers"], checkpoint.metadata[f"{checkpoint.architecture}.block_count"]
    )


def _renamed(architecture: Architecture, gguf_name: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Yield the name in transformers and the entry of each tensor that a stored one holds, such as each expert's."""
    if gguf_name in architecture.tensors:
        yield architecture.tensors[gguf_name], entry
        return
    module, _, suffix = gguf_name.partition(".")
    modules = _MODULES | architecture.modules
    matrices = [entry]
    if module.endswith("_exps") and suffix == "weight":
        num_experts = entry.shape[0]
        size = entry.size // num_experts
        matrices = [
            Entry(entry.kind, entry.shape[1:], entry.offset + index * size, size) for index in range(num_experts)
        ]

    for expert, matrix in enumerate(matrices):
        num_outputs, *row_shape = matrix.shape
        if module == "ffn_gate_up_exps":
            parts = {"ffn_gate_exps": num_outputs // 2, "ffn_up_exps": num_outputs // 2}
        else:
            parts = architecture.parts_of(module, num_outputs)
        offset = matrix.offset
        for part, part_outputs in parts.items():
            size = matrix.size // num_outputs * part_outputs
            name = modules.get(part, part).replace("{}", str(expert))  # Only the experts' names have braces.
            yield f"{name}.{suffix}", Entry(matrix.kind, (part_outputs, *row_shape), offset, size)
            offset += size
