"""Builds the drafter that --speculate asks for, or says why this model cannot have it.

A drafter proposes tokens for the "target", which is the model being served. A "tuned family" is an architecture that
batchrun implements itself, in `models/families`. Other models take the "general path", through transformers.
"""

from collections.abc import Callable
from pathlib import Path

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.core.errors import Refusal
from batchrun.runtime.answers.speculation import Speculation
from batchrun.runtime.config import DecoderConfig, Feature, ModelConfig
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.models.config import read_config
from batchrun.runtime.models.decoder import Decoder, decoder_supporting
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.features import has_recurrent_layers, supports
from batchrun.runtime.models.network import Network
from batchrun.runtime.models.single_file.owners_code import ModelCodeNetwork
from batchrun.runtime.models.weights import PRECISIONS, Weights, in_files
from batchrun.runtime.prompts.renderer import Renderer
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from batchrun.runtime.speculation import heads, own_mtp
from batchrun.runtime.speculation.draft import Drafter
from batchrun.runtime.speculation.eagle import Eagle, eagle_config
from batchrun.runtime.speculation.growth import SmallerModel, TreeDrafter
from batchrun.runtime.speculation.ngram import NgramProposer
from batchrun.runtime.speculation.pacing import Pacer
from batchrun.runtime.speculation.speculator import Speculator

_MAX_DRAFT_TOKENS = {"cpu": 24, "cuda": 59}  # The default of --draft-tokens, for each type of device.
_WEIGHT_FILES = ("heads.safetensors", "medusa_lm_head.safetensors", "medusa_lm_head.pt", "pytorch_model.bin")

KernelsFor = Callable[[DecoderConfig], PlainKernels]


def tapped_depths(load_config: LoadConfig, config: ModelConfig) -> tuple[int, ...]:
    """Return the depths at which the drafter reads the target's hidden states. Depth n is the output of n layers.

    This runs before any weights are loaded, so it also refuses a setup that the config alone rules out.
    """
    method = load_config.options.drafter
    if method and config.exit_depth and has_recurrent_layers(config):
        raise Refusal("--speculate cannot serve a model that has both recurrent layers and an early exit")
    if not supports(config, Feature.LEARNED_DRAFTERS):
        return ()
    if method == "mtp" and not load_config.draft:
        return (config.num_layers,)
    if method == "eagle3" and load_config.draft:
        return tuple(eagle_config(load_config.draft, config).taps)
    return ()


def default_speculation(load_config: LoadConfig, config: ModelConfig, network: Network) -> Speculation:
    """Return what a job gets without a named drafter: n-gram drafts where they are sure to change nothing, or none.

    The pacer decides by the clock. So drafts would make answers vary from run to run, unless the kernels give a token
    the same bits in any batch.
    """
    options = load_config.options
    kernel_sets = network.layer_kernels
    keeps_same_bits = bool(kernel_sets) and all(kernels.keeps_same_bits for kernels in kernel_sets)
    has_plain_cache = not (has_recurrent_layers(config) or config.exit_depth or options.kv_stats)
    if options.speculate == "none" or options.execution != "cached" or not (keeps_same_bits and has_plain_cache):
        return Speculation()
    pacer = Pacer(_MAX_DRAFT_TOKENS["cpu"], is_fixed=False)
    return Speculator(name=None, drafter=NgramProposer(), pacer=pacer, trace=None)


def load_speculator(
    load_config: LoadConfig, config: ModelConfig, network: Network, renderer: Renderer, kernels_for: KernelsFor
) -> Speculator:
    """Build the speculator, and add the drafter's KV cache bytes per token to `network.slot_bytes`."""
    options = load_config.options
    drafter = _load_drafter(load_config, config, network, renderer, kernels_for)
    network.slot_bytes += drafter.slot_bytes
    device_type = next(iter(network.devices)).type
    max_draft_tokens = options.draft_tokens or _MAX_DRAFT_TOKENS[device_type]
    pacer = Pacer(max_draft_tokens, is_fixed=options.draft_tokens is not None)
    return Speculator(str(options.drafter), drafter, pacer, options.speculation_trace)


def _load_drafter(
    load_config: LoadConfig, config: ModelConfig, network: Network, renderer: Renderer, kernels_for: KernelsFor
) -> Drafter:
    method = str(load_config.options.drafter)
    # A `ModelCodeNetwork` is a model run by its author's code (--model-code). If it has its own decoding loop, the
    # `can_share` check below refuses it.
    if isinstance(network, ModelCodeNetwork) and not network.has_own_decoding_loop:
        if method != "mtp" or load_config.draft or not network.net.mtp_heads:
            raise Refusal(
                "a --model-code checkpoint can speculate only with mtp, on heads of its own and with no --draft"
            )
        return heads.ModelCodeHeads(network)
    if not network.can_share:
        raise Refusal(f"--speculate cannot serve this {config.family} model: its cache cannot be wound back")
    if method == "ngram":
        return NgramProposer()
    target = decoder_supporting(network, Feature.LEARNED_DRAFTERS)
    if target is None:
        raise Refusal(
            f"--speculate {method} needs a model of a tuned family, and {config.family} takes the general path"
        )
    return _load_learned_drafter(load_config, target, renderer, kernels_for)


def _load_learned_drafter(
    load_config: LoadConfig, target: Decoder, renderer: Renderer, kernels_for: KernelsFor
) -> Drafter:
    """Load a drafter that has weights: those of --draft, or else the target's own MTP layer."""
    method = str(load_config.options.drafter)
    draft = load_config.draft
    if draft is None:
        if method == "mtp":
            target_weights = target.open_weights(load_config)
            if own_mtp.FIRST_WEIGHT in target_weights:
                return TreeDrafter(own_mtp.OwnMtp(target_weights, target))
        advice = "" if method == "draft" else "; `batchrun train-heads` makes one"
        raise Refusal(f"--speculate {method} needs --draft PATH{advice}")

    if method == "draft":
        return TreeDrafter(_load_smaller_model(load_config, draft, target, renderer, kernels_for))
    sources = in_files(_draft_files(draft), draft.refusal)
    weights = Weights(sources, PRECISIONS[load_config.precision], draft.refusal)
    if method == "eagle3":
        config = eagle_config(draft, target.config)
        return TreeDrafter(Eagle(config, weights, kernels_for(config.layer), target))
    return heads.load_heads(method, weights, target)


def _load_smaller_model(
    load_config: LoadConfig, draft: Checkpoint, target: Decoder, renderer: Renderer, kernels_for: KernelsFor
) -> SmallerModel:
    config = read_config(draft)
    if not supports(config, Feature.DRAFT_MODEL):
        raise draft.refusal("a draft model must be of a tuned family, without recurrent layers")
    draft_tokenizer = load_tokenizer(draft, None).backend
    if draft_tokenizer.get_vocab() != renderer.tokenizer.get_vocab():
        raise draft.refusal("a draft model needs the same tokenizer as the model")
    family = FAMILIES[config.family]
    draft_load_config = LoadConfig(draft, load_config.precision)
    decoder = family(config, draft_load_config, [kernels_for(config)], pictures=None, candidate_ids=[])
    return SmallerModel(decoder, target.config.vocab_size)


def _draft_files(draft: Checkpoint) -> list[Path]:
    """Return the files that hold the weights of draft heads or of an EAGLE-3 layer."""
    if draft.folder.is_file():
        return [draft.folder]
    for name in _WEIGHT_FILES:
        path = draft.path_of(name)
        if path is None:
            continue
        prefers_safetensors = path.suffix == ".bin" and draft.path_of("model.safetensors")
        if not prefers_safetensors:
            return [path]
    return list(draft.weight_files())
