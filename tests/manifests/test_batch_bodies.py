"""A body for a hosted service means what it means there."""

import json

import pytest

from batchrun.core.errors import RowError
from batchrun.jobs.command_line import arguments_for, job_from
from tests.jobs.test_openai import CHAT, COMPLETIONS, HI, line
from tests.support.command import run_command, write_jsonl
from tests.support.manifests import read, requests_of

RESPONSES = "/v1/responses"
ANTHROPIC = {"custom_id": "a", "params": {"messages": HI, "max_tokens": 8}}
GEMINI = {"key": "a", "request": {"contents": [{"parts": [{"text": "the"}]}]}}


@pytest.fixture
def query_of(tmp_path):
    def query_of(record, **flags):
        (request,), _ = read(write_jsonl(tmp_path / "batch.jsonl", [record]), **flags)
        return request.query

    return query_of


@pytest.mark.parametrize(
    ("record", "flags", "limit", "temperature"),
    [
        (line("a"), {}, "all", 1),
        (line("a", RESPONSES, input="the"), {}, "all", 1),
        (line("a", COMPLETIONS, prompt="the"), {}, 16, 1),
        (line("a", temperature=0, max_tokens=3), {"temperature": 0.5, "max_tokens": 9}, 3, 0),
        (line("a"), {"temperature": 0, "max_tokens": 9}, 9, 0),
        (ANTHROPIC, {}, 8, 1),
        (GEMINI, {}, "all", 1),
        (GEMINI, {"temperature": 0}, "all", 0),
    ],
)
def test_the_body_overrides_the_flags_which_override_the_service(query_of, record, flags, limit, temperature):
    settings = query_of(record, **flags).settings
    assert (settings.max_tokens, settings.temperature) == (limit, temperature)


def test_a_temperature_of_0_reaches_a_cluster_job():
    assert "--temperature=0.0" in arguments_for(job_from({"manifest": "batch.jsonl", "temperature": 0}))


@pytest.mark.parametrize("record", [line("a"), GEMINI])
def test_an_earlier_output_keeps_its_defaults(tmp_path, record):
    (request,) = requests_of(write_jsonl(tmp_path / "batch.jsonl", [record]), earlier_defaults=True)
    assert (request.query.settings.max_tokens, request.query.settings.temperature) == (256, 0)


@pytest.mark.parametrize(
    ("url", "body"),
    [(CHAT, {"logit_bias": {"9": -100}}), (CHAT, {"stop_token_ids": [9]}), (COMPLETIONS, {"prompt": [9]})],
)
def test_token_ids_are_only_for_the_model_that_the_body_names(query_of, url, body):
    error = query_of(line("a", url, model="gpt-4o-mini", **body), model="Qwen/Qwen3-0.6B")
    assert isinstance(error, RowError) and "token ids are those of gpt-4o-mini" in error.problem
    for model in ("Qwen/Qwen3-0.6B", "/models/qwen3-0.6b/", "/hub/models--Qwen--Qwen3-0.6B/snapshots/1f"):
        assert not isinstance(query_of(line("a", url, model="Qwen/Qwen3-0.6B", **body), model=model), RowError)


def test_a_bare_body_for_another_model_is_an_error_too(query_of):
    assert query_of({"model": "gpt-4o-mini", "messages": HI, "logit_bias": {"9": 5}}).field == "logit_bias"


@pytest.mark.parametrize(
    "record", [line("a", reasoning_effort="low"), line("a", RESPONSES, input="the", reasoning={"effort": "low"})]
)
def test_the_reasoning_effort_reaches_the_template(query_of, record):
    variables = query_of(record, chat_template_kwargs={"tone": "dry"}).settings.chat_template_kwargs
    assert variables == {"reasoning_effort": "low", "enable_thinking": True, "tone": "dry"}


def test_a_response_format_goes_with_the_bodys_own_stop(query_of):
    as_json = {"response_format": {"type": "json_object"}}
    settings = query_of(line("a", stop="END", **as_json)).settings
    assert (settings.json_schema, settings.stop) == ('{"type":"object"}', ("END",))
    assert query_of(line("a", **as_json), stop=["END"]).settings.stop == ()


def test_a_response_has_the_usage_fields_that_the_official_client_requires(quick_job):
    quick_job.write([line("a", RESPONSES, input="the", max_output_tokens=2)])
    quick_job.run()
    printed = run_command("export", "--output", quick_job.output, "--format", "openai").stdout
    usage = json.loads(printed)["response"]["body"]["usage"]
    assert usage["input_tokens_details"].keys() == {"cached_tokens", "cache_write_tokens"}
