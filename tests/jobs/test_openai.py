import json

import pytest

from batchrun.core.errors import RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from tests.manifests.test_tables import requests_of
from tests.support.command import run_command, write_jsonl

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "the"}]


def line(custom_id, url=CHAT, **body):
    asked = {"messages": HI} if url == CHAT else {}
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-x"} | asked | body}


def query_of(tmp_path, record):
    return requests_of(write_jsonl(tmp_path / "batch.jsonl", [record]), None)[0].query


def test_bodies_map_onto_settings(tmp_path):
    body = {"max_completion_tokens": 5, "n": 2, "temperature": 0.5, "logprobs": True, "top_logprobs": 3, "stop": "a"}
    neutral = {"stream": False, "presence_penalty": 0.0, "user": "u", "tools": None, "logit_bias": {}}
    expected = Settings(max_tokens=5, n=2, temperature=0.5, logprobs=3, stop=("a",))
    assert query_of(tmp_path, line("a", **body, **neutral)) == Query(expected, messages=HI)
    assert query_of(tmp_path, line("a", COMPLETIONS, prompt="x")) == Query(
        Settings(raw=True, max_tokens=16, temperature=1), prompt="x"
    )
    assert query_of(tmp_path, line("a", COMPLETIONS, prompt=[4, 5], model=None, logprobs=0)).settings.logprobs == 0
    wrapped = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "null"}}}
    assert query_of(tmp_path, line("a", response_format=wrapped)).settings.json_schema == '{"type":"null"}'
    assert query_of(tmp_path, line("a", structured_outputs={"choice": ["a.b", "c"]})).settings.regex == r"a\.b|c"


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (line("a", presence_penalty=2.5), "presence_penalty"),
        (line("a", tools=[{"type": "function"}]), "body.tools"),
        (line("a", stream=True), "body.stream"),
        (line("a", max_tokens=3, max_completion_tokens=4), "body.max_completion_tokens"),
        (line("a", top_logprobs=2), "body.top_logprobs"),
        (line("a", COMPLETIONS, prompt=["a", "b"]), "body.prompt"),
        (line("a", COMPLETIONS, prompt="a", echo=True), "body.echo"),
        (line("a", "/v1/embeddings", input="a"), "url"),
        (line("a") | {"body": "text"}, "body"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_an_error_row(record, field, tmp_path):
    error = query_of(tmp_path, record)
    assert isinstance(error, RowError) and error.field == field


def test_a_batch_file_runs_unchanged_and_exports_in_its_own_form(job):
    job.write(
        [
            line("z", max_tokens=3, n=2, logprobs=True, top_logprobs=2),
            line("y", COMPLETIONS, prompt="the", max_tokens=2, logprobs=1),
            line("x", stream=True),
        ]
    )
    job.run(status=3)
    assert job.log.count("does not choose the model") == 1
    printed = run_command("export", "--output", job.output, "--format", "openai").stdout
    chat, completion, failed = lines = list(map(json.loads, printed.splitlines()))
    assert [(x["custom_id"], x["response"]["status_code"]) for x in lines] == [("z", 200), ("y", 200), ("x", 400)]
    assert failed["response"]["body"] is None and "stream" in failed["error"]["error"]["message"]
    body, rows = chat["response"]["body"], job.rows()
    assert chat["error"] is None and (body["object"], body["model"]) == ("chat.completion", job.model.name)
    assert [x["message"]["content"] for x in body["choices"]] == [x["text"] for x in rows["z", None]["samples"]]
    assert (
        body["usage"]["completion_tokens"] == 6
        and body["usage"]["prompt_tokens"] * 2 == rows["z", None]["prompt_tokens"]
    )
    assert [len(each["top_logprobs"]) for each in body["choices"][1]["logprobs"]["content"]] == [2, 2, 2]
    (choice,) = completion["response"]["body"]["choices"]
    assert (choice["text"], choice["finish_reason"]) == (rows["y", None]["text"], "length")
    assert choice["logprobs"]["token_logprobs"] == rows["y", None]["logprobs"]


def test_harmless_options_are_taken_and_penalties_map(tmp_path):
    harmless = {
        "model": None,
        "temperature": 0,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "prompt_cache_retention": "24h",
    }
    acting = {"presence_penalty": 0.5, "frequency_penalty": -1, "logit_bias": {"9": -100}, "reasoning_effort": "none"}
    expected = Settings(max_tokens="all", presence_penalty=0.5, frequency_penalty=-1, logit_bias=((9, -100),))
    assert query_of(tmp_path, line("a", **harmless, **acting)) == Query(expected, messages=HI)


def test_responses_and_errors_are_where_openais_readers_look(job):
    job.write([line("a", "/v1/responses", input="the", instructions="by", max_output_tokens=2), line("b", stream=True)])
    job.run("--allow-errors")
    printed = run_command("export", "--output", job.output, "--format", "openai", "--manifest-order").stdout
    good, bad = map(json.loads, printed.splitlines())
    body, rows = good["response"]["body"], job.rows()
    assert (body["object"], body["status"], body["usage"]["output_tokens"]) == ("response", "incomplete", 2)
    assert body["output"][0]["content"][0]["text"] == rows["a", None]["text"]
    assert (bad["error"]["code"], bad["error"]["message"]) == ("unsupported", rows["b", None]["error"])
