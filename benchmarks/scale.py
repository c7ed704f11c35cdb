"""Times the job layer on large manifests. A stand-in takes the model's place."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import print_table, processor, run_batchrun
from benchmarks.stand_in import save_empty_model

STAND_IN = [sys.executable, "-m", "benchmarks.stand_in", "benchmarks.stand_in_worker"]
SHARDS = 256
DOCUMENT_BYTES = 8000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--scratch", type=Path, help="a folder with room for 8 KB a row")
    given = parser.parse_args()

    columns = []
    for rows in given.rows:
        with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
            folder = Path(scratch)
            columns.append({})
            for title, figure in (*short_rows(folder, rows), *tables(folder, rows), *documents(folder, rows)):
                columns[-1][title] = figure
    print(processor(), end="\n\n")
    print_table(
        [["", *(f"{rows:,} rows" for rows in given.rows)], *([t, *(c[t] for c in columns)] for t in columns[0])]
    )


def short_rows(folder: Path, rows: int) -> Iterator[tuple[str, str]]:
    manifest, output = folder / "short.jsonl", folder / "short.results"
    with manifest.open("w") as file:
        for number in range(rows):
            record = {"id": f"row-{number}", "prompt": f"Say something about the number {number}.", "label": number % 7}
            print(json.dumps(record), file=file)
    job = ["--manifest", manifest, "--model", save_empty_model(folder / "model")]

    yield "`check`", _cost(run_batchrun("check", "--manifest", manifest), rows)
    yield "First run", _cost(run_batchrun(*job, command=STAND_IN), rows)
    parts = list(output.glob("*.arrow"))
    yield "Its results", f"{sum(part.stat().st_size for part in parts) / 1e6:,.0f} MB in {len(parts)} files"
    yield "Rerun", _cost(run_batchrun(*job))
    yield "`status`", _cost(run_batchrun("status", "--output", output))
    export = ["export", "--output", output, "--to", folder / "all.parquet", "--manifest-order"]
    yield "`export` to Parquet, in manifest order", _cost(run_batchrun(*export))
    yield "`compact`", _cost(run_batchrun("compact", "--output", output))
    manifest.touch()
    yield "Rerun after that, with the index outdated", _cost(run_batchrun(*job))


def tables(folder: Path, rows: int) -> Iterator[tuple[str, str]]:
    """The same two questions about each row of a CSV file, from a list and from a task."""
    manifest, questions, task = folder / "table.csv", folder / "questions.jsonl", folder / "task.json"
    manifest.write_text("id,text,team\n" + "".join(f"{n},Order {n} has not come yet.,shipping\n" for n in range(rows)))
    asked = [
        {"id": "team", "question": "Whose?", "choices": ["billing", "shipping"]},
        {"id": "why", "question": "Why?"},
    ]
    questions.write_text("\n".join(map(json.dumps, asked)))
    task.write_text(json.dumps({"document": "Text: {{ text }}", "questions": [asked[0] | {"gold": "team"}, asked[1]]}))
    for flags in (["--questions", questions, "--document-field", "text"], ["--task", task]):
        yield f"`check {flags[0]}` on a CSV file", _cost(run_batchrun("check", "--manifest", manifest, *flags), rows)


def documents(folder: Path, rows: int) -> Iterator[tuple[str, str]]:
    manifest = folder / "documents.jsonl"
    filler = ("The parties agree to the terms that follow. " * DOCUMENT_BYTES)[:DOCUMENT_BYTES]
    with manifest.open("w") as file:
        for number in range(rows):
            print(f'{{"id": {number}, "document": "{number} {filler}", "question": "Signed?"}}', file=file)
    job = ["--manifest", manifest, "--model", save_empty_model(folder / "model")]

    yield (
        "8 KB documents: shard 0/256, which builds the index",
        _cost(run_batchrun(*job, f"--shard=0/{SHARDS}", command=STAND_IN)),
    )
    (index,) = (folder / "documents.results").rglob("*.index")
    yield "The index", f"{index.stat().st_size / 1e6:,.0f} MB"
    yield "Shard 1/256, start to end", _cost(run_batchrun(*job, f"--shard=1/{SHARDS}", command=STAND_IN))
    yield "Shard 1/256 again: start-up alone", _cost(run_batchrun(*job, f"--shard=1/{SHARDS}"))


def _cost(measured: dict[str, Any], rows: int | None = None) -> str:
    rate = f" ({rows / measured['wall_s']:,.0f} rows/s)" if rows else ""
    return f"{measured['wall_s']:.1f} s{rate}, {measured['peak_bytes'] / 1e6:,.0f} MB"


if __name__ == "__main__":
    main()
