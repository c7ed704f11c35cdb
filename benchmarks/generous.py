"""What a generous max_tokens costs on `prompts` whose answers end early, in a cache that cannot reserve it."""

import json
import tempfile
from pathlib import Path
from statistics import median

import batchrun
from benchmarks.measure import SMALL_MODEL, print_table, processor, records_of, run_batchrun

LIMITS = 128, 7000
CACHES = "400MB", "200MB"  # In fp32, 8,680 and 4,340 tokens.


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def run(records: list[dict[str, object]], limit: int, cache: str) -> tuple[float, list[dict[str, object]]]:
            manifest = Path(tempfile.mkdtemp(dir=scratch), "job.jsonl")
            manifest.write_text("".join(json.dumps(each | {"max_tokens": limit}) + "\n" for each in records))
            flags = "--model", SMALL_MODEL, "--precision", "fp32", "--stop", "\n", "--cache-size", cache
            seconds = run_batchrun("--manifest", manifest, *flags)["run_s"]
            return seconds, batchrun.read_results(manifest.with_suffix(".results")).sort_by("id").to_pylist()

        early = [row for row in run(records_of("prompts"), LIMITS[0], "2GB")[1] if row["finish_reason"] != "length"]
        records = [each for each in records_of("prompts") if each["id"] in {row["id"] for row in early}]
        table = [["Cache", *(f"`max_tokens` {limit:,}" for limit in LIMITS), "Ratio", "Same answers"]]
        for cache in CACHES:
            turns = [[run(records, limit, cache) for limit in LIMITS] for _ in range(3)]
            tight, generous = (median(turn[at][0] for turn in turns) for at in range(2))
            same = sum(x["token_ids"] == y["token_ids"] for x, y in zip(early, turns[0][1][1], strict=True))
            table.append([cache, f"{tight:.1f} s", f"{generous:.1f} s", f"{generous / tight:.2f}", str(same)])
    print(f"{processor()}: {len(early)} prompts, {sum(len(row['token_ids']) for row in early)} tokens written\n")
    print_table(table)


if __name__ == "__main__":
    main()
