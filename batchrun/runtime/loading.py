"""Builds an engine on a device: precision, kernels, weights and the size of the cache."""

from collections.abc import Callable

import torch

from batchrun.errors import Refusal
from batchrun.runtime.engine import Engine, Task
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.selection import has_native_bf16, select_kernels
from batchrun.runtime.memory import available_memory
from batchrun.runtime.models.config import DecoderConfig, ModelConfig, read_config
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.recipe import Recipe
from batchrun.runtime.scheduler import Scheduler

_STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
_MAX_BATCH = {"cpu": 256, "cuda": 1024}
_CPU_MEMORY_SHARE = 0.5
_GPU_MEMORY_SHARE = 0.9
_STATE_SHARE = 0.5

Notify = Callable[[str], None]


def native_precision(device: torch.device) -> str:
    return "bf16" if has_native_bf16(device) else "fp32"


def load_engine(recipe: Recipe, device: torch.device, notify: Notify, memory_sharers: int = 1) -> Engine:
    """`memory_sharers` is the number of engines that draw on this device's memory."""
    config, options = read_config(recipe.checkpoint), recipe.options
    if max(recipe.tap_layers, default=0) >= config.num_layers:
        raise Refusal(f"--tap-layers: the model's layers are numbered from 0 to {config.num_layers - 1}")
    renderer = Renderer(recipe, config)
    network = _load_network(recipe, config, renderer, device, notify)

    is_cached = options.execution == "cached"
    step_tokens = options.step_tokens or _STEP_TOKENS[device.type]
    max_batch = min(_MAX_BATCH[device.type], step_tokens) if is_cached else 1
    cache_bytes = options.cache_bytes or _spare_bytes(network, step_tokens, max_batch) // memory_sharers
    num_states = 0
    if network.state_bytes:  # One for each running sequence, and one for each branch point above them.
        num_states = min(max(int(cache_bytes * _STATE_SHARE) // network.state_bytes, 1), 2 * max_batch)
    num_slots = (cache_bytes - num_states * network.state_bytes) // network.slot_bytes
    if num_slots < 1:
        raise Refusal(
            f"there is no room for a cache: one token takes {network.slot_bytes + network.state_bytes:,} bytes"
        )
    num_slots = min(num_slots, max_batch * renderer.max_length)
    scheduler: Scheduler[Task] = Scheduler(
        num_slots, step_tokens, max_batch, is_cached and network.can_share, num_states
    )
    try:
        engine = Engine(recipe, config, renderer, network, scheduler, notify)
    except RuntimeError as error:
        raise Refusal(f"a cache of {cache_bytes / 1e9:.1f} GB does not fit in memory; lower --cache-size") from error
    engine.check_health()
    return engine


def _load_network(
    recipe: Recipe, config: ModelConfig, renderer: Renderer, device: torch.device, notify: Notify
) -> Network:
    dtype = torch.float32 if recipe.precision == "fp32" else torch.bfloat16
    if dtype == torch.bfloat16 and not has_native_bf16(device):
        notify("this device has no native bf16: bf16 values are widened to fp32, which takes twice the memory")
        dtype = torch.float32
    if not isinstance(config, DecoderConfig):
        from batchrun.runtime.models.stock import StockNetwork  # Imports all of transformers' modelling code.

        return StockNetwork(config, recipe, device, dtype, notify)
    is_plain = recipe.options.kernels == "plain"
    kernels = PlainKernels(device, dtype) if is_plain else select_kernels(device, dtype, config, notify)
    letters = [token for token in renderer.bare_letter_ids if token is not None and token < config.vocab_size]
    return Decoder(config, recipe, kernels, renderer.pictures, letters)


def _spare_bytes(network: Network, step_tokens: int, max_batch: int) -> int:
    if network.device.type == "cpu":
        return int(available_memory() * _CPU_MEMORY_SHARE)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(network.device)[0]
    return int(max(free * _GPU_MEMORY_SHARE - network.workspace_bytes(step_tokens, max_batch), free * 0.25))
