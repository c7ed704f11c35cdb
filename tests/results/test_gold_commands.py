"""Tests gold values, calibration and the comparison of two outputs, mostly by running the real commands.

A "gold" value is a row's known right answer. There is a "tie" when the gold values can be read in two ways, as with
numbers that may count from 0 or from 1. A "review" is an export of rows without a gold value, for a person to label.
"""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from batchrun.core.errors import Refusal
from batchrun.io.folder import OutputFolder
from batchrun.jobs.command_line import job_from
from batchrun.quality.matching import match_of
from batchrun.results.results import Results
from benchmarks.stand_in import save_empty_model
from tests.support.command import STAND_IN, run_command, write_jsonl

CASES = Path(__file__).parents[1] / "fixtures" / "field-cases"
MATERIALS = ["Wood", "Tin", "Wool", "Clay"]


def evaluated(output, *flags):
    """Return the metrics that `batchrun evaluate` prints."""
    return json.loads(run_command("evaluate", "--output", output, "--json", *flags).stdout)


def write_task(path, questions, **keys):
    path.write_text(yaml.safe_dump({"document": "{{ text }}", **keys, "questions": questions}))
    return path


def records_of(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def text_matched_by(regex):
    """Return the only text that a regex of escaped literals matches. The fixtures force a reply with such a regex."""
    return re.sub(r"\\(.)", r"\1", regex, flags=re.DOTALL)  # Drop the backslash of each escape.


def test_maths_answers_match_their_gold_values():
    for record in records_of("maths-gold.jsonl"):
        reply = text_matched_by(record["regex"])
        is_match, _ = match_of(reply, json.dumps(record["answer"]).encode())
        assert is_match == (record["should_match"] == "yes"), reply


def test_replies_match_their_gold_even_if_the_question_is_unanswerable():
    for record in records_of("no-answer.jsonl"):
        # These regexes have no special characters, so each is the reply itself.
        is_match, f1 = match_of(record["regex"], json.dumps(record["answers"]).encode())
        assert is_match
        assert f1 == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "num_rows"), [("label-studio.csv", 4), ("tick-boxes.csv", 4), ("index-list-gold.jsonl", 3)]
)
def test_every_row_of_a_tools_export_is_judged(job, name, num_rows):
    job.manifest = Path(shutil.copy(CASES / name, job.manifest.with_suffix(Path(name).suffix)))
    task = (CASES / name).with_suffix(".yaml")
    flags = ["--task", task] if task.exists() else []
    job.run(*flags)
    metrics = evaluated(job.output)
    assert metrics["decisions"]["rows"] == num_rows
    assert metrics["unmatched_gold"] == 0


def test_the_commands_refuse_a_tie_and_unreadable_gold(quick_job, tmp_path):
    job = quick_job
    # With four choices, the labels 1 to 3 may count from 0 or from 1.
    numbered_rows = [{"text": f"t{number}", "label": 1 + number % 3} for number in range(1, 24)]
    job.write([{"text": "t0", "label": "Tinn"}, *numbered_rows])
    task = write_task(tmp_path / "t.yaml", {"q": {"question": "?", "choices": MATERIALS, "gold": "label"}})
    job.run("--task", task)
    for command in ("evaluate", "calibrate", "report"):
        assert "--gold-as index or number" in run_command(command, "--output", job.output, status=2).stderr
    task.write_text(task.read_text() + "gold_as: number\n")
    assert "'Tinn'" in run_command("evaluate", "--output", job.output, status=2).stderr
    confusion = evaluated(job.output, "--skip-unmatched")["decisions"]["confusion"]
    assert {gold: sum(counts.values()) for gold, counts in confusion.items()} == {"Wood": 7, "Tin": 8, "Wool": 8}


def examples_of(folder, labels, answer_form=None, **task_keys):
    """Make a task that takes three few-shot examples from rows with these labels, and return {text: answer} for them.

    `answer_form` holds the question's keys that constrain its answer. The default is a choice among MATERIALS, for
    which an example's answer is a tuple of option indices.
    """
    rows = [{"text": f"t{number}", "label": label} for number, label in enumerate(labels)]
    manifest = write_jsonl(folder / "rows.jsonl", rows)
    question = {"question": "?", "gold": "label", "examples": {"from": "rows.jsonl", "n": 3}}
    question |= answer_form or {"choices": MATERIALS}
    task = write_task(folder / "t.yaml", {"q": question}, **task_keys)
    job = job_from({"manifest": (manifest,), "task": task})
    return {example.query.document: example.answer for example in job.attachments.examples["q"]}


@pytest.mark.parametrize("labels", [[1, 2, 3], [-1, 0, 1]])
def test_examples_with_ambiguous_labels_are_refused(tmp_path, labels):
    with pytest.raises(Refusal, match="--gold-as"):
        examples_of(tmp_path, labels)


def test_gold_as_says_whether_example_labels_count_from_0_or_1(tmp_path):
    assert examples_of(tmp_path, [1, 2, 3], gold_as="number") == {"t0": (0,), "t1": (1,), "t2": (2,)}


def test_a_late_row_resolves_ambiguous_example_labels(tmp_path):
    labels = [1, 2, 3] + [3] * 1000 + [4]  # With four choices, the final 4 shows that the labels count from 1.
    assert examples_of(tmp_path, labels).keys() == {"t0", "t1", "t2"}


def test_an_example_under_a_schema_shows_the_whole_value(tmp_path):
    value = {"text": "Hi", "tags": ["a", "b"]}
    (answer,) = examples_of(tmp_path, [value], {"json_schema": {"type": "object"}}).values()
    assert json.loads(answer) == value


def test_a_pooled_calibration_survives_edited_rows_but_not_a_reworded_question(quick_job, tmp_path):
    # Twelve rows are too few to calibrate a question by itself, so the ten questions are pooled into a single fit.
    job = quick_job
    rows = [{"text": f"t{n}", "label": MATERIALS[n % 4]} for n in range(12)]
    questions = {f"q{n}": {"question": f"Number {n}?", "choices": MATERIALS, "gold": "label"} for n in range(10)}

    def fits_after_run(table):
        """Run the job on this table, and return the calibration's fit for each question."""
        job.write(table)
        job.run("--task", write_task(tmp_path / "t.yaml", questions))
        return Results(OutputFolder(job.output)).corrections().fits

    fits_after_run(rows)
    run_command("calibrate", "--output", job.output)
    edited_rows = [{"text": "new"}, *reversed(rows[1:]), {"text": "t0, corrected"}]
    assert fits_after_run(edited_rows).keys() == questions.keys()
    questions["q7"]["question"] = "Reworded?"
    with pytest.raises(Refusal, match="calibrate` again"):
        fits_after_run(edited_rows)


class TestComparisonOfSortedTables:
    """Without ids, `evaluate --compare` must pair the rows of two outputs by their content, not their position."""

    ROWS = tuple({"text": f"t{number}", "label": MATERIALS[number % 4]} for number in range(40))

    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("comparison")
        save_empty_model(folder / "model")
        return folder

    @pytest.fixture(scope="class")
    @classmethod
    def first(cls, folder):
        return cls.run(folder, "first", cls.ROWS)

    @classmethod
    def run(cls, folder, name, rows, **task_keys):
        """Run a job over the rows as NAME.csv, without ids, and return its output."""
        manifest = folder / f"{name}.csv"
        with manifest.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
        questions = {"q": {"question": "?", "choices": MATERIALS, "gold": "label"}}
        task = write_task(folder / f"{name}.yaml", questions, **task_keys)
        run_command("--manifest", manifest, "--task", task, "--model", folder / "model", command=STAND_IN)
        return folder / f"{name}.results"

    def choices_by_text(self, output):
        rows = Results(OutputFolder(output)).rows(["metadata", "choice"])
        return {json.loads(row["metadata"])["text"]: row["choice"] for row in rows}

    def test_moved_rows_are_paired_with_or_without_their_manifest(self, folder, first):
        moved = self.run(folder, "moved", [{"text": "new", "label": "Tin"}, *reversed(self.ROWS)])
        metrics = evaluated(first, "--compare", moved)
        assert metrics["agreement"]["rows"] == 40
        assert metrics["agreement"]["agreement"] == 1
        assert metrics["comparison"]["only_this_right"] == 0
        assert metrics["comparison"]["only_other_right"] == 0

        (folder / "moved.csv").unlink()
        assert evaluated(first, "--compare", moved)["agreement"]["agreement"] == 1

    def test_rows_are_paired_though_their_templates_differ(self, folder, first):
        reworded = self.run(folder, "reworded", self.ROWS[::-1], document="Text: {{ text }}")
        ours = self.choices_by_text(first)
        theirs = self.choices_by_text(reworded)
        expected = sum(ours[text] == theirs[text] for text in ours) / 40
        assert evaluated(first, "--compare", reworded)["agreement"]["agreement"] == expected


@pytest.mark.slow
def test_a_comparison_is_refused_if_nothing_pairs_the_rows(quick_job, tmp_path):
    for name in ("first", "second"):
        quick_job.manifest = write_jsonl(tmp_path / f"{name}.jsonl", ({"prompt": f"{name} {n}"} for n in range(4)))
        quick_job.run()
    arguments = ["evaluate", "--output", tmp_path / "first.results", "--compare", tmp_path / "second.results"]
    assert "'id' column" in run_command(*arguments, status=2).stderr


def reviewed_ids(job, path):
    """Export a review to `path`, and return the sorted ids of its rows."""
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


def test_a_guessed_gold_column_excludes_a_row_from_review_only_if_it_names_an_option(quick_job, tmp_path):
    # "Answer" is a usual name for a gold column, but only the second row's value is one of the options.
    answers = ["It came late", "yes", None]
    quick_job.write({"text": f"t{number}", "Answer": answer} for number, answer in enumerate(answers))
    quick_job.run("--task", write_task(tmp_path / "t.yaml", {"angry": {"question": "?", "choices": ["yes", "no"]}}))
    assert reviewed_ids(quick_job, tmp_path / "review.csv") == ["1", "3"]


def test_a_gold_file_that_contradicts_itself_is_refused(quick_job, tmp_path):
    quick_job.write([{"id": "a", "text": "a"}, {"id": "b", "text": "b"}])
    quick_job.run("--task", write_task(tmp_path / "t.yaml", {"q": {"question": "?", "choices": MATERIALS}}))
    gold_file = tmp_path / "gold.csv"
    # Repeating a row in another letter case, or with an empty value, is not a contradiction.
    gold_file.write_text("id,q_reviewed\na,Tin\nb,Wood\na,tin\na,\n")
    assert evaluated(quick_job.output, "--gold-file", gold_file)["decisions"]["rows"] == 2

    gold_file.write_text("id,q_reviewed\na,Tin\nb,Wood\na,Clay\n")
    refused = run_command("evaluate", "--output", quick_job.output, "--gold-file", gold_file, status=2)
    assert "the row a two gold values, 'Tin' and 'Clay'" in refused.stderr
