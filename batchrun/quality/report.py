"""One HTML page about an output. It has no script and loads nothing, and all of a user's text is escaped."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jinja2

from batchrun.io.schema import Row
from batchrun.quality import beliefs, metrics
from batchrun.quality.calibration import Fit
from batchrun.quality.evaluation import Questions, confusion_labels, evaluate
from batchrun.quality.gold import STALE, Graded
from batchrun.values import LETTERS

_MOST_SECTIONS = 30
_MOST_LABELS = 26
_LEAST_CERTAIN = 25
_ERRORS_OF_A_KIND = 5
_CURVE_POINTS = 200


@dataclass
class Tally:
    """What is kept of one pass over the rows."""

    fits: dict[str | None, Fit]
    rows: int = 0
    for_review: int = 0
    labels: dict[str | None, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    places: dict[str | None, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    decisions: Counter[str | None] = field(default_factory=Counter)
    finish_reasons: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    messages: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    fingerprints: Counter[str] = field(default_factory=Counter)
    _doubts: list[tuple[float, str, str, Row]] = field(default_factory=list)

    def counting(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self.rows += 1
            self.fingerprints[row["fingerprint"]] += 1
            if row["status"] == STALE:
                self.errors[STALE] += 1
                self.messages[STALE] = ["These rows answer what the manifest no longer asks, and are not counted."]
            elif row["status"] != "ok":
                self.errors[row["error_code"]] += 1
                self.messages[row["error_code"]] += [row["error"]] * (
                    self.errors[row["error_code"]] <= _ERRORS_OF_A_KIND
                )
            elif row["kind"] == "decision":
                self._count_decision(row)
            else:
                self.finish_reasons[row["finish_reason"]] += 1
            yield row

    def confidence(self, row: Row) -> float:
        fit = self.fits.get(row["question_id"])
        return beliefs.confidence(row, fit.temperature if fit else 1.0)

    @property
    def least_certain(self) -> list[Row]:
        return [entry[-1] for entry in sorted(self._doubts, reverse=True)]

    def _count_decision(self, row: Row) -> None:
        name, sure = row["question_id"], self.confidence(row)
        self.decisions[name] += 1
        self.labels[name].update(beliefs.labels(row) or ["(none)"])
        if row["choice_index"] is not None and len(row["choices"]) <= len(LETTERS):
            self.places[name][f"option {LETTERS[row['choice_index']]}"] += 1
        self.for_review += name in self.fits and self.fits[name].needs_review(sure)
        push = heapq.heappush if len(self._doubts) < _LEAST_CERTAIN else heapq.heappushpop
        push(self._doubts, (-sure, row["id"], name or "", row))


def disputed(questions: Questions, tally: Tally) -> list[Graded]:
    """The gold rows on which the model is surest of another answer."""
    wrong = (each for question in questions.values() for each in question.decisions if not each.is_right)
    return heapq.nlargest(_LEAST_CERTAIN, wrong, lambda each: (tally.confidence(each.row), each.key[0]))


def page(title: str, tally: Tally, questions: Questions, texts: dict[Any, str], **facts: Any) -> str:
    """`texts` has the input of some rows, by key."""
    names = sorted({*tally.labels, *questions}, key=lambda name: name or "")
    groups = [[name] for name in names] if len(names) <= _MOST_SECTIONS else [names]
    gold = {each.key: beliefs.labels(each.row, each.gold) for one in questions.values() for each in one.decisions}
    doubts, disputes = (
        [
            {"row": row, "label": beliefs.labels(row), "confidence": tally.confidence(row)}
            | {"gold": gold.get(key := (row["id"], row["question_id"])), "text": texts.get(key)}
            for row in rows
        ]
        for rows in (tally.least_certain, [each.row for each in disputed(questions, tally)])
    )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"percent": "{:.1%}".format, "number": "{:,}".format}
    sections = [_section(group, tally, questions) for group in groups if group]
    template = environment.get_template("report.html.jinja")
    return template.render(title=title, tally=tally, sections=sections, doubts=doubts, disputes=disputes, **facts)


def _section(names: list[str | None], tally: Tally, questions: Questions) -> dict[str, Any]:
    own = {name: questions[name] for name in names if name in questions}
    graded = [each for question in own.values() for each in question.decisions]
    labels, places = (sum((counts[name] for name in names), Counter[str]()) for counts in (tally.labels, tally.places))
    total = sum(tally.decisions[name] for name in names)
    if places and len(labels) > max(total / 2, _MOST_LABELS):  # Each row has options of its own.
        labels = places
    figures = evaluate(own) if own else None
    confusion = figures["decisions"].get("confusion") if figures and graded else None
    return {
        "title": "All questions" if names[1:] else f"Question: {names[0]}" if names[0] else "All rows",
        "total": total,
        "labels": labels.most_common(_MOST_LABELS),
        "more_labels": max(len(labels) - _MOST_LABELS, 0),
        "figures": figures,
        "fit": None if names[1:] else tally.fits.get(names[0]),
        "classes": classes if confusion and len(classes := confusion_labels(confusion)) <= _MOST_LABELS else None,
        "plots": _plots(graded, tally) if graded else None,
    }


def _plots(graded: list[Graded], tally: Tally) -> dict[str, Any]:
    rights, shown = [each.is_right for each in graded], [tally.confidence(each.row) for each in graded]
    stored = [beliefs.confidence(each.row) for each in graded]
    curve = metrics.coverage_curve(shown, rights)
    return {
        "stored": metrics.reliability(stored, rights),
        "calibrated": metrics.reliability(shown, rights) if shown != stored else [],
        "coverage": [(rows / len(graded), right) for _, rows, right in curve[:: -(len(curve) // _CURVE_POINTS + 1)]],
        "rows": len(graded),
    }
