"""Tests that answers stay the same when the KV cache is too small to hold all generations at once.

When the cache is full, the scheduler preempts a sequence, the "victim", and computes it again later. An engine that
"runs ahead" launches a step before it has received the previous step's tokens. A "slot" is the space for one token in
the KV cache.
"""

import math

import pytest

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.job import Job
from batchrun.runtime.scheduling import scheduler
from batchrun.training.fitting import write_kv_statistics
from tests.support.command import write_jsonl
from tests.support.engines import Reference, answer_all, ask, assert_matches_transformers, engine_of
from tests.support.models import prose, save_model

SLOT_BYTES = 512  # The size of one slot for the tiny test model.

GREEDY = {}
SAMPLED = {"temperature": 1.1, "top_p": 0.9, "n": 2}
CONSTRAINED = {"temperature": 1.0, "regex": "[a-f ]{30,60}"}
GUIDED = {"temperature": 0.8, "guidance": 1.5}
PENALISED = {"repetition_penalty": 1.4, "no_repeat_ngram": 2, "logprobs": 2}
WITH_STOPS = {"temperature": 1.0, "stop": ("ea", "t w")}
ALL_SETTINGS = [GREEDY, SAMPLED, CONSTRAINED, GUIDED, PENALISED, WITH_STOPS]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Make generations reserve only a few slots at a time, so that even short ones can run out while decoding."""
    monkeypatch.setattr(scheduler, "_MIN_RESERVED_SLOTS", 3)


def queries_with(settings_list):
    """Return two queries for each dict of settings, all about one document."""
    document = prose(0, 6)
    return [
        Query(Settings(max_tokens=36, **settings), document=document, question=prose(number, 2))
        for number, settings in enumerate(settings_list * 2)
    ]


def record_victims(engine):
    """Patch the engine to record the query of each preempted sequence in the returned list."""
    victims = []
    preempt = engine.scheduler.preempt

    def recording_preempt(warn):
        def record_and_warn(sequence):
            branch = sequence.task  # A branch is one of a request's sequences, and its own `task` is that request.
            victims.append(branch.task.query)
            warn(sequence)

        preempt(record_and_warn)

    engine.scheduler.preempt = recording_preempt
    return victims


def assert_same_answer(answer, expected):
    for name in ("token_ids", "text", "finish_reason", "prompt_tokens", "executed_layers"):
        assert getattr(answer, name) == getattr(expected, name)
    samples = [sample["token_ids"] for sample in answer.samples or []]
    expected_samples = [sample["token_ids"] for sample in expected.samples or []]
    assert samples == expected_samples
    assert (answer.logprobs or []) == pytest.approx(expected.logprobs or [], abs=1e-4)


def assert_preemption_changes_nothing(model, queries, monkeypatch, *, num_slots, runs_ahead, **options):
    """Check that a KV cache of `num_slots` gives the same answers as a large one, and preempts every kind of query."""
    # Pruning changes the answers, so the baseline needs those options too.
    pruning_options = {name: value for name, value in options.items() if "kv_" in name}
    expected_answers = answer_all(engine_of(model, **pruning_options), queries)

    engine = engine_of(model, **options)
    engine.runs_ahead = runs_ahead and engine.network.can_run_ahead
    cache = engine.scheduler.cache
    cache.slots.__init__(num_slots)  # Reset the allocator with fewer slots.
    # Leave no slots free for running sequences to grow into, so that the scheduler admits too many.
    monkeypatch.setattr(engine.scheduler, "_expected_growth", lambda: 0)
    # Remove the time limit on tokenising between steps, so that the choice of victims does not depend on timing.
    monkeypatch.setattr("batchrun.runtime.engine._STEP_SECONDS", math.inf)
    victims = record_victims(engine)

    for answer, expected in zip(answer_all(engine, queries), expected_answers, strict=True):
        assert_same_answer(answer, expected)
    assert {query.settings for query in victims} == {query.settings for query in queries}
    assert cache.slots.num_free == num_slots
    assert cache.states.num_free == cache.states.capacity


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("variant", ["dense", "ngram", "draft", "general"])
def test_sampling_constraints_guidance_and_speculation(tiny_model, tmp_path, variant, runs_ahead, monkeypatch):
    # "ngram" and "draft" use speculative decoding. "general" is a model that runs with transformers' modules.
    model = save_model(tmp_path, "gpt2") if variant == "general" else tiny_model
    options = {}
    if variant in ("ngram", "draft"):
        options = {"speculate": variant, "draft_tokens": 4}
    if variant == "draft":
        options["draft"] = str(tiny_model)
    queries = queries_with(ALL_SETTINGS)
    assert_preemption_changes_nothing(model, queries, monkeypatch, num_slots=230, runs_ahead=runs_ahead, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("model_fixture", ["tiny_model", "hybrid_model"])
def test_on_a_gpu(request, model_fixture, monkeypatch):
    model = request.getfixturevalue(model_fixture)
    queries = queries_with(ALL_SETTINGS)
    assert_preemption_changes_nothing(model, queries, monkeypatch, num_slots=230, runs_ahead=True, device="cuda:0")


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_hybrid_with_an_early_exit(hybrid_model, runs_ahead, monkeypatch):
    low_effort = {"effort": "low"}
    auto_effort = {"effort": "auto", "escalate_below": 0.06, "temperature": 1.0}
    queries = queries_with([SAMPLED, CONSTRAINED, GUIDED, low_effort, auto_effort])
    assert_preemption_changes_nothing(hybrid_model, queries, monkeypatch, num_slots=260, runs_ahead=runs_ahead)


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_pruning(tiny_model, tmp_path, runs_ahead, monkeypatch):
    manifest = write_jsonl(tmp_path / "sample.jsonl", [{"id": 1, "prompt": prose(0, 40)}])
    statistics = tmp_path / "stats.pt"
    write_kv_statistics(Job((manifest,), str(tiny_model), precision="fp32"), statistics, most_tokens=1000)
    pruning = {"kv_stats": statistics, "kv_budget": 50, "kv_window": 5}
    queries = queries_with([GREEDY, SAMPLED, CONSTRAINED, GUIDED])
    assert_preemption_changes_nothing(tiny_model, queries, monkeypatch, num_slots=170, runs_ahead=runs_ahead, **pruning)

    # Check that the budget is small enough for pruning to change the output.
    (pruned,) = answer_all(engine_of(tiny_model, **pruning), queries[:1])
    (unpruned,) = answer_all(engine_of(tiny_model), queries[:1])
    assert pruned.token_ids != unpruned.token_ids


def test_requests_that_each_fill_the_cache_all_finish(tiny_model, capsys):
    # Each request needs all 40 slots: 10 for its prompt, and 30 for its generated tokens except the last.
    queries = [Query(Settings(max_tokens=31), prompt_token_ids=[7] * 9 + [token]) for token in range(10, 15)]
    engine = engine_of(tiny_model, cache_bytes=40 * SLOT_BYTES)
    answers = assert_matches_transformers(engine, Reference(tiny_model), queries)
    assert max(answer.generated_tokens for answer in answers) == 31
    assert engine.scheduler.num_preemptions > 1
    assert capsys.readouterr().out.count("the cache is full") == 1


def test_max_tokens_above_the_cache_size_fails_only_a_generation_that_outgrows_the_cache(tiny_model):
    (reference,) = answer_all(engine_of(tiny_model), [ask("the", max_tokens=9)])
    queries = [
        ask("the", max_tokens=900, ignore_eos=True),
        ask("the", max_tokens=900, stop_token_ids=(reference.token_ids[-1],)),
    ]
    endless, short = answer_all(engine_of(tiny_model, cache_bytes=40 * SLOT_BYTES), queries)
    assert endless.code == "cache_too_small"
    assert "--cache-size of at least 1MB" in endless.problem
    assert short.finish_reason == "stop"
    assert short.token_ids == reference.token_ids[: len(short.token_ids)]
