"""Tests that a line of an OpenAI, Anthropic or Gemini batch file is interpreted as that service would interpret it.

The "body" is the part of a line that would be sent to the service. A "query" is the parsed prompt and its settings. An
"earlier output" is an output folder created by release 0.3 or older, whose defaults still apply when it is resumed.
"""

import pytest

from batchrun.core.errors import RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.command_line import arguments_for, job_from
from tests.manifests.samples import CHAT, COMPLETIONS, MESSAGES, RESPONSES, batch_line
from tests.support.command import write_jsonl
from tests.support.manifests import read, requests_of

ANTHROPIC_LINE = {"custom_id": "a", "params": {"messages": MESSAGES, "max_tokens": 8}}
GEMINI_LINE = {"key": "a", "request": {"contents": [{"parts": [{"text": "the"}]}]}}
BODIES_WITH_TOKEN_IDS = [
    (CHAT, {"logit_bias": {"9": -100}}),
    (CHAT, {"stop_token_ids": [9]}),
    (COMPLETIONS, {"prompt": [9]}),
]
JSON_OBJECT_FORMAT = {"type": "json_object"}


@pytest.fixture
def query_of(tmp_path):
    """Return a function that parses one record with the given flags, and returns its query or its error."""

    def query_of(record, **flags):
        (request,), _ = read(write_jsonl(tmp_path / "batch.jsonl", [record]), **flags)
        return request.query

    return query_of


def test_a_chats_options_become_settings_and_neutral_ones_change_nothing(query_of):
    options = {"max_completion_tokens": 5, "n": 2, "temperature": 0.5, "logprobs": True, "top_logprobs": 3, "stop": "a"}
    neutral = {"stream": False, "presence_penalty": 0.0, "user": "u", "tools": None, "logit_bias": {}}
    expected = Settings(max_tokens=5, n=2, temperature=0.5, logprobs=3, stop=("a",))
    assert query_of(batch_line("a", **options, **neutral)) == Query(expected, messages=MESSAGES)


def test_penalties_become_settings_and_harmless_options_are_accepted(query_of):
    harmless = {
        "model": None,
        "temperature": 0,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "prompt_cache_retention": "24h",
        "reasoning_effort": "none",
    }
    penalties = {"presence_penalty": 0.5, "frequency_penalty": -1, "logit_bias": {"9": -100}}
    expected = Settings(max_tokens="all", presence_penalty=0.5, frequency_penalty=-1, logit_bias=((9, -100),))
    assert query_of(batch_line("a", **harmless, **penalties)) == Query(expected, messages=MESSAGES)


def test_a_completion_is_a_raw_prompt_with_openais_defaults(query_of):
    expected = Query(Settings(raw=True, max_tokens=16, temperature=1), prompt="x")
    assert query_of(batch_line("a", COMPLETIONS, prompt="x")) == expected


def test_a_completion_can_ask_for_logprobs_without_alternatives(query_of):
    query = query_of(batch_line("a", COMPLETIONS, prompt=[4, 5], model=None, logprobs=0))
    assert query.settings.logprobs == 0


def test_a_response_format_becomes_a_schema(query_of):
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "null"}}}
    query = query_of(batch_line("a", response_format=response_format))
    assert query.settings.json_schema == '{"type":"null"}'


def test_a_structured_choice_becomes_a_regex(query_of):
    query = query_of(batch_line("a", structured_outputs={"choice": ["a.b", "c"]}))
    assert query.settings.regex == r"a\.b|c"


@pytest.mark.parametrize(
    ("record", "field"),
    [
        (batch_line("a", presence_penalty=2.5), "presence_penalty"),
        (batch_line("a", tools=[{"type": "function"}]), "body.tools"),
        (batch_line("a", stream=True), "body.stream"),
        (batch_line("a", max_tokens=3, max_completion_tokens=4), "body.max_completion_tokens"),
        (batch_line("a", top_logprobs=2), "body.top_logprobs"),
        (batch_line("a", COMPLETIONS, prompt=["a", "b"]), "body.prompt"),
        (batch_line("a", COMPLETIONS, prompt="a", suffix="b"), "body.suffix"),
        (batch_line("a", "/v1/moderations", input="a"), "url"),
        (batch_line("a", "/v1/embeddings", input="a", temperature=1), "body.temperature"),
        (batch_line("a") | {"body": "text"}, "body"),
    ],
)
def test_an_unsupported_option_is_an_error_row(query_of, record, field):
    error = query_of(record)
    assert isinstance(error, RowError)
    assert error.field == field


@pytest.mark.parametrize("record", [{"custom_id": "a", "": {}}, {"": {"contents": []}}])
def test_a_field_without_a_name_is_not_taken_for_a_vendors_request(query_of, record):
    assert query_of(record).code == "missing_field"


@pytest.mark.parametrize(
    ("record", "flags", "max_tokens", "temperature"),
    [
        (batch_line("a"), {}, "all", 1),
        (batch_line("a", RESPONSES, input="the"), {}, "all", 1),
        (batch_line("a", COMPLETIONS, prompt="the"), {}, 16, 1),
        (batch_line("a", temperature=0, max_tokens=3), {"temperature": 0.5, "max_tokens": 9}, 3, 0),
        (batch_line("a"), {"temperature": 0, "max_tokens": 9}, 9, 0),
        (ANTHROPIC_LINE, {}, 8, 1),
        (GEMINI_LINE, {}, "all", 1),
        (GEMINI_LINE, {"temperature": 0}, "all", 0),
    ],
)
def test_the_body_overrides_the_flags_which_override_the_service(query_of, record, flags, max_tokens, temperature):
    settings = query_of(record, **flags).settings
    assert settings.max_tokens == max_tokens
    assert settings.temperature == temperature


def test_an_explicit_temperature_of_0_is_kept_in_a_jobs_arguments():
    # A cluster job is run from these arguments. 0 is batchrun's default, but here it overrides the service's 1.
    job = job_from({"manifest": "batch.jsonl", "temperature": 0})
    assert "--temperature=0.0" in arguments_for(job)


@pytest.mark.parametrize("record", [batch_line("a"), GEMINI_LINE])
def test_an_earlier_output_keeps_its_defaults(tmp_path, record):
    (request,) = requests_of(write_jsonl(tmp_path / "batch.jsonl", [record]), earlier_defaults=True)
    assert request.query.settings.max_tokens == 256
    assert request.query.settings.temperature == 0


@pytest.mark.parametrize(("url", "body"), BODIES_WITH_TOKEN_IDS)
def test_token_ids_for_another_model_are_an_error(query_of, url, body):
    error = query_of(batch_line("a", url, model="gpt-4o-mini", **body), model="Qwen/Qwen3-0.6B")
    assert isinstance(error, RowError)
    assert "token ids are those of gpt-4o-mini" in error.problem


@pytest.mark.parametrize(("url", "body"), BODIES_WITH_TOKEN_IDS)
@pytest.mark.parametrize(
    "model", ["Qwen/Qwen3-0.6B", "/models/qwen3-0.6b/", "/hub/models--Qwen--Qwen3-0.6B/snapshots/1f"]
)
def test_token_ids_are_accepted_for_the_same_model_under_any_of_its_names(query_of, url, body, model):
    query = query_of(batch_line("a", url, model="Qwen/Qwen3-0.6B", **body), model=model)
    assert isinstance(query, Query)


def test_token_ids_for_another_model_are_an_error_in_a_body_without_its_batch_wrapper(query_of):
    error = query_of({"model": "gpt-4o-mini", "messages": MESSAGES, "logit_bias": {"9": 5}})
    assert error.field == "logit_bias"


@pytest.mark.parametrize(
    "record",
    [batch_line("a", reasoning_effort="low"), batch_line("a", RESPONSES, input="the", reasoning={"effort": "low"})],
)
def test_the_reasoning_effort_reaches_the_template(query_of, record):
    variables = query_of(record, chat_template_kwargs={"tone": "dry"}).settings.chat_template_kwargs
    assert variables == {"reasoning_effort": "low", "enable_thinking": True, "tone": "dry"}


def test_a_response_format_keeps_a_stop_string_from_the_body(query_of):
    settings = query_of(batch_line("a", stop="END", response_format=JSON_OBJECT_FORMAT)).settings
    assert settings.json_schema == '{"type":"object"}'
    assert settings.stop == ("END",)


def test_a_response_format_ignores_a_stop_string_from_a_flag(query_of):
    settings = query_of(batch_line("a", response_format=JSON_OBJECT_FORMAT), stop=["END"]).settings
    assert settings.stop == ()
