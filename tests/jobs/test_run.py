"""Whole jobs, through the real command."""

import hashlib
import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.command import COMMAND, run_command, wait_until
from tests.support.engines import Stock
from tests.support.models import prose, save_model

QUESTIONS = [
    {"id": "q1", "question": "signed", "choices": ["yes", "no"], "answer": "A"},
    {"id": "q2", "question": "by the party", "max_tokens": 5},
]
RECORDS = [
    {"id": "p", "prompt": "the river", "max_tokens": 6, "label": "x"},
    {"id": "s", "prompt": "the light", "max_tokens": 6, "temperature": 1.0},
    {"id": "d", "document": prose(1, 80), "questions": QUESTIONS},
]


def answers(job):
    return {key: (row["token_ids"], row["choice"], row["error_code"]) for key, row in job.rows().items()}


def test_rows_match_stock_transformers_on_the_rendered_prompts(job):
    job.write(RECORDS)
    summary = job.run("--precision", "fp32")
    rendered = [json.loads(line) for line in run_command("render", *job.arguments()).stdout.splitlines()]
    rows, stock = job.rows(), Stock(job.model)
    assert list(rendered[0]) == ["id", "question_id", "prompt", "prompt_token_ids", "max_tokens", "choice_token_ids"]
    assert rows["p", None]["token_ids"][0] == stock.logits(rendered[0]["prompt_token_ids"]).argmax()
    expected = stock.logits(rendered[2]["prompt_token_ids"])[rendered[2]["choice_token_ids"]].softmax(0)
    assert rows["d", "q1"]["probabilities"] == pytest.approx(expected.tolist(), abs=1e-3)
    assert rows["d", "q1"]["choice"] == ["yes", "no"][expected.argmax()]
    assert json.loads(rows["d", "q1"]["metadata"]) == {"answer": "A"}

    prompt_tokens = sum(len(each["prompt_token_ids"]) for each in rendered)
    assert [summary[name] for name in ("requests", "computed", "skipped", "errors")] == [4, 4, 0, 0]
    assert summary["prompt_tokens"] == prompt_tokens > summary["computed_tokens"] + 80
    assert summary["generated_tokens"] == sum(len(row["token_ids"] or []) for row in rows.values())

    identity = (job.output / "_batchrun" / "identities" / f"{summary['fingerprint']}.json").read_bytes()
    assert {row["fingerprint"] for row in rows.values()} == {hashlib.sha256(identity).hexdigest()}
    assert str(job.model).encode() not in identity
    assert hashlib.sha256(job.manifest.read_bytes()).hexdigest() in (job.output / "_SUCCESS").read_text()
    assert all(line.startswith("batchrun: ") for line in job.log.splitlines())
    assert "fell on the letters" in job.log


def test_answers_do_not_depend_on_the_number_of_workers(job):
    job.write([record | {"id": f"{record['id']}{copy}"} for copy in range(15) for record in RECORDS])
    job.run("--precision", "fp32")
    alone = answers(job)
    shutil.rmtree(job.output)
    job.run("--precision", "fp32", "--workers", "2", "--cache-size", "200KB")
    assert answers(job) == alone and len(job.plain_rows()) == 60


def test_a_killed_run_resumes_to_each_row_once(job):
    job.write([{"id": n, "prompt": prose(n, 5), "max_tokens": 40, "temperature": 1.0} for n in range(250)])
    process = job.start("--precision", "fp32", "--execution", "full")
    wait_until(job.plain_rows)
    workers = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGKILL)
    process.communicate()
    wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in workers), 10)
    survivors = job.rows()
    assert workers and 0 < len(survivors) < 250 and not job.succeeded

    summary = job.run()
    assert (summary["skipped"], summary["computed"]) == (len(survivors), 250 - len(survivors))
    assert sorted(int(row["id"]) for row in job.plain_rows()) == list(range(250)) and job.succeeded
    assert all(job.rows()[key] == row for key, row in list(survivors.items())[:5])
    resumed = answers(job)
    shutil.rmtree(job.output)
    job.run("--precision", "fp32")
    assert answers(job) == resumed


def test_a_rerun_does_only_what_changed(job):
    job.write(RECORDS)
    job.run()
    before = job.rows()
    assert job.run()["computed"] == 0 and job.rows() == before

    job.write([RECORDS[0] | {"label": "y"}, *RECORDS[1:]])
    assert job.run()["computed"] == 0 and "loading" not in job.log
    assert job.rows()["p", None] == before["p", None] | {"metadata": '{"label":"y"}', "row_version": 2}

    job.write([RECORDS[2] | {"questions": [QUESTIONS[0], QUESTIONS[1] | {"question": "by the river"}]}, RECORDS[1]])
    assert job.run()["computed"] == 1 and len(job.plain_rows()) == 4 and "--prune" in job.log
    assert job.rows()["d", "q1"] == before["d", "q1"]
    assert job.rows()["d", "q2"]["request_hash"] != before["d", "q2"]["request_hash"]
    assert job.run("--prune")["computed"] == 0 and len(job.plain_rows()) == 3 and job.succeeded


def test_other_weights_behind_the_same_path_are_refused(job, tmp_path):
    job.write(RECORDS)
    job.run()
    job.model = shutil.copytree(job.model, tmp_path / "moved")
    assert job.run()["computed"] == 0
    before = job.rows()

    save_model(job.model, seed=1)
    job.run(status=2)
    assert "differ from this run in: weights." in job.log and job.rows() == before and job.succeeded
    assert job.run("--on-mismatch", "keep")["computed"] == 0
    summary = job.run("--on-mismatch", "recompute")
    assert [row["fingerprint"] for row in job.plain_rows()] == [summary["fingerprint"]] * 4
    assert summary["fingerprint"] != before["p", None]["fingerprint"]


@pytest.mark.slow
def test_a_job_moves_to_a_processor_without_bf16_and_keeps_its_precision(job):
    job.write(RECORDS)
    assert job.run("--precision", "bf16", "--limit", "1")["computed"] == 1 and not job.succeeded
    job.run("--precision", "fp32", status=2)
    assert "precision (bf16 then, fp32 now)" in job.log
    assert (
        job.run("--execution", "full", env={"ATEN_CPU_CAPABILITY": "avx2", "CUDA_VISIBLE_DEVICES": ""})["computed"] == 3
    )
    assert "widened to fp32" in job.log and "in rounding" in job.log and job.succeeded


def test_bad_rows_become_error_rows_and_go_once_mended(job):
    too_long = {"id": "long", "document": prose(0, 1500), "questions": QUESTIONS}
    job.write([RECORDS[0], '{"id": "torn', too_long])
    assert job.run(status=3)["errors"] == 3 and job.succeeded
    assert {key: row["error_code"] for key, row in job.rows().items()} == {
        ("p", None): None,
        ("!jobs.jsonl:2", None): "unreadable_line",
        ("long", "q1"): "too_long",
        ("long", "q2"): "too_long",
    }
    assert job.rows()["long", "q1"]["error"].startswith("jobs.jsonl, line 3, question 1, field 'document': ")
    assert job.run("--allow-errors")["computed"] == 0

    job.write([RECORDS[0], RECORDS[1], too_long | {"document": "short"}])
    assert job.run()["computed"] == 3
    assert [row["status"] for row in job.plain_rows()] == ["ok"] * 4


def test_retry_errors_redoes_only_error_rows(job):
    job.write(RECORDS)
    assert job.run("--max-length", "60", status=3)["errors"] == 2
    summary = job.run("--retry-errors")
    assert (summary["computed"], summary["errors"], len(job.plain_rows())) == (2, 0, 4)


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_rate_and_time_left(job):
    job.write(RECORDS)
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=theirs, check=True)
    subprocess.run([*COMMAND, *job.arguments()], stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    assert "4/4 [" in shown and "<00:00" in shown and " requests" in shown


def test_the_example_is_answered_rightly_and_without_a_warning(job, smol):
    job.model = smol
    job.manifest.write_bytes((Path(__file__).parents[2] / "examples/jobs.jsonl").read_bytes())
    job.run()
    rows = job.rows()
    decisions = [row for row in rows.values() if row["choices"]]
    assert len(decisions) == 3 and all(row["choice"] == json.loads(row["metadata"])["answer"] for row in decisions)
    assert "Paris" in rows["capital", None]["text"] and rows["lease", "rent"]["text"] == '{"euros_a_month":900}'
    assert "warning" not in job.log
