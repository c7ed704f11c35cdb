"""An output against its gold values, or against another output: as figures, and in words."""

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
from batchrun.quality import beliefs, metrics
from batchrun.quality.graded import Decisions, Question, Questions, without_review
from batchrun.quality.metrics import Figures
from batchrun.quality.readings import READING_NAMES

_NO_QUESTION = "\0"  # For joins, in which a null matches nothing.
_MOST_QUESTIONS_SHOWN = 30
_MOST_LABELS_SHOWN = 12
_MOST_DIFFERENCES_SHOWN = 20
_SHARES = {"macro_f1": "macro F1", "f1": "F1", "normalized_accuracy": "accuracy by normalised score"}


def evaluate(questions: Questions) -> Figures:
    whole = Question()
    for each in questions.values():
        whole.include(each)
    whole.read_as = next(iter(ways)) if len(ways := {x.read_as for x in questions.values()} - {None}) == 1 else None
    return _figures(whole) | {"questions": {name: _figures(each) for name, each in questions.items() if name}}


def _figures(question: Question) -> Figures:
    figures = {
        "gold_fields": sorted(question.fields),
        "gold_read_as": question.read_as,
        "error_rows": question.errors,
        "stale_rows": question.stale,
        "seen_rows": question.seen,
        "unmatched_gold": question.unmatched,
        "unmatched_examples": question.unmatched_examples,
        **_scores(question),
    }
    reviewed = question.part(is_from_review=True)
    if reviewed.blocks:
        figures["reviewed"] = _scores(reviewed)
        figures["without_reviewed"] = _scores(question.part(is_from_review=False))
    return figures


def _scores(question: Question) -> Figures:
    return {
        "decisions": metrics.decision_figures(question.decisions) if question.decisions else None,
        "texts": metrics.text_figures(question.texts) if question.texts else None,
    }


def with_groups(table: pa.Table, column: str) -> pa.Table:
    """With each row's value of that column of the manifest, for `breakdown`."""
    metadata, ids = column_of(table, "metadata"), column_of(table, "id")
    firsts, numbers = distinct(codes_of(metadata), *[codes_of(ids)] * (column.lower() == "id"))
    values = map(_cell, strings_of(ids.take(firsts)), strings_of(metadata.take(firsts)), [column] * len(firsts))
    names = ["(none)" if each is None else each if type(each) is str else json.dumps(each) for each in values]
    return table.append_column("group", pa.array(names, pa.string()).take(numbers))


def breakdown(questions: Questions, column: str) -> Figures:
    """For each value of a column, the figures of the rows that have it."""
    groups: dict[str, Questions] = defaultdict(lambda: defaultdict(Question))
    for name, question in questions.items():
        for block in (*question.decisions, *question.texts):
            for rows in grouped(codes_of(values := column_of(block.rows, "group"))):  # type: ignore[attr-defined]
                group, own = groups[values[rows[0]].as_py()][name], block.take(rows)  # type: ignore[attr-defined]
                group.fields, group.read_as = question.fields, question.read_as
                group.decisions.append(own) if isinstance(own, Decisions) else group.texts.append(own)
    if groups.keys() <= {"(none)"}:
        raise Refusal(f"--by: no judged row has a value in a column '{column}'")
    return {value: evaluate(groups[value]) for value in sorted(groups)}


def _cell(request_id: str, metadata: str, column: str) -> Any:
    value = {"id": request_id} | json.loads(metadata)
    for part in [column] if column.lower() in map(str.lower, value) else column.split("."):
        value = (
            {x.strip().lower(): each for x, each in value.items()}.get(part.lower()) if type(value) is dict else None
        )
    return value


def answers_in(table: pa.Table) -> pa.Table:
    """Of its rows that have one, for `agreement`."""
    answers = pa.table({"answer": pc.utf8_trim_whitespace(table["text"].fill_null(""))})
    for rows, found in beliefs.beliefs_in(table):
        chosen = beliefs.labels_in(table, rows, found)
        texts = ["; ".join(sorted(each)) for each in chosen.to_pylist()] if found.is_multi_label else chosen.values
        answers = with_cells(answers, "answer", rows, texts)
    keyed = {
        "id": table["id"],
        "question_id": table["question_id"].fill_null(_NO_QUESTION),
        "answer": answers["answer"],
    }
    return pa.table(keyed).filter(has_value(table["status"], "ok"))


def _joined(first: list[pa.Table], second: list[pa.Table]) -> pa.Table | None:
    """The rows that both have, with `this` and `other` for their last columns."""
    if not (first and second):
        return None
    ours, theirs = (
        pa.concat_tables(tables).rename_columns(["id", "question_id", name])
        for tables, name in ((first, "this"), (second, "other"))
    )
    return ours.join(theirs, ["id", "question_id"], join_type="inner") or None


def agreement(first: list[pa.Table], second: list[pa.Table]) -> Figures:
    """Of two outputs' answers, on the rows that both have. It needs no gold."""
    if (common := _joined(first, second)) is None:
        raise Refusal("the two outputs have no answered row in common")
    differing = common.filter(pc.not_equal(common["this"], common["other"]))
    rows = differing.sort_by([("id", "ascending"), ("question_id", "ascending")]).to_pylist()
    same = len(common) - len(differing)
    return {
        "rows": len(common),
        "agreement": same / len(common),
        "interval": metrics.interval(same, len(common)),
        "differing": [each | {"question_id": None} if each["question_id"] == _NO_QUESTION else each for each in rows],
    }


def compare(first: Questions, second: Questions) -> Figures:
    """Rows from a review are those that one output doubted, which favours the other. So they are a last resort."""

    def verdicts(questions: Questions) -> list[pa.Table]:
        blocks: list[Any] = [x for each in questions.values() for x in (*each.decisions, *each.texts)]
        return [
            pa.table([x.rows["id"], pa.repeat(x.question_id or _NO_QUESTION, len(x)), x.is_right], ["0", "1", "2"])
            for x in blocks
        ]

    common = _joined(verdicts(without_review(first)), verdicts(second))
    is_from_review = common is None
    if common is None:
        common = _joined(verdicts(first), verdicts(second))
    if common is None:
        raise Refusal("the two outputs have no answered row with a gold value in common")
    figures = metrics.paired_difference(*(np.asarray(common[name]) for name in ("this", "other")))
    return figures | {"is_from_review": is_from_review}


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
        if versus["is_from_review"]:
            yield "  These rows are from a review, so the difference says nothing of the other rows."


def _lines(title: str, figures: Figures, with_confusion: bool) -> Iterator[str]:
    read_as = f", read as {READING_NAMES[figures['gold_read_as']]}" if figures["gold_read_as"] else ""
    yield f"{title}, against {', '.join(figures['gold_fields'])}{read_as}"
    for kind, main in (("decisions", "accuracy"), ("texts", "exact_match")):
        if each := figures.get("without_reviewed", figures)[kind]:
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
        if reviewed := figures.get("reviewed", {}).get(kind):
            yield (
                f"  {reviewed['rows']:,} {kind} from a review: {reviewed[main]:.1%} are right. They were the least "
                "confident, so that is no estimate for the other rows"
            )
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
