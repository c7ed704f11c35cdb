"""A deterministic request is computed once, whatever its id, its position or its shard."""

import json
import random

import numpy as np
import pytest

from batchrun.manifests.equal import equal_requests

ANSWER = ("text", "token_ids", "request_hash", "fingerprint", "created_at")


def without_ids(texts):
    return [{"prompt": text, "max_tokens": 2, "source": text} for text in texts]


def answers_by_text(job):
    """Every row must be that of the record which now has its position."""
    records = [json.loads(line) for line in job.manifest.read_text().splitlines()]
    rows = job.rows()
    found = {}
    for position, record in enumerate(records, 1):
        row = rows[str(position), None]
        assert json.loads(row["metadata"]) == {"source": record["prompt"]}
        answer = [row[name] for name in ANSWER]
        assert found.setdefault(record["prompt"], answer) == answer
    return found


@pytest.mark.parametrize("seed", range(3))
def test_equal_requests_are_those_that_a_dict_finds(seed, monkeypatch):
    monkeypatch.setattr("batchrun.manifests.equal._REQUESTS_AT_ONCE", 7)
    generator = np.random.default_rng(seed)
    digests = generator.integers(0, 30, 100).astype(np.uint64).view("S8")
    is_chosen = generator.random(100) < 0.7
    first_of = {}
    expected = {}
    for place in np.flatnonzero(is_chosen).tolist():
        first = first_of.setdefault(digests[place], place)
        if first != place:
            expected[place] = first
    found = {}
    for later, first in equal_requests(digests, is_chosen):
        found |= dict(zip(later.tolist(), first.tolist(), strict=True))
    assert found == expected


def test_equal_rows_run_once_and_a_sorted_table_needs_no_model(quick_job):
    texts = [f"t{number % 20}" for number in range(50)]
    quick_job.write(without_ids(texts))
    summary = quick_job.run()
    assert (summary["computed"], summary["copied"], summary["skipped"]) == (20, 30, 30)
    assert "warning" not in quick_job.log
    before = answers_by_text(quick_job)

    quick_job.write(without_ids(sorted(texts)[5:]))
    assert quick_job.run()["computed"] == 0
    assert "loading" not in quick_job.log
    assert answers_by_text(quick_job).items() <= before.items()
    quick_job.assert_complete(45)  # The last positions have left, and their texts stand elsewhere.

    quick_job.write(without_ids(texts))  # The rows that were deleted come back.
    assert quick_job.run()["computed"] == 0
    assert answers_by_text(quick_job) == before


def test_shards_share_their_answers(quick_job):
    def computed(count):
        return sum(quick_job.run("--shard", f"{index}/{count}")["computed"] for index in range(count))

    # Some of a record's questions equal those of other records, and some do not.
    records = [{"document": f"d{number % 8}", "questions": ["same", f"q{number}"]} for number in range(24)]
    quick_job.write(records)
    assert computed(3) == 8 + 24
    quick_job.assert_complete(48)
    before = {row["request_hash"]: row["text"] for row in quick_job.rows().values()}

    random.Random(0).shuffle(records)
    quick_job.write([{"document": "new", "questions": ["same"]}, *records])
    assert computed(2) == 1
    quick_job.assert_complete(49)
    assert before.items() <= {row["request_hash"]: row["text"] for row in quick_job.rows().values()}.items()


def test_sampled_rows_stay_separate(quick_job):
    quick_job.write([{"prompt": "p", "temperature": 1, "max_tokens": 2}] * 3)
    summary = quick_job.run()
    assert (summary["computed"], summary["copied"]) == (3, 0)


def test_another_models_answer_is_not_copied(quick_job):
    quick_job.write(without_ids(["a", "b"]))
    quick_job.run("--precision", "fp32")
    quick_job.write(without_ids(["b", "a"]))
    assert quick_job.run("--precision", "bf16", "--on-mismatch", "recompute")["computed"] == 2


def test_a_copy_is_what_the_model_gives_and_a_repeated_error_names_its_own_line(job):
    long = {"prompt": "the " * 200, "max_tokens": 2}
    decision = {"document": "the cat", "question": "the", "choices": ["a", "b"]}
    job.write([decision, long, decision, long])
    summary = job.run("--max-length", 60, "--raw", status=3)
    rows = job.rows()
    assert (summary["copied"], summary["errors"]) == (1, 2)
    assert rows["3", None]["probabilities"] == rows["1", None]["probabilities"]
    assert "line 2" in rows["2", None]["error"] and "line 4" in rows["4", None]["error"]
    assert job.log.count("batchrun: loading") == 1


def test_two_hashes_that_start_alike_are_both_computed(quick_job, monkeypatch):
    from batchrun.core.requests import content_hash
    from batchrun.jobs.job import Job
    from batchrun.jobs.run import run_job
    from batchrun.jobs.signals import StopSignals
    from tests.support.command import warm_client

    command = [*warm_client("stand-ins"), "benchmarks.stand_in_worker"]
    monkeypatch.setattr("batchrun.jobs.workers.process.WORKER_COMMAND", command)
    monkeypatch.setattr("batchrun.manifests.parser.content_hash", lambda value: "ab" * 8 + content_hash(value)[16:])
    quick_job.write(without_ids(["a", "b"]))
    summary = run_job(Job((quick_job.manifest,), model=str(quick_job.model)), StopSignals())
    assert (summary.computed, summary.copied) == (2, 0)
    assert len({row["text"] for row in quick_job.rows().values()}) == 2


def test_the_summary_counts_rows_that_were_cut_or_left_out(quick_job, tmp_path):
    task = tmp_path / "task.yaml"
    task.write_text("where: keep\nprompt: '{{ text }}'\n")
    quick_job.write([{"text": "a", "keep": True}, {"text": "a", "keep": True}, {"text": "b", "keep": False}])
    summary = quick_job.run("--task", task)  # The stand-in ends every text at its limit.
    assert (summary["requests"], summary["truncated"], summary["left_out"]) == (2, 2, 1)
    assert "leaves out 1 rows" in quick_job.log and "2 computed or copied rows were cut" in quick_job.log
