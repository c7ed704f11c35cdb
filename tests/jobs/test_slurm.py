"""Jobs under a real SLURM, and the script that `submit` writes for it."""

import json
import os
import shlex
from pathlib import Path

import pytest

from batchrun.jobs.records import Submission
from batchrun.jobs.slurm.queue import queued_tasks
from tests.support.cases import quick
from tests.support.command import prompts, run_command, wait_until
from tests.support.models import SMOL, prose
from tests.support.slurm import private_slurm, why_unavailable


@pytest.fixture(scope="module")
def slurm():
    if reason := why_unavailable():
        assert not os.environ.get("BATCHRUN_REQUIRE_SLURM"), reason
        pytest.skip(reason)
    with private_slurm() as running:
        yield running


def sbatch(slurm, job, *options, launcher=""):
    command = launcher + shlex.join([*job.command, *job.arguments()])
    log = job.manifest.with_name("slurm.log")
    job_id = slurm("sbatch", "--parsable", f"--output={log}", "--open-mode=append", *options, "--wrap", command)
    slurm.wait_for(job_id.strip())
    job.log = log.read_text()


def submit(slurm, job, *flags):
    done = run_command("submit", *job.arguments("--json", *flags), env=slurm.environment)
    return json.loads(done.stdout)


def logs_of(job):
    return "".join(path.read_text() for path in (job.output / "_batchrun" / "logs").iterdir())


def test_an_array_then_subsets_of_it(slurm, quick_job):
    job = quick_job
    job.write(prompts(120))
    sbatch(slurm, job, "--array=0-5", launcher="case $SLURM_ARRAY_TASK_ID in 2|3|5) exit;; esac; ")
    assert job.status()["unfinished_array"] == "2-3,5"
    sbatch(slurm, job, "--array=2,5")
    assert job.status()["unfinished_shards"] == [3] and not job.succeeded
    sbatch(slurm, job, "--array=2-3")
    job.assert_complete(120)
    assert "twice" not in job.log


def test_a_first_array_with_gaps_does_nothing(slurm, quick_job):
    quick_job.write(prompts(5))
    sbatch(slurm, quick_job, "--array=1,3")
    assert quick_job.log.count("cannot be known") == 2 and not quick_job.output.exists()


@pytest.mark.parametrize(
    ("options", "launcher", "runs"),
    quick(2, [(["--ntasks=3"], "srun ", 3), (["--ntasks=3"], "", 1), (["--array=1-2", "--ntasks=2"], "srun ", 4)]),
)
def test_tasks_split_the_job_only_under_srun(slurm, quick_job, options, launcher, runs):
    quick_job.write(prompts(60))
    sbatch(slurm, quick_job, *options, launcher=launcher)
    quick_job.assert_complete(60)
    assert len(list(quick_job.output.glob("*.arrow"))) == runs and "twice" not in quick_job.log


def test_submit_sends_only_unfinished_shards_and_needs_no_network(slurm, job, tmp_path):
    folder = tmp_path / 'it\'s 100% "odd" $(touch x)'
    folder.mkdir()
    job.manifest, job.output, job.model = folder / "jobs.jsonl", folder / "jobs.results", SMOL
    job.write(prompts(6))
    job.run("--shard", "0/2", "--system", "`a`\n'b'")
    flags = [
        "--system",
        "`a`\n'b'",
        "--shards=2",
        "--hold",
        "--",
        "--job-name",
        'a "b" #c',
        "--export=ALL,HF_ENDPOINT=http://127.0.0.1:9",
    ]
    sent = submit(slurm, job, *flags)
    assert (
        sent["shards"] == [1]
        and slurm("squeue", "--noheader", f"--jobs={sent['job_id']}", "--format=%j") == 'a "b" #c\n'
    )
    assert submit(slurm, job, *flags)["job_id"] is None
    assert job.status()["command"].startswith("batchrun submit ")
    slurm("scancel", sent["job_id"])

    (script,) = job.output.rglob("*.sh")
    by_hand = slurm("sbatch", "--parsable", script).strip()
    assert slurm("squeue", "--noheader", f"--jobs={by_hand}", "--format=%j") == 'a "b" #c\n'
    slurm("scontrol", "release", by_hand)
    slurm.wait_for(by_hand)
    job.assert_complete(6)
    assert "0 already done" in logs_of(job) and submit(slurm, job, *flags)["shards"] == []


@pytest.mark.slow
def test_a_job_requeues_itself_at_the_warning_a_bounded_number_of_times(slurm, job):
    job.write([{"id": n, "prompt": prose(n, 5), "max_tokens": 60} for n in range(3000)])
    # SLURM itself sends the first warning: the limit is nearer than the script's margin from the start.
    job_id = submit(slurm, job, "--execution=full", "--shards=1", "--max-requeues=1", "--time=1")["job_id"]
    wait_until(lambda: "requeueing" in logs_of(job))
    slurm("scontrol", "update", f"JobId={job_id}", "TimeLimit=30")
    saved = len(job.plain_rows())
    wait_until(lambda: len(job.plain_rows()) > saved, 200)
    slurm("scancel", "--batch", "--signal=USR1", job_id)
    slurm.wait_for(job_id)
    assert "giving up after 1 requeue" in logs_of(job) and "stopped by SIGTERM" in logs_of(job) and not job.succeeded

    saved = len(job.plain_rows())
    slurm.wait_for(submit(slurm, job)["job_id"])
    assert f"{saved:,} already done" in logs_of(job)
    job.assert_complete(3000)


@pytest.mark.slow
def test_a_cancelled_job_saves_and_does_not_requeue(slurm, job):
    job.write([{"id": n, "prompt": prose(n, 5), "max_tokens": 60} for n in range(3000)])
    job_id = submit(slurm, job, "--execution=full", "--shards=1")["job_id"]
    wait_until(job.plain_rows)
    slurm("scancel", job_id)
    slurm.wait_for(job_id)
    assert f"{len(job.plain_rows()):,} computed" in logs_of(job) and "requeueing" not in logs_of(job)


def test_a_dry_run_prints_the_script_and_touches_nothing(job):
    job.write(prompts(30))
    flags = ["--dry-run", "--shards=4", "--max-running=2", "--cache-size=1GB", "--", "-p", "gpu", "--time=4:00:00"]
    script = run_command("submit", *job.arguments(*flags)).stdout
    assert {"#SBATCH --array=0-3%2", "#SBATCH -p gpu", "#SBATCH --time=4:00:00"} <= set(script.splitlines())
    assert "--cache-size=1000000000B" in script and not job.output.exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "--shards"),
        (["--shards=2", "--array=0-9"], "--array"),
        (["--shards=2", "--comment=a\nb"], "control character"),
    ],
)
def test_what_submit_refuses(job, flags, said):
    job.write(prompts(3))
    assert said in run_command("submit", *job.arguments("--dry-run", *flags), status=2).stderr


@pytest.mark.slow
def test_waiting_tasks_are_seen_whatever_would_narrow_the_listing(slurm, job):
    job.write(prompts(8))
    slurm("scontrol", "create", "PartitionName=unseen", "Nodes=ALL", "Hidden=YES")
    first = submit(slurm, job, "--shards=2", "--", "--hold", "--partition=unseen")
    narrowed = slurm.environment | {"SQUEUE_STATES": "RUNNING", "SQUEUE_NAMES": "other", "SQUEUE_PARTITION": "none"}
    again = run_command("submit", *job.arguments("--shards=2"), env=narrowed)
    slurm("scancel", first["job_id"])
    assert "shards 0-1 are already queued" in again.stderr and "submitted" not in again.stderr


def test_the_cluster_that_took_a_job_is_the_one_asked(tmp_path, monkeypatch):
    programs = {
        "scontrol": "echo 'ClusterName = home'",
        "squeue": 'case "$*" in *--all*--clusters=far*) echo "CLUSTER: far"; echo 7 1;; '
        "*--all*) echo 7 5; echo 8 2;; esac",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    common = {"job": None, "shards": 9, "sbatch_options": [], "max_requeues": 0, "max_running": None}
    earlier = [Submission(slurm_job_id=x, cluster=y, **common) for x, y in (("7", "far"), ("8", "home"))]
    assert queued_tasks(earlier) == {1, 2}


@pytest.mark.slow
def test_a_step_started_from_an_interactive_shell_splits_the_job(slurm, quick_job):
    quick_job.write(prompts(40))
    command = shlex.join([*quick_job.command, *quick_job.arguments()])
    inner = f"{command} --output={quick_job.output}-alone; srun --overlap --overcommit -n4 {command}"
    slurm(
        "script",
        "-qec",
        shlex.join(["srun", "--pty", "--overcommit", "-n2", "sh", "-c", f"[ $SLURM_PROCID != 0 ] || ({inner})"]),
        "/dev/null",
    )
    quick_job.assert_complete(40)
    assert sorted(each.name.split("-")[3] for each in quick_job.output.glob("*.arrow")) == [f"{x}of4" for x in range(4)]
    assert all("-0of1-" in each.name for each in Path(f"{quick_job.output}-alone").glob("*.arrow"))
