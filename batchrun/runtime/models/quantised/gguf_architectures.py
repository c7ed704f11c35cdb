"""Undoes what llama.cpp's converter changes in each architecture, beyond the names that all of them share."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from batchrun.checkpoints.gguf_file import GgufCheckpoint
from batchrun.runtime.kernels.quantised import Quantised
from batchrun.runtime.models.quantised.gguf_tensors import read_tensor

Options = dict[str, Any]
Stored = Tensor | Quantised

DEFAULT_ROPE_THETA = 10000.0


class Architecture:
    """An architecture whose tensors are as in transformers. The keys of its tables are GGUF's names."""

    model_type: ClassVar[str | None] = None  # The name in transformers, if it is not that in GGUF.
    model_type_with_experts: ClassVar[str | None] = None
    modules: ClassVar[dict[str, str]] = {}  # Names of modules, which take precedence over the shared ones.
    tensors: ClassVar[dict[str, str]] = {}  # Names of whole tensors, where the last part differs too.
    config_tensors: ClassVar[tuple[str, ...]] = ("rope_freqs.weight",)  # These are options, and not weights.

    def __init__(self, checkpoint: GgufCheckpoint, config: Options) -> None:
        """`config` has the options that all architectures share. `complete_config` changes it in place."""
        self.checkpoint = checkpoint
        self.config = config

    def complete_config(self, remaining: Options) -> None:
        """Translate the architecture's own metadata, and remove it from `remaining`."""

    def parts_of(self, module: str, num_outputs: int) -> dict[str, int]:
        """Return the modules that a stored one holds end to end, with their numbers of outputs."""
        return {module: num_outputs}

    def restored(self, name: str, stored: Stored) -> Stored:
        """Return a tensor as transformers holds it, given its name there."""
        return stored


class _Llama(Architecture):
    model_type_with_experts = "mixtral"

    def restored(self, name: str, stored: Stored) -> Stored:
        if ".q_proj." not in name and ".k_proj." not in name:
            return stored
        # RoPE in llama.cpp pairs dimension 2i with 2i + 1, whereas transformers pairs i with i + head_dim / 2.
        neighbours = torch.arange(len(stored)).view(-1, self.config["head_dim"] // 2, 2)
        return stored[neighbours.mT.flatten()]  # Within each head: the even rows, then the odd rows.


class _Qwen3Moe(Architecture):
    model_type = "qwen3_moe"


class _Phi3(Architecture):
    modules: ClassVar[dict[str, str]] = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
    config_tensors = ("rope_factors_short.weight", "rope_factors_long.weight")

    def complete_config(self, remaining: Options) -> None:
        config = self.config
        rope = config["rope_parameters"]
        config["pad_token_id"] = None  # The default may lie outside this vocabulary.
        config["original_max_position_embeddings"] = rope.get(
            "original_max_position_embeddings", config["max_position_embeddings"]
        )
        rope["partial_rotary_factor"] = remaining.pop("rope.dimension_count", config["head_dim"]) / config["head_dim"]
        if "rope_factors_long.weight" not in self.checkpoint.entries:
            rope.pop("original_max_position_embeddings", None)
            return
        rope["rope_type"] = "longrope"
        rope["attention_factor"] = remaining.pop("rope.scaling.attn_factor", 1.0)
        for length in ("short", "long"):
            entry = self.checkpoint.entries[f"rope_factors_{length}.weight"]
            rope[f"{length}_factor"] = read_tensor(self.checkpoint, entry).float().tolist()


class _Gemma2(Architecture):
    modules: ClassVar[dict[str, str]] = {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    # GGUF does not say what the scores are divided by. Only the 27B model, which has this many layers, differs.
    layers_of_27b = 46

    def complete_config(self, remaining: Options) -> None:
        config = self.config
        config["attn_logit_softcapping"] = remaining.pop("attn_logit_softcapping", None)
        config["final_logit_softcapping"] = remaining.pop("final_logit_softcapping", None)
        config["query_pre_attn_scalar"] = config["head_dim"]
        if config["num_hidden_layers"] == self.layers_of_27b:
            config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]

    def restored(self, name: str, stored: Stored) -> Stored:
        return stored.float() - 1 if name.endswith("norm.weight") else stored  # The converter has added the 1.


class _Gemma3(_Gemma2):
    model_type = "gemma3_text"
    layers_of_27b = 62

    def complete_config(self, remaining: Options) -> None:
        super().complete_config(remaining)
        _add_sliding_rope(self.config, remaining)
        if "sliding_window" not in self.config:
            self.config["layer_types"] = ["full_attention"] * self.config["num_hidden_layers"]


def _add_sliding_rope(config: Options, remaining: Options) -> None:
    sliding = {"rope_type": "default", "rope_theta": remaining.pop("rope.freq_base_swa", DEFAULT_ROPE_THETA)}
    config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": sliding}


class _Gemma4(Architecture):
    model_type = "gemma4_text"
    modules: ClassVar[dict[str, str]] = _Gemma2.modules | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_exps": "experts.{}.gate_proj",
        "ffn_up_exps": "experts.{}.up_proj",
        "ffn_down_exps": "experts.{}.down_proj",
    }
    tensors: ClassVar[dict[str, str]] = {
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
    }

    def complete_config(self, remaining: Options) -> None:
        config = self.config
        _add_sliding_rope(config, remaining)
        is_sliding = remaining.pop("attention.sliding_window_pattern")
        full_layer = is_sliding.index(False)
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in is_sliding]
        config["final_logit_softcapping"] = remaining.pop("final_logit_softcapping", None)
        config["num_kv_shared_layers"] = remaining.pop("attention.shared_kv_layers", 0)
        config["hidden_size_per_layer_input"] = remaining.pop("embedding_length_per_layer_input", 0)
        config["vocab_size_per_layer_input"] = config["vocab_size"]
        config["attention_k_eq_v"] = f"blk.{full_layer}.attn_v.weight" not in self.checkpoint.entries

        # The shared options describe the full-attention layers, or are lists by layer. Any other difference between
        # layers shows as a tensor of the wrong shape.
        config["global_head_dim"] = config["head_dim"]
        config["head_dim"] = remaining.pop("attention.key_length_swa")
        for key in ("attention.value_length", "rope.dimension_count"):
            if remaining.get(key) == config["global_head_dim"] and remaining.get(f"{key}_swa") == config["head_dim"]:
                del remaining[key], remaining[f"{key}_swa"]
        kv_heads = config["num_key_value_heads"]
        if isinstance(kv_heads, list):
            config["num_key_value_heads"] = kv_heads[0]
            config["num_global_key_value_heads"] = kv_heads[full_layer]
        mlp_sizes = config["intermediate_size"]
        if isinstance(mlp_sizes, list):
            config["intermediate_size"] = mlp_sizes[0]
            config["use_double_wide_mlp"] = mlp_sizes[-1] != mlp_sizes[0]
        if "num_local_experts" in config:
            config["enable_moe_block"] = True
            config["num_experts"] = config.pop("num_local_experts")
            config["top_k_experts"] = config.pop("num_experts_per_tok")


class _Qwen35(Architecture):
    model_type = "qwen3_5_text"
    model_type_with_experts = "qwen3_5_moe_text"
    modules: ClassVar[dict[str, str]] = {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }
    tensors: ClassVar[dict[str, str]] = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}

    def complete_config(self, remaining: Options) -> None:
        config = self.config
        num_layers = config["num_hidden_layers"]
        interval = remaining.pop("full_attention_interval", 4)
        is_recurrent = remaining.pop("attention.recurrent_layers", None)
        if is_recurrent is None:
            is_recurrent = [(layer + 1) % interval != 0 for layer in range(num_layers)]
        config["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in is_recurrent[:num_layers]]
        config["linear_conv_kernel_dim"] = remaining.pop("ssm.conv_kernel")
        config["linear_key_head_dim"] = remaining.pop("ssm.state_size")
        config["linear_num_key_heads"] = remaining.pop("ssm.group_count")
        config["linear_num_value_heads"] = remaining.pop("ssm.time_step_rank")
        config["linear_value_head_dim"] = remaining.pop("ssm.inner_size") // config["linear_num_value_heads"]
        config["rope_parameters"]["partial_rotary_factor"] = remaining.pop("rope.dimension_count") / config["head_dim"]
        remaining.pop("rope.dimension_sections", None)  # These matter only for images.
        if "num_local_experts" in config:
            config["num_experts"] = config.pop("num_local_experts")
            config["shared_expert_intermediate_size"] = remaining.pop("expert_shared_feed_forward_length")

    def parts_of(self, module: str, num_outputs: int) -> dict[str, int]:
        if module == "ssm_beta_alpha":
            return {"ssm_beta": num_outputs // 2, "ssm_alpha": num_outputs // 2}
        if module == "attn_qkv_gate":
            num_gates = self.config["linear_num_value_heads"] * self.config["linear_value_head_dim"]
            return {"attn_qkv": num_outputs - num_gates, "attn_gate": num_gates}
        return super().parts_of(module, num_outputs)

    def restored(self, name: str, stored: Stored) -> Stored:
        _, is_recurrent, part = name.partition(".linear_attn.")
        if name.endswith("shared_expert_gate.weight"):
            return stored.float().view(1, -1)  # Earlier converters stored a vector.
        if not is_recurrent:
            return stored.float() - 1 if name.endswith("norm.weight") else stored  # The converter has added the 1.

        heads = self._stored_places(head_size=1)
        values = self._stored_places(self.config["linear_value_head_dim"])
        if part == "A_log":
            return stored.float().neg().log()[heads]
        if part in ("dt_bias", "in_proj_a.weight", "in_proj_b.weight"):
            return stored[heads]
        if part == "out_proj.weight":
            return stored[:, values] if isinstance(stored, Tensor) else replace(stored, columns=values.argsort())
        if part in ("in_proj_qkv.weight", "in_proj_z.weight", "conv1d.weight"):
            first_value = len(stored) - len(values)  # Any queries and keys come first.
            ordered = stored[torch.cat([torch.arange(first_value), first_value + values])]
            return ordered.float()[:, None] if part == "conv1d.weight" else ordered
        return stored

    def _stored_places(self, head_size: int) -> Tensor:
        """Return where the file has each value of the value heads.

        In transformers, the value heads of one key head are adjacent. The file has every key head's first, and so on.
        """
        places = torch.arange(self.config["linear_num_value_heads"] * head_size)
        return places.view(-1, self.config["linear_num_key_heads"], head_size).transpose(0, 1).flatten()


ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": _Llama,
    "qwen2": Architecture,
    "qwen3": Architecture,
    "qwen3moe": _Qwen3Moe,
    "qwen35": _Qwen35,
    "qwen35moe": _Qwen35,
    "gemma2": _Gemma2,
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "phi3": _Phi3,
}
