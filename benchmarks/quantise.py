"""Quantises a model's folder with the formats' own libraries, by rounding to the nearest code."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

_GGUF_KINDS = {"llama": "llama", "mixtral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}


def to_compressed_tensors(source: Path, target: Path, preset: str, **changes: Any) -> Path:
    """`changes` are to the preset's arguments for weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    scheme, model = preset_name_to_scheme(preset, ["Linear"]), AutoModelForCausalLM.from_pretrained(source)
    scheme.weights = weights = scheme.weights.model_copy(update=changes)
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"]))
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        rows, columns = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
        blocks = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights)
        module.weight_scale.data = scale.reshape_as(module.weight_scale)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero.reshape_as(module.weight_zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    model.save_pretrained(target)
    compressor.update_config(str(target))
    return target


def to_gguf(source: Path, target: Path, kind: str = "F32", split: str = "gpt-2") -> Path:
    """Of a model with a byte-level tokenizer. `split` is llama.cpp's name for how that splits text."""
    import gguf
    from transformers import AutoConfig, AutoTokenizer

    config, tokenizer = AutoConfig.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    writer = gguf.GGUFWriter(target, architecture := _GGUF_KINDS[config.model_type])
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if count := getattr(config, "num_local_experts", 0):
        writer.add_expert_count(count)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if size := getattr(config, "moe_intermediate_size", 0):
        writer.add_expert_feed_forward_length(size)

    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    tokens += [f"[PAD{at}]" for at in range(len(tokens), config.vocab_size)]
    special = {at for at, each in tokenizer.added_tokens_decoder.items() if each.special}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if at in special else "NORMAL"] for at in range(len(tokens))])
    writer.add_token_merges([" ".join(x) for x in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)

    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(numbers[architecture], config.num_hidden_layers)
    for name, tensor in _with_experts_stacked(load_file(source / "model.safetensors")).items():
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = names.get_name(name, (".weight", ".bias"))
        own = gguf.GGMLQuantizationType[kind if tensor.dim() > 1 and "gate_inp" not in stored else "F32"]
        writer.add_tensor(stored, gguf.quantize(tensor.float().numpy(), own), raw_dtype=own)
    if config.rope_parameters["rope_type"] == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        unscaled = config.rope_parameters["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def _with_experts_stacked(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    groups: dict[str, list[torch.Tensor]] = {}
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        stacked = re.sub(r"experts\.\d+\.", "experts.", name)
        stacked = re.sub(r"model\.(layers\.\d+)\.block_sparse_moe\.experts", r"\1.feed_forward.experts", stacked)
        groups.setdefault(stacked, []).append(tensors[name])
    return {name: torch.stack(each) if ".experts." in name else each[0] for name, each in groups.items()}
