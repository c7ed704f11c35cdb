"""Tests temperature, top-k and top-p against transformers, and that random draws follow the right distribution.

A "stream" is the state of one generation's random number generator. Its key is a hash of the seed, the request's id,
the question's id and the sample's number.
"""

import random

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchrun.core.settings.table import Settings
from batchrun.runtime.kernels.filters import filtered_weights, filters_of
from batchrun.runtime.kernels.greedy import best_tokens
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.streams import seeded, stream_key
from batchrun.runtime.sampling.draw import numbers_per_token, sample

KERNELS = PlainKernels(torch.device("cpu"), torch.float32)


def transformers_probabilities(logits, settings):
    scores = TemperatureLogitsWarper(settings.temperature)(None, logits[None].double())
    if settings.top_k:
        scores = TopKLogitsWarper(settings.top_k)(None, scores)
    scores = TopPLogitsWarper(settings.top_p)(None, scores)
    return scores[0].softmax(0).float()


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_of_mixed_settings_matches_transformers(seed):
    rng = random.Random(seed)
    logits = 3 * torch.randn(24, 1500, generator=torch.Generator().manual_seed(seed))
    settings_by_row = [
        Settings(
            temperature=rng.choice([0.3, 1.0, 2.5]),
            top_k=rng.choice([0, 1, 20, 5000]),
            top_p=rng.choice([0.01, 0.6, 0.9, 1.0]),
        )
        for _ in logits
    ]
    weights = filtered_weights(logits, filters_of(settings_by_row))
    for row, settings in enumerate(settings_by_row):
        expected = transformers_probabilities(logits[row], settings)
        torch.testing.assert_close(weights[row] / weights[row].sum(), expected, atol=1e-5, rtol=1e-4)


def test_top_p_keeps_only_as_many_tied_tokens_as_it_needs():
    weights = filtered_weights(torch.zeros(1, 10), filters_of([Settings(temperature=1, top_p=0.25)]))
    assert weights[0].tolist() == [1, 1, 1] + [0] * 7


def test_draws_follow_the_distribution():
    num_draws = 8000
    # The sampler splits the vocabulary into blocks of 256. Cover both sides of a boundary, and the padded last block.
    tokens = [3, 4, 255, 256, 699]
    probabilities = torch.tensor([0.4, 0.05, 0.25, 0.2, 0.1])
    logits = torch.full((700,), -1e4)
    logits[tokens] = probabilities.log()
    filters = filters_of([Settings(temperature=1)] * num_draws)
    streams = np.stack([seeded(stream_key(0, str(number), None)) for number in range(num_draws)])

    counts = sample(logits.expand(num_draws, -1), filters, streams, KERNELS).bincount()[tokens]
    assert counts.sum() == num_draws
    expected_counts = num_draws * probabilities
    chi_squared = ((counts - expected_counts) ** 2 / expected_counts).sum()
    assert chi_squared < 18.5  # The critical value for 4 degrees of freedom at p = 0.001.


def first_random_number(seed, request_id, question_id):
    stream = seeded(stream_key(seed, request_id, question_id))
    return KERNELS.random_bits(stream[None], 1).item()


def test_the_same_seed_id_and_question_id_give_the_same_stream():
    assert first_random_number(0, "a", None) == first_random_number(0, "a", None)


def test_another_seed_id_or_question_id_gives_another_stream():
    keys = [(0, "a", None), (1, "a", None), (0, "b", None), (0, "a", "1"), (0, "a1", None)]
    assert len({first_random_number(*key) for key in keys}) == len(keys)


@pytest.mark.parametrize(
    ("key_parts", "expected_tokens"),
    [
        ((0, "a", None), [3902, 765, 1970, 1514, 2483]),
        ((7, "d", "q", 2), [1784, 4805, 1353, 927, 4586]),
    ],
)
def test_a_key_gives_the_tokens_that_it_gave_in_release_0_2(key_parts, expected_tokens):
    vocab_size = 5000
    num_steps = len(expected_tokens)
    # These logits are scattered over [0, 3) without depending on any random number generator.
    logits = (torch.arange(vocab_size) * 0.618 % 3).expand(num_steps, -1)
    filters = filters_of([Settings(temperature=0.9, top_p=0.9)] * num_steps)
    key = stream_key(*key_parts)
    # Row i stands for step i of one generation, so its stream skips the random numbers that the earlier steps use.
    streams = np.stack([seeded(key, step * numbers_per_token(vocab_size)) for step in range(num_steps)])
    assert sample(logits, filters, streams, KERNELS).tolist() == expected_tokens


def test_the_best_token_is_the_first_largest_and_nan_propagates():
    logits = torch.zeros(3, 600)
    logits[0, [300, 599]] = 2
    logits[1, 599] = 1
    logits[2, 400] = torch.nan
    largest_logits, tokens = best_tokens(logits)
    assert tokens[:2].tolist() == [300, 599]
    assert largest_logits[:2].tolist() == [2, 1]
    assert largest_logits[2].isnan()
