"""The text model of Gemma 4.

Its full-attention layers have larger heads than its sliding ones. In the small models, the last layers have no keys and
values of their own, and every layer gets an embedding of the token. The large ones take their values from the keys'
projection, and one has experts beside its MLP.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from batchrun.runtime.config import DecoderConfig, ExpertShape, Nonlinearities
from batchrun.runtime.models.families.family import Family, rope_of, with_any_value_of
from batchrun.runtime.models.families.gemma import soft_capped
from batchrun.runtime.models.layers import PostNormLayer, ReadRows
from batchrun.runtime.models.mixers import StepTables
from batchrun.runtime.models.mixers.attention import SelfAttention
from batchrun.runtime.models.mlps import DenseMlp, Mlp, expert_matrices, mixing
from batchrun.runtime.models.projections import LayerSource, Linears, Project
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import launching_on


class _Gemma4Attention(SelfAttention):
    """Attention whose values are normalised, without a weight."""

    def load_projection(self, source: LayerSource, input_size: int) -> Project:
        config = source.config
        if not self.has_own_cache:
            for unused in ("k_proj", "v_proj", "k_norm"):  # Some checkpoints keep them.
                source.weights.skip(f"{source.prefix}.self_attn.{unused}.")
            return super().load_projection(source, input_size)

        if config.hf_config.get_text_config().attention_k_eq_v and not config.windows[source.index]:
            sizes = {"q_proj": self.query_size, "k_proj": self.kv_size}
            project: Project = source.projection("self_attn", input_size, sizes, has_bias=config.qkv_bias)
        else:
            project = super().load_projection(source, input_size)
        ones = torch.ones(config.head_dim, device=source.kernels.device)
        kernels = source.kernels

        def project_and_norm(hidden: Tensor, adapted: Tensor | None) -> Tensor:
            projected = project(hidden, adapted)
            # Where there is no projection for the values, these last columns are the keys.
            values = kernels.norm(projected[:, -self.kv_size :], ones, config.norm_epsilon)
            return torch.cat([projected[:, : self.query_size + self.kv_size], values], 1)

        return project_and_norm


class _Experts:
    """The experts of one layer, with the norms around them. They read the residual stream."""

    def __init__(self, source: LayerSource, shape: ExpertShape) -> None:
        hidden_size = source.config.hidden_size
        self._kernels = source.kernels
        self._epsilon = source.config.norm_epsilon
        self._num_chosen = shape.chosen
        self._router_norm = source.tensor("router.scale", hidden_size) * hidden_size**-0.5
        self._router = source.kernels.wide_linear(source.tensor("router.proj.weight", shape.count, hidden_size))
        self._expert_scales = source.tensor("router.per_expert_scale", shape.count)
        self._norm_before = source.norm("pre_feedforward_layernorm_2", hidden_size)
        self._norm_after = source.norm("post_feedforward_layernorm_2", hidden_size)
        self._mix = mixing(source, expert_matrices(source, source.prefix, shape))

    def __call__(self, residual: Tensor) -> Tensor:
        standardised = F.rms_norm(residual, residual.shape[1:], eps=self._epsilon)
        top_logits, expert_ids = self._router(standardised * self._router_norm).topk(self._num_chosen)
        routing_weights = top_logits.softmax(1) * self._expert_scales[expert_ids]
        mixed = self._mix((standardised * self._norm_before).to(self._kernels.dtype), expert_ids, routing_weights)
        return self._kernels.norm(mixed, self._norm_after, self._epsilon)


class _Gemma4Layer(PostNormLayer):
    attention_class = _Gemma4Attention

    def __init__(self, source: LayerSource) -> None:
        super().__init__(source)
        config = source.config
        self._output_scale = source.tensor("layer_scalar", 1)
        self._experts = _Experts(source, config.experts) if config.experts else None
        if self._experts:
            self._norm_beside_experts = source.norm("post_feedforward_layernorm_1", config.hidden_size)

        size = config.layer_input_size
        self._input_columns = slice(source.index * size, (source.index + 1) * size) if size else None
        if size:
            self._input_gate = source.projection("", config.hidden_size, {"per_layer_input_gate": size})
            self._input_projection = source.projection("", size, {"per_layer_projection": config.hidden_size})
            self._input_norm = source.norm("post_per_layer_input_norm", config.hidden_size)

    def load_mlp(self, source: LayerSource) -> Mlp:
        config = source.config
        is_doubled = config.hf_config.get_text_config().use_double_wide_mlp and source.index in config.shared_kv
        return DenseMlp(source, "mlp", config.intermediate_size * (2 if is_doubled else 1))

    def mlp_update(self, residual: Tensor, update: Tensor, adapted: Tensor | None) -> Tensor:
        dense_update = super().mlp_update(residual, update, adapted)
        if not self._experts:
            return dense_update
        return self.normed(dense_update, self._norm_beside_experts) + self._experts(residual)

    def forward(
        self, residual: Tensor, update: Tensor, cache: list[Tensor], tables: StepTables, read: ReadRows | None = None
    ) -> tuple[Tensor, Tensor]:
        residual, update = super().forward(residual, update, cache, tables, read)
        if not len(residual):
            return residual, update
        residual.add_(update)
        if self._input_columns:
            layer_input = tables.layer_inputs[read.rows if read else slice(None), self._input_columns]
            residual.add_(self._input_update(residual, layer_input, read.adapted if read else tables.adapted))
        return residual.mul_(self._output_scale), update.zero_()

    def _input_update(self, residual: Tensor, layer_input: Tensor, adapted: Tensor | None) -> Tensor:
        """Return what the token's embedding for this layer adds, once the residual stream has gated it."""
        gates = self._input_gate(residual.to(self.kernels.dtype), adapted)
        gated = self.kernels.gate(torch.cat([gates, layer_input.to(gates.dtype)], 1))
        return self.normed(self._input_projection(gated, adapted), self._input_norm)


class Gemma4(Family):
    model_types = ("gemma4", "gemma4_text")
    foreign_options = ("mlp_bias",)
    layer_class = _Gemma4Layer
    supported = with_any_value_of("hidden_act", "final_logit_softcapping", "per_layer_config") | {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "use_bidirectional_attention": ("vision",),  # That is only among the tokens of an image.
    }

    @classmethod
    def describe(cls, hf_config: Any) -> DecoderConfig:
        text_config = hf_config.get_text_config()
        full = _attention_fields(text_config, "full_attention")
        config = replace(cls.describe_text(hf_config, _config_of_type(text_config, "full_attention")), **full)
        sliding_layers = frozenset(layer for layer, window in config.windows.items() if window)
        experts = None
        if text_config.enable_moe_block:
            all_layers = frozenset(range(config.num_layers))
            experts = ExpertShape(
                text_config.num_experts, text_config.top_k_experts, text_config.moe_intermediate_size, all_layers
            )
        return replace(
            config,
            embedding_scale=config.hidden_size**0.5,
            nonlinearities=Nonlinearities(is_gelu=True),
            head_norms=True,
            second_layers=sliding_layers,
            second_changes=_attention_fields(text_config, "sliding_attention") if sliding_layers else {},
            shared_kv=_shared_kv(text_config),
            layer_input_size=text_config.hidden_size_per_layer_input or 0,
            experts=experts,
        )

    def load_rest(self, weights: Weights, pictures: object) -> None:
        config = self.config
        if not config.layer_input_size:
            return
        root = self.weights_prefix
        width = config.num_layers * config.layer_input_size
        num_tokens = config.hf_config.get_text_config().vocab_size_per_layer_input
        if num_tokens < config.vocab_size:
            raise weights.refuse("vocab_size_per_layer_input is less than vocab_size")
        table = weights.stored_matrix(f"{root}.embed_tokens_per_layer", num_tokens, width)
        self._layer_embeddings = table.to(self.kernels.device)
        projection = weights.matrix(f"{root}.per_layer_model_projection", width, config.hidden_size)
        self._layer_projection = Linears(self.kernels).of([projection], [None])
        norm = weights.take(f"{root}.per_layer_projection_norm.weight", config.layer_input_size)
        self._layer_norm = norm.to(self.kernels.device, torch.float32)

    def embed(self, step: Step, token_ids: Tensor) -> Tensor:
        config = self.config
        embeddings = super().embed(step, token_ids)
        if not config.layer_input_size:
            return embeddings
        projected = self._layer_projection(embeddings.to(self.kernels.dtype))
        # The model divides this by sqrt(hidden_size) before its norm, which equals a norm with a larger epsilon.
        with launching_on(self.kernels.device):
            projected = self.kernels.norm(projected, self._layer_norm, config.norm_epsilon * config.hidden_size)
        looked_up = self._layer_embeddings[token_ids].float().mul_(config.layer_input_size**0.5)
        return torch.cat([embeddings, looked_up.add_(projected).mul_(0.5**0.5)], 1)

    def adjusted(self, logits: Tensor) -> Tensor:
        return soft_capped(logits, self.config)


def _config_of_type(text_config: Any, layer_type: str) -> Any:
    """Return the config with the heads of one type of layer."""
    if any(changes.keys() - {"head_dim", "num_key_value_heads"} for changes in _layer_changes(text_config)):
        raise ValueError("per_layer_config changes more than the heads")
    return text_config.per_layer_config[layer_type]


def _layer_changes(text_config: Any) -> list[dict[str, Any]]:
    return list((text_config.to_dict().get("per_layer_config") or {}).values())


def _attention_fields(text_config: Any, layer_type: str) -> dict[str, Any]:
    """Return the fields of DecoderConfig in which the two types of layer differ."""
    config = _config_of_type(text_config, layer_type)
    rope = rope_of(config, config.head_dim, may_be_partial=False, layer_type=layer_type)
    return {
        "head_dim": config.head_dim,
        "num_kv_heads": config.num_key_value_heads,
        "rope_frequencies": rope.frequencies,
        "rope_amplitude": rope.amplitude,
        "score_scale": config.head_dim**0.5,  # Gemma 4 does not divide its scores, and the kernels do.
    }


def _shared_kv(text_config: Any) -> dict[int, int]:
    """Map each of the last layers to the last earlier one of its type, whose keys and values it reads."""
    first_sharing = text_config.num_hidden_layers - text_config.num_kv_shared_layers
    last_of_type = {layer_type: layer for layer, layer_type in enumerate(text_config.layer_types[:first_sharing])}
    if last_of_type.keys() != set(text_config.layer_types):
        raise ValueError("num_kv_shared_layers leaves a type of layer without keys and values")
    sharing_layers = range(first_sharing, text_config.num_hidden_layers)
    return {layer: last_of_type[text_config.layer_types[layer]] for layer in sharing_layers}
