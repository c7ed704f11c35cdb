"""Tests tuning a task end to end with the real commands, then human review and a second pass with another model.

"Gold" rows are those whose right answers are known. `batchrun tune` uses them to compare strategies for asking a
question, which its report calls "ways". One is a linear probe on the model's hidden states, which task files call a
"head". A "wide" export has one row for each input row, with columns such as `q_label` for the question `q`.
"""

import csv
import json
import random
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

import batchrun
from tests.support.command import run_command, write_jsonl
from tests.support.models import save_model

TOPICS = {"homes": ["rent", "lease", "tenant"], "water": ["river", "harbour", "water"], "time": ["month", "year"]}
QUESTION = {"question": "Document", "choices": {name: words[0] for name, words in TOPICS.items()}, "gold": "topic"}


def rows_of(numbers):
    """Yield a row for each number, whose text is made of its topic's words."""
    for number in numbers:
        topic = list(TOPICS)[number % 3]
        words = random.Random(number).choices(TOPICS[topic], k=24)
        yield {"id": number, "text": " ".join(words), "topic": topic}


def write_task(path, model, **keys):
    task = {"document": "{{ text }}", "model": str(model), "precision": "fp32", "questions": {"q": QUESTION | keys}}
    path.write_text(yaml.safe_dump(task, sort_keys=False))
    return path


def printed(*arguments, **options):
    """Run a command with --json, and return its parsed output."""
    return json.loads(run_command(*arguments, "--json", **options).stdout)


def exported(*arguments, **options):
    """Run `batchrun export`, and return its rows."""
    lines = run_command("export", *arguments, **options).stdout.splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def tuning(tmp_path_factory, tiny_model):
    """Tune a task on 70 gold rows, and return its folder, the winning strategy's name and each strategy's score."""
    folder = tmp_path_factory.mktemp("tuned")
    gold = write_jsonl(folder / "gold.jsonl", rows_of(range(70)))
    task = write_task(folder / "task.yaml", tiny_model)
    report = printed("tune", "--manifest", gold, "--task", task, "--to", folder / "tuned.yaml", "--encoder", "none")
    (compared,) = report["questions"]
    scores = {score["name"]: score for score in compared["ways"]}
    return SimpleNamespace(folder=folder, chosen=compared["chosen"], scores=scores)


@pytest.fixture
def tuned_folder(tuning, tmp_path):
    return shutil.copytree(tuning.folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def folder_after_run(tuning, tmp_path_factory):
    """Copy the tuned task to a new folder, run it on its 70 gold rows and 60 new ones, and return the folder."""
    folder = shutil.copytree(tuning.folder, tmp_path_factory.mktemp("run") / "moved")
    write_jsonl(folder / "all.jsonl", rows_of(range(130)))
    printed("--manifest", "all.jsonl", "--task", "tuned.yaml", cwd=folder)
    return folder


def test_tune_finds_the_probe_that_a_random_model_needs(tuning):
    assert tuning.chosen.endswith("head")
    assert tuning.scores["letters"]["accuracy"] < 0.6
    assert tuning.scores[tuning.chosen]["accuracy"] > 0.6


def test_an_expensive_strategy_is_dropped_after_the_first_round(tuning):
    reasoning = tuning.scores["letters, reasoning"]
    assert reasoning["note"] == "dropped"
    assert reasoning["rows"] < 33  # The first round has 32 rows.


def test_a_strategy_costs_only_the_tokens_that_rows_do_not_share(tuning):
    # Every row shares the few-shot examples, so they add nothing to the cost of a row.
    tokens = {name: score["tokens"] for name, score in tuning.scores.items()}
    assert tokens["names, examples"] < tokens["letters"] < tokens["letters, rotations"]


def test_the_probe_is_judged_on_new_rows_alone_and_holds_there(folder_after_run):
    metrics = printed("evaluate", "--output", "all.results", cwd=folder_after_run)
    assert metrics["seen_rows"] == 70  # The probe was fitted on these rows, so they are not scored.
    assert metrics["decisions"]["rows"] == 60
    assert metrics["decisions"]["accuracy"] > 0.75


def test_the_report_shows_what_tune_compared(tuning, folder_after_run):
    run_command("report", "--output", "all.results", "--to", "page.html", cwd=folder_after_run)
    page = (folder_after_run / "page.html").read_text()
    assert "Ways that tune compared" in page
    assert tuning.chosen in page


def test_a_changed_probe_makes_its_rows_stale(folder_after_run):
    probe_file = next(folder_after_run.glob("*.safetensors"))
    original = probe_file.read_bytes()
    probe_file.write_bytes(original[:-4] + bytes(4))  # Its last number becomes zero.
    try:
        status = printed("status", "--output", "all.results", cwd=folder_after_run)
    finally:
        probe_file.write_bytes(original)
    assert status["stale"] == 130


def refusal_of_tuned_task(folder, *flags):
    return run_command("--manifest", "gold.jsonl", "--task", "tuned.yaml", *flags, status=2, cwd=folder).stderr


def test_a_probe_is_refused_on_another_model(tuned_folder, tmp_path):
    other_model = save_model(tmp_path / "other", seed=1)
    assert "differs from this one in: weights" in refusal_of_tuned_task(tuned_folder, "--model", other_model)


def test_a_probe_is_refused_with_another_system_message(tuned_folder):
    assert "another prompt" in refusal_of_tuned_task(tuned_folder, "--system", "the")


def test_a_probe_is_refused_with_another_description_of_an_option(tuned_folder):
    task = tuned_folder / "tuned.yaml"
    task.write_text(task.read_text().replace("homes: rent", "homes: party"))
    assert "another prompt" in refusal_of_tuned_task(tuned_folder)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"examples": {"from": "none.csv"}}, "none.csv"),
        ({"examples": {"from": "rows.jsonl", "n": 0}}, "may have a count"),
        ({"examples": [{"text": "the", "topic": "fish"}]}, "'fish' names no option"),
        ({"head": "rows.jsonl"}, "is not a head"),
        ({"prior": "flat"}, "give batch or none"),
        ({"reason": {"tokens": 3}}, "like {max_tokens: 128}"),
        ({"reason": {"max_tokens": 3}, "scoring": "text"}, "scoring"),
    ],
)
def test_a_strategy_that_cannot_be_followed_is_refused(keys, message, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", rows_of(range(3)))
    task = write_task(tmp_path / "t.yaml", "x", **keys)
    assert message in run_command("check", "--manifest", rows, "--task", task, status=2).stderr


def test_examples_are_never_judged_and_the_prior_ignores_shards(tmp_path, tiny_model, warm_workers):
    rows = write_jsonl(tmp_path / "rows.jsonl", rows_of(range(20)))
    examples = {"from": "rows.jsonl", "per_choice": 2}
    task = write_task(tmp_path / "task.yaml", tiny_model, examples=examples, scoring="name", prior="batch")
    for shard in ("0/2", "1/2"):
        output = batchrun.run(rows, task=task, shard=shard).output

    metrics = printed("evaluate", "--output", output)
    assert metrics["seen_rows"] == 6  # Two rows for each of the three choices are examples, so they are not scored.
    assert metrics["decisions"]["rows"] == 14

    stored = {row["id"]: np.array(row["probabilities"]) for row in batchrun.read_results(output).to_pylist()}
    # `prior: batch` divides each option's probability by its mean over the rows of both shards. A sum works as well as
    # a mean here, because the result is normalised.
    prior = sum(stored.values())
    for row in exported("--output", output, "--wide"):
        corrected = stored[str(row["id"])] / prior
        assert row["q_label"] == list(TOPICS)[corrected.argmax()]
        assert row["q_confidence"] == pytest.approx(corrected.max() / corrected.sum())


def test_a_first_pass_can_be_reviewed_overlaid_and_compared(tmp_path, tiny_model, warm_workers):
    """The steps share one run, in which only the first four of 16 rows have gold values."""
    rows = list(rows_of(range(16)))
    for row in rows[4:]:
        row["topic"] = None
    manifest = write_jsonl(tmp_path / "rows.jsonl", rows)
    task = write_task(tmp_path / "task.yaml", tiny_model)
    small = batchrun.run(manifest, task=task, output=tmp_path / "small").output
    wide = exported("--output", small, "--wide")

    check_review(small, wide, tmp_path / "review.csv")
    large = run_second_pass(small, wide, tmp_path)
    check_overlay(small, large, wide)
    check_comparison(small, large, wide, tmp_path / "page.html")


def check_review(output, wide, review):
    """Check that rows without a gold value go out for review, and come back as gold values."""
    run_command("export", "--output", output, "--review", 5, "--to", review)
    with review.open(encoding="utf-8-sig") as file:
        sheet = list(csv.DictReader(file))
    assert len({row["batchrun_id"] for row in sheet} & {str(row["id"]) for row in wide[4:]}) == 5
    by_confidence = sorted(sheet, key=lambda row: float(row["q_confidence"]), reverse=True)
    probabilities = [float(row["batchrun_probability"]) for row in by_confidence]
    assert probabilities == sorted(probabilities)
    assert "fill in" in run_command("evaluate", "--output", output, "--gold-file", review, status=2).stderr

    # Act as a reviewer who accepts all five of the model's labels and reorders the rows.
    with review.open("w") as file:
        writer = csv.DictWriter(file, sheet[0])
        writer.writeheader()
        writer.writerows(row | {"q_reviewed": row["q_label"]} for row in reversed(sheet))
    metrics = printed("evaluate", "--output", output, "--gold-file", review)["decisions"]
    # The four rows estimate the table by themselves. The review does so with them, and with 12 rows of its own.
    num_correct = sum(row["q_label"] == row["topic"] for row in wide)
    expected = 4 / 9 * num_correct / 4 + 5 / 9 * (num_correct + 12) / 16
    assert metrics["rows"] == 9  # Four rows had gold values, and five have been reviewed.
    assert metrics["accuracy"] == pytest.approx(expected)

    next_review = exported("--output", output, "--review", 99, "--gold-file", review)
    assert len(next_review) == 7  # Only 7 of the 16 rows still lack a gold value.
    assert {row["batchrun_id"] for row in next_review}.isdisjoint([row["batchrun_id"] for row in sheet])


def run_second_pass(first_pass, wide, folder):
    """Ask another model about the six least confident rows, and return its output."""
    threshold = sorted(row["q_confidence"] for row in wide)[6]
    task = write_task(folder / "second.yaml", save_model(folder / "other", seed=1), reason={"max_tokens": 2})
    task.write_text(task.read_text() + f"where: q_confidence < {threshold!r}\n")
    return batchrun.run(first_pass, task=task, output=folder / "large").output


def check_overlay(small, large, wide):
    """Check that answers from the second pass (`large`) replace those from the first (`small`) in an export."""
    second_answers = {row["id"]: row["choice"] for row in batchrun.read_results(large).to_pylist()}
    assert len(second_answers) == 6
    expected = []
    for row in wide:
        if str(row["id"]) in second_answers:
            expected.append((second_answers[str(row["id"])], "large"))
        else:
            expected.append((row["q_label"], "small"))
    wide_overlay = exported("--output", small, "--overlay", large, "--wide")
    assert [(row["q_label"], row["q_answered_by"]) for row in wide_overlay] == expected
    long_overlay = exported("--output", small, "--overlay", large, "--manifest-order")
    assert [(row["choice"], row["answered_by"]) for row in long_overlay] == expected
    assert "does not have" in run_command("export", "--output", large, "--overlay", small, status=2).stderr


def check_comparison(small, large, wide, page):
    """Check that the report lists the wrong answers, the most confident first, and compares the two passes."""
    run_command("report", "--output", small, "--compare", large, "--to", page)
    _, _, from_disputed_table = page.read_text().partition('id="disputed"')
    disputed_table, _, _ = from_disputed_table.partition("</table>")
    disputed_ids = re.findall(r"<tr>\s*<td>(\S+)", disputed_table)  # The first cell of each row.
    wrong = [row for row in wide[:4] if row["q_label"] != row["topic"]]
    wrong.sort(key=lambda row: -row["q_confidence"])
    assert wrong
    assert disputed_ids == [str(row["id"]) for row in wrong]
    assert "Compared with large" in page.read_text()
