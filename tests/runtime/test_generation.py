import shutil

import pytest

from batchrun.requests import Settings
from batchrun.runtime.generation import Generation
from batchrun.runtime.prompts.renderer import Prompt
from batchrun.runtime.sampling import Noise
from tests.support.engines import answer_all, ask, engine_of, renderer_of
from tests.support.models import edit_json, prose, tokenizer_of


def feed(renderer, token_ids, stop=(), max_tokens=1000):
    generation = Generation(
        renderer, Settings(max_tokens=max_tokens, stop=stop), Prompt(None, [], 0), Noise(0, "", None)
    )
    for token in token_ids:
        generation.append(token)
        if generation.finish_reason:
            break
    return generation


def test_every_substring_stops_at_the_token_that_completes_it(tiny_model):
    renderer, text = renderer_of(tiny_model), "the river 日本 🙂 was naïve. Zq tenant"
    ids = tokenizer_of("bytes").encode(text)
    for stop in {text[start : start + length] for start in range(len(text)) for length in (1, 2, 5, 11)}:
        generation = feed(renderer, ids, (stop,))
        needed = next(count for count in range(1, len(ids) + 1) if stop in renderer.decode(ids[:count]))
        assert (generation.finish_reason, generation.token_ids) == ("stop", ids[:needed])
        assert generation.text() == text[: text.index(stop)]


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
