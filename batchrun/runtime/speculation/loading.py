"""Builds the drafter that was asked for, or says why this model cannot have it."""

from collections.abc import Callable

import torch

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.core.errors import Refusal
from batchrun.runtime.config import DecoderConfig, ModelConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.config import read_config
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.network import Network
from batchrun.runtime.models.single_file.owners_code import OwnersNetwork
from batchrun.runtime.models.weights import PRECISIONS, Weights, in_files
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from batchrun.runtime.speculation import heads, own_mtp
from batchrun.runtime.speculation.draft import Drafter
from batchrun.runtime.speculation.eagle import Eagle, eagle_config
from batchrun.runtime.speculation.growth import SmallerModel, TreeDrafter
from batchrun.runtime.speculation.ngram import Lookup
from batchrun.runtime.speculation.pacing import Pacer
from batchrun.runtime.speculation.speculator import Speculator

_MOST_NODES = {"cpu": 24, "cuda": 59}
_WEIGHT_FILES = ("heads.safetensors", "medusa_lm_head.safetensors", "medusa_lm_head.pt", "pytorch_model.bin")

KernelsFor = Callable[[DecoderConfig], PlainKernels]


def tapped_depths(load_config: LoadConfig, config: ModelConfig) -> tuple[int, ...]:
    """Refuses what the config alone rules out, before any weights are read."""
    if load_config.options.speculate and isinstance(config, DecoderConfig) and config.delta and config.exit_depth:
        raise Refusal("--speculate cannot serve a model that has both recurrent layers and an early exit")
    if load_config.options.speculate == "mtp" and not load_config.draft and isinstance(config, DecoderConfig):
        return (config.num_layers,)
    if load_config.options.speculate == "eagle3" and load_config.draft and isinstance(config, DecoderConfig):
        return tuple(eagle_config(load_config.draft, config).taps)
    return ()


def load_speculator(
    load_config: LoadConfig, config: ModelConfig, network: Network, renderer: Renderer, kernels_for: KernelsFor
) -> Speculator:
    options, kind = load_config.options, next(iter(network.devices)).type
    drafter = _drafter(load_config, config, network, renderer, kernels_for)
    network.slot_bytes += drafter.slot_bytes
    pacer = Pacer(options.draft_tokens or _MOST_NODES[kind], is_fixed=options.draft_tokens is not None)
    return Speculator(str(options.speculate), drafter, pacer, options.speculation_trace)


def _drafter(
    load_config: LoadConfig, config: ModelConfig, network: Network, renderer: Renderer, kernels_for: KernelsFor
) -> Drafter:
    kind, draft = load_config.options.speculate, load_config.draft
    if isinstance(network, OwnersNetwork) and not network.writes_itself:
        if kind != "mtp" or draft or not network.net.mtp_heads:
            raise Refusal(
                "a --model-code checkpoint can speculate only with mtp, on heads of its own and with no --draft"
            )
        return heads.OwnersHeads(network)
    if not network.can_share:
        raise Refusal(f"--speculate cannot serve this {config.family} model: its cache cannot be wound back")
    if kind == "ngram":
        return Lookup()
    if not isinstance(network, Decoder):
        raise Refusal(f"--speculate {kind} needs a model of a tuned family, and {config.family} takes the general path")
    if draft is None and kind == "mtp" and own_mtp.FIRST_WEIGHT in (own := network.open_weights(load_config)):
        return TreeDrafter(own_mtp.OwnMtp(own, network))
    if draft is None:
        raise Refusal(
            f"--speculate {kind} needs --draft PATH" + "; `batchrun train-heads` makes one" * (kind != "draft")
        )
    if kind == "draft":
        return TreeDrafter(_smaller_model(load_config, draft, network, renderer, kernels_for))
    weights = _weights(draft, PRECISIONS[load_config.precision])
    if kind == "eagle3":
        described = eagle_config(draft, network.config)
        return TreeDrafter(Eagle(described, weights, kernels_for(described.layer), network))
    return heads.load_heads(str(kind), weights, network)


def _smaller_model(
    load_config: LoadConfig, draft: Checkpoint, target: Decoder, renderer: Renderer, kernels_for: KernelsFor
) -> SmallerModel:
    config = read_config(draft)
    if not isinstance(config, DecoderConfig) or config.delta:
        raise draft.refusal("a draft model must be of a tuned family, without recurrent layers")
    if load_tokenizer(draft, None).backend.get_vocab() != renderer.tokenizer.get_vocab():
        raise draft.refusal("a draft model needs the same tokenizer as the model")
    decoder = FAMILIES[config.family](config, LoadConfig(draft, load_config.precision), [kernels_for(config)], None, [])
    return SmallerModel(decoder, target.config.vocab_size)


def _weights(draft: Checkpoint, precision: torch.dtype) -> Weights:
    found = [draft.folder] if draft.folder.is_file() else [*filter(None, map(draft.path_of, _WEIGHT_FILES))][:1]
    has_safetensors = draft.folder.is_dir() and draft.path_of("model.safetensors")
    files = draft.weight_files() if not found or (has_safetensors and found[0].suffix == ".bin") else found
    return Weights(in_files(files, draft.refusal), precision, draft.refusal)
