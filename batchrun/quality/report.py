"""Renders the HTML report on a job's results, from the template report.html.jinja.

The page has no script and loads nothing, and all of a user's text is escaped.

A decision is an answer that is chosen among options, and a gold value is a row's known right answer. The rows of a
review that has no weights are a biased sample, so plots and headline metrics leave them out.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from batchrun.quality import decisions, metrics
from batchrun.quality.calibration import Fit
from batchrun.quality.evaluation import evaluate
from batchrun.quality.evaluation_lines import confusion_labels
from batchrun.quality.graded import Decisions, GradedQuestions, outcomes_of, without_review
from batchrun.quality.metrics import Metrics, ReliabilityBin
from batchrun.quality.tally import MAX_LABELS_COUNTED, ListedRow, Tally

_MAX_SECTIONS = 30
_MAX_LABELS_SHOWN = 26
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Plots:
    """The points of a section's two plots: the reliability diagram, and accuracy against coverage."""

    num_rows: int
    stored: list[ReliabilityBin]  # The reliability bins before temperature scaling.
    calibrated: list[ReliabilityBin]  # The bins after temperature scaling, or empty if no temperature applies.
    coverage: list[tuple[float, float]]  # Pairs of (fraction of rows kept, their accuracy), keeping the most confident.


@dataclass(frozen=True)
class Section:
    """The part of the page about one question, or about all if there are many."""

    title: str
    num_decisions: int
    label_counts: list[tuple[str, int]]  # The most often predicted labels, with their counts.
    num_rarer_labels: int  # The number of predicted labels that did not fit into `label_counts`.
    metrics: Metrics | None  # None without gold values.
    fit: Fit | None  # The question's calibrated temperature and review threshold, if it has them.
    confusion_labels: list[str] | None  # None if no confusion matrix is shown.
    plots: Plots | None


def sections_of(tally: Tally, questions: GradedQuestions) -> list[Section]:
    """Return a section for each question, or one for all if there are too many."""
    question_ids = sorted(tally.label_counts.keys() | questions.keys(), key=lambda question_id: question_id or "")
    if len(question_ids) > _MAX_SECTIONS:
        return [_section(question_ids, tally, questions)]
    return [_section([question_id], tally, questions) for question_id in question_ids]


def page(title: str, tally: Tally, lists: dict[str, list[ListedRow]], texts: dict[Any, str], **facts: Any) -> str:
    """Return the page's HTML.

    `lists` has two entries: "doubts", the least confident rows, and "disputes", the rows that most confidently disagree
    with their gold labels. `texts` maps the key of each of those rows to its input text. `facts` are the template's
    other variables, which the comment at its top describes.
    """
    for list_name, listed_rows in lists.items():
        facts[list_name] = [_table_row(listed, texts.get(listed.key)) for listed in listed_rows]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["number"] = "{:,}".format
    template = environment.get_template("report.html.jinja")
    html = template.render(title=title, tally=tally, **facts)
    return html.lstrip()  # The blank lines between the macros would come before the doctype.


def _table_row(listed: ListedRow, text: str | None) -> dict[str, Any]:
    return {
        "id": listed.row["id"],
        "question_id": listed.row["question_id"] or "",
        "text": text or "",
        "predicted": decisions.labels(listed.row),
        "confidence": listed.confidence,
        "gold": listed.gold or [],
    }


def _section(question_ids: list[str | None], tally: Tally, all_questions: GradedQuestions) -> Section:
    questions = {name: all_questions[name] for name in question_ids if name in all_questions}
    sampled_blocks = [block for question in without_review(questions).values() for block in question.decisions]
    num_decisions = sum(tally.decision_counts[question_id] for question_id in question_ids)
    label_counts = _label_counts(question_ids, tally, num_decisions)

    section_metrics = None
    shown_labels = None
    if questions:
        section_metrics = evaluate(questions)
        section_metrics |= section_metrics.get("without_reviewed", {})  # The headline leaves a review's rows out.
        if sampled_blocks:
            shown_labels = _labels_of_shown_confusion(section_metrics["decisions"])

    return Section(
        title=_title(question_ids),
        num_decisions=num_decisions,
        label_counts=label_counts.most_common(_MAX_LABELS_SHOWN),
        num_rarer_labels=max(len(label_counts) - _MAX_LABELS_SHOWN, 0),
        metrics=section_metrics,
        fit=tally.corrections.fits.get(question_ids[0]) if len(question_ids) == 1 else None,
        confusion_labels=shown_labels,
        plots=_plots(sampled_blocks, tally) if sampled_blocks else None,
    )


def _title(question_ids: list[str | None]) -> str:
    if len(question_ids) > 1:
        return "All questions"
    if question_ids[0]:
        return f"Question: {question_ids[0]}"
    return "All rows"


def _label_counts(question_ids: list[str | None], tally: Tally, num_decisions: int) -> Counter[str]:
    """Count the predictions by label, or by their option's letter where each row has options of its own."""
    label_counts = Counter[str]()
    letter_counts = Counter[str]()
    for question_id in question_ids:
        label_counts.update(tally.label_counts[question_id])
        letter_counts.update(tally.letter_counts[question_id])
    labels_seldom_repeat = len(label_counts) > num_decisions / 2 or len(label_counts) >= MAX_LABELS_COUNTED
    has_too_many_labels = len(label_counts) > _MAX_LABELS_SHOWN
    if letter_counts and labels_seldom_repeat and has_too_many_labels:
        return letter_counts
    return label_counts


def _labels_of_shown_confusion(decision_metrics: Metrics) -> list[str] | None:
    """Return the labels of the confusion matrix, or None if there is none or it is too large to show."""
    labels = confusion_labels(decision_metrics.get("confusion", {}))
    return labels if 0 < len(labels) <= _MAX_LABELS_SHOWN else None


def _plots(blocks: list[Decisions], tally: Tally) -> Plots:
    outcomes = outcomes_of(blocks)
    num_rows = len(outcomes.is_correct)
    stored = metrics.reliability(outcomes)
    calibrated = []
    if any(tally.temperature_of(block.question_id) != 1 for block in blocks):
        # Overwrite the stored confidences in place to save memory. The coverage curve then uses the calibrated ones.
        np.concatenate(
            [block.probabilities.confidences(tally.temperature_of(block.question_id)) for block in blocks],
            out=outcomes.confidences,
        )
        calibrated = metrics.reliability(outcomes)
    curve = metrics.coverage_curve(outcomes, _CURVE_POINTS, from_top=False)
    coverage = [(point.num_rows / curve[0].num_rows, point.accuracy) for point in curve]
    return Plots(num_rows=num_rows, stored=stored, calibrated=calibrated, coverage=coverage)
