"""The tree verifier, with drafters that know the answer and so can force every outcome."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.sampling.sampler import Sampler
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft
from batchrun.runtime.speculation.pacing import Pacer
from tests.support.engines import Stock, answer_all, engine_of
from tests.support.models import prose, save_model


def scripted(model, script, **options):
    """`script(branch, draft)` offers the nodes."""
    engine = engine_of(model, speculate="ngram", draft_tokens=12, **options)
    engine.speculator.drafter.fill = lambda drafts: [script(*each) for each in drafts.items()]
    return engine


def random_tree(chance, draft, truth):
    """Nodes that continue the true tokens, among wrong ones."""
    places = [(ROOT, 0)]  # Each with how many true tokens lead to it, or None.
    for _ in range(chance.randint(0, 15)):
        parent, depth = chance.choice(places[-3:] + [each for each in places if each[1] is not None][-1:])
        is_true = depth is not None and depth < len(truth) and chance.random() < 0.5
        token = truth[depth] if is_true else chance.randrange(600)
        if draft.child(parent, token) is None:
            places.append((draft.offer(parent, token, chance.random()), depth + 1 if is_true else None))


def queries_of(**settings):
    document = prose(0, 30)
    return [Query(Settings(**{"max_tokens": 14} | settings), document=document, question=prose(n, 3)) for n in range(4)]


def guessing(model, expected, seed=0, **options):
    chance = random.Random(seed)

    def script(branch, draft):
        random_tree(chance, draft, expected[branch.task.ticket].token_ids[len(branch.generation.token_ids) :])

    return scripted(model, script, **options)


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
    model, queries = save_model(tmp_path, **shape), queries_of()
    stock, expected = Stock(model), answer_all(engine_of(model), queries)
    engine, checked = guessing(model, expected, **options), []
    forward = engine.network.forward

    def checking(step, cache):
        rows = forward(step, cache)
        runs = dict(zip(step.spans[:, 1] - 1, step.runs, strict=True))
        for lane in step.lanes:
            engine.scheduler.lanes.sync(engine.scheduler.lanes.sequences[lane])
        for row, logits in zip(step.logit_rows, engine.network.logits(rows) if len(rows) else [], strict=True):
            lineage = list(runs[row].lineage())[::-1]
            path = [token for run in lineage for token in run.tokens]
            torch.testing.assert_close(logits, stock.logits(path), atol=1e-3, rtol=0)
            if "family" not in shape:
                keys = stock.model(torch.tensor([path])).past_key_values.layers[-1].keys[0]
                slots = runs[row].slots_before(len(path))
                torch.testing.assert_close(cache.layers[-1][0][0][:, slots], keys, atol=1e-3, rtol=0)
            checked.append(row)
        return rows

    engine.network.forward = checking
    answers = answer_all(engine, queries)
    assert [each.token_ids for each in answers] == [each.token_ids for each in expected]
    assert (
        0 < sum(each.accepted_tokens for each in answers) < sum(each.drafted_tokens for each in answers) < len(checked)
    )


@pytest.mark.parametrize(("right", "passes", "accepted"), [(4, 4, 9), (2, 5, 8), (0, 13, 0)])
def test_full_acceptance_partial_acceptance_and_rejection(tiny_model, right, passes, accepted):
    (query, *_), plain = queries_of(max_tokens=13), engine_of(tiny_model)
    (expected,) = answer_all(plain, [query])

    def script(branch, draft):
        parent = ROOT
        for ahead, token in enumerate(expected.token_ids[len(branch.generation.token_ids) :][:4]):
            parent = draft.offer(parent, token + (ahead >= right), 1.0)

    (answer,) = answer_all(scripted(tiny_model, script), [query])
    assert (answer.token_ids, answer.forward_passes, answer.accepted_tokens) == (expected.token_ids, passes, accepted)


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
    queries = queries_of(**settings)
    expected = answer_all(engine_of(tiny_model), queries)
    for seed in range(3):
        engine = guessing(tiny_model, expected, seed, step_tokens=32)
        engine.runs_ahead = seed == 2
        wants, chance = engine.speculator.pacer.wants_drafts, random.Random(seed)
        engine.speculator.pacer.wants_drafts = lambda batch, wants=wants, chance=chance: (
            wants(batch) and chance.random() < 0.7
        )
        for answer, reference in zip(answer_all(engine, queries), expected, strict=True):
            assert (answer.token_ids, answer.text, answer.samples) == (
                reference.token_ids,
                reference.text,
                reference.samples,
            )
            assert (answer.logprobs or []) == pytest.approx(reference.logprobs or [], abs=1e-4)


def chi_squared_of_second_tokens(model, break_rule):
    """The first token is forced, and the draft holds the two likeliest of the four that may follow it."""
    stock, count = Stock(model), 500
    first = stock.logits([7, 8]).argmax().item()
    top = stock.logits([7, 8, first]).topk(4)

    def script(branch, draft):
        for token in top.indices[:2].tolist() if len(branch.generation.token_ids) == 1 else ():
            draft.offer(ROOT, token, 0.5)

    def forced(draws):
        drawn, batch = wait(draws), engine.branches.batch
        written = np.array([len(batch.sync(lane).token_ids) for lane in draws.lanes])
        drawn.tokens[written == 0] = first
        if break_rule:  # Accepts a draft for being plausible.
            drawn.tokens[(written == 1) & (drawn.tokens == top.indices[2].item())] = top.indices[0].item()
        return drawn

    query, wait = (
        Query(Settings(max_tokens=4, temperature=1.0, top_k=4, n=count), prompt_token_ids=[7, 8]),
        Sampler.wait,
    )
    engine = scripted(model, script)
    with mock.patch.object(Sampler, "wait", forced):
        (answer,) = answer_all(engine, [query])
    counts = torch.tensor([each["token_ids"][1] for each in answer.samples]).bincount(minlength=640)[top.indices]
    assert answer.accepted_tokens == counts[:2].sum()
    return ((counts - count * top.values.softmax(0)) ** 2 / (count * top.values.softmax(0))).sum()


def test_sampling_keeps_the_targets_distribution_and_a_broken_rule_would_show(tiny_model):
    # Chi-squared with 3 degrees, at p = 0.001.
    assert chi_squared_of_second_tokens(tiny_model, False) < 16.3 < chi_squared_of_second_tokens(tiny_model, True)


def paced(batch, acceptance, drafter_seconds, steps=600):
    """On a made-up machine. Returns the tokens per second against plain steps, and the last draft's size."""
    pacer = Pacer(24, is_fixed=False)
    chance, tokens, seconds, size = random.Random(0), 0, 0.0, 0
    pacer.note_prefill(1000, 0.5)
    for _ in range(steps):
        gained, size, is_drafting = batch, 0, pacer.wants_drafts(batch)
        for draft in (pacer.new_draft(batch, 99) for _ in range(batch * is_drafting)):
            parent, accepted = ROOT, []
            while parent is not None and len(draft.nodes) < draft.size:
                parent = draft.offer(parent, 0, 0.8)
            while len(accepted) < len(draft.nodes) and chance.random() < acceptance:
                accepted.append(len(accepted))
            pacer.note_verdict(draft, accepted)
            gained, size = gained + len(accepted), size + len(draft.nodes)
        cost = 0.012 + 0.0005 * (batch + size)
        pacer.note_step(batch, batch + size, cost)
        if is_drafting:
            pacer.note_gain(batch, gained, cost := cost + drafter_seconds, drafter_seconds)
        tokens, seconds = tokens + gained, seconds + cost
    return tokens / seconds / (batch / (0.012 + 0.0005 * batch)), size / batch


def test_the_draft_size_follows_acceptance_and_cost():
    (good, large), (fair, small), (poor, _) = (paced(2, acceptance, 0.0001) for acceptance in (0.95, 0.5, 0.02))
    assert good > 4 and fair > 1.4 and poor > 0.97 and large > 3 * small > 0
    assert paced(200, 0.95, 0.0001) == (pytest.approx(1), 0)
    assert paced(2, 0.5, drafter_seconds=0.03)[0] > 0.98


def test_a_cheap_drafter_works_in_a_fuller_batch_than_a_dear_one_and_neither_loses_much():
    assert paced(12, 0.95, drafter_seconds=0)[0] > 1.7
    assert paced(12, 0.02, drafter_seconds=0)[0] > 0.98
    assert paced(12, 0.95, drafter_seconds=0.001)[0] > 1.7
    assert 0.98 < paced(12, 0.95, drafter_seconds=0.05)[0] < 1.05
    assert paced(200, 0.95, drafter_seconds=0) == (pytest.approx(1), 0)


def test_trimming_keeps_a_tree_with_its_likeliest_path_first():
    draft = Draft(4)
    for parent, token, claim in [(ROOT, 1, 0.2), (ROOT, 2, 0.7), (0, 3, 0.1), (1, 4, 0.2), (1, 5, 1.0)]:
        draft.offer(parent, token, claim)
    draft.trim()
    assert [node[:2] for node in draft.nodes] == [(2, ROOT), (5, 0), (4, 0), (1, ROOT)]
