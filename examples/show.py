"""Prints the answers in a job's output folder.

Usage: python show.py jobs.results
"""

import sys

import batchrun

results = batchrun.read_results(sys.argv[1]).sort_by([("id", "ascending"), ("question_id", "ascending")])
for row in results.to_pylist():
    name = row["id"]
    if row["question_id"]:
        name += f"/{row['question_id']}"

    if row["error"]:
        print(f"{name}: {row['error']!r}")
    elif row["choice"] is not None:
        print(f"{name}: {row['choice']!r} (probability {max(row['probabilities']):.2f})")
    else:
        print(f"{name}: {row['text']!r}")
