"""Tests the `effort` setting against the hidden state that transformers computes at the early exit.

A model with an early exit can answer from a middle layer. Effort "low" always does, "high" runs every layer, and "auto"
runs the later layers only if the top probability at the exit is below `escalate_below`. The layers before and after the
exit are the two "stages". The `hybrid_model` fixture has four layers, with an exit after the second.

A "decision" is a multiple-choice query. A "typed" query is a decision in a fixed prompt format, on which some models
were trained. Setting `primitive` selects that format.
"""

import shutil

import pytest
import torch
from msgspec.structs import replace

from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from tests.support.engines import (
    Reference,
    answer_all,
    ask,
    assert_matches_transformers,
    engine_of,
    mixed_queries,
    renderer_of,
)
from tests.support.models import add_exit, prose

TYPED_QUERY = Query(
    Settings(),
    document="The café is shut.",
    question="Pick an action.",
    choices=["wait", "enter"],
    descriptions=["Wait", "Go ín"],
    primitive="choice",
)


class ReferenceAtExit(Reference):
    """A transformers model that takes its logits from the exit, unless their top probability is too low."""

    greedy = Reference.slow_greedy  # This calls `logits` below, which transformers' `generate` would bypass.

    def __init__(self, folder, escalate_below=0.0):
        super().__init__(folder)
        self._escalate_below = escalate_below

    @torch.inference_mode()
    def logits(self, token_ids):
        output = self.model(torch.tensor([token_ids]), use_cache=False, output_hidden_states=True)
        exit_state = output.hidden_states[2][0, -1]
        exit_logits = self.model.lm_head(self.model.model.norm(exit_state))
        is_sure = exit_logits.softmax(0).max() >= self._escalate_below
        return exit_logits if is_sure else output.logits[0, -1]


def with_effort(queries, effort, **other_settings):
    return [replace(query, settings=replace(query.settings, effort=effort, **other_settings)) for query in queries]


def count_tokens_by_stage(engine):
    """Patch the engine to count the tokens that each stage computes, and return the list of the two running counts."""
    counts = [0, 0]
    forward = engine.network.forward

    def counting_forward(step, cache):
        counts[step.stage] += len(step.slots)
        return forward(step, cache)

    engine.network.forward = counting_forward
    return counts


def computed_tokens(answers):
    return sum(answer.prompt_tokens - answer.reused_tokens for answer in answers)


def test_low_effort_reads_the_exit_and_runs_no_later_layer(hybrid_model):
    engine = engine_of(hybrid_model, step_tokens=60)
    tokens_by_stage = count_tokens_by_stage(engine)
    answers = assert_matches_transformers(engine, ReferenceAtExit(hybrid_model), with_effort(mixed_queries(), "low"))
    assert {(answer.effort, answer.executed_layers) for answer in answers} == {("low", 2)}
    assert tokens_by_stage[1] == 0


def test_auto_carries_on_from_the_exit_for_unsure_decisions_and_repeats_no_layer(hybrid_model):
    queries = [query for query in mixed_queries(questions=8) if query.choices]
    low_answers = answer_all(engine_of(hybrid_model), with_effort(queries, "low"))
    high_answers = answer_all(engine_of(hybrid_model), with_effort(queries, "high"))
    confidences = sorted(max(answer.probabilities) for answer in low_answers)
    # Just below the median, so that about half of the queries escalate and the median one is not on the boundary.
    threshold = confidences[len(confidences) // 2] - 1e-4
    engine = engine_of(hybrid_model, step_tokens=60)
    tokens_by_stage = count_tokens_by_stage(engine)

    answers = answer_all(engine, with_effort(queries, "auto", escalate_below=threshold))

    for answer, low, high in zip(answers, low_answers, high_answers, strict=True):
        expected = low if max(low.probabilities) >= threshold else high
        assert answer.executed_layers == expected.executed_layers
        assert answer.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    assert {answer.executed_layers for answer in answers} == {2, 4}
    assert tokens_by_stage[0] == computed_tokens(answers)
    assert 0 < tokens_by_stage[1] < tokens_by_stage[0]


def test_auto_generation_decides_token_by_token(hybrid_model):
    queries = [ask(prose(seed, 12), max_tokens=8) for seed in range(4)]
    auto = with_effort(queries, "auto", escalate_below=0.05)
    answers = assert_matches_transformers(engine_of(hybrid_model), ReferenceAtExit(hybrid_model, 0.05), auto)
    for effort in ("low", "high"):
        fixed_effort_answers = answer_all(engine_of(hybrid_model), with_effort(queries, effort))
        assert [answer.token_ids for answer in fixed_effort_answers] != [answer.token_ids for answer in answers]


def test_efforts_mix_in_one_batch_and_share_the_first_layers(hybrid_model):
    low = with_effort(mixed_queries(), "low")
    high = with_effort(mixed_queries(), "high")
    apart = answer_all(engine_of(hybrid_model), low) + answer_all(engine_of(hybrid_model), high)
    together = answer_all(engine_of(hybrid_model, step_tokens=45), low + high)
    assert [answer.token_ids for answer in together] == [answer.token_ids for answer in apart]
    assert [answer.choice for answer in together] == [answer.choice for answer in apart]
    assert computed_tokens(together) < 0.6 * computed_tokens(apart)


def test_a_typed_prompt_is_byte_for_byte_the_trained_one(hybrid_model):
    assert render(renderer_of(hybrid_model), TYPED_QUERY)[0].text == (
        "<|im_start|>user\nShared state:\nThe café is shut.\n\n"
        '{"criteria": [{"description": "Wait", "label": "A"}, {"description": "Go ín", "label": "B"}], '
        '"instructions": "Pick an action.", "primitive": "choice"}\n'
        "Return only the selected letter: A, B.\nAnswer:<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_typed_decision_at_the_exit_computes_only_the_option_letters_logits(hybrid_model):
    engine = engine_of(hybrid_model)
    prompt = render(engine.renderer, TYPED_QUERY)[0]
    expected = ReferenceAtExit(hybrid_model).logits(prompt.token_ids)[prompt.choice_token_ids]
    (answer,) = answer_all(engine, with_effort([TYPED_QUERY], "low"))
    assert answer.logits == pytest.approx(expected.tolist(), abs=1e-3)
    assert answer.projection == "candidate_rows"
    assert answer.mass is None  # The letters' share of the total probability needs the logits of the whole vocabulary.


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
    model = add_exit(shutil.copytree(hybrid_model, tmp_path / "model"), **changes)
    (changed_key,) = changes
    with pytest.raises(Refusal, match=changed_key):
        engine_of(model)


def test_a_model_without_a_trained_exit_never_stops_early(tiny_model):
    (error,) = answer_all(engine_of(tiny_model), [ask("a", effort="low")])
    assert error.code == "unsupported"
