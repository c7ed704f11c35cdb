"""Prints the answers in an output folder: python show.py jobs.results"""

import sys

import batchrun

results = batchrun.read_results(sys.argv[1]).sort_by([("id", "ascending"), ("question_id", "ascending")])
for row in results.to_pylist():
    key = "/".join(filter(None, [row["id"], row["question_id"]]))
    if row["choice"] is not None:
        print(f"{key}: {row['choice']!r} (probability {max(row['probabilities']):.2f})")
    else:
        print(f"{key}: {row['error'] or row['text']!r}")
