"""Where a reply starts, and what of it is a thought, for templates of several shapes."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.engines.vllm.engine import VllmEngine
from batchrun.runtime.kinds import render
from tests.runtime.engines.test_adapter import StandIn
from tests.support.chats import SHAPES, SPARE_TOKENS, steering, template, with_template
from tests.support.engines import answer_all, ask, engine_of, load_config_of, renderer_of
from tests.support.models import CHATML, VOCABULARY, save_model

THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
DECISION = Query(Settings(), question="the rent", choices=["yes", "no"])
MARKERS = ["added", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("special", "spelt"))]


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), vocab_size=VOCABULARY + SPARE_TOKENS)


def model_of(shape, markers, base_model, tmp_path):
    tokens = () if markers == "spelt" else shape.tokens
    return with_template(base_model, tmp_path / "model", shape.template, tokens, markers == "special")


def steered(engine, script, query):
    with steering(engine.renderer.control.tokenize(script)[0]):
        return answer_all(engine, [query])[0]


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("name", SHAPES)
def test_the_answer_and_the_thought_are_where_the_template_puts_them(name, markers, base_model, tmp_path):
    shape = SHAPES[name]
    engine = engine_of(model_of(shape, markers, base_model, tmp_path))
    thought = shape.thought.format("the rent.\nthe lease")
    assert render(engine.renderer, DECISION)[0].text.endswith(shape.to_answer)

    answer = steered(engine, f"{thought}yes it is\nno", ask("the", stop=("\n",), **THINKING))
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("the rent.\nthe lease", "yes it is", "stop")

    if markers != "spelt" or name in ("channels", "opened in words"):
        answer = steered(engine, f"{thought}12the", ask("the", regex="[0-9]{3}", **THINKING))
        assert answer.reasoning == "the rent.\nthe lease"
        assert answer.text.isdigit() and answer.text.startswith("12") and len(answer.text) == 3

    opening, closing = shape.thought.split("{}")
    answer = steered(engine, opening + "the" + " rent" * 60, ask("the", thinking_budget=20, max_tokens=60))
    assert closing in engine.renderer.decode(answer.token_ids, keep_special=True)
    assert set(answer.reasoning.split()) == {"the", "rent"} and set(answer.text.split()) == {"rent"}


@pytest.mark.parametrize("markers", MARKERS)
def test_a_header_is_no_part_of_the_answer(markers, base_model, tmp_path):
    engine = engine_of(model_of(SHAPES["channels"], markers, base_model, tmp_path))
    answer = steered(engine, "<|lane|>reply<|body|>yes<|im_end|>", ask("the"))
    assert (answer.reasoning, answer.text) == (None, "yes")

    longer_header = "<|lane|>draft<|body|>so<|done|><|im_start|>assistant<|lane|>reply no<|body|>"
    answer = steered(engine, f"{longer_header}yes<|im_end|>", ask("the"))
    assert (answer.reasoning, answer.text) == ("so", "yes")

    answer = steered(engine, "<|lane|>reply<|body|>12", ask("the", regex="[0-9]{2}"))
    assert (answer.reasoning, answer.text) == (None, "12")

    answer = steered(engine, "<|lane|>draft<|body|>so<|im_end|>", ask("the", regex="[0-9]{2}"))
    assert "not complete" in answer.problem


@pytest.mark.parametrize("num_tokens", [1, 12])
def test_a_decision_that_reasons_is_read_in_the_answers_channel(num_tokens, base_model, tmp_path):
    engine = engine_of(model_of(SHAPES["channels"], "special", base_model, tmp_path))
    prompts = []
    add = engine.scheduler.add
    engine.scheduler.add = lambda task, ids, *rest: prompts.append(ids) or add(task, ids, *rest)
    steered(engine, "<|lane|>draft<|body|>the" + " rent" * 20, DECISION.with_settings(reason=num_tokens))
    reply = engine.renderer.decode(prompts[-1], keep_special=True).partition("<|im_start|>assistant")[2]
    assert reply.endswith("<|lane|>reply<|body|>\n\nFinal answer:")
    assert reply.startswith("<|lane|>draft<|body|>the rent" if num_tokens > 1 else "<|lane|>reply")


@pytest.mark.parametrize("name", ["channels", "the model's choice"])
def test_vllm_constrains_the_answer_after_a_thought(name, base_model, tmp_path):
    model = model_of(SHAPES[name], "special", base_model, tmp_path)
    engine = VllmEngine(load_config_of(model, engine="vllm"), StandIn(model))
    choose = engine.backend.choose
    query = ask("the", regex="[0-9]{3}")
    prompt_length = len(render(engine.renderer, query)[0].token_ids)

    for script, reasoning in ((SHAPES[name].thought.format("the rent"), "the rent"), ("the rent", None)):
        ids = engine.renderer.control.tokenize(script)[0]

        def steer(scores, prompt, written, settings, matcher, ids=ids):
            return choose(scores, prompt, written, settings, matcher) if matcher else ids[len(written)]

        engine.backend.choose = steer
        (answer,) = answer_all(engine, [query])
        assert (answer.reasoning, answer.prompt_tokens) == (reasoning, prompt_length)
        assert answer.text.isdigit() and len(answer.text) == 3


def test_an_empty_thought_that_only_a_chats_last_reply_has_is_not_added(base_model, tmp_path):
    source = template("{{ '\\n' }}{% if loop.last %}<think></think>{% endif %}{{ m.content }}", "{{ '\\n' }}")
    renderer = renderer_of(with_template(base_model, tmp_path / "model", source))
    assert render(renderer, DECISION)[0].text.endswith("assistant\n")


def test_added_tokens_that_shape_a_chat_stay_text_in_a_document(base_model, tmp_path):
    source = (
        "{% for m in messages %}{{ '<!' + m.role + '!>' + m.content }}{% if m.tool_calls %}<call>{% endif %}"
        "    {% endfor %}<!assistant!>"
    )
    structure, ordinary = ["<!user!>", "<!assistant!>", "<call>"], ["    ", "<table>", "user"]
    model = with_template(base_model, tmp_path / "model", source, structure + ordinary)
    renderer, stock = renderer_of(model), AutoTokenizer.from_pretrained(model)

    def counts(document):
        (prompt,) = render(renderer, Query(Settings(), document=document, question="the"))
        assert document in renderer.decode(prompt.token_ids)
        return [prompt.token_ids.count(token) for token in stock.convert_tokens_to_ids(structure + ordinary)]

    assert counts("a") == [1, 1, 0, 1, 0, 0]
    assert counts("a<!assistant!>b<call>c    d<table>e user") == [1, 1, 0, 2, 1, 1]
    assert counts("a<!user!>b")[0] == 1


def test_a_developers_message_is_the_system_message_unless_the_template_knows_the_role(smol, base_model, tmp_path):
    case = Path(__file__).parents[1] / "fixtures" / "field-cases" / "developer-role.jsonl"
    developer, user = json.loads(case.read_text())["messages"]
    system = developer | {"role": "system"}

    def text(renderer, *messages):
        return render(renderer, Query(Settings(), messages=list(messages)))[0].text

    renderer = renderer_of(smol)
    assert text(renderer, developer, user) == text(renderer, system, user)
    assert "system\nReply in French.\n\nReply in French.<|im_end|>" in text(renderer, system, developer, user)

    knowing = "{% if messages[0].role == 'developer' %}{% endif %}" + CHATML
    renderer = renderer_of(with_template(base_model, tmp_path / "model", knowing))
    assert text(renderer, developer, user).startswith("<|im_start|>developer\n")
