"""Plots each engine's run time against the length of a document, and against the number of questions about it.

It needs matplotlib: pip install '.[plots]'
"""

import argparse
import tempfile
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks import compare
from benchmarks.measure import print_table, processor, records_of, write_jsonl

LENGTHS = [500, 1000, 2000, 4000, 8000]
QUESTION_COUNTS = [1, 4, 16, 64, 256]
FIXED_LENGTH = 1000  # The document's length in tokens while the number of questions varies.
FIXED_QUESTION_COUNT = 8  # The number of questions while the document's length varies.
COLOURS = {
    "batchrun": "#0b5cad",
    "vllm-compiled": "#c2410c",
    "vllm-eager": "#a16207",
    "transformers": "#6b7280",
    "openvino": "#7e22ce",
    "llama.cpp": "#15803d",
}
_MARKERS = "osD^vP"  # Each character is a matplotlib marker code for one engine.
_PREFIX_TOKENS = 2  # The tokens to allow for the number, such as "3. ", that starts each document.


class Point(NamedTuple):
    """A point on the plot stands for one document of `length` tokens with `question_count` questions."""

    length: int
    question_count: int


# The points of the left panel come first, followed by those of the right panel.
POINTS = [Point(length, FIXED_QUESTION_COUNT) for length in LENGTHS]
POINTS += [Point(FIXED_LENGTH, count) for count in QUESTION_COUNTS]


def write_manifests(model: str, data: Path | None, folder: Path) -> list[Path]:
    """Write a single-document manifest for each of POINTS, and return their paths.

    Each document starts with a different number, so that an engine cannot reuse its prefix cache from an earlier point.
    """
    tokenizer = AutoTokenizer.from_pretrained(model)
    articles = records_of("docqa", data)
    token_ids = tokenizer.encode("\n\n".join(article["document"] for article in articles))
    question_texts = [question["question"] for article in articles for question in article["questions"]]

    manifests = []
    for number, point in enumerate(POINTS):
        questions = [
            {"question": f"{position}. Does it answer this? {text}", "choices": ["yes", "no"]}
            for position, text in enumerate(islice(cycle(question_texts), point.question_count))
        ]
        body = tokenizer.decode(token_ids[: point.length - _PREFIX_TOKENS])
        record = {"id": "d", "document": f"{number}. {body}", "questions": questions}
        path = folder / f"{point.length}-tokens-{point.question_count}-questions.jsonl"
        manifests.append(write_jsonl(path, [record]))
    return manifests


def draw(seconds_by_engine: dict[str, list[float]], title: str, path: Path) -> None:
    """Save the two panels as an image. Each engine has one time for each of POINTS."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    by_length = {engine: seconds[: len(LENGTHS)] for engine, seconds in seconds_by_engine.items()}
    by_question_count = {engine: seconds[len(LENGTHS) :] for engine, seconds in seconds_by_engine.items()}
    _draw_panel(left, LENGTHS, by_length, f"Tokens in the document ({FIXED_QUESTION_COUNT} questions)")
    _draw_panel(right, QUESTION_COUNTS, by_question_count, f"Questions (a document of {FIXED_LENGTH:,} tokens)")
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Any, ticks: list[int], seconds_by_engine: dict[str, list[float]], label: str) -> None:
    from matplotlib.ticker import NullLocator, StrMethodFormatter

    for (engine, seconds), marker in zip(seconds_by_engine.items(), _MARKERS, strict=False):
        axes.plot(ticks, seconds, marker=marker, markersize=4, color=COLOURS[engine], label=engine)
    axes.set(xscale="log", xticks=ticks, xlabel=label, ylabel="Seconds", ylim=0)
    axes.xaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_locator=NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[compare.shared_options()])
    parser.add_argument("--to", type=Path, default=Path("curves.png"), metavar="FILE")
    options = parser.parse_args()
    if find_spec("matplotlib") is None:
        parser.error("the plot needs matplotlib: pip install '.[plots]'")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "manifests")
        folder.mkdir()
        workloads = [compare.Workload(path) for path in write_manifests(options.model, options.data, folder)]
        metrics_by_point = compare.measure(options, workloads, Path(scratch))

    seconds_by_engine = {}
    table = [["", *metrics_by_point]]
    for engine in ["batchrun", *options.peers]:
        seconds_by_engine[engine] = [metrics[engine]["run_s"] for metrics in metrics_by_point.values()]
        table.append([engine, *(f"{seconds:.1f} s" for seconds in seconds_by_engine[engine])])
    print_table(table)
    draw(seconds_by_engine, f"{options.model}, {options.precision}, {processor()}", options.to)


if __name__ == "__main__":
    main()
