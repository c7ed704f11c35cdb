"""Tests how the output of a reasoning model is split into its thought and its answer.

A "thought" is the reasoning between <think> and </think>, before the answer. A "script" is the exact text that a test
wants the model to write. `steering` boosts the logit of the script's next token, so the tiny model follows the script
unless a constraint forbids it. A "decision" is a multiple-choice query.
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

# The common start of both chat templates: the conversation, and the header of the assistant's reply.
TEMPLATE_START = CHATML.partition("{% if add_generation_prompt %}")[0] + "<|im_start|>assistant\n"
# This template always opens a thought.
ALWAYS_THINKS = TEMPLATE_START + "<think>{{ '\n' }}"
# This template lets the model open a thought if thinking is enabled, and otherwise writes an empty one.
MAY_THINK = TEMPLATE_START + "{% if not enable_thinking %}<think>\n\n</think>{{ '\n\n' }}{% endif %}"
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
BUDGET_REQUEST = {"prompt": "the rent", "max_tokens": 16, "thinking_budget": 5}


@pytest.fixture(scope="module")
def save_reasoning_model(tmp_path_factory):
    """Return a function that saves a tiny model with the given chat template, and returns its folder.

    `marker_kind` says how <think> and </think> are tokenised: as "added" tokens, as "special" tokens, or "spelt" out
    in several ordinary tokens.
    """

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
    """Run one request while steering the model to write `script`, and return its result row."""
    with steering(AutoTokenizer.from_pretrained(model).encode(script)):
        (row,) = batchrun.Engine(model, precision="fp32").run([{"prompt": "the rent", "max_tokens": 70} | request])
    return row


@pytest.mark.parametrize("marker_kind", ["added", "special", "spelt"])
@pytest.mark.parametrize(
    ("template", "opening"), [(ALWAYS_THINKS, ""), (MAY_THINK, "<think>\n")], ids=["opens", "switches"]
)
def test_a_thought_is_kept_apart_and_stop_strings_start_after_it(template, opening, marker_kind, save_reasoning_model):
    script = f"{opening}the rent.\nthe lease\n</think>\n\nyes it is\nno<|im_end|>"
    row = steered_row(save_reasoning_model(template, marker_kind), script, stop=["\n"], n=2, **THINKING)
    assert row["reasoning"] == "the rent.\nthe lease"
    assert row["text"] == "yes it is"
    assert row["finish_reason"] == "stop"
    assert row["sample_reasonings"] == [row["reasoning"], row["reasoning"]]


@pytest.mark.parametrize("marker_kind", ["added", "special", "spelt"])
@pytest.mark.parametrize(
    ("template", "opening"), [(ALWAYS_THINKS, ""), (MAY_THINK, "<think>\n")], ids=["opens", "switches"]
)
def test_a_reply_that_is_cut_within_its_thought_has_no_text(template, opening, marker_kind, save_reasoning_model):
    script = f"{opening}the rent was signed by the tenant"
    row = steered_row(save_reasoning_model(template, marker_kind), script, max_tokens=12, **THINKING)
    assert row["reasoning"].startswith("the")
    assert row["text"] == ""
    assert row["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("script", "settings"),
    [("<the> rent </think> a", THINKING), ("<think>a</think>", {}), ("<think>a", {"raw": True})],
)
def test_a_reply_without_a_thought_is_all_text(script, settings, save_reasoning_model):
    row = steered_row(save_reasoning_model(MAY_THINK, "spelt"), f"{script}<|im_end|>", **settings)
    assert row["reasoning"] is None
    assert row["text"] == script


@pytest.mark.parametrize(
    ("template", "opening"), [(ALWAYS_THINKS, ""), (MAY_THINK, "<think>")], ids=["opens", "switches"]
)
def test_a_constraint_starts_after_the_thought(template, opening, save_reasoning_model):
    model = save_reasoning_model(template)
    row = steered_row(model, f"{opening}the river</think>the river", regex="[0-9]{3}", **THINKING)
    assert row["reasoning"] == "the river"
    assert row["text"].isdigit()
    assert len(row["text"]) == 3
    assert "</think>\n\n" + row["text"] in AutoTokenizer.from_pretrained(model).decode(row["token_ids"])


def test_no_thought_opens_once_a_constrained_answer_has_begun(save_reasoning_model):
    row = steered_row(save_reasoning_model(MAY_THINK), "1<think>2", regex="[0-9]{3}", **THINKING)
    assert row["reasoning"] is None
    assert row["text"].isdigit()


@pytest.mark.parametrize("options", [{}, {"speculate": "ngram", "draft_tokens": 4}])
def test_a_budget_closes_the_thought_and_the_model_goes_on_from_there(options, save_reasoning_model):
    model = save_reasoning_model(ALWAYS_THINKS)
    (row,) = batchrun.Engine(model, precision="fp32", **options).run([BUDGET_REQUEST])

    tokenizer = AutoTokenizer.from_pretrained(model)
    reference = Reference(model)
    prompt_ids = tokenizer.apply_chat_template([{"role": "user", "content": "the rent"}], return_dict=False)
    closing_ids = tokenizer.encode("\n</think>\n\n")
    budget = BUDGET_REQUEST["thinking_budget"]
    generated = []
    while len(generated) < BUDGET_REQUEST["max_tokens"]:
        if len(generated) == budget:
            generated += closing_ids
        else:
            generated.append(reference.logits(prompt_ids + generated).argmax().item())

    assert row["token_ids"] == generated
    assert row["reasoning"] == tokenizer.decode(generated[:budget]).strip()
    answer_ids = generated[budget + len(closing_ids) :]
    assert row["text"] == tokenizer.decode(answer_ids, skip_special_tokens=True).lstrip()


def test_a_budget_needs_a_model_that_marks_its_thoughts(tiny_model):
    (row,) = batchrun.Engine(tiny_model).run([BUDGET_REQUEST])
    assert row["error_code"] == "unsupported"


@pytest.mark.parametrize("scoring", ["letter", "name", "text"])
def test_a_decisions_prompt_closes_the_thought_that_the_template_opens(scoring, save_reasoning_model, tmp_path):
    record = {"id": 1, "question": "the rent", "choices": ["yes", "no"], "scoring": scoring}
    (request,) = requests_of(write_jsonl(tmp_path / "asked.jsonl", [record]))
    renderer = renderer_of(save_reasoning_model(ALWAYS_THINKS))
    for prompt in render(renderer, request.query):
        assert "assistant\n<think>\n\n</think>\n\n" in renderer.decode(prompt.token_ids, keep_special=True)


def test_a_decisions_reasoning_is_closed_before_it_is_read(save_reasoning_model):
    model = save_reasoning_model(ALWAYS_THINKS)
    engine = batchrun.Engine(model, precision="fp32")
    prompts = record_prompts(engine._session.engine.scheduler)
    # `reason=4` generates up to four tokens of reasoning. A second prompt then ends with them and asks for the answer.
    (row,) = engine.run([{"question": "the rent", "choices": ["yes", "no"]}], reason=4)
    assert row["reasoning"]

    tokenizer = AutoTokenizer.from_pretrained(model)
    final_prompt_ids = prompts[-1]
    assert tokenizer.decode(final_prompt_ids).endswith("\n</think>\n\nFinal answer:")
    letter_ids = [tokenizer.encode(f" {letter}")[0] for letter in "AB"]
    expected = Reference(model).logits(final_prompt_ids)[letter_ids].softmax(0)
    torch.testing.assert_close(torch.tensor(row["probabilities"]), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def thinking_job(tiny_model, tmp_path_factory):
    """Run a one-row job whose --chat-template file always opens a thought, and return the finished job."""
    folder = tmp_path_factory.mktemp("thinking_job")
    template = folder / "opens.jinja"
    template.write_text(ALWAYS_THINKS)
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
    thinking_job.run(status=2)  # Resuming without --chat-template is refused.
    assert "chat_template" in thinking_job.log


def test_a_missing_template_file_is_refused(thinking_job, tmp_path):
    thinking_job.run("--chat-template", tmp_path / "missing.jinja", status=2)
    assert "missing.jinja" in thinking_job.log
