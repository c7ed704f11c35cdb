import subprocess
import sys

import numpy as np
import pytest

import batchrun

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


def test_bad_arguments(job):
    for arguments, error in [({"max_token": 1}, TypeError), ({"precision": "fp8"}, batchrun.Refusal)]:
        with pytest.raises(error):
            batchrun.run(job.manifest, **arguments)
    with pytest.raises(batchrun.Refusal, match="does not exist"):
        batchrun.run(job.manifest, model=job.model)


def test_importing_is_light():
    subprocess.run(
        [sys.executable, "-c", "import batchrun, sys; assert not {'torch', 'pyarrow'} & {*sys.modules}"], check=True
    )
