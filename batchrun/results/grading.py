"""Implements `batchrun evaluate` and `batchrun calibrate`: reads a job's results and scores them with `quality`.

An "output" is a job's results folder, and a gold value is a row's known right answer. Two parameters recur. `given`
holds the command-line settings that override those of the latest run. `skips_unmatched` says to leave out the rows
whose gold value names none of the options, rather than raising an error.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from batchrun.core.columns import codes_of, column_of, grouped, has_value
from batchrun.core.errors import Refusal
from batchrun.io.folder import OutputFolder
from batchrun.jobs import console, records
from batchrun.quality import calibration, evaluation
from batchrun.quality.gold import GoldReader
from batchrun.quality.graded import GradedQuestions
from batchrun.quality.pending_gold import refuse_unreadable
from batchrun.quality.without_gold import UngradedMetrics
from batchrun.results.current import current_tables
from batchrun.results.pairing import pairing_of
from batchrun.results.results import Results
from batchrun.results.review import gold_columns_of
from batchrun.results.tuned import add_held_out

_LIST_CHARACTERS = 200  # A list of names or values in a message is cut to this length.


def evaluate_output(
    folder: OutputFolder,
    given: Mapping[str, Any],
    gold: GoldReader,
    other: OutputFolder | None,
    by: str | None,
    skips_unmatched: bool = False,
    extract: str | None = None,
) -> dict[str, Any]:
    """Return an output's metrics against its gold values. With `by`, also break them down by that column.

    With `other`, also compare the two outputs. Without gold values, the result is then just how often they agree.
    `extract` is the value of --extract.
    """
    results = Results(folder, task=given.get("task"), extract=extract)
    configure_gold(gold, results, given)
    ungraded = UngradedMetrics()
    tables = tables_to_grade(results, given)
    if by:
        tables = (evaluation.with_groups(table, by) for table in tables)
    tables = ungraded.count_while_iterating(tables)
    our_answers: list[pa.Table] = []
    if other:
        tables = _collecting_answers(tables, results, our_answers)
    questions = grade(gold, tables, skips_unmatched)

    metrics = ungraded.metrics()
    their_questions = GradedQuestions()
    if other:
        their_answers: list[pa.Table] = []
        their_tables = _collecting_answers(_paired_tables(results, other, given), results, their_answers)
        their_questions = grade(gold, their_tables, skips_unmatched)
        metrics["agreement"] = evaluation.agreement(our_answers, their_answers)
    # If there is something else to say, it is an error that no row has a gold value only if the flags need some.
    has_gold = any(question.blocks or question.unmatched or question.stale for question in questions.values())
    ungraded_groups = ungraded.metrics_by_group()
    needs_gold = gold.is_named or (by and ungraded_groups.keys() <= {evaluation.NO_GROUP})
    if ungraded_groups:
        metrics |= {"by": by, "groups_without_gold": ungraded_groups}
    if metrics and not has_gold and not needs_gold:
        return metrics

    _require_gold(questions, gold, folder)
    metrics |= evaluation.evaluate(questions)
    _require_scored_rows(metrics, folder)
    if by:
        metrics["by"] = by
        metrics["groups"] = evaluation.breakdown(questions, by)
    if their_questions:
        metrics["comparison"] = evaluation.compare(questions, their_questions)
    return metrics


def calibrate_output(
    folder: OutputFolder,
    given: Mapping[str, Any],
    gold: GoldReader,
    precision: float,
    held_out: float,
    confidence: float,
    skips_unmatched: bool = False,
) -> calibration.Calibration:
    """Fit a calibration on the rows that have gold values, store it in the output, and return it.

    `precision` is the accuracy required of answers that are not flagged for review, and `confidence` is the statistical
    confidence level of that promise. `held_out` is the share of the rows that is set aside for testing the fit.
    """
    results = Results(folder, task=given.get("task"))
    configure_gold(gold, results, given)
    first_ids: dict[str | None, list[str]] = defaultdict(list)
    questions = grade(gold, _collecting_first_ids(tables_to_grade(results, given), first_ids), skips_unmatched)
    tuned_ids = [] if given.get("task") else add_held_out(results, questions)
    for question_id in tuned_ids:
        if not first_ids[question_id]:  # No stored answer could show that the fit still holds.
            del questions[question_id]
    if tuned_ids:
        console.say("the gold rows that `tune` had count too, by predictions that were not fitted on them")
    _require_gold(questions, gold, folder)
    results.students.refuse_unrepresented(questions)
    with results.index_on_disk():  # Fitting makes several arrays over all rows.
        fitted = calibration.calibrate(questions, precision, held_out, confidence)
    for fit in fitted.fits:
        # The gold rows of `tune` are not in the output, so stored rows of the same question stand witness for them.
        fit.witnesses = [witness for witness in fit.witnesses if witness[1] not in tuned_ids]
        for question_id in set(fit.question_ids).intersection(tuned_ids):
            fit.witnesses += [(request_id, question_id, "", "") for request_id in first_ids[question_id]]
    num_unmatched = 0
    for question_id in fitted.by_question():
        num_unmatched += questions[question_id].unmatched
    if num_unmatched:
        console.warn(f"{num_unmatched:,} gold values name no option, and were left out; `batchrun evaluate` shows some")
    del questions  # Looking up the fits' rows in the index needs memory too.
    results.save_calibration(fitted)
    return fitted


def configure_gold(gold: GoldReader, results: Results, given: Mapping[str, Any]) -> None:
    """Fill in `gold`'s settings from the job, in place.

    The precedence for --gold-as is: this command's flag, then the latest run's flag, then the task file.
    """
    folder = results.folder
    task = records.last_task(folder, given.get("task"))
    record = records.latest(folder)
    # `job.given` lists the settings that the run was given explicitly.
    setting_of_run = record.job.gold_as if record and "gold_as" in record.job.given else None
    setting_of_task = task.settings.get("gold_as") if task else None
    gold.read_as = gold.read_as or setting_of_run or setting_of_task
    # A column that the task gives to one question as `gold` must not be guessed as another question's.
    gold.task_columns = gold_columns_of(task)
    gold.rule_of = results.extraction.rule_of


def tables_to_grade(results: Results, given: Mapping[str, Any], with_priors: bool = True) -> Iterator[pa.Table]:
    """Return the stored rows, uncalibrated, with the metadata (and so the gold values) that the manifest has now.

    `with_priors` applies the batch prior, which removes the model's overall bias towards some options.
    """
    tables = current_tables(results, given)
    return map(results.priors.apply, tables) if with_priors else tables


def grade(gold: GoldReader, tables: Iterable[pa.Table], skips_unmatched: bool) -> GradedQuestions:
    """Read all the tables, and return each question's predictions together with their gold values."""
    questions = gold.questions(tables)
    if not skips_unmatched:
        refuse_unreadable(questions)
    return questions


def _paired_tables(results: Results, other: OutputFolder, given: Mapping[str, Any]) -> Iterator[pa.Table]:
    """Return the other output's rows, under the ids that the same rows have in `results`."""
    their_results = Results(other)
    tables = tables_to_grade(their_results, {})
    pairing = pairing_of(results, their_results, given)
    if pairing is None:  # The ids correspond already.
        return tables
    return map(pairing.rename_ids, tables)


def _collecting_answers(tables: Iterable[pa.Table], results: Results, answers: list[pa.Table]) -> Iterator[pa.Table]:
    """Yield the tables, and append each one's answers to `answers`, so that the output is read only once."""
    for table in tables:
        answers.append(evaluation.answers_in(results.extraction.apply(table)))
        yield table


def _collecting_first_ids(tables: Iterable[pa.Table], ids: dict[str | None, list[str]]) -> Iterator[pa.Table]:
    """Yield the tables, and add the ids of each question's first few answered rows to `ids`."""
    for table in tables:
        answered = table.select(["id", "question_id"]).filter(has_value(table["status"], "ok"))
        question_ids = column_of(answered, "question_id")
        for rows in grouped(codes_of(question_ids)):
            of_question = ids[question_ids[rows[0]].as_py()]
            of_question += answered["id"].take(rows[: calibration.WITNESSES_PER_FIT - len(of_question)]).to_pylist()
        yield table


def _require_gold(questions: GradedQuestions, gold: GoldReader, folder: OutputFolder) -> None:
    """Raise if no row has a gold value, and warn about ids in --gold-file that matched no row."""
    if not questions:
        fields = ", ".join(gold.seen_fields)[:_LIST_CHARACTERS] or "none"
        raise Refusal(f"no row of {folder.path} has a gold value; give --gold FIELD (the fields are: {fields})")
    warn_of_unused_gold(gold)


def warn_of_unused_gold(gold: GoldReader) -> None:
    """Warn about the rows of --gold-file that matched no row of the results."""
    if gold.unknown_ids:
        console.warn(
            f"{len(gold.unknown_ids):,} ids of --gold-file have no row with an answer, and are not used, like "
            f"{min(gold.unknown_ids)}"
        )


def _require_scored_rows(metrics: dict[str, Any], folder: OutputFolder) -> None:
    """Refuse, with the likely cause, if there are gold values but no row could be scored against one."""
    # Scored choices and scored generations are a result. So are stale rows (answers to requests that have since been
    # edited), because the report then explains why they were not counted.
    if metrics["decisions"] or metrics["texts"] or metrics["stale_rows"]:
        return
    examples = ", ".join(metrics["unmatched_examples"])[:_LIST_CHARACTERS]
    if metrics["seen_rows"]:  # These rows served as few-shot examples, or a linear probe was fitted on them.
        cause = "those with gold values are examples, or a head was fitted on them; label some others"
    elif metrics["not_asked_rows"]:
        cause = "the question's 'if' was false in those with gold values; label some others"
    elif examples:
        cause = f"its gold values, like {examples}, name no option"
    else:
        cause = "every row with a gold value is an error row"
    raise Refusal(f"no row of {folder.path} can be judged: {cause}")
