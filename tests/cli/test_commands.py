import csv
import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest

import batchrun
from batchrun.io import tables
from batchrun.io.folder import OutputFolder
from batchrun.jobs.job import Job
from batchrun.results.export import Shape, export_results
from tests.support.command import STAND_IN, prompts, run_command, write_jsonl
from tests.support.models import prose


def test_check_lists_every_bad_row_and_repeat(job):
    job.write(
        [*prompts(3), "{", {"id": "b", "prompt": 1}, *prompts(2), {"id": "c", "question": "q", "choices": [1, 2]}]
    )
    report = json.loads(run_command("check", "--manifest", job.manifest, "--json", status=2).stdout)
    counts = [report[name] for name in ("records", "requests", "decisions", "generations", "errors", "repeated_ids")]
    assert counts == [8, 8, 1, 5, 2, 2] and [each["id"] for each in report["problems"]] == ["!jobs.jsonl:4", "b"]
    assert report["repeats"][1] == "the id '1' is in both jobs.jsonl, line 2 and jobs.jsonl, line 7"
    job.write([*prompts(3), "{"])
    assert "line 4: not valid JSON" in run_command("check", "--manifest", job.manifest, status=3).stdout
    assert not job.output.exists()


def test_check_with_a_model_predicts_the_run(job):
    questions = [{"question": prose(n, 4), "choices": ["a", "b"]} for n in range(5)]
    job.write(
        [{"id": n, "document": prose(n, words), "questions": questions} for n, words in enumerate([90, 1500, 60])]
    )
    report = json.loads(run_command("check", *job.arguments("--json"), status=3).stdout)
    summary = job.run(status=3)
    assert [each["error_code"] for each in report["problems"]] == ["too_long"] * 5
    assert all(report[name] == summary[name] for name in ("errors", "prompt_tokens", "computed_tokens"))


def test_status_counts_each_state_and_its_command_finishes_the_job(quick_job, tmp_path):
    job, system = quick_job, 'it\'s $(touch pwned) "x"\n--'
    records = [*prompts(40), {"id": "bad", "prompt": 5}]
    job.write(records)
    runs = [job.run("--shard", f"{i}/3", "--system", system, "--stop=-a", "--allow-errors") for i in (0, 2)]
    status = job.status()
    assert [each["done"] + each["failed"] for each in status["shards"]] == [runs[0]["computed"], 0, runs[1]["computed"]]
    assert (status["unfinished_shards"], status["stale"], status["complete"]) == ([1], 0, False)
    assert status["shards"][0]["rate"] > 0 and status["seconds_left"] is not None

    stored = next(int(key[0]) for key in job.rows() if key[0] != "bad")
    records[stored]["prompt"] = "edited"
    job.write(records)
    assert job.status("--manifest", job.manifest)["stale"] == 1
    command = run_command("status", "--manifest", job.manifest).stdout.splitlines()[-1]
    launcher = f'batchrun() {{ {sys.executable} {" ".join(STAND_IN[1:])} --json "$@"; }}; '
    finished = subprocess.run(["bash", "-c", launcher + command], cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(finished.stdout)["computed"] == status["missing"] + 1 and not (tmp_path / "pwned").exists()
    final = job.status()
    assert [final[name] for name in ("done", "failed", "stale", "missing", "complete", "command")] == [
        40,
        1,
        0,
        0,
        True,
        None,
    ]

    (job.model / "model.safetensors").write_text("other")
    assert job.status("--model", job.model)["stale"] == 41


@pytest.fixture
def finished(quick_job):
    ids = ["=1+1", "-2", "@x", "\t+a", "a;=b", 'quote " and\nbreak\u2028', *map(str, range(60, 0, -1))]
    quick_job.write([{"id": each, "prompt": each} for each in ids])
    for index in range(3):
        quick_job.run("--shard", f"{index}/3")
    quick_job.ids = ids
    return quick_job


def test_every_export_format_holds_the_current_rows(finished, tmp_path):
    expected = batchrun.read_results(finished.output)
    for suffix in ("parquet", "arrow", "jsonl", "csv"):
        run_command("export", "--manifest", finished.manifest, "--to", tmp_path / f"all.{suffix}")
    assert pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist() == expected.to_pylist()
    assert pa.ipc.open_file(tmp_path / "all.arrow").read_all() == expected
    lines = [json.loads(line) for line in (tmp_path / "all.jsonl").read_text().splitlines()]
    assert [(x["id"], x["token_ids"]) for x in lines] == [(x["id"], x["token_ids"]) for x in expected.to_pylist()]
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert {row["id"] for row in cells} == {"'=1+1", "-2", "'@x", "'\t+a", *finished.ids[4:]}
    assert json.loads(cells[0]["token_ids"]) == expected["token_ids"][0].as_py()


def test_export_in_manifest_order_through_many_buckets(finished, tmp_path, monkeypatch):
    printed = run_command("export", "--output", finished.output, "--manifest-order").stdout
    assert [json.loads(line)["id"] for line in printed.splitlines()] == finished.ids
    monkeypatch.setattr(tables, "BUCKET_BYTES", 3000)
    finished.write([{"id": each, "prompt": each} for each in finished.ids[:0:-1]])
    export_results(OutputFolder(finished.output), tmp_path / "all.arrow", None, Job((finished.manifest,)), Shape())
    assert pa.ipc.open_file(tmp_path / "all.arrow").read_all()["id"].to_pylist() == finished.ids[::-1]


def test_export_overwrites_neither_manifest_nor_results(finished):
    for target in (finished.manifest, finished.output / "all.arrow"):
        run_command("export", "--output", finished.output, "--to", target, status=2)
    assert finished.run()["computed"] == 0


def test_a_compacted_job_is_whole_and_resumes(finished):
    before = finished.rows()
    counts = json.loads(run_command("compact", "--output", finished.output, "--json").stdout)
    assert counts == {"rows": 66, "files_before": 3, "files_after": 1} and finished.rows() == before
    assert finished.succeeded and finished.run("--shard", "1/3")["computed"] == 0


def test_several_files_by_flag_shell_or_pattern(quick_job, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", prompts(3))
    second = tmp_path / "b.jsonl.gz"
    second.write_bytes(gzip.compress(b'{"id": "z", "prompt": "p"}'))

    def run(*manifests, status=0):
        job = ["--model", quick_job.model, "--output", quick_job.output, "--json"]
        return run_command(*manifests, *job, command=STAND_IN, status=status)

    assert json.loads(run("--manifest", first, "--manifest", second).stdout)["computed"] == 4
    assert json.loads(run("--manifest", first, second).stdout)["skipped"] == 4
    assert json.loads(run("--manifest", tmp_path / "?.jsonl*").stdout)["skipped"] == 4
    write_jsonl(tmp_path / "c.jsonl", [{"prompt": "p"}])
    assert "c.jsonl, line 1 has no id" in run("--manifest", tmp_path / "?.jsonl*", status=2).stderr
    write_jsonl(tmp_path / "c.jsonl", prompts(1))
    assert "a.jsonl, line 1 and c.jsonl, line 1" in run("--manifest", tmp_path / "?.jsonl*", status=2).stderr


def test_render_shows_what_a_window_leaves(job):
    job.write([{"id": 1, "prompt_token_ids": [5, 6, 7, 8], "max_tokens": 1}])
    assert json.loads(run_command("render", *job.arguments("--window", 3)).stdout)["prompt_token_ids"] == [6, 7, 8]
