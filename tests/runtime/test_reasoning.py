"""A reasoning model's thought, from a tiny model that is steered to write a script wherever it is allowed to.

A "thought" is the reasoning between <think> and </think>, before the answer. A "script" is the exact text that a test
wants the model to write.
"""

import json
from functools import cache

import pytest
import torch
from transformers import AutoTokenizer

import batchrun
from batchrun.runtime.kinds import render
from tests.support.chats import record_prompts, steering
from tests.support.command import JobFolder, run_command, write_jsonl
from tests.support.engines import Reference, renderer_of
from tests.support.manifests import requests_of
from tests.support.models import CHATML, VOCABULARY, save_model

TURNS = CHATML.partition("{% if add_generation_prompt %}")[0] + "<|im_start|>assistant\n"
# One template always opens a thought. The other leaves that to the model, or writes an empty one if thinking is off.
OPENS = TURNS + "<think>{{ '\n' }}"
SWITCHES = TURNS + "{% if not enable_thinking %}<think>\n\n</think>{{ '\n\n' }}{% endif %}"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
BUDGET_REQUEST = {"prompt": "the rent", "max_tokens": 16, "thinking_budget": 5}


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A function that returns a model with a template, and with <think> as an added or special token, or spelt out."""

    @cache
    def save(template, marker_kind="added"):
        folder = save_model(tmp_path_factory.mktemp("thinker"), vocab_size=VOCABULARY + 2)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        if marker_kind != "spelt":
            tokenizer.add_tokens(["<think>", "</think>"], special_tokens=marker_kind == "special")
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        return folder

    return save


def steered_row(model, script, **request):
    """Return the row of a model whose likeliest token is always the script's next."""
    with steering(AutoTokenizer.from_pretrained(model).encode(script)):
        (row,) = batchrun.Engine(model, precision="fp32").run([{"prompt": "the rent", "max_tokens": 70} | request])
    return row


@pytest.mark.parametrize("marker_kind", ["added", "special", "spelt"])
@pytest.mark.parametrize(("template", "opening"), [(OPENS, ""), (SWITCHES, "<think>\n")], ids=["opens", "switches"])
def test_a_thought_is_kept_apart_and_stop_strings_start_after_it(template, opening, marker_kind, thinker):
    script = f"{opening}the rent.\nthe lease\n</think>\n\nyes it is\nno<|im_end|>"
    row = steered_row(thinker(template, marker_kind), script, stop=["\n"], n=2, **THINKING)
    assert row["reasoning"] == "the rent.\nthe lease"
    assert row["text"] == "yes it is"
    assert row["finish_reason"] == "stop"
    assert row["sample_reasonings"] == [row["reasoning"], row["reasoning"]]


@pytest.mark.parametrize("marker_kind", ["added", "special", "spelt"])
@pytest.mark.parametrize(("template", "opening"), [(OPENS, ""), (SWITCHES, "<think>\n")], ids=["opens", "switches"])
def test_a_reply_that_is_cut_within_its_thought_has_no_text(template, opening, marker_kind, thinker):
    script = f"{opening}the rent was signed by the tenant"
    row = steered_row(thinker(template, marker_kind), script, max_tokens=12, **THINKING)
    assert row["reasoning"].startswith("the")
    assert row["text"] == ""
    assert row["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("script", "settings"),
    [("<the> rent </think> a", THINKING), ("<think>a</think>", {}), ("<think>a", {"raw": True})],
)
def test_a_reply_without_a_thought_is_all_text(script, settings, thinker):
    row = steered_row(thinker(SWITCHES, "spelt"), f"{script}<|im_end|>", **settings)
    assert row["reasoning"] is None
    assert row["text"] == script


@pytest.mark.parametrize(("template", "opening"), [(OPENS, ""), (SWITCHES, "<think>")], ids=["opens", "switches"])
def test_a_constraint_starts_after_the_thought(template, opening, thinker):
    model = thinker(template)
    row = steered_row(model, f"{opening}the river</think>the river", regex="[0-9]{3}", **THINKING)
    assert row["reasoning"] == "the river"
    assert row["text"].isdigit()
    assert len(row["text"]) == 3
    assert "</think>\n\n" + row["text"] in AutoTokenizer.from_pretrained(model).decode(row["token_ids"])


def test_no_thought_opens_once_a_constrained_answer_has_begun(thinker):
    row = steered_row(thinker(SWITCHES), "1<think>2", regex="[0-9]{3}", **THINKING)
    assert row["reasoning"] is None
    assert row["text"].isdigit()


@pytest.mark.parametrize("options", [{}, {"speculate": "ngram", "draft_tokens": 4}])
def test_a_budget_closes_the_thought_and_the_model_goes_on_from_there(options, thinker):
    model = thinker(OPENS)
    (row,) = batchrun.Engine(model, precision="fp32", **options).run([BUDGET_REQUEST])

    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = Reference(model)
    prompt_ids = tokenizer.apply_chat_template([{"role": "user", "content": "the rent"}], return_dict=False)
    closing_ids = tokenizer.encode("\n</think>\n\n")
    budget = BUDGET_REQUEST["thinking_budget"]
    written = []
    while len(written) < BUDGET_REQUEST["max_tokens"]:
        if len(written) == budget:
            written += closing_ids
        else:
            written.append(reference.logits(prompt_ids + written).argmax().item())

    assert row["token_ids"] == written
    assert row["reasoning"] == tokenizer.decode(written[:budget]).strip()
    answer_ids = written[budget + len(closing_ids) :]
    assert row["text"] == tokenizer.decode(answer_ids, skip_special_tokens=True).lstrip()


def test_a_budget_needs_a_model_that_marks_its_thoughts(tiny_model):
    (row,) = batchrun.Engine(tiny_model).run([BUDGET_REQUEST])
    assert row["error_code"] == "unsupported"


@pytest.mark.parametrize("scoring", ["letter", "name", "text"])
def test_a_decision_is_read_after_the_thought_that_a_template_opens(scoring, thinker, tmp_path):
    record = {"id": 1, "question": "the rent", "choices": ["yes", "no"], "scoring": scoring}
    (request,) = requests_of(write_jsonl(tmp_path / "asked.jsonl", [record]))
    renderer = renderer_of(thinker(OPENS))
    for prompt in render(renderer, request.query):
        assert "assistant\n<think>\n\n</think>\n\n" in renderer.decode(prompt.token_ids, keep_special=True)


def test_a_decisions_reasoning_is_closed_before_it_is_read(thinker):
    model = thinker(OPENS)
    engine = batchrun.Engine(model, precision="fp32")
    prompts = record_prompts(engine._session.engine.scheduler)
    (row,) = engine.run([{"question": "the rent", "choices": ["yes", "no"]}], reason=4)
    assert row["reasoning"]

    tokenizer = AutoTokenizer.from_pretrained(model)
    read_ids = prompts[-1]
    assert tokenizer.decode(read_ids).endswith("\n</think>\n\nFinal answer:")
    letter_ids = [tokenizer.encode(f" {letter}")[0] for letter in "AB"]
    expected = Reference(model).logits(read_ids)[letter_ids].softmax(0)
    torch.testing.assert_close(torch.tensor(row["probabilities"]), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def thinking_job(tiny_model, tmp_path_factory):
    """A finished job with one row, whose template from --chat-template opens a thought."""
    folder = tmp_path_factory.mktemp("thinking_job")
    template = folder / "opens.jinja"
    template.write_text(OPENS)
    job = JobFolder(folder, tiny_model)
    job.write([{"id": 1, "prompt": "the rent", "max_tokens": 20, "thinking_budget": 3}])
    job.run("--chat-template", template)
    return job


def test_a_template_from_a_file_gives_a_thought_and_an_answer(thinking_job):
    row = thinking_job.rows()["1", None]
    assert row["reasoning"]
    assert row["text"]


def test_an_openai_export_has_the_thought(thinking_job, tmp_path):
    exported = tmp_path / "batch.jsonl"
    run_command("export", "--output", thinking_job.output, "--format", "openai", "--to", exported)
    message = json.loads(exported.read_text())["response"]["body"]["choices"][0]["message"]
    row = thinking_job.rows()["1", None]
    assert message["reasoning"] == row["reasoning"]
    assert message["content"] == row["text"]


def test_a_wide_export_has_the_thought(thinking_job, tmp_path):
    exported = tmp_path / "wide.jsonl"
    run_command("export", "--output", thinking_job.output, "--wide", "--to", exported)
    row = thinking_job.rows()["1", None]
    assert json.loads(exported.read_text())["predicted_reasoning"] == row["reasoning"]


def test_a_template_from_a_file_is_part_of_the_model_identity(thinking_job):
    thinking_job.run(status=2)
    assert "chat_template" in thinking_job.log


def test_a_missing_template_file_is_refused(thinking_job, tmp_path):
    thinking_job.run("--chat-template", tmp_path / "missing.jinja", status=2)
    assert "missing.jinja" in thinking_job.log
