"""Accuracy, calibration and cost of each way to score a decision, through the real commands."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from batchrun.jobs.job import DEFAULT_MODEL
from benchmarks.measure import BATCHRUN, WORKLOAD_FOLDER, print_table, processor, run_batchrun

TOPICS = [
    *("auto and commute", "banking", "credit cards", "home", "kitchen and dining"),
    *("meta", "small talk", "travel", "utility", "work"),
]
ASKED = "Which topic is this request to a virtual assistant about"
QUESTIONS = {"letter": f"{ASKED}?", "text": f"{ASKED}: {', '.join(TOPICS[:-1])} or {TOPICS[-1]}?"}
RUNS = [
    ("choices", ""),
    ("choices", "--rotations all"),
    ("choices", "--scoring text --raw"),
    ("texts", ""),
    ("texts", "--rotations 2"),
    ("texts", "--scoring text --raw"),
    ("texts", "--layout question-first"),
    ("texts", "--layout question-first --rotations all"),
    ("texts", "--layout question-first --scoring text --raw"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--limit", default="150")
    given = parser.parse_args()

    table = [["Data", "Flags", "Accuracy", "Computed tokens", "Time", "Calibration error, before and after"]]
    for workload, flags in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            output, questions = Path(scratch) / "results", Path(scratch) / "questions.jsonl"
            question = QUESTIONS["text" if "text" in flags else "letter"]
            questions.write_text(json.dumps({"id": "topic", "question": question, "choices": TOPICS}))
            job = ["--manifest", WORKLOAD_FOLDER / f"{workload}.jsonl", "--model", given.model, "--output", output]
            job += ["--questions", questions] if workload == "texts" else []
            ran = run_batchrun(*job, "--limit", given.limit, *flags.split())
            judged, fitted = (
                json.loads(subprocess.run([*BATCHRUN, name, "--output", output, "--json"], capture_output=True).stdout)
                for name in ("evaluate", "calibrate")
            )
        accuracy = "{accuracy:.0%} ({interval[0]:.0%} to {interval[1]:.0%})".format(**judged["decisions"])
        errors = "{error_before:.2f}, {error_after:.2f}".format(**fitted["fits"][0]["held_out"])
        costs = f"{ran['computed_tokens']:,}", f"{ran['run_s']:.0f} s"
        table.append([f"`{workload}`", f"`{flags}`" if flags else "none", accuracy, *costs, errors])
        print(*table[-1], sep=" | ", file=sys.stderr)  # The whole can take an hour.
    print(f"{given.model}, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
