"""Runs a transformers model on packed rows, replacing its attention with batchrun's.

A step is one forward pass, with a row for each token. "Packed" means that the tokens of all its sequences are laid end
to end, without padding. This is the fastest of the strategies that `network.py` tries, because it never has to gather
keys from the KV cache.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from batchrun.runtime.kernels.plain import NO_WINDOW, Attention, PlainKernels
from batchrun.runtime.models.general.model import GeneralModel
from batchrun.runtime.models.mixers.mixer import KV_SLOT_AXIS
from batchrun.runtime.models.network import KVCache
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import launching_on

IMPLEMENTATION = "batchrun"  # The name under which this attention is registered with transformers.
# A model may pass these keyword arguments to its attention, and batchrun's attention can safely ignore them.
_HARMLESS_OPTIONS = ("dropout", "sliding_window", "position_ids", "cache_position")
_TRIAL_LENGTH = 3  # The number of tokens in the trial run that discovers the model's attention layers.


class HeadShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class _Layer(NamedTuple):
    """The head shape and sliding window of one attention layer, as recorded in the trial run."""

    shape: HeadShape
    window: int


class _Mask(NamedTuple):
    """A placeholder that the model receives instead of a mask tensor, and passes on to its attention."""

    request: dict[str, Any]  # The arguments with which the model asked for a mask.


def _attend(module: Any, *inputs: Any, batchrun_attention: Callable[..., Tensor], **options: Any) -> Any:
    """Call the function that `Packed._run` passed to the model. The None stands for the attention weights."""
    return batchrun_attention(*inputs, **options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **request: _Mask(request))


class Packed:
    """Gives the model all of a step's rows as if they were one sequence."""

    can_share = True  # Sequences can share the cache of a common prefix.

    def __init__(self, model: GeneralModel, kernels_for: Callable[[HeadShape], PlainKernels]) -> None:
        """Record the layers in a trial run. Raise unless they use causal softmax attention, with an optional window."""
        self._model = model
        self._layers: list[_Layer] = []
        if not model.module.is_backend_compatible():
            raise ValueError("it does not take another attention")
        model.set_attention(IMPLEMENTATION)
        tokens = model.tensor([0] * _TRIAL_LENGTH)
        positions = model.tensor(range(_TRIAL_LENGTH))
        self._run(tokens, positions, np.array([_TRIAL_LENGTH - 1]), self._record_layer)
        self._kernels = {layer.shape: kernels_for(layer.shape) for layer in self._layers}
        first_kernels = self._kernels[self._layers[0].shape]
        # "stock" means transformers' own modules. The name is stored as part of the model identity.
        self.name = f"stock+{first_kernels.name}"

    def new_cache(self, num_slots: int) -> KVCache:
        layers = []
        for layer in self._layers:
            shape = (2, layer.shape.num_kv_heads, num_slots, layer.shape.head_dim)  # Keys, then values.
            layers.append([torch.empty(shape, dtype=self._model.dtype, device=self._model.device)])
        return KVCache(layers, slot_axis=KV_SLOT_AXIS)

    def workspace_slots(self, step_tokens: int) -> int:
        """Return the number of tokens whose keys and values a step holds outside the cache."""
        return step_tokens

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        slots = self._model.tensor(step.slots)
        remaining_layers = zip(self._layers, cache.layers, strict=True)  # The model calls `attend` once for each.
        plans: dict[_Layer, Attention] = {}

        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, mask: _Mask, scaling: float | None = None, **_: Any
        ) -> Tensor:
            """Run the next layer's attention, from [1, heads, rows, head_dim] to [1, rows, heads, head_dim]."""
            layer, (stored,) = next(remaining_layers)
            stored.index_copy_(KV_SLOT_AXIS, slots, torch.cat([keys, values]).to(stored.dtype))
            if scaling is not None:
                # The kernels always divide scores by sqrt(head_dim), so the queries carry any other factor.
                extra_scale = scaling * queries.shape[-1] ** 0.5
                if not math.isclose(extra_scale, 1):
                    queries = queries * extra_scale
            with launching_on(stored.device):
                if layer not in plans:
                    plans[layer] = self._kernels[layer.shape].plan_attention(step, layer.window)
                queries_by_row = queries[0].transpose(0, 1).to(stored.dtype).contiguous()
                attended = plans[layer](queries_by_row, stored)
                return attended[None].to(values.dtype)

        # A model that is asked for no logits returns all of them, so ask for row 0 and discard it.
        rows = step.logit_rows if len(step.logit_rows) else np.zeros(1, np.int64)
        tokens, positions = self._model.inputs(step)
        return self._run(tokens, positions, rows, attend)[: len(step.logit_rows)]

    def _run(self, tokens: Tensor, positions: Tensor, rows: np.ndarray, attend: Any) -> Tensor:
        """Return the logits of `rows`, with `attend` as the attention of every layer."""
        # Without a mask, transformers would search the positions for where sequences start.
        mask = positions.new_ones((1, len(tokens)))
        places = [np.zeros_like(rows), rows]  # The batch index and the column of each wanted token.
        return self._model.logits(
            tokens[None], places, positions=positions[None], attention_mask=mask, batchrun_attention=attend
        )

    def _record_layer(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: _Mask, scaling: float | None = None, **options: Any
    ) -> Tensor:
        """Stand in for attention in the trial run: record the layer, or raise ValueError if it cannot be served."""
        for name, value in options.items():
            if value is not None and not isinstance(value, bool) and name not in _HARMLESS_OPTIONS:
                raise ValueError(f"its attention takes {name}")
        # Shapes are [batch, heads, length, head_dim], so `[::2]` is the batch size and the length.
        batch_and_length = (1, _TRIAL_LENGTH)
        is_one_per_token = queries.shape[::2] == batch_and_length and keys.shape[::2] == batch_and_length
        if keys.shape != values.shape or not is_one_per_token:
            raise ValueError("its keys and values are not one for each token, and of one size")
        shape = HeadShape(num_heads=queries.shape[1], num_kv_heads=keys.shape[1], head_dim=keys.shape[3])
        self._layers.append(_Layer(shape, _window_of(mask)))
        return queries.transpose(1, 2).contiguous()  # Only the shape of this result matters.


def _window_of(mask: _Mask) -> int:
    """Return the size of a mask's sliding window. Raise ValueError unless the mask is a plain causal window."""
    local_size = mask.request.get("local_size")
    window = local_size or NO_WINDOW
    # Test the mask function on three windows' worth of positions, or on 48 if there is no window. The last query is
    # the second-to-last position, so that there is still a later key to be masked.
    key_positions = torch.arange(3 * (local_size or 16), device=mask.request.get("device"))
    query_positions = key_positions[[0, len(key_positions) // 2, -2], None]
    expected = (key_positions <= query_positions) & (query_positions - key_positions < window)
    zero = key_positions[:1]  # This serves as both the batch index and the head index.
    if not mask.request.get("use_vmap"):  # A function that needs vmap cannot be called on whole index tensors.
        actual = mask.request["mask_function"](zero, zero, query_positions, key_positions)
        if (actual == expected).all():
            return window
    raise ValueError("its mask is not a causal window")
