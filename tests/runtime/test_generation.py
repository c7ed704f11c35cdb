import shutil

import numpy as np
import pytest

from batchrun.core.settings.table import Settings
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling.batch import Batch
from batchrun.runtime.sampling.generation import Generation
from tests.support.engines import answer_all, ask, engine_of, renderer_of
from tests.support.models import edit_json, prose, save_model, tokenizer_of


def feed(renderer, token_ids, stop=(), max_tokens=1000):
    generation = Generation(renderer, Settings(max_tokens=max_tokens, stop=stop), Prompt(None, [], max_tokens), "0")
    batch, lanes = Batch(1, 640, renderer), np.array([0])
    batch.enter(0, generation)
    for token in token_ids:
        if batch.is_writing[0]:
            batch.append(lanes, np.array([token]))
    batch.leave(0)
    return generation


@pytest.mark.parametrize(
    ("kind", "text"),
    [("bytes", "the river 日本 🙂 was naïve. Zq tenant"), ("pieces", "the river was naïve. Zq tenant")],
)
def test_every_substring_stops_at_the_token_that_completes_it(kind, text, tmp_path):
    renderer = renderer_of(save_model(tmp_path, tokenizer=kind))
    ids = tokenizer_of(kind).encode(text, add_special_tokens=False)
    for stop in {text[start : start + length] for start in range(len(text)) for length in (1, 2, 5, 11)}:
        generation = feed(renderer, ids, (stop,))
        needed = next(count for count in range(1, len(ids) + 1) if stop in renderer.decode(ids[:count]))
        assert (generation.finish_reason, generation.token_ids) == ("stop", ids[:needed])
        assert generation.text() == text[: text.index(stop)]


def test_a_long_generation_keeps_every_token_and_ends_at_its_limit(tiny_model):
    ids = [10 + number % 600 for number in range(900)]
    generation = feed(renderer_of(tiny_model), ids, max_tokens=800)
    assert (generation.finish_reason, generation.token_ids) == ("length", ids[:800])


def test_the_earliest_of_several_stops_cuts(tiny_model):
    ids = tokenizer_of("bytes").encode("the agreement shall")
    assert feed(renderer_of(tiny_model), ids, ("ment", "gree")).text() == "the a"


def test_eos_stays_in_the_ids_and_wins_over_length(tiny_model):
    ids = [*tokenizer_of("bytes").encode("the rent"), 2]
    generation = feed(renderer_of(tiny_model), ids, max_tokens=len(ids))
    assert (generation.finish_reason, generation.token_ids, generation.text()) == ("eos", ids, "the rent")
    assert feed(renderer_of(tiny_model), ids, max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize("file_name", ["config.json", "generation_config.json"])
def test_every_eos_id_of_the_model_ends_a_generation(tiny_model, tmp_path, file_name):
    query = ask(prose(1, 9), max_tokens=6)
    free = answer_all(engine_of(tiny_model), [query])[0].token_ids
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / file_name, eos_token_id=[2, free[3]])
    answer = answer_all(engine_of(tmp_path), [query])[0]
    assert (answer.finish_reason, answer.token_ids) == ("eos", free[: free.index(free[3]) + 1])
