"""The files that `tune` writes: what they hold, who may read them, and that they change together."""

import errno
import json
import os
import shutil
import stat
from types import SimpleNamespace

import pytest
import yaml

from batchrun.core.errors import JobError
from batchrun.jobs.command_line import job_from
from batchrun.quality.gold import Gold
from batchrun.quality.tuning import Tuning
from batchrun.results.judging import _tuning
from batchrun.training.tune.ways import GoldRows, gold_questions, without_fits
from batchrun.training.tune.writing import TunedTask
from tests.support.command import run_command, write_jsonl

QUESTION = {"question": "About {{ row['the item'] }}?", "choices": ["2", "1"], "gold": "label"}
TASK = {"id": "key", "where": "key", "document": "{{ post.body }}", "questions": {"q": QUESTION}}


def write_tuned(folder, word):
    """Write the task that `tune` would, had letters with examples won."""
    rows = (
        {"key": f"k{n}", "email": "a@b.org", "the item": "tea", "label": "AB"[n % 2]}
        | {"post": {"body": f"{word} {n}", "author": "Ada"}}
        for n in range(20)
    )
    manifest = write_jsonl(folder / "gold.jsonl", rows)
    manifest.chmod(0o600)
    (folder / "task.yaml").write_text(yaml.safe_dump(TASK))
    (folder / "out").mkdir(exist_ok=True)
    job = job_from({"manifest": (manifest,), "task": folder / "task.yaml"})
    tuned = TunedTask(job, folder / "out" / "tuned.yaml", ())
    job = without_fits(job)
    gold_rows = GoldRows(
        "q", job.task_content.questions["q"], list(gold_questions(job, Gold((), None))["q"].decisions), False
    )
    way = next(way for way in gold_rows.ways(job, folder / "scratch.jsonl") if way.name == "letters, examples")
    winner = SimpleNamespace(trial=SimpleNamespace(way=way), addition="")
    tuned.write(job, {"q": winner}, {}, Tuning(word, []))


def tuned_job(folder):
    return job_from({"manifest": (folder / "gold.jsonl",), "task": folder / "tuned.yaml"})


def example_words(folder):
    return {example.query.document.split()[0] for example in tuned_job(folder).attachments.examples["q"]}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_examples_hold_only_what_the_model_is_shown(tmp_path):
    write_tuned(tmp_path, "old")
    examples = tmp_path / "out" / "tuned.q.examples.jsonl"
    rows = sorted(map(json.loads, examples.read_text().splitlines()), key=lambda row: row["post"]["body"])
    assert rows == [{"the item": "tea", "post": {"body": f"old {n}"}, "_gold": "21"[n % 2]} for n in range(5)]
    assert stat.S_IMODE(examples.stat().st_mode) == 0o600
    shown = tuned_job(tmp_path / "out").attachments.examples["q"]
    assert {example.query.document: example.answer for example in shown} == {f"old {n}": (n % 2,) for n in range(5)}


def test_examples_from_csv_keep_the_prompts_that_compute_with_cells(tmp_path):
    manifest = tmp_path / "gold.csv"
    manifest.write_text("paid,due,label\n" + "".join(f"9,{10 + n},{'AB'[n % 2]}\n" for n in range(20)))
    question = QUESTION | {"question": "Enough?"}
    (tmp_path / "task.yaml").write_text(yaml.safe_dump({"document": "{{ paid + due }}", "questions": {"q": question}}))
    job = without_fits(job_from({"manifest": (manifest,), "task": tmp_path / "task.yaml"}))
    gold_rows = GoldRows(
        "q", job.task_content.questions["q"], list(gold_questions(job, Gold((), None))["q"].decisions), False
    )
    way = next(way for way in gold_rows.ways(job, tmp_path / "scratch.jsonl") if way.name == "letters, examples")
    shown = job.with_task(job.task_content.asking_only("q", way.question)).attachments.examples["q"]
    assert sorted(example.query.document for example in shown) == ["19", "20", "21", "22", "23"]


@pytest.mark.parametrize("failing_step", range(3))
def test_a_retune_that_fails_or_is_killed_leaves_the_earlier_task_whole(tmp_path, monkeypatch, failing_step):
    write_tuned(tmp_path, "old")
    before = contents(tmp_path / "out")
    real_replace = os.replace
    steps = []

    def replace(source, target):
        steps.append(target)
        if len(steps) == failing_step + 1:
            shutil.copytree(tmp_path / "out", tmp_path / "killed")
            raise OSError(errno.ENOSPC, "No space left on device")
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(JobError, match="No space"):
        write_tuned(tmp_path, "new")
    assert contents(tmp_path / "out") == before
    assert example_words(tmp_path / "killed") == {"old"}
    figures = _tuning(SimpleNamespace(runs=[SimpleNamespace(job=tuned_job(tmp_path / "killed"))]))
    assert figures is None or figures.model == "old"

    write_tuned(tmp_path, "new")
    assert example_words(tmp_path / "out") == {"new"}
    assert _tuning(SimpleNamespace(runs=[SimpleNamespace(job=tuned_job(tmp_path / "out"))])).model == "new"


@pytest.mark.slow
def test_tune_refuses_a_tie_and_keeps_the_reading_that_it_was_given(tmp_path, tiny_model):
    rows = write_jsonl(tmp_path / "gold.jsonl", ({"text": "the " * (n + 1), "label": 1 + n % 3} for n in range(20)))
    question = {"question": "a", "choices": ["rent", "water", "year", "river"], "gold": "label"}
    question["examples"] = {"from": "gold.jsonl", "n": 3}
    (tmp_path / "task.yaml").write_text(yaml.safe_dump({"document": "{{ text }}", "questions": {"q": question}}))
    arguments = ["tune", "--manifest", rows, "--task", "task.yaml", "--model", tiny_model, "--to", "tuned.yaml"]
    assert "--gold-as index or number" in run_command(*arguments, status=2, cwd=tmp_path).stderr
    run_command(*arguments, "--gold-as", "number", cwd=tmp_path)
    run_command("--manifest", rows, "--task", "tuned.yaml", cwd=tmp_path)
    found = json.loads(run_command("evaluate", "--output", "gold.results", "--json", cwd=tmp_path).stdout)
    assert found["gold_read_as"] == "number"
