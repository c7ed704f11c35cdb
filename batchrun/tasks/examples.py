"""Reads a question's few-shot examples, from the task's own list or from a file. `attachments` calls it.

An example is a row with a gold value, which is its right answer. Each row is parsed with the task itself, so that it is
worded like the real requests, and its gold value is then read as `batchrun evaluate` would read it.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import GOLD, Example, Query, Request
from batchrun.core.settings.table import Settings
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Reading, RecordParser
from batchrun.manifests.record import Fields, Source
from batchrun.quality.gold import Gold
from batchrun.quality.labelled import Graded, Labelled, labelled
from batchrun.quality.readings import READING_NAMES, READINGS, acceptable_texts
from batchrun.quality.ties import AmbiguousGold
from batchrun.tasks.compiled import FileTask
from batchrun.tasks.task import THE_TASK, ExampleFile, Task, place_of

_FIRST_BATCH_ROWS = 1000  # Of a file of examples. Each further batch doubles the rows that have been read.
_MAX_LISTED_CHARACTERS = 200  # Of the options that a warning names.


def as_row(request: Request) -> Fields:
    """Return the request as a row of results, with only the columns that are needed to read its gold value."""
    query = request.query if isinstance(request.query, Query) else None
    return {
        "id": request.id,
        "question_id": request.question_id,
        "kind": request.kind,
        "metadata": request.metadata,
        "status": "ok" if query else "error",
        "query": query,
        "choices": query.choices if query else None,
        "type": query.question_type if query else None,
    }


def example_of(graded: Graded, earlier_rules: bool = False) -> Example:
    """Return the few-shot example that a row with a gold value makes."""
    asked: Query = graded.row["query"]
    query = msgspec.structs.replace(asked, settings=Settings(), examples=())
    if not query.choices:
        return Example(query, _reply_of(graded.gold, asked.settings.json_schema, earlier_rules))
    if query.question_type == "multi_label":
        # Each label is a question of its own, with the options yes and no. So 0 says that it applies.
        applying_labels = np.flatnonzero(graded.gold == 0)
        return Example(query, tuple(applying_labels.tolist()))
    return Example(query, tuple(graded.gold.tolist()))


def _reply_of(gold: Any, schema: str | None, earlier_rules: bool) -> str:
    """Return what an example's turn says: the first right answer, or under a schema the whole JSON value."""
    texts = acceptable_texts(gold)
    if not schema:
        return texts[0]
    parsed_schema = json.loads(schema)
    wants_string = isinstance(parsed_schema, dict) and parsed_schema.get("type") == "string"
    if earlier_rules or wants_string:
        return texts[-1]
    if isinstance(gold, dict | list | bool):
        return json.dumps(gold, ensure_ascii=False)
    return gold if isinstance(gold, str) else texts[0]


def balanced(examples: Iterable[Example], per_choice: int | None = None, n: int | None = None) -> list[Example]:
    """Choose examples in rounds, each of which has one of every answer.

    `per_choice` limits the rounds, and `n` the examples. The earliest rows are taken, so that rows added later change
    nothing. The result is sorted by digest, which shuffles it in the same way every time.
    """
    distinct = {example.query.input_digest: example for example in examples}
    answer_counts: Counter[int | None] = Counter()
    rounds = defaultdict(list)
    for example in distinct.values():
        answers = _options_chosen_by(example)
        round_number = min(answer_counts[answer] for answer in answers)
        if per_choice is None or round_number < per_choice:
            answer_counts.update(answers)
            rounds[round_number].append(example)
    in_rounds = [example for round_number in sorted(rounds) for example in rounds[round_number]]
    return sorted(in_rounds[:n], key=lambda example: example.query.input_digest)


def _options_chosen_by(example: Example) -> list[int | None]:
    """Return the indices of its right options. All texts, and all answers without an option, count as None."""
    if isinstance(example.answer, str) or not example.answer:
        return [None]
    return list(example.answer)


class ExampleReader:
    """Reads the few-shot examples of one question, from the task's own list or from a file."""

    def __init__(
        self, task: Task, question_id: str, reading: Reading, *, gold_as: str | None, warn: Callable[[str], None]
    ) -> None:
        question = task.questions[question_id]
        self._source = question.examples
        self._question_id = question_id
        self._task = task.for_examples(question_id, question.replace(examples=None))
        self._reading = replace(reading, task=FileTask(self._task), hashes=False)
        self._gold_as = gold_as
        self._warn = warn
        self._where = f"{place_of(THE_TASK, question_id)}, examples"

    def read(self) -> tuple[Example, ...]:
        """Return the examples, or refuse those that would not teach the model what was meant."""
        if isinstance(self._source, ExampleFile):
            examples = self._from_file(self._source)
        else:
            examples = self._from_list(self._source or [])
        if any(example.query.images for example in examples):
            raise Refusal(f"{self._where}: an example cannot hold images")
        return tuple(examples)

    def _with_gold(self, rows: list[Fields], are_names: bool) -> tuple[list[Example], Labelled]:
        """Return the examples among these rows, and how their gold values were read.

        `are_names` says that the answers were written for this very task. One that spells an option's name then means
        that option, even if it could be a letter or an index too.
        """
        earlier_rules = self._reading.earlier_rules
        if earlier_rules:
            gold = Gold((), None, preferred=READINGS, earlier_rules=True)
        elif are_names:
            gold = Gold((), None, preferred=["text", self._gold_as or "text"])
        else:
            gold = Gold((), self._gold_as)
        try:
            by_question = labelled(gold, rows)
        except AmbiguousGold as error:
            raise AmbiguousGold(f"{self._where}: {error}, which at the top of a task is 'gold_as'") from error
        gold_rows = next(iter(by_question.values()), Labelled())  # The task has only this one question.
        examples = [example_of(graded, earlier_rules) for graded in (*gold_rows.decisions, *gold_rows.texts)]
        return examples, gold_rows

    # Examples that the task lists.

    def _from_list(self, items: list[Fields]) -> list[Example]:
        rows = [self._row_of_item(number, item) for number, item in enumerate(items, 1)]
        examples, gold_rows = self._with_gold(rows, are_names=True)
        if len(examples) < len(rows):
            unmatched = gold_rows.question.unmatched_examples
            cause = f"'{unmatched[0]}' names no option" if unmatched else "each needs an 'answer'"
            raise Refusal(f"{self._where}: {cause}")
        return examples

    def _row_of_item(self, number: int, item: Fields) -> Fields:
        """Read an item as a row with the task's columns, or else as one that spells out its own prompt."""
        source = Source(self._where, "item", Path(self._task.folder))
        errors = []
        for task in (self._task, self._task_for_own_keys(item)):
            parser = RecordParser(replace(self._reading, task=FileTask(task)), _ignore, needs_ids=False)
            (request,) = parser.parse(source, number, number, item).requests
            if isinstance(request.query, RowError):
                errors.append(request.query.describe(request.origin))
                continue
            answer = json.loads(request.metadata).get(GOLD)
            if not answer:
                usual_gold_values = Gold((), None).values_of(self._question_id, item)
                answer = next(iter(usual_gold_values.values()), None)
            return as_row(request) | {"metadata": json.dumps({GOLD: answer})}
        raise Refusal(errors[0])

    def _task_for_own_keys(self, item: Fields) -> Task:
        """Return the task that takes the item's own `document` (or `text`), `question`, `prompt` and `choices`."""
        task = self._task
        question = task.questions[self._question_id]
        if question.question is not None:
            text_key = next((key for key in ("document", "text") if key in item), None)
            if text_key:
                task = task.replace(document="{{ " + text_key + " }}", document_path=None)
            if "question" in item:
                question = question.replace(question="{{ question }}")
        if question.prompt is not None and "prompt" in item:
            question = question.replace(prompt="{{ prompt }}")
        if question.choices_from is not None and "choices" in item:
            question = question.replace(choices_from="choices")
        return task.asking_only(self._question_id, question)

    # Examples from a file.

    def _from_file(self, file: ExampleFile) -> list[Example]:
        """Read the file in growing batches, and only as far as it takes to have the examples that are wanted."""
        unread_rows = self._open(file)
        rows: list[Fields] = []
        examples: list[Example] = []
        gold_rows = Labelled()
        short_options: list[str] = []  # Those that have fewer examples than `per_choice` asks for.
        ambiguity = None
        while batch := list(islice(unread_rows, max(_FIRST_BATCH_ROWS, len(rows)))):
            rows += batch
            all_have_own_gold = all(row["has_own_gold"] for row in rows)
            try:
                examples, gold_rows = self._with_gold(rows, are_names=all_have_own_gold)
            except AmbiguousGold as error:
                ambiguity = error  # A later row may settle it.
                continue
            ambiguity = None
            if examples and (file.per_choice or file.n):
                examples = balanced(examples, file.per_choice, file.n)
                short_options = self._options_with_too_few(examples, file.per_choice) if file.per_choice else []
                if not short_options and len(examples) >= (file.n or 0):
                    break
        if ambiguity:
            raise ambiguity
        self._refuse_doubtful_numbers(gold_rows)
        if not examples:
            problems = (row["problem"] for row in rows if row["problem"])
            cause = next(problems, "no row has a gold value that can be used")
            raise Refusal(f"{self._where}: {file.path} gives none: {cause}")
        self._warn_of_shortfall(file, gold_rows, len(examples), short_options)
        return examples

    def _open(self, file: ExampleFile) -> Iterator[Fields]:
        try:
            manifest = Manifest([Path(file.path)], self._reading, _ignore)
        except Refusal as error:
            raise Refusal(f"{self._where}: {str(error).replace('manifest ', 'the file ')}") from error
        return _rows_of(manifest)

    def _options_with_too_few(self, examples: list[Example], per_choice: int) -> list[str]:
        options = examples[0].query.choices
        if not options:
            raise Refusal(f"{self._where}: 'per_choice' needs choices; give 'n'")
        counts = Counter(index for example in examples for index in example.answer)
        return [option for index, option in enumerate(options) if counts[index] < per_choice]

    def _refuse_doubtful_numbers(self, gold_rows: Labelled) -> None:
        """Refuse gold values that were read as the options' positions, if some of them fit no position.

        With -1, 0 and 1, say, the 0 and the 1 would each teach the wrong option.
        """
        if self._gold_as or self._reading.earlier_rules:
            return
        question = gold_rows.question
        if question.unreadable and question.read_as in ("index", "number"):
            raise Refusal(
                f"{self._where}: gold values like '{question.unmatched_examples[0]}' name no option, so the others "
                f"may not be {READING_NAMES[question.read_as]} either; give the options' names, or else --gold-as "
                f"{question.read_as}, which at the top of a task is 'gold_as'"
            )

    def _warn_of_shortfall(
        self, file: ExampleFile, gold_rows: Labelled, num_examples: int, short_options: list[str]
    ) -> None:
        num_unusable = gold_rows.question.unmatched + gold_rows.question.errors
        if num_unusable:
            self._warn(
                f"{self._where}: {num_unusable:,} rows are passed over, as they are bad or their gold names no option"
            )
        if short_options:
            listed = ", ".join(short_options)[:_MAX_LISTED_CHARACTERS]
            self._warn(f"{self._where}: {file.path} has fewer than {file.per_choice} of {listed}")
        elif num_examples < (file.n or 0):
            self._warn(f"{self._where}: {file.path} has fewer than {file.n} rows")


def _rows_of(manifest: Manifest) -> Iterator[Fields]:
    """Yield a row for each request of a file of examples.

    A column `_gold` is the answer, whatever the task's `gold` says. `batchrun tune` writes its examples so.
    """
    for source, line, position, record in manifest.records():
        for request in manifest.parser.parse(source, line, position, record).requests:
            row = as_row(request) | {"problem": None, "has_own_gold": False}
            if isinstance(request.query, RowError):
                row["problem"] = request.query.describe(request.origin)
            if type(record) is dict and GOLD in record:
                row["metadata"] = json.dumps({GOLD: record[GOLD]})
                row["has_own_gold"] = True
            yield row


def _ignore(warning: str) -> None:
    """Drop a warning about the rows of examples."""
