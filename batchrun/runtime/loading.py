"""Builds an engine on a device: precision, kernels, weights and the size of the cache."""

from collections.abc import Callable

import torch

from batchrun.errors import Refusal
from batchrun.runtime.engine import Engine
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.selection import has_native_bf16, select_kernels
from batchrun.runtime.memory import available_memory
from batchrun.runtime.models.checkpoint import Checkpoint
from batchrun.runtime.models.config import read_config
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.weights import Weights
from batchrun.runtime.options import EngineOptions
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.scheduler import Scheduler

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
_MAX_BATCH = {"cpu": 256, "cuda": 1024}
_CPU_MEMORY_SHARE = 0.5
_GPU_MEMORY_SHARE = 0.9


def native_precision(device: torch.device) -> str:
    return "bf16" if has_native_bf16(device) else "fp32"


def load_engine(
    checkpoint: Checkpoint,
    device: torch.device,
    precision: str,
    options: EngineOptions,
    notify: Callable[[str], None],
    memory_sharers: int = 1,
) -> Engine:
    """`memory_sharers` is the number of engines that draw on this device's memory."""
    config = read_config(checkpoint)
    renderer = Renderer(checkpoint, config, options)
    dtype = _DTYPES[precision]
    if dtype == torch.bfloat16 and not has_native_bf16(device):
        notify("this device has no native bf16: the bf16 weights are widened to fp32, which takes twice the memory")
        dtype = torch.float32
    kernels = (
        PlainKernels(device, dtype) if options.kernels == "plain" else select_kernels(device, dtype, config, notify)
    )
    decoder = Decoder(config, Weights(checkpoint, _DTYPES[precision]), kernels)

    step_tokens = options.step_tokens or _STEP_TOKENS[device.type]
    max_batch = min(_MAX_BATCH[device.type], step_tokens) if options.execution == "cached" else 1
    cache_bytes = options.cache_bytes or _spare_bytes(decoder, step_tokens, max_batch) // memory_sharers
    num_slots = min(cache_bytes // decoder.slot_bytes, max_batch * renderer.max_length)
    if num_slots < 1:
        raise Refusal(f"there is no room for a cache: one token takes {decoder.slot_bytes:,} bytes")
    try:
        cache = decoder.new_cache(num_slots)
    except RuntimeError as error:
        raise Refusal(f"a cache of {cache_bytes / 1e9:.1f} GB does not fit in memory; lower --cache-size") from error
    scheduler: Scheduler = Scheduler(num_slots, step_tokens, max_batch, share=options.execution == "cached")
    engine = Engine(renderer, decoder, cache, scheduler, options.execution, notify)
    engine.check_health()
    return engine


def _spare_bytes(decoder: Decoder, step_tokens: int, max_batch: int) -> int:
    device, config = decoder.kernels.device, decoder.config
    if device.type == "cpu":
        return int(available_memory() * _CPU_MEMORY_SHARE)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    # An estimate, in fp32 values: the MLP's activations, attention's partial results, and the logits with their copies.
    per_token = 3 * config.intermediate_size + 16 * config.num_heads * config.head_dim
    workspace = 4 * (step_tokens * per_token + 3 * max_batch * config.vocab_size)
    return int(max(free * _GPU_MEMORY_SHARE - workspace, free * 0.25))
