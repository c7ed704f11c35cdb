"""A cache that is too small for all generations changes no answer."""

import math

import pytest

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.job import Job
from batchrun.runtime.scheduling import scheduler
from batchrun.training.fitting import write_kv_statistics
from tests.support.command import write_jsonl
from tests.support.engines import Stock, answer_all, ask, assert_matches_stock, engine_of
from tests.support.models import prose, save_model

SLOT_BYTES = 512  # Of the tiny model.
CONTROLS = [
    {},
    {"temperature": 1.1, "top_p": 0.9, "n": 2},
    {"temperature": 1.0, "regex": "[a-f ]{30,60}"},
    {"temperature": 0.8, "guidance": 1.5},
    {"repetition_penalty": 1.4, "no_repeat_ngram": 2, "logprobs": 2},
    {"temperature": 1.0, "stop": ("ea", "t w")},
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(scheduler, "_LEAST_CHUNK", 3)


def queries_with(controls, **common):
    document = prose(0, 6)
    return [
        Query(Settings(max_tokens=36, **common | each), document=document, question=prose(number, 2))
        for number, each in enumerate(controls * 2)
    ]


def assert_unchanged(model, queries, slots, runs_ahead, monkeypatch, **options):
    """The cache is shrunk until `slots` are left, and every kind of query must have been preempted."""
    expected = answer_all(engine_of(model, **{name: x for name, x in options.items() if "kv_" in name}), queries)
    engine, victims = engine_of(model, **options), []
    cache = engine.scheduler.cache
    cache.slots.__init__(slots)
    monkeypatch.setattr(engine.scheduler, "_expected_growth", lambda: 0)
    preempt = engine.scheduler.preempt
    engine.scheduler.preempt = lambda warn: preempt(lambda path: victims.append(path.task.task.query) or warn(path))
    engine.runs_ahead = runs_ahead and engine.network.can_run_ahead
    monkeypatch.setattr("batchrun.runtime.engine._STEP_SECONDS", math.inf)  # So that the clock picks no victim.
    for answer, reference in zip(answer_all(engine, queries), expected, strict=True):
        for name in ("token_ids", "text", "finish_reason", "prompt_tokens", "executed_layers"):
            assert getattr(answer, name) == getattr(reference, name)
        assert [x["token_ids"] for x in answer.samples or []] == [x["token_ids"] for x in reference.samples or []]
        assert (answer.logprobs or []) == pytest.approx(reference.logprobs or [], abs=1e-4)
    assert {query.settings for query in victims} == {query.settings for query in queries}
    assert cache.slots.num_free == slots and cache.states.num_free == cache.states.capacity


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("variant", ["dense", "ngram", "draft", "general"])
def test_streams_constraints_guidance_and_drafts(tiny_model, tmp_path, variant, runs_ahead, monkeypatch):
    model = save_model(tmp_path, "gpt2") if variant == "general" else tiny_model
    options = {"speculate": variant, "draft_tokens": 4} if variant in ("ngram", "draft") else {}
    if variant == "draft":
        options["draft"] = str(tiny_model)
    assert_unchanged(model, queries_with(CONTROLS), 230, runs_ahead, monkeypatch, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
def test_on_a_gpu(request, model, monkeypatch):
    assert_unchanged(request.getfixturevalue(model), queries_with(CONTROLS), 230, True, monkeypatch, device="cuda:0")


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_hybrid_with_an_early_exit(hybrid_model, runs_ahead, monkeypatch):
    efforts = [{"effort": "low"}, {"effort": "auto", "escalate_below": 0.06, "temperature": 1.0}]
    assert_unchanged(hybrid_model, queries_with(CONTROLS[1:4] + efforts), 260, runs_ahead, monkeypatch)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_pruning(tiny_model, tmp_path, runs_ahead, monkeypatch):
    manifest = write_jsonl(tmp_path / "sample.jsonl", [{"id": 1, "prompt": prose(0, 40)}])
    write_kv_statistics(Job((manifest,), str(tiny_model), precision="fp32"), tmp_path / "stats.pt", 1000)
    queries, options = queries_with(CONTROLS[:4]), {"kv_stats": tmp_path / "stats.pt", "kv_budget": 50, "kv_window": 5}
    assert_unchanged(tiny_model, queries, 170, runs_ahead, monkeypatch, **options)
    pruned, whole = (answer_all(engine_of(tiny_model, **each), queries[:1])[0] for each in (options, {}))
    assert pruned.token_ids != whole.token_ids


def test_requests_that_each_fill_the_cache_all_finish(tiny_model, capsys):
    queries = [Query(Settings(max_tokens=31), prompt_token_ids=[7] * 9 + [number]) for number in range(10, 15)]
    engine = engine_of(tiny_model, cache_bytes=40 * SLOT_BYTES)
    assert max(each.generated_tokens for each in assert_matches_stock(engine, Stock(tiny_model), queries)) == 31
    assert capsys.readouterr().out.count("the cache is full") == 1 < engine.scheduler.num_preemptions


def test_a_limit_beyond_the_cache_fails_only_a_generation_that_outgrows_it(tiny_model):
    (whole,) = answer_all(engine_of(tiny_model), [ask("the", max_tokens=9)])
    queries = [
        ask("the", max_tokens=900, **x) for x in ({"ignore_eos": True}, {"stop_token_ids": (whole.token_ids[-1],)})
    ]
    endless, short = answer_all(engine_of(tiny_model, cache_bytes=40 * SLOT_BYTES), queries)
    assert endless.code == "cache_too_small" and "--cache-size of at least 1MB" in endless.problem
    assert short.finish_reason == "stop" and short.token_ids == whole.token_ids[: len(short.token_ids)]
