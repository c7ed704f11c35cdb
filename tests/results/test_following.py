"""Tests that answers, review labels and overlays stay attached to the right text when a table without ids is edited.

In such a table a row's id is its position, which edits change. A "review" is an export in which a person fills in the
right ("gold") labels. An "overlay" is a second job's output, whose answers replace the first job's in an export.
"""

import csv
import json
import random

import pytest

from tests.support.cases import slow_after
from tests.support.command import STAND_IN, run_command, write_jsonl

TEAMS = ["billing", "shipping", "returns"]
TASK = "document: '{{ text }}'\nquestions:\n  team: {question: '%s', choices: [billing, shipping, returns]}\n"


class Project:
    """A CSV file without ids, a task, and their results."""

    def __init__(self, folder, model):
        self.folder = folder
        self.model = model
        self.table = folder / "table.csv"
        self.task = folder / "task.yaml"
        self.output = folder / "table.results"
        self.review = folder / "review.csv"
        self.task.write_text(TASK % "Which team")

    def write(self, texts, **more_columns):
        # The "about" column repeats the text, so that `evaluate --by about` reports each text's labels separately.
        write_csv(self.table, [{"text": text, "about": text, **more_columns} for text in texts])

    def run(self, *flags):
        job = ["--manifest", self.table, "--task", self.task, "--model", self.model]
        return json.loads(run_command(*job, "--json", *flags, command=STAND_IN).stdout)

    def read(self, command, *flags, status=0):
        """Run a command that reads the results."""
        return run_command(command, "--output", self.output, *flags, command=STAND_IN, status=status)

    def wide(self, *flags):
        """Return the rows of the wide export, which has each input row with its answers."""
        return [json.loads(line) for line in self.read("export", "--wide", *flags).stdout.splitlines()]

    def fill_in_review(self, count, label_of, without_column=None):
        """Export a review of `count` rows, label each with `label_of(row)`, and return the labels by text.

        `without_column` names a column to delete from the review.
        """
        self.read("export", "--review", count, "--to", self.review)
        with self.review.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        labels = {row["text"]: label_of(row) for row in rows}
        assert len(rows) == count
        assert len(labels) == count
        for row in rows:
            row["team_reviewed"] = labels[row["text"]]
            row.pop(without_column, None)
        write_csv(self.review, rows)
        return labels

    def labels_counted(self):
        """Return a dict from each text to the list of gold labels that `evaluate` used for it."""
        metrics = json.loads(self.read("evaluate", "--gold-file", self.review, "--by", "about", "--json").stdout)
        return {text: gold_values(group) for text, group in metrics["groups"].items()}


def gold_values(group):
    """Return the gold value of each row that a group's confusion matrix counts."""
    values = []
    for gold, counts in group["decisions"]["confusion"].items():
        num_rows = sum(counts.values())
        values.extend([gold] * num_rows)
    return values


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def edited(texts, edit, rng):
    """Return a copy of the texts after one kind of edit: "sort", "insert", "delete" or "duplicate"."""
    texts = list(texts)
    if edit == "sort":
        texts.sort(reverse=rng.random() < 0.5)
    for _ in range(rng.randint(1, 3)):
        if edit == "insert":
            texts.insert(rng.randrange(3), f"text {rng.randrange(60)}")  # This may restore a deleted text.
        elif edit == "delete":
            del texts[rng.randrange(len(texts))]
        elif edit == "duplicate":
            texts.insert(rng.randrange(len(texts)), rng.choice(texts))
    return texts


@pytest.fixture
def project(tmp_path, quick_job):
    return Project(tmp_path, quick_job.model)


@pytest.mark.parametrize("seed", slow_after(1, range(4)))  # Every seed but the first is marked as slow.
def test_edits_neither_recompute_answers_nor_move_labels(project, seed):
    rng = random.Random(seed)
    texts = [f"text {number}" for number in rng.sample(range(60), 24)]
    project.write(texts)
    project.run()
    # The stand-in model derives its confidence from the request, so the confidence identifies an answer.
    answers = {row["text"]: row["team_confidence"] for row in project.wide()}
    labels = project.fill_in_review(12, lambda row: rng.choice(TEAMS))

    num_repeats = 1 if seed == 0 else 3  # Keep seed 0 short, since it runs with the quick tests.
    edits = ["sort", "insert", "delete", "duplicate"] * num_repeats
    rng.shuffle(edits)
    for edit in edits:
        texts = edited(texts, edit, rng)
        project.write(texts)
        num_shards = rng.choice([1, 2, 3])
        summaries = [project.run("--shard", f"{index}/{num_shards}") for index in range(num_shards)]
        new_texts = set(texts) - answers.keys()
        assert sum(summary["computed"] for summary in summaries) == len(new_texts)

        wide = project.wide()
        assert [row["text"] for row in wide] == texts
        for row in wide:
            first_answer = answers.setdefault(row["text"], row["team_confidence"])
            assert row["team_confidence"] == first_answer
        assert project.labels_counted() == {text: [label] for text, label in labels.items() if text in texts}


# A review row is matched by its text or by the digest in "batchrun_content", and either one alone must be enough.
# Earlier releases wrote no digest.
@pytest.mark.parametrize(
    "missing_column",
    ["batchrun_content", pytest.param("text", marks=pytest.mark.slow)],
    ids=["an earlier release's", "no text"],
)
def test_labels_survive_a_reworded_question_and_a_new_column(project, missing_column):
    texts = [f"text {number}" for number in range(10)]
    project.write(texts)
    project.run()

    def label_of(row):
        number = int(row["text"].removeprefix("text "))
        return TEAMS[number % len(TEAMS)]

    labels = project.fill_in_review(4, label_of, without_column=missing_column)
    project.write(texts[::-1], note="new")
    project.task.write_text(TASK % "Whose is it")
    project.run()
    assert project.labels_counted() == {text: [label] for text, label in labels.items()}


def test_labels_with_only_row_numbers_are_refused_once_the_table_has_changed(project):
    project.write(["a", "b", "c"])
    project.run()
    write_csv(project.review, [{"id": 1, "team": "billing"}])
    assert project.labels_counted() == {"a": ["billing"]}
    project.write(["c", "b", "a"])
    project.run()
    assert "add the column 'text'" in project.read("evaluate", "--gold-file", project.review, status=2).stderr


@pytest.mark.slow
def test_labels_follow_the_requests_of_a_plain_manifest(quick_job, tmp_path):
    records = [{"question": f"q{number}", "choices": TEAMS, "about": f"q{number}"} for number in range(8)]
    quick_job.write(records)
    quick_job.run()
    project = Project(tmp_path, quick_job.model)
    project.output = quick_job.output
    project.review = tmp_path / "review.jsonl"
    review_rows = [json.loads(line) for line in project.read("export", "--review", 3).stdout.splitlines()]
    # For a question without an id, the reviewer's column is called "predicted_reviewed".
    write_jsonl(project.review, [row | {"predicted_reviewed": "returns"} for row in review_rows])
    quick_job.write([record | {"note": 1} for record in records[::-1]])
    quick_job.run()
    assert project.labels_counted() == {row["question"]: ["returns"] for row in review_rows}


@pytest.mark.parametrize("source", ["the first pass", pytest.param("another file", marks=pytest.mark.slow)])
def test_an_overlay_follows_its_texts(project, tmp_path, source):
    texts = [f"text {number}" for number in range(8)]
    project.write(texts)
    project.run()
    second_task = tmp_path / "second.yaml"
    second_task.write_text(TASK % "Think again" + "where: text in ['text 1', 'text 2']\n")
    manifest = project.output
    if source == "another file":
        manifest = tmp_path / "doubtful.csv"
        write_csv(manifest, [{"text": "text 2"}, {"text": "text 1"}])
    overlay = tmp_path / "larger"  # The name appears in the export's "team_answered_by" column.
    arguments = ["--manifest", manifest, "--task", second_task, "--model", project.model, "--output", overlay]
    run_command(*arguments, command=STAND_IN)

    def overlaid():
        rows = project.wide("--overlay", overlay)
        return {row["text"]: row["team_confidence"] for row in rows if row["team_answered_by"] == "larger"}

    before = overlaid()
    assert before.keys() == {"text 1", "text 2"}
    assert before["text 1"] != before["text 2"]
    project.write(texts[::-1])
    project.run()
    assert overlaid() == before
