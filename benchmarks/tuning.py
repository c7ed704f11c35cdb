"""Measures how much `batchrun tune` improves classification accuracy on held-out rows.

`tune` picks a prompting and scoring strategy from labelled ("gold") rows. The result is evaluated on separate ("new")
rows. The baseline, "letters", lists the options as A, B, ... and takes the letter that the model finds likeliest.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import msgspec

from batchrun.core.settings.table import DEFAULT_MODEL
from batchrun.quality.tuning import Tuning, tuning_lines
from benchmarks.measure import BATCHRUN, add_data_option, print_table, processor, records_of, run_batchrun, write_jsonl
from benchmarks.workloads import Record

Task = dict[str, Any]  # The contents of a task file.

GOLD_ROWS = 200  # The number of rows of `texts` and of `choices` to tune on. The rest are held out.
BASELINE = "letters"
TOPICS = {  # A model wrote the descriptions.
    "auto and commute": "cars, fuel, traffic and directions",
    "banking": "bank accounts, bills and transfers",
    "credit cards": "cards, their limits, rewards and fees",
    "home": "lists, reminders, calendar, music and orders",
    "kitchen and dining": "recipes, food and restaurants",
    "meta": "the assistant's settings, and replies like yes, no or cancel",
    "small talk": "greetings, jokes and questions about the assistant",
    "travel": "flights, hotels, visas and other countries",
    "utility": "time, weather, alarms, calls, sums and definitions",
    "work": "pay, taxes, benefits, meetings and days off",
}


class Problem(NamedTuple):
    """Describes a classification problem, and the tasks to compare on it."""

    gold_rows: list[Record]  # The rows to tune on.
    new_rows: list[Record]  # The held-out rows to evaluate on.
    # The tasks that run without tuning, by their names in the table. BASELINE must come first, because the others are
    # compared with its results.
    fixed_tasks: dict[str, Task]
    task_to_tune: Task  # The task that `tune` starts from.


def texts_problem(data: Path | None) -> Problem:
    """Return the problem of sorting short requests into ten topics."""
    rows = records_of("texts", data)
    task = {"document": "{{ document }}", "question": "Which topic is this request to a virtual assistant about?"}
    described = task | {"choices": TOPICS}
    few_shot = described | {"scoring": "name", "examples": {"from": "gold.jsonl", "per_choice": 2}, "prior": "batch"}
    fixed_tasks = {
        BASELINE: task | {"choices": list(TOPICS), "scoring": "letter"},
        "names, 2 examples each, prior": few_shot,
    }
    return Problem(rows[:GOLD_ROWS], rows[GOLD_ROWS:], fixed_tasks, task_to_tune=described)


def choices_problem(data: Path | None) -> Problem:
    """Return the problem of answering multiple-choice exam questions, each of which has its own options."""
    rows = records_of("choices", data)
    task = {"question": "{{ question }}", "choices_from": "choices"}
    return Problem(rows[:GOLD_ROWS], rows[GOLD_ROWS:], {BASELINE: task}, task_to_tune=task)


def contracts_problem(data: Path | None) -> Problem:
    """Return the problem of judging a statement about a contract. The gold and new rows use different contracts."""
    gold_rows = _one_row_per_question(records_of("fanout", data))
    new_rows = _one_row_per_question(records_of("contracts", data))
    task = {"document": "{{ document }}", "question": "{{ question }}", "choices": gold_rows[0]["choices"]}
    task["scoring"] = "letter"
    return Problem(gold_rows, new_rows, {BASELINE: task}, task_to_tune=task)


def _one_row_per_question(records: list[Record]) -> list[Record]:
    rows = []
    for record in records:
        for question in record["questions"]:
            rows.append(question | {"id": f"{record['id']}/{question['id']}", "document": record["document"]})
    return rows


PROBLEMS = {"texts": texts_problem, "choices": choices_problem, "contracts": contracts_problem}


def majority_accuracies(problem: Problem) -> dict[str, float]:
    """Return the accuracy on the new rows of always giving the answer that is commonest in the gold rows.

    If every new row's question also occurs in the gold rows, add the accuracy of doing so separately for each question.
    """
    gold_field = "label" if "label" in problem.gold_rows[0] else "answer"
    counts = Counter(row[gold_field] for row in problem.gold_rows)
    commonest = _commonest(counts)
    accuracies = {"the commonest answer": fmean(row[gold_field] == commonest for row in problem.new_rows)}

    counts_by_question: dict[str, Counter[str]] = defaultdict(Counter)
    for row in problem.gold_rows:
        if "question" in row:
            counts_by_question[row["question"]][row[gold_field]] += 1
    if all(row.get("question") in counts_by_question for row in problem.new_rows):
        is_correct = [row[gold_field] == _commonest(counts_by_question[row["question"]]) for row in problem.new_rows]
        accuracies["each question's commonest answer"] = fmean(is_correct)
    return accuracies


def _commonest(counts: Counter[str]) -> str:
    return max(counts, key=counts.__getitem__)


def write_files(problem: Problem, model: str, folder: Path) -> None:
    """Write gold.jsonl, new.jsonl, NAME.json for each fixed task, and start.json for the task to tune."""
    write_jsonl(folder / "gold.jsonl", problem.gold_rows)
    write_jsonl(folder / "new.jsonl", problem.new_rows)
    tasks = problem.fixed_tasks | {"start": problem.task_to_tune}
    for task_name, task in tasks.items():
        (folder / f"{task_name}.json").write_text(json.dumps({"id": "id", "model": model} | task))


def tune(folder: Path, max_cost: float | None) -> str:
    """Tune start.json on the gold rows into tuned.json, and return the name of the chosen strategy."""
    flags = ["--manifest", folder / "gold.jsonl", "--task", folder / "start.json", "--to", folder / "tuned.json"]
    if max_cost:
        flags += ["--max-cost", max_cost]
    tuning = msgspec.convert(run_batchrun("tune", *flags, log=sys.stderr), Tuning)
    print(*tuning_lines(tuning), sep="\n", file=sys.stderr)
    return tuning.questions[0].chosen


def judge(task_name: str, folder: Path) -> list[str]:
    """Run a task on the new rows. Return table cells for its accuracy, gain over the baseline and computed tokens."""
    output = folder / f"{task_name}.results"
    task_file = folder / f"{task_name}.json"
    summary = run_batchrun("--manifest", folder / "new.jsonl", "--task", task_file, "--output", output)

    evaluate = [*BATCHRUN, "evaluate", "--output", str(output), "--json"]
    if task_name != BASELINE:
        evaluate += ["--compare", str(folder / f"{BASELINE}.results")]
    evaluation = json.loads(subprocess.check_output(evaluate))

    accuracy = "{accuracy:.1%} ({interval[0]:.0%} to {interval[1]:.0%})".format(**evaluation["decisions"])
    gain = ""
    if task_name != BASELINE:
        gain = "{difference:+.1%} ({interval[0]:+.0%} to {interval[1]:+.0%})".format(**evaluation["comparison"])
    return [accuracy, gain, f"{summary['computed_tokens']:,}"]


def measure(problem_name: str, options: argparse.Namespace, folder: Path) -> list[list[str]]:
    """Return the table's rows for one problem."""
    problem = PROBLEMS[problem_name](options.data)
    problem = problem._replace(gold_rows=problem.gold_rows[: options.gold], new_rows=problem.new_rows[: options.new])
    write_files(problem, options.model, folder)
    chosen = tune(folder, options.max_cost)

    # `titles` maps the name of each task to evaluate to its title in the table.
    tuned_equals_baseline = chosen == "letters" and problem.task_to_tune == problem.fixed_tasks[BASELINE]
    if tuned_equals_baseline:
        titles = {BASELINE: "letters, which `tune` chose"}
    else:
        titles = {task_name: task_name for task_name in problem.fixed_tasks}
        titles["tuned"] = f"`tune` chose {chosen}"

    rows = []
    for title, accuracy in majority_accuracies(problem).items():
        rows.append([f"`{problem_name}`", title, f"{accuracy:.1%}", "", ""])
    for task_name, title in titles.items():
        row = [f"`{problem_name}`", title, *judge(task_name, folder)]
        print(*row, sep=" | ", file=sys.stderr)  # Show progress, since the whole table can take an hour.
        rows.append(row)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--gold", type=int, help="the most gold rows")
    parser.add_argument("--new", type=int, help="the most rows to judge on")
    parser.add_argument("--max-cost", type=float, help="as for tune")
    parser.add_argument("--keep", type=Path, help="a new folder for the tasks and results")
    add_data_option(parser)
    options = parser.parse_args()

    table = [["Data", "Way", "Accuracy", "Gain on letters", "Computed tokens"]]
    for problem_name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)) / problem_name
            folder.mkdir(parents=True)
            table += measure(problem_name, options, folder)
    print(f"{options.model}, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
