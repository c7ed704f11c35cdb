"""The decoding controls, against a slow version that takes one row at a time, a step at a time."""

import math
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from batchrun.core.errors import JobError
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kernels.filters import filters_of
from batchrun.runtime.kernels.native import supported_variants
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.streams import advanced, seeded, stream_key
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling import sampler as drawing
from batchrun.runtime.sampling.batch import Batch
from batchrun.runtime.sampling.generation import Generation
from tests.support.engines import Stock, answer_all, ask, engine_of, renderer_of
from tests.support.kernels import CPU, native_kernels


def slow_scores(logits, unguided, sequence, settings):
    if settings.guidance != 1:
        logits = [u + settings.guidance * (c - u) for c, u in zip(logits, unguided, strict=True)]
    if settings.sanitize_logits:
        logits = [0 if math.isnan(x) else math.copysign(1e4, x) if math.isinf(x) else x for x in logits]
    penalty, size = settings.repetition_penalty, settings.no_repeat_ngram
    logits = [x if token not in sequence else x / penalty if x > 0 else x * penalty for token, x in enumerate(logits)]
    grams = [sequence[at : at + size] for at in range(len(sequence) - size + 1)] if size else []
    ending = sequence[len(sequence) - size + 1 :]
    banned = [-math.inf if [*ending, token] in grams else x for token, x in enumerate(logits)]
    return banned if max(banned) > -math.inf else logits


def slow_distribution(scores, settings):
    if not settings.temperature:
        return [float(token == scores.index(max(scores))) for token in range(len(scores))]
    peak = max(scores)
    shares = [math.exp((x - peak) / settings.temperature) for x in scores]
    shares = [x if x >= settings.min_p else 0 for x in shares]
    least = sorted(shares, reverse=True)[min(settings.top_k or len(shares), len(shares)) - 1]
    shares, before = [x if x >= least else 0 for x in shares], 0
    total = sum(shares)
    for token in sorted(range(len(shares)), key=lambda token: -shares[token]):
        before, shares[token] = (
            before + shares[token],
            shares[token] * (before <= settings.top_p * total or settings.top_p == 1),
        )
    total = sum(shares)
    return [x / total for x in shares]


def random_settings(chance, **fixed):
    options = {
        "temperature": [0.0, 0.7, 1.3],
        "min_p": [0.0, 0.05, 0.4, 1.0],
        "top_k": [0, 0, 1, 3, 999],
        "top_p": [1.0, 0.37, 0.83],
        "repetition_penalty": [1.0, 1.25, 0.5],
        "no_repeat_ngram": [0, 1, 2, 3],
        "guidance": [1.0, 1.0, 1.5, 0.0],
    }
    return Settings(**{name: chance.choice(values) for name, values in options.items()} | fixed)


@pytest.fixture(scope="module")
def renderer(tiny_model):
    return renderer_of(tiny_model)


def draws_of(renderer, cases, logits, kernels):
    """Each case is a sequence so far, and its settings."""
    batch = Batch(len(cases), logits.shape[1], renderer)
    for lane, (sequence, settings) in enumerate(cases):
        generation = Generation(renderer, settings, Prompt(None, sequence[:2], 256), str(lane))
        for token in sequence[2:]:
            generation.append(token)
        batch.enter(lane, generation)
    return drawing.Sampler(batch, np.arange(len(cases)), logits, kernels).wait()


@pytest.fixture(params=["plain", *supported_variants()])
def kernels(request):
    is_plain = request.param == "plain"
    return PlainKernels(CPU, torch.float32) if is_plain else native_kernels(request.param, torch.float32)


@pytest.mark.parametrize("seed", range(8))
def test_a_mixed_batch_with_ties_and_all_banned_rows(renderer, seed, kernels):
    def recorded(*given):
        weights.append(weigh(*given))
        return weights[-1]

    weigh, kernels.sampling_weights = kernels.sampling_weights, recorded
    chance, size, weights = random.Random(seed), [6, 300][seed % 2], []
    cases = []
    for _ in range(60):
        settings = random_settings(chance, sanitize_logits=chance.random() < 0.3)
        values = [-2.0, -0.5, 0.0, 1.0, 1.0, 2.5] + [math.nan, math.inf, -math.inf] * settings.sanitize_logits
        sequence = chance.choices(range(6), k=chance.choice([1, 4, 40]))
        cases.append((chance.choices(values, k=size), chance.choices(values[:6], k=size), sequence, settings))
    logits = torch.tensor([case[0] for case in cases] + [case[1] for case in cases if case[3].guidance != 1])
    drawn = draws_of(renderer, [case[2:] for case in cases], logits, kernels)
    sampled = iter(torch.cat(weights))
    for at, case in enumerate(cases):
        expected = slow_distribution(slow_scores(*case), case[3])
        assert expected[drawn.tokens[at]] > 0 and drawn.is_finite[at]
        assert drawn.num_sanitized.get(at, 0) == sum(not math.isfinite(x) for x in case[0])
        if case[3].temperature:
            row = next(sampled)
            assert (row / row.sum()).tolist() == pytest.approx(expected, abs=1e-5)
    assert any(set(case[2]) == set(range(6)) and case[3].no_repeat_ngram == 1 for case in cases)


@pytest.mark.parametrize("size", [8, 700])
def test_draws_follow_the_distribution_that_the_controls_leave(renderer, size, kernels):
    settings = Settings(temperature=0.8, top_p=0.9, min_p=0.02, repetition_penalty=1.3, no_repeat_ngram=2)
    logits, sequence, count = [2.0, 1.0, 1.5, -0.5, 0.3, 2.2, -3.0, 0.9] + [-9.0] * (size - 8), [0, 5, 3, 0], 4000
    drawn = draws_of(renderer, [(sequence, settings)] * count, torch.tensor(logits).expand(count, -1), kernels)
    counts = torch.tensor(drawn.tokens).bincount(minlength=size)
    expected = count * torch.tensor(slow_distribution(slow_scores(logits, None, sequence, settings), settings))
    assert (expected > 0).sum() == 4 and counts[expected == 0].sum() == 0
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < 16.3  # Chi-squared, 3 degrees, p = 0.001.


def assert_filters_are_right(kernels, rows):
    """On flat and on peaked rows, and on some with many ties."""
    chance, logits = random.Random(0), torch.randn(rows, 5001, generator=torch.Generator().manual_seed(0))
    logits *= torch.tensor([0.01, 1, 4, 30]).repeat(rows)[:rows, None]
    logits[::3] = logits[::3].round()
    settings = [random_settings(chance, temperature=1.0, min_p=chance.choice([0.0, 0.0, 0.01])) for _ in logits]
    found = kernels.sampling_weights(logits.to(kernels.device), filters_of(settings))
    for row, weights, each in zip(logits.tolist(), found, settings, strict=True):
        np.testing.assert_allclose((weights / weights.sum()).cpu(), slow_distribution(row, each), atol=1e-5, rtol=0)


def test_the_filters_on_a_large_vocabulary(kernels):
    assert_filters_are_right(kernels, 24)


def assert_random_bits_are_numpys(kernels):
    keys = [stream_key(0, str(number), None) for number in range(20)]
    streams = np.stack([seeded(key, 5) for key in keys])
    found = torch.cat([kernels.random_bits(each, 1100) for each in (streams, advanced(streams, 1100))], 1)
    assert found.tolist() == [(np.random.PCG64(int(key, 16)).random_raw(2205)[5:] >> 12).tolist() for key in keys]


def test_the_random_numbers_are_numpys(kernels):
    assert_random_bits_are_numpys(kernels)


def slow_generation(stock, prompt, settings):
    written = []
    while len(written) < settings.max_tokens and written[-1:] != [2]:
        streams = [
            stock.logits((each + written)[-(settings.window or 999) :]).tolist() for each in (prompt, prompt[-1:])
        ]
        scores = slow_scores(*streams, prompt + written, settings)
        written.append(scores.index(max(scores)))
    return written


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny_model", {"step_tokens": 5}),
        ("tiny_model", {"cache_bytes": 16_000}),
        ("hybrid_model", {"cache_bytes": 80_000}),
    ],
)
def test_guidance_windows_and_penalties_mix_in_one_batch(request, model, options):
    chance, model = random.Random(0), request.getfixturevalue(model)
    settings = [
        random_settings(chance, temperature=0.0, max_tokens=7, window=chance.choice([None, 4, 9])) for _ in range(10)
    ]
    queries = [Query(each, prompt_token_ids=[7, 8, 9, *chance.choices(range(3, 20), k=3)]) for each in settings]
    stock, engine = Stock(model), engine_of(model, **options)
    expected = [slow_generation(stock, query.prompt_token_ids, query.settings) for query in queries]
    for engine.runs_ahead in (False, True):
        assert [answer.token_ids for answer in answer_all(engine, queries)] == expected


def test_samples_share_one_prefill_and_carry_their_logprobs(tiny_model):
    prompt, stock, engine = list(range(10, 50)), Stock(tiny_model), engine_of(tiny_model)
    one, many = (
        answer_all(
            engine, [Query(Settings(max_tokens=4, temperature=1.0, top_k=50, n=n, logprobs=2), prompt_token_ids=prompt)]
        )[0]
        for n in (1, 5)
    )
    assert many.token_ids == one.token_ids == many.samples[0]["token_ids"] and one.samples is None
    assert len({tuple(each["token_ids"]) for each in many.samples}) == 5 and many.generated_tokens == 20
    assert many.prompt_tokens - many.reused_tokens == 40 + 4
    for sample in many.samples:
        for at, token in enumerate(sample["token_ids"]):
            logprobs = stock.logits(prompt + sample["token_ids"][:at]).log_softmax(0)
            assert sample["logprobs"][at] == pytest.approx(logprobs[token].item(), abs=1e-4)
            assert [each["token_id"] for each in sample["top_logprobs"][at]] == logprobs.topk(2).indices.tolist()


def test_sanitising_is_opt_in_and_counted(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    weights = load_file(tiny_model / "model.safetensors")
    weights["lm_head.weight"][[5, 6]] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    (lenient,) = answer_all(engine_of(tmp_path), [ask("the", max_tokens=3, sanitize_logits=True)])
    assert (lenient.sanitized_logits, lenient.generated_tokens) == (6, 3)
    with pytest.raises(JobError, match="not finite"):
        answer_all(engine_of(tmp_path), [ask("the")])


def test_biases_and_penalties_are_as_openai_states_them(tiny_model):
    settings = {"presence_penalty": 0.4, "frequency_penalty": -0.9, "logit_bias": ((9, 4.0), (11, -100.0))}
    engine, stock, prompt, written = engine_of(tiny_model), Stock(tiny_model), [5, 9, 7], []
    for _ in range(24):
        logits = stock.logits(prompt + written)
        counts = torch.bincount(torch.tensor(written, dtype=torch.long), minlength=len(logits))
        logits = (
            logits + 0.9 * counts - 0.4 * (counts > 0) + torch.eye(len(logits))[[9, 11]].T @ torch.tensor([4, -100.0])
        )
        written.append(int(logits.argmax()))
    queries = [Query(Settings(max_tokens=24, ignore_eos=True, **x), prompt_token_ids=prompt) for x in (settings, {})]
    changed, plain = answer_all(engine, queries)
    assert changed.token_ids == written != plain.token_ids
