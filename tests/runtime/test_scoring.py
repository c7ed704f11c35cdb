"""Tests text scoring, rotations and question types, against transformers running each whole prompt alone.

Text scoring rates each option by the log-probability of its text. Rotations ask a question again with its options in
other orders, and average the probabilities.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import batchrun
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.engines import Reference, answer_all, engine_of
from tests.support.models import prose, save_model, tokenizer_of

DOCUMENT_WORDS = 60
DOCUMENT = prose(1, DOCUMENT_WORDS)
# Each option has one to five random words. Options 10 to 19 get one extra full stop, and options 20 to 29 get two.
OPTIONS = [prose(seed, 1 + seed % 5) + "." * (seed // 10) for seed in range(30)]


def continuation_logprob(reference, context_ids, whole_ids):
    """Return transformers' log-probability of the tokens of `whole_ids` that follow `context_ids`."""
    assert whole_ids[: len(context_ids)] == context_ids
    with torch.inference_mode():
        logprobs = reference.model(torch.tensor([whole_ids]), use_cache=False).logits[0].log_softmax(-1)
    positions = range(len(context_ids), len(whole_ids))
    return sum(logprobs[position - 1, whole_ids[position]].item() for position in positions)


@pytest.mark.parametrize(
    ("family", "engine_options"),
    [
        ("llama", {"step_tokens": 3}),
        ("llama", {"cache_bytes": 125_000}),
        ("llama", {"execution": "full"}),
        ("qwen3_5_text", {"step_tokens": 16}),
        ("gemma2", {}),
        ("mamba", {}),
    ],
)
def test_text_scores_are_the_log_probabilities_of_the_options_own_tokens(family, engine_options, tmp_path):
    config_options = {"head_dim": 16} if family == "gemma2" else {}
    # The "pieces" tokenizer is like Llama 2's: it adds a BOS token, and marks spaces.
    reference = Reference(save_model(tmp_path, family, tokenizer="pieces", **config_options))
    encode = tokenizer_of("pieces").encode
    choices = OPTIONS[:4] if family == "mamba" else OPTIONS
    document = "the rent" if family == "mamba" else DOCUMENT
    query = Query(Settings(scoring="text", raw=True), document=document, question="the party", choices=choices)

    answer, _ = answer_all(engine_of(tmp_path, **engine_options), [query, query])

    context = f"Document:\n{document}\n\nQuestion: the party\nAnswer:"
    scores = [continuation_logprob(reference, encode(context), encode(f"{context} {option}")) for option in choices]
    scores_per_character = [score / len(option) for score, option in zip(scores, choices, strict=True)]
    assert answer.scores == pytest.approx(scores, abs=2e-3)
    assert answer.normalized_scores == pytest.approx(scores_per_character, abs=1e-3)
    assert answer.probabilities == pytest.approx(torch.tensor(scores).softmax(0).tolist(), abs=1e-3)
    assert answer.choice == choices[np.argmax(scores)]
    if family in ("qwen3_5_text", "gemma2"):
        # The context is computed once, and each option adds only its own few tokens.
        computed_tokens = answer.prompt_tokens - answer.reused_tokens
        assert computed_tokens < len(encode(context)) + 6 * len(choices)


def test_text_scores_equal_those_of_lm_evaluation_harness(smol):
    items = json.loads((Path(__file__).parent / "lm-eval-scores.json").read_text())["items"]
    rows = batchrun.Engine(smol, precision="fp32", devices="cpu").run(items, scoring="text", raw=True)
    for row, item in zip(rows, items, strict=True):
        assert row["scores"] == pytest.approx(item["loglikelihoods"], abs=1e-3)
        assert np.argmax(row["normalized_scores"]) == item["normalized_pick"]


def test_a_chat_option_is_scored_as_plain_text_at_the_start_of_the_reply(tiny_model):
    # The <|im_end|> in the second option must be tokenised as ordinary text, and not as the control token.
    query = Query(Settings(scoring="text"), question="the", choices=["yes", "no<|im_end|>"])
    (answer,) = answer_all(engine_of(tiny_model), [query])

    reference = Reference(tiny_model)
    tokenizer = tokenizer_of("bytes")
    context_ids = tokenizer.encode("<|im_start|>user\nQuestion: the<|im_end|>\n<|im_start|>assistant\n")
    scores = []
    for option in query.choices:
        option_ids = tokenizer.encode(option, split_special_tokens=True)
        scores.append(continuation_logprob(reference, context_ids, context_ids + option_ids))
    assert answer.scores == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize(("rotations", "first_options"), [(5, [0, 1, 2, 3, 4]), (2, [0, 2])])
def test_rotations_are_averaged_and_reported_in_the_original_option_order(tiny_model, rotations, first_options):
    engine = engine_of(tiny_model)
    reference = Reference(tiny_model)
    choices = OPTIONS[:5]
    by_rotation = []
    for first in first_options:
        rotated = choices[first:] + choices[:first]
        (prompt,) = render(engine.renderer, Query(Settings(), document=DOCUMENT, question="the", choices=rotated))
        probability_of = dict(zip(rotated, reference.probabilities(prompt).tolist(), strict=True))
        by_rotation.append([probability_of[option] for option in choices])
    mean_probabilities = np.mean(by_rotation, 0)
    winner = mean_probabilities.argmax()

    query = Query(Settings(rotations=rotations), document=DOCUMENT, question="the", choices=choices)
    (answer,) = answer_all(engine, [query])

    np.testing.assert_allclose(answer.rotation_probabilities, by_rotation, atol=1e-4)
    assert answer.probabilities == pytest.approx(mean_probabilities, abs=1e-4)
    assert answer.choice == choices[winner]
    # The agreement is the fraction of rotations whose top option is the overall winner.
    assert answer.agreement == np.mean(np.argmax(by_rotation, 1) == winner)
    assert answer.reused_tokens > (rotations - 1) * DOCUMENT_WORDS


LABELS = ["rent", "river", "light", "party"]


@pytest.fixture(scope="module", params=[1, 2], ids="{}-rotations".format)
def typed_rows(request, tiny_model):
    """Return the result rows for a question of each `type`, and for a separate yes-or-no question about each label."""
    typed_questions = [
        {"question": "the", "choices": LABELS, "type": "multi_label"},
        {"question": "the", "choices": [1, 2, 10], "Type": "ordered"},  # Field names are case-insensitive.
        {"question": "the", "choices": LABELS, "type": "ordered"},
        {"question": "the", "choices": LABELS, "type": "science"},
    ]
    yes_or_no = [{"question": f"the\nDoes this answer apply: {label}?", "choices": ["yes", "no"]} for label in LABELS]
    record = {"document": DOCUMENT, "questions": typed_questions + yes_or_no}
    rows = batchrun.Engine(tiny_model, precision="fp32").run([record], rotations=request.param)
    multi_label, ordered_numbers, ordered_words, unknown_type, *per_label = rows
    return SimpleNamespace(
        multi_label=multi_label,
        ordered_numbers=ordered_numbers,
        ordered_words=ordered_words,
        unknown_type=unknown_type,
        per_label=per_label,
    )


def test_a_multi_label_question_asks_yes_or_no_of_each_label(typed_rows):
    yes_probabilities = [row["probabilities"][0] for row in typed_rows.per_label]
    yes_labels = [label for label, row in zip(LABELS, typed_rows.per_label, strict=True) if row["choice"] == "yes"]
    assert typed_rows.multi_label["probabilities"] == pytest.approx(yes_probabilities, abs=1e-4)
    assert typed_rows.multi_label["labels"] == yes_labels


def test_the_expected_value_of_ordered_numbers_weighs_the_numbers(typed_rows):
    row = typed_rows.ordered_numbers
    assert row["expected_value"] == pytest.approx(np.dot(row["probabilities"], [1, 2, 10]))


def test_the_expected_value_of_ordered_words_weighs_their_positions(typed_rows):
    # The question of unknown type is an ordinary question with the same options, so it has the same probabilities.
    expected = np.dot(typed_rows.unknown_type["probabilities"], [0, 1, 2, 3])
    assert typed_rows.ordered_words["expected_value"] == pytest.approx(expected, abs=1e-4)


def test_an_unknown_question_type_is_metadata(typed_rows):
    row = typed_rows.unknown_type
    assert row["type"] is None
    assert row["expected_value"] is None
    assert row["metadata"] == '{"type":"science"}'


def test_question_first_shares_the_question(tiny_model):
    engine = engine_of(tiny_model)
    settings = Settings(layout="question-first")
    question = prose(0, 40)
    queries = [Query(settings, document=prose(seed, 4), question=question, choices=["yes", "no"]) for seed in range(9)]

    first_prompt = render(engine.renderer, queries[0])[0]
    assert first_prompt.text.index(question) < 40  # The question comes right at the start of the prompt.
    # One request has to compute the question. All the others reuse its 40 words and the text around them.
    _, *reused_by_the_others = sorted(answer.reused_tokens for answer in answer_all(engine, queries))
    assert min(reused_by_the_others) > 45
