"""Compares batchrun's speed on the CPU with that of other inference engines (the "peers").

The engines run one at a time, on the same token ids. The table also shows the "limit": the time that the necessary
arithmetic alone would take at the machine's best matrix multiplication speed.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import batchrun
from batchrun.jobs.job import Job
from batchrun.jobs.render import render_job
from benchmarks.limit import distinct_spans, matrix_rate, needed_flops
from benchmarks.measure import (
    ROOT,
    SMALL_MODEL,
    WORKLOADS,
    Metrics,
    add_data_option,
    named_manifest,
    native_precision,
    print_table,
    processor,
    run_batchrun,
    write_jsonl,
)
from benchmarks.peer_process import DTYPES, PeerProcess
from benchmarks.peers import CACHE_GIB, Rendered
from benchmarks.vllm_environment import vllm_python

PEERS = ["vllm-compiled", "openvino", "llama.cpp", "transformers"]
PEERS_IN_8_BITS = ["openvino", "llama.cpp"]
ON_VLLM = "batchrun --engine vllm"
_MATRIX_SIZE = 1024  # The side of the square matrices that are multiplied to measure the CPU's best FLOP/s.


class Workload(NamedTuple):
    """A manifest to benchmark. Only its first `limit` requests are run, or all of them if `limit` is None."""

    manifest: Path
    limit: int | None = None


def shared_options() -> argparse.ArgumentParser:
    """Return a parent parser with the options that `measure` reads."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "vllm-eager"], default=PEERS)
    parser.add_argument("--precision", choices=DTYPES, default=native_precision())
    parser.add_argument("--cache-size", default="2GB", help="batchrun's")
    parser.add_argument("--on-vllm", action="store_true", help=f"also time {ON_VLLM}, with vLLM's cache size")
    parser.add_argument("--peer-folder", type=Path, default=ROOT / ".peers", help="for their programs and models")
    add_data_option(parser)
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__, parents=[shared_options()])
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, help="names of ours, or paths of manifests")
    parser.add_argument("--limit", type=int, nargs="+", default=[None], help="the first requests: of all, or of each")
    parser.add_argument("--cut-off", action="store_true", help="stop a peer once it is behind an earlier one")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the figures as JSON")
    options = parser.parse_args(arguments)

    limits = options.limit
    if len(limits) == 1:
        limits = limits * len(options.workloads)
    if len(limits) != len(options.workloads):
        parser.error("--limit takes one number, or one for each workload")
    if options.precision == "int8-dynamic":
        options.peers = [peer for peer in options.peers if peer in PEERS_IN_8_BITS]

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        workloads = [
            Workload(named_manifest(name, options.data, scratch), limit)
            for name, limit in zip(options.workloads, limits, strict=True)
        ]
        metrics_by_workload = measure(options, workloads, scratch, cut_off=options.cut_off)
    print(f"{options.model}, {options.precision}, {processor()}\n")
    report(metrics_by_workload, options.peers)
    if options.save:
        options.save.write_text(json.dumps({"processor": processor(), "workloads": metrics_by_workload}, indent=1))


def measure(
    options: argparse.Namespace, workloads: list[Workload], scratch: Path, cut_off: bool = False
) -> dict[str, Metrics]:
    """Run every engine on each workload, and return the metrics by workload name (the stem of the manifest's file).

    A workload's metrics have an entry for each engine. With `cut_off`, a peer is stopped once it has taken longer than
    the fastest peer so far, and its entry is None.
    """
    with torch.device("meta"):  # Counting FLOPs needs only the shapes of the weights.
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    peers = {name: PeerProcess(name, options.model, options.precision, options.peer_folder) for name in options.peers}

    metrics_by_workload = {}
    with contextlib.ExitStack() as stack:
        for peer in peers.values():
            stack.callback(peer.close)
            peer.launch(scratch)
        for peer in peers.values():
            peer.wait_until_loaded(scratch)

        for workload in workloads:
            name = workload.manifest.stem
            requests: list[Any] = list(render_job(Job((workload.manifest,), options.model, limit=workload.limit)))
            rendered_file = write_jsonl(scratch / f"{name}.jsonl", requests)
            output = scratch / f"{name}.results"

            metrics: Metrics = {"distinct_tokens": sum(len(span) for span in distinct_spans(requests))}
            metrics["matrix_flops"] = _cpu_matrix_rate(options.precision)
            metrics |= _time_batchrun(options, workload, output)
            our_answers = stored_answers(output, requests)
            metrics["needed_flops"] = needed_flops(meta_model, requests, our_answers)
            for peer_name, peer in peers.items():
                timeout_s = fastest_peer_seconds(metrics, options.peers) if cut_off else None
                metrics[peer_name] = _time_peer(peer, rendered_file, our_answers, timeout_s)

            print(name, json.dumps(metrics), file=sys.stderr)
            metrics_by_workload[name] = metrics
    return metrics_by_workload


def _cpu_matrix_rate(precision: str) -> float:
    """Measure the CPU's FLOP/s in matrix multiplication. For int8, measure it in the native floating-point type."""
    floating_precision = native_precision() if precision == "int8-dynamic" else precision
    return matrix_rate("cpu", getattr(torch, DTYPES[floating_precision]), _MATRIX_SIZE)


def _time_batchrun(options: argparse.Namespace, workload: Workload, output: Path) -> dict[str, Metrics]:
    """Run batchrun on its own engine, and also on vLLM with `--on-vllm`. Return the run summaries by engine name."""
    job = ["--manifest", workload.manifest, "--model", options.model]
    job += ["--precision", options.precision, "--devices", "cpu"]
    if workload.limit:
        job += ["--limit", workload.limit]

    summaries = {"batchrun": run_batchrun(*job, "--output", output, "--cache-size", options.cache_size)}
    if options.on_vllm:
        python = vllm_python(options.peer_folder / "vllm")
        job += ["--output", f"{output}-vllm", "--engine", "vllm", "--cache-size", f"{CACHE_GIB}GiB"]
        summaries[ON_VLLM] = run_batchrun(*job, command=[str(python), "-m", "batchrun"])
    return summaries


def _time_peer(
    peer: PeerProcess, rendered_file: Path, our_answers: list[list[int]], timeout_s: float | None
) -> Metrics | None:
    """Return the peer's time, and how its answers compare with ours. Return None if it was cut off."""
    metrics = peer.answer(rendered_file, timeout_s)
    if metrics is None:
        return None
    their_answers = metrics.pop("answers")
    num_agreeing = sum(ours[:1] == theirs[:1] for ours, theirs in zip(our_answers, their_answers, strict=True))
    metrics["generated_tokens"] = sum(len(answer) for answer in their_answers)
    metrics["same_first_token"] = num_agreeing / len(our_answers)
    return metrics


def fastest_peer_seconds(metrics: Metrics, peers: list[str]) -> float | None:
    """Return the best time of the peers that have finished the workload, or None if none has."""
    return min((metrics[peer]["run_s"] for peer in peers if metrics.get(peer)), default=None)


def stored_answers(output: Path, requests: list[Rendered]) -> list[list[int]]:
    """Return the token ids of batchrun's answer to each request.

    A multiple-choice request generates no tokens, so its answer is the token of the chosen option's letter (A, B, ...).
    """
    rows = {(row["id"], row["question_id"]): row for row in batchrun.read_results(output).to_pylist()}
    answers = []
    for request in requests:
        row = rows[request["id"], request["question_id"]]
        if row["token_ids"]:
            answers.append(row["token_ids"])
        else:
            answers.append([request["choice_token_ids"][row["choice_index"]]])
    return answers


def report(metrics_by_workload: dict[str, Metrics], peers: list[str]) -> None:
    """Print a table with a column for each workload."""
    columns = list(metrics_by_workload.values())
    table = [["", *metrics_by_workload]]

    def add_row(title: str, format_cell: Callable[[Metrics], str]) -> None:
        table.append([title, *map(format_cell, columns)])

    def speedup(metrics: Metrics) -> float:
        return fastest_peer_seconds(metrics, peers) / metrics["batchrun"]["run_s"]

    def worst_agreement(metrics: Metrics) -> float:
        return min(metrics[peer]["same_first_token"] for peer in peers if metrics[peer])

    def limit_s(metrics: Metrics) -> float:
        return metrics["needed_flops"] / best_flops_per_s

    best_flops_per_s = max(metrics["matrix_flops"] for metrics in columns)
    engines = ["batchrun"]
    if all(ON_VLLM in metrics for metrics in columns):
        engines.append(ON_VLLM)
    for engine in engines + peers:
        table.append([engine, *(_format_time(metrics[engine]) for metrics in columns)])

    if peers:
        mean_speedup = geometric_mean(map(speedup, columns))
        add_row(f"Times as fast as the fastest peer: {mean_speedup:.2f}", lambda metrics: f"{speedup(metrics):.2f}")
        add_row("Same first token, worst peer", lambda metrics: f"{worst_agreement(metrics):.0%}")
    add_row(f"Limit at {best_flops_per_s / 1e9:.0f} GFLOP/s", lambda metrics: f"{limit_s(metrics):.1f} s")
    add_row("Share of the limit", lambda metrics: f"{limit_s(metrics) / metrics['batchrun']['run_s']:.0%}")
    add_row("Prompt tokens", lambda metrics: f"{metrics['batchrun']['prompt_tokens']:,}")
    add_row("Distinct prompt tokens", lambda metrics: f"{metrics['distinct_tokens']:,}")
    add_row("`computed_tokens`", lambda metrics: f"{metrics['batchrun']['computed_tokens']:,}")
    add_row("Peak memory of batchrun", lambda metrics: f"{metrics['batchrun']['peak_bytes'] / 1e9:.2f} GB")
    print_table(table)


def _format_time(engine_metrics: Metrics | None) -> str:
    if engine_metrics is None:
        return "cut off"
    return f"{engine_metrics['run_s']:.1f} s"


if __name__ == "__main__":
    main()
