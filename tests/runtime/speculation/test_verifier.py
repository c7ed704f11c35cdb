"""Tests the verification of draft trees, using scripted drafters that know the answer and can force any outcome.

In speculative decoding a drafter offers a tree of tokens. The verifier runs the whole tree in one step, and accepts the
path that the model would have written anyway. A step is one forward pass, with a row for each token. A "branch" is one
running generation, and the "true" tokens are those that it produces without speculation.
"""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.sampling.sampler import Sampler
from batchrun.runtime.scheduling.step import SPAN_ROW_END
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft
from tests.support.engines import Reference, answer_all, engine_of
from tests.support.models import prose, save_model

CHI_SQUARED_LIMIT = 16.3  # The critical value for 3 degrees of freedom at p = 0.001.


def four_queries(**settings):
    """Return four queries about one document."""
    settings = Settings(**({"max_tokens": 14} | settings))
    return [Query(settings, document=prose(0, 30), question=prose(number, 3)) for number in range(4)]


def scripted_engine(model, script, **options):
    """Return an engine whose drafter is `script(branch, draft)`."""

    def fill(drafts):
        for branch, draft in drafts.items():
            script(branch, draft)

    engine = engine_of(model, speculate="ngram", draft_tokens=12, **options)
    engine.speculator.drafter.fill = fill
    return engine


def offer_random_tree(draft, true_tokens, rng):
    """Offer a random tree in which one path follows `true_tokens`, and the other nodes hold random tokens."""
    # Each entry is (node, depth). The depth counts the true tokens up to the node, and is None off the true path.
    nodes = [(ROOT, 0)]
    for _ in range(rng.randint(0, 15)):
        true_nodes = [(node, depth) for node, depth in nodes if depth is not None]
        parent, depth = rng.choice([*nodes[-3:], true_nodes[-1]])
        can_extend_true_path = depth is not None and depth < len(true_tokens)
        is_true = can_extend_true_path and rng.random() < 0.5
        token = true_tokens[depth] if is_true else rng.randrange(600)
        if draft.child(parent, token) is None:
            node = draft.offer(parent, token, probability=rng.random())
            nodes.append((node, depth + 1 if is_true else None))


def engine_with_random_drafts(model, expected_answers, seed=0, **options):
    """Return an engine whose drafts are random trees that hold a part of the expected answer."""
    rng = random.Random(seed)

    def script(branch, draft):
        expected = expected_answers[branch.task.request_id]
        num_written = len(branch.generation.token_ids)
        offer_random_tree(draft, expected.token_ids[num_written:], rng)

    return scripted_engine(model, script, **options)


def check_every_logit_row(engine, reference, checks_keys):
    """Patch the engine to compare all the logits of every step with those of transformers.

    With `checks_keys`, also compare the last layer's cached keys, for each row's token and all the tokens before it.
    Return a list to which the checked rows are appended while the engine runs.
    """
    checked_rows = []
    forward = engine.network.forward

    def checking_forward(step, cache):
        states = forward(step, cache)
        # Decoded tokens are kept in arrays. Copy them into the nodes of the prefix tree, which are read below.
        batch_slots = engine.scheduler.batch_slots
        for batch_slot in step.batch_slots:
            batch_slots.sync(batch_slots.sequences[batch_slot])
        # A span is the range of rows that belongs to one node of that tree.
        last_rows = step.spans[:, SPAN_ROW_END] - 1
        node_ending_at = dict(zip(last_rows, step.nodes, strict=True))
        all_logits = engine.network.logits(states) if len(states) else []

        for row, logits in zip(step.logit_rows, all_logits, strict=True):
            node = node_ending_at[row]
            token_ids = []
            for ancestor in node.lineage():
                token_ids = ancestor.tokens + token_ids
            torch.testing.assert_close(logits, reference.logits(token_ids), atol=1e-3, rtol=0)
            if checks_keys:
                reference_cache = reference.model(torch.tensor([token_ids])).past_key_values
                expected_keys = reference_cache.layers[-1].keys[0]
                last_layer_keys = cache.layers[-1][0][0]  # The layer has one tensor, and its keys are at index 0.
                slots = node.slots_before(len(token_ids))
                torch.testing.assert_close(last_layer_keys[:, slots], expected_keys, atol=1e-3, rtol=0)
            checked_rows.append(row)
        return states

    engine.network.forward = checking_forward
    return checked_rows


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({}, {"kernels": "plain", "cache_bytes": 45_000}),
        ({"family": "mistral", "sliding_window": 5}, {}),
        ({"family": "vaultgemma", "head_dim": 16}, {}),
        ({"family": "qwen3_5_text"}, {}),
        ({"family": "qwen3_5_text"}, {"kernels": "plain", "cache_bytes": 450_000}),
    ],
)
def test_each_nodes_logits_and_the_cache_after_it_are_those_of_a_plain_run(shape, options, tmp_path):
    model = save_model(tmp_path, **shape)
    queries = four_queries()
    expected_answers = answer_all(engine_of(model), queries)
    engine = engine_with_random_drafts(model, expected_answers, **options)
    is_llama = "family" not in shape
    checked_rows = check_every_logit_row(engine, Reference(model), checks_keys=is_llama)

    answers = answer_all(engine, queries)
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected_answers]
    num_accepted = sum(answer.accepted_tokens for answer in answers)
    num_drafted = sum(answer.drafted_tokens for answer in answers)
    assert 0 < num_accepted < num_drafted
    assert len(checked_rows) > num_drafted


@pytest.mark.parametrize(("num_correct", "num_passes", "num_accepted"), [(4, 4, 9), (2, 5, 8), (0, 13, 0)])
def test_full_acceptance_partial_acceptance_and_rejection(tiny_model, num_correct, num_passes, num_accepted):
    # The prefill gives one token, and each later pass gives its accepted tokens plus one. So the 13 tokens come as
    # 1 + 5 + 5 + 2 with four correct tokens in each draft, and as 1 + 3 + 3 + 3 + 3 with two.
    query = four_queries(max_tokens=13)[0]
    (expected,) = answer_all(engine_of(tiny_model), [query])

    def offer_chain_of_four(branch, draft):
        num_written = len(branch.generation.token_ids)
        parent = ROOT
        for index, true_token in enumerate(expected.token_ids[num_written : num_written + 4]):
            token = true_token if index < num_correct else true_token + 1
            parent = draft.offer(parent, token, probability=1.0)

    (answer,) = answer_all(scripted_engine(tiny_model, offer_chain_of_four), [query])
    assert answer.token_ids == expected.token_ids
    assert answer.forward_passes == num_passes
    assert answer.accepted_tokens == num_accepted


def draft_only_in_some_steps(engine, rng):
    pacer = engine.speculator.pacer
    wants_drafts = pacer.wants_drafts

    def sometimes_wants_drafts(batch):
        return wants_drafts(batch) and rng.random() < 0.7

    pacer.wants_drafts = sometimes_wants_drafts


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram": 1, "logprobs": 1},
        {"temperature": 1.2, "top_p": 0.9, "n": 2},
        {"regex": "[a-f ]{3,40}", "temperature": 1.0},
        {"stop": ("e", " o")},
        {"stop_token_ids": tuple(range(0, 640, 6))},
        {"window": 60, "max_tokens": 25},
        {"guidance": 1.5},
    ],
)
def test_stops_penalties_constraints_and_draws_follow_each_nodes_own_path(tiny_model, settings):
    queries = four_queries(**settings)
    expected_answers = answer_all(engine_of(tiny_model), queries)
    for seed, runs_ahead in enumerate([False, False, True]):
        engine = engine_with_random_drafts(tiny_model, expected_answers, seed, step_tokens=32)
        engine.runs_ahead = runs_ahead  # If true, a step is launched before the previous one's tokens are recorded.
        draft_only_in_some_steps(engine, random.Random(seed))
        for answer, expected in zip(answer_all(engine, queries), expected_answers, strict=True):
            assert answer.token_ids == expected.token_ids
            assert answer.text == expected.text
            assert answer.samples == expected.samples
            assert (answer.logprobs or []) == pytest.approx(expected.logprobs or [], abs=1e-4)


def chi_squared_of_second_tokens(model, breaks_rule):
    """Draw many samples, and return the chi-squared statistic of their second tokens against the model's distribution.

    The first token is forced. With top_k=4, four tokens may follow it, and the draft holds the two likeliest of those.
    `breaks_rule` simulates a verifier that wrongly accepts a draft token, to show that the statistic would detect it.
    """
    num_samples = 500
    prompt = [7, 8]
    reference = Reference(model)
    first_token = reference.logits(prompt).argmax().item()
    top = reference.logits([*prompt, first_token]).topk(4)
    candidates = top.indices.tolist()

    def offer_two_likeliest(branch, draft):
        if len(branch.generation.token_ids) == 1:
            for token in candidates[:2]:
                draft.offer(ROOT, token, probability=0.5)

    engine = scripted_engine(model, offer_two_likeliest)
    real_wait = Sampler.wait

    def rigged_wait(sampler):
        drawn = real_wait(sampler)
        generations = [engine.branches.batch.sync(batch_slot) for batch_slot in sampler.batch_slots]
        num_written = np.array([len(generation.token_ids) for generation in generations])
        drawn.tokens[num_written == 0] = first_token
        if breaks_rule:  # Wherever the third candidate was sampled, wrongly accept the first draft token instead.
            drawn.tokens[(num_written == 1) & (drawn.tokens == candidates[2])] = candidates[0]
        return drawn

    query = Query(Settings(max_tokens=4, temperature=1.0, top_k=4, n=num_samples), prompt_token_ids=prompt)
    with mock.patch.object(Sampler, "wait", rigged_wait):
        (answer,) = answer_all(engine, [query])

    second_tokens = [sample["token_ids"][1] for sample in answer.samples]
    counts = torch.tensor([second_tokens.count(token) for token in candidates])
    assert answer.accepted_tokens == counts[:2].sum()
    expected_counts = num_samples * top.values.softmax(0)
    return ((counts - expected_counts) ** 2 / expected_counts).sum()


def test_sampling_keeps_the_targets_distribution(tiny_model):
    assert chi_squared_of_second_tokens(tiny_model, breaks_rule=False) < CHI_SQUARED_LIMIT


def test_a_broken_rule_of_acceptance_would_show_in_the_distribution(tiny_model):
    assert chi_squared_of_second_tokens(tiny_model, breaks_rule=True) > CHI_SQUARED_LIMIT


def test_trimming_keeps_a_tree_with_its_likeliest_path_first():
    draft = Draft(size=4)
    unlikely = draft.offer(ROOT, token=1, probability=0.2)
    likely = draft.offer(ROOT, token=2, probability=0.7)
    draft.offer(unlikely, token=3, probability=0.1)
    draft.offer(likely, token=4, probability=0.2)
    draft.offer(likely, token=5, probability=1.0)
    draft.trim()
    assert [node.token for node in draft.nodes] == [2, 5, 4, 1]
    assert [node.parent for node in draft.nodes] == [ROOT, 0, 0, ROOT]
