"""Determines which features a model supports, from its config class and the types of its layers.

A layer's "mixer" is the part that mixes information between tokens: attention, or a recurrent layer.
"""

from typing import TypeGuard

from batchrun.runtime.config import ATTENTION, DecoderConfig, Feature, ModelConfig
from batchrun.runtime.models.mixers import MIXERS, State

# These features rewind a sequence to an earlier token. A recurrent layer cannot, since it keeps only its latest state.
_NOT_WITH_RECURRENT_LAYERS = {Feature.DRAFT_MODEL, Feature.DRAFT_HEAD_TRAINING}


def has_recurrent_layers(config: ModelConfig) -> bool:
    return any(MIXERS[name].state is State.RECURRENT for name in config.mixer_names)


def features_of(config: ModelConfig) -> frozenset[Feature]:
    """Return everything that a model supports."""
    features = config.features
    if has_recurrent_layers(config):
        features -= _NOT_WITH_RECURRENT_LAYERS
    if config.mixer_names != {ATTENTION}:  # Pruning scores every layer's keys, so all layers must use attention.
        features -= {Feature.KV_PRUNING}
    if isinstance(config, DecoderConfig) and config.shared_kv:
        features -= {Feature.SEVERAL_DEVICES}  # The last layers read an earlier one's cache, so they need its device.
    if isinstance(config, DecoderConfig) and config.layer_input_size:
        features -= {Feature.EARLY_EXIT}  # The layers after an exit get the residual stream alone.
    return features


def supports(config: ModelConfig, feature: Feature) -> TypeGuard[DecoderConfig]:
    """Return whether a model supports a feature. Only a DecoderConfig supports any, so this also narrows the type."""
    return feature in features_of(config)
