"""Tests the files that `tune` writes: what they hold, who may read them, and that they change together.

`batchrun tune` tries several strategies of asking a question on "gold" rows, whose right answers are known. It writes
the winner as a task file, beside its few-shot examples and its metrics.
"""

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
from batchrun.quality.gold import GoldReader
from batchrun.quality.tuning import Tuning
from batchrun.results.tuned import tuning_of
from batchrun.training.tune.gold_rows import GoldRows, gold_questions
from batchrun.training.tune.strategies import prepare_for_tuning, strategies_for
from batchrun.training.tune.writing import TunedTask
from tests.support.command import run_command, write_jsonl

QUESTION = {"question": "About {{ row['the item'] }}?", "choices": ["2", "1"], "gold": "label"}
TASK = {"id": "key", "where": "key", "document": "{{ post.body }}", "questions": {"q": QUESTION}}


def letters_with_examples(job, examples_file):
    """Return the strategy that asks question `q` with lettered options and few-shot examples.

    The examples are written to `examples_file`.
    """
    questions = gold_questions(job, GoldReader(specs=(), read_as=None))
    rows_with_gold = list(questions["q"].decisions)
    rows = GoldRows("q", job.task_content.questions["q"], rows_with_gold, reads_files=False)
    strategies = {strategy.name: strategy for strategy in strategies_for(job, rows, examples_file)}
    return strategies["letters, examples"]


def gold_row(number, marker):
    """Return a row with a known answer. The model never sees its email or its author, so no example may hold them."""
    return {
        "key": f"k{number}",
        "email": "a@b.org",
        "the item": "tea",
        "label": "AB"[number % 2],
        "post": {"body": f"{marker} {number}", "author": "Ada"},
    }


def write_tuned(folder, marker):
    """Write the files that `tune` would write to folder/out if the strategy "letters, examples" had won.

    `marker` ("old" or "new") goes into the examples and the metrics, so that tests can tell which call wrote them.
    """
    manifest = write_jsonl(folder / "gold.jsonl", [gold_row(number, marker) for number in range(20)])
    manifest.chmod(0o600)
    (folder / "task.yaml").write_text(yaml.safe_dump(TASK))
    (folder / "out").mkdir(exist_ok=True)
    job = job_from({"manifest": (manifest,), "task": folder / "task.yaml"})
    tuned = TunedTask(job, folder / "out" / "tuned.yaml", ())
    job = prepare_for_tuning(job)  # As `tune` does, drop any fitted linear probes before building the strategies.
    strategy = letters_with_examples(job, folder / "scratch.jsonl")
    winner = SimpleNamespace(trial=SimpleNamespace(strategy=strategy), addition="", probe=None)
    tuned.write(job, {"q": winner}, {}, Tuning(model=marker, questions=[]))


def stored_metrics(folder):
    """Return the metrics that a report would show for the tuned task in this folder."""
    run = SimpleNamespace(job=tuned_job(folder))
    return tuning_of(SimpleNamespace(runs=[run]))


def tuned_job(folder):
    return job_from({"manifest": (folder / "gold.jsonl",), "task": folder / "tuned.yaml"})


def example_words(folder):
    """Return the markers (see `write_tuned`) of the examples that the tuned task in this folder uses."""
    return {example.query.document.split()[0] for example in tuned_job(folder).attachments.examples["q"]}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_examples_hold_only_what_the_model_is_shown(tmp_path):
    write_tuned(tmp_path, "old")
    examples = tmp_path / "out" / "tuned.q.examples.jsonl"
    rows = sorted(map(json.loads, examples.read_text().splitlines()), key=lambda row: row["post"]["body"])
    expected = []
    for number in range(5):
        gold = QUESTION["choices"][number % 2]
        expected.append({"the item": "tea", "post": {"body": f"old {number}"}, "_gold": gold})
    assert rows == expected


def test_the_examples_are_as_private_as_the_manifest(tmp_path):
    write_tuned(tmp_path, "old")
    examples = tmp_path / "out" / "tuned.q.examples.jsonl"
    assert stat.S_IMODE(examples.stat().st_mode) == 0o600


def test_the_tuned_task_shows_its_examples_with_their_answers(tmp_path):
    write_tuned(tmp_path, "old")
    shown = tuned_job(tmp_path / "out").attachments.examples["q"]
    assert {example.query.document: example.answer for example in shown} == {f"old {n}": (n % 2,) for n in range(5)}


def test_examples_from_csv_keep_the_prompts_that_compute_with_cells(tmp_path):
    manifest = tmp_path / "gold.csv"
    lines = [f"9,{10 + number},{'AB'[number % 2]}\n" for number in range(20)]
    manifest.write_text("paid,due,label\n" + "".join(lines))
    question = QUESTION | {"question": "Enough?"}
    (tmp_path / "task.yaml").write_text(yaml.safe_dump({"document": "{{ paid + due }}", "questions": {"q": question}}))
    job = prepare_for_tuning(job_from({"manifest": (manifest,), "task": tmp_path / "task.yaml"}))
    strategy = letters_with_examples(job, tmp_path / "scratch.jsonl")
    task = job.task_content.asking_only("q", strategy.question)
    shown = job.with_task(task).attachments.examples["q"]
    assert sorted(example.query.document for example in shown) == ["19", "20", "21", "22", "23"]


# Three files are renamed into place: the examples, the metrics and the task.
@pytest.mark.parametrize("failing_step", range(3))
def test_a_retune_that_fails_or_is_killed_leaves_the_earlier_task_whole(tmp_path, monkeypatch, failing_step):
    write_tuned(tmp_path, "old")
    before = contents(tmp_path / "out")
    real_replace = os.replace
    steps = []

    def replace(source, target):
        steps.append(target)
        if len(steps) == failing_step + 1:
            shutil.copytree(tmp_path / "out", tmp_path / "killed")  # This is what a kill would leave.
            raise OSError(errno.ENOSPC, "No space left on device")
        real_replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(JobError, match="No space"):
        write_tuned(tmp_path, "new")
    assert contents(tmp_path / "out") == before
    assert example_words(tmp_path / "killed") == {"old"}
    metrics = stored_metrics(tmp_path / "killed")
    # If the new metrics were already in place, they do not match the old task and are ignored.
    assert metrics is None or metrics.model == "old"

    write_tuned(tmp_path, "new")
    assert example_words(tmp_path / "out") == {"new"}
    assert stored_metrics(tmp_path / "out").model == "new"


@pytest.mark.slow
def test_tune_refuses_a_tie_and_keeps_the_reading_that_it_was_given(tmp_path, tiny_model):
    # With four choices, the labels 1 to 3 may count from 0 or from 1. So `tune` must ask for --gold-as, and then save
    # that setting in the tuned task.
    records = [{"text": "the " * (number + 1), "label": 1 + number % 3} for number in range(20)]
    rows = write_jsonl(tmp_path / "gold.jsonl", records)
    question = {"question": "a", "choices": ["rent", "water", "year", "river"], "gold": "label"}
    question["examples"] = {"from": "gold.jsonl", "n": 3}
    (tmp_path / "task.yaml").write_text(yaml.safe_dump({"document": "{{ text }}", "questions": {"q": question}}))
    arguments = ["tune", "--manifest", rows, "--task", "task.yaml", "--model", tiny_model, "--to", "tuned.yaml"]
    arguments += ["--encoder", "none"]
    assert "--gold-as index or number" in run_command(*arguments, status=2, cwd=tmp_path).stderr
    run_command(*arguments, "--gold-as", "number", cwd=tmp_path)
    run_command("--manifest", rows, "--task", "tuned.yaml", cwd=tmp_path)
    metrics = json.loads(run_command("evaluate", "--output", "gold.results", "--json", cwd=tmp_path).stdout)
    assert metrics["gold_read_as"] == "number"
