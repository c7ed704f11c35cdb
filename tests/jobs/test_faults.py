"""Signals, lost workers, and damage to the files around a job."""

import json
import os
import resource
import shutil
import signal
from datetime import date

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import batchrun
from batchrun.core.errors import JobError
from tests.support.cases import quick
from tests.support.command import prompts, run_command, wait_until
from tests.support.models import prose


def finish(process, status):
    printed, log = process.communicate(timeout=100)
    assert process.returncode == status and "Traceback" not in log, log
    return json.loads(printed) if printed else None, log


def error_codes(job):
    return {key[0]: row["error_code"] for key, row in job.rows().items() if row["error_code"]}


@pytest.mark.parametrize("number", quick(1, [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]))
@pytest.mark.parametrize("times", quick(1, [2, 1]))
def test_a_signal_to_the_whole_group_saves_finished_rows(quick_job, number, times):
    quick_job.write(prompts(5000))
    process = quick_job.start("--workers", "2", env={"STEP_SECONDS": "0.05"})
    wait_until(quick_job.plain_rows)
    workers = psutil.Process(process.pid).children()
    for _ in range(times):
        os.killpg(process.pid, number)
    summary, log = finish(process, 75)
    assert summary["computed"] == len(quick_job.plain_rows()) and number.name in log and not quick_job.succeeded
    assert len(workers) == 2 and not any(each.is_running() for each in workers)
    assert quick_job.run()["skipped"] == summary["computed"]
    quick_job.assert_complete(5000)


def test_a_signal_while_the_model_loads(quick_job, tmp_path):
    quick_job.write(prompts(3))
    process = quick_job.start(env={"LOAD_GATE": str(tmp_path / "never")})
    wait_until(psutil.Process(process.pid).children)
    process.terminate()
    assert finish(process, 75)[0]["computed"] == 0


@pytest.mark.parametrize(
    ("number", "said"), quick(1, [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "hung for 3 s")])
)
@pytest.mark.slow
def test_a_real_worker_that_dies_or_hangs_is_replaced(job, number, said):
    job.write([{"id": n, "prompt": prose(n, 5), "max_tokens": 40} for n in range(120)])
    process = job.start("--execution", "full", "--stall-timeout", "3")
    wait_until(job.plain_rows)
    (worker,) = psutil.Process(process.pid).children()
    worker.send_signal(number)
    summary, log = finish(process, 0)
    assert said in log and summary["computed"] == 120 and not worker.is_running()
    job.assert_complete(120)


@pytest.mark.parametrize("poison", quick(2, ["die", "raise", "hang"]))
def test_a_request_that_keeps_killing_workers_is_isolated(quick_job, tmp_path, poison):
    unlucky = {"id": "unlucky", "prompt": f"die-once {tmp_path / 'died'}"}
    quick_job.write([*prompts(60), {"id": "poison", "prompt": poison}, unlucky])
    quick_job.run("--workers", "2", "--stall-timeout", "2", status=3)
    assert error_codes(quick_job) == {"poison": "worker_crashed"}
    quick_job.assert_complete(62)


@pytest.mark.parametrize(
    ("prompt", "good", "count"),
    quick(4, [("die", 0, 1), ("die", 0, 30), ("die", 50, 30), ("nan", 0, 3), ("nan", 2, 200)]),
)
def test_when_nearly_everything_fails_the_rows_are_not_blamed(quick_job, prompt, good, count):
    failing = [{"id": f"f{n}", "prompt": prompt, "system": "late", "max_tokens": n + 1} for n in range(count)]
    quick_job.write([*prompts(good), *failing])
    quick_job.run("--allow-errors", status=1)
    assert "the model or the machine" in quick_job.log and not quick_job.succeeded
    assert good or not quick_job.plain_rows()


def test_workers_that_cannot_load_stop_the_job(quick_job):
    quick_job.write(prompts(3))
    quick_job.run(status=1, env={"DIE_AT_LOAD": "1"})
    assert "as far as loading" in quick_job.log and not quick_job.output.exists()


def test_a_model_that_gives_only_nan_stops_the_job(job, tmp_path):
    weights = load_file(job.model / "model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    job.model = shutil.copytree(job.model, tmp_path / "model")
    save_file(weights, job.model / "model.safetensors")
    job.write(prompts(3))
    job.run(status=1)
    assert "not finite" in job.log and not job.output.exists()


def test_weights_that_change_before_a_worker_loads_them_stop_the_job(quick_job, tmp_path):
    quick_job.write(prompts(3))
    process = quick_job.start(env={"LOAD_GATE": str(tmp_path / "gate")})
    wait_until(psutil.Process(process.pid).children)
    (quick_job.model / "model.safetensors").write_text("other")
    (tmp_path / "gate").touch()
    assert "changed during the run" in finish(process, 1)[1] and not quick_job.plain_rows()


def test_a_full_disk_loses_nothing(quick_job):
    quick_job.write(prompts(1000))
    quick_job.run("--limit", "10")
    quick_job.run(status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert "cannot write to" in quick_job.log and len(quick_job.plain_rows()) >= 10 and not quick_job.succeeded
    assert not list((quick_job.output / "_batchrun" / "tmp").iterdir())
    quick_job.run()
    quick_job.assert_complete(1000)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data.replace(b"length", b"lenxth", 1)],
    ids=["cut", "empty", "one byte"],
)
def test_a_damaged_part_is_set_aside_and_only_its_rows_are_redone(quick_job, damage):
    quick_job.write(prompts(30))
    quick_job.run("--limit", "10")
    (part,) = quick_job.output.glob("*.arrow")
    quick_job.run()
    part.write_bytes(damaged := damage(part.read_bytes()))
    with pytest.raises(JobError, match="is damaged"):
        batchrun.read_results(quick_job.output)
    assert (quick_job.status()["missing"], quick_job.status()["damaged_parts"]) == (10, [part.name])
    assert quick_job.run()["computed"] == 10 and f"{part.name} is damaged" in quick_job.log
    assert [each.read_bytes() for each in (quick_job.output / "_batchrun" / "damaged").iterdir()] == [damaged]
    quick_job.assert_complete(30)


def test_two_runs_of_one_shard_are_told_and_leave_each_row_once(quick_job, tmp_path):
    quick_job.write([*prompts(40), {"id": "last", "prompt": f"~wait {tmp_path / 'gate'}"}])
    processes = [quick_job.start(), quick_job.start()]
    wait_until(lambda: len(list(quick_job.output.glob("_batchrun/runs/*"))) == 2)
    wait_until(lambda: len(quick_job.plain_rows()) > 41)
    assert quick_job.status()["running"] == 2
    (tmp_path / "gate").touch()
    logs = "".join(finish(process, 0)[1] for process in processes)
    assert "running the same rows" in logs and "stored twice" in logs
    quick_job.assert_complete(41)


def test_a_manifest_that_changes_during_the_run(quick_job, tmp_path):
    records = [*prompts(40), {"id": "last", "prompt": f"~wait {tmp_path / 'gate'}"}]
    quick_job.write(records)
    process = quick_job.start()
    wait_until(quick_job.plain_rows)
    quick_job.write([*records, {"id": "new", "prompt": "p"}])
    (tmp_path / "gate").touch()
    assert "changed during the run" in finish(process, 1)[1] and not quick_job.succeeded
    assert quick_job.run()["computed"] == 1
    quick_job.assert_complete(42)


def test_the_date_in_a_template_is_pinned(job, tmp_path):
    job.model = shutil.copytree(job.model, tmp_path / "model")
    (job.model / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}")
    job.write([{"id": n, "prompt": "the same", "max_tokens": 8} for n in range(2)])
    early, late = {"TZ": "WEST+12"}, {"TZ": "EAST-14"}  # 26 hours apart, so never on the same day.
    job.run("--limit", "1", env=early)
    job.run(env=late)
    first, second = job.rows().values()
    assert (first["token_ids"], first["fingerprint"]) == (second["token_ids"], second["fingerprint"])
    pinned = json.loads((job.output / "_batchrun" / "identities" / f"{first['fingerprint']}.json").read_text())
    rendered = run_command("render", *job.arguments(), env=late).stdout
    assert f"{date.fromisoformat(pinned['meaning']['date']):%d %b %Y} the same" in rendered
