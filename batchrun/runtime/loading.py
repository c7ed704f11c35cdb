"""Builds an engine on its devices: precision, kernels, weights and the size of the cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import Refusal
from batchrun.runtime.answers.speculation import Speculation
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.config import DecoderConfig, ModelConfig
from batchrun.runtime.device.hardware import free_bytes, has_native_bf16, native_precision, why_int8_is_slow
from batchrun.runtime.engine import Engine
from batchrun.runtime.graphs import cuda_capture, may_use_graphs
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.selection import select_kernels
from batchrun.runtime.kernels.self_check import OPERATIONS
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.config import read_config
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.network import Network
from batchrun.runtime.models.single_file.owners_code import OwnersNetwork
from batchrun.runtime.models.weights import PRECISIONS, QUANTISED
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.pruning import Pruner, prunable
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.speculation.loading import load_speculator, tapped_depths

_STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
_MAX_BATCH = {"cpu": 256, "cuda": 1024}
_MEMORY_FRACTION = {"cpu": 0.5, "cuda": 0.9}
_LEAST_SHARE_FOR_CACHE = 0.25
_STATE_SHARE = 0.5
_SPARE_STATES = 64  # For guesses, and for documents that are kept.
_BEYOND_US = ("the model's weights do not fit", "--gpus-per-worker")  # How those refusals start.

Notify = Callable[[str], None]


def load_engine(
    load_config: LoadConfig, devices: list[torch.device], notify: Notify, memory_sharers: int = 1
) -> Engine:
    """The model's layers are spread over `devices`. `memory_sharers` is the number of engines that share memory."""
    if len(devices) > 1:
        notify("the GPUs of a worker take turns, which adds room and no speed; with --engine vllm they work together")
    try:
        return _load_engine(load_config, devices, notify, memory_sharers)
    except Refusal as error:
        checkpoint = load_config.checkpoint
        if type(checkpoint) is Checkpoint and str(error).startswith((str(checkpoint.refusal("")), *_BEYOND_US)):
            raise Refusal(f"{error}; --engine vllm may run it") from error
        raise


def _load_engine(load_config: LoadConfig, devices: list[torch.device], notify: Notify, memory_sharers: int) -> Engine:
    config, options, kind = read_config(load_config.checkpoint), load_config.options, devices[0].type
    _refuse_misfits(load_config, config, len(devices))
    for notice in config.notices:
        notify(notice)
    renderer, load_config = (
        Renderer(load_config, config),
        replace(load_config, draft_taps=tapped_depths(load_config, config)),
    )
    config = _with_exit_at_heads(config, load_config)  # The renderer knows only of a trained exit.
    try:
        network = _load_network(load_config, config, renderer, devices, notify)
    except torch.OutOfMemoryError as error:
        remedy = "raise --gpus-per-worker, or use --precision int8"
        raise Refusal(
            f"the model's weights do not fit in the free memory of {len(devices)} GPU(s); {remedy}"
        ) from error

    speculator, pruner = Speculation(), None
    if options.speculate:
        dtype = network.kernels.dtype if isinstance(network, Decoder) else torch.float32
        kernels_for = partial(_kernels, load_config, notify, devices[-1], dtype)
        speculator = load_speculator(load_config, config, network, renderer, kernels_for)
    if options.kv_stats and isinstance(network, Decoder):
        pruner = Pruner(network.config, options.kv_stats, *options.pruning, [x.kernels.device for x in network.layers])

    is_cached = options.execution == "cached"
    step_tokens = options.step_tokens or _STEP_TOKENS[kind]
    max_batch = min(options.max_batch or _MAX_BATCH[kind], step_tokens) if is_cached and config.is_batched else 1
    fraction = (options.memory_fraction or _MEMORY_FRACTION[kind]) / memory_sharers
    cache_bytes = options.cache_bytes or _spare_bytes(network, fraction, step_tokens, max_batch)
    num_states = 0
    if network.state_bytes:  # One for each running sequence, and one for each branch point above them.
        most = 2 * max_batch + _SPARE_STATES * bool(options.speculate or load_config.keeps_documents)
        num_states = min(max(int(cache_bytes * _STATE_SHARE) // network.state_bytes, 1), most)
    num_slots = (cache_bytes - num_states * network.state_bytes) // network.slot_bytes
    if num_slots < 1:
        raise Refusal(
            f"there is no room for a cache: one token takes {network.slot_bytes + network.state_bytes:,} bytes"
        )
    num_slots = min(num_slots, max(max_batch, 2) * renderer.max_length)  # Guidance takes two at once.
    scheduler = Scheduler[Branch](num_slots, step_tokens, max_batch, is_cached and network.can_share, num_states)
    try:
        engine = Engine(load_config, config, renderer, network, scheduler, notify, speculator, pruner)
    except RuntimeError as error:
        flag = "--cache-size" if options.cache_bytes else "--memory-fraction"
        raise Refusal(f"a cache of {cache_bytes / 1e9:.1f} GB does not fit in memory; lower {flag}") from error
    engine.check_health(is_strict=False)
    if may_use_graphs(network) and kind == "cuda":
        engine.use_graphs(cuda_capture(devices[0]))
    return engine


def _with_exit_at_heads(config: ModelConfig, load_config: LoadConfig) -> ModelConfig:
    """The first stage ends with the last layer that a fitted head reads. Other requests go on from there."""
    options, depths = load_config.options, load_config.head_depths
    if not (depths and isinstance(config, DecoderConfig)):
        return config
    if config.exit_depth or config.passes > 1 or options.speculate or options.kv_stats:
        return config
    depth = max(*depths, (config.num_layers + 1) // 2 * load_config.finds_evidence)
    return replace(config, exit_depth=depth) if depth < config.num_layers else config


def _refuse_misfits(load_config: LoadConfig, config: ModelConfig, num_devices: int) -> None:
    if not isinstance(config, DecoderConfig):
        wanted = {
            "--adapter": load_config.adapter,
            "a fitted head": load_config.heads,
            f"--precision {load_config.precision}": load_config.precision in QUANTISED,
        }
        for flag, is_wanted in (
            wanted | {"--tap-layers": load_config.tap_layers, "--gpus-per-worker": num_devices > 1}
        ).items():
            if is_wanted:
                raise Refusal(f"{flag} needs a model of a tuned family, and {config.family} takes the general path")
    elif config.is_quantised and load_config.precision in QUANTISED:
        raise Refusal(
            f"--precision {load_config.precision} would quantise a model that is quantised already; leave it out"
        )
    if load_config.options.kv_stats:
        prunable(config)
    passes = config.passes if isinstance(config, DecoderConfig) else 1
    if load_config.keeps_first_pass and passes == 1:
        raise Refusal("--pass1-logits needs a LULUV2 model that runs two passes")
    if max(load_config.tap_layers, default=0) >= config.num_layers:
        raise Refusal(f"--tap-layers: the model's layers are numbered from 0 to {config.num_layers - 1}")
    if num_devices > config.num_layers // passes:
        raise Refusal(f"--gpus-per-worker {num_devices} is more than the model's {config.num_layers // passes} layers")


def _load_network(
    load_config: LoadConfig, config: ModelConfig, renderer: Renderer, devices: list[torch.device], notify: Notify
) -> Network:
    dtype = PRECISIONS[load_config.precision]
    is_native = all(map(has_native_bf16, devices)) if dtype == torch.bfloat16 else devices[0].type == "cuda"
    if dtype != torch.float32 and not is_native:
        name = "bf16" if dtype == torch.bfloat16 else "fp16"
        notify(f"this device has no native {name}: {name} values are widened to fp32, which takes more memory")
        dtype = torch.float32
    if load_config.precision == "int8-dynamic" and (cause := why_int8_is_slow(devices[0])):
        better = f"--precision {native_precision(devices)} is the better choice unless a trial shows a gain"
        notify(f"int8-dynamic saves memory but may be slower here, because {cause}; {better}")
    if isinstance(load_config.checkpoint, FileCheckpoint) and load_config.checkpoint.options.model_code:
        return OwnersNetwork(config, load_config.checkpoint, devices[0], dtype)
    if not isinstance(config, DecoderConfig):
        from batchrun.runtime.models.stock.model import StockModel  # Imports all of transformers' modelling code.
        from batchrun.runtime.models.stock.network import StockNetwork

        model = StockModel(load_config, config, devices[0], dtype)
        return StockNetwork(config, model, partial(_kernels, load_config, notify, devices[0], dtype), renderer, notify)
    config = replace(config, is_quantised=config.is_quantised or load_config.precision == "int8")
    kernel_sets = [_kernels(load_config, notify, device, dtype, config) for device in devices]
    letters = [token for token in renderer.bare_letter_ids if token is not None and token < config.vocab_size]
    return FAMILIES[config.family](config, load_config, kernel_sets, renderer.pictures, letters)


def _kernels(
    load_config: LoadConfig,
    notify: Notify,
    device: torch.device,
    dtype: torch.dtype,
    config: DecoderConfig,
    operations: list[str] = OPERATIONS,
) -> PlainKernels:
    if load_config.options.kernels == "plain":
        return PlainKernels(device, dtype, config.nonlinearities)
    return select_kernels(device, dtype, config, notify, operations)


def _spare_bytes(network: Network, fraction: float, step_tokens: int, max_batch: int) -> int:
    """The largest cache of which every device can hold its share, now that the weights are loaded."""

    def spare(device: torch.device) -> float:
        allowed = free_bytes(device) * fraction
        workspace = 0 if device.type == "cpu" else network.workspace_bytes(step_tokens, max_batch)
        return max(allowed - workspace, allowed * _LEAST_SHARE_FOR_CACHE)

    return int(min(spare(device) / share for device, share in network.devices.items() if share))
