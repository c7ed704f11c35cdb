"""Times batchrun's commands on a large CSV file, to measure the cost of everything other than inference.

A task file asks one multiple-choice question about each row. The model is replaced by a stand-in that answers at once.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import ROOT, Metrics, print_table, processor, run_batchrun, unpack_revision
from benchmarks.stand_in import save_empty_model

STAND_IN = [sys.executable, "-m", "benchmarks.stand_in", "benchmarks.stand_in_worker"]
TEAMS = ["billing", "shipping", "returns", "other"]
# In this f-string, "{{{{ text }}}}" becomes the Jinja template "{{ text }}". `gold` names the column of true labels.
TASK = f"""\
id: id
document: "{{{{ text }}}}"
questions:
  team:
    question: Which team should handle this?
    choices: [{", ".join(TEAMS)}]
    scoring: letter
    gold: team
"""
# This baseline is the minimum that any Python program must do to identify the rows: parse and hash each one.
BARE_LOOP = """\
import csv, hashlib, sys
for row in csv.reader(open(sys.argv[1], newline="")):
    hashlib.sha256(",".join(row).encode()).digest()
"""
_BARE_LOOP_TITLE = "A bare loop that parses and hashes each row"
_TIMED_ON_BOTH_REVISIONS = ["`check`", "The run"]  # With --against, only these commands also run on that revision.

Column = dict[str, str]  # A column of the printed table maps each row's title to its cell.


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
    first_column = next(iter(columns.values()))  # It has every row, which a column for --against does not.
    table = [["", *columns]]
    for title in first_column:
        table.append([title, *(column.get(title, "") for column in columns.values())])
    print(processor(), end="\n\n")
    print_table(table)


def measure(num_rows: int, revision: str | None, scratch: Path) -> dict[str, Column]:
    """Time each command on a CSV file of `num_rows` rows, and return the table's columns by their headings.

    There is one column for the working tree ("ours"), and one for the git revision ("theirs") if that is given.
    """
    job = write_job_files(scratch, num_rows)
    ours: Column = {_BARE_LOOP_TITLE: f"{time_bare_loop(scratch / 'tickets.csv'):.1f} s"}
    theirs: Column = {}
    their_tree = patch_stand_in(unpack_revision(revision, scratch)) if revision else None
    their_commands = commands(job, scratch / "theirs.results")
    for title, command in commands(job, scratch / "ours.results").items():
        ours[title] = time_command(ROOT, command)
        print(num_rows, title, ours[title], file=sys.stderr)
        if their_tree and title in _TIMED_ON_BOTH_REVISIONS:
            theirs[title] = time_command(their_tree, their_commands[title])
            print(revision, title, theirs[title], file=sys.stderr)
    columns = {f"{num_rows:,} rows": ours}
    if revision:
        columns[f"{revision}, {num_rows:,} rows"] = theirs
    return columns


def write_job_files(folder: Path, num_rows: int) -> dict[str, Path]:
    """Write a labelled CSV file, a task file and a dummy model. Return their paths, keyed by command-line flag."""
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


def time_command(tree: Path, command: list[object]) -> str:
    """Run a batchrun command from the source tree `tree`, and return its time and peak memory as a table cell."""
    with contextlib.chdir(tree):
        metrics: Metrics = run_batchrun(*command, command=STAND_IN)
    return f"{metrics['wall_s']:.1f} s, {metrics['peak_bytes'] / 1e6:,.0f} MB"


def time_bare_loop(manifest: Path) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", BARE_LOOP, manifest], check=True)
    return time.perf_counter() - started


def patch_stand_in(tree: Path) -> Path:
    """Copy our stand-in engine's `answer` method into the older source tree `tree`, and return `tree`.

    This makes the stand-ins of both revisions do the same work for each row.
    """
    path = Path("benchmarks", "stand_in_worker.py")
    ours = (ROOT / path).read_text()
    theirs = (tree / path).read_text()
    (tree / path).write_text(theirs.replace(_answer_method(theirs), _answer_method(ours)))
    return tree


def _answer_method(source: str) -> str:
    """Extract the `answer` method from the text of stand_in_worker.py, where it comes just before the main block."""
    return source[source.index("    def answer(") : source.index("\n\nif __name__")]


if __name__ == "__main__":
    main()
