"""Times batchrun's embeddings beside sentence-transformers on PyTorch and on ONNX Runtime, all in fp32.

Each gets the same texts in one call, after a warm-up, so loading is left out. They take turns, and each peer has the
best of several batch sizes. ONNX needs `optimum-onnx[onnxruntime]`, which takes only transformers 4. So
--onnx-python is that of another environment, with sentence-transformers 5.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

ENGINES = ("batchrun", "torch", "onnx")
BATCH_SIZES = (32, 128)
_WARM_UP_TEXTS = 200


def encoders_of(engine: str, model: str) -> list[Callable[[list[str]], Any]]:
    """Load an engine, and return a function that embeds texts for each of its settings."""
    if engine == "batchrun":
        import batchrun

        loaded = batchrun.Engine(model, precision="fp32")

        def encode(texts: list[str]) -> list[list[float]]:
            rows = loaded.run([{"type": "embedding", "document": text} for text in texts], long="head")
            return [row["embedding"] for row in rows]

        return [encode]

    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(model, backend=engine)
    return [lambda texts, size=size: peer.encode(texts, batch_size=size) for size in BATCH_SIZES]


def serve(engine: str, model: str) -> None:
    """For each path on standard input, embed its texts, save the vectors beside it, and print the best time."""
    encoders = encoders_of(engine, model)
    print("seconds 0", flush=True)  # This says that loading has ended.
    for line in sys.stdin:
        path = Path(line.strip())
        texts = json.loads(path.read_text())
        durations = []
        for encode in encoders:
            encode(texts[:_WARM_UP_TEXTS])
            started = time.perf_counter()
            vectors = encode(texts)
            durations.append(time.perf_counter() - started)
        np.save(path.with_name(f"{engine}.npy"), np.array(vectors))
        print(f"seconds {min(durations)}", flush=True)


def seconds_of(process: Any, path: Path) -> float:
    print(path, file=process.stdin, flush=True)
    return next_report(process)


def next_report(process: Any) -> float:
    for line in process.stdout:  # The libraries print lines of their own.
        if line.startswith("seconds "):
            return float(line.split()[1])
    raise SystemExit(f"{process.args} has failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, help="CSV files with a column `text`")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--onnx-python", default=sys.executable)
    parser.add_argument("--serve", choices=ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.serve, options.model)
        return

    from benchmarks.measure import print_table, processor  # ONNX's Python may lack what this imports.

    processes = {}
    for engine in ENGINES:
        python = options.onnx_python if engine == "onnx" else sys.executable
        command = [python, "-m", "benchmarks.embedding", "--serve", engine, "--model", options.model]
        processes[engine] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        next_report(processes[engine])

    table = [["Texts a second", "batchrun", "PyTorch", "ONNX", "Times the faster", "Largest difference"]]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "texts.json")
        for source in options.tables:
            with source.open(newline="", encoding="utf-8") as file:
                texts = [row["text"] for row in csv.DictReader(file)][: options.rows]
            path.write_text(json.dumps(texts))
            rounds = [[seconds_of(process, path) for process in processes.values()] for _ in range(options.repeats)]
            ours, *peers = [len(texts) / statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
            difference = np.abs(np.load(path.with_name("batchrun.npy")) - np.load(path.with_name("torch.npy"))).max()
            rates = [f"{rate:,.0f}" for rate in (ours, *peers)]
            table.append([f"`{source.stem}`", *rates, f"{ours / max(peers):.2f}", f"{difference:.0e}"])
    for process in processes.values():
        process.communicate()
    print(f"{options.model}, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
