"""Tests recovery from files that go missing from an output folder, and from files that a killed command leaves.

An output holds "parts", which are Arrow files of rows, and its "state", which is the folder _batchrun. An "identity"
describes the model that wrote a row, and the row's fingerprint is its hash. If the state is lost, a run "adopts" the
existing rows: it rebuilds the state from them instead of computing them again.
"""

import json
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest

import batchrun
from batchrun.io.files import temporary_beside
from tests.support.command import prompts, run_command, wait_until

DIE_WHILE_WRITING = """
import os, pathlib, signal, sys
from batchrun.jobs.targets import writing

with writing(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def labelled_prompts(count):
    return [record | {"label": "a"} for record in prompts(count)]


def delete_state(job):
    shutil.rmtree(job.output / "_batchrun")


@pytest.mark.slow
def test_a_short_soak_test_injects_every_kind_of_fault():
    command = [sys.executable, "-m", "tests.support.soak", "--faults=120", "--processes=1"]
    soak = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=200)
    # The output has the form "N jobs survived M faults: {JSON counts}".
    fault_counts = json.loads(soak.stdout.partition(":")[2])
    expected = {"kill", "full disk", "failed rename", "stale listing", "edit", "rival run", "compaction"}
    assert expected <= fault_counts.keys()


# `export` comes again after `compact`, to show that a refused compaction does not hide the loss.
@pytest.mark.parametrize(
    ("num_records_kept", "readers"),
    [
        (30, ["export", "export --wide", "evaluate", "report", "calibrate", "compact", "export"]),
        # The 26 remaining rows outnumber the manifest's 10 records, but that must not hide the loss.
        (10, ["calibrate", "compact", "export"]),
    ],
)
def test_every_reader_notices_a_deleted_part(quick_job, num_records_kept, readers):
    job = quick_job
    job.write(labelled_prompts(30))
    job.run("--limit", 4)
    (first_part,) = job.output.glob("*.arrow")
    job.run()
    job.write(labelled_prompts(num_records_kept))
    job.run()
    first_part.unlink()

    with pytest.raises(batchrun.JobError, match=r"26 of the 30 rows.*run the job again"):
        batchrun.read_results(job.output)
    for reader in readers:
        process = run_command(*reader.split(), "--output", job.output, status=1)
        assert "part files are missing" in process.stderr
        assert not process.stdout
    assert not job.succeeded
    assert job.status()["missing"] == 4

    assert job.run()["computed"] == 4
    job.assert_complete(30)


def test_rows_are_adopted_when_the_state_has_been_deleted(quick_job):
    job = quick_job
    job.write(prompts(12))
    job.run("--limit", 9)
    first_rows = job.rows()

    delete_state(job)
    assert job.rows() == first_rows
    assert job.status("--manifest", job.manifest)["done"] == 9
    job.run("--precision", "bf16", status=2)
    assert "precision (fp32 then, bf16 now)" in job.log
    assert job.run()["computed"] == 3
    assert first_rows.items() <= job.rows().items()

    delete_state(job)  # This time the job is complete, so restoring the state needs no model.
    assert job.run()["skipped"] == 12
    assert "loading" not in job.log
    assert job.status()["complete"]
    assert len(list(job.output.glob("_batchrun/identities/*"))) == 1


def test_a_run_outlives_the_deletion_of_its_state(quick_job, tmp_path):
    job = quick_job
    gate = tmp_path / "gate"
    # The test worker does not answer the last prompt until the file `gate` exists, which keeps the job running.
    job.write([*prompts(8), {"id": "last", "prompt": f"~wait {gate}"}])
    process = job.start(is_warm=True)
    wait_until(job.plain_rows)
    delete_state(job)
    gate.touch()

    _, log = process.communicate()
    assert process.returncode == 0, log
    job.assert_complete(9)
    assert job.status()["complete"]
    assert job.run()["skipped"] == 9


def test_parts_without_identities_are_adopted_by_their_fingerprints(quick_job):
    job = quick_job
    job.write(prompts(5))
    job.run()
    # Each part embeds a copy of its identities. Rewrite it with only its table, to drop that copy.
    for part in job.output.glob("*.arrow"):
        table = pa.ipc.open_file(part.read_bytes()).read_all()
        with pa.ipc.new_file(part, table.schema) as file:
            file.write_table(table)
    delete_state(job)

    job.run("--precision", "bf16", status=2)
    assert "its record is missing" in job.log
    assert job.run()["skipped"] == 5


def test_the_next_export_clears_what_a_killed_one_left(quick_job, tmp_path):
    quick_job.write(prompts(2))
    quick_job.run()
    folder = tmp_path / "exports"
    folder.mkdir()
    subprocess.run([sys.executable, "-c", DIE_WHILE_WRITING, folder / "other.csv"], check=False)
    assert len(list(folder.iterdir())) == 1

    # Create a temporary file of a process that is still running (this one). `temporary_beside` also cleans up the
    # folder that it is given, so get the name from another folder, leaving the clean-up here to the export.
    live_temporary = folder / temporary_beside(tmp_path / "all.csv").name
    live_temporary.touch()
    users_file = folder / ".mine.tmp"
    users_file.touch()
    run_command("export", "--output", quick_job.output, "--to", folder / "all.csv")
    assert set(folder.iterdir()) == {folder / "all.csv", live_temporary, users_file}
