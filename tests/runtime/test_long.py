"""Tests the `long` setting, which splits a long document into chunks and merges their answers.

Each chunk must get the same answer as it would as a separate document. A "decision" is a multiple-choice query, and a
prompt's `span` is the range of the document's characters that it contains.
"""

import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
from msgspec.structs import replace

from batchrun.core.requests import Answer, Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.engines import answer_all, engine_of, renderer_of
from tests.support.models import prose

DOCUMENT = prose(5, 1500)


def long_query(choices=None, question="the rent", question_type=None, **settings):
    """Return a query about DOCUMENT, which is read in chunks unless the settings say otherwise."""
    defaults = {"long": "chunks", "chunk_tokens": 512}
    chunked = Settings(**(defaults | settings))
    return Query(chunked, document=DOCUMENT, question=question, choices=choices, question_type=question_type)


def answers_to_each_chunk(engine, query, answer):
    """Run the query again on each chunk that `answer` lists, with that chunk as the whole document."""
    plain_query = replace(query, settings=Settings(max_tokens=query.settings.max_tokens))
    chunk_texts = [DOCUMENT[chunk["start"] : chunk["end"]] for chunk in answer.chunks]
    return answer_all(engine, [replace(plain_query, document=text) for text in chunk_texts])


class ChunkedQuery(NamedTuple):
    """A query about a long document, and the prompts of its chunks."""

    query: Query
    prompts: list


@pytest.fixture(scope="module")
def chunked_queries(tiny_model):
    """Split several sorts of documents into chunks, with random chunk sizes and overlaps."""
    renderer = renderer_of(tiny_model)
    rng = random.Random(0)
    chunked_queries = []
    for seed in range(30):
        documents = [prose(seed, rng.randint(1, 900)), "日本語😀" * 150, "<|im_end|>" * 90, "x" * 900]
        document = rng.choice(documents)
        chunk_tokens = rng.randint(120, 500)
        overlap = rng.choice([0, 5, 64, 999])
        query = replace(long_query(max_tokens=9, chunk_tokens=chunk_tokens, overlap=overlap), document=document)
        chunked_queries.append(ChunkedQuery(query, render(renderer, query)))
    return chunked_queries


def test_every_character_is_in_some_chunk(chunked_queries):
    for query, prompts in chunked_queries:
        spans = [prompt.span for prompt in prompts]
        assert spans[0].start == 0
        assert spans[-1].end == len(query.document)
        for span, next_span in pairwise(spans):
            assert next_span.start <= span.end


def test_a_prompt_holds_the_text_of_its_span(chunked_queries):
    for query, prompts in chunked_queries:
        for prompt in prompts:
            assert query.document[prompt.span.start : prompt.span.end] in prompt.text


def test_every_chunk_fits_with_its_reply(chunked_queries):
    for query, prompts in chunked_queries:
        for prompt in prompts:
            assert len(prompt.token_ids) + query.settings.max_tokens <= query.settings.chunk_tokens


def test_neighbouring_chunks_overlap_only_if_asked_to(chunked_queries):
    for query, prompts in chunked_queries:
        for prompt, next_prompt in pairwise(prompts):
            overlaps = next_prompt.span.start < prompt.span.end
            assert overlaps == (query.settings.overlap > 0)


@pytest.mark.parametrize("merge", ["mean", "max", "any"])
def test_the_decisions_of_chunks_are_merged(tiny_model, merge):
    engine = engine_of(tiny_model)
    query = long_query(["no", "yes"], merge=merge)
    (answer,) = answer_all(engine, [query])

    by_chunk = np.array([chunk.probabilities for chunk in answers_to_each_chunk(engine, query, answer)])
    best_on_average = by_chunk.mean(0).argmax()
    # The deciding chunk is the one with the highest probability of the overall winner ("mean"), of its own top
    # option ("max"), or of "yes" ("any"). The rows of `by_chunk` are chunks, and its columns are "no" and "yes".
    chunk_scores = {"mean": by_chunk[:, best_on_average], "max": by_chunk.max(1), "any": by_chunk[:, 1]}
    deciding_chunk = chunk_scores[merge].argmax()
    expected = by_chunk.mean(0) if merge == "mean" else by_chunk[deciding_chunk]

    assert len(by_chunk) > 4
    assert answer.deciding_chunk == deciding_chunk
    assert answer.read_characters == len(DOCUMENT)
    assert answer.probabilities == pytest.approx(expected, abs=1e-4)
    assert answer.choice == query.choices[np.argmax(answer.probabilities)]


def test_each_label_may_come_from_another_chunk(tiny_model):
    engine = engine_of(tiny_model)
    query = long_query(["a", "the river"], question_type="multi_label", merge="any")
    (answer,) = answer_all(engine, [query])
    by_chunk = np.array([chunk.probabilities for chunk in answers_to_each_chunk(engine, query, answer)])
    assert answer.probabilities == pytest.approx(by_chunk.max(0), abs=1e-4)


CHUNKED_GENERATION = long_query(max_tokens=3)


class Answers(NamedTuple):
    generation: Answer
    decision: Answer
    generation_from_head: Answer  # With long="head", which reads only the first chunk.


@pytest.fixture(scope="module")
def engine(tiny_model):
    return engine_of(tiny_model)


@pytest.fixture(scope="module")
def answers(engine):
    """Run three queries about DOCUMENT in one batch, and return their answers."""
    queries = [CHUNKED_GENERATION, long_query(["a", "b"], question="of"), long_query(max_tokens=3, long="head")]
    return Answers(*answer_all(engine, queries))


def test_a_generation_has_a_text_for_each_chunk(engine, answers):
    chunk_answers = answers_to_each_chunk(engine, CHUNKED_GENERATION, answers.generation)
    assert answers.generation.texts == [answer.text for answer in chunk_answers]


def test_long_head_reads_only_the_first_chunk(answers):
    from_head = answers.generation_from_head
    assert from_head.text == answers.generation.texts[0]
    assert from_head.read_characters == answers.generation.chunks[0]["end"]
    assert from_head.read_characters < from_head.document_characters


def test_questions_about_one_document_share_its_chunks(answers):
    reused_tokens = answers.generation.reused_tokens + answers.decision.reused_tokens
    assert reused_tokens > 0.85 * answers.generation.prompt_tokens


def test_a_reply_that_leaves_no_room_for_a_chunk_is_an_error(engine):
    (error,) = answer_all(engine, [long_query(max_tokens=600)])
    assert error.code == "too_long"
