"""Works out a LULUV2 file's config, from the options that it stores or else from its tensors' shapes.

LULUV2 is a Llama variant that can run its layers twice, in a first and a second "pass". `families/luluv2.py` runs it.
The config is built without loading weights: `checkpoint.content` is the file's dict with each tensor replaced by its
shape, and `shapes` maps tensor names to shapes.
"""

import re
from typing import Any

import torch

from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.runtime.config import DecoderConfig

# The name prefixes of the tensors that only the second pass uses.
SECOND_PASS_PREFIXES = ("pass_embed", "layer_gates", "adapters.")
_EMBEDDINGS = "model.embed_tokens"
_IGNORED_PREFIXES = (*SECOND_PASS_PREFIXES, "lm_head.embedding_module.")
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 32768}
_INTEGER_OPTIONS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
_OVERRIDABLE = (*_INTEGER_OPTIONS, *_DEFAULTS, "rope_parameters", "rope_scaling")  # What --model-config may set.
# Shapes do not reveal the head counts. A file without a config is assumed to have these, if they fit its hidden size.
_USUAL_HEADS = 14
_USUAL_KV_HEADS = 2


def base_tensors(content: dict[str, Any]) -> dict[str, Any]:
    """Return the first pass's tensors by name. If `content` holds shapes instead of tensors, return those.

    A factorised module's matrix is A · diag(c) · Bᵀ. A "bank" holds factors A and B that several modules share. Those
    modules all get the same tensor objects, so that the loader can recognise them and keep one copy.
    """
    tensors = {str(name).removeprefix("base."): tensor for name, tensor in content["model"].items()}
    for bank in (content.get("shared_banks") or {}).values():
        for prefix, module in (bank.get("modules") or {}).items():
            parts = {"A": bank["A"], "B": bank["B"], "c": module["c"], "bias": module.get("bias")}
            for part, tensor in parts.items():
                if tensor is not None:
                    tensors[f"{prefix.removeprefix('base.')}.{part}"] = tensor

    # A factorised module may still hold its dense weight, which is not used.
    prefixes = [name.removesuffix(".A") for name in tensors if name.endswith(".A")]
    superseded = {f"{prefix}.weight" for prefix in prefixes if _is_factorised(tensors, prefix)}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name not in superseded and not name.startswith(_IGNORED_PREFIXES)
    }


def _is_factorised(tensors: dict[str, Any], prefix: str) -> bool:
    return all(f"{prefix}.{part}" in tensors for part in ("A", "B", "c"))


def _matrix_shape(shapes: dict[str, Any], prefix: str) -> tuple[int, int]:
    """Return a linear module's numbers of outputs and inputs."""
    if _is_factorised(shapes, prefix):
        return shapes[f"{prefix}.A"][0], shapes[f"{prefix}.B"][0]
    if f"{prefix}.weight" not in shapes:
        raise ValueError(f"{prefix} is missing: it has neither a weight nor all of A, B and c")
    outputs, inputs = shapes[f"{prefix}.weight"]
    return outputs, inputs


def lulu_config(checkpoint: FileCheckpoint) -> DecoderConfig:
    """Return the file's config, or raise a Refusal."""
    try:
        return _config(checkpoint)
    except KeyError as error:
        raise checkpoint.refusal(f"it lacks {error}; if that is part of its config, give --model-config") from error
    except (ValueError, TypeError, AttributeError, IndexError) as error:
        raise checkpoint.refusal(str(error)) from error


def _config(checkpoint: FileCheckpoint) -> DecoderConfig:
    shapes = base_tensors(checkpoint.content)
    if not any(name.startswith(_EMBEDDINGS) for name in shapes):
        raise ValueError("it has no embedding, so it is a delta and not a full model; give the merged checkpoint")
    vocab_size, hidden_size = _matrix_shape(shapes, _EMBEDDINGS)
    stored: Any = checkpoint.content.get("model_config")
    has_stored_config = isinstance(stored, dict)
    overrides = checkpoint.options.model_config or {}
    file_options = stored if has_stored_config else _inferred_options(shapes, hidden_size)
    options = _merged_options(file_options, overrides)
    _check_heads(options, shapes, hidden_size)

    notices: tuple[str, ...] = ()
    if not has_stored_config and "num_attention_heads" not in overrides:
        heads = _describe_heads(options)
        notices = (f"warning: the checkpoint has no config, so {heads} are a guess; if wrong, give --model-config",)
    if options.get("rope_type", "default") != "default":
        raise ValueError(f"its config asks for RoPE scaling ({options['rope_type']}), which LULUV2 does not define")
    if options.get("hidden_act", "silu") != "silu" or options.get("use_sliding_window"):
        raise ValueError("its config asks for a hidden_act or a sliding window that LULUV2 does not define")

    intermediate_size, _ = _matrix_shape(shapes, "model.layers.0.mlp.gate_proj")
    num_layers = options["num_hidden_layers"] * checkpoint.passes
    head_dim = options["head_dim"]
    exponents = torch.arange(0, head_dim, 2).float() / head_dim
    frequencies = 1.0 / float(options["rope_theta"]) ** exponents
    return DecoderConfig(
        family="luluv2",
        notices=notices,
        vocab_size=vocab_size,
        num_layers=num_layers,
        passes=checkpoint.passes,
        max_length=options["max_position_embeddings"],
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_heads=options["num_attention_heads"],
        num_kv_heads=options["num_key_value_heads"],
        head_dim=head_dim,
        windows=dict.fromkeys(range(num_layers)),  # None for every layer: there is no sliding window.
        norm_epsilon=float(options["rms_norm_eps"]),
        rope_frequencies=tuple(frequencies.tolist()),
        tied_head=True,  # The file's own flag is ignored. If it stores an lm_head, that is used regardless.
    )


def _merged_options(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the file's options with defaults filled in, and those of --model-config on top."""
    if "model_type" not in overrides:  # With model_type it is a whole config.json, whose other keys are allowed.
        unknown = [name for name in overrides if name not in _OVERRIDABLE]
        if unknown:
            raise ValueError(f"--model-config sets {unknown[0]}, which is none of {', '.join(_OVERRIDABLE)}")
    options: dict[str, Any] = _DEFAULTS | _flattened(stored) | _flattened(overrides)
    num_heads = options["num_attention_heads"]
    options.setdefault("num_key_value_heads", num_heads)
    # `max` avoids a division by zero, so that the check below can report the bad value.
    options.setdefault("head_dim", options["hidden_size"] // max(num_heads, 1))
    counts = (options[name] for name in (*_INTEGER_OPTIONS, "max_position_embeddings"))
    if not all(type(count) is int and count > 0 for count in counts):  # isinstance would accept True.
        raise ValueError(f"{', '.join(_INTEGER_OPTIONS)} and max_position_embeddings must be positive integers")
    return options


def _check_heads(options: dict[str, Any], shapes: dict[str, Any], hidden_size: int) -> None:
    """Raise ValueError unless the head counts and head_dim fit the tensors."""
    key_size, _ = _matrix_shape(shapes, "model.layers.0.self_attn.k_proj")
    num_heads = options["num_attention_heads"]
    num_kv_heads = options["num_key_value_heads"]
    head_dim = options["head_dim"]
    fits = (
        options["hidden_size"] == hidden_size
        and num_heads * head_dim == hidden_size
        and num_kv_heads * head_dim == key_size
        and num_heads % num_kv_heads == 0
        and head_dim % 2 == 0  # RoPE rotates pairs of dimensions.
    )
    if not fits:
        raise ValueError(
            f"{_describe_heads(options)} do not fit a hidden size of {hidden_size} and a k_proj of {key_size} outputs; "
            "give the right numbers with --model-config"
        )


def _describe_heads(options: dict[str, Any]) -> str:
    return (
        f"{options['num_attention_heads']} heads and {options['num_key_value_heads']} key-value heads "
        f"of {options['head_dim']} dimensions"
    )


def _inferred_options(shapes: dict[str, Any], hidden_size: int) -> dict[str, Any]:
    """Guess the options of a file that stores no config."""
    matches = [re.match(r"model\.layers\.(\d+)\.", name) for name in shapes]
    last_layer = max((int(match[1]) for match in matches if match), default=0)
    has_usual_heads = hidden_size % _USUAL_HEADS == 0
    return {
        "hidden_size": hidden_size,
        "num_hidden_layers": last_layer + 1,
        "num_attention_heads": _USUAL_HEADS if has_usual_heads else 1,
        "num_key_value_heads": _USUAL_KV_HEADS if has_usual_heads else 1,
    }


def _flattened(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are not null, with rope_theta and rope_type brought to the top level."""
    rope = (options.get("rope_parameters") or {}) | (options.get("rope_scaling") or {})
    rope_type = rope.get("rope_type") or rope.get("type") or None
    if rope_type is None and rope.keys() - {"rope_theta"}:
        rope_type = "unnamed"  # It has scaling parameters but no type. `_config` refuses this like any other scaling.
    flat = options | {"rope_theta": rope.get("rope_theta") or options.get("rope_theta"), "rope_type": rope_type}
    return {name: value for name, value in flat.items() if value is not None}
