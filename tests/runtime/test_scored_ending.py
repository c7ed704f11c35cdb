"""Tests that `scoring: text` in a chat includes the token that ends the reply, such as <|im_end|>.

Text scoring rates each option by the log-probability of its text. Releases up to 0.3 left that token out, so an option
always beat any longer option that started with it. Two flags keep the results that those releases stored valid:

- `earlier_defaults` is set for an output folder that such a release created. Its requests are scored as before, unless
  one option is a prefix of another.
- `earlier_rules` is also set if only such releases wrote to the folder, and the command only reads it. Then all of its
  requests are built as before.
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
    """Return batchrun's scores for OVERLAPPING, in a chat and in raw text."""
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
    """Parse the record with these options for reading manifests, and return whether it scores the end of the reply."""
    default_reading = Job(()).reading  # A job with no manifests and no flags has the default options.
    reading = dataclasses.replace(default_reading, **reading_options)
    parser = RecordParser(reading, print, needs_ids=False)
    source = Source("requests", "item", Path())
    line = position = 1
    (request,) = parser.parse(source, line, position, dict(record)).requests
    return request.query.scores_ending


def test_a_new_output_folder_scores_the_ending():
    assert scores_ending(DISTINCT)


def test_an_old_output_folder_scores_the_ending_only_if_an_option_is_a_prefix_of_another():
    assert not scores_ending(DISTINCT, earlier_defaults=True)
    assert scores_ending(OVERLAPPING, earlier_defaults=True)


def test_under_the_earlier_rules_no_ending_is_scored():
    assert not scores_ending(OVERLAPPING, earlier_defaults=True, earlier_rules=True)
