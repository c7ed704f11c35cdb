"""Evaluates a job's results (its "output") against gold values, or against the results of another job.

A gold value is a row's known right answer. The rows arrive already paired with their gold values, in batches called
blocks, grouped by question (`GradedQuestions` in `graded.py`). A row is either a decision, which chooses among
options, or a generated text. The rows of a review that has no weights are a biased sample, so they are reported
separately.

The returned dicts are what `batchrun evaluate --json` prints. `evaluation_lines.py` formats them as text.
"""

import json
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import codes_of, column_of, distinct, grouped, has_value, with_cells
from batchrun.core.errors import Refusal
from batchrun.core.kinds import DECISION, GENERATION
from batchrun.io.keys import strings_of
from batchrun.quality import decisions, metrics
from batchrun.quality.graded import Decisions, GradedQuestion, GradedQuestions, weights_of, without_review
from batchrun.quality.metrics import Metrics
from batchrun.quality.text_metrics import text_metrics

_NO_QUESTION = "\0"  # Replaces a null question id in joins, because Arrow never matches null keys.
NO_GROUP = "(none)"  # The group name for rows that have no value in the column that --by names.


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
        "not_asked_rows": question.not_asked,
        "seen_rows": question.seen,
        "unmatched_gold": question.unmatched,
        "unmatched_examples": question.unmatched_examples,
        **_metrics_by_kind(question),
    }
    reviewed = question.part(is_from_review=True)
    if reviewed.blocks:
        result["has_outgrown_review"] = question.has_outgrown_review
        result["reviewed"] = _metrics_by_kind(reviewed)
        result["without_reviewed"] = _metrics_by_kind(question.part(is_from_review=False))
    return result


def _metrics_by_kind(question: GradedQuestion) -> Metrics:
    return {
        "decisions": metrics.decision_metrics(question.decisions) if question.decisions else None,
        "texts": text_metrics(question.texts) if question.texts else None,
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
        return NO_GROUP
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
    if groups.keys() <= {NO_GROUP}:
        raise Refusal(f"--by: no judged row has a value in a column '{column}'")
    return {group_name: evaluate(groups[group_name]) for group_name in sorted(groups)}


def answers_in(table: pa.Table) -> pa.Table:
    """Return the id, the question id and the answer as text of each answered row, for `agreement`."""
    texts = pc.coalesce(table["answer"], table["text"]) if "answer" in table.schema.names else table["text"]
    answers = pa.table({"answer": pc.utf8_trim_whitespace(texts.fill_null(""))})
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
    has_answer = has_value(table["kind"], DECISION) | has_value(table["kind"], GENERATION)
    return pa.table(columns).filter(has_answer & has_value(table["status"], "ok"))


def _common_rows(first: list[pa.Table], second: list[pa.Table]) -> pa.Table | None:
    """Join tables of ids, question ids and values, or return None if they have no row in common.

    The two sides' values become the columns `this` and `other`. The first side's further columns are kept.
    """
    if not first or not second:
        return None
    this_side = pa.concat_tables(first)
    this_side = this_side.rename_columns(["id", "question_id", "this", *this_side.schema.names[3:]])
    other_side = pa.concat_tables(second).select([0, 1, 2]).rename_columns(["id", "question_id", "other"])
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

    A review favours the rows that one output was least confident about, which biases the comparison towards the other
    output. So its rows are used only if they have weights, or if the two have no other rows in common.
    """
    common = _common_rows(_correctness_tables(without_review(first)), _correctness_tables(second))
    is_from_review = common is None
    if common is None:
        common = _common_rows(_correctness_tables(first), _correctness_tables(second))
    if common is None:
        raise Refusal("the two outputs have no answered row with a gold value in common")
    this, other, weights = (np.asarray(common[name]) for name in ("this", "other", "weight"))
    is_uniform = (weights == 1).all()
    result = metrics.paired_difference(this, other) if is_uniform else metrics.weighted_difference(this, other, weights)
    result["is_from_review"] = is_from_review
    return result


def _correctness_tables(questions: GradedQuestions) -> list[pa.Table]:
    """Return one table of id, question id, `is_correct` and weight for each block of rows."""
    tables = []
    for question in questions.values():
        for block in question.blocks:
            columns = {
                "id": block.rows["id"],
                "question_id": pa.repeat(block.question_id or _NO_QUESTION, len(block)),
                "is_correct": block.is_correct,
                "weight": weights_of(block),
            }
            tables.append(pa.table(columns))
    return tables
