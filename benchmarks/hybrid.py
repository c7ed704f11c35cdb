"""Times a Qwen3.5 hybrid of realistic shape and random weights: fan-out beside transformers, and low effort."""

import argparse
import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import compare
from benchmarks.measure import SMALL_MODEL, WORKLOAD_FOLDER, print_table, run_batchrun
from benchmarks.random_models import SHAPES, save_random_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", default="51", help="requests of the fanout workload: 17 for each contract")
    limit = parser.parse_args().limit

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "hybrid"
        save_random_model(model, SHAPES["qwen3.5-hybrid"])
        AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(model)
        compare.main(["--model", str(model), "--workloads", "fanout", "--peers", "transformers", "--limit", limit])

        depths = {"prompt_version": "jev.dynamic.prompt.v2", "full_depth": 24, "exit_depth": 12}
        (model / "depth_config.json").write_text(json.dumps(depths))
        job = ["--manifest", WORKLOAD_FOLDER / "fanout.jsonl", "--model", model, "--limit", limit, "--devices", "cpu"]
        high, low = (
            run_batchrun(*job, "--effort", effort, "--output", Path(scratch) / effort)["run_s"]
            for effort in ("high", "low")
        )
    print()
    print_table([["Effort high", "Effort low", "Share"], [f"{high:.1f} s", f"{low:.1f} s", f"{low / high:.0%}"]])


if __name__ == "__main__":
    main()
