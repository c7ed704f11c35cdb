"""Tests that output folders written by earlier releases, kept in tests/stored, can be read in full and resumed."""

import json
import shutil
from pathlib import Path

import pyarrow.ipc
import pytest

from batchrun.io.schema import FORMAT_VERSION, SCHEMA
from tests.support.classroom import Classroom, texts
from tests.support.command import JobFolder, run_command

STORED = Path(__file__).parent / "stored"
FORMATS = sorted(path.name for path in STORED.glob("format-*"))


def copy_stored_job(name, folder):
    """Copy a stored manifest, model and output into the folder, and return them as a job."""
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    job = JobFolder(folder, folder / "model")
    (folder / "output").rename(job.output)
    return job


def append_record(job, record):
    with job.manifest.open("a") as file:
        print(json.dumps(record), file=file)


def edit_manifest(job, old, new):
    job.manifest.write_text(job.manifest.read_text().replace(old, new))


def assert_has_rows(job, expected_rows):
    """Assert that the output holds `expected_rows`, compared as JSON. It may have more rows and more columns."""
    rows = job.rows()
    for expected in expected_rows:
        row = rows[expected["id"], expected["question_id"]]
        row_as_json = json.loads(json.dumps(row, default=str))
        assert row_as_json.items() >= expected.items()


@pytest.mark.parametrize("name", FORMATS)
def test_a_stored_output_opens_and_resumes(name, tmp_path):
    job = copy_stored_job(name, tmp_path)
    expected_rows = json.loads((STORED / name / "rows.json").read_text())
    assert_has_rows(job, expected_rows)
    assert len(job.status("--manifest", job.manifest)["shards"]) == 2
    # Nothing is computed again, whether the job runs as its two original shards or as one.
    for shard in ("0/2", "1/2", "0/1"):
        assert job.run("--allow-errors", "--shard", shard)["computed"] == 0

    append_record(job, {"id": "new", "prompt": "the", "max_tokens": 2})
    assert job.run("--allow-errors")["computed"] == 1
    job.assert_complete(len(expected_rows) + 1)
    assert_has_rows(job, expected_rows)

    # The output has been upgraded to the current format.
    assert {pyarrow.ipc.open_file(part).schema for part in job.output.glob("*.arrow")} == {SCHEMA}
    format_record = json.loads((job.output / "_batchrun" / "format.json").read_text())
    assert format_record["format_version"] == FORMAT_VERSION


def test_a_stored_strategy_gives_a_new_row_the_answer_that_it_gave_before(tmp_path):
    job = copy_stored_job("chosen-strategy", tmp_path)
    job.model = STORED / "format-5" / "model"
    task = ("--task", tmp_path / "task.yaml")
    expected_rows = json.loads((tmp_path / "rows.json").read_text())
    assert job.run(*task)["computed"] == 0
    assert_has_rows(job, expected_rows)

    # Without its rows, the output has only the strategy to go by. A single row could not give the same one again.
    for path in [*job.output.glob("*.arrow"), job.output / "_SUCCESS"]:
        path.unlink()
    job.write(job.manifest.read_text().splitlines()[:1])
    assert job.run(*task)["computed"] == 1
    assert job.rows()["0", "q"]["probabilities"] == pytest.approx(expected_rows[0]["probabilities"], abs=1e-4)


def test_a_stored_student_keeps_its_rows_and_answers_the_rest_as_it_did_before(tmp_path):
    job = Classroom(tmp_path, texts(600))
    shutil.copytree(STORED / "students" / "output", job.output)
    register = job.output / "_batchrun" / "pins" / "students.json"
    register.write_text(register.read_text().replace('"ENCODER"', json.dumps(str(job.encoder))))
    stored_rows = job.rows()
    assert job.run("--agreement", 0.9)["computed"] == 600 - len(stored_rows)
    assert "to teach" not in job.log
    assert job.rows().items() >= stored_rows.items()
    expected = json.loads((STORED / "students" / "labels.json").read_text())
    assert {number: list(label) for (number, _), label in job.labels().items()} == expected


@pytest.fixture
def spelt_defaults_job(tmp_path):
    """Return a job from release 0.2.0 that sets some defaults explicitly ("spells" them), such as `temperature: 0`.

    That release included such settings in a request's hash, whereas the current one leaves them out.
    """
    job = copy_stored_job("spelt-defaults", tmp_path)
    job.model = STORED / "format-2" / "model"
    return job


def test_readers_count_rows_with_spelt_defaults_as_done(spelt_defaults_job):
    job = spelt_defaults_job
    assert job.status("--manifest", job.manifest)["done"] == 5
    wide_lines = run_command("export", "--manifest", job.manifest, "--wide").stdout.splitlines()
    assert json.loads(wide_lines[2])["c_label"] == job.rows()["d", "c"]["choice"]


def test_a_run_redoes_a_row_with_spelt_defaults_only_if_its_request_changes(spelt_defaults_job):
    job = spelt_defaults_job
    stored_rows = job.rows()
    assert job.run("--tap-layers", 0)["skipped"] == 5
    assert job.run("--tap-layers", 0, "--effort", "high", "--tap-norm", "final", "--temperature", 0)["skipped"] == 5
    assert job.rows() == stored_rows
    assert job.succeeded

    edit_manifest(job, '"seed": 3', '"seed": 4')
    assert job.run("--tap-layers", 0)["computed"] == 1


def test_status_says_when_a_further_run_would_be_refused(tmp_path):
    job = copy_stored_job("format-3", tmp_path)
    assert job.status("--manifest", job.manifest)["caveat"] is None
    edit_manifest(job, '"max_tokens": 4,', '"max_tokens": 4, "temprature": 1,')
    assert "would refuse a further run" in job.status("--manifest", job.manifest)["caveat"]


def test_an_earlier_output_goes_on_taking_the_spellings_of_its_release(tmp_path):
    job = copy_stored_job("format-3", tmp_path)
    decision = {"question": "the", "choices": ["a", "b"]}
    # Earlier releases accepted booleans here, with `rotations: true` for what is now `rotations: all`.
    append_record(job, decision | {"id": "earlier", "rotations": True, "reason": False})
    append_record(job, decision | {"id": "today", "rotations": "all"})
    job.run("--allow-errors")
    rows = job.rows()
    assert rows["earlier", None]["status"] == "ok"
    assert rows["earlier", None]["request_hash"] == rows["today", None]["request_hash"]


def test_an_earlier_output_goes_on_replying_to_a_final_assistant_message(tmp_path):
    job = copy_stored_job("format-3", tmp_path)
    chat = [{"role": "user", "content": "the"}, {"role": "assistant", "content": "a"}]
    append_record(job, {"id": "new", "messages": chat, "max_tokens": 2})
    assert job.run("--allow-errors")["computed"] == 1
    assert job.rows()["new", None]["status"] == "ok"
