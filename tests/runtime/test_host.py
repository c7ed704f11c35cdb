"""What the host does around a step. It is counted, not timed."""

import sys

import pytest

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime import engine as engines
from tests.support.engines import answer_all, engine_of, mixed_queries


def lines_run(work):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if "/batchrun/" in frame.f_code.co_filename else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("model", ["tiny_model", "vision_model"])
def test_a_steady_step_runs_as_many_lines_for_any_number_of_rows(request, model, runs_ahead):
    def lines_for(rows):
        engine = engine_of(request.getfixturevalue(model))
        for number in range(rows):
            settings = Settings(temperature=number % 2, top_p=0.9, stop=("☃",), ignore_eos=True)
            engine.submit(number, (str(number), None), Query(settings, prompt_token_ids=[9, 10 + number, 9]))
        # Only whole characters, which are soon all known not to stop.
        logits, letters = engine.network.logits, engine.renderer.control.tokenize("a e")[0]
        engine.network.logits = lambda rows: (found := logits(rows)).index_fill(1, found.new_tensor(letters).long(), 99)
        engine.runs_ahead = runs_ahead
        for _ in range(8):
            engine.step()
        assert engine.scheduler.lanes.num_taken == rows
        return lines_run(engine.step)

    assert lines_for(4) == lines_for(100)


@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
def test_submission_is_spread_over_steps_and_a_document_is_still_computed_once(request, model, monkeypatch):
    model, queries = request.getfixturevalue(model), mixed_queries(questions=6)
    expected = answer_all(engine_of(model), queries)
    monkeypatch.setattr(engines, "_STEP_SECONDS", 0)
    monkeypatch.setattr(engines, "_INTAKE_SHARE", 0)
    engine, events = engine_of(model), []
    engine.runs_ahead, submit, step = True, engine.branches.submit, engine.step
    engine.branches.submit = lambda *work: events.append("r") or submit(*work)
    engine.step = lambda: events.append("s") or step()
    answers = answer_all(engine, queries)
    assert "".join(events).rstrip("s") == "sr" * len(queries)
    for answer, reference in zip(answers, expected, strict=True):
        assert (answer.token_ids, answer.choice) == (reference.token_ids, reference.choice)
    shortest_document = min(each.reused_tokens for each in expected if each.choice)
    assert min(each.reused_tokens for each in answers if each.choice) >= shortest_document > 100
