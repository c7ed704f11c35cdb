"""Tests that feeding the tokens which a schema forces, several in one step, changes no answer.

Asking for log-probabilities makes an engine sample every token from its own logits, which is the reference.
"""

import json

import pytest

from batchrun.core.requests import Answer
from tests.support.engines import answer_all, ask, engine_of
from tests.support.models import prose, save_model

PROPERTIES = {
    "the name of the tenant": {"type": "string", "maxLength": 5},
    "whether the rent is paid": {"type": "boolean"},
    "kind": {"enum": ["a flat in the town", "a house by the sea", "naïve"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}


def queries_with(**settings):
    constraints = [{"json_schema": json.dumps(SCHEMA)}, {"regex": "The rent is [0-9]{2} (pounds a week|a month)\\."}]
    decodings = [{}, {"temperature": 1.0}, {"temperature": 1.0, "repetition_penalty": 1.3}, {"max_tokens": 7}]
    return [
        ask(prose(seed, 3 + seed), **({"max_tokens": 200} | constraint | decoding | settings))
        for seed in range(2)
        for constraint in constraints
        for decoding in decodings
    ]


def outcomes_and_steps(engine, queries):
    """Return each query's tokens or its error, and the number of forward passes that the engine made."""
    steps = []
    forward = engine.network.forward
    engine.network.forward = lambda step, cache: steps.append(step) or forward(step, cache)
    outcomes = answer_all(engine, queries)
    engine.network.forward = forward
    return [outcome.token_ids if isinstance(outcome, Answer) else str(outcome) for outcome in outcomes], len(steps)


@pytest.mark.parametrize(
    ("model_options", "engine_options"),
    [
        ({"tokenizer": "bytes"}, {}),
        ({"tokenizer": "pieces"}, {}),
        ({}, {"speculate": "ngram", "draft_tokens": 3}),
        ({}, {"step_tokens": 16}),
        ({"family": "qwen3_5_text"}, {}),
    ],
)
def test_forced_tokens_take_fewer_steps_and_change_no_answer(model_options, engine_options, tmp_path):
    engine = engine_of(save_model(tmp_path, **model_options), **engine_options)
    expected, num_plain_steps = outcomes_and_steps(engine, queries_with(logprobs=0))
    outcomes, num_steps = outcomes_and_steps(engine, queries_with())
    assert outcomes == expected
    assert sum(isinstance(outcome, list) for outcome in outcomes) == 12  # The others are cut at 7 tokens.
    assert num_steps < num_plain_steps


def test_a_generation_that_is_preempted_among_forced_tokens_gives_the_same_answer(tiny_model):
    long_pattern = "([a-z] the rent is due in the town){30}"
    queries = [ask(prose(seed, 3), regex=long_pattern, max_tokens=900, temperature=1.0) for seed in range(6)]
    roomy = engine_of(tiny_model)
    expected = answer_all(roomy, [query.with_settings(logprobs=0) for query in queries])
    tight = engine_of(tiny_model, cache_bytes=950 * roomy.network.slot_bytes)
    answers = answer_all(tight, queries)
    assert tight.scheduler.num_preemptions
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
