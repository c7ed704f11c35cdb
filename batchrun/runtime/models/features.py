"""Answers whether a model supports a feature, from what its config declares and what its mixers keep."""

from typing import TypeGuard

from batchrun.runtime.config import ATTENTION, DecoderConfig, Feature, ModelConfig
from batchrun.runtime.models.mixers import MIXERS, State

# These return to earlier tokens of a sequence, which a recurrent state has overwritten.
_NOT_WITH_RECURRENT_LAYERS = {Feature.DRAFT_MODEL, Feature.DRAFT_HEAD_TRAINING}


def has_recurrent_layers(config: ModelConfig) -> bool:
    return any(MIXERS[name].state is State.RECURRENT for name in config.mixer_names)


def features_of(config: ModelConfig) -> frozenset[Feature]:
    """Return everything that a model supports."""
    features = config.features
    if has_recurrent_layers(config):
        features -= _NOT_WITH_RECURRENT_LAYERS
    if config.mixer_names != {ATTENTION}:  # Pruning scores the keys of every layer.
        features -= {Feature.KV_PRUNING}
    return features


def supports(config: ModelConfig, feature: Feature) -> TypeGuard[DecoderConfig]:
    """Return whether a model has a feature. If so, the caller may read the fields of a DecoderConfig."""
    return feature in features_of(config)
