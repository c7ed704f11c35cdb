"""Implements `batchrun estimate`: reads a job's results and its gold values, and corrects the model's rates by them."""

from collections.abc import Mapping
from typing import Any

from batchrun.core.errors import Refusal
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console
from batchrun.quality import evaluation
from batchrun.quality.estimates import Estimates, ModelAnswers, estimate
from batchrun.quality.gold import GoldReader
from batchrun.results.grading import configure_gold, grade, tables_to_grade, warn_of_unused_gold
from batchrun.results.results import Results
from batchrun.results.tuned import add_held_out


def estimate_output(
    folder: OutputFolder, given: Mapping[str, Any], gold: GoldReader, by: str | None, skips_unmatched: bool
) -> Estimates:
    """Return the estimates of an output's questions. With `by`, also give them for each value of that column.

    `given` holds the command-line settings that override those of the latest run.
    """
    results = Results(folder, warns=False, task=given.get("task"))
    is_random_trial = bool(results.runs) and results.runs[-1].job.sample is not None
    if not (results.is_complete or is_random_trial):
        raise Refusal("the job is not complete, and its rows so far may differ from the rest; finish it first")
    configure_gold(gold, results, given)
    tables = tables_to_grade(results, given)
    if by:
        tables = (evaluation.with_groups(table, by) for table in tables)
    answers = ModelAnswers()
    questions = grade(gold, answers.count_while_iterating(tables), skips_unmatched)
    warn_of_unused_gold(gold)
    # The gold rows that a probe was fitted on are never graded. `tune` has predictions that were not fitted on them.
    fitted_ids = {question_id for question_id, question in questions.items() if question.seen and not question.blocks}
    if fitted_ids and by:
        raise Refusal(
            "--by needs gold rows that no probe was fitted on; use the output from before `tune`, or label more"
        )
    if fitted_ids and not given.get("task") and add_held_out(results, questions, only=fitted_ids):
        console.say("the gold rows that `tune` had count, by predictions that were not fitted on them")
    if by and all(groups.keys() <= {evaluation.NO_GROUP} for groups in answers.group_sums.values()):
        raise Refusal(f"--by: no answered decision has a value in a column '{by}'")
    return estimate(answers, questions) | {"by": by}
