"""Tests `batchrun estimate`, one round of review, plain gold files and extracted answers, through the real command."""

import csv
import json

import pytest

from benchmarks.stand_in import save_empty_model
from tests.support.command import PYTHON_M, STAND_IN, run_command, write_jsonl

SCRIPTED = [*PYTHON_M, "benchmarks.stand_in", "tests.support.scripted_worker"]
TASK = "document: '{{ body }}'\nquestions:\n  team: {question: Which, choices: [a, b], scoring: letter, gold: owner}\n"


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def run_task(folder, task, records, *flags, command=STAND_IN):
    """Run a task on the records with workers that have no model, and return the flags that name its output."""
    (folder / "task.yaml").write_text(task)
    manifest = write_jsonl(folder / "table.jsonl", records)
    files = ["--manifest", manifest, "--task", folder / "task.yaml"]
    summary = run_command(*files, "--model", save_empty_model(folder / "model"), "--json", *flags, command=command)
    return ["--output", folder / "table.results"], json.loads(summary.stdout)


def printed(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)


def reviewed(output, path, count):
    """Export a review, and label it as a person would for whom every model's label is right."""
    run_command("export", *output, "--review", count, "--to", path)
    with path.open(encoding="utf-8-sig") as file:
        return write_csv(path, [row | {"team_reviewed": row["team_label"]} for row in csv.DictReader(file)])


def test_one_review_serves_estimate_evaluate_and_calibrate(tmp_path):
    # A third of the rows are equal, and the reviewer sees them once.
    records = [{"body": f"text {row}" if row % 3 else "same", "shop": "xy"[row % 2]} for row in range(900)]
    output, summary = run_task(tmp_path, TASK, records)
    assert "export --review" in run_command("estimate", *output, status=2).stderr
    review = reviewed(output, tmp_path / "review.csv", 150)
    with review.open() as file:
        texts = [row["body"] for row in csv.DictReader(file)]
    assert len(texts) == len(set(texts)) == 150

    gold = ["--gold-file", review]
    team = printed("estimate", *output, *gold, "--by", "shop")["questions"]["team"]
    true_share = summary["questions"]["team"]["labels"]["a"] / 900
    low, high = team["shares"]["a"]["interval"]
    assert low < true_share < high < low + 0.15
    assert team["shares"]["a"]["model_only"] == true_share
    assert team["groups"]["x"]["gold_rows"] + team["groups"]["y"]["gold_rows"] == team["gold_rows"] > 150
    assert "shop y: 450 rows" in run_command("estimate", *output, *gold, "--by", "shop").stdout

    metrics = printed("evaluate", *output, *gold)
    assert metrics["decisions"]["is_weighted"]
    assert "reviewed" not in metrics
    (fit,) = printed("calibrate", *output, *gold)["fits"]
    assert fit["threshold"] is not None
    run_command("report", *output, *gold, "--to", tmp_path / "page.html")
    assert "Cohen&#39;s kappa" in (tmp_path / "page.html").read_text()


def test_a_trial_is_estimated_only_if_its_rows_were_drawn_at_random(tmp_path):
    records = [{"body": f"text {row}"} for row in range(600)]
    output, _ = run_task(tmp_path, TASK, records, "--sample", 200)
    gold = ["--gold-file", reviewed(output, tmp_path / "review.csv", 40)]
    assert printed("estimate", *output, *gold)["questions"]["team"]["rows"] == 200
    run_task(tmp_path, TASK, records, "--limit", 300)
    assert "finish it" in run_command("estimate", *output, *gold, status=2).stderr
    run_task(tmp_path, TASK, records)
    assert printed("estimate", *output, *gold)["questions"]["team"]["rows"] == 600


@pytest.mark.parametrize(("text_column", "label_column"), [("text", "label"), ("Body", "owner")])
def test_a_plain_file_of_texts_and_labels_is_a_gold_file(text_column, label_column, tmp_path):
    output, _ = run_task(tmp_path, TASK, [{"id": f"r{row}", "body": f"text {row}"} for row in range(9)])
    rows = [{text_column: text, label_column: "b"} for text in ("text 7", "text 2", "from elsewhere")]
    process = run_command("evaluate", *output, "--gold-file", write_csv(tmp_path / "gold.csv", rows), "--by", "id")
    assert "id r2: " in process.stdout and "id r7: " in process.stdout
    assert "1 ids of --gold-file have no row" in process.stderr
    write_csv(tmp_path / "gold.csv", [row | {"id": f"r{number}"} for number, row in enumerate(rows)])
    assert "id r7: " in run_command("evaluate", *output, "--gold-file", tmp_path / "gold.csv", "--by", "id").stdout
    write_csv(tmp_path / "gold.csv", [{"sentence": "text 7", "label": "b"}])
    assert "as 'body'" in run_command("evaluate", *output, "--gold-file", tmp_path / "gold.csv", status=2).stderr
    write_csv(tmp_path / "gold.csv", rows[2:])
    assert (
        "none of the manifest's texts"
        in run_command("evaluate", *output, "--gold-file", tmp_path / "gold.csv", status=2).stderr
    )


def test_changing_the_rule_of_extraction_computes_nothing(tmp_path):
    task = "document: '{{ replies }}'\nquestions:\n  sum: {question: What, gold: total, extract: %s}\n"
    replies = ["\\boxed{3} of 4", "So \\boxed{\\frac{6}{2}}", "I say 5", "5, yes 5"]
    records = [{"replies": json.dumps(replies), "total": "5"}]
    output, _ = run_task(tmp_path, task % "boxed", records, command=SCRIPTED)

    def wide(*flags):
        row = json.loads(run_command("export", *output, "--wide", *flags).stdout)
        return row["sum_answer"], row["sum_votes"]

    assert wide() == ("3", 0.5)
    assert printed("evaluate", *output)["texts"]["pass_at"]["4"] == 0
    assert wide("--extract", r"say (\d)") == ("5", 0.25)

    (tmp_path / "task.yaml").write_text(task % "number")
    assert printed("evaluate", *output)["texts"]["pass_at"] == {"1": 0.5, "2": pytest.approx(5 / 6), "4": 1}
    assert run_task(tmp_path, task % "number", records, command=SCRIPTED)[1]["computed"] == 0
