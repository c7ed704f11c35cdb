"""Shares the memory that the weights leave between the KV cache and a step's temporary memory, its "workspace".

A step is one forward pass over a batch of tokens. The cache has one "slot" per token, for its keys and values. A model
with recurrent layers also needs one "state" per sequence.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from batchrun.core.errors import Refusal
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.device.hardware import free_bytes
from batchrun.runtime.dummy_steps import measured_workspace
from batchrun.runtime.graphs import graph_bytes
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network

# Defaults, by the type of device.
_STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
_MAX_BATCH = {"cpu": 256, "cuda": 1024}
_MEMORY_FRACTION = {"cpu": 0.5, "cuda": 0.9}

# On a GPU, the default step and batch are halved until the workspace takes at most this part of the allowed memory.
_MAX_WORKSPACE_FRACTION = 0.25
_MAX_HALVINGS = 3
# The cache gets at least this fraction of the allowed memory, however large the workspace.
_MIN_CACHE_FRACTION = 0.25
_MAX_STATE_FRACTION = 0.5  # Recurrent states may take at most this fraction of the cache.
_SPARE_STATES = 64  # Extra recurrent states, for speculative draft tokens and for documents that stay cached.


class Sizes(NamedTuple):
    step_tokens: int  # The number of tokens that a step may compute.
    max_batch: int  # The number of sequences that may run at once.
    cache_bytes: int
    num_slots: int
    num_states: int


def choose_sizes(
    load_config: LoadConfig, config: ModelConfig, network: Network, device_type: str, memory_sharers: int = 1
) -> Sizes:
    """Return the sizes for a loaded network. `memory_sharers` engines share its devices' memory."""
    options = load_config.options
    fraction = (options.memory_fraction or _MEMORY_FRACTION[device_type]) / memory_sharers
    allowed_bytes = {device: fraction * free_bytes(device) for device in network.devices}
    candidates = list(_step_limits(load_config, config, device_type))
    step_tokens, max_batch = candidates[0]
    workspace = 0.0
    if device_type != "cpu":
        max_workspace = _MAX_WORKSPACE_FRACTION * min(allowed_bytes.values())
        for step_tokens, max_batch in candidates:
            workspace = _workspace_bytes(network, step_tokens, max_batch, max_workspace)
            if workspace <= max_workspace:
                break

    # A device that holds a quarter of the cache limits the total to four times its spare memory.
    limits = [
        max(allowed_bytes[device] - workspace, allowed_bytes[device] * _MIN_CACHE_FRACTION) / share
        for device, share in network.devices.items()
        if share
    ]
    cache_bytes = options.cache_bytes or int(min(limits))
    num_slots, num_states = _divide_cache(load_config, network, cache_bytes, max_batch)
    return Sizes(step_tokens, max_batch, cache_bytes, num_slots, num_states)


def _step_limits(load_config: LoadConfig, config: ModelConfig, device_type: str) -> Iterator[tuple[int, int]]:
    """Yield pairs of a step's tokens and a batch's sequences, largest first. What the user has set is never changed."""
    options = load_config.options
    for halvings in range(1 + _MAX_HALVINGS):
        default_step_tokens = _STEP_TOKENS[device_type] // 2**halvings
        default_batch = _MAX_BATCH[device_type] // 2**halvings
        step_tokens = options.step_tokens or default_step_tokens
        max_batch = 1
        if options.execution == "cached" and config.is_batched:
            max_batch = min(options.max_batch or default_batch, step_tokens)
        yield step_tokens, max_batch


def _workspace_bytes(network: Network, step_tokens: int, max_batch: int, max_workspace: float) -> float:
    """Return the larger of the estimate and a dummy step's peak, plus the graphs' memory.

    The dummy step runs only if the estimate is within `max_workspace`.
    """
    estimate = network.workspace_bytes(step_tokens, max_batch)
    graphs = graph_bytes(network, step_tokens, max_batch)
    is_on_gpus = all(device.type == "cuda" for device in network.devices)
    if estimate + graphs > max_workspace or not is_on_gpus or not isinstance(network, Decoder):
        return estimate + graphs
    try:
        return max(estimate, measured_workspace(network, step_tokens, max_batch)) + graphs
    except torch.OutOfMemoryError:
        return math.inf


def _divide_cache(load_config: LoadConfig, network: Network, cache_bytes: int, max_batch: int) -> tuple[int, int]:
    """Return the numbers of token slots and of recurrent states that the cache is to hold."""
    num_states = 0
    if network.state_bytes:
        # Each running sequence needs one state, and so does each shared prefix at which sequences diverge.
        num_useful = 2 * max_batch
        if load_config.options.drafter or load_config.keeps_documents:
            num_useful += _SPARE_STATES
        num_fitting = int(cache_bytes * _MAX_STATE_FRACTION) // network.state_bytes
        num_states = min(max(num_fitting, 1), num_useful)
    num_slots = (cache_bytes - num_states * network.state_bytes) // network.slot_bytes
    if num_slots < 1:
        token_bytes = network.slot_bytes + network.state_bytes
        raise Refusal(f"there is no room for a cache: one token takes {token_bytes:,} bytes")
    return num_slots, num_states
