"""Estimates the temporary memory, or "workspace", that a step of batchrun's own decoder needs on a GPU."""

import torch

from batchrun.runtime.config import DecoderConfig
from batchrun.runtime.kernels.quantised import MAX_WIDENED_BYTES

_FP32_BYTES = 4
# A row's attention has a partial result for each node above it in the token tree. Questions about documents have 3.4.
_USUAL_PARTIALS = 5
_FP32_LOGIT_COPIES = 3  # Sampling makes the scores, the weights and their running sums.
_FP32_DELTA_COPIES = 4  # A recurrent layer convolves its inputs, and then splits and normalises them.


def row_bytes(config: DecoderConfig, dtype: torch.dtype, partials: int = _USUAL_PARTIALS) -> int:
    """Return the bytes that one token of a step needs. A mixer's and an MLP's are never needed at the same time."""
    input_size = config.hidden_size + 3 * config.num_layers * config.layer_input_size
    stream_bytes = _FP32_BYTES * (input_size + config.hidden_size) + 3 * dtype.itemsize * config.hidden_size

    mlp_values = 3 * config.intermediate_size  # A token has a gate projection, an up projection and their product.
    if config.experts:
        mlp_values = max(mlp_values, config.experts.chosen * (3 * config.experts.size + config.hidden_size))
    # Besides its partials, attention has the queries before and after RoPE, and its output.
    attention_values = max(
        ((3 + partials) * kind.num_heads + 2 * kind.num_kv_heads) * kind.head_dim for kind in config.layer_kinds
    )
    delta_bytes = _FP32_DELTA_COPIES * _FP32_BYTES * config.delta.channels if config.delta else 0
    return stream_bytes + max(dtype.itemsize * max(mlp_values, attention_values), delta_bytes)


def step_bytes(config: DecoderConfig, dtype: torch.dtype, step_tokens: int, max_batch: int) -> int:
    """Return the bytes of the largest step."""
    logit_bytes = config.vocab_size * (dtype.itemsize + _FP32_LOGIT_COPIES * _FP32_BYTES)
    widened_bytes = MAX_WIDENED_BYTES if config.is_quantised else 0
    return step_tokens * row_bytes(config, dtype) + max_batch * logit_bytes + widened_bytes
