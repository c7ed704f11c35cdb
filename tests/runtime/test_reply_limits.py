"""How long a reply may be when no max_tokens is given, and what becomes of a constrained one that is cut or stopped."""

import hashlib
import json

import pytest

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Image, Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.engines.vllm.engine import VllmEngine
from batchrun.runtime.kinds import render
from tests.runtime.engines.test_adapter import StandIn
from tests.support.chats import steering
from tests.support.engines import answer_all, ask, engine_of, load_config_of, renderer_of
from tests.support.models import prose, save_image


@pytest.fixture(scope="module")
def engine(tiny_model):
    return engine_of(tiny_model, cache_bytes=60_000)


def steered(engine, script, query):
    with steering(engine.renderer.control.tokenize(script)[0]):
        return answer_all(engine, [query])[0]


def test_the_limit_is_4096_or_the_room_that_is_left(smol):
    renderer = renderer_of(smol)

    def limit(length, **settings):
        return render(renderer, Query(Settings(**settings), prompt_token_ids=[5] * length))[0].max_tokens

    assert [limit(10), limit(8000), limit(8191), limit(10, max_tokens="all")] == [4096, 192, 1, 8182]
    assert limit(9000, window=100) == 4096
    with pytest.raises(RowError, match="8192 tokens and a reply exceed the maximum length of 8192; shorten the text"):
        limit(8192)


def test_pictures_take_their_room_first(vision_model, tmp_path):
    path = save_image(tmp_path / "a.png", 0)
    picture = Image(0, hashlib.sha256(path.read_bytes()).hexdigest(), path=str(path))
    query = Query(Settings(), document="the", question="the", images=(picture,))
    (prompt,) = render(renderer_of(vision_model, max_length=200), query)
    assert prompt.pictures and len(prompt.token_ids) + prompt.max_tokens == 200


def test_chunks_leave_room_for_a_reply(tiny_model):
    renderer = renderer_of(tiny_model)
    query = Query(Settings(long="chunks"), document=prose(0, 2000), question="the")
    limits = [prompt.max_tokens for prompt in render(renderer, query)]
    assert len(limits) > 2 and 256 <= min(limits) < 400

    small_chunks = render(renderer, query.with_settings(chunk_tokens=256))
    assert 128 < max(len(prompt.token_ids) for prompt in small_chunks) <= 256

    long_question = Query(Settings(long="head"), document=prose(0, 2000), question="the " * 800)
    assert render(renderer, long_question)[0].max_tokens > 50


@pytest.mark.parametrize("settings", [{}, {"guidance": 1.1}, {"n": 3}])
def test_a_reply_needs_only_the_cache_that_it_uses(engine, settings):
    assert engine.scheduler.cache.slots.capacity < 200
    assert steered(engine, "the rent<|im_end|>", ask("the", **settings)).text == "the rent"


def test_a_reply_that_outgrows_the_cache_is_an_error_on_either_engine(engine, tiny_model):
    on_vllm = VllmEngine(load_config_of(tiny_model, engine="vllm"), StandIn(tiny_model))
    on_vllm.backend.max_length = 30
    for error in (answer_all(runner, [ask("the", ignore_eos=True)])[0] for runner in (engine, on_vllm)):
        assert error.code == ErrorCode.CACHE_TOO_SMALL and "--cache-size" in error.problem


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
    assert error.code == ErrorCode.CONSTRAINT_FAILED and "raise max_tokens" in error.problem


def test_a_stop_string_never_breaks_a_constraint(engine):
    query = ask("the", json_schema='{"type":"object"}', stop=("}", "rent"))
    assert json.loads(steered(engine, '{"a":{"b":"the rent"}}<|im_end|>', query).text) == {"a": {"b": "the rent"}}
