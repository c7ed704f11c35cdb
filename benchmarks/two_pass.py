"""Times a LULUV2 model, which runs its layers twice for each token, at a realistic size with random weights.

The baseline is our reimplementation of the decoding loop in LULUV2's original runtime, which has no KV cache and runs
one request at a time.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

import batchrun
from batchrun.jobs.job import Job
from batchrun.jobs.render import render_job
from benchmarks.measure import (
    SMALL_MODEL,
    add_data_option,
    manifest_of,
    native_precision,
    print_table,
    processor,
    run_batchrun,
    write_jsonl,
)
from benchmarks.two_pass_model import OriginalLoop, random_checkpoint


class DecodingStep(NamedTuple):
    """Holds a prompt with the tokens generated so far, and the token that batchrun generated next."""

    token_ids: list[int]
    next_token: int


def tokenised_prompts(count: int, data: Path | None, scratch: Path) -> list[list[int]]:
    """Return the first `count` prompts, tokenised for SMALL_MODEL because the random checkpoint has no tokenizer."""
    job = Job((manifest_of("prompts", data, scratch),), SMALL_MODEL, limit=count)
    # For an invalid request, `render_job` yields an error message instead of a dict.
    return [request["prompt_token_ids"] for request in render_job(job) if isinstance(request, dict)]


def decoding_steps(prompts: list[list[int]], rows: list[dict[str, Any]]) -> list[DecodingStep]:
    """Return a step for every token of every answer. A row's id is the index of its prompt."""
    steps = []
    for row in rows:
        prompt = prompts[int(row["id"])]
        for position, token in enumerate(row["token_ids"]):
            steps.append(DecodingStep(prompt + row["token_ids"][:position], token))
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=120)
    parser.add_argument("--every", type=int, default=97, help="the loop is timed on one in this many of its passes")
    add_data_option(parser)
    options = parser.parse_args()
    precision = native_precision()
    checkpoint = random_checkpoint(torch.bfloat16 if precision == "bf16" else torch.float32)

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        model = scratch / "model.pt"
        torch.save(checkpoint, model)
        prompts = tokenised_prompts(options.requests, options.data, scratch)
        records = [{"id": index, "prompt_token_ids": prompt} for index, prompt in enumerate(prompts)]
        manifest = write_jsonl(scratch / "jobs.jsonl", records)
        summary = run_batchrun("--manifest", manifest, "--model", model, "--max-tokens", options.max_tokens)
        rows = batchrun.read_results(scratch / "jobs.results").to_pylist()
    our_rate = summary["generated_tokens"] / summary["run_s"]

    # Without a KV cache, the baseline's steps are independent, so an evenly spaced sample of them gives its speed.
    sample = decoding_steps(prompts, rows)[:: options.every]
    loop = OriginalLoop(checkpoint)
    loop.next_token(prompts[0])  # Warm up before timing.
    started = time.perf_counter()
    num_agreeing = sum(loop.next_token(step.token_ids) == step.next_token for step in sample)
    loop_rate = len(sample) / (time.perf_counter() - started)

    print(f"{precision}, {processor()}, {mean(map(len, prompts)):.0f} prompt tokens on average\n")
    cells = [
        f"{our_rate:.1f} tokens/s",
        f"{loop_rate:.2f} tokens/s",
        f"{our_rate / loop_rate:.1f}",
        f"{num_agreeing} of {len(sample)}",
    ]
    print_table([["batchrun", "The original's loop", "Times as fast", "Same token"], cells])


if __name__ == "__main__":
    main()
