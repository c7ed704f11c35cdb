"""The one decoder. Families differ only in their DecoderConfig."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchrun.runtime.kernels.plain import NO_WINDOW, HeadNorms, Linear, Placement, PlainKernels
from batchrun.runtime.models.config import DecoderConfig
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.step import Step


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norms: HeadNorms | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights, kernels: PlainKernels) -> None:
        self.config = config
        self.kernels = kernels
        table_shape = config.vocab_size, config.hidden_size
        self.embeddings = weights.take("model.embed_tokens.weight", *table_shape).to(kernels.device)
        self.layers = [self._load_layer(weights, f"model.layers.{index}") for index in range(config.num_layers)]
        self.final_norm = self._load_norm(weights, "model.norm", config.hidden_size)
        tied = config.tied_head and "lm_head.weight" not in weights
        head = self.embeddings if tied else weights.take("lm_head.weight", *table_shape)
        self.head = kernels.linear(head.to(kernels.device, kernels.dtype), None)
        self.frequencies = torch.tensor(config.rope_frequencies, device=kernels.device)
        weights.refuse_leftovers()

    @property
    def slot_bytes(self) -> int:
        config = self.config
        return config.num_layers * 2 * config.num_kv_heads * config.head_dim * self.kernels.dtype.itemsize

    def new_cache(self, num_slots: int) -> list[Tensor]:
        shape = 2, self.config.num_kv_heads, num_slots, self.config.head_dim
        return [torch.empty(shape, dtype=self.kernels.dtype, device=self.kernels.device) for _ in self.layers]

    def forward(self, step: Step, cache: list[Tensor]) -> Tensor:
        """Writes the step's keys and values to the cache, and returns the logits of `step.logit_rows`."""
        config, kernels, epsilon = self.config, self.kernels, self.config.norm_epsilon
        token_ids, positions, slots = torch.tensor([step.token_ids, step.positions, step.slots], device=kernels.device)
        angles = positions[:, None] * self.frequencies
        placement = Placement(slots, angles.cos() * config.rope_amplitude, angles.sin() * config.rope_amplitude)
        attention = {window: kernels.plan_attention(step, window or NO_WINDOW) for window in set(config.windows)}

        read = torch.tensor(step.logit_rows, dtype=torch.int64, device=kernels.device)
        update = self.embeddings[token_ids].to(kernels.dtype)
        residual = torch.zeros_like(update, dtype=torch.float32)
        for layer, window, layer_cache in zip(self.layers, config.windows, cache, strict=True):
            hidden = kernels.add_and_norm(residual, update, layer.attention_norm, epsilon)
            queries = kernels.rotate_and_store(layer.qkv(hidden), layer_cache, placement, layer.head_norms)
            attended = attention[window](queries, layer_cache).flatten(1)
            if layer is self.layers[-1]:  # The other rows were needed only for their keys and values.
                if not step.logit_rows:
                    return update.new_empty((0, config.vocab_size))
                residual, attended = residual[read], attended[read]
            update = layer.output(attended)
            hidden = kernels.add_and_norm(residual, update, layer.mlp_norm, epsilon)
            update = layer.down(kernels.gate(layer.gate_up(hidden)))
        return self.head(kernels.add_and_norm(residual, update, self.final_norm, epsilon))

    def _load_layer(self, weights: Weights, prefix: str) -> Layer:
        config, kernels = self.config, self.kernels
        hidden, inner = config.hidden_size, config.intermediate_size
        query_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

        def linear(block: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
            """The named projections, stacked into one product."""

            def stacked(kind: str, *columns: int) -> Tensor:
                parts = [weights.take(f"{prefix}.{block}.{name}.{kind}", n, *columns) for name, n in outputs.items()]
                return torch.cat(parts).to(kernels.device, kernels.dtype)

            return kernels.linear(stacked("weight", inputs), stacked("bias") if has_bias else None)

        head_norms = None
        if config.head_norms:
            query, key = (self._load_norm(weights, f"{prefix}.self_attn.{x}_norm", config.head_dim) for x in "qk")
            head_norms = HeadNorms(query, key, config.norm_epsilon)
        return Layer(
            attention_norm=self._load_norm(weights, f"{prefix}.input_layernorm", hidden),
            qkv=linear("self_attn", hidden, config.qkv_bias, q_proj=query_size, k_proj=kv_size, v_proj=kv_size),
            head_norms=head_norms,
            output=linear("self_attn", query_size, config.output_bias, o_proj=hidden),
            mlp_norm=self._load_norm(weights, f"{prefix}.post_attention_layernorm", hidden),
            gate_up=linear("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner),
            down=linear("mlp", inner, config.mlp_bias, down_proj=hidden),
        )

    def _load_norm(self, weights: Weights, name: str, size: int) -> Tensor:
        return weights.take(f"{name}.weight", size).to(self.kernels.device, torch.float32)
