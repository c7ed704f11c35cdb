"""Tests the alternative ways of answering a multiple-choice query (a "decision"), against transformers.

By default, the options get letters, and the answer is read from those letters' logits. The alternatives are:

- `scoring="name"` has the model answer with an option's name.
- `examples` puts few-shot examples in the prompt.
- `reason=n` lets the model write up to n tokens of reasoning first.
- `head` applies a linear probe to the hidden state after `depth` layers, in place of the model's LM head.

`rotations` asks the question several times, with its options in different orders.
"""

import math

import numpy as np
import pytest
import torch

from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.errors import Refusal
from batchrun.core.requests import Example, Probe, Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.engines import Reference, RememberingReference, answer_all, engine_of
from tests.support.models import WORDS, prose, save_model, tokenizer_of

NAMES = ["rent", "rent lease", "rent lease party", "rent river", "harbour", "über"]
BY_NAME = {"scoring": "name", "layout": "question-first"}
# These describe the tiny test models.
EOS = 2
HIDDEN_SIZE = 64


def decision(seed, choices=NAMES, examples=(), head=None, **settings):
    """Return a decision about a short random document, which is generated from `seed`."""
    document = prose(seed, 6)
    return Query(Settings(**settings), document=document, question="the", choices=choices, examples=examples, head=head)


# Each `answer` has the index of the correct option.
EXAMPLES = (Example(decision(51), answer=(1,)), Example(decision(54), answer=(4,)))


def probability_of_writing(name_ids, all_names_ids, reference, context, end_tokens):
    """Return the probability of generating `name_ids` and then one of `end_tokens`, after the prompt `context`.

    At each step, the probabilities are renormalised over the tokens that continue or end one of `all_names_ids`.
    """
    probability = 1.0
    for length, token in enumerate([*name_ids, None]):  # None stands for the end of the reply.
        written = name_ids[:length]
        weights = reference.logits(context + written).double().exp()
        allowed_weights = {}
        for other_ids in all_names_ids:
            if other_ids == written:
                allowed_weights[None] = weights[end_tokens].sum().item()
            elif other_ids[:length] == written:
                allowed_weights[other_ids[length]] = weights[other_ids[length]].item()
        probability *= allowed_weights[token] / sum(allowed_weights.values())
    return probability


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gpt_neox"])
def test_a_names_probability_is_that_of_writing_it_and_then_ending(family, tmp_path):
    reference = RememberingReference(save_model(tmp_path, family))
    encode = tokenizer_of("bytes").encode
    listed_names = "".join(f"\n- {name}" for name in NAMES)
    user_turn = f"Question: the{listed_names}\nAnswer with the option's name only.\n\nDocument:\n{prose(0, 6)}"
    context = encode(f"<|im_start|>user\n{user_turn}<|im_end|>\n<|im_start|>assistant\n")
    names_ids = [encode(name) for name in NAMES]
    end_tokens = [EOS, *encode("\n")]
    expected = [probability_of_writing(ids, names_ids, reference, context, end_tokens) for ids in names_ids]

    (answer,) = answer_all(engine_of(tmp_path), [decision(0, **BY_NAME)])

    assert answer.scores == pytest.approx(np.log(expected), abs=2e-3)
    assert math.fsum(answer.probabilities) == pytest.approx(1)
    assert answer.choice == NAMES[np.argmax(expected)]


def test_hundreds_of_names_are_listed_once_and_scored_only_where_they_diverge(tmp_path):
    names = [f"{first} {second}" for first in WORDS[:15] for second in WORDS[15:35]]
    engine = engine_of(save_model(tmp_path, max_position_embeddings=4096))

    answers = answer_all(engine, [decision(seed, names, **BY_NAME) for seed in range(2)])

    assert len(answers[0].probabilities) == 300
    assert math.fsum(answers[0].probabilities) == pytest.approx(1)
    computed_tokens = [answer.prompt_tokens - answer.reused_tokens for answer in answers]
    assert min(computed_tokens) < 100  # One query computed the list of names, and the other reused it.


def test_few_shot_examples_are_chat_turns_whose_letters_follow_each_rotation(tiny_model):
    choices = ["rent", "river", "light"]
    example = Example(decision(1, choices), answer=(choices.index("light"),))
    query = decision(0, choices, examples=(example,), rotations=3)
    for prompt in render(engine_of(tiny_model).renderer, query):
        example_turn, example_reply, real_turn = prompt.text.split("<|im_end|>")[:3]
        letter = example_reply[-1]
        assert example_reply == f"\n<|im_start|>assistant\n{letter}"
        assert f"\n{letter}. light" in example_turn
        assert real_turn == "\n" + example_turn.replace(example.query.document, query.document)


def test_a_decision_is_read_after_the_reasoning_that_is_stored(tiny_model):
    engine = engine_of(tiny_model)
    reference = Reference(tiny_model)
    tokenizer = tokenizer_of("bytes")
    query = decision(0, reason=7)
    (prompt,) = render(engine.renderer, query)
    reasoning_ids = reference.greedy(prompt)
    letter_ids = [tokenizer.encode(f" {letter}")[0] for letter in "ABCDEF"]
    logits = reference.logits(prompt.token_ids + reasoning_ids + tokenizer.encode("\n\nFinal answer:"))

    (answer,) = answer_all(engine, [query])

    assert len(reasoning_ids) == 7
    assert answer.generated_tokens == 7
    assert answer.reasoning == tokenizer.decode(reasoning_ids)
    assert answer.probabilities == pytest.approx(logits[letter_ids].softmax(0).tolist(), abs=1e-3)


def random_probe(depth):
    """Return a linear probe for NAMES that reads the hidden state after `depth` layers."""
    rng = np.random.default_rng(depth)
    weight = rng.normal(size=(len(NAMES), HIDDEN_SIZE)).astype(np.float32) / 8
    bias = rng.normal(size=len(NAMES)).astype(np.float32) / 8
    return ProbeFile(weight, bias, seen=np.zeros(0), depth=depth, model={}, prompt="", sha256=f"head {depth}")


@torch.inference_mode()
def last_normed_state(reference, token_ids, depth):
    """Return the last token's hidden state after `depth` layers, with the model's final norm applied."""
    all_states = reference.model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
    states = all_states[depth]
    if depth < len(all_states) - 1:  # transformers applies the final norm only to the last layer's states.
        states = reference.model.model.norm(states)
    return states[0, -1].numpy()


@pytest.mark.parametrize(("family", "depth"), [("llama", 2), ("llama", 4), ("qwen3_5_text", 1)])
def test_a_probe_reads_its_layer_and_later_layers_run_only_for_other_queries(family, depth, tmp_path):
    reference = Reference(save_model(tmp_path, family, num_hidden_layers=4))
    probe = random_probe(depth)
    engine = engine_of(tmp_path, heads=(probe,), probe_depths=(depth,))
    probed_query = decision(0, head=Probe(probe.sha256, (depth,)))
    plain_query = decision(0)

    probed, plain = answer_all(engine, [probed_query, plain_query])

    (probed_prompt,) = render(engine.renderer, probed_query)
    state = last_normed_state(reference, probed_prompt.token_ids, depth)
    assert probed.logits == pytest.approx(probe.weight @ state + probe.bias, abs=1e-3)
    assert probed.executed_layers == depth
    assert probed.projection == "fitted_head"

    (plain_prompt,) = render(engine.renderer, plain_query)
    assert plain.executed_layers == 4
    assert plain.probabilities == pytest.approx(reference.probabilities(plain_prompt).tolist(), abs=1e-3)


def test_a_model_that_runs_through_transformers_refuses_a_probe(tmp_path):
    with pytest.raises(Refusal, match="a fitted head"):
        engine_of(save_model(tmp_path, "gpt_neox"), heads=(random_probe(1),), probe_depths=(1,))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_answers_with_prefix_reuse_equal_those_without(family, tmp_path):
    probe = random_probe(1)
    strategies = [
        BY_NAME,
        BY_NAME | {"examples": EXAMPLES},
        BY_NAME | {"reason": 5},
        BY_NAME | {"raw": True, "examples": EXAMPLES},
        BY_NAME | {"examples": EXAMPLES, "head": Probe(probe.sha256, (1,))},
        {"examples": EXAMPLES, "rotations": 2},
        {"examples": EXAMPLES, "scoring": "text"},
        {"reason": 5, "rotations": 2},
    ]
    queries = [decision(seed, **strategy) for strategy in strategies for seed in range(2)]
    folder = save_model(tmp_path, family)

    cached_answers = answer_all(engine_of(folder, heads=(probe,), probe_depths=(1,), step_tokens=96), queries)
    # With execution="full", every prompt is computed in full, and no prefix is reused.
    full_answers = answer_all(engine_of(folder, heads=(probe,), probe_depths=(1,), execution="full"), queries)

    for cached, full in zip(cached_answers, full_answers, strict=True):
        assert cached.probabilities == pytest.approx(full.probabilities, abs=1e-4)
        assert cached.reasoning == full.reasoning
    assert sum(answer.reused_tokens for answer in cached_answers) > 1000
    assert not any(answer.reused_tokens for answer in full_answers)
