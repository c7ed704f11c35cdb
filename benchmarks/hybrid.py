"""Times a Qwen3.5 hybrid model (attention and recurrent layers) of realistic size, with random weights.

The workload is `fanout`, which asks many questions about each contract. The benchmark first compares batchrun with
transformers. It then compares `--effort low`, which exits after half of the layers, with `--effort high`.
"""

import argparse
import json
import tempfile
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks import compare
from benchmarks.measure import SMALL_MODEL, add_data_option, manifest_of, print_table, run_batchrun
from benchmarks.random_models import SHAPES, save_random_model

# This depth_config.json marks a model as able to answer from layer 12 of 24. See docs/guides/early-exit.md.
_EXIT_AT_HALF_DEPTH = {"prompt_version": "jev.dynamic.prompt.v2", "full_depth": 24, "exit_depth": 12}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", default="51", help="requests of the fanout workload: 17 for each contract")
    add_data_option(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        manifest = manifest_of("fanout", options.data, scratch)
        model = scratch / "hybrid"
        save_random_model(model, SHAPES["qwen3.5-hybrid"])
        AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(model)
        shared_flags = ["--model", str(model), "--limit", options.limit]
        compare.main([*shared_flags, "--workloads", str(manifest), "--peers", "transformers"])

        (model / "depth_config.json").write_text(json.dumps(_EXIT_AT_HALF_DEPTH))
        job = [*shared_flags, "--manifest", manifest, "--devices", "cpu"]
        high_s = run_batchrun(*job, "--effort", "high", "--output", scratch / "high")["run_s"]
        low_s = run_batchrun(*job, "--effort", "low", "--output", scratch / "low")["run_s"]

    print()
    header = ["Effort high", "Effort low", "Share"]
    print_table([header, [f"{high_s:.1f} s", f"{low_s:.1f} s", f"{low_s / high_s:.0%}"]])


if __name__ == "__main__":
    main()
