"""Outputs of earlier releases open whole, and resume."""

import json
import shutil
from pathlib import Path

import pyarrow.ipc
import pytest

from batchrun.io.schema import FORMAT_VERSION, SCHEMA
from tests.support.command import JobFolder, run_command

STORED = sorted((Path(__file__).parent / "stored").glob("format-*"))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_output_opens_and_resumes(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    job = JobFolder(tmp_path, tmp_path / "model")
    (tmp_path / "output").rename(job.output)
    expected = json.loads((stored / "rows.json").read_text())

    def assert_rows_are_unchanged():
        rows = json.loads(json.dumps(list(job.rows().values()), default=str))
        by_key = {(row["id"], row["question_id"]): row for row in rows}
        assert all(by_key[row["id"], row["question_id"]].items() >= row.items() for row in expected)

    assert_rows_are_unchanged()
    assert len(job.status("--manifest", job.manifest)["shards"]) == 2
    assert [job.run("--allow-errors", "--shard", shard)["computed"] for shard in ("0/2", "1/2", "0/1")] == [0, 0, 0]
    with job.manifest.open("a") as file:
        print(json.dumps({"id": "new", "prompt": "the", "max_tokens": 2}), file=file)
    assert job.run("--allow-errors")["computed"] == 1
    job.assert_complete(len(expected) + 1)
    assert {pyarrow.ipc.open_file(part).schema for part in job.output.glob("*.arrow")} == {SCHEMA}
    assert json.loads((job.output / "_batchrun" / "format.json").read_text())["format_version"] == FORMAT_VERSION
    assert_rows_are_unchanged()


def test_rows_that_were_hashed_with_their_defaults_spelt_out_count_as_done(tmp_path):
    shutil.copytree(STORED[0].with_name("spelt-defaults"), tmp_path, dirs_exist_ok=True)
    job = JobFolder(tmp_path, STORED[0].with_name("format-2") / "model")
    (tmp_path / "output").rename(job.output)
    before = job.rows()
    assert job.status("--manifest", job.manifest)["done"] == 5
    wide = run_command("export", "--manifest", job.manifest, "--wide").stdout
    assert json.loads(wide.splitlines()[2])["c_label"] == before["d", "c"]["choice"]
    for flags in ([], ["--effort", "high", "--tap-norm", "final", "--temperature", 0]):
        assert job.run("--tap-layers", 0, *flags)["skipped"] == 5
    assert job.rows() == before and job.succeeded
    job.manifest.write_text(job.manifest.read_text().replace('"seed": 3', '"seed": 4'))
    assert job.run("--tap-layers", 0)["computed"] == 1


def released_job(folder):
    shutil.copytree(STORED[0].with_name("format-3"), folder, dirs_exist_ok=True)
    job = JobFolder(folder, folder / "model")
    (folder / "output").rename(job.output)
    return job


def test_status_says_that_a_run_would_now_be_refused(tmp_path):
    job = released_job(tmp_path)
    assert job.status("--manifest", job.manifest)["caveat"] is None
    job.manifest.write_text(job.manifest.read_text().replace('"max_tokens": 4,', '"max_tokens": 4, "temprature": 1,'))
    assert "would refuse a further run" in job.status("--manifest", job.manifest)["caveat"]


def test_an_earlier_output_goes_on_replying_to_a_final_assistant_message(tmp_path):
    job = released_job(tmp_path)
    chat = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "a"}]
    with job.manifest.open("a") as file:
        print(json.dumps({"id": "new", "messages": chat, "max_tokens": 2}), file=file)
    assert job.run("--allow-errors")["computed"] == 1
    assert job.rows()["new", None]["status"] == "ok"
