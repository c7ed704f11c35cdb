"""Tests the decoding settings (penalties, guidance, top-p and so on) against slow reference implementations.

The `slow_*` functions are those references, and handle one row and one token at a time. "Guidance" is classifier-free
guidance: it mixes a row's logits with "unguided" logits, from a sequence that has only the last token of the prompt.
"""

import math
import random
import shutil
from typing import NamedTuple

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
from batchrun.runtime.sampling.batch import Batch
from batchrun.runtime.sampling.generation import Generation
from batchrun.runtime.sampling.sampler import Sampler
from tests.support.engines import Reference, answer_all, ask, engine_of, renderer_of
from tests.support.kernels import CPU, native_kernels

EOS = 2  # The end-of-sequence token of the tiny test models.


class Row(NamedTuple):
    """The inputs that determine one generation's next token."""

    logits: list[float]
    unguided_logits: list[float] | None
    sequence: list[int]  # The prompt's tokens, followed by the generated tokens.
    settings: Settings


def slow_sanitized(score):
    if math.isnan(score):
        return 0
    if math.isinf(score):
        return math.copysign(1e4, score)
    return score


def slow_penalised(scores, sequence, penalty):
    scores = list(scores)
    for token in set(sequence):
        if scores[token] > 0:
            scores[token] /= penalty
        else:
            scores[token] *= penalty
    return scores


def slow_banned(scores, sequence, ngram_size):
    """Ban each token that would repeat an n-gram of the sequence, unless that would leave no token."""
    if not ngram_size:
        return scores
    ngrams = [sequence[start : start + ngram_size] for start in range(len(sequence) - ngram_size + 1)]
    context = sequence[len(sequence) - ngram_size + 1 :]  # The last ngram_size - 1 tokens.
    banned = [-math.inf if [*context, token] in ngrams else score for token, score in enumerate(scores)]
    has_token_left = max(banned) > -math.inf
    return banned if has_token_left else scores


def slow_scores(row):
    """Return a row's logits after guidance, sanitising, the repetition penalty and the n-gram ban."""
    settings = row.settings
    scores = row.logits
    if settings.guidance != 1:
        pairs = zip(row.logits, row.unguided_logits, strict=True)
        scores = [unguided + settings.guidance * (guided - unguided) for guided, unguided in pairs]
    if settings.sanitize_logits:
        scores = [slow_sanitized(score) for score in scores]
    scores = slow_penalised(scores, row.sequence, settings.repetition_penalty)
    return slow_banned(scores, row.sequence, settings.no_repeat_ngram)


def slow_probabilities(scores, settings):
    """Return each token's probability after temperature, min-p, top-k and top-p."""
    vocab_size = len(scores)
    largest = max(scores)
    if not settings.temperature:
        best_token = scores.index(largest)
        return [float(token == best_token) for token in range(vocab_size)]

    weights = [math.exp((score - largest) / settings.temperature) for score in scores]
    weights = [weight if weight >= settings.min_p else 0 for weight in weights]

    top_k = min(settings.top_k or vocab_size, vocab_size)
    kth_largest = sorted(weights, reverse=True)[top_k - 1]
    weights = [weight if weight >= kth_largest else 0 for weight in weights]

    if settings.top_p != 1:
        # Going from likeliest to least likely, keep a token while the tokens before it do not exceed top_p.
        max_weight_before = settings.top_p * sum(weights)
        weight_before = 0
        for token in sorted(range(vocab_size), key=lambda token: -weights[token]):
            is_kept = weight_before <= max_weight_before
            weight_before += weights[token]
            if not is_kept:
                weights[token] = 0

    total = sum(weights)
    return [weight / total for weight in weights]


def random_settings(rng, **fixed):
    """Return random decoding settings. The values in `fixed` override the random ones."""
    choices = {
        "temperature": [0.0, 0.7, 1.3],
        "min_p": [0.0, 0.05, 0.4, 1.0],
        "top_k": [0, 0, 1, 3, 999],
        "top_p": [1.0, 0.37, 0.83],
        "repetition_penalty": [1.0, 1.25, 0.5],
        "no_repeat_ngram": [0, 1, 2, 3],
        "guidance": [1.0, 1.0, 1.5, 0.0],
    }
    chosen = {name: rng.choice(values) for name, values in choices.items()}
    return Settings(**(chosen | fixed))


def random_row(rng, vocab_size):
    """Return a row with many tied logits. Its sequence uses only the first six tokens."""
    settings = random_settings(rng, sanitize_logits=rng.random() < 0.3)
    finite_values = [-2.0, -0.5, 0.0, 1.0, 1.0, 2.5]
    values = list(finite_values)
    if settings.sanitize_logits:
        values += [math.nan, math.inf, -math.inf]
    sequence = rng.choices(range(6), k=rng.choice([1, 4, 40]))
    return Row(
        logits=rng.choices(values, k=vocab_size),
        unguided_logits=rng.choices(finite_values, k=vocab_size),
        sequence=sequence,
        settings=settings,
    )


@pytest.fixture(scope="module")
def renderer(tiny_model):
    return renderer_of(tiny_model)


@pytest.fixture(params=["plain", *supported_variants()])
def kernels(request):
    if request.param == "plain":
        return PlainKernels(CPU, torch.float32)
    return native_kernels(request.param, torch.float32)


def draw(renderer, rows, logits, kernels):
    """Run the real sampler on `logits`, and return its results. Each sequence's first two tokens are its prompt."""
    batch = Batch(len(rows), logits.shape[1], renderer)
    for batch_slot, row in enumerate(rows):
        prompt = Prompt(text=None, token_ids=row.sequence[:2], max_tokens=256)
        generation = Generation(renderer, row.settings, prompt, key=str(batch_slot))
        for token in row.sequence[2:]:
            generation.append(token)
        batch.enter(batch_slot, generation)
    return Sampler(batch, np.arange(len(rows)), logits, kernels).wait()


def record_sampling_weights(kernels):
    """Patch `kernels` to record each tensor of sampling weights (unnormalised probabilities) in the returned list."""
    recorded = []
    sampling_weights = kernels.sampling_weights

    def recording(*args):
        weights = sampling_weights(*args)
        recorded.append(weights)
        return weights

    kernels.sampling_weights = recording
    return recorded


@pytest.mark.parametrize("seed", range(8))
def test_a_mixed_batch_with_ties_and_all_banned_rows(renderer, seed, kernels):
    rng = random.Random(seed)
    vocab_size = 300 if seed % 2 else 6
    rows = [random_row(rng, vocab_size) for _ in range(60)]
    # With a vocabulary of six, such a row has every token banned, because it has already used them all.
    assert any(set(row.sequence) == set(range(6)) and row.settings.no_repeat_ngram == 1 for row in rows)
    # The sampler expects the unguided logits of the guided rows at the end of the tensor.
    unguided_rows = [row.unguided_logits for row in rows if row.settings.guidance != 1]
    logits = torch.tensor([row.logits for row in rows] + unguided_rows)

    recorded_weights = record_sampling_weights(kernels)
    drawn = draw(renderer, rows, logits, kernels)

    weights_of_sampled_rows = iter(torch.cat(recorded_weights))
    for index, row in enumerate(rows):
        expected = slow_probabilities(slow_scores(row), row.settings)
        assert expected[drawn.tokens[index]] > 0
        assert drawn.is_finite[index]
        assert drawn.num_sanitized.get(index, 0) == sum(not math.isfinite(logit) for logit in row.logits)
        if row.settings.temperature:
            weights = next(weights_of_sampled_rows)
            assert (weights / weights.sum()).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("vocab_size", [8, 700])
def test_draws_follow_the_distribution_after_filters_and_penalties(renderer, vocab_size, kernels):
    num_draws = 4000
    row = Row(
        logits=[2.0, 1.0, 1.5, -0.5, 0.3, 2.2, -3.0, 0.9] + [-9.0] * (vocab_size - 8),
        unguided_logits=None,
        sequence=[0, 5, 3, 0],
        settings=Settings(temperature=0.8, top_p=0.9, min_p=0.02, repetition_penalty=1.3, no_repeat_ngram=2),
    )
    drawn = draw(renderer, [row] * num_draws, torch.tensor(row.logits).expand(num_draws, -1), kernels)

    counts = torch.tensor(drawn.tokens).bincount(minlength=vocab_size)
    expected_counts = num_draws * torch.tensor(slow_probabilities(slow_scores(row), row.settings))
    is_possible = expected_counts > 0
    assert is_possible.sum() == 4
    assert counts[~is_possible].sum() == 0
    chi_squared = ((counts - expected_counts) ** 2 / expected_counts)[is_possible].sum()
    assert chi_squared < 16.3  # The critical value for 3 degrees of freedom at p = 0.001.


def assert_filters_are_right(kernels, rows):
    """Check min-p, top-k and top-p on flat, peaked and heavily tied logits. `rows` is the number of rows to test."""
    rng = random.Random(0)
    logits = torch.randn(rows, 5001, generator=torch.Generator().manual_seed(0))
    scales = torch.tensor([0.01, 1, 4, 30]).repeat(rows)[:rows]
    logits *= scales[:, None]
    logits[::3] = logits[::3].round()  # Rounding gives every third row many ties.
    settings_by_row = [random_settings(rng, temperature=1.0, min_p=rng.choice([0.0, 0.0, 0.01])) for _ in logits]

    all_weights = kernels.sampling_weights(logits.to(kernels.device), filters_of(settings_by_row))
    for scores, weights, settings in zip(logits.tolist(), all_weights, settings_by_row, strict=True):
        probabilities = (weights / weights.sum()).cpu()
        np.testing.assert_allclose(probabilities, slow_probabilities(scores, settings), atol=1e-5, rtol=0)


def test_the_filters_on_a_large_vocabulary(kernels):
    assert_filters_are_right(kernels, rows=24)


def assert_random_bits_are_numpys(kernels):
    """Check that the kernels' random numbers are the top 52 bits of those from NumPy's PCG64 generator.

    A "stream" is the state of one generator. Each starts partway through its sequence, and is drawn from twice.
    """
    num_skipped = 5
    count = 1100
    keys = [stream_key(0, str(number), None) for number in range(20)]
    streams = np.stack([seeded(key, num_skipped) for key in keys])
    first_bits = kernels.random_bits(streams, count)
    second_bits = kernels.random_bits(advanced(streams, count), count)

    for key, bits in zip(keys, torch.cat([first_bits, second_bits], 1), strict=True):
        raw = np.random.PCG64(int(key, 16)).random_raw(num_skipped + 2 * count)
        assert bits.tolist() == (raw[num_skipped:] >> (64 - 52)).tolist()


def test_the_random_numbers_are_numpys(kernels):
    assert_random_bits_are_numpys(kernels)


def slow_greedy_generation(reference, prompt, settings):
    """Generate greedily with the transformers model in `reference`, applying `slow_scores` at each step."""

    def logits_after(token_ids):
        if settings.window:
            token_ids = token_ids[-settings.window :]
        return reference.logits(token_ids).tolist()

    generated = []
    while len(generated) < settings.max_tokens and EOS not in generated:
        row = Row(
            logits=logits_after(prompt + generated),
            unguided_logits=logits_after(prompt[-1:] + generated),
            sequence=prompt + generated,
            settings=settings,
        )
        scores = slow_scores(row)
        generated.append(scores.index(max(scores)))
    return generated


@pytest.mark.parametrize(
    ("model_fixture", "options"),
    [
        ("tiny_model", {"step_tokens": 5}),
        ("tiny_model", {"cache_bytes": 16_000}),
        ("hybrid_model", {"cache_bytes": 80_000}),
    ],
)
def test_guidance_windows_and_penalties_mix_in_one_batch(request, model_fixture, options):
    rng = random.Random(0)
    model = request.getfixturevalue(model_fixture)
    all_settings = []
    for _ in range(10):
        window = rng.choice([None, 4, 9])
        all_settings.append(random_settings(rng, temperature=0.0, max_tokens=7, window=window))
    queries = []
    for settings in all_settings:
        ending = rng.choices(range(3, 20), k=3)
        queries.append(Query(settings, prompt_token_ids=[7, 8, 9, *ending]))
    reference = Reference(model)
    expected = [slow_greedy_generation(reference, query.prompt_token_ids, query.settings) for query in queries]

    engine = engine_of(model, **options)
    # An engine that runs ahead launches each step before it has received the previous step's tokens.
    for runs_ahead in (False, True):
        engine.runs_ahead = runs_ahead
        assert [answer.token_ids for answer in answer_all(engine, queries)] == expected


SAMPLED_PROMPT = list(range(10, 50))


@pytest.fixture(scope="module")
def answers_by_sample_count(tiny_model):
    """Run the same query with n=1 and with n=5 samples, and return the two answers by n."""
    engine = engine_of(tiny_model)
    answers = {}
    for count in (1, 5):
        settings = Settings(max_tokens=4, temperature=1.0, top_k=50, n=count, logprobs=2)
        (answers[count],) = answer_all(engine, [Query(settings, prompt_token_ids=SAMPLED_PROMPT)])
    return answers


def test_the_first_of_several_samples_equals_the_answer_with_one_sample(answers_by_sample_count):
    single = answers_by_sample_count[1]
    several = answers_by_sample_count[5]
    assert single.samples is None
    assert several.token_ids == single.token_ids
    assert several.samples[0]["token_ids"] == single.token_ids


def test_samples_differ_and_share_one_prefill(answers_by_sample_count):
    answer = answers_by_sample_count[5]
    assert len({tuple(sample["token_ids"]) for sample in answer.samples}) == 5
    assert answer.generated_tokens == 20
    # Each further sample computes only the prompt's last token.
    assert answer.prompt_tokens - answer.reused_tokens == len(SAMPLED_PROMPT) + 4


def test_samples_carry_their_logprobs(tiny_model, answers_by_sample_count):
    reference = Reference(tiny_model)
    for sample in answers_by_sample_count[5].samples:
        for index, token in enumerate(sample["token_ids"]):
            logprobs = reference.logits(SAMPLED_PROMPT + sample["token_ids"][:index]).log_softmax(0)
            assert sample["logprobs"][index] == pytest.approx(logprobs[token].item(), abs=1e-4)
            top_tokens = [alternative["token_id"] for alternative in sample["top_logprobs"][index]]
            assert top_tokens == logprobs.topk(2).indices.tolist()


@pytest.fixture
def model_with_two_nan_logits(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    weights = load_file(tiny_model / "model.safetensors")
    weights["lm_head.weight"][[5, 6]] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    return tmp_path


def test_sanitised_logits_are_counted(model_with_two_nan_logits):
    (answer,) = answer_all(engine_of(model_with_two_nan_logits), [ask("the", max_tokens=3, sanitize_logits=True)])
    assert answer.generated_tokens == 3
    assert answer.sanitized_logits == 6  # Each of the three steps has two NaN logits.


def test_sanitising_is_opt_in(model_with_two_nan_logits):
    with pytest.raises(JobError, match="not finite"):
        answer_all(engine_of(model_with_two_nan_logits), [ask("the")])


def test_biases_and_penalties_follow_openais_formula(tiny_model):
    prompt = [5, 9, 7]
    plain = Settings(max_tokens=24, ignore_eos=True)
    adjusted = Settings(
        max_tokens=24,
        ignore_eos=True,
        presence_penalty=0.4,
        frequency_penalty=-0.9,
        logit_bias=((9, 4.0), (11, -100.0)),
    )

    reference = Reference(tiny_model)
    expected = []
    for _ in range(adjusted.max_tokens):
        logits = reference.logits(prompt + expected)
        counts = torch.bincount(torch.tensor(expected, dtype=torch.long), minlength=len(logits))
        scores = logits - adjusted.frequency_penalty * counts - adjusted.presence_penalty * (counts > 0)
        for token, bias in adjusted.logit_bias:
            scores[token] += bias
        expected.append(int(scores.argmax()))

    queries = [Query(adjusted, prompt_token_ids=prompt), Query(plain, prompt_token_ids=prompt)]
    adjusted_answer, plain_answer = answer_all(engine_of(tiny_model), queries)
    assert adjusted_answer.token_ids == expected
    assert plain_answer.token_ids != expected
