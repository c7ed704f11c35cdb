"""Times the job layer on a large table with a task file. A stand-in that answers at once takes the model's place."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import ROOT, Metrics, print_table, processor, run_batchrun, source_of
from benchmarks.stand_in import save_empty_model

STAND_IN = [sys.executable, "-m", "benchmarks.stand_in", "benchmarks.stand_in_worker"]
TEAMS = ["billing", "shipping", "returns", "other"]
TASK = f"""\
id: id
document: "{{{{ text }}}}"
questions:
  team:
    question: Which team should handle this?
    choices: [{", ".join(TEAMS)}]
    gold: team
"""
# The least that any program in Python must do to know a table's rows.
BARE_LOOP = """\
import csv, hashlib, sys
for row in csv.reader(open(sys.argv[1], newline="")):
    hashlib.sha256(",".join(row).encode()).digest()
"""
_BARE_LOOP_TITLE = "A bare loop that parses and hashes each row"
_TIMED_ON_BOTH = ["`check`", "The run"]

Column = dict[str, str]  # Of the printed table, by the titles of its rows.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--against", metavar="REVISION", help="also time that, in turns, on the first number of rows")
    parser.add_argument("--scratch", type=Path, help="a folder with room for 1.5 KB a row")
    arguments = parser.parse_args()

    columns: dict[str, Column] = {}
    for num_rows in arguments.rows:
        revision = arguments.against if num_rows == arguments.rows[0] else None
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
            columns |= measure(num_rows, revision, Path(scratch))
    titles = next(iter(columns.values()))
    table = [["", *columns]]
    for title in titles:
        table.append([title, *(column.get(title, "") for column in columns.values())])
    print(processor(), end="\n\n")
    print_table(table)


def measure(num_rows: int, revision: str | None, scratch: Path) -> dict[str, Column]:
    """Time each command on a table of so many rows, and some of them also on the source of `revision`."""
    job = written_job(scratch, num_rows)
    ours: Column = {_BARE_LOOP_TITLE: f"{time_bare_loop(scratch / 'tickets.csv'):.1f} s"}
    theirs: Column = {}
    their_tree = with_our_answers(source_of(revision, scratch)) if revision else None
    their_commands = commands(job, scratch / "theirs.results")
    for title, command in commands(job, scratch / "ours.results").items():
        ours[title] = cost_of(ROOT, command)
        print(num_rows, title, ours[title], file=sys.stderr)
        if their_tree and title in _TIMED_ON_BOTH:
            theirs[title] = cost_of(their_tree, their_commands[title])
            print(revision, title, theirs[title], file=sys.stderr)
    columns = {f"{num_rows:,} rows": ours}
    if revision:
        columns[f"{revision}, {num_rows:,} rows"] = theirs
    return columns


def written_job(folder: Path, num_rows: int) -> dict[str, Path]:
    """Write a CSV file with gold values, and a task that asks one decision of each row. Return them by their flags."""
    manifest = folder / "tickets.csv"
    with manifest.open("w") as file:
        file.write("id,text,team\n")
        for number in range(num_rows):
            file.write(f"row-{number},Order {number} has still not come.,{TEAMS[number % len(TEAMS)]}\n")
    task = folder / "task.yaml"
    task.write_text(TASK)
    return {"--manifest": manifest, "--task": task, "--model": save_empty_model(folder / "model")}


def commands(job: dict[str, Path], output: Path) -> dict[str, list[object]]:
    """Return the arguments of each command that is timed, in the order in which they must run."""
    inputs = ["--manifest", job["--manifest"], "--task", job["--task"]]
    run = [*inputs, "--model", job["--model"], "--output", output]
    return {
        "`check`": ["check", *inputs],
        "The run": run,
        "A rerun": run,
        "Shard 1/256 of a rerun": [*run, "--shard=1/256"],
        "`status`": ["status", "--output", output],
        "`export --wide`": ["export", "--output", output, "--wide", "--to", output.with_suffix(".parquet")],
        "`evaluate`": ["evaluate", "--output", output],
        "`calibrate`": ["calibrate", "--output", output],
        "`report`": ["report", "--output", output],
        "`compact`": ["compact", "--output", output],
    }


def cost_of(tree: Path, command: list[object]) -> str:
    """Run a command of the source in `tree`, and return its time and its peak memory in words."""
    with contextlib.chdir(tree):
        metrics: Metrics = run_batchrun(*command, command=STAND_IN)
    return f"{metrics['wall_s']:.1f} s, {metrics['peak_bytes'] / 1e6:,.0f} MB"


def time_bare_loop(manifest: Path) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", BARE_LOOP, manifest], check=True)
    return time.perf_counter() - started


def with_our_answers(tree: Path) -> Path:
    """Give an earlier revision's stand-in our method `answer`, so that both do the same work, and return its folder."""
    path = Path("benchmarks", "stand_in_worker.py")
    ours = (ROOT / path).read_text()
    theirs = (tree / path).read_text()
    (tree / path).write_text(theirs.replace(_answer_method(theirs), _answer_method(ours)))
    return tree


def _answer_method(source: str) -> str:
    return source[source.index("    def answer(") : source.index("\n\nif __name__")]


if __name__ == "__main__":
    main()
