"""Plots time against the length of a document, and against the number of its questions. It needs `.[plots]`."""

import argparse
import json
import tempfile
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter
from transformers import AutoTokenizer

from benchmarks import compare
from benchmarks.measure import print_table, processor, records_of

LENGTHS, QUESTIONS = [500, 1000, 2000, 4000, 8000], [1, 4, 16, 64, 256]
USUAL_LENGTH, USUAL_QUESTIONS = 1000, 8
COLOURS = {"batchrun": "#0b5cad", "vllm-compiled": "#c2410c", "vllm-eager": "#a16207", "transformers": "#6b7280"}


def write_points(model: str, folder: Path) -> list[Path]:
    """One document each. Every one starts differently, so that no peer's cache helps it with the next."""
    tokenizer, articles = AutoTokenizer.from_pretrained(model), records_of("docqa")
    text = tokenizer.encode("\n\n".join(each["document"] for each in articles))
    asked = [question["question"] for each in articles for question in each["questions"]]
    points = [*((each, USUAL_QUESTIONS) for each in LENGTHS), *((USUAL_LENGTH, each) for each in QUESTIONS)]
    paths = []
    for number, (length, count) in enumerate(points):
        questions = [
            {"question": f"{place}. Does it answer this? {question}", "choices": ["yes", "no"]}
            for place, question in enumerate(islice(cycle(asked), count))
        ]
        record = {"id": "d", "document": f"{number}. {tokenizer.decode(text[: length - 2])}", "questions": questions}
        paths.append(folder / f"{length}-tokens-{count}-questions.jsonl")
        paths[-1].write_text(json.dumps(record) + "\n")
    return paths


def draw(seconds: dict[str, list[float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = [
        (LENGTHS, slice(len(LENGTHS)), f"Tokens in the document ({USUAL_QUESTIONS} questions)"),
        (QUESTIONS, slice(len(LENGTHS), None), f"Questions (a document of {USUAL_LENGTH:,} tokens)"),
    ]
    for axes, (ticks, part, label) in zip(figure.subplots(1, 2), panels, strict=True):
        for (engine, times), marker in zip(seconds.items(), "osD^", strict=False):
            axes.plot(ticks, times[part], marker=marker, markersize=4, color=COLOURS[engine], label=engine)
        axes.set(xscale="log", xticks=ticks, xlabel=label, ylabel="Seconds", ylim=0)
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_locator=NullLocator())
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        axes.legend(frameon=False)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[compare.shared_options()])
    parser.add_argument("--to", type=Path, default=Path(__file__).parents[1] / "docs" / "curves.png", metavar="FILE")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (manifests := Path(scratch) / "manifests").mkdir()
        jobs: list[Any] = [(path, None) for path in write_points(given.model, manifests)]
        figures = compare.measure(given, jobs, Path(scratch))
    seconds = {engine: [each[engine]["run_s"] for each in figures.values()] for engine in ["batchrun", *given.peers]}
    print_table([["", *figures], *([engine, *map("{:.1f} s".format, times)] for engine, times in seconds.items())])
    draw(seconds, f"{given.model}, {given.precision}, {processor()}", given.to)


if __name__ == "__main__":
    main()
