"""Names, examples, reasoning and fitted heads, against stock transformers on each whole prompt."""

import math

import numpy as np
import pytest
import torch

from batchrun.checkpoints.head_file import HeadFile
from batchrun.core.errors import Refusal
from batchrun.core.requests import Example, Head, Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.engines import RememberingStock, Stock, answer_all, engine_of
from tests.support.models import WORDS, prose, save_model, tokenizer_of

NAMES = ["rent", "rent lease", "rent lease party", "rent river", "harbour", "über"]
NAMED = {"scoring": "name", "layout": "question-first"}


def asked(seed, choices=NAMES, examples=(), head=None, **settings):
    document = prose(seed, 6)
    return Query(Settings(**settings), document=document, question="the", choices=choices, examples=examples, head=head)


EXAMPLES = tuple(Example(asked(50 + at), (at,)) for at in (1, 4))


def constrained(stock, context, spelt, ends):
    """Each one's probability of being written, token by token, when nothing else may be."""
    for own in spelt:
        share = 1.0
        for at, token in enumerate([*own, None]):
            weights = stock.logits(context + own[:at]).double().exp()
            onward = {[*each, None][at] for each in spelt if each[:at] == own[:at]}
            weight_of = {each: weights[ends if each is None else each].sum().item() for each in onward}
            share *= weight_of[token] / sum(weight_of.values())
        yield share


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gpt_neox"])
def test_a_names_probability_is_that_of_writing_it_and_then_ending(family, tmp_path):
    stock, encode = RememberingStock(save_model(tmp_path, family)), tokenizer_of("bytes").encode
    listed = "".join(f"\n- {name}" for name in NAMES)
    turn = f"Question: the{listed}\nAnswer with the option's name only.\n\nDocument:\n{prose(0, 6)}"
    context = encode(f"<|im_start|>user\n{turn}<|im_end|>\n<|im_start|>assistant\n")
    (answer,) = answer_all(engine_of(tmp_path), [asked(0, **NAMED)])
    expected = list(constrained(stock, context, list(map(encode, NAMES)), [2, *encode("\n")]))
    assert answer.scores == pytest.approx(np.log(expected), abs=2e-3)
    assert math.fsum(answer.probabilities) == pytest.approx(1) and answer.choice == NAMES[np.argmax(expected)]


def test_hundreds_of_names_are_listed_once_and_read_only_where_they_part(tmp_path):
    names = [f"{first} {second}" for first in WORDS[:15] for second in WORDS[15:35]]
    engine = engine_of(save_model(tmp_path, max_position_embeddings=4096))
    first, second = answer_all(engine, [asked(seed, names, **NAMED) for seed in range(2)])
    assert len(first.probabilities) == 300 and math.fsum(first.probabilities) == pytest.approx(1)
    assert min(each.prompt_tokens - each.reused_tokens for each in (first, second)) < 100


def test_examples_are_turns_that_each_rotation_letters_anew(tiny_model):
    choices = ["rent", "river", "light"]
    query = asked(0, choices, (Example(asked(1, choices), (2,)),), rotations=3)
    for prompt in render(engine_of(tiny_model).renderer, query):
        shown, reply, own = prompt.text.split("<|im_end|>")[:3]
        assert f"\n{reply[-1]}. light" in shown and reply[:-1] == "\n<|im_start|>assistant\n"
        assert "\n" + shown.replace(prose(1, 6), prose(0, 6)) == own


def test_a_decision_is_read_after_the_reasoning_that_is_stored(tiny_model):
    engine, stock, tokenizer = engine_of(tiny_model), Stock(tiny_model), tokenizer_of("bytes")
    query = asked(0, reason=7)
    (answer,), (prompt,) = answer_all(engine, [query]), render(engine.renderer, query)
    thought = stock.greedy(prompt)
    assert (answer.reasoning, answer.generated_tokens, len(thought)) == (tokenizer.decode(thought), 7, 7)
    letters = [tokenizer.encode(f" {each}")[0] for each in "ABCDEF"]
    logits = stock.logits(prompt.token_ids + thought + tokenizer.encode("\n\nFinal answer:"))
    assert answer.probabilities == pytest.approx(logits[letters].softmax(0).tolist(), abs=1e-3)


def head_of(depth):
    chance = np.random.default_rng(depth)
    weight, bias = (chance.normal(size=shape).astype(np.float32) / 8 for shape in ((len(NAMES), 64), len(NAMES)))
    return HeadFile(weight, bias, np.zeros(0), depth, {}, "", sha256=f"head {depth}")


@pytest.mark.parametrize(("family", "depth"), [("llama", 2), ("llama", 4), ("qwen3_5_text", 1)])
def test_a_head_reads_its_layer_and_the_later_ones_run_only_for_others(family, depth, tmp_path):
    stock, head = Stock(save_model(tmp_path, family, num_hidden_layers=4)), head_of(depth)
    engine = engine_of(tmp_path, heads=(head,), head_depths=(depth,))
    queries = [asked(0, head=Head(head.sha256, (depth,))), asked(0)]
    read, plain = answer_all(engine, queries)
    prompts = [render(engine.renderer, each)[0] for each in queries]
    with torch.inference_mode():
        states = stock.model(torch.tensor([prompts[0].token_ids]), output_hidden_states=True).hidden_states[depth]
        state = (states if depth == 4 else stock.model.model.norm(states))[0, -1].numpy()
    assert read.logits == pytest.approx(head.weight @ state + head.bias, abs=1e-3)
    assert (read.executed_layers, read.projection, plain.executed_layers) == (depth, "fitted_head", 4)
    assert plain.probabilities == pytest.approx(stock.probabilities(prompts[1]).tolist(), abs=1e-3)


def test_the_general_path_refuses_a_head(tmp_path):
    with pytest.raises(Refusal, match="a fitted head"):
        engine_of(save_model(tmp_path, "gpt_neox"), heads=(head_of(1),), head_depths=(1,))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_cached_readings_equal_those_of_whole_prompts(family, tmp_path):
    head = head_of(1)
    ways = [
        NAMED,
        NAMED | {"examples": EXAMPLES},
        NAMED | {"reason": 5},
        NAMED | {"raw": True, "examples": EXAMPLES},
        NAMED | {"examples": EXAMPLES, "head": Head(head.sha256, (1,))},
        {"examples": EXAMPLES, "rotations": 2},
        {"examples": EXAMPLES, "scoring": "text"},
        {"reason": 5, "rotations": 2},
    ]
    queries, folder = [asked(seed, **way) for way in ways for seed in range(2)], save_model(tmp_path, family)
    cached, full = (
        answer_all(engine_of(folder, heads=(head,), head_depths=(1,), **options), queries)
        for options in ({"step_tokens": 96}, {"execution": "full"})
    )
    for ours, whole in zip(cached, full, strict=True):
        assert ours.probabilities == pytest.approx(whole.probabilities, abs=1e-4) and ours.reasoning == whole.reasoning
    assert sum(each.reused_tokens for each in cached) > 1000 and not any(each.reused_tokens for each in full)
