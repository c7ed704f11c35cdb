"""Tests `batchrun status` at each stage of one job.

A stored row is "stale" if its request or the model has changed since it was computed.
"""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks.stand_in import save_empty_model
from tests.support.command import STAND_IN, JobFolder, prompts, run_command

AWKWARD_SYSTEM_MESSAGE = 'it\'s $(touch pwned) "x"\n--'  # The command that status prints must quote it.


def run_in_bash(command, folder):
    """Run a `batchrun ...` command line with a worker that needs no model, and return its summary."""
    # Define `batchrun` as a shell function, so that the command line can run exactly as it was printed.
    shell_function = f'batchrun() {{ {sys.executable} {" ".join(STAND_IN[1:])} --json "$@"; }}; '
    process = subprocess.run(["bash", "-c", shell_function + command], cwd=folder, capture_output=True, check=True)
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """Record the status after each stage: running two of three shards, editing a prompt, finishing, changing models."""
    folder = tmp_path_factory.mktemp("status")
    job = JobFolder(folder, save_empty_model(folder / "model"), STAND_IN)
    stages = SimpleNamespace(folder=folder)
    records = [*prompts(40), {"id": "bad", "prompt": 5}]
    job.write(records)
    flags = ["--system", AWKWARD_SYSTEM_MESSAGE, "--stop=-a", "--allow-errors"]
    stages.shard_0_summary = job.run("--shard", "0/3", *flags)
    stages.shard_2_summary = job.run("--shard", "2/3", *flags)
    stages.partial = job.status()

    stored_id = next(row_id for row_id, _ in job.rows() if row_id != "bad")
    records[int(stored_id)]["prompt"] = "edited"
    job.write(records)
    stages.edited = job.status("--manifest", job.manifest)

    # The last line of the plain-text status is the command that finishes the job.
    command = run_command("status", "--manifest", job.manifest).stdout.splitlines()[-1]
    stages.finishing_summary = run_in_bash(command, folder)
    stages.finished = job.status()

    (job.model / "model.safetensors").write_text("other")
    stages.with_other_model = job.status("--model", job.model)
    return stages


def test_each_shard_has_the_rows_that_its_run_computed(stages):
    stored = [shard["done"] + shard["failed"] for shard in stages.partial["shards"]]
    assert stored == [stages.shard_0_summary["computed"], 0, stages.shard_2_summary["computed"]]


def test_a_shard_that_has_not_run_is_unfinished(stages):
    assert stages.partial["unfinished_shards"] == [1]
    assert stages.partial["stale"] == 0
    assert stages.partial["complete"] is False


def test_the_time_left_is_estimated(stages):
    assert stages.partial["shards"][0]["rate"] > 0
    assert stages.partial["seconds_left"] is not None


def test_an_edited_row_is_stale(stages):
    assert stages.edited["stale"] == 1


def test_the_printed_command_computes_the_missing_and_stale_rows(stages):
    assert stages.finishing_summary["computed"] == stages.partial["missing"] + 1  # The 1 is the edited row.


def test_the_printed_command_quotes_its_values(stages):
    assert not (stages.folder / "pwned").exists()  # Without quoting, bash would have run `touch pwned`.


def test_a_finished_job_is_complete(stages):
    expected = {"done": 40, "failed": 1, "stale": 0, "missing": 0, "complete": True, "command": None}
    assert {name: stages.finished[name] for name in expected} == expected


def test_every_row_is_stale_for_another_model(stages):
    assert stages.with_other_model["stale"] == 41
