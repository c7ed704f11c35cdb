"""Tests that the Python overhead of an engine step does not grow with the batch size.

The overhead is measured in executed lines rather than in time. An engine "runs ahead" when it launches a step before it
has received the previous step's tokens.
"""

import sys

import pytest

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime import engine as engine_module
from tests.support.engines import answer_all, engine_of, mixed_queries


def count_lines(function):
    """Call a function, and return how many lines of batchrun's source it executed."""
    num_lines = 0

    def trace(frame, event, _):
        nonlocal num_lines
        if event == "line":
            num_lines += 1
        return trace if "/batchrun/" in frame.f_code.co_filename else None  # None turns tracing off for this frame.

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return num_lines


def favour_tokens_of(text, engine):
    """Make the model write only the tokens of this text."""
    token_ids = engine.renderer.control.tokenize(text).ids
    compute_logits = engine.network.logits

    def biased_logits(states):
        logits = compute_logits(states)
        favoured_ids = logits.new_tensor(token_ids).long()
        return logits.index_fill(1, favoured_ids, 99)  # A logit of 99 outweighs all the others.

    engine.network.logits = biased_logits


def lines_in_a_steady_step(model, num_rows, runs_ahead):
    """Count the lines of a step in which `num_rows` generations decode, half of them greedily, and none ends."""
    engine = engine_of(model)
    for number in range(num_rows):
        settings = Settings(temperature=number % 2, top_p=0.9, stop=("☃",), ignore_eos=True)
        engine.submit(number, (str(number), None), Query(settings, prompt_token_ids=[9, 10 + number, 9]))
    # The stop string check does extra work for a token that it has not seen before, or that is part of a multi-byte
    # character. So generate only a few ASCII tokens, which it will all have seen after the warm-up steps below.
    favour_tokens_of("a e", engine)
    engine.runs_ahead = runs_ahead
    for _ in range(8):
        engine.step()
    assert engine.scheduler.batch_slots.num_taken == num_rows
    return count_lines(engine.step)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("model_fixture", ["tiny_model", "vision_model"])
def test_a_steady_step_runs_the_same_number_of_lines_for_any_batch_size(request, model_fixture, runs_ahead):
    model = request.getfixturevalue(model_fixture)
    assert lines_in_a_steady_step(model, 4, runs_ahead) == lines_in_a_steady_step(model, 100, runs_ahead)


def log_calls(owner, method_name, log):
    """Make each call of the method append its name to `log`."""
    method = getattr(owner, method_name)

    def logging_method(*args, **kwargs):
        log.append(method_name)
        return method(*args, **kwargs)

    setattr(owner, method_name, logging_method)


@pytest.mark.parametrize("model_fixture", ["tiny_model", "hybrid_model"])
def test_submission_is_spread_over_steps_and_a_document_is_still_computed_once(request, model_fixture, monkeypatch):
    model = request.getfixturevalue(model_fixture)
    queries = mixed_queries(questions=6)
    expected_answers = answer_all(engine_of(model), queries)

    # With no time budget for tokenising between steps, the engine adds exactly one waiting query after each step.
    monkeypatch.setattr(engine_module, "_STEP_SECONDS", 0)
    monkeypatch.setattr(engine_module, "_INTAKE_SHARE", 0)
    engine = engine_of(model)
    engine.runs_ahead = True
    calls = []
    log_calls(engine, "step", calls)
    log_calls(engine.branches, "submit", calls)
    answers = answer_all(engine, queries)

    alternating_calls = ["step", "submit"] * len(queries)
    assert calls[: len(alternating_calls)] == alternating_calls
    assert calls.count("submit") == len(queries)
    for answer, expected in zip(answers, expected_answers, strict=True):
        assert answer.token_ids == expected.token_ids
        assert answer.choice == expected.choice
    # Every multiple-choice query reuses its document, so the smallest reuse is about the shortest document's length.
    shortest_document_tokens = min(answer.reused_tokens for answer in expected_answers if answer.choice)
    assert shortest_document_tokens > 100
    assert min(answer.reused_tokens for answer in answers if answer.choice) >= shortest_document_tokens
