"""Tests when a generation ends (at a stop string, an EOS token or its length limit), and what its final text is."""

import shutil

import numpy as np
import pytest

from batchrun.core.settings.table import Settings
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.batch import Batch
from batchrun.runtime.sampling.generation import Generation
from tests.support.engines import answer_all, ask, engine_of, renderer_of
from tests.support.models import edit_json, prose, save_model, tokenizer_of

# The tiny test model's end-of-sequence token and vocabulary size.
EOS = 2
NUM_LOGITS = 640


@pytest.fixture(scope="module")
def renderer(tiny_model):
    return renderer_of(tiny_model)


def feed(renderer, token_ids, stop=(), max_tokens=1000):
    """Append the tokens to a new generation until it ends, as the engine does through a `Batch`, and return it."""
    settings = Settings(max_tokens=max_tokens, stop=stop)
    prompt = Prompt(text=None, token_ids=[], max_tokens=max_tokens)
    generation = Generation(renderer, settings, prompt, key="0")
    batch = Batch(1, NUM_LOGITS, renderer)
    batch.enter(0, generation)
    for token in token_ids:
        if batch.is_writing[0]:
            batch.append(np.array([0]), np.array([token]))
    batch.leave(0)
    return generation


@pytest.mark.parametrize(
    # "bytes" is a byte-level tokenizer like GPT-2's. "pieces" is like Llama 2's SentencePiece tokenizer.
    ("tokenizer", "text"),
    [("bytes", "the river 日本 🙂 was naïve. Zq tenant"), ("pieces", "the river was naïve. Zq tenant")],
)
def test_every_substring_stops_at_the_token_that_completes_it(tokenizer, text, tmp_path):
    renderer = renderer_of(save_model(tmp_path, tokenizer=tokenizer))
    token_ids = tokenizer_of(tokenizer).encode(text, add_special_tokens=False)
    substrings = {text[start : start + length] for start in range(len(text)) for length in (1, 2, 5, 11)}
    text_by_num_tokens = {count: renderer.decode(token_ids[:count]) for count in range(1, len(token_ids) + 1)}
    for stop in substrings:
        generation = feed(renderer, token_ids, stop=(stop,))
        num_needed = next(count for count, decoded in text_by_num_tokens.items() if stop in decoded)
        assert generation.finish_reason == "stop"
        assert generation.token_ids == token_ids[:num_needed]
        assert generation.text() == text[: text.index(stop)]


def test_a_long_generation_keeps_every_token_and_ends_at_its_limit(renderer):
    token_ids = [10 + number % 600 for number in range(900)]  # These ids avoid EOS and fit the vocabulary.
    generation = feed(renderer, token_ids, max_tokens=800)
    assert generation.finish_reason == "length"
    assert generation.token_ids == token_ids[:800]


def test_the_text_is_cut_at_the_earliest_of_several_stop_strings(renderer):
    token_ids = tokenizer_of("bytes").encode("the agreement shall")
    assert feed(renderer, token_ids, stop=("ment", "gree")).text() == "the a"


def test_eos_stays_in_the_ids_and_wins_over_length(renderer):
    token_ids = [*tokenizer_of("bytes").encode("the rent"), EOS]
    generation = feed(renderer, token_ids, max_tokens=len(token_ids))
    assert generation.finish_reason == "eos"
    assert generation.token_ids == token_ids
    assert generation.text() == "the rent"


def test_a_limit_before_the_eos_ends_it_by_length(renderer):
    token_ids = [*tokenizer_of("bytes").encode("the rent"), EOS]
    assert feed(renderer, token_ids, max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize("file_name", ["config.json", "generation_config.json"])
def test_every_eos_id_of_the_model_ends_a_generation(tiny_model, tmp_path, file_name):
    query = ask(prose(1, 9), max_tokens=6)
    (original_answer,) = answer_all(engine_of(tiny_model), [query])
    second_eos = original_answer.token_ids[3]
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / file_name, eos_token_id=[EOS, second_eos])

    (answer,) = answer_all(engine_of(tmp_path), [query])
    assert answer.finish_reason == "eos"
    assert answer.token_ids == original_answer.token_ids[: original_answer.token_ids.index(second_eos) + 1]
