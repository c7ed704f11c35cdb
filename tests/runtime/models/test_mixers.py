"""Tests that a new kind of layer needs only a subclass of `Mixer`, and a model family that names it.

A "mixer" is the part of a layer that mixes tokens, such as attention. A "tuned" family runs on batchrun's own network,
and the "general path" runs any other model on the modules of transformers. A "hybrid" model has both recurrent layers
and attention layers.
"""

import pytest
import torch

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.runtime.config import Feature
from batchrun.runtime.models.config import general_config, read_config
from batchrun.runtime.models.families import FAMILIES
from batchrun.runtime.models.features import features_of
from batchrun.runtime.models.mixers import MIXERS, Mixer, State
from tests.support.engines import answer_all, engine_of, mixed_queries


def config_of(model):
    return read_config(find_checkpoint(str(model), revision=None))


def test_each_layer_names_its_mixer(hybrid_model):
    config = config_of(hybrid_model)
    assert [config.mixer_of(layer) for layer in range(4)] == ["gated_delta", "attention"] * 2


def test_a_dense_model_of_a_tuned_family_supports_every_feature(tiny_model):
    assert features_of(config_of(tiny_model)) == set(Feature)


def test_recurrent_layers_rule_out_features_that_need_the_state_of_earlier_tokens(hybrid_model):
    missing = set(Feature) - features_of(config_of(hybrid_model))
    assert missing == {Feature.DRAFT_MODEL, Feature.DRAFT_HEAD_TRAINING, Feature.KV_PRUNING}


def test_the_general_path_supports_no_feature(tiny_model):
    assert not features_of(general_config(config_of(tiny_model).hf_config))


@pytest.fixture
def running_sum_mixer():
    """Define a new recurrent mixer, a decaying running sum. Defining it registers it in MIXERS, until the test ends."""

    class RunningSum(Mixer):
        name = "running_sum"
        state = State.RECURRENT

        def __init__(self, source, input_size):
            # Ignore the weights of the mixer that this one replaces. Unused weights would get the model refused.
            source.weights.skip(f"{source.prefix}.linear_attn.")
            self.output = lambda mixed, adapted: mixed  # There is no output projection.
            self.state_bytes = 4 * input_size  # The state is one fp32 vector.
            self._size = input_size

        @staticmethod
        def plan(config, kernels, step, layers):
            return step.spans.tolist()

        def new_cache(self, num_slots, num_states):
            return [torch.empty(num_states, self._size)]

        def __call__(self, hidden, cache, tables):
            (states,) = cache
            earlier_states = states.clone()
            sums = torch.empty_like(hidden)
            spans = tables.plans[self.name]
            # A span is a range of tokens from one sequence. It continues from its parent span, or else from the stored
            # state `source`, and stores its final state at `target`. Each of the three is negative if there is none.
            for row_start, row_end, source, target, parent in spans:
                total = torch.zeros(self._size)
                if parent >= 0:
                    _, parent_end, *_ = spans[parent]
                    total = sums[parent_end - 1]
                elif source >= 0:
                    total = earlier_states[source]
                for row in range(row_start, row_end):
                    total = 0.9 * total + hidden[row]
                    sums[row] = total
                if target >= 0:
                    states[target] = total
            return sums

    yield RunningSum
    del MIXERS[RunningSum.name]


def test_a_new_recurrent_mixer_gives_the_same_answers_with_shared_prefixes(
    hybrid_model, running_sum_mixer, monkeypatch
):
    family = FAMILIES[config_of(hybrid_model).family]
    monkeypatch.setattr(family, "mixers", {"linear_attention": running_sum_mixer.name})
    queries = mixed_queries(documents=1, words=30)
    engine = engine_of(hybrid_model, step_tokens=25)

    shared = answer_all(engine, queries)
    # With execution="full", each prompt is computed whole, without sharing prefixes.
    unshared = answer_all(engine_of(hybrid_model, execution="full"), queries)

    assert isinstance(engine.network.layers[0].mixer, running_sum_mixer)
    assert any(answer.reused_tokens for answer in shared)
    for answer, expected in zip(shared, unshared, strict=True):
        assert answer.token_ids == expected.token_ids
        assert answer.logits == pytest.approx(expected.logits, abs=1e-4)
