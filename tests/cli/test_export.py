"""Tests `batchrun export` and `batchrun compact` on a finished job of three shards.

An output may store several versions of a row, and the "current" row is the latest. The jobs here use a stand-in worker,
which answers without a model.
"""

import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest

import batchrun
from batchrun.io import tables
from batchrun.io.folder import OutputFolder
from batchrun.jobs.job import Job
from batchrun.results.export import Shape, export_results
from benchmarks.stand_in import save_empty_model
from tests.support.command import STAND_IN, JobFolder, run_command

# This maps ids that start like a spreadsheet formula to their CSV cells. All are escaped except the plain number.
FORMULA_LIKE_IDS = {"=1+1": "'=1+1", "-2": "-2", "@x": "'@x", "\t+a": "'\t+a"}
OTHER_IDS = ["a;=b", 'quote " and\nbreak\u2028', *(str(number) for number in range(60, 0, -1))]
IDS = [*FORMULA_LIKE_IDS, *OTHER_IDS]


def records(ids):
    return [{"id": row_id, "prompt": row_id} for row_id in ids]


def finished_job(folder):
    job = JobFolder(folder, save_empty_model(folder / "model"), STAND_IN)
    job.write(records(IDS))
    for index in range(3):
        job.run("--shard", f"{index}/3")
    return job


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Return a finished job that tests share, so they must not change its manifest or its rows."""
    return finished_job(tmp_path_factory.mktemp("finished"))


def export(job, target):
    run_command("export", "--manifest", job.manifest, "--to", target)
    return target


def test_parquet_holds_the_current_rows(finished, tmp_path):
    exported = pyarrow.parquet.read_table(export(finished, tmp_path / "all.parquet"))
    assert exported.to_pylist() == batchrun.read_results(finished.output).to_pylist()


def test_arrow_holds_the_current_rows(finished, tmp_path):
    exported = pa.ipc.open_file(export(finished, tmp_path / "all.arrow")).read_all()
    assert exported == batchrun.read_results(finished.output)


def test_json_lines_hold_the_current_rows(finished, tmp_path):
    lines = export(finished, tmp_path / "all.jsonl").read_text().splitlines()
    exported = [json.loads(line) for line in lines]
    stored = batchrun.read_results(finished.output)
    assert [row["id"] for row in exported] == stored["id"].to_pylist()
    assert [row["token_ids"] for row in exported] == stored["token_ids"].to_pylist()


def test_csv_escapes_formulas_and_has_lists_as_json(finished, tmp_path):
    with export(finished, tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        exported = list(csv.DictReader(file))
    stored = batchrun.read_results(finished.output)
    assert {row["id"] for row in exported} == {*FORMULA_LIKE_IDS.values(), *OTHER_IDS}
    assert json.loads(exported[0]["token_ids"]) == stored["token_ids"][0].as_py()


def test_rows_can_come_in_the_manifests_order(finished):
    printed = run_command("export", "--output", finished.output, "--manifest-order").stdout
    assert [json.loads(line)["id"] for line in printed.splitlines()] == IDS


def test_rows_follow_the_manifests_order_and_removed_rows_come_last(tmp_path, monkeypatch):
    job = finished_job(tmp_path)
    monkeypatch.setattr(tables, "BUCKET_BYTES", 3000)  # Make the sort split the rows into many buckets.
    reversed_ids = IDS[::-1]
    job.write(records(reversed_ids[:-1]))  # The last id is removed from the manifest, but its row is still stored.
    target = tmp_path / "all.arrow"
    export_results(OutputFolder(job.output), target, None, Job((job.manifest,)), Shape())
    assert pa.ipc.open_file(target).read_all()["id"].to_pylist() == reversed_ids


def test_export_overwrites_neither_manifest_nor_results(finished):
    for target in (finished.manifest, finished.output / "all.arrow"):
        run_command("export", "--output", finished.output, "--to", target, status=2)
    assert finished.run()["computed"] == 0  # Both are intact, so a rerun has nothing to do.


def test_a_compacted_job_keeps_all_its_rows_and_resumes(tmp_path):
    job = finished_job(tmp_path)
    rows_before = job.rows()
    counts = json.loads(run_command("compact", "--output", job.output, "--json").stdout)
    assert counts == {"rows": 66, "files_before": 3, "files_after": 1}
    assert job.rows() == rows_before
    assert job.succeeded
    assert job.run("--shard", "1/3")["computed"] == 0
