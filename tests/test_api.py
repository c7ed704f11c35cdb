import subprocess
import sys

import numpy as np
import pytest

import batchrun
from tests.support.models import prose, save_model, tokenizer_of

RECORDS = [
    {"id": "p", "prompt": "the rent", "temperature": 1},
    {"id": "d", "document": "a lease", "questions": ["Who?", {"question": "Why?", "choices": ("a", "b")}]},
    {"id": "bad", "prompt": ""},
    {"id": "t", "prompt_token_ids": np.array([5, 6])},
]


def test_an_engine_gives_the_rows_that_a_job_stores(job):
    job.write([*RECORDS[:3], RECORDS[3] | {"prompt_token_ids": [5, 6]}])
    summary = batchrun.run(job.manifest, model=job.model, precision="fp32", max_tokens=3)
    assert (summary.computed, summary.errors, summary.output) == (5, 1, job.output)
    assert job.run("--max-tokens", 3, status=3)["skipped"] == 5

    engine, stored = batchrun.Engine(job.model, precision="fp32"), job.rows()
    rows = engine.run(iter(RECORDS), max_tokens=3)
    assert [row["id"] for row in rows] == ["p", "d", "d", "bad", "t"] and engine.fingerprint == summary.fingerprint
    for row in rows:
        same = ["token_ids", "choice", "error_code", *["request_hash"] * (row["status"] == "ok")]
        assert row.keys() == stored[row["id"], row["question_id"]].keys()
        assert all(row[name] == stored[row["id"], row["question_id"]][name] for name in same)


def test_an_interrupted_call_leaves_nothing_for_the_next(tiny_model, monkeypatch):
    engine = batchrun.Engine(tiny_model, precision="fp32")
    expected = engine.run([{"prompt": "a"}], max_tokens=2)[0]["token_ids"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._session.engine.network, "logits", lambda rows: 1 / 0)
        engine.run([{"prompt": "the"}, {"prompt": "of"}], max_tokens=9)
    assert engine.run([{"prompt": "a"}], max_tokens=2)[0]["token_ids"] == expected and engine.run([]) == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"precision": "fp8"}, "--precision: got 'fp8'; give one of auto"),
        ({"workers": 0}, "--workers: got 0"),
        ({"max_batch": "2"}, "--max-batch: got '2'"),
        ({"max_tokens": 1.5}, "--max-tokens: got 1.5"),
        ({"adapter": 5}, "--adapter: got 5; give a path"),
        ({"prune": "no"}, "--prune: got 'no'"),
        ({"shard": "2/2"}, "--shard: '2/2' is not like"),
        ({"tap_norm": "none"}, "--tap-norm needs --tap-layers"),
        ({"cache_bytes": "1GB", "memory_fraction": 0.5}, "--cache-size cannot be honoured together with"),
    ],
)
def test_a_bad_argument_is_named(job, arguments, said):
    job.write(RECORDS[:1])
    with pytest.raises(batchrun.Refusal, match=said):
        batchrun.run(job.manifest, model=job.model, **arguments)
    assert not job.output.exists()


def test_an_unknown_argument_and_a_missing_manifest(job):
    with pytest.raises(TypeError, match="'max_token'"):
        batchrun.run(job.manifest, max_token=1)
    with pytest.raises(TypeError, match="'workers'"):
        batchrun.Engine(job.model, workers=2)
    with pytest.raises(batchrun.Refusal, match=r"jobs\.jsonl does not exist"):
        batchrun.run(job.manifest, model=job.model)


def test_defaults_that_are_spelt_out_leave_rows_done(job, warm_workers):
    job.write([{"id": 1, "document": "a lease", "question": "by", "max_tokens": 2}])
    batchrun.run(job.manifest, model=job.model, effort="high", temperature=0, tap_layers=[0], tap_norm="final")
    assert job.status()["done"] == 1 and job.run("--tap-layers", 0, "--top-p", 1)["skipped"] == 1


def test_an_engine_finds_evidence(tiny_model):
    engine, record = (
        batchrun.Engine(tiny_model, evidence=1),
        {"document": "It rains. The rent is due.", "question": "rent"},
    )
    assert len(engine.run([record], max_tokens=1)[0]["evidence"]) == 1
    with pytest.raises(batchrun.Refusal, match="--evidence cannot be honoured together with --window"):
        engine.run([record], window=9)


def test_importing_is_light():
    subprocess.run(
        [sys.executable, "-c", "import batchrun, sys; assert not {'torch', 'pyarrow'} & {*sys.modules}"], check=True
    )


def test_an_argument_of_the_wrong_type_is_named(tiny_model):
    engine = batchrun.Engine(tiny_model)
    for call, said in [
        (lambda: engine.run("Hi"), "requests is a str"),
        (lambda: engine.run({"prompt": "Hi"}), "requests is a dict"),
        (lambda: engine.run([{"prompt": "Hi"}], stop=5), "stop or --stop: got 5"),
        (lambda: batchrun.run([{"prompt": "Hi"}]), "manifest or --manifest"),
        (lambda: batchrun.run("m", model=5), "model or --model"),
        (lambda: batchrun.read_results(5), "output is a int"),
    ]:
        with pytest.raises(batchrun.Refusal, match=said):
            call()


@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
def test_an_engine_keeps_documents_between_calls(request, model):
    model = request.getfixturevalue(model)
    engine, fresh = (batchrun.Engine(model, precision="fp32", execution=each) for each in ("cached", "full"))
    for number, question in enumerate(["the rent", "the river", "a party", "by a tenant"]):
        asked = [{"document": prose(number % 2, 200), "question": question, "choices": ["yes", "no"]}]
        (row,), (expected,) = engine.run(asked), fresh.run(asked)
        assert row["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
        assert (row["reused_tokens"] > 200) == (number > 1)


def test_a_prompt_format_can_give_the_question_verbatim(tiny_model, tmp_path):
    (wording := tmp_path / "format.json").write_text('{"question": "{question}", "option": "", "choose": ""}')
    engine, block = batchrun.Engine(tiny_model, precision="fp32", prompt_format=wording), "the rent?\n(A) yes (B) no"
    asked = {"question": block, "choices": ["yes", "no"]}
    decided, written, rotated = engine.run([asked, {"prompt": block, "max_tokens": 1}, asked | {"rotations": 2}])
    assert (
        decided["prompt_tokens"] == written["prompt_tokens"] == decided["reused_tokens"] + written["reused_tokens"] + 1
    )
    assert decided["choice"] and rotated["error_code"] == "unsupported"


def test_sentencepiece_keeps_the_space_before_a_token_and_a_raw_completion(tmp_path):
    engine, tokenizer = batchrun.Engine(save_model(tmp_path, tokenizer="pieces")), tokenizer_of("pieces")
    settings = {"max_tokens": 2, "logprobs": 1, "logit_bias": {str(tokenizer.convert_tokens_to_ids("▁to")): 100}}
    raw, chat = engine.run([{"prompt": "the", "raw": True}, {"prompt": "the"}], **settings)
    assert (raw["text"], chat["text"], raw["tokens"], chat["tokens"]) == (" to to", "to to", [" to"] * 2, [" to"] * 2)
