"""Formats the metrics of `evaluation.py` as the lines that `batchrun evaluate` prints."""

from collections.abc import Iterator

from batchrun.quality.metrics import Metrics
from batchrun.quality.readings import READING_NAMES

_MAX_QUESTIONS_SHOWN = 30
_MAX_LABELS_SHOWN = 12
_MAX_ITEMS_SHOWN = 100  # This is the most classes or fields to list.
_MAX_MISTAKES_SHOWN = 5
_MAX_DIFFERENCES_SHOWN = 20
_MAX_ANSWER_CHARACTERS = 60
_MAX_GOLD_CHARACTERS = 40
_MAIN_METRICS = {"decisions": "accuracy", "texts": "exact_match"}  # The headline metric for each kind of row.
_CLASS_METRICS = ("precision", "recall", "f1")
# The other metrics' keys, with the words that are printed for them.
_PERCENT_METRICS = {"macro_f1": "macro F1", "f1": "F1", "normalized_accuracy": "accuracy by normalised score"}
_DECIMAL_METRICS = {
    "kappa": "Cohen's kappa",
    "calibration_error": "calibration error",
    "mean_absolute_error": "mean absolute error",
}


def evaluation_lines(result: Metrics) -> Iterator[str]:
    """Yield the lines that `batchrun evaluate` prints."""
    if "questions" in result:
        yield from _question_lines(result)
        yield from _group_lines(result)
        if result.get("comparison"):
            yield from _comparison_lines(result["comparison"])
    yield from _lines_without_gold(result)
    for group_name, metrics in result.get("groups_without_gold", {}).items():
        yield f"{result['by']} {group_name}"
        yield from _indented(_lines_without_gold(metrics))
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
        yield from _indented(_metric_lines(result, with_details=not _shows_each_question(result)))
    if len(questions) > _MAX_QUESTIONS_SHOWN:
        yield f"--json has the figures of each of the {len(questions):,} questions."
        return
    for question_id, question_metrics in questions.items():
        yield _heading(f"Question {question_id}", question_metrics)
        yield from _indented(_metric_lines(question_metrics, with_details=True))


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
    return f"{title}: " + "; ".join(_metric_lines(result, with_details=False))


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


def _metric_lines(result: Metrics, with_details: bool) -> Iterator[str]:
    """Yield the metrics of the decisions and of the texts, and then the numbers of rows that were left out."""
    # "Sampled" rows are those that are not from a review. Only they give an unbiased estimate.
    sampled_by_kind = result.get("without_reviewed", result)
    reviewed_by_kind = result.get("reviewed", {})
    for kind, main_metric in _MAIN_METRICS.items():
        sampled = sampled_by_kind[kind]
        if sampled:
            yield f"{sampled['rows']:,} {kind}: {_listed_metrics(sampled, main_metric)}"
            if with_details:
                yield from _detail_lines(sampled)
        reviewed = reviewed_by_kind.get(kind)
        if reviewed:
            yield (
                f"{reviewed['rows']:,} {kind} from a review: {reviewed[main_metric]:.1%} are right. They were the "
                "least confident, so that is no estimate for the other rows"
            )
    if result.get("has_outgrown_review"):
        yield "That review was drawn from only part of today's table. Give every review's file, or draw a new one"
    yield from _not_counted_lines(result)


def _detail_lines(metrics: Metrics) -> Iterator[str]:
    """Yield what follows the first line about decisions or texts."""
    if metrics.get("is_weighted"):
        yield "Rows from the review are weighted by how they were drawn, so the metrics estimate the whole table's"
    if "extract" in metrics:
        vote = f", by a majority of {metrics['samples']} samples" if "samples" in metrics else ""
        rule = metrics["extract"]
        yield f"Answers are extracted by the rule {rule}{vote}; {metrics['without_answer']:,} rows have none"
    if "first_option" in metrics:
        yield "The first option is chosen in {chosen:.1%}, and is right in {gold:.1%}".format(**metrics["first_option"])
    if metrics.get("classes"):
        yield from _class_lines(metrics["classes"])
    if "confusion" in metrics:
        yield from _confusion_lines(metrics["confusion"])
    for name, field in list(metrics.get("fields", {}).items())[:_MAX_ITEMS_SHOWN]:
        yield f"Field {name}: {_with_interval(field['accuracy'], field['interval'])}"


def _class_lines(classes: Metrics) -> Iterator[str]:
    if len(classes) > _MAX_ITEMS_SHOWN:
        yield f"--json has the precision, recall and F1 of each of the {len(classes):,} classes"
        return
    yield f"{'class':>24} {'precision':>10} {'recall':>7} {'F1':>7} {'gold rows':>10}"
    for label, metrics in classes.items():
        precision, recall, f1 = ("-" if metrics[key] is None else f"{metrics[key]:.1%}" for key in _CLASS_METRICS)
        yield f"{label[:24]:>24} {precision:>10} {recall:>7} {f1:>7} {metrics['gold_rows']:>10,}"


def _lines_without_gold(metrics: Metrics) -> Iterator[str]:
    yield from _likelihood_lines(metrics.get("likelihoods", {}))
    yield from _order_lines(metrics.get("order", {}))


def _title_of(question_id: str) -> str:
    return f"Question {question_id}" if question_id else "All rows"


def _likelihood_lines(by_question: Metrics) -> Iterator[str]:
    for question_id, metrics in list(by_question.items())[:_MAX_QUESTIONS_SHOWN]:
        line = f"{_title_of(question_id)}: perplexity {metrics['perplexity']:,.3f}"
        if "bits_per_byte" in metrics:
            line += f", {metrics['bits_per_byte']:.4f} bits per byte"
        line += f", over {metrics['tokens']:,} tokens of {metrics['rows']:,} texts"
        if "greedy" in metrics:
            line += f", of which {_with_interval(metrics['greedy'], metrics['greedy_interval'])} are greedy"
        yield line


def _order_lines(by_question: Metrics) -> Iterator[str]:
    for question_id, metrics in list(by_question.items())[:_MAX_QUESTIONS_SHOWN]:
        follows = _with_interval(metrics["same_position"], metrics["same_position_interval"])
        yield (
            f"{_title_of(question_id)}, as the options rotate in {metrics['rows']:,} rows: the answer stays in "
            f"{metrics['same_option']:.1%}, and follows the position in {follows}. The first position is chosen "
            f"{metrics['first_position']:.1%} of the time"
        )


def _listed_metrics(kind_metrics: Metrics, main_metric: str) -> str:
    """Return the metrics of decisions or of texts as one phrase, which starts with the main one and its interval."""
    main_name = main_metric.replace("_", " ")
    main_value = _with_interval(kind_metrics[main_metric], kind_metrics["interval"])
    items = [f"{main_name} {main_value}"]
    for key, words in _PERCENT_METRICS.items():
        if key in kind_metrics:
            items.append(f"{words} {kind_metrics[key]:.1%}")
    for key, words in _DECIMAL_METRICS.items():
        if kind_metrics.get(key) is not None:
            items.append(f"{words} {kind_metrics[key]:.3f}")
    items += [f"pass@{k} {share:.1%}" for k, share in kind_metrics.get("pass_at", {}).items()]
    return ", ".join(items)


def _not_counted_lines(result: Metrics) -> Iterator[str]:
    if result["error_rows"]:
        yield f"Not counted: {result['error_rows']:,} error rows"
    if result["stale_rows"]:
        yield f"Not counted: {result['stale_rows']:,} stale rows, which answer what is no longer asked"
    if result["not_asked_rows"]:
        yield f"Not counted: {result['not_asked_rows']:,} rows with a gold value whose question's 'if' was false"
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
