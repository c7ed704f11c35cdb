"""Queries of every kind that --engine vllm takes, and what it means to agree with our own engine on them."""

import json

import pytest

from batchrun.core.requests import Answer, Query
from batchrun.core.settings.table import Settings
from tests.support.engines import ask, mixed_queries
from tests.support.models import prose

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 25]}, "ok": {"type": "boolean"}}, "required": ["n", "ok"]}
_EXACT = ("text", "token_ids", "finish_reason", "choice", "labels", "top_is_letter", "reasoning", "generated_tokens")
_CLOSE = ("probabilities", "mass", "scores", "logprobs", "agreement")


def every_kind():
    def decide(choices=("river", "river harbour", "the lease is signed"), kind=None, words=90, **settings):
        about = {"document": prose(7, words), "question": prose(8, 6), "question_type": kind}
        return Query(Settings(**settings), choices=list(choices), **about)

    writing = [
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
    return [
        *mixed_queries(),
        *(ask(prose(seed, 7), max_tokens=24, **each) for seed, each in enumerate(writing)),
        *(decide(scoring=way) for way in ("letter", "name", "text", "text")),
        decide([prose(1, 70), prose(2, 50)], scoring="text"),
        decide([prose(1, 70), prose(3, 50)], scoring="text"),  # The first option's tokens are in the cache by now.
        decide(rotations=3),
        decide(kind="multi_label"),
        decide(reason=6),
        decide(reason=4, scoring="name"),
        decide(long="chunks", chunk_tokens=200, overlap=8, words=300),
        ask(prose(3, 9), max_tokens=6, logprobs=2),
    ]


def assert_agree(found, expected):
    for at, (answer, own) in enumerate(zip(found, expected, strict=True)):
        assert isinstance(answer, Answer), (at, answer)
        assert [getattr(answer, x) for x in _EXACT] == [getattr(own, x) for x in _EXACT], at
        for name in _CLOSE:
            assert getattr(answer, name) == pytest.approx(getattr(own, name), abs=1e-3), (at, name)
        for theirs, ours in zip(answer.top_logprobs or [], own.top_logprobs or [], strict=True):
            assert theirs == [each | {"logprob": pytest.approx(each["logprob"], abs=1e-3)} for each in ours], at
