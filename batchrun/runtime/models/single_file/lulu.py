"""A LULUV2 file's configuration, from what it stores or else from its tensors' shapes."""

import re
from typing import Any

import torch

from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.runtime.config import DecoderConfig

EMBEDDINGS = "model.embed_tokens"
SECOND_PASS = ("pass_embed", "layer_gates", "adapters.")
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 32768}
_COUNTS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
_OVERRIDABLE = (*_COUNTS, *_DEFAULTS, "rope_parameters", "rope_scaling")


def base_tensors(content: dict[str, Any]) -> dict[str, Any]:
    """By name, with the banks handed out. It works on an outline too. Modules of a bank get the very same objects."""
    tensors = {str(name).removeprefix("base."): each for name, each in content["model"].items()}
    for bank in (content.get("shared_banks") or {}).values():
        for prefix, own in (bank.get("modules") or {}).items():
            given = {"A": bank["A"], "B": bank["B"], "c": own["c"], "bias": own.get("bias")}
            tensors |= {f"{prefix.removeprefix('base.')}.{n}": each for n, each in given.items() if each is not None}
    unused = {f"{name[:-1]}weight" for name in tensors if name.endswith(".A") and is_factorised(tensors, name[:-2])}
    return {
        name: each
        for name, each in tensors.items()
        if name not in unused and not name.startswith((*SECOND_PASS, "lm_head.embedding_module."))
    }


def is_factorised(tensors: Any, prefix: str) -> bool:
    return all(f"{prefix}.{name}" in tensors for name in "ABc")


def _size(shapes: dict[str, Any], prefix: str) -> tuple[int, int]:
    """Outputs and inputs."""
    if is_factorised(shapes, prefix):
        return shapes[f"{prefix}.A"][0], shapes[f"{prefix}.B"][0]
    if f"{prefix}.weight" not in shapes:
        raise ValueError(f"{prefix} is missing: it has neither a weight nor all of A, B and c")
    outputs, inputs = shapes[f"{prefix}.weight"]
    return outputs, inputs


def lulu_config(checkpoint: FileCheckpoint) -> DecoderConfig:
    try:
        return _config(checkpoint)
    except KeyError as error:
        raise checkpoint.refusal(f"it lacks {error}; if that is part of its config, give --model-config") from error
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise checkpoint.refusal(str(error)) from error


def _config(checkpoint: FileCheckpoint) -> DecoderConfig:
    shapes, overrides = base_tensors(checkpoint.content), checkpoint.options.model_config or {}
    if not any(name.startswith(EMBEDDINGS) for name in shapes):
        raise ValueError("it has no embedding, so it is a delta and not a full model; give the merged checkpoint")
    vocab_size, hidden = _size(shapes, EMBEDDINGS)
    stored = checkpoint.content.get("model_config")
    if strangers := [name for name in overrides if name not in _OVERRIDABLE and "model_type" not in overrides]:
        raise ValueError(f"--model-config sets {strangers[0]}, which is none of {', '.join(_OVERRIDABLE)}")
    given: dict[str, Any] = _DEFAULTS | _flattened(stored if isinstance(stored, dict) else _inferred(shapes, hidden))
    given |= _flattened(overrides)
    heads = given["num_attention_heads"]
    given = {"num_key_value_heads": heads, "head_dim": given["hidden_size"] // max(heads, 1)} | given
    if not all(type(given[name]) is int and given[name] > 0 for name in (*_COUNTS, "max_position_embeddings")):
        raise ValueError(f"{', '.join(_COUNTS)} and max_position_embeddings must be positive integers")
    _, layers, _, kv_heads, dim = (given[name] for name in _COUNTS)

    keys, notices = _size(shapes, "model.layers.0.self_attn.k_proj")[0], []
    shape = f"{heads} heads and {kv_heads} key-value heads of {dim} dimensions"
    if given["hidden_size"] != hidden or heads * dim != hidden or kv_heads * dim != keys or heads % kv_heads or dim % 2:
        problem = f"{shape} do not fit a hidden size of {hidden} and a k_proj of {keys} outputs"
        raise ValueError(f"{problem}; give the right numbers with --model-config")
    if not isinstance(stored, dict) and "num_attention_heads" not in overrides:
        notices.append(f"warning: the checkpoint has no config, so {shape} are a guess; if wrong, give --model-config")
    if given.get("rope_type", "default") != "default":
        raise ValueError(f"its config asks for RoPE scaling ({given['rope_type']}), which LULUV2 does not define")
    if given.get("hidden_act", "silu") != "silu" or given.get("use_sliding_window"):
        raise ValueError("its config asks for a hidden_act or a sliding window that LULUV2 does not define")
    return DecoderConfig(
        family="luluv2",
        notices=tuple(notices),
        vocab_size=vocab_size,
        num_layers=layers * checkpoint.passes,
        passes=checkpoint.passes,
        max_length=given["max_position_embeddings"],
        hidden_size=hidden,
        intermediate_size=_size(shapes, "model.layers.0.mlp.gate_proj")[0],
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=dim,
        windows=dict.fromkeys(range(layers * checkpoint.passes)),
        norm_epsilon=float(given["rms_norm_eps"]),
        rope_frequencies=tuple((1.0 / float(given["rope_theta"]) ** (torch.arange(0, dim, 2).float() / dim)).tolist()),
        tied_head=True,  # Unless it has one of its own, whatever its flag says.
    )


def _inferred(shapes: dict[str, Any], hidden: int) -> dict[str, Any]:
    layers = [int(match[1]) for name in shapes if (match := re.match(r"model\.layers\.(\d+)\.", name))]
    heads, kv_heads = (1, 1) if hidden % 14 else (14, 2)
    return dict(zip(_COUNTS, (hidden, max(layers, default=0) + 1, heads, kv_heads), strict=False))


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    rope = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    kind = rope.get("rope_type") or rope.get("type") or ("unnamed" if rope.keys() - {"rope_theta"} else None)
    flat = config | {"rope_theta": rope.get("rope_theta") or config.get("rope_theta"), "rope_type": kind}
    return {name: value for name, value in flat.items() if value is not None}
