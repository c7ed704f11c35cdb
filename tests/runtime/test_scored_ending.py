"""Text scoring in a chat scores the end of the reply. Stored rows of the earlier rule stay where it was right.

Text scoring rates each option by the log-probability of its text. Release 0.3 left out the token that ends the reply,
which favoured an option that is the start of another.
"""

import dataclasses
from pathlib import Path

import pytest

import batchrun
from batchrun.jobs.job import Job
from batchrun.manifests.parser import RecordParser
from batchrun.manifests.record import Source
from tests.runtime.test_scoring import continuation_logprob
from tests.support.engines import Reference
from tests.support.models import tokenizer_of

# In this record, one option starts with the other.
OVERLAPPING = {"question": "the", "choices": ["the rent", "the rent was"], "scoring": "text"}
DISTINCT = OVERLAPPING | {"choices": ["good", "bad"]}


@pytest.fixture(scope="module")
def scores(tiny_model):
    """Our scores for OVERLAPPING, in a chat and in raw text."""
    chat, raw = batchrun.Engine(tiny_model, precision="fp32").run([OVERLAPPING, OVERLAPPING | {"raw": True}])
    return {"chat": chat["scores"], "raw": raw["scores"]}


def reference_scores(model, context, continuations):
    reference = Reference(model)
    encode = tokenizer_of("bytes").encode
    return [continuation_logprob(reference, encode(context), encode(context + text)) for text in continuations]


def test_a_chat_option_is_scored_with_the_templates_end_of_the_reply(scores, tiny_model):
    context = "<|im_start|>user\nQuestion: the<|im_end|>\n<|im_start|>assistant\n"
    expected = reference_scores(tiny_model, context, ["the rent<|im_end|>", "the rent was<|im_end|>"])
    assert scores["chat"] == pytest.approx(expected, abs=1e-3)


def test_a_raw_option_is_scored_without_an_end(scores, tiny_model):
    expected = reference_scores(tiny_model, "Question: the\nAnswer:", [" the rent", " the rent was"])
    assert scores["raw"] == pytest.approx(expected, abs=1e-3)


def scores_ending(record, **reading_options):
    """Return whether the record's request scores the end of the reply."""
    reading = dataclasses.replace(Job(()).reading, **reading_options)
    parser = RecordParser(reading, print, needs_ids=False)
    source = Source("requests", "item", Path())
    line = position = 1
    (request,) = parser.parse(source, line, position, dict(record)).requests
    return request.query.scores_ending


def test_a_new_output_scores_the_ending():
    assert scores_ending(DISTINCT)


def test_an_earlier_output_keeps_its_rule_unless_an_option_starts_another():
    assert not scores_ending(DISTINCT, earlier_defaults=True)
    assert scores_ending(OVERLAPPING, earlier_defaults=True)


def test_under_the_earlier_rules_no_ending_is_scored():
    assert not scores_ending(OVERLAPPING, earlier_defaults=True, earlier_rules=True)
