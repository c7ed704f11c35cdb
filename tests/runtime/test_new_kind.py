"""Tests that adding a kind of request takes only a class and an entry in `KINDS`, using a toy kind as the example.

A record is one item of a manifest (the input file), and its `kind` field can name the kind of request.
"""

import json

import pytest
import torch

from batchrun.core.kinds import KINDS, RequestKind
from batchrun.manifests.catalogue import Catalogue
from batchrun.results.wide_cells import cell_names_of
from batchrun.runtime.kinds.kind import ReadingKind
from batchrun.runtime.kinds.token_scores import score_from
from tests.support.command import write_jsonl
from tests.support.engines import Reference, answer_all, engine_of
from tests.support.manifests import requests_of
from tests.support.models import prose, tokenizer_of

RECORD = {"kind": "toy", "prompt": prose(0, 12)}


class TotalLogprob(ReadingKind):
    """A kind of request whose answer is the log-probability of a text, from its second token on."""

    def prompts(self, query, renderer):
        prompt = renderer.text_prompt(query.with_settings(raw=True))
        score_from(prompt, first_scored=1)
        return [prompt]

    def columns(self, query, results):
        return {"scores": results[0].logits}  # It holds the scored tokens' total log-probability.


@pytest.fixture(autouse=True)
def toy_kind(monkeypatch):
    kind = RequestKind(
        implementation=f"{__name__}:TotalLogprob", inputs=("prompt",), stored_as="toy", wide_columns=("scores",)
    )
    monkeypatch.setitem(KINDS, "toy", kind)


@pytest.fixture
def request_of(tmp_path):
    """Return a function that parses a record into a request. Its keyword arguments act as command-line settings."""

    def request_of(record, **defaults):
        (request,) = requests_of(write_jsonl(tmp_path / "m.jsonl", [record]), defaults)
        return request

    return request_of


def test_a_record_asks_for_a_kind_by_its_name(request_of):
    request = request_of(RECORD)
    assert request.query.kind == "toy"
    assert request.kind == "toy"


@pytest.mark.parametrize("value", ["invoice", "generation", "text", ["toy"]])
def test_any_other_value_of_kind_is_the_users_own_data(request_of, value):
    request = request_of(RECORD | {"kind": value})
    assert request.query.kind == "generation"
    assert json.loads(request.metadata) == {"kind": value}


def test_the_hash_depends_on_the_named_kind(request_of):
    # A max_tokens of 256 (the old default) is left out of the hash, so only the kind can make these hashes differ.
    generation = request_of({"prompt": RECORD["prompt"], "max_tokens": 256})
    assert request_of(RECORD).request_hash != generation.request_hash


def test_the_hash_ignores_a_flag_that_does_not_apply(request_of):
    assert request_of(RECORD, temperature=0.5).request_hash == request_of(RECORD).request_hash


@pytest.mark.parametrize(("field", "value"), [("max_tokens", 3), ("choices", ["a", "b"])])
def test_a_field_that_the_kind_does_not_take_is_an_error(request_of, field, value):
    request = request_of(RECORD | {field: value})
    # For an invalid record, `request.query` holds the error.
    assert f"field '{field}': a request of the kind toy does not take it" in request.query.describe(request.origin)
    assert request.kind == "toy"


def test_the_wide_table_has_the_columns_of_the_kind(request_of):
    # The catalogue lists each question's "forms": the properties that determine its columns in `export --wide`.
    catalogue = Catalogue()
    catalogue.note(None, request_of(RECORD).query)
    (only_question,) = catalogue.forms()
    _, forms = only_question
    (form,) = forms
    assert cell_names_of(form) == {"scores"}


def test_the_engine_answers_a_request_of_the_new_kind(request_of, tiny_model):
    token_ids = torch.tensor([tokenizer_of("bytes").encode(RECORD["prompt"])])
    with torch.inference_mode():
        mean_loss = Reference(tiny_model).model(token_ids, labels=token_ids).loss.item()
    num_scored = token_ids.shape[1] - 1

    (answer,) = answer_all(engine_of(tiny_model), [request_of(RECORD).query])

    assert answer.scores == pytest.approx([-mean_loss * num_scored], abs=1e-2)
    assert answer.generated_tokens == 0
