"""An output against its gold values, or against another output: as figures, and in words."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from batchrun.errors import Refusal
from batchrun.io.schema import Row
from batchrun.quality import beliefs, metrics
from batchrun.quality.gold import Question
from batchrun.quality.metrics import Figures

Questions = dict[str | None, Question]

_MOST_QUESTIONS_SHOWN = 30
_MOST_LABELS_SHOWN = 12
_MOST_DIFFERENCES_SHOWN = 20
_SHARES = {"macro_f1": "macro F1", "f1": "F1", "normalized_accuracy": "accuracy by normalised score"}
_READ_AS = {"text": "the option's text", "letter": "letters", "index": "places from 0", "number": "places from 1"}


def evaluate(questions: Questions) -> Figures:
    whole = Question()
    for each in questions.values():
        whole.fields |= each.fields
        whole.decisions += each.decisions
        whole.texts += each.texts
        whole.unmatched += each.unmatched
        whole.errors += each.errors
        whole.stale += each.stale
        whole.seen += each.seen
    whole.read_as = next(iter(ways)) if len(ways := {x.read_as for x in questions.values()} - {None}) == 1 else None
    return _figures(whole) | {"questions": {name: _figures(each) for name, each in questions.items() if name}}


def _figures(question: Question) -> Figures:
    return {
        "gold_fields": sorted(question.fields),
        "gold_read_as": question.read_as,
        "error_rows": question.errors,
        "stale_rows": question.stale,
        "seen_rows": question.seen,
        "unmatched_gold": len(question.unmatched),
        "unmatched_examples": list(dict.fromkeys(map(str, question.unmatched)))[:3],
        "decisions": metrics.decision_figures(question.decisions) if question.decisions else None,
        "texts": metrics.text_figures(question.texts) if question.texts else None,
    }


def breakdown(questions: Questions, column: str) -> Figures:
    """For each value of a column, the figures of the rows that have it."""
    groups: dict[str, Questions] = defaultdict(lambda: defaultdict(Question))
    for name, question in questions.items():
        for graded in (*question.decisions, *question.texts):
            value = _cell(graded.row, column)
            group = groups["(none)" if value is None else value if type(value) is str else json.dumps(value)][name]
            group.fields, group.read_as = question.fields, question.read_as
            (group.decisions if graded.row["kind"] == "decision" else group.texts).append(graded)
    if groups.keys() <= {"(none)"}:
        raise Refusal(f"--by: no judged row has a value in a column '{column}'")
    return {value: evaluate(groups[value]) for value in sorted(groups)}


def _cell(row: Row, column: str) -> Any:
    value = {"id": row["id"]} | json.loads(row["metadata"])
    for part in [column] if column.lower() in map(str.lower, value) else column.split("."):
        value = (
            {x.strip().lower(): each for x, each in value.items()}.get(part.lower()) if type(value) is dict else None
        )
    return value


def agreement(first: Iterable[Row], second: Iterable[Row]) -> Figures:
    """Of two outputs' answers, on the rows that both have. It needs no gold."""
    ours, theirs = (
        {(x["id"], x["question_id"]): _answer(x) for x in rows if x["status"] == "ok"} for rows in (first, second)
    )
    if not (common := sorted((key for key in ours if key in theirs), key=lambda key: (key[0], key[1] or ""))):
        raise Refusal("the two outputs have no answered row in common")
    differing = [
        {"id": key[0], "question_id": key[1], "this": ours[key], "other": theirs[key]}
        for key in common
        if ours[key] != theirs[key]
    ]
    same = len(common) - len(differing)
    return {
        "rows": len(common),
        "agreement": same / len(common),
        "interval": metrics.interval(same, len(common)),
        "differing": differing,
    }


def _answer(row: Row) -> str:
    return "; ".join(sorted(beliefs.labels(row))) if row["kind"] == "decision" else (row["text"] or "").strip()


def compare(first: Questions, second: Questions) -> Figures:
    ours, theirs = (
        {each.key: each.is_right for question in output.values() for each in question.decisions}
        | {each.key: metrics.is_exact(each) for question in output.values() for each in question.texts}
        for output in (first, second)
    )
    if not (common := [key for key in ours if key in theirs]):
        raise Refusal("the two outputs have no answered row with a gold value in common")
    return metrics.paired_difference([ours[key] for key in common], [theirs[key] for key in common])


def evaluation_lines(figures: Figures) -> Iterator[str]:
    yield from _gold_lines(figures) if "questions" in figures else ()
    if found := figures.get("agreement"):
        shares = "{agreement:.1%} ({interval[0]:.1%} to {interval[1]:.1%})".format(**found)
        yield f"The two outputs agree on {shares} of {found['rows']:,} common rows"
        for each in found["differing"][:_MOST_DIFFERENCES_SHOWN]:
            key = "/".join(filter(None, [each["id"], each["question_id"]]))
            yield f"  {key}: {each['this'][:60]!r} here, {each['other'][:60]!r} in the other"
        if len(found["differing"]) > _MOST_DIFFERENCES_SHOWN:
            yield f"  --json has all {len(found['differing']):,} rows that differ."


def _gold_lines(figures: Figures) -> Iterator[str]:
    questions = figures["questions"]
    if len(questions) != 1:
        yield from _lines("All rows", figures, with_confusion=not 1 < len(questions) <= _MOST_QUESTIONS_SHOWN)
    for name, each in questions.items() if len(questions) <= _MOST_QUESTIONS_SHOWN else ():
        yield from _lines(f"Question {name}", each, with_confusion=True)
    if len(questions) > _MOST_QUESTIONS_SHOWN:
        yield f"--json has the figures of each of the {len(questions):,} questions."
    for value, group in figures.get("groups", {}).items():
        for name, each in (
            group["questions"] if 1 < len(questions) <= _MOST_QUESTIONS_SHOWN else {None: group}
        ).items():
            title = f"{figures['by']} {value}" + f", question {name}" * (name is not None)
            yield f"{title}:{';'.join(line[1:] for line in list(_lines('', each, with_confusion=False))[1:])}"
    if versus := figures.get("comparison"):
        yield (
            "On {rows:,} common rows: {accuracy:.1%} here and {other_accuracy:.1%} in the other, a difference of "
            "{difference:+.1%} ({interval[0]:+.1%} to {interval[1]:+.1%}; p = {p_value:.3f}). Only this one is right "
            "in {only_this_right:,}, and only the other in {only_other_right:,}"
        ).format(**versus)


def _lines(title: str, figures: Figures, with_confusion: bool) -> Iterator[str]:
    read_as = f", read as {_READ_AS[figures['gold_read_as']]}" if figures["gold_read_as"] else ""
    yield f"{title}, against {', '.join(figures['gold_fields'])}{read_as}"
    for kind, main in (("decisions", "accuracy"), ("texts", "exact_match")):
        if each := figures[kind]:
            parts = [
                f"{main.replace('_', ' ')} {each[main]:.1%} ({each['interval'][0]:.1%} to {each['interval'][1]:.1%})"
            ]
            parts += [f"{words} {each[name]:.1%}" for name, words in _SHARES.items() if name in each]
            parts += [
                f"{n.replace('_', ' ')} {each[n]:.3f}"
                for n in ("calibration_error", "mean_absolute_error")
                if n in each
            ]
            yield f"  {each['rows']:,} {kind}: {', '.join(parts)}"
            yield from _confusion_lines(each["confusion"]) if with_confusion and "confusion" in each else ()
    if figures["error_rows"]:
        yield f"  Not counted: {figures['error_rows']:,} error rows"
    if figures["stale_rows"]:
        yield f"  Not counted: {figures['stale_rows']:,} stale rows, which answer what is no longer asked"
    if figures["seen_rows"]:
        yield f"  Not counted: {figures['seen_rows']:,} rows that are examples, or that a head was fitted on"
    if figures["unmatched_gold"]:
        examples = ", ".join(f"'{each[:40]}'" for each in figures["unmatched_examples"])
        yield f"  Not counted: {figures['unmatched_gold']:,} rows whose gold value names no option, like {examples}"


def confusion_labels(confusion: dict[str, dict[str, int]]) -> list[str]:
    return sorted({*confusion, *(given for row in confusion.values() for given in row)})


def _confusion_lines(confusion: dict[str, dict[str, int]]) -> Iterator[str]:
    labels = confusion_labels(confusion)
    if len(labels) > _MOST_LABELS_SHOWN:
        errors = [
            (count, gold, given) for gold, row in confusion.items() for given, count in row.items() if given != gold
        ]
        yield from (
            f"  {count:,} of {gold} taken for {given}" for count, gold, given in sorted(errors, reverse=True)[:5]
        )
        return
    yield f"  {'gold, and given':>24} " + " ".join(f"{number:>5}" for number in range(1, len(labels) + 1))
    for number, gold in enumerate(labels, 1):
        cells = " ".join(f"{confusion.get(gold, {}).get(given, '.'):>5}" for given in labels)
        yield f"  {gold[:21]:>21} {number:>2} {cells}"
