"""How often a way of ranking sentences puts first one that holds the gold answer."""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

import batchrun
from batchrun.runtime.answers.evidence import sentence_spans, word_scores, words
from benchmarks.measure import SMALL_MODEL, WORKLOAD_FOLDER, print_table, run_batchrun

MANIFEST = WORKLOAD_FOLDER / "evidence.jsonl"
TOP = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    given = parser.parse_args()

    records = {record["id"]: record for record in map(json.loads, MANIFEST.read_bytes().splitlines())}
    hits: dict[str, list[tuple[bool, bool, bool]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "results"
        job = ["--manifest", MANIFEST, "--model", given.model, "--output", output]
        run_batchrun(*job, "--evidence", TOP)
        for row in batchrun.read_results(output).to_pylist():
            if row["status"] == "ok":
                record = records[row["id"]]
                (asked,) = (each for each in record["questions"] if each["id"] == row["question_id"])
                for method, best in rankings(record["document"], asked["question"], row):
                    found = [asked["answer"] in record["document"][start:end] for start, end in best]
                    hits[method].append((found[0], any(found), "-en-" in row["id"]))

    table = [["Ranking", "First", f"Among the first {TOP}", "First, English only"]]
    for method, results in hits.items():
        shares = [mean(r[0] for r in results), mean(r[1] for r in results), mean(r[0] for r in results if r[2])]
        table.append([method, *(f"{share:.1%}" for share in shares)])
    print(f"{given.model}, {len(results)} questions\n")
    print_table(table)


def rankings(document: str, question: str, row: dict[str, Any]) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    spans, wanted = sentence_spans(document), f"{question} {row['text']}"

    def best(scores: np.ndarray) -> list[tuple[int, int]]:
        return [spans[index] for index in np.argsort(-scores, kind="stable")[:TOP]]

    yield "`--evidence`", [(each["start"], each["end"]) for each in row["evidence"]]
    yield "Word overlap, weighted by rarity", best(word_scores(document, wanted))
    yield "Plain word overlap", best(np.array([len(words(wanted) & words(document[slice(*span)])) for span in spans]))


if __name__ == "__main__":
    main()
