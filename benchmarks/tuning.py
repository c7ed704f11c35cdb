"""Accuracy and cost of plain letters and of what `tune` chooses, on rows that nothing was fitted or chosen on."""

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
from benchmarks.measure import BATCHRUN, print_table, processor, records_of, run_batchrun

Fields = dict[str, Any]

GOLD_ROWS = 200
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


class Data(NamedTuple):
    gold: list[Fields]
    new: list[Fields]
    tasks: dict[str, Fields]  # By their names in the table.
    to_tune: Fields


def texts() -> Data:
    rows = records_of("texts")
    task = {"document": "{{ document }}", "question": "Which topic is this request to a virtual assistant about?"}
    described = task | {"choices": TOPICS}
    shown = described | {"scoring": "name", "examples": {"from": "gold.jsonl", "per_choice": 2}, "prior": "batch"}
    tasks = {"letters": task | {"choices": list(TOPICS)}, "names, 2 examples each, prior": shown}
    return Data(rows[:GOLD_ROWS], rows[GOLD_ROWS:], tasks, described)


def choices() -> Data:
    rows, task = records_of("choices"), {"question": "{{ question }}", "choices_from": "choices"}
    return Data(rows[:GOLD_ROWS], rows[GOLD_ROWS:], {"letters": task}, task)


def contracts() -> Data:
    """A row is a contract and a statement. No contract is on both sides."""
    gold, new = (
        [
            each | {"id": f"{record['id']}/{each['id']}", "document": record["document"]}
            for record in records_of(name)
            for each in record["questions"]
        ]
        for name in ("fanout", "contracts")
    )
    task = {"document": "{{ document }}", "question": "{{ question }}", "choices": gold[0]["choices"]}
    return Data(gold, new, {"letters": task}, task)


DATA = {each.__name__: each for each in (texts, choices, contracts)}


def majorities(data: Data) -> dict[str, float]:
    """The accuracies of giving the commonest gold answer, unread."""
    answers: dict[Any, Counter[str]] = defaultdict(Counter)
    field = "label" if "label" in data.gold[0] else "answer"
    for row in data.gold:
        for key in {None, row.get("question")}:
            answers[key][row[field]] += 1
    commonest = {key: counts.most_common(1)[0][0] for key, counts in answers.items()}
    found = {"the commonest answer": fmean(commonest[None] == row[field] for row in data.new)}
    if all(row.get("question", "") in commonest for row in data.new):
        found["each question's commonest answer"] = fmean(commonest[x["question"]] == x[field] for x in data.new)
    return found


def measure(name: str, given: argparse.Namespace, folder: Path) -> list[list[str]]:
    data, model, table = DATA[name](), given.model, []
    data = data._replace(gold=data.gold[: given.gold], new=data.new[: given.new])
    for stem, rows in (("gold", data.gold), ("new", data.new)):
        (folder / f"{stem}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))
    for stem, task in (data.tasks | {"start": data.to_tune}).items():
        (folder / f"{stem}.json").write_text(json.dumps({"id": "id", "model": model} | task))
    files = "--manifest", folder / "gold.jsonl", "--task", folder / "start.json", "--to", folder / "tuned.json"
    tuned = run_batchrun("tune", *files, *(["--max-cost", given.max_cost] if given.max_cost else []), log=sys.stderr)
    print(*tuning_lines(found := msgspec.convert(tuned, Tuning)), sep="\n", file=sys.stderr)
    labels = {x: x for x in data.tasks} | {"tuned": f"`tune` chose {found.questions[0].chosen}"}
    if found.questions[0].chosen == "letters" and data.to_tune == data.tasks["letters"]:
        labels = {"letters": "letters, which `tune` chose"}
    for stem, label in labels.items():
        output = folder / f"{stem}.results"
        ran = run_batchrun("--manifest", folder / "new.jsonl", "--task", folder / f"{stem}.json", "--output", output)
        against = [] if stem == "letters" else ["--compare", str(folder / "letters.results")]
        command = [*BATCHRUN, "evaluate", "--output", str(output), *against, "--json"]
        judged = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        accuracy = "{accuracy:.1%} ({interval[0]:.0%} to {interval[1]:.0%})".format(**judged["decisions"])
        gain = against and "{difference:+.1%} ({interval[0]:+.0%} to {interval[1]:+.0%})".format(**judged["comparison"])
        table.append([f"`{name}`", label, accuracy, gain or "", f"{ran['computed_tokens']:,}"])
        print(*table[-1], sep=" | ", file=sys.stderr)  # The whole can take an hour.
    return [[f"`{name}`", way, f"{share:.1%}", "", ""] for way, share in majorities(data).items()] + table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--gold", type=int, help="the most gold rows")
    parser.add_argument("--new", type=int, help="the most rows to judge on")
    parser.add_argument("--max-cost", type=float, help="as for tune")
    parser.add_argument("--keep", type=Path, help="a new folder for the tasks and results")
    given = parser.parse_args()

    table = [["Data", "Way", "Accuracy", "Gain on letters", "Computed tokens"]]
    for name in given.data:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := (given.keep or Path(scratch)) / name).mkdir(parents=True)
            table += measure(name, given, folder)
    print(f"{given.model}, {processor()}\n")
    print_table(table)


if __name__ == "__main__":
    main()
