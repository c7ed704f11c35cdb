"""Effort, against the stock model's hidden state at the exit."""

import shutil

import pytest
import torch
from msgspec.structs import replace

from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.engines import Stock, answer_all, ask, assert_matches_stock, engine_of, mixed_queries, renderer_of
from tests.support.models import add_exit, prose


class StockAtExit(Stock):
    greedy = Stock.slow_greedy

    def __init__(self, folder, escalate_below=0.0):
        super().__init__(folder)
        self._escalate_below = escalate_below

    @torch.inference_mode()
    def logits(self, token_ids):
        output = self.model(torch.tensor([token_ids]), use_cache=False, output_hidden_states=True)
        low = self.model.lm_head(self.model.model.norm(output.hidden_states[2][0, -1]))
        return low if low.softmax(0).max() >= self._escalate_below else output.logits[0, -1]


def with_effort(queries, effort, **more):
    return [replace(query, settings=replace(query.settings, effort=effort, **more)) for query in queries]


def layer_rows(engine):
    """Counts the rows that pass through each stage from now on."""
    rows, forward = [0, 0], engine.network.forward

    def counting(step, cache):
        rows[step.stage] += len(step.slots)
        return forward(step, cache)

    engine.network.forward = counting
    return rows


def test_low_effort_reads_the_exit_and_runs_no_later_layer(hybrid_model):
    engine = engine_of(hybrid_model, step_tokens=60)
    rows = layer_rows(engine)
    answers = assert_matches_stock(engine, StockAtExit(hybrid_model), with_effort(mixed_queries(), "low"))
    assert {(each.effort, each.executed_layers) for each in answers} == {("low", 2)} and rows[1] == 0


def test_auto_carries_on_from_the_exit_for_unsure_decisions_and_repeats_no_layer(hybrid_model):
    queries = [query for query in mixed_queries(questions=8) if query.choices]
    low, high = (answer_all(engine_of(hybrid_model), with_effort(queries, effort)) for effort in ("low", "high"))
    threshold = sorted(max(each.probabilities) for each in low)[len(low) // 2] - 1e-4
    engine = engine_of(hybrid_model, step_tokens=60)
    rows = layer_rows(engine)
    answers = answer_all(engine, with_effort(queries, "auto", escalate_below=threshold))
    for answer, shallow, deep in zip(answers, low, high, strict=True):
        expected = shallow if max(shallow.probabilities) >= threshold else deep
        assert answer.executed_layers == expected.executed_layers
        assert answer.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    assert {each.executed_layers for each in answers} == {2, 4}
    assert 0 < rows[1] < rows[0] == sum(each.prompt_tokens - each.reused_tokens for each in answers)


def test_auto_generation_decides_token_by_token(hybrid_model):
    queries = [ask(prose(seed, 12), max_tokens=8) for seed in range(4)]
    auto = with_effort(queries, "auto", escalate_below=0.05)
    answers = assert_matches_stock(engine_of(hybrid_model), StockAtExit(hybrid_model, 0.05), auto)
    for effort in ("low", "high"):
        pure = answer_all(engine_of(hybrid_model), with_effort(queries, effort))
        assert [each.token_ids for each in pure] != [each.token_ids for each in answers]


def test_efforts_mix_in_one_batch_and_share_the_first_layers(hybrid_model):
    groups = [with_effort(mixed_queries(), effort) for effort in ("low", "high")]
    apart = [answer for group in groups for answer in answer_all(engine_of(hybrid_model), group)]
    together = answer_all(engine_of(hybrid_model, step_tokens=45), groups[0] + groups[1])
    assert [(x.token_ids, x.choice) for x in together] == [(x.token_ids, x.choice) for x in apart]
    assert sum(x.prompt_tokens - x.reused_tokens for x in together) < 0.6 * sum(
        x.prompt_tokens - x.reused_tokens for x in apart
    )


def test_a_typed_prompt_is_byte_for_byte_the_trained_one(hybrid_model):
    query = Query(
        Settings(),
        document="The café is shut.",
        question="Pick an action.",
        choices=["wait", "enter"],
        descriptions=["Wait", "Go ín"],
        primitive="choice",
    )
    assert render(renderer_of(hybrid_model), query)[0].text == (
        "<|im_start|>user\nShared state:\nThe café is shut.\n\n"
        '{"criteria": [{"description": "Wait", "label": "A"}, {"description": "Go ín", "label": "B"}], '
        '"instructions": "Pick an action.", "primitive": "choice"}\n'
        "Return only the selected letter: A, B.\nAnswer:<|im_end|>\n<|im_start|>assistant\n"
    )
    (answer,) = answer_all(engine_of(hybrid_model), with_effort([query], "low"))
    prompt = render(renderer_of(hybrid_model), query)[0]
    assert answer.logits == pytest.approx(
        StockAtExit(hybrid_model).logits(prompt.token_ids)[prompt.choice_token_ids].tolist(), abs=1e-3
    )
    assert (answer.projection, answer.mass) == ("candidate_rows", None)


@pytest.mark.parametrize(
    "changes",
    [
        {"prompt_version": "v1"},
        {"full_depth": 5},
        {"exit_depth": 4},
        {"exit_depth": 2.0},
        {"exit_depth": True},
        {"exit_depth": 1},
    ],
)
def test_a_bad_depth_config_is_refused(hybrid_model, tmp_path, changes):
    with pytest.raises(Refusal, match=next(iter(changes))):
        engine_of(add_exit(shutil.copytree(hybrid_model, tmp_path / "model"), **changes))


def test_a_model_without_a_trained_exit_never_stops_early(tiny_model):
    assert answer_all(engine_of(tiny_model), [ask("a", effort="low")])[0].code == "unsupported"
