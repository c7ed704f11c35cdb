"""Measures how much slower sampling is than greedy decoding, on the `prompts` workload.

The sampled runs use top-p, a repetition penalty and a ban on repeated n-grams.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.measure import SMALL_MODEL, add_data_option, manifest_of, print_table, processor, run_batchrun

SAMPLING_FLAGS = "--temperature 0.9 --top-p 0.95 --repetition-penalty 1.1 --no-repeat-ngram 3"
ROUNDS = 3


def time_job(data: Path | None, flags: list[str]) -> float:
    """Return one job's run time in seconds. EOS is ignored, so that all jobs generate the same number of tokens."""
    with tempfile.TemporaryDirectory() as scratch:
        manifest = manifest_of("prompts", data, Path(scratch))
        job = ["--manifest", manifest, "--model", SMALL_MODEL, "--output", Path(scratch, "results")]
        return run_batchrun(*job, "--ignore-eos", *flags)["run_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    data = parser.parse_args().data

    greedy_times = []
    sampled_times = []
    for _ in range(ROUNDS):  # Alternate the two, so that changes in the machine's speed affect both equally.
        greedy_times.append(time_job(data, []))
        sampled_times.append(time_job(data, SAMPLING_FLAGS.split()))
    greedy_s = median(greedy_times)
    sampled_s = median(sampled_times)

    print(f"{processor()}\n")
    header = ["Greedy", f"`{SAMPLING_FLAGS}`", "Cost"]
    print_table([header, [f"{greedy_s:.1f} s", f"{sampled_s:.1f} s", f"{sampled_s / greedy_s - 1:+.0%}"]])


if __name__ == "__main__":
    main()
