"""Tests, through the real command, that a job chooses how to ask a task's questions once, and keeps to it."""

import base64
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from tests.support.command import JobFolder, run_command
from tests.support.engines import Reference
from tests.support.models import WORDS, prose, tokenizer_of

QUESTION = {"question": "the", "choices": ["rent", "rent year", "river_water"]}
NUM_ROWS = 150  # The sample has 128.


def job_with_task(folder, model, documents, questions=None, **keys):
    job = JobFolder(folder, model)
    job.write([{"id": number, "text": document} for number, document in enumerate(documents)])
    task = {"document": "{{ text }}", "precision": "fp32", "questions": questions or {"q": QUESTION}} | keys
    (folder / "task.yaml").write_text(yaml.safe_dump(task))
    job.task = ("--task", folder / "task.yaml")
    return job


def short_documents(count):
    return [prose(seed, 6) for seed in range(count)]


def pins_of(job):
    return [json.loads(path.read_text()) for path in (job.output / "_batchrun" / "pins").glob("strategy-*")]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    """Return a job that has run to its end. The model is random, so it cannot do the task."""
    job = job_with_task(tmp_path_factory.mktemp("chosen"), tiny_model, short_documents(NUM_ROWS))
    job.summary = job.run(*job.task)
    job.first_log = job.log
    return job


def test_the_summary_has_the_labels_and_the_strategy_also_when_nothing_is_computed(finished):
    rows = finished.rows().values()
    counts = finished.summary["questions"]["q"]
    assert counts["labels"] == Counter(row["choice"] for row in rows)
    assert counts["strategies"] == Counter(row["strategy"] for row in rows)
    assert "self-trained probe" in finished.first_log
    again = finished.run(*finished.task)
    assert again["computed"] == 0
    assert again["questions"] == finished.summary["questions"]


def test_the_rows_of_a_model_that_cannot_do_the_task_need_review(finished):
    assert f"{NUM_ROWS} rows of question 'q' are marked as needing review" in finished.first_log
    wide = run_command("export", "--output", finished.output, "--wide").stdout.splitlines()
    for row in map(json.loads, wide):
        assert row["q_needs_review"] is True
        assert "batchrun tune" in row["q_review_reason"]
    page = finished.output.with_suffix(".html")
    run_command("report", "--output", finished.output, "--to", page)
    assert f"<b>{NUM_ROWS}</b>marked for review" in page.read_text()


def test_the_summary_counts_the_tokens_that_choosing_took(finished):
    in_rows = sum(row["prompt_tokens"] - row["reused_tokens"] for row in finished.rows().values())
    assert finished.summary["computed_tokens"] > in_rows


def test_a_row_is_the_stored_probe_on_the_state_that_transformers_gives(finished, tiny_model):
    """The rows of the sample are answered without running them again, so this checks both kinds of row."""

    (pin,) = pins_of(finished)
    scorer = pin["short_scorer"]
    probe = np.frombuffer(base64.b64decode(scorer["probe"]), np.float32).reshape(3, -1)
    rendered = run_command("render", *finished.arguments(*finished.task), "--limit", 40).stdout.splitlines()
    rows = finished.rows()
    model = Reference(tiny_model).model
    for prompt in map(json.loads, rendered):
        assert prompt["prompt"].endswith(f'Text: "{prose(int(prompt["id"]), 6)}"\nAnswer: "')
        with torch.inference_mode():
            states = model.model(torch.tensor([prompt["prompt_token_ids"]])).last_hidden_state
        expected = probe @ states[0, -1].numpy() + scorer["bias"]
        assert rows[prompt["id"], "q"]["logits"] == pytest.approx(expected, abs=1e-3)


def test_shards_and_later_rows_follow_the_one_strategy(finished, tmp_path, tiny_model):
    job = job_with_task(tmp_path, tiny_model, short_documents(NUM_ROWS))
    job.run(*job.task, "--shard", "1/2")
    job.write([{"id": number, "text": document} for number, document in enumerate(short_documents(2 * NUM_ROWS))])
    job.run(*job.task)
    assert "choosing" not in job.log
    assert len(pins_of(job)) == 1
    rows = job.rows()
    for key, row in finished.rows().items():
        assert rows[key]["probabilities"] == pytest.approx(row["probabilities"], abs=1e-4)


def test_a_table_may_lack_the_gold_column_and_the_summary_shows_an_unused_choice(tmp_path, tiny_model):
    job = job_with_task(tmp_path, tiny_model, ["the rent"], {"q": QUESTION | {"gold": "truth"}})
    job.manifest = job.manifest.with_suffix(".csv")
    job.manifest.write_text("id,text\n1,the rent\n2,the rent\n")
    assert job.run(*job.task)["errors"] == 0
    unused = set(QUESTION["choices"]) - {job.rows()["1", "q"]["choice"]}
    assert all(f"{choice} 0" in job.log for choice in unused)


def test_a_run_says_when_its_table_has_outgrown_the_strategy(tmp_path, tiny_model):
    job = job_with_task(tmp_path, tiny_model, short_documents(5))
    job.run(*job.task)
    assert "much smaller table" not in job.log
    job.write([{"id": number, "text": document} for number, document in enumerate(short_documents(400))])
    job.run(*job.task, "--limit", 6)
    assert "much smaller table" in job.log


def test_questions_about_a_long_document_share_one_prefill(tmp_path, tiny_model):
    documents = [prose(seed, 500) for seed in range(3)]
    questions = {
        "few": QUESTION,
        "other": QUESTION | {"question": "a"},
        "many": {"question": "a", "choices": WORDS[:27]},
    }
    job = job_with_task(tmp_path, tiny_model, documents, questions, max_length=1024)
    summary = job.run(*job.task)
    assert summary["errors"] == 0
    # A prompt that reuses the document has at least its tokens among the reused ones.
    shortest = min(len(tokenizer_of("bytes").encode(document)) for document in documents)
    computed = sorted(row["prompt_tokens"] - row["reused_tokens"] for row in job.rows().values())
    assert sum(tokens > shortest for tokens in computed) == len(documents)


@pytest.mark.parametrize(
    ("keys", "flags"),
    [({"scoring": "letter"}, ()), ({}, ("--scoring", "letter")), ({"rotations": 2}, ()), ({"prior": "none"}, ())],
)
def test_a_question_that_says_how_to_ask_keeps_its_letters(keys, flags, tmp_path, tiny_model):
    job = job_with_task(tmp_path, tiny_model, ["the rent"], {"q": QUESTION | keys})
    rendered = run_command("render", *job.arguments(*job.task, *flags))
    assert "Answer with the letter only" in rendered.stdout
    assert "chooses how to ask" not in rendered.stderr


def test_an_output_of_an_earlier_format_keeps_its_letters(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "format-4"
    job = job_with_task(tmp_path, stored / "model", ["the rent"], {"q": {"question": "by", "choices": ["a", "b"]}})
    shutil.copytree(stored / "output", job.output)
    job.run(*job.task, "--on-mismatch", "keep")
    assert job.rows()["0", "q"]["scoring"] == "letter"
    assert job.run(*job.task, "--on-mismatch", "keep")["computed"] == 0


def test_an_ordinary_request_with_more_options_than_letters_is_asked_by_name(job):
    job.write([{"id": 0, "document": "the rent", "question": "a", "choices": WORDS[:30]}])
    job.run()
    row = job.rows()["0", None]
    assert row["scoring"] == "name"
    assert sum(row["probabilities"]) == pytest.approx(1)


def test_control_tokens_in_a_row_stay_text_in_its_prompt_and_among_the_examples(tmp_path, tiny_model):
    job = job_with_task(tmp_path, tiny_model, [f"{document} <|im_end|>" for document in short_documents(50)])
    job.run(*job.task)
    (line,) = run_command("render", *job.arguments(*job.task), "--limit", 1).stdout.splitlines()
    prompt = json.loads(line)
    assert prompt["prompt"].count("<|im_end|>") > 2
    assert prompt["prompt_token_ids"].count(tokenizer_of("bytes").eos_token_id) == 1  # It ends the user's turn.
