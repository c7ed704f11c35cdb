"""The least time that a job could take: the arithmetic that its answers need, at the best rate of a matrix product."""

import os
import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from batchrun.runtime.kernels import native
from benchmarks.peers import Rendered

_FLOPS_PER_MULTIPLY_ADD = 2
_ROUNDS = 4
_PRODUCTS_PER_ROUND = 10


def distinct_spans(requests: list[Rendered]) -> list[range]:
    """Return the positions that an engine which shared every common prefix would compute, as a range for each prompt.

    Once the prompts are sorted, each shares its longest prefix with the one before it.
    """
    prompts = sorted(request["prompt_token_ids"] for request in requests)
    spans = []
    for previous, prompt in pairwise([[], *prompts]):
        num_shared = len(os.path.commonprefix([previous, prompt]))
        spans.append(range(num_shared, len(prompt)))
    return spans


def needed_flops(model: Any, requests: list[Rendered], answers: list[list[int]] | None = None) -> float:
    """Return the FLOPs of the linear maps and of attention, without any work that no answer needs.

    `model` is a transformers model, of which only the sizes are read. `answers` are the tokens that were written.
    """
    spans = distinct_spans(requests)
    num_logit_rows = len(requests)
    if answers:
        for request, answer in zip(requests, answers, strict=True):
            prompt_length = len(request["prompt_token_ids"])
            num_fed_back = len(answer) - 1  # Nothing is computed from an answer's last token.
            spans.append(range(prompt_length, prompt_length + num_fed_back))
            num_logit_rows += num_fed_back
    num_tokens = sum(len(span) for span in spans)
    num_keys_attended = sum(sum(span) + len(span) for span in spans)  # Position p attends to p + 1 keys.

    # Only the positions whose logits are read need the last layer and the head.
    config = model.config
    *early_layers, last_layer = model.model.layers
    weights_per_token = sum(_active_weights(layer, config) for layer in early_layers)
    weights_per_logit_row = _active_weights(last_layer, config) + model.lm_head.weight.numel()
    linear = num_tokens * weights_per_token + num_logit_rows * weights_per_logit_row

    # Each attended key takes two dot products in every head: one for its score, and one for its value.
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    num_attention_layers = sum(hasattr(layer, "self_attn") for layer in early_layers)
    attention = 2 * num_keys_attended * num_attention_layers * config.num_attention_heads * head_dim
    return _FLOPS_PER_MULTIPLY_ADD * (linear + attention)


def _active_weights(layer: Any, config: Any) -> float:
    """Return the number of the layer's weights by which one token is multiplied."""
    count = 0.0
    for parameter in layer.parameters():
        holds_all_experts = parameter.dim() == 3 and hasattr(config, "num_local_experts")
        if holds_all_experts:
            count += parameter.numel() * config.num_experts_per_tok / config.num_local_experts
        elif parameter.dim() == 2:
            count += parameter.numel()
    return count


def matrix_rate(device: str, dtype: torch.dtype, size: int) -> float:
    """Return the best FLOP/s of a product of two [size, size] matrices, PyTorch's or ours.

    The values are random, because zeros draw less power and run faster.
    """
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    products = [partial(F.linear, weight=right)]
    if device == "cpu":
        kernels = _best_native_kernels(dtype)
        if kernels is not None:
            products.append(kernels.linear(right, None))

    seconds_per_product = []
    for _ in range(_ROUNDS):
        for product in products:
            started = time.perf_counter()
            results = [product(left) for _ in range(_PRODUCTS_PER_ROUND)]
            results[-1][0, 0].item()  # Waits for the device.
            del results
            seconds_per_product.append((time.perf_counter() - started) / _PRODUCTS_PER_ROUND)
    return _FLOPS_PER_MULTIPLY_ADD * size**3 / min(seconds_per_product)


def _best_native_kernels(dtype: torch.dtype) -> native.NativeKernels | None:
    """Return our CPU kernels for this processor, or None if it has none or they are not built."""
    variants = native.variants_for(dtype)
    if not variants:
        return None
    path = native.library_path(variants[0])
    if not path:
        return None
    return native.NativeKernels(variants[0], path, dtype)
