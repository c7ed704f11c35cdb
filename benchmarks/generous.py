"""Measures the slowdown from setting max_tokens far above the length that the answers actually reach.

The KV caches are too small to reserve that many tokens for every sequence.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import batchrun
from benchmarks.measure import (
    SMALL_MODEL,
    add_data_option,
    print_table,
    processor,
    records_of,
    run_batchrun,
    write_jsonl,
)
from benchmarks.workloads import Record

TIGHT_LIMIT = 128
GENEROUS_LIMIT = 7000
CACHE_SIZES = ["400MB", "200MB"]  # These hold 8,680 and 4,340 tokens of SMALL_MODEL in fp32.
ROUNDS = 3


class JobResult(NamedTuple):
    """Holds a job's run time and its result rows, sorted by id."""

    seconds: float
    rows: list[dict[str, Any]]


def run(records: list[Record], *, max_tokens: int, cache_size: str) -> JobResult:
    """Answer the prompts, ending each answer at its first line break."""
    with tempfile.TemporaryDirectory() as scratch:
        manifest = write_jsonl(Path(scratch, "job.jsonl"), (record | {"max_tokens": max_tokens} for record in records))
        flags = ["--model", SMALL_MODEL, "--precision", "fp32", "--stop", "\n", "--cache-size", cache_size]
        summary = run_batchrun("--manifest", manifest, *flags)
        rows = batchrun.read_results(manifest.with_suffix(".results")).sort_by("id").to_pylist()
    return JobResult(summary["run_s"], rows)


def compare_limits(records: list[Record], expected_rows: list[dict[str, Any]], cache_size: str) -> list[str]:
    """Time the tight and the generous limit alternately, and return the table row for this size of KV cache."""
    tight_runs = []
    generous_runs = []
    for _ in range(ROUNDS):
        tight_runs.append(run(records, max_tokens=TIGHT_LIMIT, cache_size=cache_size))
        generous_runs.append(run(records, max_tokens=GENEROUS_LIMIT, cache_size=cache_size))

    tight_s = median(tight.seconds for tight in tight_runs)
    generous_s = median(generous.seconds for generous in generous_runs)
    row_pairs = zip(expected_rows, generous_runs[0].rows, strict=True)
    num_same = sum(expected["token_ids"] == row["token_ids"] for expected, row in row_pairs)
    return [cache_size, f"{tight_s:.1f} s", f"{generous_s:.1f} s", f"{generous_s / tight_s:.2f}", str(num_same)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    prompts = records_of("prompts", parser.parse_args().data)

    # Keep the prompts whose answers end before the tight limit, since only they do the same work under both limits.
    all_rows = run(prompts, max_tokens=TIGHT_LIMIT, cache_size="2GB").rows
    early_rows = [row for row in all_rows if row["finish_reason"] != "length"]
    if not early_rows:
        raise SystemExit(f"No answer ends within {TIGHT_LIMIT} tokens, so there is nothing to compare.")
    early_ids = {row["id"] for row in early_rows}
    records = [record for record in prompts if record["id"] in early_ids]

    table = [["Cache", f"`max_tokens` {TIGHT_LIMIT:,}", f"`max_tokens` {GENEROUS_LIMIT:,}", "Ratio", "Same answers"]]
    table += [compare_limits(records, early_rows, cache_size) for cache_size in CACHE_SIZES]
    num_tokens = sum(len(row["token_ids"]) for row in early_rows)
    print(f"{processor()}: {len(early_rows)} prompts, {num_tokens} tokens written\n")
    print_table(table)


if __name__ == "__main__":
    main()
