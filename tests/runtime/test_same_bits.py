"""A request's stored values are the same bits, whatever ran beside it and however its job was cut up or stopped."""

import random
import signal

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
from tests.support.command import JobFolder, wait_until
from tests.support.engines import answer_all, ask, engine_of, mixed_queries
from tests.support.models import EXPERTS, SHARED_EXPERT, prose, save_model

pytestmark = pytest.mark.skipif(not native.supported_variants(), reason="the promise is for the native kernels")

# These say how a row was computed, and when.
HISTORY = {"reused_tokens", "created_at", "drafted_tokens", "accepted_tokens", "forward_passes", "execution"}
PRECISIONS = ["fp32", "bf16", "int8-dynamic"]
MODELS = {
    "dense": ("llama", {}),
    "hybrid": ("qwen3_5_text", {}),
    "experts": ("qwen3_moe", EXPERTS),
    "hybrid with a shared expert": ("qwen3_5_moe_text", SHARED_EXPERT),
    "windows and caps": ("gemma2", {"head_dim": 24, "sliding_window": 70}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}
    return lambda name: (
        made.get(name)
        or made.setdefault(name, save_model(tmp_path_factory.mktemp("m"), MODELS[name][0], **MODELS[name][1]))
    )


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def queries():
    about = {"document": prose(100, 90), "question": prose(1, 5), "choices": ["river", "river harbour", "the rent"]}
    writing = [
        {"temperature": 1.0, "top_p": 0.9, "n": 2},
        {"logprobs": 5},
        {"regex": "[a-f ]{20,40}"},
        {"guidance": 1.5},
    ]
    return [
        *mixed_queries(logprobs=2),
        *(ask(prose(100, 20 + 9 * at), **{"max_tokens": 30, "logprobs": 0} | each) for at, each in enumerate(writing)),
        *(ask(prose(at, 4), max_tokens=70, ignore_eos=True, logprobs=0) for at in range(4)),
        *(Query(Settings(**each), **about) for each in ({"scoring": "text"}, {"scoring": "name"}, {"rotations": 3})),
    ]


def values(answers):
    return [{name: x for name, x in msgspec.structs.asdict(each).items() if name not in HISTORY} for each in answers]


def assert_same_however_run(model, precision, seed, threads, monkeypatch, **common):
    monkeypatch.setattr(scheduler, "_LEAST_CHUNK", 3)
    chance, asked = random.Random(seed), queries()
    expected = values(answer_all(engine_of(model, precision, **common), asked))
    ways = [
        {"step_tokens": chance.randrange(7, 40), "max_batch": chance.randrange(2, 7)},
        {"speculate": "ngram", "draft_tokens": 3, "step_tokens": chance.randrange(90, 300)},
        {"execution": "full"},
        {},
    ]
    for way in ways:
        threads(chance.randrange(1, 4) if way.get("speculate") else 1)
        engine = engine_of(model, precision, **common | way)
        if not way:
            engine.scheduler.cache.slots.__init__(max(each["prompt_tokens"] for each in expected[:13]) + 40)
            monkeypatch.setattr(engine.scheduler, "_expected_growth", lambda: 0)
        assert values(answer_all(engine, asked, chance.sample(range(len(asked)), len(asked)))) == expected, way
    assert engine.scheduler.num_preemptions


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=[pytest.mark.slow] * (at != place))
        for at, name in enumerate(MODELS)
        for place, precision in enumerate([*PRECISIONS, "int8"][: 3 + (at == 0)])
    ],
)
def test_order_steps_threads_drafts_and_preemption_change_no_bit(models, name, precision, threads, monkeypatch):
    assert_same_however_run(models(name), precision, f"{name} {precision}", threads, monkeypatch)


@pytest.mark.slow
def test_nor_with_an_adapter(models, tmp_path, threads, monkeypatch):
    shapes = {"a": (64, 5), "b": (5, 112)}
    pair = {f"model.layers.0.mlp.up_proj.lora_{x}": torch.randn(shape) / 9 for x, shape in shapes.items()}
    save_file(pair, tmp_path / "a.safetensors")
    adapter = find_adapter(tmp_path / "a.safetensors")
    assert_same_however_run(models("dense"), "bf16", 0, threads, monkeypatch, adapter=adapter, placement="question")


def assert_same_in_any_job(job, records, chance, flags, small_cache):
    def stored():
        return {key: {x: each for x, each in row.items() if x not in HISTORY} for key, row in job.rows().items()}

    job.write(records)
    job.run(*flags, env={"OMP_NUM_THREADS": "2"})
    expected, job.output = stored(), job.output.with_name("disturbed")
    job.write(chance.sample(records, len(records)))
    flags = [*flags, "--output", job.output]
    process = job.start(*flags, "--max-batch", 1, "--step-tokens", chance.randrange(5, 30))
    wait_until(job.plain_rows)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert len(job.plain_rows()) < len(expected)
    job.run(
        *flags, "--shard", "0/2", "--workers", 2, "--max-batch", chance.randrange(3, 9), env={"OMP_NUM_THREADS": "2"}
    )
    job.run(*flags, "--shard", "1/2", "--cache-size", small_cache, env={"OMP_NUM_THREADS": "2"})
    job.assert_complete(len(expected))
    assert stored() == expected and all(row["status"] == "ok" for row in expected.values())


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["dense", "hybrid", "experts"])
def test_nor_do_shards_workers_and_a_kill(models, name, precision, tmp_path):
    questions = [{"id": at, "question": prose(at, 5), "choices": ["yes", "no", prose(at, 2)]} for at in range(5)]
    records = [{"id": f"d{at}", "document": prose(at, 60 + 20 * at), "questions": questions} for at in range(6)]
    records += [
        {"id": at, "prompt": prose(at, 9), "max_tokens": 150, "temperature": at % 2, "logprobs": 1} for at in range(40)
    ]
    job, chance = JobFolder(tmp_path, models(name)), random.Random(f"{name} {precision}")
    assert_same_in_any_job(job, records, chance, ["--precision", precision], "600KB")


@pytest.mark.large
@pytest.mark.parametrize("precision", PRECISIONS)
def test_nor_on_real_weights(smol, precision, tmp_path):
    records = [
        *records_of("choices"),
        *(each | {"max_tokens": 24, "logprobs": 1} for each in records_of("prompts")[:77]),
    ]
    records += [each | {"questions": each["questions"][:25]} for each in records_of("docqa")[:1]]
    assert sum(len(each.get("questions", [0])) for each in records) == 500
    assert_same_in_any_job(JobFolder(tmp_path, smol), records, random.Random(0), ["--precision", precision], "150MB")
