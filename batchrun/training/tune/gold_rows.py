"""Finds the manifest rows with a gold value (a known correct answer), on which `batchrun tune` compares strategies.

Some of a question's gold rows are set aside as few-shot examples, and accuracy is measured on the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from batchrun.core.errors import RowError
from batchrun.core.requests import Query, content_hash
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.record import Fields, Source
from batchrun.manifests.scanning import scan_unique
from batchrun.quality import decisions
from batchrun.quality.gold import GoldReader
from batchrun.quality.labelled import Graded, Labelled, labelled
from batchrun.tasks.examples import as_row, balanced, example_of
from batchrun.tasks.task import Question

# These determine how many rows become few-shot examples.
_EXAMPLES_PER_OPTION = 2
_MIN_EXAMPLES = 8
_MAX_EXAMPLES = 100
# This is the count when the options differ from row to row. For any question, fewer examples are not worth showing.
_EXAMPLES_WITH_PER_ROW_OPTIONS = 4
_ROWS_PER_EXAMPLE = 4  # At most one row in four becomes an example, which leaves the rest for measuring accuracy.
_SKEW = 3  # Classes are skewed if one has this many times the rows of another.


def gold_questions(job: Job, gold: GoldReader) -> dict[str | None, Labelled]:
    """Return the manifest's rows with gold values, by question id.

    Each row holds its parsed `query`, and a `record` with the arguments of `RecordParser.parse`. The record lets a
    strategy parse the row again with a different version of the question.
    """
    manifest = open_manifest(job)
    scan_unique(manifest)  # This raises Refusal for any manifest that a real run would refuse.
    return labelled(gold, _rows_with_records(manifest))


def _rows_with_records(manifest: Manifest) -> Iterator[Fields]:
    for record in manifest.records():
        for request in manifest.parser.parse(*record).requests:
            yield as_row(request) | {"record": record}


class GoldRows:
    """One question's gold rows, shuffled deterministically, with the rows of each document kept together."""

    def __init__(self, question_id: str, question: Question, graded: list[Graded], reads_files: bool) -> None:
        """Shuffle the rows and choose the few-shot examples.

        Each item of `graded` is a row with its gold value. If `reads_files`, the rows refer to document or image files.
        An examples file cannot include those, so no examples are chosen.
        """
        self.question_id = question_id
        self.question = question
        self.graded = sorted(graded, key=_shuffled_order)
        self.queries: list[Query] = [row.row["query"] for row in self.graded]
        # This has one hash for each row. Rows about the same document have the same hash.
        self.groups = np.array([_group_of(query) for query in self.queries])
        # How much each row counts towards the whole table. They differ if a review drew some of the rows.
        self.sampling_weights = np.array([row.weight for row in self.graded])
        self.has_reviewed_rows = False  # Whether some rows are from a review whose bias no weights make up for.
        self.has_fixed_options = question.choices is not None
        self.is_multi_label = decisions.is_multi_label(graded[0].row)

        can_show_examples = question.examples is None and question.messages is None and not reads_files
        self.examples = _choose_examples(question, graded) if can_show_examples else []
        example_digests = {example.row["query"].input_digest for example in self.examples}
        self.is_example = np.array([query.input_digest in example_digests for query in self.queries])  # [rows]

        has_classes = self.has_fixed_options and not self.is_multi_label
        class_counts = _weights_by_answer(self.graded)
        self.is_skewed = has_classes and max(class_counts.values()) >= _SKEW * min(class_counts.values())
        # How much each row that is not an example counts when two strategies are compared.
        self.weights = self.sampling_weights[~self.is_example]
        if self.is_skewed:
            self.weights /= np.array([class_counts[tuple(row.gold)] for row in self.graded])[~self.is_example]

    def __len__(self) -> int:
        return len(self.graded)

    def record(self, index: int) -> tuple[Source, int, int, Fields | RowError]:
        """Return the arguments of `RecordParser.parse` for a row."""
        return self.graded[index].row["record"]

    @property
    def majority(self) -> float:
        """The accuracy of always giving the commonest answer, on the rows that are not few-shot examples."""
        judged = [row for row, is_example in zip(self.graded, self.is_example, strict=True) if not is_example]
        answer_weights = _weights_by_answer(judged).values()
        return max(answer_weights) / sum(answer_weights)


def _weights_by_answer(graded: list[Graded]) -> dict[tuple[int, ...], float]:
    weights: dict[tuple[int, ...], float] = defaultdict(float)
    for row in graded:
        weights[tuple(row.gold)] += row.weight
    return weights


def _choose_examples(question: Question, graded: list[Graded]) -> list[Graded]:
    """Return the rows that serve as few-shot examples, or none if there are too few rows to spare."""
    # Keying by the digest of the input removes duplicate rows.
    rows_by_digest = {row.row["query"].input_digest: row for row in graded}
    if question.choices:
        count = max(_EXAMPLES_PER_OPTION * len(question.choices), _MIN_EXAMPLES)
    else:
        count = _EXAMPLES_WITH_PER_ROW_OPTIONS
    count = min(count, _MAX_EXAMPLES, len(rows_by_digest) // _ROWS_PER_EXAMPLE)
    if count < _EXAMPLES_WITH_PER_ROW_OPTIONS:
        return []
    candidates = _spare_rows(list(rows_by_digest.values())) if question.choices else graded
    chosen = balanced(map(example_of, candidates), n=count)
    return [rows_by_digest[example.query.input_digest] for example in chosen]


def _spare_rows(graded: list[Graded]) -> list[Graded]:
    """Return the first half of each answer's rows, rounded down.

    A linear probe is not fitted on its prompt's examples. It could never give an answer whose every row was one.
    """
    num_spare = {answer: count // 2 for answer, count in Counter(tuple(row.gold) for row in graded).items()}
    spare = []
    for row in graded:
        if num_spare[tuple(row.gold)]:
            num_spare[tuple(row.gold)] -= 1
            spare.append(row)
    return spare


def _shuffled_order(graded: Graded) -> tuple[str, str]:
    """Return a sort key that orders rows by their document's hash, and then by their id."""
    return _group_of(graded.row["query"]), graded.row["id"]


def _group_of(query: Query) -> str:
    """Return a hash that the rows of one document share. Sorting by it shuffles them."""
    return content_hash(query.document or query.input_digest)
