"""Builds batchrun's own engine on its devices: precision, kernels, weights and the size of the KV cache.

A "tuned family" is an architecture that batchrun implements itself, in `models/families`. Any other model takes the
"general path", on which transformers runs it, and which has fewer features.

The cache has one "slot" per token, for its keys and values. A model with recurrent layers also needs one "state" per
sequence. A "step" is one forward pass over a batch of tokens. A "Refusal" is an error that is shown to the user.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import Refusal
from batchrun.runtime.answers.speculation import Speculation
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.config import DecoderConfig, Feature, ModelConfig
from batchrun.runtime.device.hardware import free_bytes, has_native_bf16, native_precision, why_int8_is_slow
from batchrun.runtime.engine import Engine
from batchrun.runtime.graphs import cuda_capture, may_use_graphs
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.selection import select_kernels
from batchrun.runtime.kernels.self_check import OPERATIONS
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.config import read_config
from batchrun.runtime.models.decoder import decoder_supporting
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.features import supports
from batchrun.runtime.models.network import Network
from batchrun.runtime.models.single_file.owners_code import ModelCodeNetwork
from batchrun.runtime.models.weights import PRECISIONS, QUANTISED
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.pruning import Pruner, prunable
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.speculation.loading import load_speculator, tapped_depths

# Defaults, by the type of device.
_STEP_TOKENS = {"cpu": 1024, "cuda": 8192}
_MAX_BATCH = {"cpu": 256, "cuda": 1024}
_MEMORY_FRACTION = {"cpu": 0.5, "cuda": 0.9}

# The cache gets at least this fraction of the allowed memory, however large the estimate of a step's temporary memory.
_MIN_CACHE_FRACTION = 0.25
_MAX_STATE_FRACTION = 0.5  # Recurrent states may take at most this fraction of the cache.
_SPARE_STATES = 64  # Extra recurrent states, for speculative draft tokens and for documents that stay cached.
# The error messages below that mean that the model is too large for this engine start with these words.
_TOO_LARGE_PREFIXES = ("the model's weights do not fit", "--gpus-per-worker")

Notify = Callable[[str], None]


def load_engine(
    load_config: LoadConfig, devices: list[torch.device], notify: Notify, memory_sharers: int = 1
) -> Engine:
    """Return an engine whose layers are spread over `devices`, or raise a Refusal.

    `memory_sharers` is the number of engines that share these devices' memory.
    """
    if len(devices) > 1:
        notify("the GPUs of a worker take turns, which adds room and no speed; with --engine vllm they work together")
    try:
        return _load_engine(load_config, devices, notify, memory_sharers)
    except Refusal as error:
        checkpoint = load_config.checkpoint
        # Suggest vLLM only if the model itself is the problem, and is an ordinary transformers folder.
        is_folder = type(checkpoint) is Checkpoint  # The subclasses are GGUF files and other single-file models.
        checkpoint_prefix = str(checkpoint.refusal(""))  # Every error about the model's files starts with this.
        blames_model = str(error).startswith((checkpoint_prefix, *_TOO_LARGE_PREFIXES))
        if is_folder and blames_model:
            raise Refusal(f"{error}; --engine vllm may run it") from error
        raise


def _load_engine(load_config: LoadConfig, devices: list[torch.device], notify: Notify, memory_sharers: int) -> Engine:
    options = load_config.options
    device_type = devices[0].type
    config = read_config(load_config.checkpoint)
    _refuse_missing_features(load_config, config, len(devices))
    _refuse_conflicts(load_config, config, len(devices))
    for notice in config.notices:
        notify(notice)
    renderer = Renderer(load_config, config)
    load_config = replace(load_config, draft_taps=tapped_depths(load_config, config))
    # This must come after the Renderer, which treats `exit_depth` as a trained exit that the `effort` setting can use.
    config = _with_exit_at_probes(config, load_config)
    try:
        network = _load_network(load_config, config, renderer, devices, notify)
    except torch.OutOfMemoryError as error:
        problem = f"the model's weights do not fit in the free memory of {len(devices)} GPU(s)"
        raise Refusal(f"{problem}; raise --gpus-per-worker, or use --precision int8") from error

    speculator = Speculation()  # The base class drafts nothing.
    if options.speculate:
        kernels_for = partial(_choose_kernels, load_config, notify, devices[-1], network.head_kernels.dtype)
        speculator = load_speculator(load_config, config, network, renderer, kernels_for)
    pruner = _load_pruner(load_config, network)

    step_tokens, max_batch = _step_limits(load_config, config, device_type)
    memory_fraction = (options.memory_fraction or _MEMORY_FRACTION[device_type]) / memory_sharers
    cache_bytes = options.cache_bytes or _largest_cache_bytes(network, memory_fraction, step_tokens, max_batch)
    num_slots, num_states = _divide_cache(load_config, network, cache_bytes, max_batch)
    # Do not allocate more slots than the running sequences can fill. Classifier-free guidance always needs two.
    max_sequences = max(max_batch, 2)
    num_slots = min(num_slots, max_sequences * renderer.max_length)
    shares_prefixes = options.execution == "cached" and network.can_share
    scheduler = Scheduler[Branch](num_slots, step_tokens, max_batch, shares_prefixes, num_states)

    try:
        engine = Engine(
            load_config,
            config,
            renderer=renderer,
            network=network,
            scheduler=scheduler,
            notify=notify,
            speculator=speculator,
            pruner=pruner,
        )
    except RuntimeError as error:  # The engine allocates the cache, and torch raises this if the allocation fails.
        flag = "--cache-size" if options.cache_bytes else "--memory-fraction"
        raise Refusal(f"a cache of {cache_bytes / 1e9:.1f} GB does not fit in memory; lower {flag}") from error
    engine.check_health(is_strict=False)
    if may_use_graphs(network) and device_type == "cuda":
        engine.use_graphs(cuda_capture(devices[0]))
    return engine


def _refuse_missing_features(load_config: LoadConfig, config: ModelConfig, num_devices: int) -> None:
    """Refuse a flag that needs a feature which the model lacks."""

    def require(feature: Feature, flag: str) -> None:
        if supports(config, feature):
            return
        if isinstance(config, DecoderConfig):
            raise Refusal(f"{flag} does not work with the layers of this {config.family} model; leave it out")
        raise Refusal(f"{flag} needs a model of a tuned family, and {config.family} takes the general path")

    if load_config.adapter:
        require(Feature.ADAPTERS, "--adapter")
    if any(probe.depth for probe in load_config.heads):
        require(Feature.HIDDEN_STATES, "a fitted head")
    if load_config.precision in QUANTISED:
        flag = f"--precision {load_config.precision}"
        require(Feature.QUANTISED_PRECISIONS, flag)
        # `supports` is always true here. It is repeated to tell the type checker that this is a DecoderConfig.
        if supports(config, Feature.QUANTISED_PRECISIONS) and config.is_quantised:
            raise Refusal(f"{flag} would quantise a model that is quantised already; leave it out")
    if load_config.tap_layers:
        require(Feature.HIDDEN_STATES, "--tap-layers")
    if num_devices > 1:
        require(Feature.SEVERAL_DEVICES, "--gpus-per-worker")


def _refuse_conflicts(load_config: LoadConfig, config: ModelConfig, num_devices: int) -> None:
    """Refuse a flag that does not fit the model's shape."""
    if load_config.options.kv_stats:
        prunable(config)  # --kv-stats turns on KV cache pruning. This raises a Refusal if the model cannot be pruned.
    if load_config.keeps_first_pass and config.passes == 1:
        raise Refusal("--pass1-logits needs a LULUV2 model that runs two passes")
    if max(load_config.tap_layers, default=0) >= config.num_layers:
        raise Refusal(f"--tap-layers: the model's layers are numbered from 0 to {config.num_layers - 1}")
    layers_per_pass = config.num_layers // config.passes
    if num_devices > layers_per_pass:
        raise Refusal(f"--gpus-per-worker {num_devices} is more than the model's {layers_per_pass} layers")


def _with_exit_at_probes(config: ModelConfig, load_config: LoadConfig) -> ModelConfig:
    """Add an early exit after the deepest layer that a linear probe reads, so that probe requests skip the rest.

    Other requests continue past the exit. The config is returned unchanged if an exit cannot be added.
    """
    options = load_config.options
    if not load_config.probe_depths or not supports(config, Feature.EARLY_EXIT):
        return config
    if config.exit_depth or config.passes > 1 or options.speculate or options.kv_stats:
        return config
    depth = max(load_config.probe_depths)
    if load_config.finds_evidence:  # --evidence uses the middle layer's hidden states, so the exit cannot be earlier.
        depth = max(depth, (config.num_layers + 1) // 2)
    return replace(config, exit_depth=depth) if depth < config.num_layers else config


def _load_network(
    load_config: LoadConfig, config: ModelConfig, renderer: Renderer, devices: list[torch.device], notify: Notify
) -> Network:
    """Load the model with user-supplied model code, with batchrun's own decoder, or else with transformers."""
    dtype = _choose_dtype(load_config.precision, devices, notify)
    checkpoint = load_config.checkpoint
    if isinstance(checkpoint, FileCheckpoint) and checkpoint.options.model_code:
        return ModelCodeNetwork(config, checkpoint, devices[0], dtype)

    if isinstance(config, DecoderConfig):
        config = replace(config, is_quantised=config.is_quantised or load_config.precision == "int8")
        kernel_sets = [_choose_kernels(load_config, notify, device, dtype, config) for device in devices]
        # These are the tokens of A, B, C and so on. At an early exit, the decoder can compute their logits alone.
        letter_ids = [token for token in renderer.bare_letter_ids if token is not None and token < config.vocab_size]
        family = FAMILIES[config.family]
        return family(config, load_config, kernel_sets, renderer.pictures, candidate_ids=letter_ids)

    # These imports are deferred because they load all of transformers' modelling code.
    from batchrun.runtime.models.general.model import GeneralModel
    from batchrun.runtime.models.general.network import GeneralNetwork

    model = GeneralModel(load_config, config, devices[0], dtype)
    kernels_for = partial(_choose_kernels, load_config, notify, devices[0], dtype)
    return GeneralNetwork(config, model, kernels_for, renderer, notify)


def _choose_dtype(precision: str, devices: list[torch.device], notify: Notify) -> torch.dtype:
    """Return the dtype to compute in, and notify the user if the devices are badly suited to the precision."""
    dtype = PRECISIONS[precision]
    is_bf16 = dtype == torch.bfloat16
    # This matters only for bf16 and fp16. Every GPU has native fp16, but bf16 depends on the hardware.
    is_native = all(map(has_native_bf16, devices)) if is_bf16 else devices[0].type == "cuda"
    if dtype != torch.float32 and not is_native:
        name = "bf16" if is_bf16 else "fp16"
        notify(f"this device has no native {name}: {name} values are widened to fp32, which takes more memory")
        dtype = torch.float32
    if precision == "int8-dynamic":
        cause = why_int8_is_slow(devices[0])
        if cause:
            advice = f"--precision {native_precision(devices)} is the better choice unless a trial shows a gain"
            notify(f"int8-dynamic saves memory but may be slower here, because {cause}; {advice}")
    return dtype


def _choose_kernels(
    load_config: LoadConfig,
    notify: Notify,
    device: torch.device,
    dtype: torch.dtype,
    config: DecoderConfig,
    operations: list[str] = OPERATIONS,
) -> PlainKernels:
    """Return the fastest kernels whose `operations` pass their self-check, unless plain ones were asked for."""
    if load_config.options.kernels == "plain":
        return PlainKernels(device, dtype, config.nonlinearities)
    return select_kernels(device, dtype, config, notify, operations)


def _load_pruner(load_config: LoadConfig, network: Network) -> Pruner | None:
    options = load_config.options
    decoder = decoder_supporting(network, Feature.KV_PRUNING)
    if not options.kv_stats or decoder is None:
        return None
    budget, window = options.pruning
    layer_devices = [kernels.device for kernels in decoder.layer_kernels]
    return Pruner(decoder.config, options.kv_stats, budget, window, layer_devices)


def _step_limits(load_config: LoadConfig, config: ModelConfig, device_type: str) -> tuple[int, int]:
    """Return the number of tokens that a step may compute, and the number of sequences that may run at once."""
    options = load_config.options
    step_tokens = options.step_tokens or _STEP_TOKENS[device_type]
    max_batch = 1
    if options.execution == "cached" and config.is_batched:
        max_batch = min(options.max_batch or _MAX_BATCH[device_type], step_tokens)
    return step_tokens, max_batch


def _largest_cache_bytes(network: Network, memory_fraction: float, step_tokens: int, max_batch: int) -> int:
    """Return the largest total cache size, in bytes, for which each device's share fits in its free memory."""

    def spare_bytes(device: torch.device) -> float:
        allowed = free_bytes(device) * memory_fraction
        workspace = 0 if device.type == "cpu" else network.workspace_bytes(step_tokens, max_batch)
        return max(allowed - workspace, allowed * _MIN_CACHE_FRACTION)

    # A device that holds a quarter of the cache limits the total to four times its spare memory.
    limits = [spare_bytes(device) / share for device, share in network.devices.items() if share]
    return int(min(limits))


def _divide_cache(load_config: LoadConfig, network: Network, cache_bytes: int, max_batch: int) -> tuple[int, int]:
    """Return the numbers of token slots and of recurrent states that the cache is to hold."""
    num_states = 0
    if network.state_bytes:
        # Each running sequence needs one state, and so does each shared prefix at which sequences diverge.
        num_useful = 2 * max_batch
        if load_config.options.speculate or load_config.keeps_documents:
            num_useful += _SPARE_STATES
        num_fitting = int(cache_bytes * _MAX_STATE_FRACTION) // network.state_bytes
        num_states = min(max(num_fitting, 1), num_useful)
    num_slots = (cache_bytes - num_states * network.state_bytes) // network.slot_bytes
    if num_slots < 1:
        token_bytes = network.slot_bytes + network.state_bytes
        raise Refusal(f"there is no room for a cache: one token takes {token_bytes:,} bytes")
    return num_slots, num_states
