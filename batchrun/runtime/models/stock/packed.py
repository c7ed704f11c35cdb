"""Runs a stock model on a step's packed rows, with our attention in the place of its own. No keys are copied."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from batchrun.runtime.kernels.plain import NO_WINDOW, PlainKernels
from batchrun.runtime.models.network import Cache
from batchrun.runtime.models.stock.model import StockModel
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.transfers import launching_on

IMPLEMENTATION = "batchrun"
_UNREAD_OPTIONS = ("dropout", "sliding_window", "position_ids", "cache_position")

KernelsFor = Callable[[tuple[int, int, int]], PlainKernels]  # By query heads, key-value heads and their size.


class _Mask(NamedTuple):
    """What the model gets in the place of a mask, and hands on to its attention."""

    request: dict[str, Any]


def _attend(module: Any, *inputs: Any, batchrun_attention: Callable[..., Tensor], **options: Any) -> Any:
    return batchrun_attention(*inputs, **options), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **request: _Mask(request))


class _Layer(NamedTuple):
    heads: tuple[int, int, int]
    window: int


class Packed:
    """Raises an exception for a model whose attention is more than causal softmax attention in a window."""

    can_share = True

    def __init__(self, model: StockModel, kernels_for: KernelsFor) -> None:
        self._model, self._layers = model, list[_Layer]()
        if not model.module.is_backend_compatible():
            raise ValueError("it does not take another attention")
        model.set_attention(IMPLEMENTATION)
        self._run(model.tensor([0] * 3), model.tensor(range(3)), np.array([2]), self._note_layer)
        self._kernels = {layer.heads: kernels_for(layer.heads) for layer in self._layers}
        self.name = f"stock+{self._kernels[self._layers[0].heads].name}"

    def new_cache(self, num_slots: int) -> Cache:
        new = partial(torch.empty, dtype=self._model.dtype, device=self._model.device)
        return Cache([[new((2, kv_heads, num_slots, dim))] for (_, kv_heads, dim), _ in self._layers], slot_axis=2)

    def workspace_slots(self, step_tokens: int) -> int:
        return step_tokens

    def forward(self, step: Step, kept: Cache) -> Tensor:
        plan = cache(lambda layer: self._kernels[layer.heads].plan_attention(step, layer.window))
        layers, slots = zip(self._layers, kept.layers, strict=True), self._model.tensor(step.slots)

        def attend(
            queries: Tensor, keys: Tensor, values: Tensor, mask: _Mask, scaling: float | None = None, **_: Any
        ) -> Tensor:
            layer, (pairs,) = next(layers)
            pairs.index_copy_(2, slots, torch.cat([keys, values]).to(pairs.dtype))
            if scaling is not None and not math.isclose(factor := scaling * queries.shape[-1] ** 0.5, 1):
                queries = queries * factor
            with launching_on(pairs.device):
                return plan(layer)(queries[0].transpose(0, 1).to(pairs.dtype).contiguous(), pairs)[None].to(
                    values.dtype
                )

        # Asked for no logits, a model gives them all.
        rows = step.logit_rows if len(step.logit_rows) else np.zeros(1, np.int64)
        return self._run(*self._model.inputs(step), rows, attend)[: len(step.logit_rows)]

    def _run(self, tokens: Tensor, positions: Tensor, rows: np.ndarray, attend: Any) -> Tensor:
        # Without a mask, transformers would search the positions for where sequences start.
        inputs = {"attention_mask": positions.new_ones((1, len(tokens))), "batchrun_attention": attend}
        return self._model.logits(tokens[None], [0 * rows, rows], positions=positions[None], **inputs)

    def _note_layer(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: _Mask, scaling: float | None = None, **options: Any
    ) -> Tensor:
        extras = [name for name, each in options.items() if each is not None and not isinstance(each, bool)]
        if extras := [name for name in extras if name not in _UNREAD_OPTIONS]:
            raise ValueError(f"its attention takes {extras[0]}")
        if keys.shape != values.shape or queries.shape[::2] != keys.shape[::2] or keys.shape[::2] != (1, 3):
            raise ValueError("its keys and values are not one for each token, and of one size")
        self._layers.append(_Layer((queries.shape[1], keys.shape[1], keys.shape[3]), _window_of(mask)))
        return queries.transpose(1, 2).contiguous()


def _window_of(mask: _Mask) -> int:
    size, device = mask.request.get("local_size"), mask.request.get("device")
    keys = torch.arange(3 * (size or 16), device=device)
    queries, first = keys[[0, len(keys) // 2, -2], None], keys[:1]
    expected = (keys <= queries) & (queries - keys < (size or NO_WINDOW))
    if (
        mask.request.get("use_vmap")
        or not (mask.request["mask_function"](first, first, queries, keys) == expected).all()
    ):
        raise ValueError("its mask is not a causal window")
    return size or NO_WINDOW
