"""What sampling with top-p, a penalty and an n-gram ban costs over greedy decoding, on the `prompts` workload."""

import tempfile
from statistics import median

from benchmarks.measure import SMALL_MODEL, WORKLOAD_FOLDER, print_table, processor, run_batchrun

SAMPLING = "--temperature 0.9 --top-p 0.95 --repetition-penalty 1.1 --no-repeat-ngram 3"


def main() -> None:
    times: dict[str, list[float]] = {"": [], SAMPLING: []}
    for flags in [*times] * 3:  # In turns, and past EOS, so that both meet the same noise and write as many tokens.
        with tempfile.TemporaryDirectory() as output:
            job = "--manifest", WORKLOAD_FOLDER / "prompts.jsonl", "--model", SMALL_MODEL, "--output", output
            times[flags].append(run_batchrun(*job, "--ignore-eos", *flags.split())["run_s"])
    greedy, sampled = map(median, times.values())
    print(f"{processor()}\n")
    print_table(
        [["Greedy", f"`{SAMPLING}`", "Cost"], [f"{greedy:.1f} s", f"{sampled:.1f} s", f"{sampled / greedy - 1:+.0%}"]]
    )


if __name__ == "__main__":
    main()
