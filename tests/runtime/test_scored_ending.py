"""Text scoring in a chat scores the end of the reply. Stored rows of the earlier rule stay where it was right."""

import dataclasses
from pathlib import Path

import pytest

import batchrun
from batchrun.jobs.job import Job
from batchrun.manifests.parser import RecordParser
from batchrun.manifests.record import Source
from tests.runtime.test_scoring import stock_sum
from tests.support.engines import Stock
from tests.support.models import tokenizer_of

ASKED = {"question": "the", "choices": ["the rent", "the rent was"], "scoring": "text"}


def test_each_option_is_scored_with_the_templates_end_of_the_reply(tiny_model):
    stock, encode = Stock(tiny_model), tokenizer_of("bytes").encode
    chat, raw = batchrun.Engine(tiny_model, precision="fp32").run([ASKED, ASKED | {"raw": True}])

    context = "<|im_start|>user\nQuestion: the<|im_end|>\n<|im_start|>assistant\n"
    sums = [stock_sum(stock, encode(context), encode(f"{context}{option}<|im_end|>")) for option in ASKED["choices"]]
    assert chat["scores"] == pytest.approx(sums, abs=1e-3)

    context = "Question: the\nAnswer:"
    sums = [stock_sum(stock, encode(context), encode(f"{context} {option}")) for option in ASKED["choices"]]
    assert raw["scores"] == pytest.approx(sums, abs=1e-3)


def test_an_earlier_output_keeps_its_rule_unless_an_option_starts_another():
    def is_scored(record, **flags):
        parser = RecordParser(dataclasses.replace(Job(()).reading, **flags), print, needs_ids=False)
        (request,) = parser.parse(Source("requests", "item", Path()), 1, 1, dict(record)).requests
        return request.query.scores_ending

    apart = ASKED | {"choices": ["good", "bad"]}
    assert is_scored(apart) and not is_scored(apart, earlier_defaults=True)
    assert is_scored(ASKED, earlier_defaults=True)
    assert not is_scored(ASKED, earlier_defaults=True, earlier_rules=True)
