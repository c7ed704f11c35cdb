"""What a report keeps of one pass over an output's rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchrun.core.columns import column_of, has_value, is_filled
from batchrun.core.values import LETTERS
from batchrun.io.schema import Row
from batchrun.quality import beliefs
from batchrun.quality.calibration import Corrections
from batchrun.quality.gold import STALE
from batchrun.quality.graded import Questions

MOST_LABELS_COUNTED = 100_000  # Past this, rows plainly have options of their own.
_ROWS_SHOWN = 25
_ERRORS_OF_A_KIND = 5


class Doubt(NamedTuple):
    row: Row
    confidence: float
    gold: list[str] | None = None

    @property
    def key(self) -> tuple[str, str | None]:
        return self.row["id"], self.row["question_id"]


def _counted(*columns: pa.Array | pa.ChunkedArray) -> Iterator[tuple[Any, ...]]:
    """Each combination of values, and then how often it occurs."""
    names = list(map(str, range(len(columns))))
    counts = pa.table(list(columns), names).group_by(names, use_threads=False).aggregate([([], "count_all")])
    return zip(*(counts[each].to_pylist() for each in (*names, "count_all")), strict=True)


def _extremes(confidences: np.ndarray, ids: pa.Array | pa.ChunkedArray, order: str) -> list[int]:
    """The places of the first rows in that order of confidence."""
    keys = [("confidence", order), ("id", "descending")]
    return pc.select_k_unstable(pa.table({"confidence": confidences, "id": ids}), _ROWS_SHOWN, keys).to_pylist()


@dataclass
class Tally:
    corrections: Corrections
    rows: int = 0
    for_review: int = 0
    labels: dict[str | None, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    places: dict[str | None, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    decisions: Counter[str | None] = field(default_factory=Counter)
    finish_reasons: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    messages: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    fingerprints: Counter[str] = field(default_factory=Counter)
    least_certain: list[Doubt] = field(default_factory=list)

    def counting(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for table in tables:
            self.rows += len(table)
            self.fingerprints.update(dict(_counted(table["fingerprint"])))
            is_ok, is_decision = has_value(table["status"], "ok"), has_value(table["kind"], "decision")
            if stale := int(has_value(table["status"], STALE).sum()):
                self.errors[STALE] += stale
                self.messages[STALE] = ["These rows answer what the manifest no longer asks, and are not counted."]
            errors = table.select(["error_code", "error"]).filter(has_value(table["status"], "error"))
            for code, count in _counted(errors["error_code"]):
                wanted = max(_ERRORS_OF_A_KIND - self.errors[code], 0)
                self.messages[code] += (
                    errors["error"].filter(has_value(errors["error_code"], code))[:wanted].to_pylist()
                )
                self.errors[code] += count
            self.finish_reasons.update(dict(_counted(table["finish_reason"].filter(is_ok & ~is_decision))))
            for rows, found in beliefs.beliefs_in(table, is_ok):
                self._count_decisions(table, rows, found)
            yield table

    def _count_decisions(self, table: pa.Table, rows: np.ndarray, found: beliefs.Beliefs) -> None:
        names, chosen = column_of(table, "question_id").take(rows), beliefs.labels_in(table, rows, found)
        self.decisions.update(dict(_counted(names)))
        for name, label, count in _counted(names.take(pc.list_parent_indices(chosen)), chosen.values):
            if len(self.labels[name]) < MOST_LABELS_COUNTED:
                self.labels[name][label] += count
        for name, count in _counted(names.filter(beliefs.lengths_of(chosen) == 0)):
            self.labels[name]["(none)"] += count
        places = column_of(table, "choice_index").take(rows)
        has_letter = is_filled(places) & (found.shares.shape[1] <= len(LETTERS))
        for name, place, count in _counted(names.filter(has_letter), places.filter(has_letter)):
            self.places[name][f"option {LETTERS[place]}"] += count

        temperatures, thresholds = self.corrections.fitted(names)
        confidences = found.confidences(temperatures)
        self.for_review += int((confidences < thresholds).sum())
        firsts = _extremes(confidences, column_of(table, "id").take(rows), "ascending")
        shown = table.select(["id", "question_id", "type", "choices", "probabilities"]).take(rows[firsts]).to_pylist()
        self.least_certain += map(Doubt, shown, confidences[firsts].tolist())
        self.least_certain.sort(key=lambda each: (-each.confidence, each.key[0], each.key[1] or ""), reverse=True)
        del self.least_certain[_ROWS_SHOWN:]

    def temperature_of(self, question_id: str | None) -> float:
        return fit.temperature if (fit := self.corrections.fits.get(question_id)) else 1.0

    def doubts(self, questions: Questions) -> list[Doubt]:
        """The least certain rows, with any gold values."""
        gold, ids = {}, pa.array([each.key[0] for each in self.least_certain], pa.string())
        for name in {each.key[1] for each in self.least_certain} & questions.keys():
            for block in questions[name].decisions:
                for at in np.flatnonzero(pc.is_in(block.rows["id"], ids).to_numpy()).tolist():
                    gold[block.row(at)["id"], name] = beliefs.labels(block.row(at), block.gold[at])
        return [each._replace(gold=gold.get(each.key)) for each in self.least_certain]

    def disputes(self, questions: Questions) -> list[Doubt]:
        """The gold rows on which the model is surest of another answer."""
        found: list[Doubt] = []
        for block in (each for question in questions.values() for each in question.decisions):
            confidences = block.beliefs.confidences(self.temperature_of(block.question_id))
            least = found[-1].confidence if len(found) == _ROWS_SHOWN else 0
            if len(wrong := np.flatnonzero(~block.is_right & (confidences >= least))):
                for at in wrong[_extremes(confidences[wrong], block.rows["id"].take(wrong), "descending")].tolist():
                    found.append(
                        Doubt(row := block.row(at), float(confidences[at]), beliefs.labels(row, block.gold[at]))
                    )
                found = sorted(found, key=lambda each: (each.confidence, each.key[0]), reverse=True)[:_ROWS_SHOWN]
        return found
