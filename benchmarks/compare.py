"""Times batchrun beside its peers on the CPU, one engine at a time, on the same token ids."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import batchrun
from batchrun.jobs.job import Job
from batchrun.jobs.render import render_job
from benchmarks.limit import distinct_spans, matrix_rate, needed_flops
from benchmarks.measure import (
    ROOT,
    SMALL_MODEL,
    WORKLOAD_FOLDER,
    WORKLOADS,
    native_precision,
    print_table,
    processor,
    run_batchrun,
)
from benchmarks.peer_process import DTYPES, PeerProcess
from benchmarks.peers import CACHE_GIB
from benchmarks.vllm_environment import vllm_python

PEERS = ["vllm-compiled", "openvino", "llama.cpp", "transformers"]
PEERS_IN_8_BITS = ["openvino", "llama.cpp"]
ON_VLLM = "batchrun --engine vllm"

Figures = dict[str, Any]


def shared_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "vllm-eager"], default=PEERS)
    parser.add_argument("--precision", choices=DTYPES, default=native_precision())
    parser.add_argument("--cache-size", default="2GB", help="batchrun's")
    parser.add_argument("--on-vllm", action="store_true", help=f"also time {ON_VLLM}, with vLLM's cache size")
    parser.add_argument("--peer-folder", type=Path, default=ROOT / ".peers", help="for their programs and models")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__, parents=[shared_options()])
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, help="names of ours, or paths of manifests")
    parser.add_argument("--limit", type=int, nargs="+", default=[None], help="the first requests: of all, or of each")
    parser.add_argument("--cut-off", action="store_true", help="stop a peer once it is behind an earlier one")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the figures as JSON")
    given = parser.parse_args(arguments)
    if len(given.limit) not in (1, len(given.workloads)):
        parser.error("--limit takes one number, or one for each workload")

    if given.precision == "int8-dynamic":
        given.peers = [each for each in given.peers if each in PEERS_IN_8_BITS]
    manifests = [WORKLOAD_FOLDER / f"{each}.jsonl" if each in WORKLOADS else Path(each) for each in given.workloads]
    with tempfile.TemporaryDirectory() as scratch:
        jobs = list(zip(manifests, given.limit * len(manifests), strict=False))
        figures = measure(given, jobs, Path(scratch), given.cut_off)
    print(f"{given.model}, {given.precision}, {processor()}\n")
    report(figures, given.peers)
    if given.save:
        given.save.write_text(json.dumps({"processor": processor(), "workloads": figures}, indent=1))


def measure(
    given: argparse.Namespace, jobs: list[tuple[Path, int | None]], scratch: Path, cuts_off: bool = False
) -> dict[str, Figures]:
    """`jobs` are manifests and their limits. The engines take turns on each."""
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(given.model))
    figures, floating = {}, given.precision.replace("int8-dynamic", native_precision())
    peers = {name: PeerProcess(name, given.model, given.precision, given.peer_folder) for name in given.peers}
    with contextlib.ExitStack() as stack:
        for peer in peers.values():
            stack.callback(peer.close)
            peer.launch(scratch)
        for peer in peers.values():
            peer.wait_until_loaded(scratch)
        for manifest, limit in jobs:
            requests: list[Any] = list(render_job(Job((manifest,), given.model, limit=limit)))
            rendered, output = scratch / f"{manifest.stem}.jsonl", scratch / f"{manifest.stem}.results"
            rendered.write_text("".join(json.dumps(request) + "\n" for request in requests))
            found = figures[manifest.stem] = {"distinct_tokens": sum(map(len, distinct_spans(requests)))}
            found["matrix_flops"] = matrix_rate("cpu", getattr(torch, DTYPES[floating]), 1024)
            job = ["--manifest", manifest, "--model", given.model, "--precision", given.precision, "--devices", "cpu"]
            job += ["--limit", limit] if limit else []
            found["batchrun"] = run_batchrun(*job, "--output", output, "--cache-size", given.cache_size)
            if given.on_vllm:
                job += ["--output", f"{output}-vllm", "--engine", "vllm", "--cache-size", f"{CACHE_GIB}GiB"]
                found[ON_VLLM] = run_batchrun(
                    *job, command=[str(vllm_python(given.peer_folder / "vllm")), "-m", "batchrun"]
                )
            answers = stored_answers(output, requests)
            found["needed_flops"] = needed_flops(outline, requests, answers)
            for name, peer in peers.items():
                theirs = found[name] = peer.answer(rendered, fastest(found, given.peers) if cuts_off else None)
                if theirs:
                    pairs = list(zip(answers, theirs.pop("answers"), strict=True))
                    theirs["generated_tokens"] = sum(len(their) for _, their in pairs)
                    theirs["same_first_token"] = sum(our[:1] == their[:1] for our, their in pairs) / len(pairs)
            print(manifest.stem, json.dumps(found), file=sys.stderr)
    return figures


def fastest(found: Figures, peers: list[str]) -> float | None:
    return min((found[peer]["run_s"] for peer in peers if found.get(peer)), default=None)


def stored_answers(output: Path, requests: list[dict[str, Any]]) -> list[list[int]]:
    rows = {(row["id"], row["question_id"]): row for row in batchrun.read_results(output).to_pylist()}
    ordered = [(request, rows[request["id"], request["question_id"]]) for request in requests]
    return [row["token_ids"] or [request["choice_token_ids"][row["choice_index"]]] for request, row in ordered]


def report(figures: dict[str, Figures], peers: list[str]) -> None:
    def row(title: str, cell: Any) -> list[str]:
        return [title, *(cell(each) for each in figures.values())]

    def lead(each: Figures) -> float:
        return fastest(each, peers) / each["batchrun"]["run_s"]

    def time_of(engine: str) -> Any:
        return lambda each: f"{each[engine]['run_s']:.1f} s" if each[engine] else "cut off"

    rate = max(each["matrix_flops"] for each in figures.values())
    engines = ["batchrun", *[ON_VLLM] * all(ON_VLLM in each for each in figures.values()), *peers]
    table = [["", *figures], *(row(engine, time_of(engine)) for engine in engines)]
    if peers:
        mean = geometric_mean(map(lead, figures.values()))
        table.append(row(f"Times as fast as the fastest peer: {mean:.2f}", lambda each: f"{lead(each):.2f}"))
        table.append(
            row("Same first token, worst peer", lambda e: f"{min(e[p]['same_first_token'] for p in peers if e[p]):.0%}")
        )
    table.append(row(f"Limit at {rate / 1e9:.0f} GFLOP/s", lambda each: f"{each['needed_flops'] / rate:.1f} s"))
    table.append(
        row("Share of the limit", lambda each: f"{each['needed_flops'] / rate / each['batchrun']['run_s']:.0%}")
    )
    table.append(row("Prompt tokens", lambda each: f"{each['batchrun']['prompt_tokens']:,}"))
    table.append(row("Distinct prompt tokens", lambda each: f"{each['distinct_tokens']:,}"))
    table.append(row("`computed_tokens`", lambda each: f"{each['batchrun']['computed_tokens']:,}"))
    table.append(row("Peak memory of batchrun", lambda each: f"{each['batchrun']['peak_bytes'] / 1e9:.2f} GB"))
    print_table(table)


if __name__ == "__main__":
    main()
