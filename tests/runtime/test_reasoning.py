"""A reasoning model's thought, from a tiny model that is steered to write a script wherever it is allowed to."""

import json

import pytest
import torch
from transformers import AutoTokenizer

import batchrun
from batchrun.runtime.kinds import render
from batchrun.runtime.sampling.sampler import Sampler
from tests.support.command import run_command, write_jsonl
from tests.support.engines import Stock, renderer_of
from tests.support.manifests import requests_of
from tests.support.models import CHATML, VOCABULARY, save_model

TURNS = CHATML.partition("{% if add_generation_prompt %}")[0] + "<|im_start|>assistant\n"
OPENS, SWITCHES = (
    TURNS + "<think>{{ '\n' }}",
    TURNS + "{% if not enable_thinking %}<think>\n\n</think>{{ '\n\n' }}{% endif %}",
)
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


def thinker(folder, template, markers="added"):
    tokenizer = AutoTokenizer.from_pretrained(save_model(folder, vocab_size=VOCABULARY + 2))
    tokenizer.add_tokens([] if markers == "spelt" else ["<think>", "</think>"], special_tokens=markers == "special")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def steered(monkeypatch):
    """A row of a model whose likeliest token is always the script's next."""

    def run(model, script, **request):
        ids, start, written = AutoTokenizer.from_pretrained(model).encode(script), Sampler.__init__, []

        def steer(sampler, batch, lanes, logits, *others):
            for row, lane in enumerate(lanes):
                logits[row, ids[min(written.count(lane), len(ids) - 1)]] += 1000
                written.append(lane)
            start(sampler, batch, lanes, logits, *others)

        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "__init__", steer)
            return batchrun.Engine(model, precision="fp32").run([{"prompt": "the rent", "max_tokens": 70} | request])[0]

    return run


@pytest.mark.parametrize("markers", ["added", "special", "spelt"])
@pytest.mark.parametrize("template", [OPENS, SWITCHES])
def test_a_thought_is_kept_apart_and_stop_strings_start_after_it(template, markers, steered, tmp_path):
    model, start = thinker(tmp_path, template, markers), "" if template == OPENS else "<think>\n"
    row = steered(
        model, f"{start}the rent.\nthe lease\n</think>\n\nyes it is\nno<|im_end|>", stop=["\n"], n=2, **THINKING
    )
    assert (row["reasoning"], row["text"], row["finish_reason"]) == ("the rent.\nthe lease", "yes it is", "stop")
    assert row["sample_reasonings"] == [row["reasoning"]] * 2
    row = steered(model, f"{start}the rent was signed by the tenant", max_tokens=12, **THINKING)
    assert row["reasoning"].startswith("the") and (row["text"], row["finish_reason"]) == ("", "length")


def test_a_reply_without_a_thought_is_all_text(steered, tmp_path):
    model = thinker(tmp_path, SWITCHES, "spelt")
    for script, settings in (
        ("<the> rent </think> a", THINKING),
        ("<think>a</think>", {}),
        ("<think>a", {"raw": True}),
    ):
        row = steered(model, f"{script}<|im_end|>", **settings)
        assert (row["reasoning"], row["text"]) == (None, script)


@pytest.mark.parametrize("template", [OPENS, SWITCHES])
def test_a_constraint_starts_after_the_thought(template, steered, tmp_path):
    model, start = thinker(tmp_path, template), "" if template == OPENS else "<think>"
    row = steered(model, f"{start}the river</think>the river", regex="[0-9]{3}", **THINKING)
    assert row["reasoning"] == "the river" and row["text"].isdigit() and len(row["text"]) == 3
    assert "</think>\n\n" + row["text"] in AutoTokenizer.from_pretrained(model).decode(row["token_ids"])
    if template == SWITCHES:
        row = steered(model, "1<think>2", regex="[0-9]{3}", **THINKING)
        assert row["reasoning"] is None and row["text"].isdigit()


@pytest.mark.parametrize("options", [{}, {"speculate": "ngram", "draft_tokens": 4}])
def test_a_budget_closes_the_thought_and_the_model_goes_on_from_there(options, tiny_model, tmp_path):
    model, request = thinker(tmp_path, OPENS), {"prompt": "the rent", "max_tokens": 16, "thinking_budget": 5}
    (row,), tokenizer = (
        batchrun.Engine(model, precision="fp32", **options).run([request]),
        AutoTokenizer.from_pretrained(model),
    )
    ids, stock = (
        tokenizer.apply_chat_template([{"role": "user", "content": "the rent"}], return_dict=False),
        Stock(model),
    )
    start, closing = len(ids), tokenizer.encode("\n</think>\n\n")
    while len(ids) < start + 16:
        ids += closing if len(ids) == start + 5 else [stock.logits(ids).argmax().item()]
    assert row["token_ids"] == ids[start:] and row["reasoning"] == tokenizer.decode(ids[start : start + 5]).strip()
    assert row["text"] == tokenizer.decode(ids[start + 5 + len(closing) :], skip_special_tokens=True).lstrip()
    assert batchrun.Engine(tiny_model).run([request])[0]["error_code"] == "unsupported"


@pytest.mark.parametrize("scoring", ["letter", "name", "text"])
def test_a_decision_is_read_after_the_thought_that_a_template_opens(scoring, tmp_path):
    model = thinker(tmp_path / "model", OPENS)
    asked = {"id": 1, "question": "the rent", "choices": ["yes", "no"], "scoring": scoring}
    (request,) = requests_of(write_jsonl(tmp_path / "asked.jsonl", [asked]))
    renderer = renderer_of(model)
    for prompt in render(renderer, request.query):
        assert "assistant\n<think>\n\n</think>\n\n" in renderer.decode(prompt.token_ids, keep_special=True)


def test_a_decisions_reasoning_is_closed_before_it_is_read(tmp_path):
    model, request = thinker(tmp_path, OPENS), {"question": "the rent", "choices": ["yes", "no"]}
    engine, read = batchrun.Engine(model, precision="fp32"), []
    scheduler = engine._session.engine.scheduler
    add, scheduler.add = scheduler.add, lambda task, ids, *rest: read.append(ids) or add(task, ids, *rest)
    (row,), tokenizer = engine.run([request], reason=4), AutoTokenizer.from_pretrained(model)
    assert tokenizer.decode(read[-1]).endswith("\n</think>\n\nFinal answer:") and row["reasoning"]
    letters = [tokenizer.encode(f" {each}")[0] for each in "AB"]
    expected = Stock(model).logits(read[-1])[letters].softmax(0)
    torch.testing.assert_close(torch.tensor(row["probabilities"]), expected, atol=1e-3, rtol=0)


def test_a_template_from_a_file_is_part_of_the_meaning_and_exports_have_the_thought(job, tmp_path):
    (template := tmp_path / "opens.jinja").write_text(OPENS)
    job.write([{"id": 1, "prompt": "the rent", "max_tokens": 20, "thinking_budget": 3}])
    job.run("--chat-template", template)
    row = job.rows()["1", None]
    assert row["reasoning"] and row["text"]
    run_command("export", "--output", job.output, "--format", "openai", "--to", tmp_path / "batch.jsonl")
    message = json.loads((tmp_path / "batch.jsonl").read_text())["response"]["body"]["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (row["reasoning"], row["text"])
    run_command("export", "--output", job.output, "--wide", "--to", tmp_path / "wide.jsonl")
    assert json.loads((tmp_path / "wide.jsonl").read_text())["predicted_reasoning"] == row["reasoning"]
    job.run(status=2)
    assert "chat_template" in job.log
    job.run("--chat-template", tmp_path / "missing.jinja", status=2)
    assert "missing.jinja" in job.log
