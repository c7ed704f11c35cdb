"""Times the job layer on a large table. A stand-in takes the model's place."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import ROOT, print_table, processor, run_batchrun, source_of
from benchmarks.stand_in import save_empty_model

STAND_IN = [sys.executable, "-m", "benchmarks.stand_in", "benchmarks.stand_in_worker"]
TEAMS = ["billing", "shipping", "returns", "other"]
PAIRED = ["The run", "`export --wide`", "`evaluate`"]

Costs = dict[str, dict[str, Any]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--against", metavar="REVISION", help="also time that, in turns, on the first number of rows")
    parser.add_argument("--scratch", type=Path, help="a folder with room for 1.5 KB a row")
    given = parser.parse_args()

    columns: dict[str, Costs] = {}
    for rows in given.rows:
        with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
            trees = {f"{rows:,} rows": ROOT}
            if given.against and rows == given.rows[0]:
                trees[f"{given.against}, {rows:,} rows"] = with_our_answers(source_of(given.against, Path(scratch)))
            job = written_job(Path(scratch), rows)
            steps = {name: commands(job, Path(scratch, f"{at}.results")) for at, name in enumerate(trees)}
            for title in steps[next(iter(trees))]:
                for name in (each for each, tree in trees.items() if tree == ROOT or title in PAIRED):
                    with contextlib.chdir(trees[name]):
                        found = columns.setdefault(name, {})[title] = run_batchrun(
                            *steps[name][title], command=STAND_IN
                        )
                    print(name, title, cost(found), file=sys.stderr)
    titles = next(iter(columns.values()))
    print(processor(), end="\n\n")
    print_table([["", *columns], *([title, *(cost(each.get(title)) for each in columns.values())] for title in titles)])


def written_job(folder: Path, rows: int) -> list[object]:
    """One decision about each row of a CSV file, with its gold value."""
    manifest, questions = folder / "tickets.csv", folder / "questions.jsonl"
    with manifest.open("w") as file:
        file.write("id,text,team\n")
        file.writelines(f"row-{n},Order {n} has still not come.,{TEAMS[n % 4]}\n" for n in range(rows))
    questions.write_text(json.dumps({"id": "team", "question": "Which team should handle this?", "choices": TEAMS}))
    model = save_empty_model(folder / "model")
    return ["--manifest", manifest, "--questions", questions, "--document-field", "text", "--model", model]


def commands(job: list[object], output: Path) -> dict[str, list[object]]:
    at = ["--output", output]
    return {
        "The run": [*job, *at],
        "A rerun": [*job, *at],
        "Shard 1/256 of a rerun": [*job, *at, "--shard=1/256"],
        "`status`": ["status", *at],
        "`export --wide`": ["export", *at, "--wide", "--to", output.with_suffix(".parquet")],
        "`evaluate`": ["evaluate", *at],
        "`calibrate`": ["calibrate", *at],
        "`report`": ["report", *at],
        "`compact`": ["compact", *at],
    }


def with_our_answers(tree: Path) -> Path:
    """Its stand-in gets our way to answer, since the early ones made no decisions."""
    start, end = "    def answer(", "\n\nif __name__"
    ours, theirs = ((each / "benchmarks" / "stand_in_worker.py").read_text() for each in (ROOT, tree))
    own = ours[ours.index(start) : ours.index(end)]
    (tree / "benchmarks" / "stand_in_worker.py").write_text(
        theirs[: theirs.index(start)] + own + theirs[theirs.index(end) :]
    )
    return tree


def cost(measured: dict[str, Any] | None) -> str:
    return f"{measured['wall_s']:.1f} s, {measured['peak_bytes'] / 1e6:,.0f} MB" if measured else ""


if __name__ == "__main__":
    main()
