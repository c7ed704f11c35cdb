"""Tests jobs that use a task file: the examples in the manual, run verbatim, and edits to a task after a first run.

A task file holds the templates that turn a table's rows into requests. Its `gold` key names the column with the right
answers. A "decision" is a multiple-choice question.

A "wide" export has one row for each row of the input, with columns for every question's answer. A "second pass" is a
job whose manifest is an earlier job's output.
"""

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
from batchrun.core.properties import property_types, property_values
from tests.support.command import run_command, write_jsonl

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "start" / "tasks.md").read_text()


def code_blocks(markdown, language):
    """Return the content of each fenced block in this language."""
    return re.findall(rf"```{language}\n(.*?)```", markdown, re.DOTALL)


TRIAGE_SCRIPT, FOLLOW_UP_SCRIPT, REFUNDS_SCRIPT, EXAM_SCRIPT, CONTRACTS_SCRIPT = code_blocks(MANUAL, "sh")[:5]


def run_script(script, folder, model):
    """Run each `batchrun` command of the script, adding --model to those that run a job. Return the last stdout."""
    for line in script.splitlines():
        _, *arguments = shlex.split(line)
        if arguments[0] == "--manifest":
            arguments += ["--model", model]
        finished = run_command(*arguments, cwd=folder)
        # The examples must not trigger a warning about text that the model never sees.
        assert "will not see" not in finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A folder with a copy of examples/, in which the manual's commands can run."""
    folder = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("*.results"))
    return folder


def test_the_manual_shows_the_examples_own_files():
    task_files = [path.read_text() for path in (ROOT / "examples").glob("*.yaml")]
    tutorial = (ROOT / "docs" / "start" / "labelling.md").read_text()
    shown_files = code_blocks(MANUAL, "yaml") + code_blocks(tutorial, "yaml")
    assert sorted(shown_files) == sorted(task_files)


@pytest.fixture(scope="module")
def triaged_tickets(clone, smol):
    """Run the triage example, and return its wide export.

    It uses a real model (`smol`), so that the JSON replies are complete and some tickets pass the second pass's filter.
    """
    run_script(TRIAGE_SCRIPT, clone, smol)
    return pyarrow.parquet.read_table(clone / "tickets.parquet")


def test_triage_gives_typed_facts(triaged_tickets):
    first = triaged_tickets.to_pylist()[0]
    assert triaged_tickets.schema.field("facts_amount").type == pa.float64()
    assert first["ticket"] == "007"
    assert first["facts_order"] == "A-1041"
    assert first["facts_amount"] == 29.9


def test_triage_leaves_out_the_german_ticket(triaged_tickets):
    assert triaged_tickets.to_pylist()[2]["team_label"] is None


def test_the_second_pass_asks_only_the_flagged_tickets(triaged_tickets, clone, smol):
    run_script(REFUNDS_SCRIPT, clone, smol)
    with (clone / "refunds.csv").open(encoding="utf-8-sig") as file:
        was_asked = [bool(row["refund_label"]) for row in csv.DictReader(file)]
    tickets = triaged_tickets.to_pylist()
    is_flagged = []  # This mirrors the `where` filter of examples/refunds.yaml.
    for ticket in tickets:
        amount = ticket["facts_amount"] or 0
        is_flagged.append(ticket["team_label"] == "billing" or amount > 100)
    assert any(was_asked)
    assert was_asked == is_flagged


def test_the_follow_up_is_asked_only_of_billing_tickets(clone, tiny_model):
    run_script(FOLLOW_UP_SCRIPT, clone, tiny_model)
    with (clone / "follow-up.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    is_billing = [row["team_label"] == "billing" for row in rows]
    assert not all(is_billing)
    assert [bool(row["refund_label"]) for row in rows] == is_billing


def test_triage_of_a_data_frame_gives_the_same_facts(triaged_tickets, clone, smol, monkeypatch, warm_workers):
    monkeypatch.setenv("XDG_CACHE_HOME", str(clone / "cache"))
    monkeypatch.setenv("BATCHRUN_MODEL", str(smol))
    variables = {}
    with contextlib.chdir(clone):
        exec(code_blocks(MANUAL, "python")[0], variables)
    orders = variables["labelled"]["facts_order"].dropna().tolist()
    assert orders == triaged_tickets["facts_order"].drop_null().to_pylist()


def test_an_exam_by_subject(clone, tiny_model):
    printed = run_script(EXAM_SCRIPT, clone, tiny_model)
    rows = batchrun.read_results(clone / "exam.results").to_pylist()
    predictions = {row["id"]: "ABCD"[row["choice_index"]] for row in rows}
    exam = pandas.read_csv(clone / "examples/exam.csv")
    is_correct = exam["answer"] == exam["id"].map(predictions)
    accuracy_by_subject = is_correct.groupby(exam["subject"]).mean()
    for subject, accuracy in accuracy_by_subject.items():
        assert f"subject {subject}: 2 decisions: accuracy {accuracy:.1%}" in printed


def test_a_folder_of_contracts_longer_than_the_context_is_read_in_chunks(clone, tiny_model):
    run_script(CONTRACTS_SCRIPT, clone, tiny_model)
    rows = [json.loads(line) for line in (clone / "contracts.jsonl").read_text().splitlines()]
    file_names = sorted(path.name for path in (clone / "examples/contracts").iterdir())
    assert [row["path"] for row in rows] == file_names
    for row in rows:
        assert row["return_read_share"] == 1
        assert row["return_label"] in ("yes", "no")
    for chunks in batchrun.read_results(clone / "contracts.results")["chunks"].to_pylist():
        assert len(chunks) > 1


def test_check_suggests_chunks_for_contracts_that_do_not_fit(clone, tiny_model):
    flags = ["--manifest", "examples/contracts", "--task", "examples/contracts.yaml", "--long", "error"]
    checked = run_command("check", *flags, "--model", tiny_model, cwd=clone, status=3)
    assert "or give --long chunks" in checked.stdout


def test_the_readme_leads_from_a_csv_to_labels(clone, tiny_model):
    readme = (ROOT / "README.md").read_text()
    (clone / "task.yaml").write_text(code_blocks(readme, "yaml")[0])
    run_script(code_blocks(readme, "sh")[0], clone, tiny_model)
    labels = pandas.read_csv(clone / "labelled.csv")["team_label"]
    assert labels.isin(["billing", "shipping", "other"]).all()


TWO_QUESTIONS = """\
document: '{{ text }}'
max_tokens: 2
questions:
  a: {question: q, choices: [x, y], gold: first}
  b: r
"""


def test_edits_recompute_only_what_they_change_and_the_output_remembers(job, tmp_path):
    """The steps share one output folder, so each builds on the results of the steps before it."""
    job.write({"id": number, "text": f"the {number}", "first": "x", "second": "y"} for number in range(4))
    task = tmp_path / "t.yaml"
    task.write_text(TWO_QUESTIONS)

    def edit_task(old, new):
        task.write_text(task.read_text().replace(old, new))

    def evaluate():
        return json.loads(run_command("evaluate", "--output", job.output, "--json").stdout)

    assert job.run("--task", task)["computed"] == 8
    first_accuracy = evaluate()["decisions"]["accuracy"]

    # Changing the gold column changes the evaluation immediately, and no answer has to be recomputed.
    edit_task("gold: first", "gold: second")
    assert evaluate()["decisions"]["accuracy"] == 1 - first_accuracy
    assert job.run("--task", task)["computed"] == 0

    # A reworded question makes only its own answers stale.
    edit_task("question: q", "question: by")
    evaluation = evaluate()
    assert evaluation["stale_rows"] == 4
    assert evaluation["decisions"] is None
    assert job.run("--task", task)["computed"] == 4

    # Only the free-text question, b, depends on max_tokens.
    edit_task("max_tokens: 2", "max_tokens: 3")
    assert job.status()["stale"] == 4

    # Dropping a question and renaming the manifest need no new answer.
    edit_task("  b: r\n", "")
    job.manifest = job.manifest.rename(tmp_path / "renamed.jsonl")
    assert job.run("--task", task, "--output", job.output)["computed"] == 0

    # Once the task file is deleted, commands use the copy that is stored in the output folder.
    task.unlink()
    status = job.status()
    assert status["requests"] == 4
    assert status["complete"] is True
    assert "b_text" not in run_command("export", "--output", job.output, "--wide").stdout
    job.write([{"id": 9, "text": "new", "second": "x"}])
    assert "_batchrun/task.json" in run_command("submit", "--output", job.output, "--dry-run").stdout


def test_a_sample_counts_towards_the_job_whatever_the_shards(quick_job):
    job = quick_job
    job.write({"id": number, "questions": [f"a{number}", f"b{number}"]} for number in range(200))

    summary = job.run("--sample", 10)
    sampled_ids = {int(record_id) for record_id, _ in job.rows()}
    assert summary["computed"] == 20
    assert len(sampled_ids) == 10
    assert max(sampled_ids) > 100  # The sample is not just the first records.
    assert not job.succeeded
    assert summary["estimated_s"] > summary["run_s"]
    assert "all 400 requests take about" in job.log

    # A sample of 30 includes the first 10, which leaves 20 new records of two questions each.
    shard_summaries = [job.run("--sample", 30, "--shard", shard) for shard in ("0/2", "1/2")]
    assert sum(summary["computed"] for summary in shard_summaries) == 40
    assert job.run()["computed"] == 340  # The samples have answered 60 of the 400 requests.


def test_two_outputs_compare_without_gold(job, tmp_path):
    records = [{"id": number, "prompt": f"the {number}", "max_tokens": 1} for number in range(4)]
    write_jsonl(tmp_path / "other.jsonl", records)
    run_command("--manifest", tmp_path / "other.jsonl", "--model", job.model)
    records[1]["max_tokens"] = 2
    records[3]["max_tokens"] = 2
    job.write(records)
    job.run()

    printed = run_command("evaluate", "--output", job.output, "--compare", tmp_path / "other.results", "--json").stdout

    comparison = json.loads(printed)["agreement"]
    assert comparison["agreement"] == 0.5
    assert [row["id"] for row in comparison["differing"]] == ["1", "3"]


def test_a_wide_export_keeps_nanoseconds_and_minds_no_column_called_fingerprint(quick_job, tmp_path):
    timestamps = pa.array([1_000_000_001], pa.timestamp("ns"))
    table = pa.table({"id": [1], "prompt": ["p"], "at": timestamps, "fingerprint": ["-5"]})
    quick_job.manifest = tmp_path / "jobs.parquet"
    pyarrow.parquet.write_table(table, quick_job.manifest)
    quick_job.run()

    for suffix in ("parquet", "csv", "jsonl"):
        run_command("export", "--output", quick_job.output, "--wide", "--to", tmp_path / f"wide.{suffix}")

    assert pyarrow.parquet.read_table(tmp_path / "wide.parquet")["at"].chunk(0) == timestamps
    assert '"1970-01-01 00:00:01.000000001","-5"' in (tmp_path / "wide.csv").read_text()
    assert "01.000000001" in (tmp_path / "wide.jsonl").read_text()


SCHEMA = {
    "properties": {
        "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "who": {"$ref": "#/$defs/Who"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}},
        "any": {"type": ["string", "number"]},
    },
    "$defs": {"Who": {"properties": {"ok": {"type": "boolean"}}}},
}


def test_the_types_of_a_schemas_properties():
    types = property_types(json.dumps(SCHEMA))
    assert list(types.values())[:3] == [pa.int64(), pa.bool_(), pa.list_(pa.string())]


def test_a_reply_gives_each_property_a_value():
    values = property_values('{"n":3,"who":{"ok":true},"tags":["b"],"any":"x"}', property_types(json.dumps(SCHEMA)))
    assert values == {("n",): 3, ("who", "ok"): True, ("tags",): ["b"], ("any",): '"x"'}


def test_a_reply_that_was_cut_gives_no_property_a_value():
    values = property_values('{"n":3,"wh', property_types(json.dumps(SCHEMA)))
    assert not any(values.values())


def pandas_frame(columns):
    return pandas.DataFrame(columns, index=[7, 7, 3])


def polars_frame(columns):
    return pytest.importorskip("polars").DataFrame(columns)


def hub_dataset(columns):
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


ONE_DECISION = {"document": "{{ text }}", "questions": {"t": {"question": "by", "choices": ["x", "y"]}}}
TABLE_MAKERS = [pa.table, pandas_frame, polars_frame, hub_dataset]
TEXTS = ["the rent", None, "a river"]


def stored_by_id(output, column):
    return {row["id"]: row[column] for row in batchrun.read_results(output).to_pylist()}


@pytest.mark.parametrize("make_table", TABLE_MAKERS)
def test_label_gives_back_the_same_kind_of_table_and_resumes(make_table, tiny_model, tmp_path, warm_workers):
    output = tmp_path / "out"
    table = make_table({"text": TEXTS})

    labelled = batchrun.label(table, ONE_DECISION, model=tiny_model, output=output)

    choices = stored_by_id(output, "choice")
    labels = pa.array(list(labelled["t_label"]), from_pandas=True).to_pylist()  # pandas' NaN becomes None.
    assert type(labelled) is type(table)
    assert labels == [choices["1"], None, choices["3"]]

    edited_table = make_table({"text": [*TEXTS[:2], "edited"]})
    batchrun.label(edited_table, ONE_DECISION, model=tiny_model, output=output)
    # Only the edited row is computed again.
    assert stored_by_id(output, "row_version") == {"1": 1, "2": 1, "3": 2}


def test_label_refuses_what_is_no_table():
    with pytest.raises(batchrun.Refusal, match="table is a list"):
        batchrun.label([], ONE_DECISION)


@pytest.mark.parametrize("make_table", TABLE_MAKERS)
def test_label_refuses_what_is_no_task(make_table):
    with pytest.raises(batchrun.Refusal, match="task is a int"):
        batchrun.label(make_table({"text": TEXTS}), 5)
