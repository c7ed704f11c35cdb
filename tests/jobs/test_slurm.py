"""Tests jobs on a real, private one-node SLURM cluster, and the script that `batchrun submit` writes."""

import json
import os
import shlex
import socket
from pathlib import Path

import pytest

from batchrun.jobs.records import Submission
from batchrun.jobs.slurm.queue import queued_tasks
from tests.support.cases import slow_after
from tests.support.command import prompts, run_command, wait_until
from tests.support.models import SMOL, prose
from tests.support.slurm import private_slurm, why_unavailable

# This script prints "JOB_ID TASK_ID" lines. Our job 7 is on the remote cluster "far", and our job 8 is on the local
# cluster "home", where an unrelated job also has the id 7.
FAKE_SQUEUE = """
case "$*" in
    *--all*--clusters=far*) echo "CLUSTER: far"; echo 7 1;;
    *--all*) echo 7 5; echo 8 2;;
esac
"""


@pytest.fixture(scope="module")
def slurm():
    reason = why_unavailable()
    if reason:
        assert not os.environ.get("BATCHRUN_REQUIRE_SLURM"), reason
        pytest.skip(reason)
    with private_slurm() as cluster:
        yield cluster


@pytest.fixture
def dead_endpoint():
    """Yield the URL of a loopback port that is bound but not listening, so that it refuses every connection."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}"


def shell_command(job):
    return shlex.join([*job.command, *job.arguments()])


def sbatch(slurm, job, *options, launcher=""):
    """Submit the job with plain sbatch, and wait for it to end. `launcher` is shell text to put before the command."""
    log = job.manifest.with_name("slurm.log")
    command = launcher + shell_command(job)
    job_id = slurm("sbatch", "--parsable", f"--output={log}", "--open-mode=append", *options, "--wrap", command)
    slurm.wait_for(job_id.strip())
    job.log = log.read_text()


def submit(slurm, job, *flags):
    """Run `batchrun submit`, and return its report."""
    process = run_command("submit", *job.arguments("--json", *flags), env=slurm.environment)
    return json.loads(process.stdout)


def logs_of(job):
    return "".join(path.read_text() for path in (job.output / "_batchrun" / "logs").iterdir())


def queued_name(slurm, job_id):
    return slurm("squeue", "--noheader", f"--jobs={job_id}", "--format=%j").removesuffix("\n")


def slow_records():
    """Return enough work that the job is still running when the test interrupts it."""
    return [{"id": number, "prompt": prose(number, 5), "max_tokens": 60} for number in range(3000)]


def test_resubmitting_subsets_of_an_array_finishes_the_job(slurm, quick_job):
    job = quick_job
    job.write(prompts(120))
    # Tasks 2, 3 and 5 exit before they start batchrun.
    sbatch(slurm, job, "--array=0-5", launcher="case $SLURM_ARRAY_TASK_ID in 2|3|5) exit;; esac; ")
    assert job.status()["unfinished_array"] == "2-3,5"

    sbatch(slurm, job, "--array=2,5")
    assert job.status()["unfinished_shards"] == [3]
    assert not job.succeeded

    sbatch(slurm, job, "--array=2-3")
    job.assert_complete(120)
    assert "twice" not in job.log  # No row was reported as "stored twice".


def test_a_first_array_with_gaps_does_nothing(slurm, quick_job):
    quick_job.write(prompts(5))
    sbatch(slurm, quick_job, "--array=1,3")
    assert quick_job.log.count("cannot be known") == 2  # Both tasks report that they cannot work out their shard.
    assert not quick_job.output.exists()


@pytest.mark.parametrize(
    ("options", "launcher", "num_runs"),
    slow_after(2, [(["--ntasks=3"], "srun ", 3), (["--ntasks=3"], "", 1), (["--array=1-2", "--ntasks=2"], "srun ", 4)]),
)
def test_tasks_split_the_job_only_under_srun(slurm, quick_job, options, launcher, num_runs):
    quick_job.write(prompts(60))
    sbatch(slurm, quick_job, *options, launcher=launcher)
    quick_job.assert_complete(60)
    assert len(list(quick_job.output.glob("*.arrow"))) == num_runs
    assert "twice" not in quick_job.log


def test_submit_sends_only_unfinished_shards_and_needs_no_network(slurm, job, tmp_path, dead_endpoint):
    # The path, the system prompt and the job's name all need quoting, for the shell or for sbatch.
    folder = tmp_path / 'it\'s 100% "odd" $(touch x)'
    system_prompt = "`a`\n'b'"
    job_name = 'a "b" #c'
    folder.mkdir()
    job.manifest = folder / "jobs.jsonl"
    job.output = folder / "jobs.results"
    job.model = SMOL
    job.write(prompts(6))
    job.run("--shard", "0/2", "--system", system_prompt)

    sbatch_options = ["--job-name", job_name, f"--export=ALL,HF_ENDPOINT={dead_endpoint}"]
    flags = ["--system", system_prompt, "--shards=2", "--hold", "--", *sbatch_options]
    report = submit(slurm, job, *flags)
    assert report["shards"] == [1]
    assert queued_name(slurm, report["job_id"]) == job_name
    assert submit(slurm, job, *flags)["job_id"] is None  # The shard is already queued.
    assert job.status()["command"].startswith("batchrun submit ")
    slurm("scancel", report["job_id"])

    # The saved script works by itself too.
    (script,) = job.output.rglob("*.sh")
    job_id = slurm("sbatch", "--parsable", script).strip()
    assert queued_name(slurm, job_id) == job_name
    slurm("scontrol", "release", job_id)
    slurm.wait_for(job_id)
    job.assert_complete(6)
    assert "0 already done" in logs_of(job)
    assert submit(slurm, job, *flags)["shards"] == []


@pytest.mark.slow
def test_a_job_requeues_itself_at_the_warning_a_bounded_number_of_times(slurm, job):
    job.write(slow_records())
    # The script asks for a warning signal 60 seconds before the time limit. The limit is one minute, so SLURM sends
    # the first warning soon after the start.
    job_id = submit(slurm, job, "--execution=full", "--shards=1", "--max-requeues=1", "--time=1")["job_id"]
    wait_until(lambda: "requeueing" in logs_of(job))
    slurm("scontrol", "update", f"JobId={job_id}", "TimeLimit=30")
    saved_at_requeue = len(job.plain_rows())
    wait_until(lambda: len(job.plain_rows()) > saved_at_requeue, seconds=200)

    slurm("scancel", "--batch", "--signal=USR1", job_id)  # Send the second warning by hand.
    slurm.wait_for(job_id)
    assert "giving up after 1 requeue" in logs_of(job)
    assert "stopped by SIGTERM" in logs_of(job)
    assert not job.succeeded

    total_saved = len(job.plain_rows())
    slurm.wait_for(submit(slurm, job)["job_id"])
    assert f"{total_saved:,} already done" in logs_of(job)
    job.assert_complete(3000)


@pytest.mark.slow
def test_a_cancelled_job_saves_and_does_not_requeue(slurm, job):
    job.write(slow_records())
    job_id = submit(slurm, job, "--execution=full", "--shards=1")["job_id"]
    wait_until(job.plain_rows)
    slurm("scancel", job_id)
    slurm.wait_for(job_id)
    assert f"{len(job.plain_rows()):,} computed" in logs_of(job)
    assert "requeueing" not in logs_of(job)


def test_a_dry_run_prints_the_script_and_touches_nothing(job):
    job.write(prompts(30))
    flags = ["--dry-run", "--shards=4", "--max-running=2", "--cache-size=1GB", "--", "-p", "gpu", "--time=4:00:00"]
    script = run_command("submit", *job.arguments(*flags)).stdout
    assert {"#SBATCH --array=0-3%2", "#SBATCH -p gpu", "#SBATCH --time=4:00:00"} <= set(script.splitlines())
    assert "--cache-size=1000000000B" in script
    assert not job.output.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--shards"),
        (["--shards=2", "--array=0-9"], "--array"),
        (["--shards=2", "--comment=a\nb"], "control character"),
    ],
)
def test_submit_refuses_missing_and_unusable_options(job, flags, message):
    job.write(prompts(3))
    assert message in run_command("submit", *job.arguments("--dry-run", *flags), status=2).stderr


@pytest.mark.slow
def test_queued_tasks_are_found_despite_hidden_partitions_and_squeue_filters(slurm, job):
    job.write(prompts(8))
    slurm("scontrol", "create", "PartitionName=unseen", "Nodes=ALL", "Hidden=YES")
    job_id = submit(slurm, job, "--shards=2", "--", "--hold", "--partition=unseen")["job_id"]
    filters = {"SQUEUE_STATES": "RUNNING", "SQUEUE_NAMES": "other", "SQUEUE_PARTITION": "none"}
    log = run_command("submit", *job.arguments("--shards=2"), env=slurm.environment | filters).stderr
    slurm("scancel", job_id)
    assert "shards 0-1 are already queued" in log
    assert "submitted" not in log


def test_each_job_is_looked_up_on_the_cluster_that_it_was_submitted_to(tmp_path, monkeypatch):
    for name, script in {"scontrol": "echo 'ClusterName = home'", "squeue": FAKE_SQUEUE}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    other_fields = {"job": None, "shards": 9, "sbatch_options": [], "max_requeues": 0, "max_running": None}
    submissions = [
        Submission(slurm_job_id="7", cluster="far", **other_fields),
        Submission(slurm_job_id="8", cluster="home", **other_fields),
    ]
    assert queued_tasks(submissions) == {1, 2}


@pytest.mark.slow
def test_a_step_started_from_an_interactive_shell_splits_the_job(slurm, quick_job):
    quick_job.write(prompts(40))
    command = shell_command(quick_job)
    unsplit_output = Path(f"{quick_job.output}-alone")
    # Simulate a user typing two commands into the shell of `srun --pty`. The first must run the whole job by itself,
    # and the second must split it into four shards. Only task 0 has the terminal, so the other task does nothing.
    typed_commands = f"{command} --output={unsplit_output}; srun --overlap --overcommit -n4 {command}"
    in_first_task = f"[ $SLURM_PROCID != 0 ] || ({typed_commands})"
    interactive_shell = shlex.join(["srun", "--pty", "--overcommit", "-n2", "sh", "-c", in_first_task])
    slurm("script", "-qec", interactive_shell, "/dev/null")  # `script` supplies a terminal.

    quick_job.assert_complete(40)
    # The fourth dash-separated field of a result file's name is its shard, then "by" and the manifest's digest.
    shard_tags = [part.name.split("-")[3] for part in quick_job.output.glob("*.arrow")]
    assert sorted(tag.partition("by")[0] for tag in shard_tags) == ["0of4", "1of4", "2of4", "3of4"]
    assert all("-0of1-" in part.name for part in unsplit_output.glob("*.arrow"))
