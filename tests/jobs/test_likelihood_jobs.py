"""Tests log-likelihoods, perplexities and OpenAI's `echo` through the real command."""

import json

import pytest

from tests.support.command import run_command
from tests.support.models import prose

TASK = """
document: "{{ text }}"
questions:
  text: {type: perplexity}
  ending: {context: "{{ text }}", continuation: " {{ ending }}"}
  reply: {question: What follows?, continuation: "{{ ending }}"}
"""


def completion(custom_id, **body):
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def test_a_task_scores_the_texts_of_a_table(job, tmp_path):
    task = tmp_path / "task.yaml"
    task.write_text(TASK)
    job.write([{"id": seed, "text": prose(seed, 40), "ending": prose(9, 2)} for seed in range(3)])
    job.run("--task", task)
    assert "will not see" not in job.log
    rows = job.rows()
    assert rows["1", "ending"]["kind"] == "loglikelihood"
    assert "".join(rows["1", "ending"]["tokens"]) == " " + prose(9, 2)
    assert rows["1", "reply"]["loglikelihood"] != rows["1", "ending"]["loglikelihood"]

    wide = json.loads(run_command("export", "--output", job.output, "--wide").stdout.splitlines()[1])
    assert wide["text_bits_per_byte"] == rows["1", "text"]["bits_per_byte"]
    assert wide["ending_loglikelihood"] == rows["1", "ending"]["loglikelihood"]
    assert wide["ending_is_greedy"] is False

    metrics = json.loads(run_command("evaluate", "--output", job.output, "--by", "id", "--json").stdout)
    assert metrics["likelihoods"]["text"]["tokens"] == sum(
        rows[str(seed), "text"]["scored_tokens"] for seed in range(3)
    )
    assert metrics["groups_without_gold"]["1"]["likelihoods"]["text"]["perplexity"] == rows["1", "text"]["perplexity"]
    line = json.loads(run_command("export", "--output", job.output, "--format", "openai").stdout.splitlines()[1])
    assert line["response"]["body"]["loglikelihood"] == rows["0", "ending"]["loglikelihood"]


def test_a_continuation_in_a_csv_file_is_not_scored_without_its_space(job):
    job.manifest = job.manifest.with_suffix(".csv")
    job.manifest.write_text("context,continuation\nthe, river\n")
    job.run(status=3)
    assert "cells are trimmed" in str(job.rows()["1", None]["error"])


def test_another_max_length_computes_a_perplexity_again(job):
    job.write([{"type": "perplexity", "text": prose(0, 60)}, {"context": "the", "continuation": " river"}])
    job.run()
    whole = job.rows()["1", None]
    assert job.run("--max-length", 16)["computed"] == 1
    in_windows = job.rows()["1", None]
    assert in_windows["scored_tokens"] == whole["scored_tokens"]
    assert in_windows["loglikelihood"] != whole["loglikelihood"]


def test_echo_and_prompt_logprobs_come_back_as_the_services_write_them(job):
    prompt = prose(0, 5) + " é the"
    chat = {"messages": [{"role": "user", "content": "the"}], "max_tokens": 1, "prompt_logprobs": 1, "logprobs": True}
    job.write(
        [
            completion("only", prompt=prompt, echo=True, max_tokens=0, logprobs=1),
            completion("both", prompt=prompt, echo=True, max_tokens=2, logprobs=1, temperature=0),
            completion("plain", prompt=prompt, max_tokens=2, logprobs=1, temperature=0),
            completion("text", prompt=prompt, echo=True, max_tokens=2, temperature=0),
            completion("one", prompt=[7], echo=True, max_tokens=0, logprobs=0),
            {"custom_id": "chat", "url": "/v1/chat/completions", "body": chat},
            {"id": "same", "type": "perplexity", "prompt_token_ids": [7, 8, 9]},
            completion("ids", prompt=[7, 8, 9], echo=True, max_tokens=0, logprobs=0),
        ]
    )
    job.run()
    lines = map(json.loads, run_command("export", "--output", job.output, "--format", "openai").stdout.splitlines())
    bodies = {line["custom_id"]: line["response"]["body"] for line in lines}
    only, both, plain, text, one, ids = (
        bodies[name]["choices"][0] for name in ("only", "both", "plain", "text", "one", "ids")
    )

    assert only["text"] == prompt
    assert both["text"] == text["text"] == prompt + plain["text"]
    assert text["logprobs"] is None
    values = only["logprobs"]["token_logprobs"]
    assert values[0] is None
    assert both["logprobs"]["token_logprobs"] == values + plain["logprobs"]["token_logprobs"]
    assert bodies["only"]["usage"] == {
        "prompt_tokens": len(values),
        "completion_tokens": 0,
        "total_tokens": len(values),
    }
    assert prompt[only["logprobs"]["text_offset"][-1] :] == only["logprobs"]["tokens"][-1]
    assert both["logprobs"]["text_offset"][len(values)] == len(prompt)
    assert one["logprobs"]["token_logprobs"] == [None]
    assert sum(ids["logprobs"]["token_logprobs"][1:]) == pytest.approx(job.rows()["same", None]["loglikelihood"])

    assert len(bodies["chat"]["choices"][0]["logprobs"]["content"]) == 1
    first, second, *_ = bodies["chat"]["prompt_logprobs"]
    assert first is None
    assert min(entry["rank"] for entry in second.values()) == 1
