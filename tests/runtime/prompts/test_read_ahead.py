"""Tests that a document which another thread tokenises gives the same prompt as one that is tokenised in place."""

import random

import pytest

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from batchrun.runtime.prompts.read_ahead import ReadAhead
from tests.support.engines import renderer_of
from tests.support.models import prose, save_model

ODD_TEXTS = ["", " ", "\n\n", "=" * 300, "日本語" * 40, "<|im_end|>", "</s>", "   the", "12345"]


@pytest.mark.parametrize("tokenizer", ["bytes", "pieces"])
def test_reading_ahead_changes_no_token_and_spares_the_engines_thread(tokenizer, tmp_path):
    folder = save_model(tmp_path, tokenizer=tokenizer)
    renderer = renderer_of(folder)
    reference = renderer_of(folder)
    read_ahead = ReadAhead(renderer.tokenizer)
    tokenised_lengths = []
    tokenize = renderer._splicer.tokenize
    renderer._splicer.tokenize = lambda text: tokenised_lengths.append(len(text)) or tokenize(text)

    rng = random.Random(0)
    num_characters = 0
    for seed in range(60):
        text = rng.choice(ODD_TEXTS) + prose(seed, 260) + rng.choice(ODD_TEXTS)
        fields = rng.choice([{"prompt": text}, {"document": text, "question": "the rent"}])
        query = Query(Settings(max_tokens=1, raw=rng.random() < 0.3), **fields)
        renderer.expect(read_ahead.start(query))
        assert render(renderer, query)[0].token_ids == render(reference, query)[0].token_ids
        num_characters += len(text)
    assert sum(tokenised_lengths) < num_characters / 2
