"""Queries of every kind that --engine vllm supports, and a check that its answers match those of batchrun's engine.

A query with choices is a "decision", and any other query is a "generation".
"""

import json

import pytest

from batchrun.core.requests import Answer, Query
from batchrun.core.settings.table import Settings
from tests.support.engines import ask, mixed_queries
from tests.support.models import prose

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 25]}, "ok": {"type": "boolean"}}, "required": ["n", "ok"]}
_EXACT_COLUMNS = (
    "text",
    "token_ids",
    "finish_reason",
    "choice",
    "labels",
    "top_is_letter",
    "reasoning",
    "generated_tokens",
)
_CLOSE_COLUMNS = ("probabilities", "mass", "scores", "logprobs", "agreement")
_TOLERANCE = 1e-3

_GENERATION_SETTINGS = [
    {"logprobs": 3},
    {"logprobs": 0, "n": 2},
    {"stop": ("e", " t")},
    {"ignore_eos": True, "stop_token_ids": tuple(range(260, 360))},
    {"repetition_penalty": 1.8, "presence_penalty": 0.6, "frequency_penalty": 0.9},
    {"logit_bias": ((300, 9.0), (301, -5.0))},
    {"temperature": 0.8, "top_k": 1},
    {"regex": r"(yes|no)/[0-9]{2}\né"},
    {"json_schema": json.dumps(SCHEMA | {"additionalProperties": False})},
]


def _decision(choices=("river", "river harbour", "the lease is signed"), kind=None, words=90, **settings):
    return Query(
        Settings(**settings), document=prose(7, words), question=prose(8, 6), choices=list(choices), question_type=kind
    )


def every_kind():
    """Return generations and decisions that between them take every path through the vLLM engine."""
    generations = [ask(prose(seed, 7), max_tokens=24, **settings) for seed, settings in enumerate(_GENERATION_SETTINGS)]
    decisions = [
        _decision(scoring="letter"),
        _decision(scoring="name"),
        _decision(scoring="text"),
        _decision(scoring="text"),  # The same query again, so that its prompt can come from the prefix cache.
        _decision([prose(1, 70), prose(2, 50)], scoring="text"),
        _decision([prose(1, 70), prose(3, 50)], scoring="text"),  # The first option's tokens are cached by this time.
        _decision(rotations=3),
        _decision(kind="multi_label"),
        _decision(reason=6),
        _decision(reason=4, scoring="name"),
        _decision(long="chunks", chunk_tokens=200, overlap=8, words=300),
    ]
    # This needs the top tokens' log-probabilities, whereas the decisions need those of specific tokens. vLLM cannot
    # return both kinds in one batch, so this query has to wait for the decisions.
    late_generation = ask(prose(3, 9), max_tokens=6, logprobs=2)
    return [*mixed_queries(), *generations, *decisions, late_generation]


def assert_agree(answers, expected_answers):
    """Assert that two engines gave the same answers, with numbers that differ only by rounding."""
    for index, (answer, expected) in enumerate(zip(answers, expected_answers, strict=True)):
        assert isinstance(answer, Answer), (index, answer)
        for name in _EXACT_COLUMNS:
            assert getattr(answer, name) == getattr(expected, name), (index, name)
        for name in _CLOSE_COLUMNS:
            assert getattr(answer, name) == pytest.approx(getattr(expected, name), abs=_TOLERANCE), (index, name)
        for top, expected_top in zip(answer.top_logprobs or [], expected.top_logprobs or [], strict=True):
            approximate_top = [
                entry | {"logprob": pytest.approx(entry["logprob"], abs=_TOLERANCE)} for entry in expected_top
            ]
            assert top == approximate_top, index
