"""Guesses a task file from a table's first rows."""

import json
import keyword
import re
from collections import Counter
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

from batchrun.errors import Refusal
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.manifests.extras.options import option_columns
from batchrun.manifests.record import Fields, folded
from batchrun.requests import GOLD_FIELDS

_ROWS = 1000
_MOST_CLASSES = 20
_JINJA_WORDS = ("row", "true", "false", "none", "self", "loop")

Columns = dict[str, list[Any]]  # By expression: the values that are not empty.


def guessed_task(job: Job) -> str:
    manifest = open_manifest(job, replace(job.reading, any_columns=True))
    reader, source = manifest.open(0)
    rows = [row for _, row in islice(reader.read_all(), _ROWS) if isinstance(row, dict)]
    if not rows:
        raise Refusal(f"manifest {manifest.name} has no row that can be read")
    columns = _columns([{name: row[name] for name in row if name not in source.implied} for row in rows])
    lines = [
        "# Use it with --task. `batchrun render` shows the prompts, and --sample 20 tries them.",
        f"# The columns are: {_quoted(', '.join(columns))[1:-1]}",
        "",
        "# Any flag may be a key too:",
        "# model: HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "# long: chunks",
        "",
        "# Which rows to take, as an expression:",
        '# where: language == "en"',
        "",
    ]
    if source.implied:
        lines += ["# Each file is a document.", "id: path", "document_path: path", "", *_questions({})]
    else:
        lines += _lines_for(columns, len(rows))
    return "\n".join(lines) + "\n"


def _columns(rows: list[Fields], parent: str = "row") -> Columns:
    """An object's fields are columns too."""
    found: Columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        is_word = str(name).isidentifier() and not keyword.iskeyword(name) and name.lower() not in _JINJA_WORDS
        expression = f"{parent}.{name}".removeprefix("row.") if is_word else f"{parent}[{name!r}]"
        values = [row[name] for row in rows if row.get(name) not in (None, "")]
        is_object = (
            values
            and all(type(each) is dict for each in values)
            and _name(expression) not in ("choices", "options", *GOLD_FIELDS)
        )
        found |= _columns(values, expression) if is_object else {expression: values}
    return found


def _name(expression: str) -> str:
    match = re.search(r"\[['\"](.*)['\"]\]$", expression)
    return folded(match[1] if match else expression.rpartition(".")[2])


def _lines_for(columns: Columns, num_rows: int) -> list[str]:
    unique = [x for x, each in columns.items() if {*map(type, each)} <= {str, int} and len(set(each)) == num_rows]
    ids = [x for x in unique if re.search(r"(^|[^a-z])(id|key|uid|uuid|ref|no|number)$", _name(x))]
    ids = ids or [
        x for x in unique[:1] if x == next(iter(columns)) and not any(" " in str(each) for each in columns[x])
    ]
    lines = [
        "# Unique in each row. Without it, a row's position is its id.",
        f"id: {_quoted(ids[0])}" if ids else "# id: ticket",
    ]
    by_name = {_name(each): each for each in columns if each not in ids[:1]}
    options = [by_name[name] for name in option_columns(by_name)]
    asked = [by_name[name] for name in ("question", *GOLD_FIELDS) if name in by_name] + options
    rest = {
        x: each
        for x, each in columns.items()
        if x in by_name.values() and x not in asked and {*map(type, each)} == {str}
    }
    texts = [
        x for x, each in rest.items() if fmean(len(text.split()) for text in each) >= 3 or fmean(map(len, each)) >= 40
    ]
    texts = texts or ([] if "question" in by_name else sorted(rest, key=lambda x: fmean(map(len, rest[x])))[-1:])
    labelled = (f"{re.sub('[{}]', '', _name(x)).capitalize()}: " * (len(texts) > 1) + f"{{{{ {x} }}}}" for x in texts)
    lines += ["", "# What the model reads, as a Jinja template. It is computed once for all questions."]
    lines += [f"document: {_quoted(chr(10).join(labelled))}" if texts else '# document: "{{ text }}"', ""]
    return lines + _questions({x: each for x, each in columns.items() if x not in (*texts, *ids[:1])}, options)


def _questions(columns: Columns, options: list[str] | None = None) -> list[str]:
    by_name = {_name(each): each for each in columns}
    gold = next((by_name[name] for name in GOLD_FIELDS if name in by_name), None)
    keys = {"question": "What is this about? Answer in one sentence."}
    if "question" in by_name:
        listed = f"[{', '.join(options)}]" if options else by_name.get("choices") or by_name.get("options")
        keys = {"question": f"{{{{ {by_name['question']} }}}}"} | ({"choices_from": listed} if listed else {})
    else:
        classes = {x: found for x, each in columns.items() if (found := _classes(each))}
        gold = gold if gold in classes else next(reversed(classes), None)
    lines = ["questions:", f"  {re.sub('[^a-z0-9]+', '_', _name(gold)).strip('_') or 'answer' if gold else 'answer'}:"]
    if gold and "question" not in by_name:
        keys = {"question": f"Which {re.sub('[{}]', '', _name(gold))} fits best?", "choices": classes[gold]}  # type: ignore[dict-item]
    lines += [f"    {key}: {_quoted(value)}" for key, value in keys.items()]
    lines += (
        [f"    gold: {_quoted(gold)}  # The right answer, where it is known, for `batchrun evaluate`."] if gold else []
    )
    return [
        *lines,
        "  # urgent:",
        "  #   question: Does this need an answer today?",
        "  #   choices: [yes, no]",
        "  # facts:",
        "  #   question: Extract the amount, as JSON.",
        "  #   json_schema: {type: object, properties: {amount: {type: number}}, required: [amount]}",
    ]


def _classes(values: list[Any]) -> list[str]:
    """None for a column that does not look like labels."""
    if not {*map(type, values)} <= {str, int, bool}:
        return []
    counts = Counter(map(str, values))
    is_few = 2 <= len(counts) <= _MOST_CLASSES and len(counts) < max(len(values), 3)
    return sorted(counts) if is_few and max(map(len, counts)) <= 60 and all(map(str.strip, counts)) else []


def _quoted(value: Any) -> str:
    """JSON is YAML too, once what YAML takes for a line break or a control code is escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
