"""The Python work around each step of the engine, which must not grow with the batch. It is counted, not timed."""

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
        return trace if "/batchrun/" in frame.f_code.co_filename else None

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
        return logits.index_fill(1, logits.new_tensor(token_ids).long(), 99)

    engine.network.logits = biased_logits


def lines_in_a_steady_step(model, num_rows, runs_ahead):
    """Count the lines of a step in which `num_rows` generations decode, half of them greedily, and none ends."""
    engine = engine_of(model)
    for number in range(num_rows):
        settings = Settings(temperature=number % 2, top_p=0.9, stop=("☃",), ignore_eos=True)
        engine.submit(number, (str(number), None), Query(settings, prompt_token_ids=[9, 10 + number, 9]))
    favour_tokens_of("a e", engine)  # Only whole characters, which are soon all known not to stop.
    engine.runs_ahead = runs_ahead
    for _ in range(8):
        engine.step()
    assert engine.scheduler.batch_slots.num_taken == num_rows
    return count_lines(engine.step)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("model_fixture", ["tiny_model", "vision_model"])
def test_a_steady_step_runs_as_many_lines_for_any_number_of_rows(request, model_fixture, runs_ahead):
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

    # With no time to spare between steps, the engine takes in one query after each.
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
    shortest_document = min(answer.reused_tokens for answer in expected_answers if answer.choice)
    assert shortest_document > 100
    assert min(answer.reused_tokens for answer in answers if answer.choice) >= shortest_document
