"""The digest by which two jobs' rows, or a row and a few-shot example, are known to show the model the same input."""

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings


def test_prompts_of_different_token_ids_have_different_digests():
    first = Query(Settings(), prompt_token_ids=[1, 2])
    second = Query(Settings(), prompt_token_ids=[1, 3])
    assert first.input_digest != second.input_digest


def test_the_order_of_the_options_does_not_change_the_digest():
    first = Query(Settings(), question="Which?", choices=["a", "b"])
    second = Query(Settings(), question="Which?", choices=["b", "a"])
    assert first.input_digest == second.input_digest
