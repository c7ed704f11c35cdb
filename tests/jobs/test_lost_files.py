"""Files that go missing from an output, and files that a killed command leaves."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

import batchrun
from batchrun.io.files import temporary_beside
from tests.support.command import prompts, run_command, wait_until


@pytest.mark.slow
def test_a_short_soak():
    command = [sys.executable, "-m", "tests.support.soak", "--faults=120", "--processes=1"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=200)
    struck = json.loads(done.stdout.partition(":")[2])
    assert {"kill", "full disk", "failed rename", "stale listing", "edit", "rival run", "compaction"} <= struck.keys()


@pytest.mark.parametrize("num_left", [0, 20])
def test_every_reader_notices_a_deleted_part(quick_job, tmp_path, num_left):
    job = quick_job
    job.write([each | {"label": "a"} for each in prompts(30)])
    job.run("--limit", 4)
    (first,) = job.output.glob("*.arrow")
    job.run()
    job.write([each | {"label": "a"} for each in prompts(30 - num_left)])  # Rows that have left it hide nothing.
    job.run()
    first.unlink()
    with pytest.raises(batchrun.JobError, match=r"26 of the 30 rows.*run the job again"):
        batchrun.read_results(job.output)
    readers = [["export"], ["export", "--wide"], ["evaluate"], ["report"], ["calibrate"], ["compact"], ["export"]]
    for command in readers[-3:] if num_left else readers:
        done = run_command(*command, "--output", job.output, status=1)
        assert "part files are missing" in done.stderr and not done.stdout
    assert not job.succeeded and job.status()["missing"] == 4
    assert job.run()["computed"] == 4
    job.assert_complete(30)


def test_rows_are_adopted_when_the_state_has_been_deleted(quick_job):
    job = quick_job
    job.write(prompts(12))
    job.run("--limit", 9)
    before = job.rows()
    shutil.rmtree(job.output / "_batchrun")
    assert job.rows() == before and job.status("--manifest", job.manifest)["done"] == 9
    job.run("--precision", "bf16", status=2)
    assert "precision (fp32 then, bf16 now)" in job.log
    assert job.run()["computed"] == 3 and before.items() <= job.rows().items()
    shutil.rmtree(job.output / "_batchrun")
    assert job.run()["skipped"] == 12 and "loading" not in job.log and job.status()["complete"]
    assert len(list(job.output.glob("_batchrun/identities/*"))) == 1


def test_a_run_outlives_the_deletion_of_its_state(quick_job, tmp_path):
    job, gate = quick_job, tmp_path / "gate"
    job.write([*prompts(8), {"id": "last", "prompt": f"~wait {gate}"}])
    process = job.start()
    wait_until(job.plain_rows)
    shutil.rmtree(job.output / "_batchrun")
    gate.touch()
    assert process.wait() == 0, process.stderr.read()
    job.assert_complete(9)
    assert job.status()["complete"] and job.run()["skipped"] == 9


def test_parts_without_identities_are_adopted_by_their_fingerprints(quick_job):
    job = quick_job
    job.write(prompts(5))
    job.run()
    for part in job.output.glob("*.arrow"):
        table = pa.ipc.open_file(part.read_bytes()).read_all()
        with pa.ipc.new_file(part, table.schema) as file:
            file.write_table(table)
    shutil.rmtree(job.output / "_batchrun")
    job.run("--precision", "bf16", status=2)
    assert "its record is missing" in job.log
    assert job.run()["skipped"] == 5


def test_the_next_export_clears_what_a_killed_one_left(quick_job, tmp_path):
    quick_job.write(prompts(2))
    quick_job.run()
    (folder := tmp_path / "exports").mkdir()
    leave = "import sys, os, pathlib; from batchrun.jobs.targets import writing\n"
    leave += "with writing(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", leave, folder / "other.csv"], check=False)
    assert len(os.listdir(folder)) == 1
    (live := temporary_beside(tmp_path / "all.csv")).touch()
    live, own = live.rename(folder / live.name), folder / ".mine.tmp"
    own.touch()
    run_command("export", "--output", quick_job.output, "--to", folder / "all.csv")
    assert set(Path(folder).iterdir()) == {folder / "all.csv", live, own}
