"""Compares `--evidence`, which ranks a document's sentences by support for an answer, with word-overlap baselines.

For each method, it measures how often the top-ranked sentences contain the correct ("gold") answer.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

import batchrun
from batchrun.runtime.answers.evidence import sentence_spans, word_scores, words
from benchmarks.measure import SMALL_MODEL, add_data_option, manifest_of, print_table, read_jsonl, run_batchrun

TOP_K = 3  # The number of top-ranked sentences to check.

Span = tuple[int, int]  # A sentence's start and end in its document, in characters.


class Outcome(NamedTuple):
    """Records how well one ranking method did on one question."""

    is_first: bool  # Whether the top-ranked sentence contains the gold answer.
    is_in_top: bool  # Whether any of the TOP_K best sentences contains it.
    is_english: bool  # Whether the document is in English, which "-en-" in its id indicates.


def rankings(document: str, question: str, row: dict[str, Any]) -> dict[str, list[Span]]:
    """Return each method's TOP_K best sentences. The baselines match words of the question and the model's answer."""
    spans = sentence_spans(document)
    query = f"{question} {row['text']}"

    def best_spans(scores: np.ndarray) -> list[Span]:
        return [spans[index] for index in np.argsort(-scores, kind="stable")[:TOP_K]]

    overlaps = np.array([len(words(query) & words(document[start:end])) for start, end in spans])
    return {
        "`--evidence`": [(sentence["start"], sentence["end"]) for sentence in row["evidence"]],
        "Word overlap, weighted by rarity": best_spans(word_scores(document, query)),
        "Plain word overlap": best_spans(overlaps),
    }


def judge(records: list[dict[str, Any]], rows: list[dict[str, Any]]) -> dict[str, list[Outcome]]:
    """Check every result row against the gold answer in its manifest record. Return the outcomes by method."""
    records_by_id = {record["id"]: record for record in records}
    outcomes = defaultdict(list)
    for row in rows:
        record = records_by_id[row["id"]]
        document = record["document"]
        (question,) = (entry for entry in record["questions"] if entry["id"] == row["question_id"])
        for method, spans in rankings(document, question["question"], row).items():
            holds_answer = [question["answer"] in document[start:end] for start, end in spans]
            outcome = Outcome(is_first=holds_answer[0], is_in_top=any(holds_answer), is_english="-en-" in row["id"])
            outcomes[method].append(outcome)
    return outcomes


def _format_share(hits: list[bool]) -> str:
    return f"{mean(hits):.1%}" if hits else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    add_data_option(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        manifest = manifest_of("evidence", options.data, Path(scratch))
        output = Path(scratch, "results")
        run_batchrun("--manifest", manifest, "--model", options.model, "--output", output, "--evidence", TOP_K)
        records = read_jsonl(manifest)
        rows = [row for row in batchrun.read_results(output).to_pylist() if row["status"] == "ok"]

    table = [["Ranking", "First", f"Among the first {TOP_K}", "First, English only"]]
    for method, outcomes in judge(records, rows).items():
        first = _format_share([outcome.is_first for outcome in outcomes])
        in_top = _format_share([outcome.is_in_top for outcome in outcomes])
        first_in_english = _format_share([outcome.is_first for outcome in outcomes if outcome.is_english])
        table.append([method, first, in_top, first_in_english])
    print(f"{options.model}, {len(rows)} questions\n")
    print_table(table)


if __name__ == "__main__":
    main()
