"""A three-row job as a whole process, beside a bare transformers script that writes the same answers."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import batchrun
from benchmarks.measure import BATCHRUN, SMALL_MODEL, native_precision, print_table, processor
from benchmarks.peer_process import DTYPES

PROMPTS = ["Name a prime.", "Say hello in French.", "What is the largest planet?"]
MAX_TOKENS = 16
ROUNDS = 5
SCRIPT = """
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


def timed(command: list[str]) -> tuple[float, bytes]:
    started = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    return time.perf_counter() - started, printed


def main() -> None:
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(scratch) / "jobs.jsonl"
        manifest.write_text("".join(json.dumps({"prompt": each, "max_tokens": MAX_TOKENS}) + "\n" for each in PROMPTS))
        for number in range(ROUNDS):
            output = f"{scratch}/{number}"
            job = ["--manifest", str(manifest), "--model", SMALL_MODEL, "--output", output, "--devices", "cpu"]
            ours.append(timed([*BATCHRUN, *job])[0])
            arguments = SMALL_MODEL, DTYPES[native_precision()], str(MAX_TOKENS), *PROMPTS
            seconds, printed = timed([sys.executable, "-c", SCRIPT, *arguments])
            theirs.append(seconds)
        is_same = batchrun.read_results(output).sort_by("id")["text"].to_pylist() == json.loads(printed)
    print(f"{processor()}\n")
    cells = [f"{median(each):.1f} s ({min(each):.1f} to {max(each):.1f})" for each in (ours, theirs)]
    print_table([["batchrun", "transformers", "Same answers"], [*cells, "yes" if is_same else "no"]])


if __name__ == "__main__":
    main()
