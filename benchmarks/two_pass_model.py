"""Builds a LULUV2 checkpoint with random weights for two_pass.py, and reimplements the original runtime's decoding.

LULUV2 is a transformer that runs its layers twice. In the second pass, each layer's update is scaled by a gate, and a
small adapter adds a correction that depends on the layer's output in the first pass.

Each MLP weight is factorised as A diag(c) Bᵀ. The pair of matrices A and B is a "bank". All layers share one bank for
each of the gate, up and down projections, and differ only in the vector c.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# These are Qwen2-0.5B's sizes. The checkpoint stores no config, so the loader assumes that model's head counts.
HIDDEN_SIZE = 896
INTERMEDIATE_SIZE = 4864
NUM_LAYERS = 24
NUM_KV_HEADS = 2
HEAD_DIM = 64
VOCAB_SIZE = 151936
ROPE_THETA = 1e6
NORM_EPSILON = 1e-6
BANK_RANK = 512
ADAPTER_RANK = 64

# Each shape is (output features, input features).
_MLP_SHAPES = {
    "gate": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
    "up": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
    "down": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
}
_ATTENTION_OUTPUTS = {"q": HIDDEN_SIZE, "k": NUM_KV_HEADS * HEAD_DIM, "v": NUM_KV_HEADS * HEAD_DIM, "o": HIDDEN_SIZE}


def random_checkpoint(dtype: torch.dtype) -> dict[str, Any]:
    """Return the contents of a LULUV2 file: the dense weights, the MLPs' banks and the second pass's weights."""

    def matrix(outputs: int, inputs: int) -> Tensor:
        return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)

    torch.manual_seed(0)
    ones = torch.ones(HIDDEN_SIZE, dtype=dtype)
    weights = {"model.embed_tokens.weight": matrix(VOCAB_SIZE, HIDDEN_SIZE), "model.norm.weight": ones}
    second_pass = {"pass_embed": matrix(2, HIDDEN_SIZE), "layer_gates": torch.zeros(NUM_LAYERS, dtype=dtype)}
    banks: dict[str, Any] = {}
    for name, (outputs, inputs) in _MLP_SHAPES.items():
        banks[name] = {"A": matrix(outputs, BANK_RANK), "B": matrix(BANK_RANK, inputs).T.contiguous(), "modules": {}}

    for index in range(NUM_LAYERS):
        layer = f"model.layers.{index}"
        weights[f"{layer}.input_layernorm.weight"] = ones
        weights[f"{layer}.post_attention_layernorm.weight"] = ones
        for name, outputs in _ATTENTION_OUTPUTS.items():
            weights[f"{layer}.self_attn.{name}_proj.weight"] = matrix(outputs, HIDDEN_SIZE)
        for name, bank in banks.items():
            bank["modules"][f"{layer}.mlp.{name}_proj"] = {"c": torch.randn(BANK_RANK).to(dtype)}

        adapter = f"adapters.{index}"
        second_pass[f"{adapter}.x_norm.weight"] = ones
        second_pass[f"{adapter}.cond_norm.weight"] = ones
        second_pass[f"{adapter}.gate"] = torch.zeros((), dtype=dtype)
        second_pass[f"{adapter}.down.weight"] = matrix(ADAPTER_RANK, 2 * HIDDEN_SIZE)
        second_pass[f"{adapter}.up.weight"] = matrix(HIDDEN_SIZE, ADAPTER_RANK)
    return {"model": weights, "shared_banks": banks, "second_pass": second_pass}


class OriginalLoop:
    """Decodes like the original runtime: one request at a time, with no KV cache. `states` is [tokens, hidden]."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._weights = checkpoint["model"]
        self._banks = checkpoint["shared_banks"]
        self._second_pass = checkpoint["second_pass"]

    def next_token(self, token_ids: list[int]) -> int:
        """Run both passes over the whole text, and return the likeliest next token."""
        embedding = self._weights["model.embed_tokens.weight"]
        cos, sin = _rope_tables(len(token_ids), embedding.dtype)

        states = embedding[token_ids] + self._second_pass["pass_embed"][0]
        first_pass_outputs = []
        for index in range(NUM_LAYERS):
            states = self._layer(states, index, cos, sin)
            first_pass_outputs.append(states)

        states = states + self._second_pass["pass_embed"][1]
        for index, first_pass_output in enumerate(first_pass_outputs):
            correction = self._adapter(states, first_pass_output, index)
            layer_gate = self._second_pass["layer_gates"][index].sigmoid()
            layer_update = self._layer(states, index, cos, sin) - states
            states = states + layer_gate * layer_update + correction

        # The LM head is tied to the embedding, and is applied only to the last position.
        logits = embedding @ _rms_norm(states[-1], self._weights["model.norm.weight"])
        return int(logits.argmax())

    def _layer(self, states: Tensor, index: int, cos: Tensor, sin: Tensor) -> Tensor:
        layer = f"model.layers.{index}"
        normed = _rms_norm(states, self._weights[f"{layer}.input_layernorm.weight"])
        states = states + self._attention(normed, layer, cos, sin)

        normed = _rms_norm(states, self._weights[f"{layer}.post_attention_layernorm.weight"])
        gate = F.silu(self._bank_projection(normed, layer, "gate"))
        up = self._bank_projection(normed, layer, "up")
        return states + self._bank_projection(gate * up, layer, "down")

    def _attention(self, states: Tensor, layer: str, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(name: str) -> Tensor:
            """Return the projection as [1, heads, tokens, HEAD_DIM]."""
            projected = states @ self._weights[f"{layer}.self_attn.{name}_proj.weight"].T
            return projected.view(1, len(states), -1, HEAD_DIM).transpose(1, 2)

        queries = _rotate(heads("q"), cos, sin)
        keys = _rotate(heads("k"), cos, sin)
        attended = F.scaled_dot_product_attention(queries, keys, heads("v"), is_causal=True, enable_gqa=True)
        joined_heads = attended[0].transpose(0, 1).flatten(1)
        return joined_heads @ self._weights[f"{layer}.self_attn.o_proj.weight"].T

    def _bank_projection(self, inputs: Tensor, layer: str, name: str) -> Tensor:
        """Apply A diag(c) Bᵀ, in which all layers share A and B."""
        bank = self._banks[name]
        coefficients = bank["modules"][f"{layer}.mlp.{name}_proj"]["c"]
        return ((inputs @ bank["B"]) * coefficients) @ bank["A"].T

    def _adapter(self, states: Tensor, first_pass_output: Tensor, index: int) -> Tensor:
        """Compute the term that the second pass adds at a layer, from `states` and that layer's first-pass output."""

        def weight(name: str) -> Tensor:
            return self._second_pass[f"adapters.{index}.{name}.weight"]

        joined = torch.cat([_rms_norm(states, weight("x_norm")), _rms_norm(first_pass_output, weight("cond_norm"))], 1)
        bottleneck = F.silu(joined @ weight("down").T)
        gate = self._second_pass[f"adapters.{index}.gate"].sigmoid()
        return gate * (bottleneck @ weight("up").T)


def _rms_norm(states: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(states.float(), (HIDDEN_SIZE,), eps=NORM_EPSILON).to(states.dtype) * weight


def _rope_tables(num_tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the cosines and the sines of RoPE's angles, each [tokens, HEAD_DIM]."""
    positions = torch.arange(num_tokens)[:, None]
    positions_per_radian = ROPE_THETA ** (torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = (positions / positions_per_radian).repeat(1, 2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first_half, second_half = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([-second_half, first_half], -1) * sin
