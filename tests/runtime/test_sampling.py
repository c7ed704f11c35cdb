import random

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchrun.core.settings.table import Settings
from batchrun.runtime.kernels.filters import filtered_weights, filters_of
from batchrun.runtime.kernels.plain import PlainKernels
from batchrun.runtime.kernels.streams import seeded, stream_key
from batchrun.runtime.sampling.race import best_tokens, numbers_per_token, sample

KERNELS = PlainKernels(torch.device("cpu"), torch.float32)


def stock_distribution(logits, settings):
    scores = TemperatureLogitsWarper(settings.temperature)(None, logits[None].double())
    if settings.top_k:
        scores = TopKLogitsWarper(settings.top_k)(None, scores)
    return TopPLogitsWarper(settings.top_p)(None, scores)[0].softmax(0).float()


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_of_mixed_settings_matches_transformers(seed):
    chance = random.Random(seed)
    logits = 3 * torch.randn(24, 1500, generator=torch.Generator().manual_seed(seed))
    settings = [
        Settings(
            temperature=chance.choice([0.3, 1.0, 2.5]),
            top_k=chance.choice([0, 1, 20, 5000]),
            top_p=chance.choice([0.01, 0.6, 0.9, 1.0]),
        )
        for _ in logits
    ]
    for weights, row, each in zip(filtered_weights(logits, filters_of(settings)), logits, settings, strict=True):
        torch.testing.assert_close(weights / weights.sum(), stock_distribution(row, each), atol=1e-5, rtol=1e-4)


def test_top_p_keeps_only_as_many_tied_tokens_as_it_needs():
    weights = filtered_weights(torch.zeros(1, 10), filters_of([Settings(temperature=1, top_p=0.25)]))
    assert weights[0].tolist() == [1, 1, 1] + [0] * 7


def test_draws_follow_the_distribution():
    tokens, shares, draws = [3, 4, 255, 256, 699], torch.tensor([0.4, 0.05, 0.25, 0.2, 0.1]), 8000
    logits = torch.full((700,), -1e4)
    logits[tokens] = shares.log()
    streams = np.stack([seeded(stream_key(0, str(number), None)) for number in range(draws)])
    counts = sample(
        logits.expand(draws, -1), filters_of([Settings(temperature=1)] * draws), streams, KERNELS
    ).bincount()[tokens]
    assert counts.sum() == draws
    assert ((counts - draws * shares) ** 2 / (draws * shares)).sum() < 18.5  # Chi-squared, 4 degrees, p = 0.001.


def test_a_stream_follows_from_seed_id_and_question_id():
    keys = [(0, "a", None), (1, "a", None), (0, "b", None), (0, "a", "1"), (0, "a1", None), (0, "a", None)]
    firsts = [KERNELS.random_bits(seeded(stream_key(*key))[None], 1).item() for key in keys]
    assert len(set(firsts)) == 5 and firsts[0] == firsts[-1]


def test_a_key_gives_the_tokens_that_it_gave_in_release_0_2():
    logits, filters = (
        (torch.arange(5000) * 0.618 % 3).expand(5, -1),
        filters_of([Settings(temperature=0.9, top_p=0.9)] * 5),
    )
    for key, tokens in [
        ((0, "a", None), [3902, 765, 1970, 1514, 2483]),
        ((7, "d", "q", 2), [1784, 4805, 1353, 927, 4586]),
    ]:
        streams = np.stack([seeded(stream_key(*key), step * numbers_per_token(5000)) for step in range(5)])
        assert sample(logits, filters, streams, KERNELS).tolist() == tokens


def test_the_best_token_is_the_first_largest_and_nan_shows():
    logits = torch.zeros(3, 600)
    logits[0, [300, 599]] = 2
    logits[1, 599] = 1
    logits[2, 400] = torch.nan
    peaks, tokens = best_tokens(logits)
    assert tokens[:2].tolist() == [300, 599] and peaks[:2].tolist() == [2, 1] and peaks[2].isnan()
