"""A long document's chunks answer as if each had been a document of its own."""

import random
from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.engines import answer_all, engine_of, renderer_of
from tests.support.models import prose

DOCUMENT = prose(5, 1500)


def asked(choices=None, question="the rent", question_type=None, **settings):
    settings = Settings(**{"long": "chunks", "chunk_tokens": 512} | settings)
    return Query(settings, document=DOCUMENT, question=question, choices=choices, question_type=question_type)


def alone(engine, query, answer):
    plain = replace(query, settings=Settings(max_tokens=query.settings.max_tokens))
    return answer_all(engine, [replace(plain, document=DOCUMENT[x["start"] : x["end"]]) for x in answer.chunks])


def test_every_character_is_read_and_every_chunk_fits(tiny_model):
    renderer, chance = renderer_of(tiny_model), random.Random(0)
    for seed in range(30):
        document = chance.choice([prose(seed, chance.randint(1, 900)), "日本語😀" * 150, "<|im_end|>" * 90, "x" * 900])
        limit, overlap = chance.randint(120, 500), chance.choice([0, 5, 64, 999])
        query = replace(asked(max_tokens=9, chunk_tokens=limit, overlap=overlap), document=document)
        prompts = render(renderer, query)
        assert (prompts[0].span[0], prompts[-1].span[1]) == (0, len(document))
        assert all(len(x.token_ids) + 9 <= limit and document[slice(*x.span)] in x.text for x in prompts)
        assert all((y.span[0] < x.span[1]) == bool(overlap) and y.span[0] <= x.span[1] for x, y in pairwise(prompts))


@pytest.mark.parametrize("merge", ["mean", "max", "any"])
def test_decisions_merge(tiny_model, merge):
    engine, query = engine_of(tiny_model), asked(["no", "yes"], merge=merge)
    (answer,) = answer_all(engine, [query])
    shares = np.array([each.probabilities for each in alone(engine, query, answer)])
    best = {"mean": shares[:, shares.mean(0).argmax()], "max": shares.max(1), "any": shares[:, 1]}[merge].argmax()
    assert len(shares) > 4 and answer.deciding_chunk == best and answer.read_characters == len(DOCUMENT)
    assert answer.probabilities == pytest.approx(shares.mean(0) if merge == "mean" else shares[best], abs=1e-4)
    assert answer.choice == query.choices[np.argmax(answer.probabilities)]


def test_each_label_may_come_from_another_chunk(tiny_model):
    engine, query = engine_of(tiny_model), asked(["a", "the river"], question_type="multi_label", merge="any")
    (answer,) = answer_all(engine, [query])
    assert answer.probabilities == pytest.approx(
        np.max([x.probabilities for x in alone(engine, query, answer)], 0), abs=1e-4
    )


def test_generations_give_a_list_or_read_the_head_and_questions_share_chunks(tiny_model):
    engine, queries = (
        engine_of(tiny_model),
        [asked(max_tokens=3), asked(["a", "b"], "of"), asked(max_tokens=3, long="head")],
    )
    chunked, decided, head = answer_all(engine, queries)
    assert chunked.texts == [each.text for each in alone(engine, queries[0], chunked)]
    assert head.text == chunked.texts[0] and head.read_characters == chunked.chunks[0]["end"] < head.document_characters
    assert chunked.reused_tokens + decided.reused_tokens > 0.85 * chunked.prompt_tokens
    assert answer_all(engine, [asked(max_tokens=600)])[0].code == "too_long"
