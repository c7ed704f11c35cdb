"""Runs a model of transformers on a step's packed rows, with batchrun's attention in the place of its own.

Packed rows are the tokens of all of a step's sequences end to end, without padding. Of the strategies that `network.py`
tries, this is the fastest, since no keys are copied.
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

IMPLEMENTATION = "batchrun"  # The name of this attention among those of transformers.
_HARMLESS_OPTIONS = ("dropout", "sliding_window", "position_ids", "cache_position")
_TRIAL_LENGTH = 3


class HeadShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class _Layer(NamedTuple):
    """What a trial run has shown of one attention layer."""

    shape: HeadShape
    window: int


class _Mask(NamedTuple):
    """What the model gets in the place of a mask, and hands on to its attention."""

    request: dict[str, Any]  # The arguments with which the model asked for a mask.


def _attend(module: Any, *inputs: Any, batchrun_attention: Callable[..., Tensor], **options: Any) -> Any:
    """Call the function that came with the model's inputs. The second result would be the attention weights."""
    return batchrun_attention(*inputs, **options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **request: _Mask(request))


class Packed:
    """Gives the model all of a step's rows as if they were one sequence."""

    can_share = True

    def __init__(self, model: GeneralModel, kernels_for: Callable[[HeadShape], PlainKernels]) -> None:
        """Raise an exception for a model whose attention is more than causal softmax attention in a window."""
        self._model = model
        self._layers: list[_Layer] = []
        if not model.module.is_backend_compatible():
            raise ValueError("it does not take another attention")
        model.set_attention(IMPLEMENTATION)
        tokens = model.tensor([0] * _TRIAL_LENGTH)
        positions = model.tensor(range(_TRIAL_LENGTH))
        self._run(tokens, positions, np.array([_TRIAL_LENGTH - 1]), self._note_layer)
        self._kernels = {layer.shape: kernels_for(layer.shape) for layer in self._layers}
        first_kernels = self._kernels[self._layers[0].shape]
        self.name = f"stock+{first_kernels.name}"  # "stock" means transformers' own modules. The name is stored.

    def new_cache(self, num_slots: int) -> KVCache:
        layers = []
        for layer in self._layers:
            shape = (2, layer.shape.num_kv_heads, num_slots, layer.shape.head_dim)
            layers.append([torch.empty(shape, dtype=self._model.dtype, device=self._model.device)])
        return KVCache(layers, slot_axis=KV_SLOT_AXIS)

    def workspace_slots(self, step_tokens: int) -> int:
        return step_tokens

    def forward(self, step: Step, cache: KVCache) -> Tensor:
        slots = self._model.tensor(step.slots)
        remaining_layers = zip(self._layers, cache.layers, strict=True)  # The model calls `attend` once for each.
        plans: dict[_Layer, Attention] = {}

        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, mask: _Mask, scaling: float | None = None, **_: Any
        ) -> Tensor:
            """Take [1, heads, rows, head_dim], and return [1, rows, heads, head_dim]."""
            layer, (stored,) = next(remaining_layers)
            stored.index_copy_(KV_SLOT_AXIS, slots, torch.cat([keys, values]).to(stored.dtype))
            if scaling is not None:
                extra_scale = scaling * queries.shape[-1] ** 0.5  # The kernels divide by the root of head_dim.
                if not math.isclose(extra_scale, 1):
                    queries = queries * extra_scale
            with launching_on(stored.device):
                if layer not in plans:
                    plans[layer] = self._kernels[layer.shape].plan_attention(step, layer.window)
                queries_by_row = queries[0].transpose(0, 1).to(stored.dtype).contiguous()
                attended = plans[layer](queries_by_row, stored)
                return attended[None].to(values.dtype)

        # Asked for no logits, a model gives them all.
        rows = step.logit_rows if len(step.logit_rows) else np.zeros(1, np.int64)
        tokens, positions = self._model.inputs(step)
        return self._run(tokens, positions, rows, attend)[: len(step.logit_rows)]

    def _run(self, tokens: Tensor, positions: Tensor, rows: np.ndarray, attend: Any) -> Tensor:
        """Return the logits of `rows`, with `attend` as the attention of every layer."""
        # Without a mask, transformers would search the positions for where sequences start.
        mask = positions.new_ones((1, len(tokens)))
        places = [np.zeros_like(rows), rows]
        return self._model.logits(
            tokens[None], places, positions=positions[None], attention_mask=mask, batchrun_attention=attend
        )

    def _note_layer(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: _Mask, scaling: float | None = None, **options: Any
    ) -> Tensor:
        """Stand in for attention in the trial run: record the layer, or raise ValueError if it cannot be served."""
        for name, value in options.items():
            if value is not None and not isinstance(value, bool) and name not in _HARMLESS_OPTIONS:
                raise ValueError(f"its attention takes {name}")
        batch_and_length = (1, _TRIAL_LENGTH)
        # Shapes are [batch, heads, length, head_dim], so every second size is the batch and the length.
        is_one_per_token = queries.shape[::2] == batch_and_length and keys.shape[::2] == batch_and_length
        if keys.shape != values.shape or not is_one_per_token:
            raise ValueError("its keys and values are not one for each token, and of one size")
        shape = HeadShape(num_heads=queries.shape[1], num_kv_heads=keys.shape[1], head_dim=keys.shape[3])
        self._layers.append(_Layer(shape, _window_of(mask)))
        return queries.transpose(1, 2).contiguous()


def _window_of(mask: _Mask) -> int:
    """Return a mask's sliding window, after trying it on a few queries. Raise ValueError if it is anything else."""
    local_size = mask.request.get("local_size")
    window = local_size or NO_WINDOW
    keys = torch.arange(3 * (local_size or 16), device=mask.request.get("device"))
    queries = keys[[0, len(keys) // 2, -2], None]
    expected = (keys <= queries) & (queries - keys < window)
    zero = keys[:1]  # The index of the sequence, and of the head.
    if not mask.request.get("use_vmap"):
        actual = mask.request["mask_function"](zero, zero, queries, keys)
        if (actual == expected).all():
            return window
    raise ValueError("its mask is not a causal window")
