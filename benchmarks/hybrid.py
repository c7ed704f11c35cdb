"""Times a Qwen3.5 hybrid of realistic shape and random weights: fan-out beside transformers, and low effort."""

import argparse
import json
import tempfile
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import compare
from benchmarks.measure import SMALL_MODEL, WORKLOAD_FOLDER, print_table, run_batchrun

# 750M parameters. Every fourth layer attends, and heads have the family's own sizes.
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", default="51", help="requests of the fanout workload: 17 for each contract")
    limit = parser.parse_args().limit

    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch) / "hybrid"
        config = AutoConfig.for_model("qwen3_5_text", **SHAPE)
        AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(model)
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
