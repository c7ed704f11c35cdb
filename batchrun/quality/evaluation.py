"""Evaluates a job's results (its "output") against gold values, or against the results of another job.

A gold value is a row's known right answer. The rows arrive already paired with their gold values, in batches called
blocks, grouped by question (`GradedQuestions` in `graded.py`). A row is either a decision, which chooses among
options, or a generated text. A review is a person's labelling of the least confident rows, so its rows are reported
separately.

The returned dicts are what `batchrun evaluate --json` prints. `evaluation_lines` formats them as text.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import codes_of, column_of, distinct, grouped, has_value, with_cells
from batchrun.core.errors import Refusal
from batchrun.io.keys import strings_of
from batchrun.quality import decisions, metrics
from batchrun.quality.graded import Decisions, GradedQuestion, GradedQuestions, without_review
from batchrun.quality.metrics import Metrics
from batchrun.quality.readings import READING_NAMES

_NO_QUESTION = "\0"  # Replaces a null question id in joins, because Arrow never matches null keys.
_NO_GROUP = "(none)"  # The group name for rows that have no value in the column that --by names.

_MAX_QUESTIONS_SHOWN = 30
_MAX_LABELS_SHOWN = 12
_MAX_MISTAKES_SHOWN = 5
_MAX_DIFFERENCES_SHOWN = 20
_MAX_ANSWER_CHARACTERS = 60
_MAX_GOLD_CHARACTERS = 40
_MAIN_METRICS = {"decisions": "accuracy", "texts": "exact_match"}  # The headline metric for each kind of row.
# The other metrics' keys, with the words that are printed for them.
_PERCENT_METRICS = {"macro_f1": "macro F1", "f1": "F1", "normalized_accuracy": "accuracy by normalised score"}
_DECIMAL_METRICS = {"calibration_error": "calibration error", "mean_absolute_error": "mean absolute error"}


def evaluate(questions: GradedQuestions) -> Metrics:
    """Return the metrics of all rows together, with those of each named question under "questions"."""
    all_rows = GradedQuestion()
    for question in questions.values():
        all_rows.include(question)
    # `read_as` is how gold values name options (by text, letter, ...). Report it only if all questions agree.
    readings = {question.read_as for question in questions.values()} - {None}
    all_rows.read_as = readings.pop() if len(readings) == 1 else None

    result = _metrics_of(all_rows)
    result["questions"] = {
        question_id: _metrics_of(question) for question_id, question in questions.items() if question_id
    }
    return result


def _metrics_of(question: GradedQuestion) -> Metrics:
    result = {
        "gold_fields": sorted(question.fields),
        "gold_read_as": question.read_as,
        "error_rows": question.errors,
        "stale_rows": question.stale,
        "seen_rows": question.seen,
        "unmatched_gold": question.unmatched,
        "unmatched_examples": question.unmatched_examples,
        **_metrics_by_kind(question),
    }
    reviewed = question.part(is_from_review=True)
    if reviewed.blocks:
        result["reviewed"] = _metrics_by_kind(reviewed)
        result["without_reviewed"] = _metrics_by_kind(question.part(is_from_review=False))
    return result


def _metrics_by_kind(question: GradedQuestion) -> Metrics:
    return {
        "decisions": metrics.decision_metrics(question.decisions) if question.decisions else None,
        "texts": metrics.text_metrics(question.texts) if question.texts else None,
    }


def with_groups(table: pa.Table, column: str) -> pa.Table:
    """Add a `group` column for `breakdown`, which holds each row's value of the input column `column`, as text."""
    metadata = column_of(table, "metadata")
    request_ids = column_of(table, "id")
    # The input columns are stored as JSON in `metadata`. Parse each distinct string once, unless grouping by id.
    codes = [codes_of(metadata)]
    if column.lower() == "id":
        codes.append(codes_of(request_ids))
    first_rows, group_of_row = distinct(*codes)

    group_names = []
    sources = zip(strings_of(request_ids.take(first_rows)), strings_of(metadata.take(first_rows)), strict=True)
    for request_id, encoded_metadata in sources:
        record = {"id": request_id} | json.loads(encoded_metadata)
        group_names.append(_group_name(_value_in(record, column)))
    return table.append_column("group", pa.array(group_names, pa.string()).take(group_of_row))


def _value_in(record: dict[str, Any], column: str) -> Any:
    """Return a column's value, matching its name in any case. If no column is named "a.b", look up b inside a."""
    is_whole_name = column.lower() in map(str.lower, record)
    path = [column] if is_whole_name else column.split(".")
    value: Any = record
    for name in path:
        if type(value) is not dict:
            return None
        members = {key.strip().lower(): member for key, member in value.items()}
        value = members.get(name.lower())
    return value


def _group_name(value: Any) -> str:
    if value is None:
        return _NO_GROUP
    if type(value) is str:
        return value
    return json.dumps(value)


def breakdown(questions: GradedQuestions, column: str) -> Metrics:
    """Return the metrics for each value of `column`. The rows must have the `group` column from `with_groups`."""
    groups: dict[str, GradedQuestions] = defaultdict(lambda: defaultdict(GradedQuestion))
    for question_id, question in questions.items():
        for block in question.blocks:
            group_names = column_of(block.rows, "group")
            for rows in grouped(codes_of(group_names)):
                group_name = group_names[rows[0]].as_py()
                in_group = groups[group_name][question_id]
                in_group.fields = question.fields
                in_group.read_as = question.read_as
                if isinstance(block, Decisions):
                    in_group.decisions.append(block.take(rows))
                else:
                    in_group.texts.append(block.take(rows))
    if groups.keys() <= {_NO_GROUP}:
        raise Refusal(f"--by: no judged row has a value in a column '{column}'")
    return {group_name: evaluate(groups[group_name]) for group_name in sorted(groups)}


def answers_in(table: pa.Table) -> pa.Table:
    """Return the id, the question id and the answer as text of each answered row, for `agreement`."""
    answers = pa.table({"answer": pc.utf8_trim_whitespace(table["text"].fill_null(""))})
    for rows, probabilities in decisions.probabilities_in(table):
        predicted = decisions.labels_in(table, rows, probabilities)
        if probabilities.is_multi_label:
            texts = ["; ".join(sorted(labels)) for labels in predicted.to_pylist()]
        else:
            texts = predicted.values
        answers = with_cells(answers, "answer", rows, texts)
    columns = {
        "id": table["id"],
        "question_id": table["question_id"].fill_null(_NO_QUESTION),
        "answer": answers["answer"],
    }
    return pa.table(columns).filter(has_value(table["status"], "ok"))


def _common_rows(first: list[pa.Table], second: list[pa.Table]) -> pa.Table | None:
    """Join tables of ids, question ids and values, or return None if they have no row in common.

    The two sides' values become the columns `this` and `other`.
    """
    if not first or not second:
        return None
    this_side = pa.concat_tables(first).rename_columns(["id", "question_id", "this"])
    other_side = pa.concat_tables(second).rename_columns(["id", "question_id", "other"])
    common = this_side.join(other_side, ["id", "question_id"], join_type="inner")
    return common if len(common) else None


def agreement(first: list[pa.Table], second: list[pa.Table]) -> Metrics:
    """Return how often two outputs give the same answer, on the rows that both have. It needs no gold values."""
    common = _common_rows(first, second)
    if common is None:
        raise Refusal("the two outputs have no answered row in common")
    differing = common.filter(pc.not_equal(common["this"], common["other"]))
    differing_rows = differing.sort_by([("id", "ascending"), ("question_id", "ascending")]).to_pylist()
    for row in differing_rows:
        if row["question_id"] == _NO_QUESTION:
            row["question_id"] = None
    num_same = len(common) - len(differing)
    return {
        "rows": len(common),
        "agreement": num_same / len(common),
        "interval": metrics.interval(num_same, len(common)),
        "differing": differing_rows,
    }


def compare(first: GradedQuestions, second: GradedQuestions) -> Metrics:
    """Return the difference between two outputs' accuracies, on the gold rows that both have.

    A review labels the rows that one output was least confident about, which biases the comparison towards the other
    output. So reviewed rows are used only if the two have no other rows in common.
    """
    common = _common_rows(_correctness_tables(without_review(first)), _correctness_tables(second))
    is_from_review = common is None
    if common is None:
        common = _common_rows(_correctness_tables(first), _correctness_tables(second))
    if common is None:
        raise Refusal("the two outputs have no answered row with a gold value in common")
    result = metrics.paired_difference(np.asarray(common["this"]), np.asarray(common["other"]))
    result["is_from_review"] = is_from_review
    return result


def _correctness_tables(questions: GradedQuestions) -> list[pa.Table]:
    """Return one table of id, question id and `is_correct` for each block of rows."""
    tables = []
    for question in questions.values():
        for block in question.blocks:
            columns = {
                "id": block.rows["id"],
                "question_id": pa.repeat(block.question_id or _NO_QUESTION, len(block)),
                "is_correct": block.is_correct,
            }
            tables.append(pa.table(columns))
    return tables


def evaluation_lines(result: Metrics) -> Iterator[str]:
    """Yield the lines that `batchrun evaluate` prints."""
    if "questions" in result:
        yield from _question_lines(result)
        yield from _group_lines(result)
        if result.get("comparison"):
            yield from _comparison_lines(result["comparison"])
    if result.get("agreement"):
        yield from _agreement_lines(result["agreement"])


def _shows_each_question(result: Metrics) -> bool:
    """Return whether there are several questions, and few enough to print each."""
    return 1 < len(result["questions"]) <= _MAX_QUESTIONS_SHOWN


def _question_lines(result: Metrics) -> Iterator[str]:
    """Yield the metrics of all rows together, and of each question."""
    questions = result["questions"]
    if len(questions) != 1:
        yield _heading("All rows", result)
        yield from _indented(_metric_lines(result, with_confusion=not _shows_each_question(result)))
    if len(questions) > _MAX_QUESTIONS_SHOWN:
        yield f"--json has the figures of each of the {len(questions):,} questions."
        return
    for question_id, question_metrics in questions.items():
        yield _heading(f"Question {question_id}", question_metrics)
        yield from _indented(_metric_lines(question_metrics, with_confusion=True))


def _group_lines(result: Metrics) -> Iterator[str]:
    """Yield one line for each --by group, or for each group and question."""
    for group_name, group_metrics in result.get("groups", {}).items():
        title = f"{result['by']} {group_name}"
        if _shows_each_question(result):
            for question_id, question_metrics in group_metrics["questions"].items():
                yield _in_one_line(f"{title}, question {question_id}", question_metrics)
        else:
            yield _in_one_line(title, group_metrics)


def _in_one_line(title: str, result: Metrics) -> str:
    return f"{title}: " + "; ".join(_metric_lines(result, with_confusion=False))


def _comparison_lines(comparison: Metrics) -> Iterator[str]:
    yield (
        "On {rows:,} common rows: {accuracy:.1%} here and {other_accuracy:.1%} in the other, a difference of "
        "{difference:+.1%} ({interval[0]:+.1%} to {interval[1]:+.1%}; p = {p_value:.3f}). Only this one is right "
        "in {only_this_right:,}, and only the other in {only_other_right:,}"
    ).format(**comparison)
    if comparison["is_from_review"]:
        yield "  These rows are from a review, so the difference says nothing of the other rows."


def _agreement_lines(result: Metrics) -> Iterator[str]:
    share = _with_interval(result["agreement"], result["interval"])
    yield f"The two outputs agree on {share} of {result['rows']:,} common rows"
    differing = result["differing"]
    for row in differing[:_MAX_DIFFERENCES_SHOWN]:
        key = "/".join(part for part in (row["id"], row["question_id"]) if part)
        this_answer = row["this"][:_MAX_ANSWER_CHARACTERS]
        other_answer = row["other"][:_MAX_ANSWER_CHARACTERS]
        yield f"  {key}: {this_answer!r} here, {other_answer!r} in the other"
    if len(differing) > _MAX_DIFFERENCES_SHOWN:
        yield f"  --json has all {len(differing):,} rows that differ."


def _with_interval(share: float, interval: list[float]) -> str:
    low, high = interval
    return f"{share:.1%} ({low:.1%} to {high:.1%})"


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _heading(title: str, result: Metrics) -> str:
    heading = f"{title}, against {', '.join(result['gold_fields'])}"
    if result["gold_read_as"]:
        heading += f", read as {READING_NAMES[result['gold_read_as']]}"
    return heading


def _metric_lines(result: Metrics, with_confusion: bool) -> Iterator[str]:
    """Yield the metrics of the decisions and of the texts, and then the numbers of rows that were left out."""
    # "Sampled" rows are those that are not from a review. Only they give an unbiased estimate.
    sampled_by_kind = result.get("without_reviewed", result)
    reviewed_by_kind = result.get("reviewed", {})
    for kind, main_metric in _MAIN_METRICS.items():
        sampled = sampled_by_kind[kind]
        if sampled:
            yield f"{sampled['rows']:,} {kind}: {_listed_metrics(sampled, main_metric)}"
            if with_confusion and "confusion" in sampled:
                yield from _confusion_lines(sampled["confusion"])
        reviewed = reviewed_by_kind.get(kind)
        if reviewed:
            yield (
                f"{reviewed['rows']:,} {kind} from a review: {reviewed[main_metric]:.1%} are right. They were the "
                "least confident, so that is no estimate for the other rows"
            )
    yield from _not_counted_lines(result)


def _listed_metrics(kind_metrics: Metrics, main_metric: str) -> str:
    """Return the metrics of decisions or of texts as one phrase, which starts with the main one and its interval."""
    main_name = main_metric.replace("_", " ")
    main_value = _with_interval(kind_metrics[main_metric], kind_metrics["interval"])
    items = [f"{main_name} {main_value}"]
    for key, words in _PERCENT_METRICS.items():
        if key in kind_metrics:
            items.append(f"{words} {kind_metrics[key]:.1%}")
    for key, words in _DECIMAL_METRICS.items():
        if key in kind_metrics:
            items.append(f"{words} {kind_metrics[key]:.3f}")
    return ", ".join(items)


def _not_counted_lines(result: Metrics) -> Iterator[str]:
    if result["error_rows"]:
        yield f"Not counted: {result['error_rows']:,} error rows"
    if result["stale_rows"]:
        yield f"Not counted: {result['stale_rows']:,} stale rows, which answer what is no longer asked"
    if result["seen_rows"]:
        yield f"Not counted: {result['seen_rows']:,} rows that are examples, or that a head was fitted on"
    if result["unmatched_gold"]:
        examples = ", ".join(f"'{value[:_MAX_GOLD_CHARACTERS]}'" for value in result["unmatched_examples"])
        yield f"Not counted: {result['unmatched_gold']:,} rows whose gold value names no option, like {examples}"


def confusion_labels(confusion: dict[str, dict[str, int]]) -> list[str]:
    """Return the labels that are gold or predicted in a confusion matrix, sorted."""
    labels = set(confusion)
    for predicted_counts in confusion.values():
        labels.update(predicted_counts)
    return sorted(labels)


def _confusion_lines(confusion: dict[str, dict[str, int]]) -> Iterator[str]:
    """Yield a confusion matrix as a grid, or only its commonest mistakes if it has too many labels."""
    labels = confusion_labels(confusion)
    if len(labels) > _MAX_LABELS_SHOWN:
        yield from _mistake_lines(confusion)
        return
    column_numbers = " ".join(f"{number:>5}" for number in range(1, len(labels) + 1))
    yield f"{'gold, and given':>24} {column_numbers}"
    for number, gold in enumerate(labels, 1):
        predicted_counts = confusion.get(gold, {})
        cells = " ".join(f"{predicted_counts.get(predicted, '.'):>5}" for predicted in labels)
        yield f"{gold[:21]:>21} {number:>2} {cells}"


def _mistake_lines(confusion: dict[str, dict[str, int]]) -> Iterator[str]:
    mistakes = []
    for gold, predicted_counts in confusion.items():
        for predicted, num_rows in predicted_counts.items():
            if predicted != gold:
                mistakes.append((num_rows, gold, predicted))
    mistakes.sort(reverse=True)
    for num_rows, gold, predicted in mistakes[:_MAX_MISTAKES_SHOWN]:
        yield f"{num_rows:,} of {gold} taken for {predicted}"
