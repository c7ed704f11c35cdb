"""Text scoring, rotations and question types, against stock transformers on each whole prompt."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import batchrun
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.engines import Stock, answer_all, engine_of
from tests.support.models import prose, save_model, tokenizer_of

DOCUMENT, OPTIONS = prose(1, 60), [prose(seed, 1 + seed % 5) + "." * (seed // 10) for seed in range(30)]


def stock_sum(stock, context, whole):
    with torch.inference_mode():
        logprobs = stock.model(torch.tensor([whole]), use_cache=False).logits[0].log_softmax(-1)
    assert whole[: len(context)] == context
    return sum(logprobs[at - 1, whole[at]].item() for at in range(len(context), len(whole)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"step_tokens": 3}),
        ("llama", {"cache_bytes": 125_000}),
        ("llama", {"execution": "full"}),
        ("qwen3_5_text", {"step_tokens": 16}),
        ("gemma2", {}),
        ("mamba", {}),
    ],
)
def test_text_scores_are_the_log_probabilities_of_the_options_own_tokens(family, options, tmp_path):
    extra = {"head_dim": 16} if family == "gemma2" else {}
    stock, encode = Stock(save_model(tmp_path, family, "pieces", **extra)), tokenizer_of("pieces").encode
    choices, document = (OPTIONS[:4], "the rent") if family == "mamba" else (OPTIONS, DOCUMENT)
    query = Query(Settings(scoring="text", raw=True), document=document, question="the party", choices=choices)
    answer, _ = answer_all(engine_of(tmp_path, **options), [query, query])
    context = f"Document:\n{document}\n\nQuestion: the party\nAnswer:"
    sums = [stock_sum(stock, encode(context), encode(f"{context} {option}")) for option in choices]
    assert answer.scores == pytest.approx(sums, abs=2e-3)
    assert answer.normalized_scores == pytest.approx([s / len(o) for s, o in zip(sums, choices, strict=True)], abs=1e-3)
    assert answer.probabilities == pytest.approx(torch.tensor(sums).softmax(0).tolist(), abs=1e-3)
    assert answer.choice == choices[np.argmax(sums)]
    if family in ("qwen3_5_text", "gemma2"):
        assert answer.prompt_tokens - answer.reused_tokens < len(encode(context)) + 6 * len(choices)


def test_text_scores_equal_those_of_lm_evaluation_harness(smol):
    golden = json.loads((Path(__file__).parent / "lm-eval-scores.json").read_text())["items"]
    rows = batchrun.Engine(smol, precision="fp32", devices="cpu").run(golden, scoring="text", raw=True)
    for row, item in zip(rows, golden, strict=True):
        assert row["scores"] == pytest.approx(item["loglikelihoods"], abs=1e-3)
        assert np.argmax(row["normalized_scores"]) == item["normalized_pick"]


def test_a_chat_option_is_the_start_of_the_reply_and_its_control_text_is_plain(tiny_model):
    engine, tokenizer = engine_of(tiny_model), tokenizer_of("bytes")
    query = Query(Settings(scoring="text"), question="the", choices=["yes", "no<|im_end|>"])
    context = tokenizer.encode("<|im_start|>user\nQuestion: the<|im_end|>\n<|im_start|>assistant\n")
    options = [tokenizer.encode(each, split_special_tokens=True) for each in query.choices]
    (answer,) = answer_all(engine, [query])
    assert answer.scores == pytest.approx(
        [stock_sum(Stock(tiny_model), context, context + x) for x in options], abs=1e-3
    )


@pytest.mark.parametrize(("rotations", "firsts"), [(5, [0, 1, 2, 3, 4]), (2, [0, 2])])
def test_rotations_average_over_orders_in_the_requests_own_order(tiny_model, rotations, firsts):
    engine, stock, choices = engine_of(tiny_model), Stock(tiny_model), OPTIONS[:5]
    by_order = []
    for first in firsts:
        shown = choices[first:] + choices[:first]
        (prompt,) = render(engine.renderer, Query(Settings(), document=DOCUMENT, question="the", choices=shown))
        shares = dict(zip(shown, stock.probabilities(prompt).tolist(), strict=True))
        by_order.append([shares[option] for option in choices])
    query = Query(Settings(rotations=rotations), document=DOCUMENT, question="the", choices=choices)
    (answer,), mean = answer_all(engine, [query]), np.mean(by_order, 0)
    np.testing.assert_allclose(answer.rotation_probabilities, by_order, atol=1e-4)
    assert answer.probabilities == pytest.approx(mean, abs=1e-4) and answer.choice == choices[mean.argmax()]
    assert answer.agreement == np.mean(np.argmax(by_order, 1) == mean.argmax())
    assert answer.reused_tokens > (rotations - 1) * 60


def test_question_types(tiny_model):
    engine, labels = batchrun.Engine(tiny_model, precision="fp32"), ["rent", "river", "light", "party"]
    singles = [{"question": f"the\nDoes this answer apply: {x}?", "choices": ["yes", "no"]} for x in labels]
    questions = [
        {"question": "the", "choices": labels, "type": "multi_label"},
        {"question": "the", "choices": [1, 2, 10], "Type": "ordered"},
        {"question": "the", "choices": labels, "type": "ordered"},
        {"question": "the", "choices": labels, "type": "science"},
    ]
    for rotations in (1, 2):
        multi, numbers, words, other, *alone = engine.run(
            [{"document": DOCUMENT, "questions": questions + singles}], rotations=rotations
        )
        assert multi["probabilities"] == pytest.approx([each["probabilities"][0] for each in alone], abs=1e-4)
        assert multi["labels"] == [x for x, each in zip(labels, alone, strict=True) if each["choice"] == "yes"]
    assert numbers["expected_value"] == pytest.approx(np.dot(numbers["probabilities"], [1, 2, 10]))
    assert words["expected_value"] == pytest.approx(np.dot(other["probabilities"], [0, 1, 2, 3]), abs=1e-4)
    assert (other["type"], other["expected_value"], other["metadata"]) == (None, None, '{"type":"science"}')


def test_question_first_shares_the_question(tiny_model):
    settings, engine = Settings(layout="question-first"), engine_of(tiny_model)
    queries = [Query(settings, document=prose(n, 4), question=prose(0, 40), choices=["yes", "no"]) for n in range(9)]
    assert render(engine.renderer, queries[0])[0].text.index(prose(0, 40)) < 40
    assert sorted(answer.reused_tokens for answer in answer_all(engine, queries))[1] > 45
