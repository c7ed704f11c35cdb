"""Converts a Hugging Face model to a quantised compressed-tensors or GGUF checkpoint, for the benchmarks and tests.

Each format is written by its own library. Weights are rounded to the nearest quantised value, without calibration.
"""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

# This maps transformers' `model_type` to GGUF's name for the architecture.
_GGUF_ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
}


def to_compressed_tensors(source: Path, target: Path, preset: str, device: str = "cpu", **changes: Any) -> Path:
    """Write the model to the folder `target` in a compressed-tensors preset, and return that folder.

    `preset` is a name such as "W4A16". `changes` override its weight quantisation arguments, such as `group_size`.
    """
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source).to(device)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            _fit_scales(module, scheme.weights)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    model.save_pretrained(target)
    compressor.update_config(str(target))
    return target


def _fit_scales(module: Any, weight_arguments: Any) -> None:
    """Set a linear layer's scales and zero points from the minimum and maximum of each block of its weight."""
    from compressed_tensors.quantization.utils import calculate_qparams

    if module.weight_scale.dim() == 2:
        row_blocks, column_blocks = module.weight_scale.shape
    else:  # One scale serves the whole weight.
        row_blocks = column_blocks = 1
    # [row_blocks, rows in a block, column_blocks, columns in a block]
    blocks = module.weight.data.unflatten(1, (column_blocks, -1)).unflatten(0, (row_blocks, -1))
    scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weight_arguments)
    module.weight_scale.data = scale.reshape_as(module.weight_scale)
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data = zero_point.reshape_as(module.weight_zero_point)


def to_gguf(source: Path, target: Path, kind: str = "F32", split: str = "gpt-2") -> Path:
    """Write a model with a byte-level tokenizer to the GGUF file `target`, and return that file.

    `kind` is the GGML type of its matrices. `split` is llama.cpp's name for the pre-tokenizer, which splits the text
    before BPE is applied.
    """
    import gguf
    from transformers import AutoConfig, AutoTokenizer

    config = AutoConfig.from_pretrained(source)
    writer = gguf.GGUFWriter(target, _GGUF_ARCHITECTURES[config.model_type])
    _add_sizes(writer, config)
    _add_tokenizer(writer, AutoTokenizer.from_pretrained(source), config.vocab_size, split)
    _add_weights(writer, config, load_file(source / "model.safetensors"), kind)
    if config.rope_parameters["rope_type"] == "llama3":
        _add_llama3_rope_factors(writer, config)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _add_sizes(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if getattr(config, "num_local_experts", 0):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if getattr(config, "moe_intermediate_size", 0):
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)


def _add_tokenizer(writer: Any, tokenizer: Any, vocab_size: int, split: str) -> None:
    """Add the tokenizer. If the embedding has more rows than there are tokens, pad the list with placeholders."""
    from gguf import TokenType

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    tokens += [f"[PAD{token_id}]" for token_id in range(len(tokens), vocab_size)]
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    types = [TokenType.CONTROL if token_id in special_ids else TokenType.NORMAL for token_id in range(len(tokens))]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _add_weights(writer: Any, config: Any, tensors: dict[str, torch.Tensor], kind: str) -> None:
    """Add the tensors under GGUF's names. Vectors and the experts' routers stay in F32."""
    import gguf

    architecture = _GGUF_ARCHITECTURES[config.model_type]
    architecture_ids = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    name_map = gguf.get_tensor_name_map(architecture_ids[architecture], config.num_hidden_layers)
    for name, tensor in _with_experts_stacked(tensors).items():
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Within a head, transformers' RoPE pairs dimension i with i + head_dim / 2, while llama.cpp's pairs 2i with
            # 2i + 1. So interleave the rows of each head's two halves.
            halves = tensor.unflatten(0, (-1, 2, _head_dim(config) // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        gguf_name = name_map.get_name(name, (".weight", ".bias"))
        is_router = "gate_inp" in gguf_name
        is_quantised = tensor.dim() > 1 and not is_router
        ggml_type = gguf.GGMLQuantizationType[kind if is_quantised else "F32"]
        writer.add_tensor(gguf_name, gguf.quantize(tensor.float().numpy(), ggml_type), raw_dtype=ggml_type)


def _add_llama3_rope_factors(writer: Any, config: Any) -> None:
    """Add Llama 3's RoPE scaling as GGUF stores it: the factor by which each frequency is divided."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    head_dim = _head_dim(config)
    unscaled_frequencies = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
    scaled_frequencies, _attention_factor = ROPE_INIT_FUNCTIONS["llama3"](config)
    writer.add_tensor("rope_freqs.weight", (unscaled_frequencies / scaled_frequencies).numpy())


def _with_experts_stacked(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors with each projection's experts stacked into one [experts, outputs, inputs] tensor."""
    groups = defaultdict(list)
    for name in sorted(tensors, key=lambda name: (len(name), name)):  # Expert 10 must come after expert 9.
        # Drop the expert's number, so that "experts.3.w1" and "experts.4.w1" are both grouped under "experts.w1".
        group_name = re.sub(r"experts\.\d+\.", "experts.", name)
        # Rename Mixtral's experts to "layers.N.feed_forward.experts", a form that gguf's name map knows.
        group_name = re.sub(r"model\.(layers\.\d+)\.block_sparse_moe\.experts", r"\1.feed_forward.experts", group_name)
        groups[group_name].append(tensors[name])
    return {name: torch.stack(group) if ".experts." in name else group[0] for name, group in groups.items()}
