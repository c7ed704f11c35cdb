"""Tests that results are bit-for-bit identical, however requests are batched and a job is sharded or interrupted.

This is guaranteed only for the native (C++) CPU kernels.
"""

import random
import signal
from functools import cache
from itertools import product

import msgspec
import pytest
import torch
from safetensors.torch import save_file

from batchrun.checkpoints.adapter_files import find_adapter
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kernels import native
from batchrun.runtime.scheduling import scheduler
from benchmarks.measure import records_of
from tests.runtime.test_accuracy import FAMILIES
from tests.support.cases import slow_after
from tests.support.command import JobFolder, wait_until
from tests.support.engines import answer_all, ask, engine_of, mixed_queries
from tests.support.models import EXPERTS, SHARED_EXPERT, prose, save_model

pytestmark = pytest.mark.skipif(not native.supported_variants(), reason="the promise is for the native kernels")

# These fields say how and when a row was computed, so they may differ between runs.
RUN_DEPENDENT = {"reused_tokens", "created_at", "drafted_tokens", "accepted_tokens", "forward_passes", "execution"}
NUM_MIXED_QUERIES = 13  # The number of queries that `mixed_queries` returns.
PRECISIONS = ["fp32", "bf16", "int8-dynamic"]
MODELS = {
    "dense": ("llama", {}),
    "hybrid": ("qwen3_5_text", {}),
    "experts": ("qwen3_moe", EXPERTS),
    "hybrid with a shared expert": ("qwen3_5_moe_text", SHARED_EXPERT),
    "windows and caps": ("gemma2", {"head_dim": 24, "sliding_window": 70}),
}
for _name in ("gemma4-small", "gemma4-large", "gpt-oss", "olmo2", "granite4", "phi4-longrope"):
    _options = dict(FAMILIES[_name])
    MODELS[_name] = (_options.pop("family"), _options)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return a function that gives the folder of one of MODELS, and saves the model on first use."""

    @cache
    def model_named(name):
        family, options = MODELS[name]
        return save_model(tmp_path_factory.mktemp("m"), family, **options)

    return model_named


@pytest.fixture
def set_threads():
    """Yield a function that sets the number of threads, and restore the test suite's single thread afterwards."""
    yield torch.set_num_threads
    torch.set_num_threads(1)


def varied_queries():
    """Return queries of every kind. The first NUM_MIXED_QUERIES come from `mixed_queries`."""
    queries = mixed_queries(logprobs=2)
    sampling_settings = [
        {"temperature": 1.0, "top_p": 0.9, "n": 2},
        {"logprobs": 5},
        {"regex": "[a-f ]{20,40}"},
        {"guidance": 1.5},
    ]
    for index, settings in enumerate(sampling_settings):
        all_settings = {"max_tokens": 30, "logprobs": 0} | settings
        queries.append(ask(prose(100, 20 + 9 * index), **all_settings))
    for seed in range(4):
        queries.append(ask(prose(seed, 4), max_tokens=70, ignore_eos=True, logprobs=0))
    decision = {"document": prose(100, 90), "question": prose(1, 5), "choices": ["river", "river harbour", "the rent"]}
    for settings in ({"scoring": "text"}, {"scoring": "name"}, {"rotations": 3}):
        queries.append(Query(Settings(**settings), **decision))
    return queries


def without_run_dependent(row):
    return {name: value for name, value in row.items() if name not in RUN_DEPENDENT}


def comparable_values(answers):
    """Return each answer's fields, without those that say how it was computed."""
    return [without_run_dependent(msgspec.structs.asdict(answer)) for answer in answers]


def assert_same_however_run(model, precision, seed, set_threads, monkeypatch, **common):
    """Check that answers are identical with small steps, speculative decoding, no prefix sharing, and preemption.

    Each of those runs gets the queries in a random order. `common` has engine options for all the runs.
    """
    # Make generations reserve KV cache space only a few tokens at a time, so that short ones can be preempted.
    monkeypatch.setattr(scheduler, "_MIN_RESERVED_SLOTS", 3)
    rng = random.Random(seed)
    queries = varied_queries()
    expected = comparable_values(answer_all(engine_of(model, precision, **common), queries))

    def answer_in_random_order(engine):
        order = rng.sample(range(len(queries)), len(queries))
        return comparable_values(answer_all(engine, queries, order))

    variants = [
        {"step_tokens": rng.randrange(7, 40), "max_batch": rng.randrange(2, 7)},
        {"speculate": "ngram", "draft_tokens": 3, "step_tokens": rng.randrange(90, 300)},
        {"execution": "full"},
    ]
    for options in variants:
        set_threads(rng.randrange(1, 4) if "speculate" in options else 1)
        engine = engine_of(model, precision, **(common | options))
        assert answer_in_random_order(engine) == expected, options

    # Force preemption: the KV cache holds little more than the longest prompt, and the scheduler leaves no space for
    # running sequences to grow. Some later queries are left out because `prompt_tokens` sums their several prompts.
    engine = engine_of(model, precision, **common)
    longest_prompt = max(answer["prompt_tokens"] for answer in expected[:NUM_MIXED_QUERIES])
    engine.scheduler.cache.slots.__init__(longest_prompt + 40)  # Reset the allocator with a smaller capacity.
    monkeypatch.setattr(engine.scheduler, "_expected_growth", lambda: 0)
    assert answer_in_random_order(engine) == expected
    assert engine.scheduler.num_preemptions


QUICK_CASES = [("dense", "fp32"), ("hybrid", "bf16"), ("experts", "int8-dynamic"), ("gemma4-small", "bf16")]
SLOW_CASES = [case for case in product(MODELS, PRECISIONS) if case not in QUICK_CASES] + [("dense", "int8")]


@pytest.mark.parametrize(("name", "precision"), slow_after(len(QUICK_CASES), QUICK_CASES + SLOW_CASES))
def test_order_steps_threads_drafts_and_preemption_change_no_bit(models, name, precision, set_threads, monkeypatch):
    assert_same_however_run(models(name), precision, f"{name} {precision}", set_threads, monkeypatch)


@pytest.mark.slow
def test_the_way_of_running_changes_no_bit_with_an_adapter(models, tmp_path, set_threads, monkeypatch):
    lora_weights = {
        "model.layers.0.mlp.up_proj.lora_a": torch.randn(64, 5) / 9,
        "model.layers.0.mlp.up_proj.lora_b": torch.randn(5, 112) / 9,
    }
    save_file(lora_weights, tmp_path / "a.safetensors")
    adapter = find_adapter(tmp_path / "a.safetensors")
    assert_same_however_run(models("dense"), "bf16", 0, set_threads, monkeypatch, adapter=adapter, placement="question")


def assert_same_in_any_job(job, records, rng, flags, small_cache):
    """Compare an uninterrupted job with a shuffled one that is killed, then finished in two shards with other flags."""
    two_threads = {"OMP_NUM_THREADS": "2"}

    def stored_values():
        return {key: without_run_dependent(row) for key, row in job.rows().items()}

    job.write(records)
    job.run(*flags, env=two_threads)
    expected = stored_values()
    assert all(row["status"] == "ok" for row in expected.values())

    job.output = job.output.with_name("disturbed")
    job.write(rng.sample(records, len(records)))
    flags = [*flags, "--output", job.output]
    process = job.start(*flags, "--max-batch", 1, "--step-tokens", rng.randrange(5, 30))
    wait_until(job.plain_rows)  # Wait for the first rows to reach the output folder.
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert len(job.plain_rows()) < len(expected)

    job.run(*flags, "--shard", "0/2", "--workers", 2, "--max-batch", rng.randrange(3, 9), env=two_threads)
    job.run(*flags, "--shard", "1/2", "--cache-size", small_cache, env=two_threads)
    job.assert_complete(len(expected))
    assert stored_values() == expected


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["dense", "hybrid", "experts"])
def test_shards_workers_and_a_kill_change_no_bit(models, name, precision, tmp_path):
    questions = []
    for seed in range(5):
        questions.append({"id": seed, "question": prose(seed, 5), "choices": ["yes", "no", prose(seed, 2)]})
    records = [{"id": f"d{seed}", "document": prose(seed, 60 + 20 * seed), "questions": questions} for seed in range(6)]
    records += [
        {"id": seed, "prompt": prose(seed, 9), "max_tokens": 150, "temperature": seed % 2, "logprobs": 1}
        for seed in range(40)
    ]
    job = JobFolder(tmp_path, models(name))
    rng = random.Random(f"{name} {precision}")
    assert_same_in_any_job(job, records, rng, ["--precision", precision], small_cache="600KB")


@pytest.mark.large
@pytest.mark.parametrize("precision", PRECISIONS)
def test_shards_workers_and_a_kill_change_no_bit_on_real_weights(smol, precision, tmp_path):
    records = [
        *records_of("choices"),
        *(record | {"max_tokens": 24, "logprobs": 1} for record in records_of("prompts")[:77]),
    ]
    records += [record | {"questions": record["questions"][:25]} for record in records_of("docqa")[:1]]
    num_requests = sum(len(record["questions"]) if "questions" in record else 1 for record in records)
    assert num_requests == 500
    assert_same_in_any_job(JobFolder(tmp_path, smol), records, random.Random(0), ["--precision", precision], "150MB")
