"""Measures start-up time, by timing a job of three short prompts from the start of the process to its exit.

The baseline is a minimal transformers script that generates the same answers.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import batchrun
from benchmarks.measure import (
    BATCHRUN,
    SMALL_MODEL,
    add_data_option,
    native_precision,
    print_table,
    processor,
    records_of,
    write_jsonl,
)
from benchmarks.peers.process import DTYPES

PROMPTS = ["Name a prime.", "Say hello in French.", "What is the largest planet?"]
MAX_TOKENS = 16
ROUNDS = 5
TRANSFORMERS_SCRIPT = """
import json, sys
from transformers import AutoModelForCausalLM, AutoTokenizer

name, dtype, max_tokens, *prompts = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
written = model.generate(**inputs, max_new_tokens=int(max_tokens), do_sample=False)
print(json.dumps(tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)))
"""


def time_command(command: list[str]) -> tuple[float, bytes]:
    """Run the command, and return its wall-clock time in seconds and its standard output."""
    started = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    return time.perf_counter() - started, printed


def time_batchrun(prompts: list[str]) -> tuple[float, list[str]]:
    """Return the wall-clock time of a batchrun process that answers the prompts, and its answers."""
    with tempfile.TemporaryDirectory() as scratch:
        records = [{"prompt": prompt, "max_tokens": MAX_TOKENS} for prompt in prompts]
        manifest = write_jsonl(Path(scratch, "jobs.jsonl"), records)
        seconds, _ = time_command([*BATCHRUN, "--manifest", str(manifest), "--model", SMALL_MODEL, "--devices", "cpu"])
        results = batchrun.read_results(manifest.with_suffix(".results"))
        return seconds, results.sort_by("id")["text"].to_pylist()


def time_transformers(prompts: list[str]) -> tuple[float, list[str]]:
    """Return the wall-clock time of TRANSFORMERS_SCRIPT on the prompts, and its answers."""
    arguments = [SMALL_MODEL, DTYPES[native_precision()], str(MAX_TOKENS), *prompts]
    seconds, printed = time_command([sys.executable, "-c", TRANSFORMERS_SCRIPT, *arguments])
    return seconds, json.loads(printed)


def _format_times(seconds: list[float]) -> str:
    return f"{median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="With --data, the rows are the first of `prompts`.")
    add_data_option(parser)
    data = parser.parse_args().data
    prompts = PROMPTS
    if data is not None:
        prompts = [record["prompt"] for record in records_of("prompts", data)[: len(PROMPTS)]]

    our_times = []
    their_times = []
    for _ in range(ROUNDS):
        seconds, our_answers = time_batchrun(prompts)
        our_times.append(seconds)
        seconds, their_answers = time_transformers(prompts)
        their_times.append(seconds)

    print(f"{processor()}\n")
    cells = [_format_times(our_times), _format_times(their_times), "yes" if our_answers == their_answers else "no"]
    print_table([["batchrun", "transformers", "Same answers"], cells])


if __name__ == "__main__":
    main()
