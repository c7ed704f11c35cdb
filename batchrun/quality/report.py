"""One HTML page about an output. It has no script and loads nothing, and all of a user's text is escaped."""

from collections import Counter
from typing import Any

import jinja2
import numpy as np

from batchrun.quality import beliefs, metrics
from batchrun.quality.evaluation import confusion_labels, evaluate
from batchrun.quality.graded import Decisions, Questions, outcomes_of, without_review
from batchrun.quality.tally import MOST_LABELS_COUNTED, Doubt, Tally

_MOST_SECTIONS = 30
_MOST_LABELS = 26
_CURVE_POINTS = 200


def sections_of(tally: Tally, questions: Questions) -> list[dict[str, Any]]:
    names = sorted({*tally.labels, *questions}, key=lambda name: name or "")
    groups = [[name] for name in names] if len(names) <= _MOST_SECTIONS else [names]
    return [_section(group, tally, questions) for group in groups if group]


def page(title: str, tally: Tally, lists: dict[str, list[Doubt]], texts: dict[Any, str], **facts: Any) -> str:
    """`lists` has the `doubts` and the `disputes`, and `texts` the input of their rows, by key."""
    facts |= {
        name: [each._asdict() | {"label": beliefs.labels(each.row), "text": texts.get(each.key)} for each in rows]
        for name, rows in lists.items()
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"percent": "{:.1%}".format, "number": "{:,}".format}
    template = environment.get_template("report.html.jinja")
    return template.render(title=title, tally=tally, **facts)


def _section(names: list[str | None], tally: Tally, questions: Questions) -> dict[str, Any]:
    own = {name: questions[name] for name in names if name in questions}
    graded = [each for question in without_review(own).values() for each in question.decisions]
    labels, places = (sum((counts[name] for name in names), Counter[str]()) for counts in (tally.labels, tally.places))
    total = sum(tally.decisions[name] for name in names)
    if places and len(labels) > max(
        min(total / 2, MOST_LABELS_COUNTED - 1), _MOST_LABELS
    ):  # Each row has options of its own.
        labels = places
    figures = evaluate(own) if own else None
    if figures:
        figures |= figures.get("without_reviewed", {})
    confusion = figures["decisions"].get("confusion") if figures and graded else None
    return {
        "title": "All questions" if names[1:] else f"Question: {names[0]}" if names[0] else "All rows",
        "total": total,
        "labels": labels.most_common(_MOST_LABELS),
        "more_labels": max(len(labels) - _MOST_LABELS, 0),
        "figures": figures,
        "fit": None if names[1:] else tally.corrections.fits.get(names[0]),
        "classes": classes if confusion and len(classes := confusion_labels(confusion)) <= _MOST_LABELS else None,
        "plots": _plots(graded, tally) if graded else None,
    }


def _plots(graded: list[Decisions], tally: Tally) -> dict[str, Any]:
    shown, rights = outcomes_of(graded)
    plots: dict[str, Any] = {"stored": metrics.reliability(shown, rights), "calibrated": [], "rows": len(rights)}
    if any(tally.temperature_of(each.question_id) != 1 for each in graded):
        np.concatenate([x.beliefs.confidences(tally.temperature_of(x.question_id)) for x in graded], out=shown)
        plots["calibrated"] = metrics.reliability(shown, rights)
    curve = metrics.coverage_curve(shown, rights, _CURVE_POINTS, from_top=False)
    return plots | {"coverage": [(rows / len(rights), right) for _, rows, right in curve]}
