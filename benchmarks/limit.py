"""Estimates a lower bound on a job's run time.

The bound is the larger of two times. One is the FLOPs that the answers need (`needed_flops`), at the best rate that the
device reaches in matrix multiplication (`matrix_rate`). The other is the bytes that decoding reads (`needed_bytes`),
at the best rate at which it reads its memory (`memory_rate`).
"""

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
_UNCACHED_SHAPE = (1 << 17, 1 << 11)  # A matrix of this shape is far larger than any processor's cache.


def distinct_spans(requests: list[Rendered]) -> list[range]:
    """Return the range of token positions that each prompt must compute if every shared prefix is computed only once.

    For example, [1, 2, 3] and [1, 2, 4] give range(0, 3) and range(2, 3). In sorted order, no earlier prompt shares
    more with a prompt than the one just before it, so it is enough to compare neighbours.
    """
    prompts = sorted(request["prompt_token_ids"] for request in requests)
    spans = []
    for previous, prompt in pairwise([[], *prompts]):
        num_shared = len(os.path.commonprefix([previous, prompt]))  # It works on any sequences, not only on paths.
        spans.append(range(num_shared, len(prompt)))
    return spans


def needed_flops(model: Any, requests: list[Rendered], answers: list[list[int]] | None = None) -> float:
    """Return the minimum FLOPs that the linear layers and attention need to answer the requests.

    `model` is a transformers model, of which only the shapes are read. `answers` has each request's generated token
    ids. Without it, only the prompts are counted.
    """
    spans = distinct_spans(requests)
    num_logit_rows = len(requests)
    if answers:
        for request, answer in zip(requests, answers, strict=True):
            prompt_length = len(request["prompt_token_ids"])
            num_fed_back = len(answer) - 1  # An answer's last token is never fed back into the model.
            spans.append(range(prompt_length, prompt_length + num_fed_back))
            num_logit_rows += num_fed_back
    num_tokens = sum(len(span) for span in spans)
    num_keys_attended = sum(sum(span) + len(span) for span in spans)  # Position p attends to p + 1 keys.

    # Only the positions whose logits are read need the last layer and the LM head.
    config = model.config
    *early_layers, last_layer = model.model.layers
    weights_per_token = sum(_active_weights(layer, config) for layer in early_layers)
    extra_weights_per_logit_row = _active_weights(last_layer, config) + model.lm_head.weight.numel()
    linear_multiply_adds = num_tokens * weights_per_token + num_logit_rows * extra_weights_per_logit_row

    # Each attended key takes two dot products in every head: one for its score, and one for its value.
    head_dim = _head_dim(config)
    num_attention_layers = sum(hasattr(layer, "self_attn") for layer in early_layers)
    attention_multiply_adds = 2 * num_keys_attended * num_attention_layers * config.num_attention_heads * head_dim
    return _FLOPS_PER_MULTIPLY_ADD * (linear_multiply_adds + attention_multiply_adds)


def needed_bytes(
    model: Any, requests: list[Rendered], answers: list[list[int]], weight_bytes: int, number_bytes: int
) -> float:
    """Return the minimum bytes that must be read from memory, if each pass gives a request one token.

    Every pass reads the weights, and there are as many passes as the longest answer has tokens. A decoding pass also
    reads the keys and values before its token, of which each number takes `number_bytes`. A shared prefix is counted
    for only one of the requests that share it.
    """
    pairs = sorted(zip(requests, answers, strict=True), key=lambda pair: pair[0]["prompt_token_ids"])
    num_keys_read = 0
    for span, (_, answer) in zip(distinct_spans(requests), pairs, strict=True):
        num_fed_back = len(answer) - 1
        num_keys_read += num_fed_back * len(span) + sum(range(num_fed_back))

    config = model.config
    num_attention_layers = sum(hasattr(layer, "self_attn") for layer in model.model.layers)
    numbers_per_token = 2 * num_attention_layers * config.num_key_value_heads * _head_dim(config)  # Keys and values.
    num_passes = max(map(len, answers))
    return num_passes * weight_bytes + num_keys_read * numbers_per_token * number_bytes


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _active_weights(layer: Any, config: Any) -> float:
    """Return the number of matrix weights that one token uses in the layer, counting only its active experts."""
    count = 0.0
    for parameter in layer.parameters():
        # transformers stacks the weights of a layer's experts into 3D tensors.
        holds_all_experts = parameter.dim() == 3 and hasattr(config, "num_local_experts")
        if holds_all_experts:
            count += parameter.numel() * config.num_experts_per_tok / config.num_local_experts
        elif parameter.dim() == 2:
            count += parameter.numel()
    return count


def matrix_rate(device: str, dtype: torch.dtype, size: int) -> float:
    """Measure the best FLOP/s in multiplying two [size, size] matrices, with PyTorch or with batchrun's CPU kernels.

    The values are random, because multiplying zeros draws less power and would run unrealistically fast.
    """
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    return _FLOPS_PER_MULTIPLY_ADD * size**3 / _best_seconds(left, right, _PRODUCTS_PER_ROUND)


def memory_rate(dtype: torch.dtype) -> float:
    """Measure the best bytes/s at which the CPU reads a large matrix, by multiplying it by one row."""
    weight = torch.ones(_UNCACHED_SHAPE, dtype=dtype)
    return weight.nbytes / _best_seconds(weight[:1], weight, products_per_round=1)


def _best_seconds(inputs: torch.Tensor, weight: torch.Tensor, products_per_round: int) -> float:
    """Return the time of one product, with the faster of PyTorch and batchrun's CPU kernels."""
    products = [partial(F.linear, weight=weight)]
    if weight.device.type == "cpu":
        kernels = _best_native_kernels(weight.dtype)
        if kernels is not None:
            products.append(kernels.linear(weight, None))

    seconds_per_product = []
    for _ in range(_ROUNDS):
        for product in products:
            started = time.perf_counter()
            results = [product(inputs) for _ in range(products_per_round)]
            results[-1][0, 0].item()  # Reading a value waits for the device to finish.
            del results
            seconds_per_product.append((time.perf_counter() - started) / products_per_round)
    return min(seconds_per_product)


def _best_native_kernels(dtype: torch.dtype) -> native.NativeKernels | None:
    """Return our CPU kernels for this processor, or None if it has none or they are not built."""
    variants = native.variants_for(dtype)
    if not variants:
        return None
    path = native.library_path(variants[0])
    if not path:
        return None
    return native.NativeKernels(variants[0], path, dtype)
