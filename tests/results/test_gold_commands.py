"""Gold values, calibrations and comparisons, through the real commands."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import yaml

from batchrun.core.errors import Refusal
from batchrun.io.folder import OutputFolder
from batchrun.jobs.command_line import job_from
from batchrun.quality.matching import match_of
from batchrun.results.results import Results
from tests.support.command import run_command, write_jsonl

CASES = Path(__file__).parents[1] / "fixtures" / "field-cases"
FOUR = ["Wood", "Tin", "Wool", "Clay"]


def evaluated(output, *flags):
    return json.loads(run_command("evaluate", "--output", output, "--json", *flags).stdout)


def write_task(path, questions, **keys):
    path.write_text(yaml.safe_dump({"document": "{{ text }}", **keys, "questions": questions}))
    return path


def records_of(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def test_maths_and_unanswerable_gold():
    for record in records_of("maths-gold.jsonl"):
        reply = record["regex"].replace("\\\\", "\0").replace("\\", "").replace("\0", "\\")
        assert match_of(reply, json.dumps(record["answer"]).encode())[0] == (record["should_match"] == "yes"), reply
    for record in records_of("no-answer.jsonl"):
        assert match_of(record["regex"], json.dumps(record["answers"]).encode()) == (True, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "num_rows"), [("label-studio.csv", 4), ("tick-boxes.csv", 4), ("index-list-gold.jsonl", 3)]
)
def test_every_row_of_a_tools_export_is_judged(job, name, num_rows):
    job.manifest = Path(shutil.copy(CASES / name, job.manifest.with_suffix(Path(name).suffix)))
    task = (CASES / name).with_suffix(".yaml")
    job.run(*(["--task", task] if task.exists() else []))
    found = evaluated(job.output)
    assert (found["decisions"]["rows"], found["unmatched_gold"]) == (num_rows, 0)


def test_the_commands_refuse_a_tie_and_unreadable_gold(quick_job, tmp_path):
    job = quick_job
    job.write({"text": f"t{n}", "label": 1 + n % 3 if n else "Tinn"} for n in range(24))
    task = write_task(tmp_path / "t.yaml", {"q": {"question": "?", "choices": FOUR, "gold": "label"}})
    job.run("--task", task)
    for command in ("evaluate", "calibrate", "report"):
        assert "--gold-as index or number" in run_command(command, "--output", job.output, status=2).stderr
    task.write_text(task.read_text() + "gold_as: number\n")
    assert "'Tinn'" in run_command("evaluate", "--output", job.output, status=2).stderr
    confusion = evaluated(job.output, "--skip-unmatched")["decisions"]["confusion"]
    assert {gold: sum(given.values()) for gold, given in confusion.items()} == {"Wood": 7, "Tin": 8, "Wool": 8}


def examples_of(folder, labels, question=None, **keys):
    rows = write_jsonl(folder / "rows.jsonl", ({"text": f"t{n}", "label": label} for n, label in enumerate(labels)))
    question = {"question": "?", "gold": "label", "examples": {"from": "rows.jsonl", "n": 3}} | (
        question or {"choices": FOUR}
    )
    job = job_from({"manifest": (rows,), "task": write_task(folder / "t.yaml", {"q": question}, **keys)})
    return {example.query.document: example.answer for example in job.attachments.examples["q"]}


def test_examples_never_teach_a_guessed_label(tmp_path):
    from_one = {"t0": (0,), "t1": (1,), "t2": (2,)}
    for labels in ([1, 2, 3], [-1, 0, 1]):
        with pytest.raises(Refusal, match="--gold-as"):
            examples_of(tmp_path, labels)
    assert examples_of(tmp_path, [1, 2, 3], gold_as="number") == from_one
    assert examples_of(tmp_path, [1, 2, 3] + [3] * 1000 + [4]).keys() == from_one.keys()


def test_an_example_under_a_schema_shows_the_whole_value(tmp_path):
    value = {"text": "Hi", "tags": ["a", "b"]}
    (answer,) = examples_of(tmp_path, [value], {"json_schema": {"type": "object"}}).values()
    assert json.loads(answer) == value


def test_a_pooled_calibration_follows_its_rows_and_minds_each_question(quick_job, tmp_path):
    job = quick_job
    rows = [{"text": f"t{n}", "label": FOUR[n % 4]} for n in range(12)]
    questions = {f"q{n}": {"question": f"Number {n}?", "choices": FOUR, "gold": "label"} for n in range(10)}

    def fits_after_run(table):
        job.write(table)
        job.run("--task", write_task(tmp_path / "t.yaml", questions))
        return Results(OutputFolder(job.output)).corrections().fits

    fits_after_run(rows)
    run_command("calibrate", "--output", job.output)
    corrected = [{"text": "new"}, *rows[:0:-1], {"text": "t0, corrected"}]
    assert fits_after_run(corrected).keys() == questions.keys()
    questions["q7"]["question"] = "Reworded?"
    with pytest.raises(Refusal, match="calibrate` again"):
        fits_after_run(corrected)


def test_a_comparison_pairs_the_rows_of_sorted_tables(quick_job, tmp_path):
    job = quick_job
    rows = [{"text": f"t{n}", "label": FOUR[n % 4]} for n in range(40)]
    question = {"q": {"question": "?", "choices": FOUR, "gold": "label"}}

    def run(name, table, **keys):
        job.manifest = tmp_path / f"{name}.csv"
        with job.manifest.open("w", newline="") as file:
            writer = csv.DictWriter(file, table[0])
            writer.writeheader()
            writer.writerows(table)
        job.run("--task", write_task(tmp_path / f"{name}.yaml", question, **keys))
        return tmp_path / f"{name}.results"

    first = run("first", rows)
    moved = run("moved", [{"text": "new", "label": "Tin"}, *rows[::-1]])
    found = evaluated(first, "--compare", moved)
    assert (found["agreement"]["rows"], found["agreement"]["agreement"]) == (40, 1)
    assert (found["comparison"]["only_this_right"], found["comparison"]["only_other_right"]) == (0, 0)

    reworded = run("reworded", rows[::-1], document="Text: {{ text }}")
    ours, theirs = (
        {
            json.loads(row["metadata"])["text"]: row["choice"]
            for row in Results(OutputFolder(output)).rows(["metadata", "choice"])
        }
        for output in (first, reworded)
    )
    expected = sum(ours[text] == theirs[text] for text in ours) / 40
    assert evaluated(first, "--compare", reworded)["agreement"]["agreement"] == expected
    (tmp_path / "moved.csv").unlink()
    assert evaluated(first, "--compare", moved)["agreement"]["agreement"] == 1


@pytest.mark.slow
def test_a_comparison_is_refused_if_nothing_pairs_the_rows(quick_job, tmp_path):
    for name in ("first", "second"):
        quick_job.manifest = write_jsonl(tmp_path / f"{name}.jsonl", ({"prompt": f"{name} {n}"} for n in range(4)))
        quick_job.run()
    arguments = ["evaluate", "--output", tmp_path / "first.results", "--compare", tmp_path / "second.results"]
    assert "'id' column" in run_command(*arguments, status=2).stderr


def reviewed_ids(job, path):
    run_command("export", "--output", job.output, "--review", 10, "--to", path)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return sorted(row["batchrun_id"] for row in csv.DictReader(file))


def test_one_questions_gold_column_is_not_guessed_for_another(quick_job, tmp_path):
    quick_job.write([{"text": "a", "label": "yes"}, {"text": "b", "label": "no"}])
    questions = {
        "spam": {"question": "Spam?", "choices": ["yes", "no"], "gold": "label"},
        "urgent": {"question": "Urgent?", "choices": ["yes", "no"]},
    }
    quick_job.run("--task", write_task(tmp_path / "t.yaml", questions))
    assert evaluated(quick_job.output)["decisions"]["rows"] == 2
    assert reviewed_ids(quick_job, tmp_path / "review.csv") == ["1", "2"]


def test_a_column_that_only_has_a_gold_name_keeps_no_row_from_a_review(quick_job, tmp_path):
    answers = ["It came late", "yes", None]
    quick_job.write({"text": f"t{number}", "Answer": answer} for number, answer in enumerate(answers))
    quick_job.run("--task", write_task(tmp_path / "t.yaml", {"angry": {"question": "?", "choices": ["yes", "no"]}}))
    assert reviewed_ids(quick_job, tmp_path / "review.csv") == ["1", "3"]


def test_a_gold_file_that_contradicts_itself_is_refused(quick_job, tmp_path):
    quick_job.write([{"id": "a", "text": "a"}, {"id": "b", "text": "b"}])
    quick_job.run("--task", write_task(tmp_path / "t.yaml", {"q": {"question": "?", "choices": FOUR}}))
    gold_file = tmp_path / "gold.csv"
    gold_file.write_text("id,q_reviewed\na,Tin\nb,Wood\na,tin\na,\n")
    assert evaluated(quick_job.output, "--gold-file", gold_file)["decisions"]["rows"] == 2

    gold_file.write_text("id,q_reviewed\na,Tin\nb,Wood\na,Clay\n")
    refused = run_command("evaluate", "--output", quick_job.output, "--gold-file", gold_file, status=2)
    assert "the row a two gold values, 'Tin' and 'Clay'" in refused.stderr
