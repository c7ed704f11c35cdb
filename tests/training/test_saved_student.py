"""Tests students with real engines and tiny random models: saved as a task, and running on a small language model."""

import json

import numpy as np
import pytest
import yaml

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.io.folder import OutputFolder
from batchrun.jobs.cohorts import read_register, read_student
from tests.support import encoders
from tests.support.command import JobFolder, run_command, write_jsonl
from tests.support.engines import answer_all, engine_of
from tests.support.models import prose, save_model

QUESTION = {"question": "the", "choices": ["rent", "year"], "scoring": "letter"}
TEXTS = [prose(seed, 5) for seed in range(600)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), num_hidden_layers=16)


def taught_job(folder, teacher, student):
    job = JobFolder(folder, teacher)
    job.write([{"id": number, "text": text} for number, text in enumerate(TEXTS)])
    task = {"document": "{{ text }}", "precision": "fp32", "questions": {"q": QUESTION | {"agreement": 0.6}}}
    (folder / "task.yaml").write_text(yaml.safe_dump(task))
    job.summary = job.run("--task", folder / "task.yaml", "--student", student)
    assert job.summary["students"]["q"]["student_rows"] > 100
    return job


def test_a_saved_student_labels_another_table_alone_and_promises_nothing(tmp_path, teacher):
    job = taught_job(tmp_path, teacher, encoders.save_embedder(tmp_path / "encoder"))
    saved = tmp_path / "elsewhere" / "student.yaml"
    saved.parent.mkdir()
    saved.write_text("typed by a person")
    assert "would be lost" in run_command("save-student", "--output", job.output, "--to", saved, status=2).stderr
    saved.unlink()
    register = job.output / "_batchrun" / "pins" / "students.json"
    register.write_text(register.read_text().replace('"review_reason": null', '"review_reason": "a weak model"'))
    run_command("save-student", "--output", job.output, "--to", saved)
    assert "no promise" in saved.read_text()
    assert str(teacher) not in saved.read_text()

    other = write_jsonl(tmp_path / "other.jsonl", [{"id": number, "text": text} for number, text in enumerate(TEXTS)])
    assert "no promise of agreement holds" in run_command("--manifest", other, "--task", saved).stderr
    rows = [json.loads(line) for line in run_command("export", "--manifest", other).stdout.splitlines()]
    assert [(row["status"], row["review_reason"]) for row in rows] == [("ok", "a weak model")] * len(TEXTS)
    refused = run_command("--manifest", other, "--task", saved, "--agreement", 0.9, status=2)
    assert "no model to agree with" in refused.stderr
    first_rows = job.rows()
    for row in rows:
        first = first_rows[row["id"], "q"]
        if first["student"]:
            assert row["probabilities"] == pytest.approx(first["probabilities"], abs=1e-4)


@pytest.mark.parametrize("model_fixture", ["tiny_model", "hybrid_model"])
def test_a_questions_examples_are_computed_once_for_all_rounds(request, model_fixture):
    folder = request.getfixturevalue(model_fixture)
    settings = Settings(layout="question-first")
    queries = [Query(settings, document=text, question=prose(0, 40), choices=["a", "b"]) for text in TEXTS[:8]]
    answers = {}
    for keeps_openings in (False, True):
        engine = engine_of(folder, keeps_openings=keeps_openings)
        answer_all(engine, queries[:7])
        (answers[keeps_openings],) = answer_all(engine, queries[7:])
    assert answers[False].reused_tokens == 0
    assert answers[True].reused_tokens > 40
    assert answers[True].probabilities == answers[False].probabilities


def test_a_small_language_model_is_a_student_by_its_hidden_state(tmp_path, teacher, tiny_model):
    job = taught_job(tmp_path, teacher, tiny_model)
    folder = OutputFolder(job.output)
    student = read_student(folder, read_register(folder).cohorts[0])
    assert student.examples.features.shape[1] == json.loads((tiny_model / "config.json").read_text())["hidden_size"]
    refused = run_command("save-student", "--output", job.output, "--to", tmp_path / "student.yaml", status=2)
    assert "only a student that reads embeddings" in refused.stderr

    with_student = job.rows()
    job.run("--task", tmp_path / "task.yaml", "--student", tiny_model, "--confidence", 0.9)
    assert job.rows() == with_student
    (tmp_path / "task.yaml").write_text((tmp_path / "task.yaml").read_text().replace("agreement: 0.6", "agreement: 1"))
    job.run("--task", tmp_path / "task.yaml")
    assert np.mean([row["choice"] == with_student[key]["choice"] for key, row in job.rows().items()]) >= 0.6
