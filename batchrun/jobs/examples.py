"""A question's examples: rows with gold values, asked as its task would ask them."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchrun.errors import Refusal, RowError
from batchrun.jobs import console
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading, RecordParser
from batchrun.manifests.record import Fields, Source
from batchrun.manifests.tasks.file import place_of
from batchrun.quality.gold import Gold
from batchrun.quality.labelled import Graded, Labelled, labelled
from batchrun.requests import GOLD, Example, Query, Request
from batchrun.settings.table import Settings

_FIRST_ROWS = 1000
_warn_once = cache(console.warn)


def as_row(request: Request) -> Fields:
    """As much of a stored row as reading its gold value takes."""
    query = request.query if isinstance(request.query, Query) else None
    row = {"id": request.id, "question_id": request.question_id, "kind": request.kind, "metadata": request.metadata}
    row |= {"status": "ok" if query else "error"}
    return row | {"query": query, "choices": query and query.choices, "type": query and query.question_type}


def example_of(graded: Graded) -> Example:
    query, gold = msgspec.structs.replace(graded.row["query"], settings=Settings(), examples=()), graded.gold
    if not query.choices:  # A cell that holds a list is last as a whole.
        return Example(query, gold[-1 if graded.row["query"].settings.json_schema else 0])
    return Example(query, tuple((np.flatnonzero(gold == 0) if query.question_type == "multi_label" else gold).tolist()))


def balanced(examples: Iterable[Example], per_choice: int | None = None, n: int | None = None) -> list[Example]:
    """The first of each answer, so that rows added later change nothing. They come shuffled, always alike."""
    counts, by_turn = Counter[Any](), defaultdict(list)
    for example in {each.query.input_digest: each for each in examples}.values():
        answers = ([None] if isinstance(example.answer, str) else example.answer) or [None]
        turn = min(counts[each] for each in answers)
        if per_choice is None or turn < per_choice:
            counts.update(answers)
            by_turn[turn].append(example)
    chosen = [each for turn in sorted(by_turn) for each in by_turn[turn]][:n]
    return sorted(chosen, key=lambda each: each.query.input_digest)


def read_examples(reading: Reading, name: str) -> tuple[Example, ...]:
    """Of the question of that id in the reading's task."""
    assert reading.task is not None
    question, where = dict(reading.task["questions"][name]), f"{place_of('the task', name)}, examples"
    given = question.pop("examples")
    task = {key: each for key, each in reading.task.items() if key not in ("id", "where")}
    reading = replace(reading, task=task | {"questions": {name: question}}, hashes=False)
    if type(given) is list:
        rows = [_listed(reading, name, at, each, where) for at, each in enumerate(given, 1)]
        examples, found = _labelled(rows, where)
        if len(examples) < len(rows):
            cause = (
                f"'{found.unmatched_examples[0]}' names no option"
                if found.unmatched_examples
                else "each needs an 'answer'"
            )
            raise Refusal(f"{where}: {cause}")
    else:
        examples = _from_file(reading, given, where)
    if any(each.query.images for each in examples):
        raise Refusal(f"{where}: an example cannot hold images")
    return tuple(examples)


def _labelled(rows: list[Fields], where: str) -> tuple[list[Example], Labelled]:
    try:
        found = next(iter(labelled(Gold((), None), rows).values()), Labelled())
    except Refusal as error:
        raise Refusal(f"{where}: 0 and 1 may count the options, or mean no and yes; give the options' names") from error
    return list(map(example_of, [*found.decisions, *found.texts])), found


def _listed(reading: Reading, name: str, number: int, item: Fields, where: str) -> Fields:
    """It is a row with the task's columns, or else has its own `document`, `question`, `prompt` or `choices`."""
    task = dict(reading.task or {})
    question = dict(task["questions"][name])
    if text := next((key for key in ("document", "text") if key in item and "question" in question), None):
        task = {key: each for key, each in task.items() if key != "document_path"} | {"document": f"{{{{ {text} }}}}"}
    question |= {key: f"{{{{ {key} }}}}" for key in ("question", "prompt") if key in item and key in question}
    question |= {"choices_from": "choices"} if "choices" in item and "choices_from" in question else {}
    source, errors = Source(where, "item", Path(task["folder"])), []
    for each in (reading, replace(reading, task=task | {"questions": {name: question}})):
        (request,) = RecordParser(each, lambda _: None, False).parse(source, number, number, item).requests
        if isinstance(request.query, Query):
            metadata = {key: value for key, value in json.loads(request.metadata).items() if value is not None}
            answer = metadata.get(GOLD) or next(iter(Gold((), None).values_of(name, item).values()), None)
            return as_row(request) | {"metadata": json.dumps({GOLD: answer})}
        errors.append(request.query.describe(request.origin))
    raise Refusal(errors[0])


def _from_file(reading: Reading, given: Fields, where: str) -> list[Example]:
    """A large file is read only as far as it takes."""
    per_choice, count, rows = given.get("per_choice"), given.get("n"), list[Fields]()
    try:
        stream = _rows_of(Manifest([Path(given["from"])], reading, lambda _: None))
    except Refusal as error:
        raise Refusal(f"{where}: {str(error).replace('manifest ', 'the file ')}") from error
    examples, found, lacking = list[Example](), Labelled(), list[str]()
    while more := list(islice(stream, max(_FIRST_ROWS, len(rows)))):
        rows += more
        examples, found = _labelled(rows, where)
        if examples and (per_choice or count):
            examples = balanced(examples, per_choice, count)
            lacking = _lacking(examples, per_choice, where) if per_choice else []
            if not lacking and len(examples) >= (count or 0):
                break
    if not examples:
        cause = next((each["problem"] for each in rows if each["problem"]), "no row has a gold value that can be used")
        raise Refusal(f"{where}: {given['from']} gives none: {cause}")
    if count_left := found.num_unusable:
        _warn_once(f"{where}: {count_left:,} rows are passed over, as they are bad or their gold names no option")
    if lacking or len(examples) < (count or 0):
        short = f"of {', '.join(lacking)[:200]}" if lacking else "rows"
        _warn_once(f"{where}: {given['from']} has fewer than {per_choice or count} {short}")
    return examples


def _lacking(examples: list[Example], per_choice: int, where: str) -> list[str]:
    if not (choices := examples[0].query.choices):
        raise Refusal(f"{where}: 'per_choice' needs choices; give 'n'")
    counts = Counter(index for each in examples for index in each.answer)
    return [name for index, name in enumerate(choices) if counts[index] < per_choice]


def _rows_of(manifest: Manifest) -> Iterator[Fields]:
    """A column `_gold` is the answer, whatever the task's `gold` says. `batchrun tune` writes its examples so."""
    for source, line, position, record in manifest.records():
        for request in manifest.parser.parse(source, line, position, record).requests:
            problem = request.query.describe(request.origin) if isinstance(request.query, RowError) else None
            own = {"metadata": json.dumps({GOLD: record[GOLD]})} if type(record) is dict and GOLD in record else {}
            yield as_row(request) | own | {"problem": problem}
