"""Compares both kinds of int8, and a 4-bit checkpoint, with bf16: memory, speed and agreement."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import mean

import batchrun
from batchrun.checkpoints.checkpoint import find_checkpoint
from benchmarks.measure import WORKLOAD_FOLDER, print_table, processor, run_batchrun
from benchmarks.quantise import to_compressed_tensors

KINDS = ["int8", "int8-dynamic", "W4A16"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--decisions", type=int, default=150)
    parser.add_argument("--generations", type=int, default=8)
    parser.add_argument("--precisions", nargs="+", choices=KINDS, default=KINDS)
    given = parser.parse_args()

    table = [["", "Peak memory", f"{given.decisions} decisions", f"{given.generations} generations", "Right"]]
    table[0] += ["Same choice as bf16", "Difference in a probability: mean, largest"]
    decisions = {}
    with tempfile.TemporaryDirectory() as scratch:
        for precision in ("bf16", *given.precisions):
            output = Path(scratch) / precision
            job = ["--model", given.model, "--precision", precision]
            if precision == "W4A16":
                source = find_checkpoint(given.model, None).folder
                job = [
                    "--model",
                    to_compressed_tensors(source, Path(scratch) / "model", precision),
                    "--precision",
                    "bf16",
                ]
            job += ["--devices", "cpu", "--cache-size", "500MB"]
            choices, prompts = (
                run_batchrun(
                    "--manifest", WORKLOAD_FOLDER / f"{name}.jsonl", "--output", output / name, "--limit", *flags, *job
                )
                # The batch must stay full, whatever each precision writes.
                for name, *flags in (("choices", given.decisions), ("prompts", given.generations, "--ignore-eos"))
            )
            rows = decisions[precision] = batchrun.read_results(output / "choices").sort_by("id").to_pylist()
            right = sum("ABCD"[row["choice_index"]] == json.loads(row["metadata"])["answer"] for row in rows)
            speed = f"{prompts['generated_tokens'] / prompts['run_s']:.1f} tokens/s"
            pairs = list(zip(decisions["bf16"], rows, strict=True))
            gaps = [abs(x - y) for a, b in pairs for x, y in zip(a["probabilities"], b["probabilities"], strict=True)]
            costs = (
                f"{max(choices['peak_bytes'], prompts['peak_bytes']) / 1e9:.2f} GB",
                f"{choices['run_s']:.1f} s",
                speed,
            )
            same = sum(old["choice"] == new["choice"] for old, new in pairs)
            table.append([precision, *costs, str(right), str(same), f"{mean(gaps):.3f}, {max(gaps):.3f}"])
    print(f"{given.model}, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
