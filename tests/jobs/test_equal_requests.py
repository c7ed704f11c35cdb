"""Tests that identical deterministic requests are computed only once, whatever their ids, positions or shards.

The duplicates get a copy of the answer. `quick_job` uses a stand-in worker, which answers without a model.
"""

import json
import random

import numpy as np
import pytest

from batchrun.core.requests import content_hash
from batchrun.jobs.job import Job
from batchrun.jobs.run import run_job
from batchrun.jobs.signals import StopSignals
from batchrun.manifests.equal import equal_requests
from tests.support.command import warm_client

ANSWER_COLUMNS = ("text", "token_ids", "request_hash", "fingerprint", "created_at")


def records_without_ids(texts):
    """Return records with no id, so that their positions are used instead. `source` becomes each row's metadata."""
    return [{"prompt": text, "max_tokens": 2, "source": text} for text in texts]


def answers_by_prompt(job):
    """Return each prompt's answer. Assert that equal prompts share one, and that each row has its own metadata."""
    records = [json.loads(line) for line in job.manifest.read_text().splitlines()]
    rows = job.rows()
    answers = {}
    for position, record in enumerate(records, start=1):
        row = rows[str(position), None]
        assert json.loads(row["metadata"]) == {"source": record["prompt"]}
        answer = [row[name] for name in ANSWER_COLUMNS]
        first_answer = answers.setdefault(record["prompt"], answer)
        assert answer == first_answer
    return answers


def texts_by_hash(job):
    return {row["request_hash"]: row["text"] for row in job.rows().values()}


def run_all_shards(job, num_shards):
    """Run every shard, and return the total number of requests that they computed."""
    return sum(job.run("--shard", f"{index}/{num_shards}")["computed"] for index in range(num_shards))


@pytest.mark.parametrize("seed", range(3))
def test_equal_requests_matches_a_naive_search_with_a_dict(seed, monkeypatch):
    monkeypatch.setattr("batchrun.manifests.equal._REQUESTS_AT_ONCE", 7)  # Make duplicates span several batches.
    rng = np.random.default_rng(seed)
    digests = rng.integers(0, 30, 100).astype(np.uint64).view("S8")
    is_chosen = rng.random(100) < 0.7

    first_by_digest = {}
    expected = {}
    for position in np.flatnonzero(is_chosen).tolist():
        first = first_by_digest.setdefault(digests[position], position)
        if first != position:
            expected[position] = first

    first_by_repeat = {}
    for repeats, firsts in equal_requests(digests, is_chosen):
        first_by_repeat.update(zip(repeats.tolist(), firsts.tolist(), strict=True))
    assert first_by_repeat == expected


def test_equal_rows_run_once_and_reordering_them_needs_no_model(quick_job):
    texts = [f"t{number % 20}" for number in range(50)]
    quick_job.write(records_without_ids(texts))
    summary = quick_job.run()
    assert summary["computed"] == 20
    assert summary["copied"] == 30
    assert summary["skipped"] == 30
    assert "warning" not in quick_job.log
    first_answers = answers_by_prompt(quick_job)

    quick_job.write(records_without_ids(sorted(texts)[5:]))
    assert quick_job.run()["computed"] == 0
    assert "loading" not in quick_job.log
    assert answers_by_prompt(quick_job).items() <= first_answers.items()
    # Ids 46 to 50 are no longer in the manifest. Their rows are removed, since other ids hold the same answers.
    quick_job.assert_complete(45)

    quick_job.write(records_without_ids(texts))  # Restore the original manifest, including the deleted records.
    assert quick_job.run()["computed"] == 0
    assert answers_by_prompt(quick_job) == first_answers


def test_shards_share_their_answers(quick_job):
    # "same" gives 8 distinct requests, one for each document. The numbered questions give 24 more.
    records = [{"document": f"d{number % 8}", "questions": ["same", f"q{number}"]} for number in range(24)]
    quick_job.write(records)
    assert run_all_shards(quick_job, num_shards=3) == 8 + 24
    quick_job.assert_complete(48)
    first_texts = texts_by_hash(quick_job)

    random.Random(0).shuffle(records)
    quick_job.write([{"document": "new", "questions": ["same"]}, *records])
    assert run_all_shards(quick_job, num_shards=2) == 1
    quick_job.assert_complete(49)
    assert first_texts.items() <= texts_by_hash(quick_job).items()


def test_sampled_rows_stay_separate(quick_job):
    quick_job.write([{"prompt": "p", "temperature": 1, "max_tokens": 2}] * 3)
    summary = quick_job.run()
    assert summary["computed"] == 3
    assert summary["copied"] == 0


def test_another_models_answer_is_not_copied(quick_job):
    quick_job.write(records_without_ids(["a", "b"]))
    quick_job.run("--precision", "fp32")
    quick_job.write(records_without_ids(["b", "a"]))
    assert quick_job.run("--precision", "bf16", "--on-mismatch", "recompute")["computed"] == 2


def test_a_duplicate_gets_the_same_answer_and_a_duplicate_error_names_its_own_line(job):
    too_long = {"prompt": "the " * 200, "max_tokens": 2}
    decision = {"document": "the cat", "question": "the", "choices": ["a", "b"]}
    job.write([decision, too_long, decision, too_long])
    summary = job.run("--max-length", 60, "--raw", status=3)
    assert summary["copied"] == 1
    assert summary["errors"] == 2
    assert job.log.count("batchrun: loading") == 1

    rows = job.rows()
    assert rows["3", None]["probabilities"] == rows["1", None]["probabilities"]
    assert "line 2" in rows["2", None]["error"]
    assert "line 4" in rows["4", None]["error"]


def test_two_hashes_that_start_alike_are_both_computed(quick_job, monkeypatch):
    def hash_with_fixed_start(value):
        """Make all hashes collide in their first 8 bytes, which are all that the search for duplicates compares."""
        return "ab" * 8 + content_hash(value)[16:]

    worker_command = [*warm_client("stand-ins"), "benchmarks.stand_in_worker"]
    monkeypatch.setattr("batchrun.jobs.workers.process.WORKER_COMMAND", worker_command)
    monkeypatch.setattr("batchrun.manifests.parser.content_hash", hash_with_fixed_start)
    quick_job.write(records_without_ids(["a", "b"]))
    summary = run_job(Job((quick_job.manifest,), model=str(quick_job.model)), StopSignals())
    assert summary.computed == 2
    assert summary.copied == 0
    assert len({row["text"] for row in quick_job.rows().values()}) == 2


def test_the_summary_counts_rows_that_were_cut_or_left_out(quick_job, tmp_path):
    task = tmp_path / "task.yaml"
    task.write_text("where: keep\nprompt: '{{ text }}'\n")
    quick_job.write([{"text": "a", "keep": True}, {"text": "a", "keep": True}, {"text": "b", "keep": False}])
    summary = quick_job.run("--task", task)
    assert summary["requests"] == 2
    assert summary["truncated"] == 2  # The stand-in reports every answer as cut off at the token limit.
    assert summary["left_out"] == 1
    assert "leaves out 1 rows" in quick_job.log
    assert "2 computed or copied rows were cut" in quick_job.log
