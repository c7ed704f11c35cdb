"""Compares batchrun's speed on the CPU with that of other inference engines (the "peers").

The engines run one at a time, on the same token ids. The table also shows the "limit": the time that the necessary
arithmetic or memory traffic alone would take at the machine's best speed.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import batchrun
from batchrun.jobs.job import Job
from batchrun.jobs.render import render_job
from benchmarks.limit import distinct_spans, matrix_rate, memory_rate, needed_bytes, needed_flops
from benchmarks.measure import (
    ROOT,
    SMALL_MODEL,
    WORKLOADS,
    Metrics,
    add_data_option,
    flags_of,
    named_manifest,
    native_precision,
    print_table,
    processor,
    run_batchrun,
    settings_of,
    write_jsonl,
)
from benchmarks.peers import CACHE_GIB, Rendered
from benchmarks.peers.files import gguf_of
from benchmarks.peers.process import DTYPES, PeerProcess
from benchmarks.vllm_environment import vllm_python

PEERS = ["openvino", "vllm-compiled", "llama.cpp", "transformers"]
PEERS_IN_8_BITS = ["openvino", "llama.cpp"]
PEERS_WITHOUT_SCHEMAS = ["transformers"]
ON_VLLM = "batchrun --engine vllm"
_MATRIX_SIZE = 1024  # The side of the square matrices that are multiplied to measure the CPU's best FLOP/s.
_CUT_OFF_MARGIN = 1.1  # A peer is cut off once it has taken this many times as long as the fastest.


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
    parser.add_argument("--gguf", metavar="KIND", help="race llama.cpp on one file of this kind, like Q4_K_M")
    parser.add_argument("--runs", type=int, default=1, help="give the median of this many")
    parser.add_argument("--on-vllm", action="store_true", help=f"also time {ON_VLLM}")
    parser.add_argument("--peer-folder", type=Path, default=ROOT / ".peers", help="for their programs and models")
    add_data_option(parser)
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__, parents=[shared_options()])
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, help="names of ours, or paths of manifests")
    parser.add_argument("--limit", type=int, nargs="+", default=[None], help="the first requests: of all, or of each")
    parser.add_argument("--cut-off", action="store_true", help="stop a peer once it is 10%% behind an earlier one")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the figures as JSON")
    options = parser.parse_args(arguments)

    limits = options.limit
    if len(limits) == 1:
        limits = limits * len(options.workloads)
    if len(limits) != len(options.workloads):
        parser.error("--limit takes one number, or one for each workload")
    if options.precision == "int8-dynamic":
        options.peers = [peer for peer in options.peers if peer in PEERS_IN_8_BITS]
    if options.gguf:
        options.peers = ["llama.cpp"]

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        workloads = [
            Workload(named_manifest(name, options.data, scratch), limit)
            for name, limit in zip(options.workloads, limits, strict=True)
        ]
        metrics_by_workload = measure(options, workloads, scratch, cut_off=options.cut_off)
    print(f"{options.model}, {options.gguf or options.precision}, {processor()}\n")
    report(metrics_by_workload, options.peers)
    if options.save:
        options.save.write_text(json.dumps({"processor": processor(), "workloads": metrics_by_workload}, indent=1))


def measure(
    options: argparse.Namespace, workloads: list[Workload], scratch: Path, cut_off: bool = False
) -> dict[str, Metrics]:
    """Run every engine on each workload, and return the metrics by workload name (the stem of the manifest's file).

    A workload's metrics have an entry for each engine, which is that of its median run. With `cut_off`, a peer that is
    well behind the fastest in its first run is stopped, and its entry is None. A peer that cannot run a workload has
    no entry.
    """
    model = str(gguf_of(options.model, options.gguf, options.peer_folder)) if options.gguf else options.model
    peers = {name: PeerProcess(name, model, options.precision, options.peer_folder) for name in options.peers}

    metrics_by_workload = {}
    with contextlib.ExitStack() as stack:
        for peer in peers.values():
            stack.callback(peer.close)
            peer.launch(scratch)
        for peer in peers.values():
            peer.wait_until_loaded(scratch)

        for workload in workloads:
            name = workload.manifest.stem
            metrics_by_workload[name] = _race(options, model, workload, peers, scratch, cut_off)
            print(name, json.dumps(metrics_by_workload[name]), file=sys.stderr)
    return metrics_by_workload


def _race(
    options: argparse.Namespace,
    model: str,
    workload: Workload,
    peers: dict[str, PeerProcess],
    scratch: Path,
    cut_off: bool,
) -> Metrics:
    """Let the engines take turns on one workload, and return its metrics."""
    name = workload.manifest.stem
    job = Job((workload.manifest,), model, limit=workload.limit, defaults=settings_of(workload.manifest))
    requests: list[Any] = list(render_job(job))
    rendered_file = write_jsonl(scratch / f"{name}.jsonl", requests)
    if any("json_schema" in request for request in requests):
        peers = {peer_name: peer for peer_name, peer in peers.items() if peer_name not in PEERS_WITHOUT_SCHEMAS}

    runs: list[Metrics] = []
    for number in range(options.runs):
        output = scratch / f"{name}-{number}.results"
        run: Metrics = _time_batchrun(options, model, workload, output)
        our_answers = stored_answers(output, requests)
        for peer_name, peer in peers.items():
            if runs and runs[0][peer_name] is None:
                continue
            fastest_s = fastest_peer_seconds(run, options.peers)
            timeout_s = _CUT_OFF_MARGIN * fastest_s if cut_off and fastest_s and not runs else None
            run[peer_name] = _time_peer(peer, rendered_file, our_answers, timeout_s)
        runs.append(run)

    metrics: Metrics = {engine: _median_run([run.get(engine) for run in runs]) for engine in runs[0]}
    return metrics | _limit_metrics(options, model, requests, our_answers)


def _median_run(runs: list[Any]) -> Metrics | None:
    """Return one engine's metrics with its median time, or None if it was cut off."""
    if runs[0] is None:
        return None
    all_seconds = [run["run_s"] for run in runs]
    return runs[0] | {"run_s": median(all_seconds), "each_run_s": all_seconds}


def _limit_metrics(
    options: argparse.Namespace, model: str, requests: list[Rendered], answers: list[list[int]]
) -> Metrics:
    """Return the work that the answers need, and the best rates at which the CPU does such work just now."""
    with torch.device("meta"):  # Counting needs only the shapes of the weights.
        meta_model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model))
    is_int8 = options.precision == "int8-dynamic"
    dtype = getattr(torch, DTYPES[native_precision() if is_int8 else options.precision])
    # batchrun keeps weights that were published in bfloat16 so, even when it computes in fp32.
    weight_bytes = meta_model.num_parameters() * (1 if is_int8 else torch.bfloat16.itemsize)
    if options.gguf:
        weight_bytes = Path(model).stat().st_size
    return {
        "distinct_tokens": sum(len(span) for span in distinct_spans(requests)),
        "needed_flops": needed_flops(meta_model, requests, answers),
        "needed_bytes": needed_bytes(meta_model, requests, answers, weight_bytes, dtype.itemsize),
        "matrix_flops": matrix_rate("cpu", dtype, _MATRIX_SIZE),
        "memory_bytes_per_s": memory_rate(dtype),
    }


def _time_batchrun(options: argparse.Namespace, model: str, workload: Workload, output: Path) -> dict[str, Metrics]:
    """Run batchrun on its own engine, and also on vLLM with `--on-vllm`. Return the run summaries by engine name."""
    job = ["--manifest", workload.manifest, "--model", model, "--precision", options.precision]
    job += ["--devices", "cpu", "--cache-size", f"{CACHE_GIB}GiB", *flags_of(workload.manifest)]
    if workload.limit:
        job += ["--limit", workload.limit]

    summaries = {"batchrun": run_batchrun(*job, "--output", output)}
    if options.on_vllm:
        python = vllm_python(options.peer_folder / "vllm")
        job += ["--output", f"{output}-vllm", "--engine", "vllm"]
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
        return min(metrics[peer]["same_first_token"] for peer in peers if metrics.get(peer))

    def limit_s(metrics: Metrics) -> float:
        return max(metrics["needed_flops"] / best_flops_per_s, metrics["needed_bytes"] / best_bytes_per_s)

    def generated_tokens(metrics: Metrics) -> str:
        return ", ".join(f"{metrics[peer]['generated_tokens']:,}" for peer in peers if metrics.get(peer))

    best_flops_per_s = max(metrics["matrix_flops"] for metrics in columns)
    best_bytes_per_s = max(metrics["memory_bytes_per_s"] for metrics in columns)
    engines = ["batchrun"]
    if all(ON_VLLM in metrics for metrics in columns):
        engines.append(ON_VLLM)
    for engine in engines + peers:
        table.append([engine, *(_format_time(metrics, engine) for metrics in columns)])

    if peers:
        mean_speedup = geometric_mean(map(speedup, columns))
        add_row(f"Times as fast as the fastest peer: {mean_speedup:.2f}", lambda metrics: f"{speedup(metrics):.2f}")
        add_row("Same first token, worst peer", lambda metrics: f"{worst_agreement(metrics):.0%}")
        add_row("Tokens that the peers generated", generated_tokens)
    add_row("Tokens that batchrun generated", lambda metrics: f"{metrics['batchrun']['generated_tokens']:,}")
    rates = f"{best_flops_per_s / 1e9:.0f} GFLOP/s and {best_bytes_per_s / 1e9:.0f} GB/s"
    add_row(f"Limit at {rates}", lambda metrics: f"{limit_s(metrics):.1f} s")
    add_row("Share of the limit", lambda metrics: f"{limit_s(metrics) / metrics['batchrun']['run_s']:.0%}")
    add_row("Prompt tokens", lambda metrics: f"{metrics['batchrun']['prompt_tokens']:,}")
    add_row("Distinct prompt tokens", lambda metrics: f"{metrics['distinct_tokens']:,}")
    add_row("`computed_tokens`", lambda metrics: f"{metrics['batchrun']['computed_tokens']:,}")
    add_row("Peak memory of batchrun", lambda metrics: f"{metrics['batchrun']['peak_bytes'] / 1e9:.2f} GB")
    print_table(table)


def _format_time(metrics: Metrics, engine: str) -> str:
    if engine not in metrics:
        return "cannot"
    if metrics[engine] is None:
        return "cut off"
    return f"{metrics[engine]['run_s']:.1f} s"


if __name__ == "__main__":
    main()
