"""Lists the strategies that `batchrun tune` tries for a decision, which is a question with options to choose from.

A strategy is one way to ask the question. User-facing messages call it a "way". The model can be scored on the options'
letters, their names or their full text. A strategy may add few-shot examples, reasoning before the answer, or
rotations, which ask again with the options in a different order.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from batchrun.core.values import LETTERS
from batchrun.jobs.job import Job
from batchrun.manifests.record import Fields
from batchrun.tasks.task import ExampleFile, Question, Task
from batchrun.training.tune.example_rows import write_examples
from batchrun.training.tune.gold_rows import GoldRows

_STRATEGY_SETTINGS = ("scoring", "rotations", "reason")  # These are the settings that the strategies vary.
_MAX_ROTATIONS = 4
_REASONING_TOKENS = 96


class Strategy(NamedTuple):
    """One way to ask a question."""

    name: str
    question: Question  # The task's question, with this strategy's settings and examples applied.


def task_of(job: Job) -> Task:
    """Return the task of a job that is being tuned, which always has one."""
    assert job.task_content is not None
    return job.task_content


def prepare_for_tuning(job: Job) -> Job:
    """Prepare a job for tuning. Remove its linear probes (`head`), which may have been fitted on another model.

    Also move the job-wide `_STRATEGY_SETTINGS` into each decision, so that each question can be tuned independently.
    """
    task = task_of(job)
    job_settings = {name: job.defaults[name] for name in _STRATEGY_SETTINGS if name in job.defaults}
    questions = {
        question_id: _with_job_strategy_settings(question.replace(head=None), job_settings)
        for question_id, question in task.questions.items()
    }
    task = task.replace(settings=_without_strategy_settings(task.settings), questions=questions)
    return replace(job, defaults=_without_strategy_settings(job.defaults)).with_task(task)


def strategies_for(job: Job, rows: GoldRows, examples_file: Path) -> list[Strategy]:
    """Return the strategies to try, starting with the task's current one. Write new examples to `examples_file`."""
    plain = _plain_question(rows)
    # A question that leaves its scoring open would not be asked as it is measured here, so each strategy states it.
    own = rows.question.replace(settings=plain.settings | rows.question.settings)
    examples = own.examples
    if rows.examples and write_examples(examples_file, job, rows.question_id, plain, rows.examples):
        examples = ExampleFile(str(examples_file))

    max_options = _max_options(rows)
    strategies = []
    if rows.is_multi_label or max_options <= len(LETTERS):
        # Each label of a multi-label question is asked as a yes/no question, so it has two options to rotate.
        num_orders = 2 if rows.is_multi_label else max_options
        rotations = min(_MAX_ROTATIONS, num_orders)
        strategies.append(Strategy("letters", plain))
        strategies.append(Strategy("letters, rotations", plain.with_settings(rotations=rotations)))
        if examples is not None:
            strategies.append(Strategy("letters, examples", plain.replace(examples=examples)))
        strategies.append(Strategy("letters, reasoning", plain.with_settings(reason={"max_tokens": _REASONING_TOKENS})))
    if not rows.is_multi_label:
        by_name = plain.with_settings(scoring="name")
        strategies.append(Strategy("names", by_name))
        if examples is not None:
            strategies.append(Strategy("names, examples", by_name.replace(examples=examples)))
        # Scoring by text would not show the options' descriptions to the model.
        if not any(query.descriptions for query in rows.queries):
            strategies.append(Strategy("text", plain.with_settings(scoring="text")))

    # If the task's current question equals none of the strategies above, add it under the name "as given".
    first = next((strategy for strategy in strategies if strategy.question == own), Strategy("as given", own))
    return [first, *(strategy for strategy in strategies if strategy is not first)]


def encoder_strategy(rows: GoldRows) -> Strategy:
    """Return the strategy of a linear probe that reads only the text's embedding, and so needs no prompt."""
    return Strategy("encoder", _plain_question(rows))


def _plain_question(rows: GoldRows) -> Question:
    """Return the question without any strategy of its own, scored by letter if there are enough letters."""
    own = rows.question
    plain = own.replace(examples=None, prior=None, head=None, settings=_without_strategy_settings(own.settings))
    if rows.is_multi_label:  # It is always asked as yes or no, and would be refused if it stated a scoring.
        return plain
    return plain.with_settings(scoring="letter" if _max_options(rows) <= len(LETTERS) else "name")


def _max_options(rows: GoldRows) -> int:
    return max(len(query.choices or ()) for query in rows.queries)


def _with_job_strategy_settings(question: Question, job_settings: Fields) -> Question:
    """Copy the job-wide strategy settings into a decision. The question's own settings take precedence."""
    if not question.has_choices or question.encoder_kind:
        return question
    settings = dict(job_settings)
    is_multi_label = "multi" in (question.type or "").lower()
    if is_multi_label:
        settings.pop("scoring", None)  # A multi-label question that sets `scoring` itself would be rejected.
    return question.replace(settings=settings | question.settings)


def _without_strategy_settings(settings: Fields) -> Fields:
    return {name: value for name, value in settings.items() if name not in _STRATEGY_SETTINGS}
