"""The Python interface: `batchrun.run`, which runs a job, and `batchrun.Engine`, which answers in this process."""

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
    {"id": "t", "prompt_token_ids": [5, 6]},
]


def test_an_engine_gives_the_rows_that_a_job_stores(job):
    job.write(RECORDS)
    summary = batchrun.run(job.manifest, model=job.model, precision="fp32", max_tokens=3)
    assert summary.computed == 5
    assert summary.errors == 1
    assert summary.output == job.output
    # The command line finds those rows already done. Its status 3 means "complete, with error rows".
    assert job.run("--max-tokens", 3, status=3)["skipped"] == 5

    # An engine takes any iterable, and NumPy arrays in place of lists.
    records = [*RECORDS[:-1], {"id": "t", "prompt_token_ids": np.array([5, 6])}]
    engine = batchrun.Engine(job.model, precision="fp32")
    rows = engine.run(iter(records), max_tokens=3)
    assert [row["id"] for row in rows] == ["p", "d", "d", "bad", "t"]
    assert engine.fingerprint == summary.fingerprint

    stored_rows = job.rows()
    for row in rows:
        stored = stored_rows[row["id"], row["question_id"]]
        assert row.keys() == stored.keys()
        for name in ("token_ids", "choice", "error_code"):
            assert row[name] == stored[name]
        if row["status"] == "ok":
            assert row["request_hash"] == stored["request_hash"]


def test_an_interrupted_call_leaves_nothing_for_the_next(tiny_model, monkeypatch):
    engine = batchrun.Engine(tiny_model, precision="fp32")
    (row_before,) = engine.run([{"prompt": "a"}], max_tokens=2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._session.engine.network, "logits", lambda rows: 1 / 0)
        engine.run([{"prompt": "the"}, {"prompt": "of"}], max_tokens=9)
    (row_after,) = engine.run([{"prompt": "a"}], max_tokens=2)
    assert row_after["token_ids"] == row_before["token_ids"]
    assert engine.run([]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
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
def test_a_bad_argument_is_named(job, arguments, message):
    job.write(RECORDS[:1])
    with pytest.raises(batchrun.Refusal, match=message):
        batchrun.run(job.manifest, model=job.model, **arguments)
    assert not job.output.exists()


def test_an_unknown_argument_is_a_type_error(job):
    with pytest.raises(TypeError, match="'max_token'"):
        batchrun.run(job.manifest, max_token=1)
    with pytest.raises(TypeError, match="'workers'"):
        batchrun.Engine(job.model, workers=2)


def test_a_missing_manifest_is_refused(job):
    with pytest.raises(batchrun.Refusal, match=r"jobs\.jsonl does not exist"):
        batchrun.run(job.manifest, model=job.model)


def test_an_engine_names_an_argument_of_the_wrong_type(tiny_model):
    engine = batchrun.Engine(tiny_model)
    with pytest.raises(batchrun.Refusal, match="requests is a str"):
        engine.run("Hi")
    with pytest.raises(batchrun.Refusal, match="requests is a dict"):
        engine.run({"prompt": "Hi"})
    with pytest.raises(batchrun.Refusal, match="stop or --stop: got 5"):
        engine.run([{"prompt": "Hi"}], stop=5)


def test_the_functions_name_an_argument_of_the_wrong_type():
    with pytest.raises(batchrun.Refusal, match="manifest or --manifest"):
        batchrun.run([{"prompt": "Hi"}])
    with pytest.raises(batchrun.Refusal, match="model or --model"):
        batchrun.run("m", model=5)
    with pytest.raises(batchrun.Refusal, match="output is a int"):
        batchrun.read_results(5)


def test_defaults_that_are_spelt_out_leave_rows_done(job, warm_workers):
    """Giving a setting its default value explicitly is the same as omitting it, so no row is computed again."""
    job.write([{"id": 1, "document": "a lease", "question": "by", "max_tokens": 2}])
    batchrun.run(job.manifest, model=job.model, effort="high", temperature=0, tap_layers=[0], tap_norm="final")
    assert job.status()["done"] == 1
    assert job.run("--tap-layers", 0, "--top-p", 1)["skipped"] == 1


def test_an_engine_finds_evidence_but_not_in_windows(tiny_model):
    engine = batchrun.Engine(tiny_model, evidence=1)
    record = {"document": "It rains. The rent is due.", "question": "rent"}
    (row,) = engine.run([record], max_tokens=1)
    assert len(row["evidence"]) == 1
    with pytest.raises(batchrun.Refusal, match="--evidence cannot be honoured together with --window"):
        engine.run([record], window=9)


def test_importing_batchrun_loads_neither_torch_nor_arrow():
    program = "import batchrun, sys; assert not {'torch', 'pyarrow'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("model_fixture", ["tiny_model", "hybrid_model"])
def test_an_engine_keeps_documents_between_calls(request, model_fixture):
    model = request.getfixturevalue(model_fixture)
    engine = batchrun.Engine(model, precision="fp32", execution="cached")
    uncached_engine = batchrun.Engine(model, precision="fp32", execution="full")
    documents = [prose(0, 200), prose(1, 200)]
    for number, question in enumerate(["the rent", "the river", "a party", "by a tenant"]):
        record = {"document": documents[number % len(documents)], "question": question, "choices": ["yes", "no"]}
        (row,) = engine.run([record])
        (expected,) = uncached_engine.run([record])
        assert row["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
        was_reused = row["reused_tokens"] > 200  # A document has 200 words, and so more than 200 tokens.
        was_seen_before = number >= len(documents)
        assert was_reused == was_seen_before


def test_a_prompt_format_can_give_the_question_verbatim(tiny_model, tmp_path):
    prompt_format = tmp_path / "format.json"
    prompt_format.write_text('{"question": "{question}", "option": "", "choose": ""}')
    engine = batchrun.Engine(tiny_model, precision="fp32", prompt_format=prompt_format)
    question = "the rent?\n(A) yes (B) no"
    record = {"question": question, "choices": ["yes", "no"]}
    records = [record, {"prompt": question, "max_tokens": 1}, record | {"rotations": 2}]
    decision, generation, rotated = engine.run(records)

    # The two prompts are equal, so whichever runs second reuses all but the last token of the other.
    assert decision["prompt_tokens"] == generation["prompt_tokens"]
    assert decision["reused_tokens"] + generation["reused_tokens"] == decision["prompt_tokens"] - 1
    assert decision["choice"]
    # This format does not list the options, so their order cannot be rotated.
    assert rotated["error_code"] == "unsupported"


def test_sentencepiece_keeps_the_space_before_a_token_and_a_raw_completion(tmp_path):
    engine = batchrun.Engine(save_model(tmp_path, tokenizer="pieces"))
    forced_token = tokenizer_of("pieces").convert_tokens_to_ids("▁to")
    records = [{"prompt": "the", "raw": True}, {"prompt": "the"}]
    raw, chat = engine.run(records, max_tokens=2, logprobs=1, logit_bias={str(forced_token): 100})
    assert raw["text"] == " to to"
    assert chat["text"] == "to to"
    assert raw["tokens"] == [" to", " to"]
    assert chat["tokens"] == [" to", " to"]
