"""Tests whole jobs by running the real command.

`job.rows()` maps (id, question id) to the latest version of each row, while `job.plain_rows()` lists every stored row,
including any duplicates. Exit status 2 means that the run was refused, and 3 that it completed with error rows.
"""

import hashlib
import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests.support.command import COMMAND, JobFolder, run_command, stand_in_job, wait_until
from tests.support.engines import Reference
from tests.support.models import prose, save_model

DECISION = {"id": "q1", "question": "signed", "choices": ["yes", "no"], "answer": "A"}
OPEN_QUESTION = {"id": "q2", "question": "by the party", "max_tokens": 5}
GREEDY_RECORD = {"id": "p", "prompt": "the river", "max_tokens": 6, "label": "x"}
SAMPLED_RECORD = {"id": "s", "prompt": "the light", "max_tokens": 6, "temperature": 1.0}
DOCUMENT_TOKENS = 80
DOCUMENT_RECORD = {"id": "d", "document": prose(1, DOCUMENT_TOKENS), "questions": [DECISION, OPEN_QUESTION]}
# The document has two questions, so these three records make four requests.
RECORDS = [GREEDY_RECORD, SAMPLED_RECORD, DOCUMENT_RECORD]


def answers(job):
    return {key: (row["token_ids"], row["choice"], row["error_code"]) for key, row in job.rows().items()}


class FinishedRun(NamedTuple):
    job: JobFolder
    summary: dict
    rendered: list  # What `batchrun render` prints for each request.


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    """Run RECORDS once, for the tests that only read the results."""
    job = JobFolder(tmp_path_factory.mktemp("finished"), tiny_model)
    job.write(RECORDS)
    summary = job.run("--precision", "fp32")
    lines = run_command("render", *job.arguments()).stdout.splitlines()
    return FinishedRun(job, summary, [json.loads(line) for line in lines])


def test_render_prints_its_keys_in_a_fixed_order(finished):
    keys = ["id", "question_id", "prompt", "prompt_token_ids", "max_tokens", "choice_token_ids"]
    assert list(finished.rendered[0]) == keys


def test_rows_match_transformers_on_the_rendered_prompts(finished):
    rows = finished.job.rows()
    reference = Reference(finished.job.model)
    greedy_request, _, decision_request, _ = finished.rendered
    assert rows["p", None]["token_ids"][0] == reference.logits(greedy_request["prompt_token_ids"]).argmax()

    logits = reference.logits(decision_request["prompt_token_ids"])
    probabilities = logits[decision_request["choice_token_ids"]].softmax(0)
    assert rows["d", "q1"]["probabilities"] == pytest.approx(probabilities.tolist(), abs=1e-3)
    assert rows["d", "q1"]["choice"] == DECISION["choices"][probabilities.argmax()]


def test_a_questions_unknown_fields_become_metadata(finished):
    assert json.loads(finished.job.rows()["d", "q1"]["metadata"]) == {"answer": "A"}


def test_the_summary_counts_requests(finished):
    counts = {name: finished.summary[name] for name in ("requests", "computed", "skipped", "errors")}
    assert counts == {"requests": 4, "computed": 4, "skipped": 0, "errors": 0}


def test_the_summary_counts_tokens_and_a_shared_document_is_computed_once(finished):
    summary = finished.summary
    assert summary["prompt_tokens"] == sum(len(request["prompt_token_ids"]) for request in finished.rendered)
    assert summary["computed_tokens"] < summary["prompt_tokens"] - DOCUMENT_TOKENS
    assert summary["generated_tokens"] == sum(len(row["token_ids"] or []) for row in finished.job.rows().values())


def test_the_fingerprint_is_the_hash_of_an_identity_that_holds_no_path(finished):
    # The identity is a JSON file that describes the model. It has no path, so that the model can be moved.
    job = finished.job
    identity = (job.output / "_batchrun" / "identities" / f"{finished.summary['fingerprint']}.json").read_bytes()
    assert {row["fingerprint"] for row in job.rows().values()} == {hashlib.sha256(identity).hexdigest()}
    assert str(job.model).encode() not in identity


def test_the_success_file_holds_the_hash_of_the_manifest(finished):
    job = finished.job
    assert hashlib.sha256(job.manifest.read_bytes()).hexdigest() in (job.output / "_SUCCESS").read_text()


def test_no_library_writes_to_the_log(finished):
    assert all(line.startswith("batchrun: ") for line in finished.job.log.splitlines())


def test_the_log_warns_of_a_model_that_ignores_the_choices(finished):
    # The model has random weights, so it puts little probability on the option letters A and B.
    assert "fell on the letters" in finished.job.log


def test_answers_do_not_depend_on_the_number_of_workers(job):
    records = []
    for copy in range(15):
        records += [record | {"id": f"{record['id']}{copy}"} for record in RECORDS]
    job.write(records)
    job.run("--precision", "fp32")
    answers_of_one_worker = answers(job)

    shutil.rmtree(job.output)
    job.run("--precision", "fp32", "--workers", "2", "--cache-size", "200KB")
    assert answers(job) == answers_of_one_worker
    assert len(job.plain_rows()) == 60


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_a_killed_run_resumes_and_stores_each_row_once(job):
    num_rows = 250
    job.write(
        {"id": number, "prompt": prose(number, 5), "max_tokens": 40, "temperature": 1.0} for number in range(num_rows)
    )
    process = job.start("--precision", "fp32", "--execution", "full")
    wait_until(job.plain_rows)
    workers = psutil.Process(process.pid).children()
    assert workers
    process.send_signal(signal.SIGKILL)
    process.communicate()
    wait_until(lambda: all(has_ended(worker) for worker in workers), seconds=10)
    saved_rows = job.rows()
    assert 0 < len(saved_rows) < num_rows
    assert not job.succeeded

    summary = job.run()
    assert summary["skipped"] == len(saved_rows)
    assert summary["computed"] == num_rows - len(saved_rows)
    assert sorted(int(row["id"]) for row in job.plain_rows()) == list(range(num_rows))
    assert job.succeeded
    assert saved_rows.items() <= job.rows().items()

    resumed_answers = answers(job)
    shutil.rmtree(job.output)
    job.run("--precision", "fp32")
    assert answers(job) == resumed_answers


@pytest.fixture
def done_job(job, finished):
    """Return a job with its own copy of the finished run's output, for the tests that modify it."""
    job.write(RECORDS)
    shutil.copytree(finished.job.output, job.output)
    return job


def test_a_rerun_changes_nothing(done_job):
    rows_before = done_job.rows()
    assert done_job.run()["computed"] == 0
    assert done_job.rows() == rows_before


def test_edited_metadata_is_stored_without_the_model(done_job):
    row_before = done_job.rows()["p", None]
    done_job.write([GREEDY_RECORD | {"label": "y"}, SAMPLED_RECORD, DOCUMENT_RECORD])
    assert done_job.run()["computed"] == 0
    assert "loading" not in done_job.log
    assert done_job.rows()["p", None] == row_before | {"metadata": '{"label":"y"}', "row_version": 2}


def test_only_an_edited_question_is_redone_and_a_removed_record_stays_until_pruned(done_job):
    job = done_job
    rows_before = job.rows()
    edited_question = OPEN_QUESTION | {"question": "by the river"}
    job.write([DOCUMENT_RECORD | {"questions": [DECISION, edited_question]}, SAMPLED_RECORD])
    assert job.run()["computed"] == 1
    assert job.rows()["d", "q1"] == rows_before["d", "q1"]
    assert job.rows()["d", "q2"]["request_hash"] != rows_before["d", "q2"]["request_hash"]
    assert len(job.plain_rows()) == 4
    assert "--prune" in job.log

    assert job.run("--prune")["computed"] == 0
    assert len(job.plain_rows()) == 3
    assert job.succeeded


def test_a_model_that_has_moved_is_the_same_model(done_job, tmp_path):
    done_job.model = shutil.copytree(done_job.model, tmp_path / "moved")
    assert done_job.run()["computed"] == 0


def test_different_weights_at_the_same_path_are_refused(done_job, tmp_path):
    job = done_job
    job.model = shutil.copytree(job.model, tmp_path / "model")
    job.run()
    rows_before = job.rows()

    save_model(job.model, seed=1)
    job.run(status=2)
    assert "differ from this run in: weights." in job.log
    assert job.rows() == rows_before
    assert job.succeeded

    assert job.run("--on-mismatch", "keep")["computed"] == 0
    fingerprint = job.run("--on-mismatch", "recompute")["fingerprint"]
    assert [row["fingerprint"] for row in job.plain_rows()] == [fingerprint] * 4
    assert fingerprint != rows_before["p", None]["fingerprint"]


@pytest.mark.slow
def test_a_job_moves_to_a_processor_without_bf16_and_keeps_its_precision(job):
    job.write(RECORDS)
    assert job.run("--precision", "bf16", "--limit", "1")["computed"] == 1
    assert not job.succeeded
    job.run("--precision", "fp32", status=2)
    assert "precision (bf16 then, fp32 now)" in job.log

    older_processor = {"ATEN_CPU_CAPABILITY": "avx2", "CUDA_VISIBLE_DEVICES": ""}
    assert job.run("--execution", "full", env=older_processor)["computed"] == 3
    assert "widened to fp32" in job.log
    assert "in rounding" in job.log
    assert job.succeeded


def test_bad_rows_become_error_rows_that_disappear_once_fixed(job):
    too_long = {"id": "long", "document": prose(0, 1500), "questions": [DECISION, OPEN_QUESTION]}
    job.write([GREEDY_RECORD, '{"id": "torn', too_long])
    assert job.run(status=3)["errors"] == 3
    assert job.succeeded
    rows = job.rows()
    assert {key: row["error_code"] for key, row in rows.items()} == {
        ("p", None): None,
        ("!jobs.jsonl:2", None): "unreadable_line",
        ("long", "q1"): "too_long",
        ("long", "q2"): "too_long",
    }
    assert rows["long", "q1"]["error"].startswith("jobs.jsonl, line 3, question 1, field 'document': ")
    assert job.run("--allow-errors")["computed"] == 0

    job.write([GREEDY_RECORD, SAMPLED_RECORD, too_long | {"document": "short"}])
    assert job.run()["computed"] == 3
    assert [row["status"] for row in job.plain_rows()] == ["ok"] * 4


def test_an_error_row_with_an_outdated_message_counts_as_done_until_a_run_rewrites_it(tmp_path):
    job = stand_in_job(tmp_path)
    job.write([{"id": "good", "prompt": "p"}, {"id": "bad", "prompt": "p", "max_tokens": -1}])
    job.run("--allow-errors")

    # The record is still invalid, but for a different reason.
    job.write([{"id": "good", "prompt": "p"}, {"id": "bad", "prompt": "p", "temperature": -1}])
    status = job.status("--manifest", job.manifest)
    assert (status["done"], status["failed"], status["stale"]) == (1, 1, 0)

    job.run("--allow-errors")
    assert "temperature" in job.rows()["bad", None]["error"]
    job.assert_complete(2)


def test_retry_errors_redoes_only_error_rows(job):
    job.write(RECORDS)
    assert job.run("--max-length", "60", status=3)["errors"] == 2
    summary = job.run("--retry-errors")
    assert summary["computed"] == 2
    assert summary["errors"] == 0
    assert len(job.plain_rows()) == 4


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_rate_and_time_left(job):
    job.write(RECORDS)
    screen, terminal = pty.openpty()  # Whatever is written to `terminal` can be read from `screen`.
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=terminal, check=True)
    subprocess.run([*COMMAND, *job.arguments()], stderr=terminal, check=True)
    text = os.read(screen, 1 << 16).decode()
    assert "4/4 [" in text
    assert "<00:00" in text  # tqdm shows the time as "elapsed<remaining".
    assert " requests" in text


def test_the_example_is_answered_correctly_and_without_a_warning(job, smol):
    job.model = smol
    shutil.copyfile(Path(__file__).parents[2] / "examples/jobs.jsonl", job.manifest)
    job.run()
    rows = job.rows()
    decisions = [row for row in rows.values() if row["choices"]]
    assert len(decisions) == 3
    for row in decisions:
        assert row["choice"] == json.loads(row["metadata"])["answer"]
    assert "Paris" in rows["capital", None]["text"]
    assert rows["lease", "rent"]["text"] == '{"euros_a_month":900}'
    assert "warning" not in job.log
