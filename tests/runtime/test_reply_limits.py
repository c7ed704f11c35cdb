"""Tests the default limit on a reply's length, and constrained replies that reach max_tokens or a stop string.

`steered(engine, script, query)` runs a query while making the model write the text `script`. The tiny test model has a
context of 1024 tokens.
"""

import hashlib
import json

import pytest

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Image, Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.chats import steered
from tests.support.engines import answer_all, ask, engine_of, renderer_of
from tests.support.models import prose, save_image
from tests.support.vllm_stand_in import engine_on_stand_in


@pytest.fixture(scope="module")
def engine(tiny_model):
    return engine_of(tiny_model, cache_bytes=60_000)


@pytest.fixture(scope="module")
def smol_renderer(smol):
    """Return the prompt renderer of SmolLM2, whose context is 8192 tokens."""
    return renderer_of(smol)


@pytest.fixture(scope="module")
def tiny_renderer(tiny_model):
    return renderer_of(tiny_model)


@pytest.mark.parametrize(
    ("prompt_length", "settings", "limit"),
    [(10, {}, 4096), (8000, {}, 192), (8191, {}, 1), (10, {"max_tokens": "all"}, 8182), (9000, {"window": 100}, 4096)],
)
def test_the_limit_is_4096_or_the_room_that_is_left(smol_renderer, prompt_length, settings, limit):
    (prompt,) = render(smol_renderer, Query(Settings(**settings), prompt_token_ids=[5] * prompt_length))
    assert prompt.max_tokens == limit


def test_a_prompt_that_leaves_no_room_for_a_reply_is_an_error(smol_renderer):
    with pytest.raises(RowError, match="8192 tokens and a reply exceed the maximum length of 8192; shorten the text"):
        render(smol_renderer, Query(Settings(), prompt_token_ids=[5] * 8192))


def test_image_tokens_reduce_the_room_for_a_reply(vision_model, tmp_path):
    path = save_image(tmp_path / "a.png", 0)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    picture = Image(at=0, sha256=digest, path=str(path))
    query = Query(Settings(), document="the", question="the", images=(picture,))
    (prompt,) = render(renderer_of(vision_model, max_length=200), query)
    assert prompt.pictures
    assert len(prompt.token_ids) + prompt.max_tokens == 200


def test_chunks_leave_room_for_a_reply(tiny_renderer):
    query = Query(Settings(long="chunks"), document=prose(0, 2000), question="the")
    limits = [prompt.max_tokens for prompt in render(tiny_renderer, query)]
    assert len(limits) > 2
    assert 256 <= min(limits) < 400  # Each chunk leaves at least a quarter of the context for the reply.


def test_the_room_for_a_reply_is_not_taken_from_an_explicit_chunk_size(tiny_renderer):
    query = Query(Settings(long="chunks", chunk_tokens=256), document=prose(0, 2000), question="the")
    lengths = [len(prompt.token_ids) for prompt in render(tiny_renderer, query)]
    assert 128 < max(lengths) <= 256


def test_a_long_question_on_a_cut_document_leaves_room_for_a_reply(tiny_renderer):
    query = Query(Settings(long="head"), document=prose(0, 2000), question="the " * 800)
    (prompt,) = render(tiny_renderer, query)
    assert prompt.max_tokens > 50


@pytest.mark.parametrize("settings", [{}, {"guidance": 1.1}, {"n": 3}])
def test_a_reply_needs_only_the_cache_that_it_uses(engine, settings):
    assert engine.scheduler.cache.slots.capacity < 200  # The cache holds far fewer tokens than the default limit.
    assert steered(engine, "the rent<|im_end|>", ask("the", **settings)).text == "the rent"


def test_a_reply_that_outgrows_the_cache_is_an_error_on_either_engine(engine, tiny_model):
    vllm_engine = engine_on_stand_in(tiny_model)  # This is batchrun's vLLM engine, with a fake in place of vLLM itself.
    vllm_engine.backend.max_length = 30
    for either_engine in (engine, vllm_engine):
        (error,) = answer_all(either_engine, [ask("the", ignore_eos=True)])
        assert error.code == ErrorCode.CACHE_TOO_SMALL
        assert "--cache-size" in error.problem


@pytest.mark.parametrize(
    ("constraint", "script"),
    [
        ({"json_schema": '{"type":"array"}'}, "[1,2,3,4]"),
        ({"json_schema": '{"type":"integer"}'}, "1234567"),
        ({"regex": "[0-9]{7}"}, "1234567"),
    ],
)
def test_a_constrained_answer_that_is_cut_is_an_error(engine, constraint, script):
    error = steered(engine, script, ask("the", max_tokens=3, **constraint))
    assert error.code == ErrorCode.CONSTRAINT_FAILED
    assert "raise max_tokens" in error.problem


def test_a_stop_string_never_breaks_a_constraint(engine):
    query = ask("the", json_schema='{"type":"object"}', stop=("}", "rent"))
    answer = steered(engine, '{"a":{"b":"the rent"}}<|im_end|>', query)
    assert json.loads(answer.text) == {"a": {"b": "the rent"}}
