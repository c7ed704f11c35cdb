"""Runs a BERT-like network through batchrun's kernels, with its sequences packed end to end and no padding.

It takes its weights from the model that transformers has loaded. On a CPU, a sequence gets the same bits in any batch.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.plain import NO_WINDOW, Attention, LayerNorm, Linear, Placement, PlainKernels
from batchrun.runtime.kernels.selection import select_kernels
from batchrun.runtime.scheduling.step import bidirectional_step, expand
from batchrun.runtime.transfers import launching_on, upload

_OPERATIONS = ["linear", "gelu_linear", "add_and_layer_norm", "rotate_and_store", "plan_attention"]


class _LayerNames(NamedTuple):
    """Where transformers keeps a family's layers, and each module of one."""

    layers: str = "encoder.layer"
    query_key_value: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"


_ROBERTAS = ("roberta", "xlm-roberta", "camembert")  # These count positions from the padding token's id.
_NAMES = dict.fromkeys(("bert", *_ROBERTAS), _LayerNames()) | {
    "distilbert": _LayerNames(
        layers="transformer.layer",
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
    )
}


class _Layer(NamedTuple):
    query_key_value: Linear
    attention_output: Linear
    attention_norm: LayerNorm
    up: Linear
    down: Linear
    output_norm: LayerNorm


def can_pack(config: Any) -> bool:
    """Return whether `PackedBert` computes what transformers does for a model with this config."""
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation", None)
    has_absolute_positions = getattr(config, "position_embedding_type", "absolute") == "absolute"
    is_plain = has_absolute_positions and not getattr(config, "is_decoder", False)
    return config.model_type in _NAMES and activation == "gelu" and is_plain


class PackedBert:
    """The embeddings and the layers of one model."""

    def __init__(self, model: Any, uses_fast_kernels: bool, notify: Callable[[str], None]) -> None:
        """Take the weights of a transformers model without a head, on whose device and in whose precision it runs."""
        config = model.config
        names = _NAMES[config.model_type]
        layers = model.get_submodule(names.layers)
        self._config = _kernel_config(config, intermediate_size=layers[0].get_submodule(names.up).out_features)
        if uses_fast_kernels:
            self.kernels = select_kernels(model.device, model.dtype, self._config, notify, _OPERATIONS)
        else:
            self.kernels = PlainKernels(model.device, model.dtype)

        embeddings = model.embeddings
        first_position = config.pad_token_id + 1 if config.model_type in _ROBERTAS else 0
        self._words = embeddings.word_embeddings.weight.detach()
        self._positions = embeddings.position_embeddings.weight.detach()[first_position:]
        token_types = getattr(embeddings, "token_type_embeddings", None)
        self._token_types = token_types.weight.detach() if token_types else torch.zeros_like(self._positions[:1])
        self._embedding_norm = _norm_of(embeddings.LayerNorm)
        self._layers = [self._packed_layer(layer, names) for layer in layers]

    def _packed_layer(self, layer: nn.Module, names: _LayerNames) -> _Layer:
        def stacked(*module_names: str) -> tuple[Tensor, Tensor]:
            modules: list[Any] = [layer.get_submodule(name) for name in module_names]
            weight = torch.cat([module.weight.detach() for module in modules])
            return weight, torch.cat([module.bias.detach() for module in modules])

        return _Layer(
            query_key_value=self.kernels.linear(*stacked(*names.query_key_value)),
            attention_output=self.kernels.linear(*stacked(names.attention_output)),
            attention_norm=_norm_of(layer.get_submodule(names.attention_norm)),
            up=self.kernels.gelu_linear(*stacked(names.up)),
            down=self.kernels.linear(*stacked(names.down)),
            output_norm=_norm_of(layer.get_submodule(names.output_norm)),
        )

    def pooled(
        self, sequences: Sequence[Sequence[int]], takes_mean: bool, token_types: Sequence[Sequence[int]] = ()
    ) -> Tensor:
        """Return the mean of each sequence's last hidden states, or else its first token's, as [sequences, hidden]."""
        kernels = self.kernels
        device = kernels.device
        lengths = np.array([len(sequence) for sequence in sequences])
        _, positions = expand(lengths)
        token_ids = np.fromiter(chain.from_iterable(sequences), np.int64)
        type_ids = np.fromiter(chain.from_iterable(token_types), np.int64) if token_types else np.zeros_like(token_ids)

        with launching_on(device):
            residual = self._words.index_select(0, upload(token_ids, device)).float()
            update = self._positions.index_select(0, upload(positions, device))
            update += self._token_types.index_select(0, upload(type_ids, device))
            hidden = kernels.add_and_layer_norm(residual, update, self._embedding_norm)
            attend = self._plan_attention(lengths)
            for layer in self._layers:
                attended = attend(layer.query_key_value(hidden))
                if layer is self._layers[-1] and not takes_mean:  # From here on, only the first tokens matter.
                    first_rows = upload(lengths.cumsum() - lengths, device)
                    attended = attended[first_rows]
                    residual = residual[first_rows]
                hidden = kernels.add_and_layer_norm(residual, layer.attention_output(attended), layer.attention_norm)
                hidden = kernels.add_and_layer_norm(residual, layer.down(layer.up(hidden)), layer.output_norm)
        return torch.segment_reduce(residual, "mean", lengths=upload(lengths, device)) if takes_mean else residual

    def _plan_attention(self, lengths: np.ndarray) -> Callable[[Tensor], Tensor]:
        """Return a function from the stacked queries, keys and values of these sequences to attention's output."""
        kernels = self.kernels
        step = bidirectional_step(lengths)
        num_rows = len(step.slots)
        attention: Attention = kernels.plan_attention(step, NO_WINDOW)
        # The kernels read keys and values from a cache. Every layer overwrites this one, with a rotation by no angle.
        head_dim = self._config.head_dim
        cache = torch.empty((2, self._config.num_heads, num_rows, head_dim), device=kernels.device, dtype=kernels.dtype)
        cosines = torch.ones((num_rows, head_dim // 2), device=kernels.device)
        placement = Placement(upload(step.slots, kernels.device), cosines, torch.zeros_like(cosines))

        def attend(stacked: Tensor) -> Tensor:
            queries = kernels.rotate_and_store(stacked, cache, placement, norms=None)
            return attention(queries, cache).flatten(1)

        return attend


def _norm_of(module: Any) -> LayerNorm:
    return LayerNorm(module.weight.detach().float(), module.bias.detach().float(), module.eps)


def _kernel_config(config: Any, intermediate_size: int) -> DecoderConfig:
    """Return the sizes at which the kernels are checked."""
    return DecoderConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        num_layers=config.num_hidden_layers,
        max_length=config.max_position_embeddings,
        windows={},
        hidden_size=config.hidden_size,
        intermediate_size=intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_attention_heads,
        head_dim=config.hidden_size // config.num_attention_heads,
        norm_epsilon=0.0,
        rope_frequencies=(),
        is_encoder=True,
    )
