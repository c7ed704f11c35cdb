"""Reads a question's few-shot examples, from a list in the task file or from a separate file.

An example is a row with a "gold" value, which is its right answer. Each row is parsed with the task itself, so that its
prompt is worded like the real requests. Its gold value is then interpreted as `batchrun evaluate` would interpret it:
as an option's name, letter or position, for example. `attachments.py` calls this module.

`earlier_rules` selects the behaviour of releases up to 0.3, to read an output folder that one of them wrote.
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
from batchrun.manifests.parser import ParseOptions, RecordParser
from batchrun.manifests.record import Fields, Source
from batchrun.quality.gold import GoldReader
from batchrun.quality.labelled import Graded, Labelled, labelled
from batchrun.quality.readings import READING_NAMES, READINGS, acceptable_texts
from batchrun.quality.ties import AmbiguousGold
from batchrun.tasks.compiled import FileTask
from batchrun.tasks.task import THE_TASK, ExampleFile, Task, place_of

_FIRST_BATCH_ROWS = 1000  # A file of examples is read in batches. Each later batch doubles the number of rows read.
_MAX_LISTED_CHARACTERS = 200  # A warning cuts its list of options to this length.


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
    """Convert a row and its gold value into a few-shot example."""
    asked: Query = graded.row["query"]
    query = msgspec.structs.replace(asked, settings=Settings(), examples=())
    if not query.choices:
        return Example(query, _reply_of(graded.gold, asked.settings.json_schema, earlier_rules))
    if query.question_type == "multi_label":
        # `gold` has one entry for each label: 0 for "yes, it applies" and 1 for "no".
        applying_labels = np.flatnonzero(graded.gold == 0)
        return Example(query, tuple(applying_labels.tolist()))
    return Example(query, tuple(graded.gold.tolist()))


def _reply_of(gold: Any, schema: str | None, earlier_rules: bool) -> str:
    """Return the assistant's reply in an example: the first right answer or, with a JSON schema, the whole value."""
    texts = acceptable_texts(gold)
    if not schema:
        return texts[0]
    parsed_schema = json.loads(schema)
    wants_string = isinstance(parsed_schema, dict) and parsed_schema.get("type") == "string"
    if earlier_rules or wants_string:
        return texts[-1]  # If `gold` is a string, this is that string unchanged, even if it encodes a list of answers.
    if isinstance(gold, dict | list | bool):
        return json.dumps(gold, ensure_ascii=False)
    return gold if isinstance(gold, str) else texts[0]


def balanced(examples: Iterable[Example], per_choice: int | None = None, n: int | None = None) -> list[Example]:
    """Choose examples so that the answers are evenly represented.

    Round 0 holds the first example of each answer, round 1 the second, and so on. `per_choice` limits the number of
    rounds, and `n` the total number of examples. The earliest rows are preferred, so that appending rows to the file
    does not displace them. The result is sorted by digest, which acts as a deterministic shuffle.
    """
    distinct = {example.query.input_digest: example for example in examples}
    answer_counts: Counter[int | None] = Counter()
    rounds = defaultdict(list)
    for example in distinct.values():
        answers = _options_chosen_by(example)
        round_number = min(answer_counts[answer] for answer in answers)  # With several labels, the rarest one decides.
        if per_choice is None or round_number < per_choice:
            answer_counts.update(answers)
            rounds[round_number].append(example)
    in_rounds = [example for round_number in sorted(rounds) for example in rounds[round_number]]
    return sorted(in_rounds[:n], key=lambda example: example.query.input_digest)


def _options_chosen_by(example: Example) -> list[int | None]:
    """Return the indices of the example's right options, or [None] for a free-text answer or an empty set of labels."""
    if isinstance(example.answer, str) or not example.answer:
        return [None]
    return list(example.answer)


class ExampleReader:
    """Reads the few-shot examples of one question, from the task's own list or from a file."""

    def __init__(
        self, task: Task, question_id: str, reading: ParseOptions, *, gold_as: str | None, warn: Callable[[str], None]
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
        """Return the examples. Raise Refusal if they cannot be used, or could teach the model the wrong answers."""
        if isinstance(self._source, ExampleFile):
            examples = self._from_file(self._source)
        else:
            examples = self._from_list(self._source or [])
        if any(example.query.images for example in examples):
            raise Refusal(f"{self._where}: an example cannot hold images")
        return tuple(examples)

    def _examples_from_rows(self, rows: list[Fields], prefer_names: bool) -> tuple[list[Example], Labelled]:
        """Return an example for each row with a usable gold value, and the `Labelled` that also counts unusable rows.

        `prefer_names` is for answers that were written for this task. An answer that matches an option's name then
        means that option, even if it could also be read as a letter or an index.
        """
        earlier_rules = self._reading.earlier_rules
        if earlier_rules:
            gold = GoldReader((), None, preferred=READINGS, earlier_rules=True)
        elif prefer_names:
            gold = GoldReader((), None, preferred=["text", self._gold_as or "text"])
        else:
            gold = GoldReader((), self._gold_as)
        try:
            by_question = labelled(gold, rows)
        except AmbiguousGold as error:
            raise AmbiguousGold(f"{self._where}: {error}, which at the top of a task is 'gold_as'") from error
        gold_rows = next(iter(by_question.values()), Labelled())  # The task has only this one question.
        examples = [example_of(graded, earlier_rules) for graded in (*gold_rows.decisions, *gold_rows.texts)]
        return examples, gold_rows

    # Examples listed in the task file.

    def _from_list(self, items: list[Fields]) -> list[Example]:
        rows = [self._row_of_item(number, item) for number, item in enumerate(items, 1)]
        examples, gold_rows = self._examples_from_rows(rows, prefer_names=True)
        if len(examples) < len(rows):
            unmatched = gold_rows.question.unmatched_examples
            cause = f"'{unmatched[0]}' names no option" if unmatched else "each needs an 'answer'"
            raise Refusal(f"{self._where}: {cause}")
        return examples

    def _row_of_item(self, number: int, item: Fields) -> Fields:
        """Parse one listed example into a row.

        First try the task's own templates, which works if the item has the table's columns. If that fails, use the
        item's keys directly, as in {document: ..., answer: ...}. If both fail, report the first error.
        """
        source = Source(self._where, "item", Path(self._task.folder))
        errors = []
        for task in (self._task, self._task_for_own_keys(item)):
            parser = RecordParser(replace(self._reading, task=FileTask(task)), _ignore, needs_ids=False)
            (request,) = parser.parse(source, number, number, item).requests
            if isinstance(request.query, RowError):
                errors.append(request.query.describe(request.origin))
                continue
            answer = json.loads(request.metadata).get(GOLD)
            if not answer:  # Fall back on a key with a conventional name, like `answer` or `label`.
                usual_gold_values = GoldReader((), None).values_of(self._question_id, item)
                answer = next(iter(usual_gold_values.values()), None)
            return as_row(request) | {"metadata": json.dumps({GOLD: answer})}
        raise Refusal(errors[0])

    def _task_for_own_keys(self, item: Fields) -> Task:
        """Return a variant of the task that uses the item's `document` (or `text`), `question`, `prompt`, `choices`."""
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
        """Read the file in growing batches, and stop as soon as there are enough examples."""
        unread_rows = self._open(file)
        rows: list[Fields] = []
        examples: list[Example] = []
        gold_rows = Labelled()
        scarce_options: list[str] = []  # These options have fewer examples than `per_choice` asks for.
        ambiguity = None
        while batch := list(islice(unread_rows, max(_FIRST_BATCH_ROWS, len(rows)))):
            rows += batch
            all_have_own_gold = all(row["has_own_gold"] for row in rows)
            try:
                examples, gold_rows = self._examples_from_rows(rows, prefer_names=all_have_own_gold)
            except AmbiguousGold as error:
                ambiguity = error  # A later row may show how the gold values are meant.
                continue
            ambiguity = None
            if examples and (file.per_choice or file.n):
                examples = balanced(examples, file.per_choice, file.n)
                scarce_options = self._options_with_too_few(examples, file.per_choice) if file.per_choice else []
                if not scarce_options and len(examples) >= (file.n or 0):
                    break
        if ambiguity:
            raise ambiguity
        self._refuse_doubtful_numbers(gold_rows)
        if not examples:
            problems = (row["problem"] for row in rows if row["problem"])
            cause = next(problems, "no row has a gold value that can be used")
            raise Refusal(f"{self._where}: {file.path} gives none: {cause}")
        self._warn_of_shortfall(file, gold_rows, len(examples), scarce_options)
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

        For example, if the values are -1, 0 and 1, then reading 0 and 1 as positions would teach the wrong options.
        """
        if self._gold_as or self._reading.earlier_rules:
            return
        question = gold_rows.question
        # `unreadable` counts the gold values that name no option, apart from placeholders like "n/a".
        if question.unreadable and question.read_as in ("index", "number"):
            raise Refusal(
                f"{self._where}: gold values like '{question.unmatched_examples[0]}' name no option, so the others "
                f"may not be {READING_NAMES[question.read_as]} either; give the options' names, or else --gold-as "
                f"{question.read_as}, which at the top of a task is 'gold_as'"
            )

    def _warn_of_shortfall(
        self, file: ExampleFile, gold_rows: Labelled, num_examples: int, scarce_options: list[str]
    ) -> None:
        num_unusable = gold_rows.question.unmatched + gold_rows.question.errors
        if num_unusable:
            self._warn(
                f"{self._where}: {num_unusable:,} rows are passed over, as they are bad or their gold names no option"
            )
        if scarce_options:
            listed = ", ".join(scarce_options)[:_MAX_LISTED_CHARACTERS]
            self._warn(f"{self._where}: {file.path} has fewer than {file.per_choice} of {listed}")
        elif num_examples < (file.n or 0):
            self._warn(f"{self._where}: {file.path} has fewer than {file.n} rows")


def _rows_of(manifest: Manifest) -> Iterator[Fields]:
    """Yield a row for each request of a file of examples.

    A column named `_gold` overrides the task's `gold` expression, and sets `has_own_gold`. `batchrun tune` writes its
    examples with that column. `problem` holds the error message of a row that could not be parsed.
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
    """Discard a warning from the parser, since those are not shown for examples."""
