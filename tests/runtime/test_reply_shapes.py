"""Tests finding the thought and the answer in a model's reply, for several styles of chat template.

A "thought" is the reasoning that a model writes before its answer. A "shape" is one of the chat templates of
tests/support/chats.py, each of which marks thoughts in its own way. A shape has these fields, among others:

- `to_answer` is the text that ends the prompt of a "decision", which is a multiple-choice query.
- `thought` is what the model writes before its answer, with {} in place of the reasoning.

In the "channels" shape, modelled on gpt-oss, each part of a reply has a header that names its channel: "draft" for the
thought, or "reply" for the answer. `steered(engine, script, query)` makes the model write the text `script`.
"""

import json
from functools import cache
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.chats import SHAPES, SPARE_TOKENS, record_prompts, steered, template, with_template
from tests.support.engines import answer_all, ask, engine_of, renderer_of
from tests.support.models import CHATML, VOCABULARY, save_model
from tests.support.vllm_stand_in import engine_on_stand_in

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
DECISION = Query(Settings(), question="the rent", choices=["yes", "no"])
# How a shape's markers, such as <think>, are tokenised: as added tokens, special tokens, or several ordinary tokens.
MARKER_KINDS = ["added", pytest.param("special", marks=pytest.mark.slow), pytest.param("spelt", marks=pytest.mark.slow)]
REASONING = "the rent.\nthe lease"


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), vocab_size=VOCABULARY + SPARE_TOKENS)


def model_of(shape, marker_kind, base_model, folder):
    tokens = () if marker_kind == "spelt" else shape.tokens
    return with_template(base_model, folder / "model", shape.template, tokens, are_special=marker_kind == "special")


@pytest.fixture(scope="module")
def engine_for(base_model, tmp_path_factory):
    """Return a function that loads the engine for a shape's name and a marker kind. Tests share the engines."""

    @cache
    def load(name, marker_kind):
        model = model_of(SHAPES[name], marker_kind, base_model, tmp_path_factory.mktemp("shape"))
        return engine_of(model, cache_bytes=10_000_000)

    return load


def assert_three_digits(text):
    assert text.isdigit()
    assert len(text) == 3


@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
@pytest.mark.parametrize("name", SHAPES)
def test_a_decision_is_read_where_the_template_puts_the_answer(name, marker_kind, engine_for):
    (prompt,) = render(engine_for(name, marker_kind).renderer, DECISION)
    assert prompt.text.endswith(SHAPES[name].to_answer)


@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
@pytest.mark.parametrize("name", SHAPES)
def test_the_thought_is_kept_apart_from_the_answer(name, marker_kind, engine_for):
    script = SHAPES[name].thought.format(REASONING) + "yes it is\nno"
    answer = steered(engine_for(name, marker_kind), script, ask("the", stop=("\n",), **THINKING))
    assert answer.reasoning == REASONING
    assert answer.text == "yes it is"
    assert answer.finish_reason == "stop"


@pytest.mark.parametrize(
    ("name", "marker_kind"),
    [
        *((name, "added") for name in SHAPES),
        *(pytest.param(name, "special", marks=pytest.mark.slow) for name in SHAPES),
        pytest.param("channels", "spelt", marks=pytest.mark.slow),
        pytest.param("opened in words", "spelt", marks=pytest.mark.slow),
    ],
)
def test_a_constraint_applies_only_to_the_answer(name, marker_kind, engine_for):
    script = SHAPES[name].thought.format(REASONING) + "12the"
    answer = steered(engine_for(name, marker_kind), script, ask("the", regex="[0-9]{3}", **THINKING))
    assert answer.reasoning == REASONING
    assert answer.text.startswith("12")
    assert_three_digits(answer.text)


@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
@pytest.mark.parametrize("name", SHAPES)
def test_a_budget_closes_the_thought_as_the_template_would(name, marker_kind, engine_for):
    engine = engine_for(name, marker_kind)
    opening, closing = SHAPES[name].thought.split("{}")
    answer = steered(engine, opening + "the" + " rent" * 60, ask("the", thinking_budget=20, max_tokens=60))
    assert closing in engine.renderer.decode(answer.token_ids, keep_special=True)
    assert set(answer.reasoning.split()) == {"the", "rent"}
    assert set(answer.text.split()) == {"rent"}


@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
@pytest.mark.parametrize(
    ("script", "settings", "reasoning", "text"),
    [
        ("<|lane|>reply<|body|>yes<|im_end|>", {}, None, "yes"),
        ("<|lane|>draft<|body|>so<|done|><|im_start|>assistant<|lane|>reply no<|body|>yes<|im_end|>", {}, "so", "yes"),
        ("<|lane|>reply<|body|>12", {"regex": "[0-9]{2}"}, None, "12"),
    ],
    ids=["usual", "longer", "constrained"],
)
def test_a_channel_header_is_not_part_of_the_answer(script, settings, reasoning, text, marker_kind, engine_for):
    answer = steered(engine_for("channels", marker_kind), script, ask("the", **settings))
    assert answer.reasoning == reasoning
    assert answer.text == text


@pytest.mark.parametrize("marker_kind", MARKER_KINDS)
def test_a_constrained_reply_that_ends_within_its_thought_is_an_error(marker_kind, engine_for):
    script = "<|lane|>draft<|body|>so<|im_end|>"
    error = steered(engine_for("channels", marker_kind), script, ask("the", regex="[0-9]{2}"))
    assert "not complete" in error.problem


@pytest.mark.parametrize(("num_tokens", "start"), [(1, "<|lane|>reply"), (12, "<|lane|>draft<|body|>the rent")])
def test_a_decision_that_reasons_is_read_in_the_answers_channel(num_tokens, start, base_model, tmp_path):
    engine = engine_of(model_of(SHAPES["channels"], "special", base_model, tmp_path))
    prompts = record_prompts(engine.scheduler)
    steered(engine, "<|lane|>draft<|body|>the" + " rent" * 20, DECISION.with_settings(reason=num_tokens))
    last_prompt = engine.renderer.decode(prompts[-1], keep_special=True)
    _, _, reply = last_prompt.partition("<|im_start|>assistant")
    assert reply.startswith(start)
    assert reply.endswith("<|lane|>reply<|body|>\n\nFinal answer:")


@pytest.mark.parametrize("name", ["channels", "the model's choice"])
def test_vllm_constrains_the_answer_after_a_thought(name, base_model, tmp_path):
    # This is batchrun's vLLM engine, with a fake in place of vLLM itself. The fake's `choose` picks each token.
    engine = engine_on_stand_in(model_of(SHAPES[name], "special", base_model, tmp_path))
    original_choose = engine.backend.choose
    query = ask("the", regex="[0-9]{3}")
    (prompt,) = render(engine.renderer, query)

    def answer_to(script):
        """Return the answer of a model that writes the script until the regex constraint takes over."""
        script_ids = engine.renderer.control.tokenize(script).ids

        def choose(scores, prompt_ids, written, settings, matcher):
            if matcher:  # The matcher enforces the constraint, and is absent while the output is unconstrained.
                return original_choose(scores, prompt_ids, written, settings, matcher)
            return script_ids[len(written)]

        engine.backend.choose = choose
        (answer,) = answer_all(engine, [query])
        return answer

    with_thought = answer_to(SHAPES[name].thought.format("the rent"))
    without_thought = answer_to("the rent")
    assert with_thought.reasoning == "the rent"
    assert without_thought.reasoning is None
    for answer in (with_thought, without_thought):
        assert answer.prompt_tokens == len(prompt.token_ids)
        assert_three_digits(answer.text)


def test_no_empty_thought_is_added_if_the_template_writes_one_only_in_the_last_message(base_model, tmp_path):
    source = template("{{ '\\n' }}{% if loop.last %}<think></think>{% endif %}{{ m.content }}", "{{ '\\n' }}")
    renderer = renderer_of(with_template(base_model, tmp_path / "model", source))
    (prompt,) = render(renderer, DECISION)
    assert prompt.text.endswith("assistant\n")


def test_structural_tokens_in_a_document_are_tokenised_as_plain_text(base_model, tmp_path):
    source = (
        "{% for m in messages %}{{ '<!' + m.role + '!>' + m.content }}{% if m.tool_calls %}<call>{% endif %}"
        "    {% endfor %}<!assistant!>"
    )
    # Structural tokens mark the parts of a chat, so a document must not be able to inject them.
    structural = ["<!user!>", "<!assistant!>", "<call>"]
    ordinary = ["    ", "<table>", "user"]
    model = with_template(base_model, tmp_path / "model", source, structural + ordinary)
    renderer = renderer_of(model)
    added_ids = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(structural + ordinary)

    def counts(document):
        """Return how often each added token is in the prompt, the structural ones first."""
        (prompt,) = render(renderer, Query(Settings(), document=document, question="the"))
        assert document in renderer.decode(prompt.token_ids)
        return [prompt.token_ids.count(token) for token in added_ids]

    assert counts("a") == [1, 1, 0, 1, 0, 0]  # The template itself writes both role markers and four spaces.
    assert counts("a<!assistant!>b<call>c    d<table>e user") == [1, 1, 0, 2, 1, 1]
    assert counts("a<!user!>b")[0] == 1


@pytest.fixture
def developer_chat():
    """Return a chat of two messages: "Reply in French." in the developer role, and then a user's message."""
    case = Path(__file__).parents[1] / "fixtures" / "field-cases" / "developer-role.jsonl"
    return json.loads(case.read_text())["messages"]


def prompt_text(renderer, messages):
    (prompt,) = render(renderer, Query(Settings(), messages=messages))
    return prompt.text


def test_a_developers_message_becomes_the_system_message(smol, developer_chat):
    developer, user = developer_chat
    system = developer | {"role": "system"}
    renderer = renderer_of(smol)
    assert prompt_text(renderer, [developer, user]) == prompt_text(renderer, [system, user])
    assert "system\nReply in French.\n\nReply in French.<|im_end|>" in prompt_text(renderer, [system, developer, user])


def test_a_developers_message_keeps_its_role_if_the_template_knows_it(base_model, developer_chat, tmp_path):
    source = "{% if messages[0].role == 'developer' %}{% endif %}" + CHATML
    renderer = renderer_of(with_template(base_model, tmp_path / "model", source))
    assert prompt_text(renderer, developer_chat).startswith("<|im_start|>developer\n")
