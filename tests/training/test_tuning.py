"""From gold rows to a tuned task, and on through review and a second model, by the real commands."""

import csv
import json
import random
import shutil

import pytest
import yaml

import batchrun
from tests.support.command import run_command, write_jsonl
from tests.support.models import save_model

TOPICS = {"homes": ["rent", "lease", "tenant"], "water": ["river", "harbour", "water"], "time": ["month", "year"]}
QUESTION = {"question": "Document", "choices": {name: words[0] for name, words in TOPICS.items()}, "gold": "topic"}


def rows_of(numbers):
    for number in numbers:
        topic = list(TOPICS)[number % 3]
        yield {"id": number, "text": " ".join(random.Random(number).choices(TOPICS[topic], k=24)), "topic": topic}


def write_task(path, model, **keys):
    task = {"document": "{{ text }}", "model": str(model), "precision": "fp32", "questions": {"q": QUESTION | keys}}
    path.write_text(yaml.safe_dump(task, sort_keys=False))
    return path


def printed(*arguments, **options):
    return json.loads(run_command(*arguments, "--json", **options).stdout)


def exported(*arguments, **options):
    return list(map(json.loads, run_command("export", *arguments, **options).stdout.splitlines()))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("tuned")
    gold, task = write_jsonl(folder / "gold.jsonl", rows_of(range(70))), write_task(folder / "task.yaml", tiny_model)
    found = printed("tune", "--manifest", gold, "--task", task, "--to", folder / "tuned.yaml")
    return folder, found["questions"][0]


def test_tune_finds_the_head_that_a_random_model_needs_and_it_holds_on_new_rows(tuned, tmp_path):
    folder, found = shutil.copytree(tuned[0], tmp_path / "moved"), tuned[1]
    ways = {each["name"]: each for each in found["ways"]}
    assert found["chosen"].endswith("head") and ways["letters"]["accuracy"] < 0.6 < ways[found["chosen"]]["accuracy"]
    assert ways["letters, reasoning"]["note"] == "dropped" and ways["letters, reasoning"]["rows"] < 33
    assert ways["names, examples"]["tokens"] < ways["letters"]["tokens"] < ways["letters, rotations"]["tokens"]

    write_jsonl(folder / "all.jsonl", rows_of(range(130)))
    printed("--manifest", "all.jsonl", "--task", "tuned.yaml", cwd=folder)
    judged = printed("evaluate", "--output", "all.results", cwd=folder)
    assert (judged["seen_rows"], judged["decisions"]["rows"]) == (70, 60) and judged["decisions"]["accuracy"] > 0.75
    run_command("report", "--output", "all.results", "--to", "page.html", cwd=folder)
    assert "Ways that tune compared" in (page := (folder / "page.html").read_text()) and found["chosen"] in page

    head = next(folder.glob("*.safetensors"))
    head.write_bytes(head.read_bytes()[:-4] + bytes(4))
    assert printed("status", "--output", "all.results", cwd=folder)["stale"] == 130


def test_a_head_is_refused_on_another_model_or_prompt(tuned, tmp_path):
    folder = shutil.copytree(tuned[0], tmp_path / "copy")
    job, other = ["--manifest", "gold.jsonl", "--task", "tuned.yaml"], save_model(tmp_path / "other", seed=1)
    assert "differs from this one in: weights" in run_command(*job, "--model", other, status=2, cwd=folder).stderr
    assert "another prompt" in run_command(*job, "--system", "the", status=2, cwd=folder).stderr
    (task := folder / "tuned.yaml").write_text(task.read_text().replace("homes: rent", "homes: party"))
    assert "another prompt" in run_command(*job, status=2, cwd=folder).stderr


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
def test_a_way_that_cannot_be_followed_is_refused(keys, message, tmp_path, tiny_model):
    rows, task = write_jsonl(tmp_path / "rows.jsonl", rows_of(range(3))), write_task(tmp_path / "t.yaml", "x", **keys)
    assert message in run_command("check", "--manifest", rows, "--task", task, status=2).stderr


def test_examples_are_never_judged_and_the_prior_ignores_shards(tmp_path, tiny_model, warm_workers):
    rows = write_jsonl(tmp_path / "rows.jsonl", rows_of(range(20)))
    keys = {"examples": {"from": "rows.jsonl", "per_choice": 2}, "scoring": "name", "prior": "batch"}
    task = write_task(tmp_path / "task.yaml", tiny_model, **keys)
    for shard in ("0/2", "1/2"):
        output = batchrun.run(rows, task=task, shard=shard).output
    judged, stored = printed("evaluate", "--output", output), batchrun.read_results(output).to_pylist()
    assert (judged["seen_rows"], judged["decisions"]["rows"]) == (6, 14)
    means = [sum(each["probabilities"][at] for each in stored) for at in range(3)]
    divided = {x["id"]: [share / mean for share, mean in zip(x["probabilities"], means, strict=True)] for x in stored}
    for row in exported("--output", output, "--wide"):
        shares = divided[str(row["id"])]
        assert row["q_label"] == list(TOPICS)[shares.index(max(shares))]
        assert row["q_confidence"] == pytest.approx(max(shares) / sum(shares))


def test_review_and_cascade(tmp_path, tiny_model, warm_workers):
    given = [each | {"topic": None} if each["id"] > 3 else each for each in rows_of(range(16))]
    rows, task = write_jsonl(tmp_path / "rows.jsonl", given), write_task(tmp_path / "task.yaml", tiny_model)
    small = batchrun.run(rows, task=task, output=tmp_path / "small").output
    wide = exported("--output", small, "--wide")
    least = [str(each["id"]) for each in sorted(wide[4:], key=lambda each: each["q_confidence"])[:5]]
    run_command("export", "--output", small, "--review", 5, "--to", review := tmp_path / "review.csv")
    with review.open(encoding="utf-8-sig") as file:
        sheet = list(csv.DictReader(file))
    assert [each["batchrun_id"] for each in sheet] == least
    assert "fill in" in run_command("evaluate", "--output", small, "--gold-file", review, status=2).stderr
    with review.open("w") as file:
        (writer := csv.DictWriter(file, sheet[0])).writeheader()
        writer.writerows(each | {"q_reviewed": each["q_label"]} for each in sheet[::-1])
    judged = printed("evaluate", "--output", small, "--gold-file", review)["decisions"]
    assert (judged["rows"], judged["accuracy"]) == (9, (5 + sum(x["q_label"] == x["topic"] for x in wide)) / 9)
    again = exported("--output", small, "--review", 99, "--gold-file", review)
    assert len(again) == 7 and {each["batchrun_id"] for each in again}.isdisjoint(least)

    cut = sorted(each["q_confidence"] for each in wide)[6]
    second = write_task(tmp_path / "second.yaml", save_model(tmp_path / "other", seed=1), reason={"max_tokens": 2})
    second.write_text(second.read_text() + f"where: q_confidence < {cut!r}\n")
    large = batchrun.run(small, task=second, output=tmp_path / "large").output
    answers = {each["id"]: each["choice"] for each in batchrun.read_results(large).to_pylist()}
    expected = [(answers[key], "large") if (key := str(x["id"])) in answers else (x["q_label"], "small") for x in wide]
    both = exported("--output", small, "--overlay", large, "--wide")
    assert len(answers) == 6 and [(each["q_label"], each["q_answered_by"]) for each in both] == expected
    long = exported("--output", small, "--overlay", large, "--manifest-order")
    assert [(each["choice"], each["answered_by"]) for each in long] == expected
    assert "does not have" in run_command("export", "--output", large, "--overlay", small, status=2).stderr

    run_command("report", "--output", small, "--compare", large, "--to", page := tmp_path / "page.html")
    disputed = page.read_text().partition('id="disputed"')[2].partition("</table>")[0]
    wrong = sorted((x for x in wide[:4] if x["q_label"] != x["topic"]), key=lambda x: -x["q_confidence"])
    assert wrong and [x.partition("<")[0] for x in disputed.split("<tr><td>")[1:]] == [str(x["id"]) for x in wrong]
    assert "Compared with large" in page.read_text()
