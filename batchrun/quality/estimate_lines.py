"""Formats the estimates of `estimates.py` as the lines that `batchrun estimate` prints."""

from collections.abc import Iterator

from batchrun.quality.estimates import MIN_GOLD_ROWS, Estimates

_LABEL_CHARACTERS = 28
_FIGURE_CHARACTERS = 26


def estimate_lines(result: Estimates) -> Iterator[str]:
    """Yield a small table for each question, and for each of its groups."""
    for question_id, question in result["questions"].items():
        title = f"Question {question_id}" if question_id else "All rows"
        yield from _table_lines(title, question)
        if question["not_asked_rows"]:
            yield f"  These are shares of the asked rows. Its 'if' was false in {question['not_asked_rows']:,}."
        if question["is_by_review_alone"]:
            yield "  The gold rows from outside the review are no random sample, so they stand only for themselves."
        num_assumed = question["assumed_random_rows"]
        if 0 < num_assumed < question["rows"]:
            yield f"  This holds only if the {num_assumed:,} gold rows that no review drew are a random sample."
        for group_name, group in question.get("groups", {}).items():
            yield from _table_lines(f"{title}, {result['by']} {group_name}", group)
    for question_id, cause in result["left_out"].items():
        yield f"No estimate for {question_id or 'the rows without a question'}: {cause}"
    if result["unanswered_rows"]:
        yield f"Not counted: {result['unanswered_rows']:,} rows that are errors or stale"


def _table_lines(title: str, estimates: Estimates) -> Iterator[str]:
    heading = f"{title}: {estimates['rows']:,} rows, with {estimates['gold_rows']:,} gold rows"
    if estimates["gold_rows"] < MIN_GOLD_ROWS:
        yield f"{heading}. An estimate needs {MIN_GOLD_ROWS}"
        return
    yield heading
    yield _line("", "estimate, 95% interval", "from gold alone", "model's labels")
    for label, figure in estimates["shares"].items():
        yield _figure_line(label, figure, ".1%")
    if "mean" in estimates:
        yield _figure_line("(mean)", estimates["mean"], ".3f")


def _figure_line(name: str, figure: Estimates, style: str) -> str:
    def with_interval(value: float, interval: list[float]) -> str:
        low, high = interval
        return f"{value:{style}} ({low:{style}} to {high:{style}})"

    return _line(
        name[:_LABEL_CHARACTERS],
        with_interval(figure["estimate"], figure["interval"]),
        with_interval(figure["gold_only"], figure["gold_only_interval"]),
        f"{figure['model_only']:{style}}",
    )


def _line(name: str, powered: str, from_gold: str, from_model: str) -> str:
    width = _FIGURE_CHARACTERS
    return f"  {name:<{_LABEL_CHARACTERS}} {powered:>{width}} {from_gold:>{width}} {from_model:>16}"
