"""Tests how a job copes with signals, lost workers, and damaged or changed files.

`quick_job` runs tests/support/faulty_worker.py in place of a model. That worker misbehaves on prompts like "die", and
obeys environment variables like LOAD_GATE. A "gate" is a file that it waits for, so that a test can act while the job
is paused. A "part" is one of an output's Arrow files, and `plain_rows` returns every row stored in them so far.

Exit status 1 means that the job failed, and 3 that it completed with error rows.
"""

import json
import os
import resource
import shutil
import signal
from datetime import date
from typing import NamedTuple

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import batchrun
from batchrun.core.errors import JobError
from tests.support.cases import slow_after
from tests.support.command import prompts, run_command, wait_until, wait_until_loading
from tests.support.models import prose

STOPPED_STATUS = 75  # The exit status of a job that a signal has stopped.


class FinishedProcess(NamedTuple):
    summary: dict | None
    log: str


def wait_for_exit(process, status):
    """Wait for a job that was started, and check its exit status."""
    printed, log = process.communicate(timeout=100)
    assert process.returncode == status, log
    assert "Traceback" not in log, log
    summary = json.loads(printed) if printed else None
    return FinishedProcess(summary, log)


def workers_of(process):
    return psutil.Process(process.pid).children()


def error_codes_by_id(job):
    return {row["id"]: row["error_code"] for row in job.rows().values() if row["error_code"]}


def record_blocked_until(gate):
    """Return a record that the worker answers last, and only when the file `gate` exists."""
    return {"id": "last", "prompt": f"~wait {gate}"}


@pytest.mark.parametrize("stop_signal", slow_after(1, [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]))
@pytest.mark.parametrize("num_signals", slow_after(1, [2, 1]))
def test_a_signal_to_the_whole_group_saves_finished_rows(quick_job, stop_signal, num_signals):
    quick_job.write(prompts(5000))
    process = quick_job.start("--workers", "2", env={"STEP_SECONDS": "0.05"})
    wait_until(quick_job.plain_rows)
    workers = workers_of(process)
    for _ in range(num_signals):
        os.killpg(process.pid, stop_signal)

    summary, log = wait_for_exit(process, STOPPED_STATUS)
    assert summary["computed"] == len(quick_job.plain_rows())
    assert stop_signal.name in log
    assert not quick_job.succeeded
    assert [worker.is_running() for worker in workers] == [False, False]

    assert quick_job.run()["skipped"] == summary["computed"]
    quick_job.assert_complete(5000)


def test_a_signal_stops_a_job_while_the_model_loads(quick_job, tmp_path):
    quick_job.write(prompts(3))
    process = quick_job.start(env={"LOAD_GATE": str(tmp_path / "never")})
    wait_until(lambda: workers_of(process))
    process.terminate()
    assert wait_for_exit(process, STOPPED_STATUS).summary["computed"] == 0


@pytest.mark.parametrize(
    ("fault", "message"), slow_after(1, [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "hung for 3 s")])
)
@pytest.mark.slow
def test_a_real_worker_that_dies_or_hangs_is_replaced(job, fault, message):
    job.write([{"id": number, "prompt": prose(number, 5), "max_tokens": 40} for number in range(120)])
    process = job.start("--execution", "full", "--stall-timeout", "3")
    wait_until(job.plain_rows)
    (worker,) = workers_of(process)
    worker.send_signal(fault)

    summary, log = wait_for_exit(process, status=0)
    assert message in log
    assert summary["computed"] == 120
    assert not worker.is_running()
    job.assert_complete(120)


@pytest.mark.parametrize("poison", slow_after(2, ["die", "raise", "hang"]))
def test_a_request_that_keeps_killing_workers_is_isolated(quick_job, tmp_path, poison):
    # This request kills a worker only the first time, so its retry must succeed.
    unlucky = {"id": "unlucky", "prompt": f"die-once {tmp_path / 'died'}"}
    quick_job.write([*prompts(60), {"id": "poison", "prompt": poison}, unlucky])
    quick_job.run("--workers", "2", "--stall-timeout", "2", status=3)
    assert error_codes_by_id(quick_job) == {"poison": "worker_crashed"}
    quick_job.assert_complete(62)


@pytest.mark.parametrize(
    ("fault", "num_good", "num_failing"),
    slow_after(4, [("die", 0, 1), ("die", 0, 30), ("die", 50, 30), ("nan", 0, 3), ("nan", 2, 200)]),
)
def test_mass_failure_stops_the_job_and_blames_the_model_or_the_machine(quick_job, fault, num_good, num_failing):
    # Give each failing request its own token limit, since equal requests would be computed only once. Requests are
    # sorted by system prompt, so the "late" ones come after the good ones, which have none.
    failing = [
        {"id": f"f{number}", "prompt": fault, "system": "late", "max_tokens": number + 1}
        for number in range(num_failing)
    ]
    quick_job.write(prompts(num_good) + failing)
    quick_job.run("--allow-errors", status=1)
    assert "the model or the machine" in quick_job.log
    assert not quick_job.succeeded
    if num_good == 0:
        assert not quick_job.plain_rows()


def test_workers_that_cannot_load_stop_the_job(quick_job):
    quick_job.write(prompts(3))
    quick_job.run(status=1, env={"DIE_AT_LOAD": "1"})
    assert "as far as loading" in quick_job.log
    assert not quick_job.output.exists()


def test_a_model_that_gives_only_nan_stops_the_job(job, tmp_path):
    weights = load_file(job.model / "model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    job.model = shutil.copytree(job.model, tmp_path / "model")
    save_file(weights, job.model / "model.safetensors")
    job.write(prompts(3))
    job.run(status=1)
    assert "not finite" in job.log
    assert not job.output.exists()


def test_weights_that_change_before_a_worker_loads_them_stop_the_job(quick_job, tmp_path):
    gate = tmp_path / "gate"
    quick_job.write(prompts(3))
    process = quick_job.start(env={"LOAD_GATE": str(gate)}, is_warm=True)
    wait_until_loading(process)  # The weights have been hashed by then.
    (quick_job.model / "model.safetensors").write_text("other")
    gate.touch()
    assert "changed during the run" in wait_for_exit(process, status=1).log
    assert not quick_job.plain_rows()


def test_a_full_disk_loses_nothing(quick_job):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    quick_job.write(prompts(1000))
    quick_job.run("--limit", "10")
    quick_job.run(status=1, preexec_fn=limit_file_size)
    assert "cannot write to" in quick_job.log
    assert len(quick_job.plain_rows()) >= 10
    assert not quick_job.succeeded
    assert not list((quick_job.output / "_batchrun" / "tmp").iterdir())

    quick_job.run()
    quick_job.assert_complete(1000)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: data[: len(data) // 2], id="cut"),
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data.replace(b"length", b"lenxth", 1), id="one byte"),
    ],
)
def test_a_damaged_part_is_set_aside_and_only_its_rows_are_redone(quick_job, damage):
    quick_job.write(prompts(30))
    quick_job.run("--limit", "10")
    (part,) = quick_job.output.glob("*.arrow")
    quick_job.run()
    damaged_bytes = damage(part.read_bytes())
    part.write_bytes(damaged_bytes)

    with pytest.raises(JobError, match="is damaged"):
        batchrun.read_results(quick_job.output)
    status = quick_job.status()
    assert status["missing"] == 10
    assert status["damaged_parts"] == [part.name]

    assert quick_job.run()["computed"] == 10
    assert f"{part.name} is damaged" in quick_job.log
    (set_aside,) = (quick_job.output / "_batchrun" / "damaged").iterdir()
    assert set_aside.read_bytes() == damaged_bytes
    quick_job.assert_complete(30)


def test_two_concurrent_runs_of_one_shard_warn_and_leave_each_row_once(quick_job, tmp_path):
    gate = tmp_path / "gate"
    quick_job.write([*prompts(40), record_blocked_until(gate)])
    processes = [quick_job.start(is_warm=True), quick_job.start(is_warm=True)]
    wait_until(lambda: len(list(quick_job.output.glob("_batchrun/runs/*"))) == 2)
    wait_until(lambda: len(quick_job.plain_rows()) > 41)  # There are 41 requests, so some are now stored twice.
    assert quick_job.status()["running"] == 2

    gate.touch()
    logs = "".join(wait_for_exit(process, status=0).log for process in processes)
    assert "running the same rows" in logs
    assert "stored twice" in logs
    quick_job.assert_complete(41)


def test_a_manifest_that_changes_during_the_run_leaves_the_job_unfinished(quick_job, tmp_path):
    gate = tmp_path / "gate"
    records = [*prompts(40), record_blocked_until(gate)]
    quick_job.write(records)
    process = quick_job.start(is_warm=True)
    wait_until(quick_job.plain_rows)
    quick_job.write([*records, {"id": "new", "prompt": "p"}])
    gate.touch()
    assert "changed during the run" in wait_for_exit(process, status=1).log
    assert not quick_job.succeeded

    assert quick_job.run()["computed"] == 1
    quick_job.assert_complete(42)


def test_the_date_in_a_template_is_pinned(job, tmp_path):
    job.model = shutil.copytree(job.model, tmp_path / "model")
    (job.model / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}")
    job.write([{"id": number, "prompt": "the same", "max_tokens": 8} for number in range(2)])
    # These time zones are 26 hours apart, so their dates always differ.
    earlier_day = {"TZ": "WEST+12"}
    later_day = {"TZ": "EAST-14"}
    job.run("--limit", "1", env=earlier_day)
    job.run(env=later_day)
    first, second = job.rows().values()
    assert first["token_ids"] == second["token_ids"]
    assert first["fingerprint"] == second["fingerprint"]

    # The identity file describes the model that wrote the rows, and records the date that the first run used.
    identity = json.loads((job.output / "_batchrun" / "identities" / f"{first['fingerprint']}.json").read_text())
    pinned_date = date.fromisoformat(identity["meaning"]["date"])
    rendered = run_command("render", *job.arguments(), env=later_day).stdout
    assert f"{pinned_date:%d %b %Y} the same" in rendered
