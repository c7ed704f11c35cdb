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

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import GOLD, Example, Query, Request
from batchrun.core.settings.table import Settings
from batchrun.jobs import console
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading, RecordParser
from batchrun.manifests.record import Fields, Source
from batchrun.quality.gold import Gold
from batchrun.quality.labelled import Graded, Labelled, labelled
from batchrun.quality.readings import READING_NAMES, WAYS, acceptable_texts
from batchrun.quality.ties import AmbiguousGold
from batchrun.tasks.file import place_of

_FIRST_ROWS = 1000
_warn_once = cache(console.warn)


def as_row(request: Request) -> Fields:
    """As much of a stored row as reading its gold value takes."""
    query = request.query if isinstance(request.query, Query) else None
    row = {"id": request.id, "question_id": request.question_id, "kind": request.kind, "metadata": request.metadata}
    row |= {"status": "ok" if query else "error"}
    return row | {"query": query, "choices": query and query.choices, "type": query and query.question_type}


def example_of(graded: Graded, earlier_rules: bool = False) -> Example:
    query, gold = msgspec.structs.replace(graded.row["query"], settings=Settings(), examples=()), graded.gold
    if not query.choices:
        return Example(query, _reply_of(gold, graded.row["query"].settings.json_schema, earlier_rules))
    return Example(query, tuple((np.flatnonzero(gold == 0) if query.question_type == "multi_label" else gold).tolist()))


def _reply_of(gold: Any, schema: str | None, earlier_rules: bool) -> str:
    """Return what an example's turn says: the first right answer, or under a schema the whole JSON value."""
    texts = acceptable_texts(gold)
    if not schema:
        return texts[0]
    described = json.loads(schema)
    if earlier_rules or (isinstance(described, dict) and described.get("type") == "string"):
        return texts[-1]
    if isinstance(gold, dict | list | bool):
        return json.dumps(gold, ensure_ascii=False)
    return gold if isinstance(gold, str) else texts[0]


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


def read_examples(reading: Reading, name: str, gold_as: str | None) -> tuple[Example, ...]:
    """Of the question of that id in the reading's task."""
    assert reading.task is not None
    question, where = dict(reading.task["questions"][name]), f"{place_of('the task', name)}, examples"
    given = question.pop("examples")
    task = {key: each for key, each in reading.task.items() if key not in ("id", "where")}
    reading = replace(reading, task=task | {"questions": {name: question}}, hashes=False)
    if type(given) is list:
        rows = [_listed(reading, name, at, each, where) for at, each in enumerate(given, 1)]
        examples, found = _labelled(rows, reading, gold_as, where, are_names=True)
        if len(examples) < len(rows):
            unmatched = found.question.unmatched_examples
            cause = f"'{unmatched[0]}' names no option" if unmatched else "each needs an 'answer'"
            raise Refusal(f"{where}: {cause}")
    else:
        examples = _from_file(reading, given, gold_as, where)
    if any(each.query.images for each in examples):
        raise Refusal(f"{where}: an example cannot hold images")
    return tuple(examples)


def _labelled(
    rows: list[Fields], reading: Reading, gold_as: str | None, where: str, are_names: bool
) -> tuple[list[Example], Labelled]:
    """`are_names` is for answers that were written for this very task, where one that spells an option means it."""
    if reading.earlier_rules:
        gold = Gold((), None, preferred=WAYS, earlier_rules=True)
    elif are_names:
        gold = Gold((), None, preferred=["text", gold_as or "text"])
    else:
        gold = Gold((), gold_as)
    try:
        found = next(iter(labelled(gold, rows).values()), Labelled())
    except AmbiguousGold as error:
        raise AmbiguousGold(f"{where}: {error}, which at the top of a task is 'gold_as'") from error
    examples = [example_of(graded, reading.earlier_rules) for graded in (*found.decisions, *found.texts)]
    return examples, found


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


def _from_file(reading: Reading, given: Fields, gold_as: str | None, where: str) -> list[Example]:
    """A large file is read only as far as it takes."""
    per_choice, count, rows = given.get("per_choice"), given.get("n"), list[Fields]()
    try:
        stream = _rows_of(Manifest([Path(given["from"])], reading, lambda _: None))
    except Refusal as error:
        raise Refusal(f"{where}: {str(error).replace('manifest ', 'the file ')}") from error
    examples, found, lacking = list[Example](), Labelled(), list[str]()
    tie = None
    while more := list(islice(stream, max(_FIRST_ROWS, len(rows)))):
        rows += more
        try:
            examples, found = _labelled(rows, reading, gold_as, where, all(row["has_own_gold"] for row in rows))
        except AmbiguousGold as error:
            tie = error  # A later row may settle it.
            continue
        tie = None
        if examples and (per_choice or count):
            examples = balanced(examples, per_choice, count)
            lacking = _lacking(examples, per_choice, where) if per_choice else []
            if not lacking and len(examples) >= (count or 0):
                break
    if tie:
        raise tie
    question = found.question
    if question.unreadable and question.read_as in ("index", "number") and not (gold_as or reading.earlier_rules):
        # With -1, 0 and 1, say, the numbers that do fit would each teach the wrong option.
        raise Refusal(
            f"{where}: gold values like '{question.unmatched_examples[0]}' name no option, so the others may not be "
            f"{READING_NAMES[question.read_as]} either; give the options' names, or else --gold-as {question.read_as}, "
            "which at the top of a task is 'gold_as'"
        )
    if not examples:
        cause = next((each["problem"] for each in rows if each["problem"]), "no row has a gold value that can be used")
        raise Refusal(f"{where}: {given['from']} gives none: {cause}")
    if count_left := question.unmatched + question.errors:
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
            yield as_row(request) | own | {"problem": problem, "has_own_gold": bool(own)}
