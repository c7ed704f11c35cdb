"""Tests `batchrun check` and `batchrun render`, which read a manifest (the input file) and write nothing.

Exit status 2 means that a run would be refused, and 3 that some of its rows would be errors.
"""

import json

from tests.support.command import prompts, run_command
from tests.support.models import prose


def test_check_lists_every_bad_row_and_repeat(job):
    bad_rows = ["{", {"id": "b", "prompt": 1}]
    repeats = prompts(2)  # These reuse the ids 0 and 1.
    decision = {"id": "c", "question": "q", "choices": [1, 2]}
    job.write([*prompts(3), *bad_rows, *repeats, decision])
    report = json.loads(run_command("check", "--manifest", job.manifest, "--json", status=2).stdout)
    expected = {"records": 8, "requests": 8, "decisions": 1, "generations": 5, "errors": 2, "repeated_ids": 2}
    assert {name: report[name] for name in expected} == expected
    # An unreadable line has no id of its own, so it gets "!FILE:LINE".
    assert [problem["id"] for problem in report["problems"]] == ["!jobs.jsonl:4", "b"]
    assert report["repeats"][1] == "the id '1' is in both jobs.jsonl, line 2 and jobs.jsonl, line 7"
    assert not job.output.exists()


def test_check_names_a_bad_line_and_exits_with_3(job):
    job.write([*prompts(3), "{"])
    assert "line 4: not valid JSON" in run_command("check", "--manifest", job.manifest, status=3).stdout
    assert not job.output.exists()


def test_check_with_a_model_predicts_the_run(job):
    questions = [{"question": prose(seed, 4), "choices": ["a", "b"]} for seed in range(5)]
    documents = [prose(0, 90), prose(1, 1500), prose(2, 60)]  # The second exceeds the model's context.
    job.write([{"id": number, "document": text, "questions": questions} for number, text in enumerate(documents)])
    report = json.loads(run_command("check", *job.arguments("--json"), status=3).stdout)
    summary = job.run(status=3)
    assert [problem["error_code"] for problem in report["problems"]] == ["too_long"] * 5
    for name in ("errors", "prompt_tokens", "computed_tokens"):
        assert report[name] == summary[name]


def test_render_shows_only_the_tokens_that_fit_in_the_window(job):
    job.write([{"id": 1, "prompt_token_ids": [5, 6, 7, 8], "max_tokens": 1}])
    rendered = json.loads(run_command("render", *job.arguments("--window", 3)).stdout)
    assert rendered["prompt_token_ids"] == [6, 7, 8]
