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


def distinct_spans(requests: list[Rendered]) -> list[range]:
    """The positions of the nodes of the prompts' trie: what an engine that shared everything would compute."""
    prompts = sorted(request["prompt_token_ids"] for request in requests)
    return [range(len(os.path.commonprefix(pair)), len(pair[1])) for pair in pairwise([[], *prompts])]


def needed_flops(model: Any, requests: list[Rendered], answers: list[list[int]] | None = None) -> float:
    """Of the linear maps and attention, without any work that no answer needs. `answers` are the tokens written."""
    spans, num_read = distinct_spans(requests), len(requests)
    for request, answer in zip(requests, answers, strict=True) if answers else ():
        spans.append(range(start := len(request["prompt_token_ids"]), start + len(answer) - 1))
        num_read += len(answer) - 1
    tokens, keys = sum(map(len, spans)), sum(sum(span) + len(span) for span in spans)
    config, (*layers, last) = model.config, model.model.layers

    def multiplied(layer: Any) -> float:
        """The weights that a token meets. A tensor of three dimensions holds all experts."""
        share = config.num_experts_per_tok / config.num_local_experts if hasattr(config, "num_local_experts") else 0
        return sum(each.numel() * {2: 1, 3: share}.get(each.dim(), 0) for each in layer.parameters())

    weights, for_answers = sum(map(multiplied, layers)), multiplied(last) + model.lm_head.weight.numel()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    attending = sum(hasattr(layer, "self_attn") for layer in layers)
    attention = 2 * keys * attending * config.num_attention_heads * head_dim
    return 2 * (tokens * weights + num_read * for_answers + attention)


def matrix_rate(device: str, dtype: torch.dtype, size: int) -> float:
    """FLOP/s of a square product, PyTorch's or ours. The values are random: zeros draw less power, and run faster."""
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    products = [partial(F.linear, weight=right)]
    for variant in native.variants_for(dtype)[:1] if device == "cpu" else ():
        if path := native.library_path(variant):
            products.append(native.NativeKernels(variant, path, dtype).linear(right, None))
    times = []
    for product in products * 4:
        started = time.perf_counter()
        [product(left) for _ in range(10)][-1][0, 0].item()
        times.append((time.perf_counter() - started) / 10)
    return 2 * size**3 / min(times)
