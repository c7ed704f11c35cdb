"""Builds batchrun's own engine on its devices: precision, kernels, weights and the size of the KV cache.

A "tuned family" is an architecture that batchrun implements itself, in `models/families`. Any other model takes the
"general path", on which transformers runs it, and which has fewer features.

sizing.py decides the sizes of the cache and of a step. A "Refusal" is an error that is shown to the user.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import Refusal
from batchrun.runtime.answers.tasks import Branch
from batchrun.runtime.config import DecoderConfig, Feature, ModelConfig
from batchrun.runtime.device.hardware import has_native_bf16, native_precision, why_int8_is_slow
from batchrun.runtime.dummy_steps import check_whole_pass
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
from batchrun.runtime.sizing import choose_sizes
from batchrun.runtime.speculation.loading import default_speculation, load_speculator, tapped_depths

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

    speculator = default_speculation(load_config, config, network)
    if options.drafter:
        kernels_for = partial(_choose_kernels, load_config, notify, devices[-1], network.head_kernels.dtype)
        speculator = load_speculator(load_config, config, network, renderer, kernels_for)
    pruner = _load_pruner(load_config, network)

    sizes = choose_sizes(load_config, config, network, device_type, memory_sharers)
    # Do not allocate more slots than the running sequences can fill. Classifier-free guidance always needs two.
    max_sequences = max(sizes.max_batch, 2)
    num_slots = min(sizes.num_slots, max_sequences * renderer.max_length)
    shares_prefixes = options.execution == "cached" and network.can_share
    scheduler = Scheduler[Branch](num_slots, sizes.step_tokens, sizes.max_batch, shares_prefixes, sizes.num_states)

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
        raise Refusal(f"a cache of {sizes.cache_bytes / 1e9:.1f} GB does not fit in memory; lower {flag}") from error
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
    if config.exit_depth or config.passes > 1 or options.drafter or options.kv_stats:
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
        decoder = family(config, load_config, kernel_sets, renderer.pictures, candidate_ids=letter_ids)
        if devices[0].type == "cuda":  # Triton compiles its kernels anew for each model's sizes.
            check_whole_pass(decoder)
        for kernels in kernel_sets:
            kernels.give_notices(notify)
        return decoder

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
