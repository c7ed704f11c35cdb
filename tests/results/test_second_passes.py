"""Tests exports of several samples per request, and jobs that read another job's results.

The "wide table" is an export with one row for each row of the input, and columns for every question's answer. A "second
pass" is a job whose input (its manifest) is the output of another job, the first pass. It is complete only once the
first pass has answered all its rows.
"""

import json
from pathlib import Path

import pyarrow.parquet
import pytest

import batchrun
from batchrun.io.folder import OutputFolder
from batchrun.jobs import records
from batchrun.jobs.command_line import job_from
from batchrun.jobs.inputs import open_manifest
from batchrun.results.export import Shape, export_results
from benchmarks.stand_in import save_empty_model
from tests.support.command import STAND_IN, run_command, warm_client, write_jsonl

SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
PEOPLE = {"question": "Who?", "n": 3, "temperature": 1, "json_schema": SCHEMA}
TOPIC = {"question": "About what?", "choices": ["food", "cars"]}
ANN = '{"name":"Ann","age":30}'
BO = '{"name":"Bo","age":4}'
TRUNCATED = '{"name":"Cy...'


def runner_in(folder, monkeypatch):
    """Change to the folder, and return a function that runs a task over a manifest into the output NAME.results.

    The model is scripted. If a row's text is a JSON list, its items become the samples. In an item, anything before a
    "|" is the sample's reasoning, and a final dot marks the sample as cut off at the token limit.
    """
    worker = [*warm_client("stand-ins"), "tests.support.scripted_worker"]
    monkeypatch.setattr("batchrun.jobs.workers.process.WORKER_COMMAND", worker)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.chdir(folder)
    model = save_empty_model(folder / "model")

    def run_task(name, manifest, task, **options):
        Path(f"{name}.json").write_text(json.dumps({"document": "{{ text }}"} | task))
        return batchrun.run(manifest, task=f"{name}.json", output=f"{name}.results", model=model, **options)

    return run_task


@pytest.fixture
def run(tmp_path, monkeypatch):
    return runner_in(tmp_path, monkeypatch)


def wide_columns(name):
    """Return the wide table of the output NAME.results, as a list for each column."""
    output = OutputFolder(Path(f"{name}.results"))
    job = records.last_job(output, given={})
    export_results(output, Path("wide.parquet"), None, job, Shape(wide=True))
    return pyarrow.parquet.read_table("wide.parquet").to_pydict()


def is_complete(name):
    return Path(f"{name}.results/_SUCCESS").exists()


class TestSamples:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        with pytest.MonkeyPatch.context() as monkeypatch:
            yield runner_in(tmp_path_factory.mktemp("samples"), monkeypatch)

    @pytest.fixture(scope="class")
    @classmethod
    def wide(cls, run):
        """Run a first pass that asks for three samples, and return its wide table."""
        rows = [
            {"id": "a", "text": json.dumps([ANN, f"hm|{BO}", TRUNCATED])},
            {"id": "skipped", "text": json.dumps([ANN])},
            {"id": "b", "text": json.dumps([BO])},
            {"id": "bad", "text": None},
        ]
        task = {"where": "id != 'skipped'", "questions": {"who": PEOPLE, "topic": TOPIC}}
        run("first", write_jsonl(Path("rows.jsonl"), rows), task)
        return wide_columns("first")

    def test_every_sample_is_exported(self, wide):
        assert wide["who_text"] == [ANN, None, BO, None]
        assert wide["who_age"] == [30, None, 4, None]
        assert wide["who_samples"] == [[ANN, BO, TRUNCATED], None, [BO], None]
        assert wide["who_samples_truncated"] == [[False, False, True], None, [False], None]
        assert wide["who_samples_reasoning"] == [[None, "hm", None], None, None, None]
        assert wide["who_samples_age"] == [[30, 4, None], None, [4], None]

    def test_a_second_pass_takes_one_row_for_each_sample(self, run, wide):
        task = {"table": "samples", "where": "not who_error", "document": "{{ who_text }}", "questions": {"ok": TOPIC}}
        assert run("second", "first.results", task).computed > 0
        assert is_complete("second")
        samples = wide_columns("second")
        assert samples["id"] == ["a#1", "a#2", "a#3", "b#1", "bad#1"]
        assert samples["source_id"] == ["a", "a", "a", "b", "bad"]
        assert samples["sample"] == [1, 2, 3, 1, 1]
        assert samples["who_text"] == [ANN, BO, TRUNCATED, BO, None]
        assert samples["who_name"] == ["Ann", "Bo", None, "Bo", None]
        assert samples["who_reasoning"] == [None, "hm", None, None, None]
        assert samples["who_truncated"] == [False, False, True, False, None]
        assert samples["topic_label"][:3] == [wide["topic_label"][0]] * 3
        assert [label is not None for label in samples["ok_label"]] == [True, True, True, True, False]


def test_a_value_that_its_type_cannot_hold_is_not_lost(run):
    # The second age overflows int64, so the column becomes text. The lone surrogate in the name is replaced by U+FFFD.
    texts = [ANN, '{"name":"half \\ud83d","age":12345678901234567890123}']
    rows = [{"text": json.dumps([text])} for text in texts]
    run("first", write_jsonl(Path("rows.jsonl"), rows), {"questions": {"who": PEOPLE | {"n": 1}}})
    wide = wide_columns("first")
    assert wide["who_age"] == ["30", "12345678901234567890123"]
    assert wide["who_name"] == ["Ann", "half \ufffd"]
    assert "who_samples" not in wide


def test_a_pass_is_not_complete_before_those_that_feed_it(run):
    rows = [{"id": number, "text": f"text {number}"} for number in range(3)]
    manifest = write_jsonl(Path("rows.jsonl"), rows)
    first = {"questions": {"topic": TOPIC}}
    second = {"where": "topic_label", "questions": {"again": TOPIC}}
    run("first", manifest, first, limit=2)
    # A trial run with --sample may use an unfinished first pass, but a full run may not.
    assert run("second", "first.results", second, sample=5).computed == 2
    assert not is_complete("second")
    with pytest.raises(batchrun.JobError, match=r"first.results has no answer yet for 1 requests. Finish that pass"):
        run("second", "first.results", second)
    with pytest.raises(batchrun.JobError, match=r"first.results has no answer"):
        run("third", "second.results", {"where": "again_label", "questions": {"last": TOPIC}})
    assert not is_complete("second")
    assert not is_complete("third")

    run("first", manifest, first)
    assert run("second", "first.results", second).computed == 1
    assert is_complete("second")

    write_jsonl(manifest, [*rows, {"id": "new", "text": "added since"}])
    with pytest.raises(batchrun.JobError, match="no answer yet for 1 requests"):
        run("second", "first.results", second)
    assert is_complete("first")
    assert not is_complete("second")


class TestAFirstPassWithAnErrorRow:
    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        """Run a first pass with one error row and a manifest that only its owner can read, and yield the runner."""
        with pytest.MonkeyPatch.context() as monkeypatch:
            run = runner_in(tmp_path_factory.mktemp("errors"), monkeypatch)
            manifest = write_jsonl(Path("rows.jsonl"), [{"text": "soup", "lang": "en"}, {"text": "", "lang": "fr"}])
            manifest.chmod(0o600)
            assert run("first", manifest, {"questions": {"topic": TOPIC}}).errors == 1
            yield run

    def test_where_does_not_silently_skip_error_rows(self, run):
        task = {"questions": {"again": TOPIC}}
        with pytest.raises(batchrun.JobError, match=r"topic_label, which is empty in 1 error rows .* --allow-errors"):
            run("second", "first.results", task | {"where": "topic_label"})
        assert not is_complete("second")

        remedies = [
            {"where": "topic_label", "allow_errors": True},
            {"where": "not topic_error"},
            {"where": "lang == 'en'"},
        ]
        for remedy in remedies:
            run("second", "first.results", task | remedy)
            assert is_complete("second")

    def test_the_copy_for_a_second_pass_is_as_private_as_the_manifest(self, run):
        # A second pass reads a copy of the first pass's wide table, which includes the cells of the private manifest.
        (copy,) = open_manifest(job_from({"manifest": "first.results"})).paths
        group_and_others = 0o077
        assert copy.stat().st_mode & group_and_others == 0


def test_an_export_marks_the_answers_that_an_unfinished_job_has_yet_to_replace(run):
    manifest = write_jsonl(Path("rows.jsonl"), [{"id": number, "text": f"text {number}"} for number in range(2)])
    run("first", manifest, {"question": "Why?"})
    run("first", manifest, {"question": "How?"}, limit=1)
    export_results(OutputFolder(Path("first.results")), Path("out.jsonl"), "openai", None, Shape())
    exported = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    lines = {line["custom_id"]: line for line in exported}
    assert lines["0"]["error"] is None
    assert lines["1"]["error"]["code"] == "stale"


def test_a_second_pass_knows_that_its_cells_came_from_a_semicolon_table(quick_job, tmp_path):
    # Semicolons suggest a locale with decimal commas, where the dot in 1.500 may separate thousands.
    table = tmp_path / "table.csv"
    table.write_text("prompt;amount\np;1.500\n")
    run_command("--manifest", table, "--model", quick_job.model, command=STAND_IN)
    task = tmp_path / "second.yaml"
    task.write_text("where: amount > 100\nprompt: '{{ predicted_text }}'\n")
    checked = run_command("check", "--manifest", tmp_path / "table.results", "--task", task, status=3)
    assert "may be 1.5 or 1500" in checked.stdout + checked.stderr
