"""Times batchrun beside transformers and vLLM on the CPU, one engine at a time, on the same token ids."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import batchrun
from benchmarks.measure import BATCHRUN, SMALL_MODEL, WORKLOAD_FOLDER, print_table, processor, run_batchrun, run_to_file
from benchmarks.vllm_environment import vllm_python

HERE = Path(__file__).parent
WORKLOADS = ["fanout", "docqa", "choices", "prompts"]
PEERS = ["transformers", "vllm-eager", "vllm-compiled"]
DTYPES = {"bf16": "bfloat16", "fp32": "float32"}

Figures = dict[str, Any]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, help="names of ours, or paths of manifests")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--precision", choices=DTYPES, default="bf16" if "_bf16" in processor() else "fp32")
    parser.add_argument("--limit", type=int, help="only the first requests of each workload")
    parser.add_argument("--vllm-environment", type=Path, default=HERE.parent / ".venv-vllm", metavar="FOLDER")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the figures as JSON")
    given = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(given, Path(scratch))
    print(f"{given.model}, {given.precision}, {processor()}\n")
    report(figures, given.peers)
    if given.save:
        given.save.write_text(json.dumps({"processor": processor(), "workloads": figures}, indent=1))


def measure(given: argparse.Namespace, scratch: Path) -> dict[str, Figures]:
    figures, answers, rendered = {}, {}, {}
    for workload in given.workloads:
        manifest = WORKLOAD_FOLDER / f"{workload}.jsonl" if workload in WORKLOADS else Path(workload)
        name, output = manifest.stem, scratch / f"{manifest.stem}.results"
        print(f"batchrun: {name}", file=sys.stderr)
        job = ["--manifest", manifest, "--model", given.model, *(["--limit", str(given.limit)] if given.limit else [])]
        rendered[name] = scratch / f"{name}.jsonl"
        run_to_file([*BATCHRUN, "render", *job], rendered[name])
        requests = [json.loads(line) for line in rendered[name].read_bytes().splitlines()]
        summary = run_batchrun(
            *job, "--output", output, "--devices", "cpu", "--precision", given.precision, "--cache-size", "2GB"
        )
        figures[name] = {"batchrun": summary, "distinct_tokens": distinct_tokens(requests)}
        answers[name] = stored_answers(output, requests)

    for peer in given.peers:
        print(peer, file=sys.stderr)
        python = sys.executable if peer == "transformers" else vllm_python(given.vllm_environment)
        command = [python, HERE / "peers.py", peer, given.model, DTYPES[given.precision], *rendered.values()]
        subprocess.run(command, stdout=sys.stderr, check=True)
        for name, path in rendered.items():
            theirs = figures[name][peer] = json.loads(path.with_suffix(f".{peer}.json").read_text())
            pairs = list(zip(answers[name], theirs.pop("answers"), strict=True))
            theirs["generated_tokens"] = sum(len(their) for _, their in pairs)
            theirs["same_first_token"] = sum(our[0] == their[0] for our, their in pairs) / len(pairs)
    return figures


def distinct_tokens(requests: list[dict[str, Any]]) -> int:
    """The nodes of the prompts' trie: what an engine that shared everything would compute."""
    prompts = sorted(request["prompt_token_ids"] for request in requests)
    return sum(len(after) - len(os.path.commonprefix([before, after])) for before, after in pairwise([[], *prompts]))


def stored_answers(output: Path, requests: list[dict[str, Any]]) -> list[list[int]]:
    rows = {(row["id"], row["question_id"]): row for row in batchrun.read_results(output).to_pylist()}
    ordered = [(request, rows[request["id"], request["question_id"]]) for request in requests]
    return [row["token_ids"] or [request["choice_token_ids"][row["choice_index"]]] for request, row in ordered]


def report(figures: dict[str, Figures], peers: list[str]) -> None:
    def row(title: str, cell: Any) -> list[str]:
        return [title, *(cell(each) for each in figures.values())]

    def lead(each: Figures) -> str:
        return f"{min(each[peer]['run_s'] for peer in peers) / each['batchrun']['run_s']:.2f}"

    first = next(iter(figures.values()))
    table = [["", *figures], row("batchrun", lambda each: f"{each['batchrun']['run_s']:.1f} s")]
    for peer in peers:
        table.append(row(f"{peer} {first[peer]['version']}", lambda each, peer=peer: f"{each[peer]['run_s']:.1f} s"))
    if peers:
        table.append(row("Times as fast as the fastest peer", lead))
        agreement = "{:.0%}".format
        table.append(
            row("Same first token, worst peer", lambda e: agreement(min(e[p]["same_first_token"] for p in peers)))
        )
    table.append(row("Prompt tokens", lambda each: f"{each['batchrun']['prompt_tokens']:,}"))
    table.append(row("Distinct prompt tokens", lambda each: f"{each['distinct_tokens']:,}"))
    table.append(row("`computed_tokens`", lambda each: f"{each['batchrun']['computed_tokens']:,}"))
    table.append(row("Peak memory of batchrun", lambda each: f"{each['batchrun']['peak_bytes'] / 1e9:.2f} GB"))
    print_table(table)


if __name__ == "__main__":
    main()
