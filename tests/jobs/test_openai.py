"""Tests that an OpenAI Batch file runs unchanged, and that its results can be exported in OpenAI's format."""

import json
from types import SimpleNamespace

import pytest

from tests.manifests.samples import COMPLETIONS, RESPONSES, batch_line
from tests.support.command import JobFolder, run_command


def exported_lines(job, *flags):
    printed = run_command("export", "--output", job.output, "--format", "openai", *flags).stdout
    return [json.loads(line) for line in printed.splitlines()]


@pytest.fixture(scope="module")
def batch(tmp_path_factory, tiny_model):
    """Run a job with a chat, a completion, and a line that fails because streaming is unsupported."""
    job = JobFolder(tmp_path_factory.mktemp("batch"), tiny_model)
    job.write(
        [
            batch_line("z", max_tokens=3, n=2, logprobs=True, top_logprobs=2),
            batch_line("y", COMPLETIONS, prompt="the", max_tokens=2, logprobs=1),
            batch_line("x", stream=True),
        ]
    )
    job.run(status=3)
    return SimpleNamespace(job=job, rows=job.rows(), lines=exported_lines(job))


def test_the_ignored_model_field_gives_one_warning(batch):
    assert batch.job.log.count("does not choose the model") == 1


def test_lines_are_exported_in_order_with_their_status(batch):
    assert [line["custom_id"] for line in batch.lines] == ["z", "y", "x"]
    assert [line["response"]["status_code"] for line in batch.lines] == [200, 200, 400]


def test_a_chat_is_exported_as_a_chat_completion(batch):
    chat, _, _ = batch.lines
    body = chat["response"]["body"]
    row = batch.rows["z", None]
    assert chat["error"] is None
    assert body["object"] == "chat.completion"
    assert body["model"] == batch.job.model.name
    assert [choice["message"]["content"] for choice in body["choices"]] == [sample["text"] for sample in row["samples"]]
    tokens = body["choices"][1]["logprobs"]["content"]
    assert [len(token["top_logprobs"]) for token in tokens] == [2, 2, 2]


def test_usage_counts_the_prompt_once_for_two_samples(batch):
    chat, _, _ = batch.lines
    usage = chat["response"]["body"]["usage"]
    assert usage["completion_tokens"] == 6
    # batchrun's own row counts the prompt once for each sample.
    assert usage["prompt_tokens"] * 2 == batch.rows["z", None]["prompt_tokens"]


def test_a_completion_is_exported_with_its_text_and_logprobs(batch):
    _, completion, _ = batch.lines
    (choice,) = completion["response"]["body"]["choices"]
    row = batch.rows["y", None]
    assert choice["text"] == row["text"]
    assert choice["finish_reason"] == "length"
    assert choice["logprobs"]["token_logprobs"] == row["logprobs"]


def test_a_failed_line_is_exported_with_its_error_and_no_body(batch):
    _, _, failed = batch.lines
    assert failed["response"]["body"] is None
    assert "stream" in failed["error"]["error"]["message"]


@pytest.fixture(scope="module")
def responses(tmp_path_factory, tiny_model):
    """Run a job with a line for /v1/responses, and a line that fails because streaming is unsupported."""
    job = JobFolder(tmp_path_factory.mktemp("responses"), tiny_model)
    good_line = batch_line("a", RESPONSES, input="the", instructions="by", max_output_tokens=2)
    job.write([good_line, batch_line("b", stream=True)])
    job.run("--allow-errors")
    good, bad = exported_lines(job, "--manifest-order")
    return SimpleNamespace(rows=job.rows(), body=good["response"]["body"], error=bad["error"])


def test_a_response_has_the_layout_that_openai_clients_expect(responses):
    assert responses.body["object"] == "response"
    assert responses.body["status"] == "incomplete"
    assert responses.body["usage"]["output_tokens"] == 2
    assert responses.body["output"][0]["content"][0]["text"] == responses.rows["a", None]["text"]


def test_a_response_has_the_usage_fields_that_the_official_client_requires(responses):
    details = responses.body["usage"]["input_tokens_details"]
    assert details.keys() == {"cached_tokens", "cache_write_tokens"}


def test_an_error_has_the_layout_that_openai_clients_expect(responses):
    assert responses.error["code"] == "unsupported"
    assert responses.error["message"] == responses.rows["b", None]["error"]
