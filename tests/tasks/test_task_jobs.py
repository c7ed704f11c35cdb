"""The manual's examples as they are printed, and a task's life after its first run."""

import contextlib
import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pandas
import pyarrow as pa
import pyarrow.parquet
import pytest

import batchrun
from batchrun.results.properties import property_types, property_values
from tests.support.command import run_command, write_jsonl

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "tasks.md").read_text()


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.fixture(scope="module")
def examples(tmp_path_factory, smol):
    """With the real model, so that JSON ends and the first pass flags something."""
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("*.results"))
    return folder


def test_the_manual_shows_the_examples_own_files():
    assert sorted(blocks(MANUAL, "yaml")) == sorted(path.read_text() for path in (ROOT / "examples").glob("*.yaml"))


def run_example(script, folder, model):
    commands = [shlex.split(line)[1:] for line in script.splitlines()]
    done = [run_command(*each, *["--model", model] * (each[0] == "--manifest"), cwd=folder) for each in commands]
    assert not any("will not see" in each.stderr or "no id" in each.stderr for each in done)
    return done[-1].stdout


def test_triage_then_a_second_pass_and_the_same_from_a_data_frame(examples, smol, monkeypatch, warm_workers):
    monkeypatch.setenv("XDG_CACHE_HOME", str(examples / "cache"))
    for script in blocks(MANUAL, "sh")[:2]:
        run_example(script, examples, smol)
    table = pyarrow.parquet.read_table(examples / "tickets.parquet")
    first = table.to_pylist()
    assert table.schema.field("facts_amount").type == pa.float64() and first[2]["team_label"] is None
    assert (first[0]["ticket"], first[0]["facts_order"], first[0]["facts_amount"]) == ("007", "A-1041", 29.9)
    with (examples / "refunds.csv").open(encoding="utf-8-sig") as file:
        asked = [bool(row["refund_label"]) for row in csv.DictReader(file)]
    flagged = [row["team_label"] == "billing" or (row["facts_amount"] or 0) > 100 for row in first]
    assert any(asked) and asked == flagged

    monkeypatch.setenv("BATCHRUN_MODEL", str(smol))
    with contextlib.chdir(examples):
        exec(blocks(MANUAL, "python")[0], names := {})
    assert names["labelled"]["facts_order"].dropna().tolist() == table["facts_order"].drop_null().to_pylist()


def test_an_exam_by_subject(examples, tiny_model):
    printed = run_example(blocks(MANUAL, "sh")[2], examples, tiny_model)
    picks = {
        row["id"]: "ABCD"[row["choice_index"]] for row in batchrun.read_results(examples / "exam.results").to_pylist()
    }
    given = pandas.read_csv(examples / "examples/exam.csv")
    for subject, share in (given["answer"] == given["id"].map(picks)).groupby(given["subject"]).mean().items():
        assert f"subject {subject}: 2 decisions: accuracy {share:.1%}" in printed


def test_a_folder_of_contracts_longer_than_the_context(examples, tiny_model):
    run_example(blocks(MANUAL, "sh")[3], examples, tiny_model)
    rows = list(map(json.loads, (examples / "contracts.jsonl").read_text().splitlines()))
    assert [row["path"] for row in rows] == sorted(path.name for path in (examples / "examples/contracts").iterdir())
    assert all(row["return_read_share"] == 1 and row["return_label"] in ("yes", "no") for row in rows)
    assert all(
        len(chunks) > 1 for chunks in batchrun.read_results(examples / "contracts.results")["chunks"].to_pylist()
    )
    flags = "--manifest", "examples/contracts", "--task", "examples/contracts.yaml", "--long", "error"
    assert "or give --long chunks" in run_command("check", *flags, "--model", tiny_model, cwd=examples, status=3).stdout


def test_the_readme_leads_from_a_csv_to_labels(examples, tiny_model):
    readme = (ROOT / "README.md").read_text()
    (examples / "task.yaml").write_text(blocks(readme, "yaml")[0])
    run_example(blocks(readme, "sh")[0], examples, tiny_model)
    assert pandas.read_csv(examples / "labelled.csv")["team_label"].isin(["billing", "shipping", "other"]).all()


def test_edits_recompute_only_what_they_change_and_the_output_remembers(job, tmp_path):
    job.write({"id": n, "text": f"the {n}", "first": "x", "second": "y"} for n in range(4))
    task = tmp_path / "t.yaml"
    task.write_text(
        "document: '{{ text }}'\nmax_tokens: 2\nquestions:\n  a: {question: q, choices: [x, y], gold: first}\n  b: r\n"
    )

    def edit(old, new):
        task.write_text(task.read_text().replace(old, new))

    def evaluated():
        return json.loads(run_command("evaluate", "--output", job.output, "--json").stdout)

    assert job.run("--task", task)["computed"] == 8
    accuracy = evaluated()["decisions"]["accuracy"]
    edit("gold: first", "gold: second")
    assert evaluated()["decisions"]["accuracy"] == 1 - accuracy and job.run("--task", task)["computed"] == 0
    edit("question: q", "question: by")
    assert (evaluated()["stale_rows"], evaluated()["decisions"], job.run("--task", task)["computed"]) == (4, None, 4)
    edit("max_tokens: 2", "max_tokens: 3")
    assert job.status()["stale"] == 4

    edit("  b: r\n", "")
    job.manifest = job.manifest.rename(tmp_path / "renamed.jsonl")
    assert job.run("--task", task, "--output", job.output)["computed"] == 0
    task.unlink()
    assert (job.status()["requests"], job.status()["complete"]) == (4, True)
    assert "b_text" not in run_command("export", "--output", job.output, "--wide").stdout
    job.write([{"id": 9, "text": "new", "second": "x"}])
    assert "_batchrun/task.json" in run_command("submit", "--output", job.output, "--dry-run").stdout


def test_a_sample_counts_towards_the_job_whatever_the_shards(quick_job, tmp_path):
    job = quick_job
    job.write({"id": n, "questions": [f"a{n}", f"b{n}"]} for n in range(200))
    summary = job.run("--sample", 10)
    ids = {int(key[0]) for key in job.rows()}
    assert (summary["computed"], len(ids)) == (20, 10) and max(ids) > 100 and not job.succeeded
    assert summary["estimated_s"] > summary["run_s"] and "all 400 requests take about" in job.log
    assert sum(job.run("--sample", 30, "--shard", f"{n}/2")["computed"] for n in range(2)) == 40
    assert job.run()["computed"] == 340


def test_two_outputs_compare_without_gold(job, tmp_path):
    job.write({"id": n, "prompt": f"the {n}", "max_tokens": 1 + n % 2} for n in range(4))
    job.run()
    write_jsonl(tmp_path / "other.jsonl", ({"id": n, "prompt": f"the {n}", "max_tokens": 1} for n in range(4)))
    run_command("--manifest", tmp_path / "other.jsonl", "--model", job.model)
    printed = run_command("evaluate", "--output", job.output, "--compare", tmp_path / "other.results", "--json").stdout
    found = json.loads(printed)["agreement"]
    assert found["agreement"] == 0.5 and [each["id"] for each in found["differing"]] == ["1", "3"]


def test_a_wide_export_keeps_nanoseconds_and_minds_no_column_called_fingerprint(quick_job, tmp_path):
    quick_job.manifest = tmp_path / "jobs.parquet"
    at = pa.array([1_000_000_001], pa.timestamp("ns"))
    pyarrow.parquet.write_table(
        pa.table({"id": [1], "prompt": ["p"], "at": at, "fingerprint": ["-5"]}), quick_job.manifest
    )
    quick_job.run()
    for suffix in ("parquet", "csv", "jsonl"):
        run_command("export", "--output", quick_job.output, "--wide", "--to", tmp_path / f"wide.{suffix}")
    assert pyarrow.parquet.read_table(tmp_path / "wide.parquet")["at"].chunk(0) == at
    assert '"1970-01-01 00:00:01.000000001","-5"' in (tmp_path / "wide.csv").read_text()
    assert "01.000000001" in (tmp_path / "wide.jsonl").read_text()


def test_the_types_of_a_schemas_properties():
    properties = {"n": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "who": {"$ref": "#/$defs/Who"}}
    properties |= {"tags": {"type": "array", "items": {"enum": ["a", "b"]}}, "any": {"type": ["string", "number"]}}
    types = property_types(
        json.dumps({"properties": properties, "$defs": {"Who": {"properties": {"ok": {"type": "boolean"}}}}})
    )
    assert list(types.values())[:3] == [pa.int64(), pa.bool_(), pa.list_(pa.string())]
    found = property_values('{"n":3,"who":{"ok":true},"tags":["b"],"any":"x"}', types)
    assert found == {("n",): 3, ("who", "ok"): True, ("tags",): ["b"], ("any",): '"x"'}
    assert not any(property_values('{"n":3,"wh', types).values())


def _polars(rows):
    return pytest.importorskip("polars").DataFrame(rows)


def _dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_dict(rows)


@pytest.mark.parametrize("make", [pa.table, lambda rows: pandas.DataFrame(rows, index=[7, 7, 3]), _polars, _dataset])
def test_label_gives_back_the_same_kind_of_table_and_resumes(make, tiny_model, tmp_path, warm_workers):
    rows, output = {"text": ["the rent", None, "a river"]}, tmp_path / "out"
    task = {"document": "{{ text }}", "questions": {"t": {"question": "by", "choices": ["x", "y"]}}}
    table = make(rows)
    labelled = batchrun.label(table, task, model=tiny_model, output=output)
    stored = {row["id"]: row for row in batchrun.read_results(output).to_pylist()}
    labels = [
        None if each != each else each for each in pa.array(list(labelled["t_label"]), from_pandas=True).to_pylist()
    ]
    assert type(labelled) is type(table) and labels == [stored["1"]["choice"], None, stored["3"]["choice"]]
    batchrun.label(make({"text": [*rows["text"][:2], "edited"]}), task, model=tiny_model, output=output)
    assert {row["id"]: row["row_version"] for row in batchrun.read_results(output).to_pylist()} == {
        "1": 1,
        "2": 1,
        "3": 2,
    }
    for arguments, said in [(([], task), "table is a list"), ((table, 5), "task is a int")]:
        with pytest.raises(batchrun.Refusal, match=said):
            batchrun.label(*arguments)
