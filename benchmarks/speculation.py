"""Speculation against plain decoding: on outputs that quote, with heads trained here, and at a full batch."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

import batchrun
from benchmarks.measure import SMALL_MODEL, WORKLOAD_FOLDER, print_table, processor, records_of, run_batchrun
from benchmarks.random_models import save_random_model

HELD_OUT = 4  # One in this many of `prompts` is kept from training.


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def manifest(self, name: str, records: list[dict[str, Any]]) -> Path:
        path = self.scratch / f"{name}.jsonl"
        path.write_text("".join(json.dumps(record | {"id": number}) + "\n" for number, record in enumerate(records)))
        return path

    def run(self, manifest: Path, *flags: object) -> dict[str, Any]:
        output = tempfile.mkdtemp(dir=self.scratch)
        summary = run_batchrun("--manifest", manifest, "--model", SMALL_MODEL, "--output", output, *flags)
        passes = sum(batchrun.read_results(output)["forward_passes"].fill_null(0).to_pylist())
        tokens = summary["generated_tokens"]
        return summary | {"output": output, "rate": tokens / summary["run_s"], "per_pass": tokens / (passes or tokens)}

    def compare(
        self, title: str, manifest: Path, common: list[object], drafters: dict[str, list[object]]
    ) -> list[list[str]]:
        """Plain decoding runs first and last, and the others are held against the mean of the two."""
        runs = [self.run(manifest, *common, *flags) for flags in ([], *drafters.values(), [])]
        plain = runs[0]["rate"], runs[-1]["rate"]
        rows = [[title, "none", f"{plain[0]:.0f} and {plain[1]:.0f}", "", "1"]]
        for name, each in zip(drafters, runs[1:], strict=False):
            rows.append(
                [
                    "",
                    f"`{name}`",
                    f"{each['rate']:.0f}",
                    f"{2 * each['rate'] / sum(plain):.2f}",
                    f"{each['per_pass']:.2f}",
                ]
            )
        return rows

    def trained(self, training: list[dict[str, Any]]) -> dict[str, list[object]]:
        written = self.run(self.manifest("training", training), "--max-tokens", 128)
        for kind in ("mtp", "medusa"):
            target = self.scratch / f"{kind}.safetensors"
            print(kind, run_batchrun("train-heads", "--output", written["output"], "--kind", kind, "--to", target))
        return {
            kind: ["--speculate", kind, "--draft", self.scratch / f"{kind}.safetensors"] for kind in ("mtp", "medusa")
        }

    def untrained(self) -> dict[str, list[object]]:
        """Networks of a real size with random weights: all of their cost, and none of their gain."""
        shape = AutoConfig.from_pretrained(SMALL_MODEL).to_dict() | {"num_hidden_layers": 4}
        del shape["eos_token_id"]
        layer = save_random_model(self.scratch / "draft", shape).model.layers[0]
        AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(self.scratch / "draft")
        hidden, eagle = shape["hidden_size"], self.scratch / "eagle3"
        sizes = {f"midlayer.{name}": [*each.shape] for name, each in layer.named_parameters()}
        sizes |= {name: [size[0], 2 * hidden] for name, size in sizes.items() if name[-13:-11] in ("q_", "k_", "v_")}
        sizes |= {"midlayer.hidden_norm.weight": [hidden], "norm.weight": [hidden], "fc.weight": [hidden, 3 * hidden]}
        sizes["lm_head.weight"] = [shape["vocab_size"], hidden]
        eagle.mkdir()
        save_file({name: torch.randn(size) / 20 for name, size in sizes.items()}, eagle / "model.safetensors")
        (eagle / "config.json").write_text(json.dumps(shape))
        return {kind: ["--speculate", kind, "--draft", self.scratch / kind] for kind in ("eagle3", "draft")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts", nargs="+", choices=["quoting", "heads", "full"], default=["quoting", "heads", "full"]
    )
    parts, prompts = parser.parse_args().parts, records_of("prompts")
    passages = [" ".join(each["document"].split()[:110]) for each in records_of("evidence")[:16]]
    table = [["Work", "Drafter", "Tokens/s", "Times as fast", "Tokens per pass"]]

    with tempfile.TemporaryDirectory() as scratch:
        bench, drafters = Bench(Path(scratch)), dict[str, list[object]](ngram=["--speculate", "ngram"])
        if "quoting" in parts:
            quoting = [{"prompt": f"Repeat this text word for word.\n\n{text}", "max_tokens": 160} for text in passages]
            table += bench.compare(
                "Quoting, `--max-batch 4`", bench.manifest("quoting", quoting), ["--max-batch", 4], drafters
            )
        if "heads" in parts:
            seen = [each | {"temperature": 0.5, "n": 5} for number, each in enumerate(prompts) if number % HELD_OUT]
            heads = bench.trained(seen + [{"prompt": each["question"]} for each in records_of("choices")[:200]])
            fixed = {f"{kind} --draft-tokens 16": [*flags, "--draft-tokens", 16] for kind, flags in heads.items()}
            unseen = bench.manifest("unseen", prompts[::HELD_OUT][::2])
            table += bench.compare("Unseen prompts, `--max-batch 1`", unseen, ["--max-batch", 1], heads | fixed)
            drafters |= heads
        if "full" in parts:
            table += bench.compare(
                "`prompts`, all at once", WORKLOAD_FOLDER / "prompts.jsonl", [], drafters | bench.untrained()
            )
    print(f"{processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
