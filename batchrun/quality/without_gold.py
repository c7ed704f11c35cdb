"""Gathers the metrics that need no gold values: the perplexity of a corpus, and how far answers follow the order."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from batchrun.core.columns import codes_of, column_of, grouped, has_value, is_filled
from batchrun.core.likelihoods import bits_per_byte_of, perplexity_of
from batchrun.core.verdicts import rotation_shifts
from batchrun.quality.decisions import MULTI_LABEL, lengths_of
from batchrun.quality.metrics import Metrics, interval

COLUMNS = ("loglikelihood", "is_greedy", "scored_tokens", "scored_bytes", "rotation_probabilities")


@dataclass
class UngradedMetrics:
    """Sums by question id, which are filled in as the caller iterates over `count_while_iterating(tables)`."""

    _likelihoods: dict[str, dict[str, float]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(float)))
    _orders: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    _groups: dict[str, "UngradedMetrics"] = field(default_factory=lambda: defaultdict(UngradedMetrics))

    def count_while_iterating(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Count each table and yield it unchanged. A table may have the `group` column of `evaluation.with_groups`."""
        for table in tables:
            has_any = self._count(table)
            if has_any and "group" in table.schema.names:
                groups = column_of(table, "group")
                for rows in grouped(codes_of(groups)):
                    self._groups[groups[rows[0]].as_py()]._count(table.take(rows))
            yield table

    def _count(self, table: pa.Table) -> bool:
        """Add a table's rows, and return whether any of them counted."""
        is_answered = has_value(table["status"], "ok")
        is_scored = is_answered & is_filled(table["loglikelihood"])
        is_rotated = is_answered & is_filled(table["rotation_probabilities"])
        is_rotated &= ~has_value(table["type"], MULTI_LABEL)  # Its rotations swap yes and no, not its options.
        for question_id, rows in _by_question(table, is_scored):
            self._count_likelihoods(self._likelihoods[question_id], rows)
        for question_id, rows in _by_question(table, is_rotated):
            self._count_orders(self._orders[question_id], rows)
        return bool(is_scored.any() or is_rotated.any())

    def _count_likelihoods(self, sums: dict[str, float], rows: pa.Table) -> None:
        sums["rows"] += len(rows)
        for name in ("loglikelihood", "scored_tokens", "scored_bytes", "is_greedy"):
            sums[name] += rows[name].cast(pa.float64()).fill_null(0).to_numpy().sum()
            sums[f"without {name}"] += rows[name].null_count

    def _count_orders(self, counts: Counter[str], rows: pa.Table) -> None:
        rotations = column_of(rows, "rotation_probabilities")
        num_rotations = lengths_of(rotations)
        num_options = lengths_of(column_of(rows, "choices"))
        for group in grouped(num_rotations, num_options):
            shape = (len(group), int(num_rotations[group[0]]), int(num_options[group[0]]))
            picks = rotations.take(group).flatten().flatten().to_numpy().reshape(shape).argmax(2)  # [rows, rotations]
            positions = (picks - rotation_shifts(*shape[1:])) % shape[2]
            counts["rows"] += len(group)
            counts["same_option"] += int((picks == picks[:, :1]).all(1).sum())
            counts["same_position"] += int((positions == positions[:, :1]).all(1).sum())
            counts["orders"] += positions.size
            counts["first_position"] += int((positions == 0).sum())

    def metrics(self) -> Metrics:
        """Return the metrics by question id under "likelihoods" and "order". A key without any is left out."""
        metrics = {
            "likelihoods": {name: _likelihood_metrics(sums) for name, sums in sorted(self._likelihoods.items())},
            "order": {name: _order_metrics(counts) for name, counts in sorted(self._orders.items())},
        }
        return {name: by_question for name, by_question in metrics.items() if by_question}

    def metrics_by_group(self) -> Metrics:
        """Return the `metrics` of each group that has any."""
        by_group = {name: self._groups[name].metrics() for name in sorted(self._groups)}
        return {name: metrics for name, metrics in by_group.items() if metrics}


def _by_question(table: pa.Table, is_wanted: np.ndarray) -> Iterator[tuple[str, pa.Table]]:
    if not is_wanted.any():
        return
    wanted = table.select(["question_id", "choices", *COLUMNS]).filter(is_wanted)
    question_ids = column_of(wanted, "question_id")
    for rows in grouped(codes_of(question_ids)):
        yield question_ids[rows[0]].as_py() or "", wanted.take(rows)


def _likelihood_metrics(sums: dict[str, float]) -> Metrics:
    """Return the figures of all the texts together, in which a longer text counts for more."""
    total = float(sums["loglikelihood"])
    num_tokens = int(sums["scored_tokens"])
    metrics: Metrics = {
        "rows": int(sums["rows"]),
        "tokens": num_tokens,
        "loglikelihood": total,
        "perplexity": perplexity_of(total, num_tokens),
    }
    if not sums["without scored_bytes"]:
        metrics["bits_per_byte"] = bits_per_byte_of(total, int(sums["scored_bytes"]))
    if not sums["without is_greedy"]:
        metrics["greedy"] = float(sums["is_greedy"] / sums["rows"])
        metrics["greedy_interval"] = interval(float(sums["is_greedy"]), int(sums["rows"]))
    return metrics


def _order_metrics(counts: Counter[str]) -> Metrics:
    num_rows = counts["rows"]
    return {
        "rows": num_rows,
        "same_option": counts["same_option"] / num_rows,
        "same_position": counts["same_position"] / num_rows,
        "same_position_interval": interval(counts["same_position"], num_rows),
        "first_position": counts["first_position"] / counts["orders"],
    }
