"""Counts what a run did, and formats the counts for --json and for the end of the log."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import msgspec
import pyarrow as pa

from batchrun.core.columns import column_of, has_value
from batchrun.core.outcome_batch import OutcomeBatch
from batchrun.core.requests import NOT_ASKED, Answer
from batchrun.io.result_batch import ResultBatch
from batchrun.jobs.label_counts import LabelCounts
from batchrun.jobs.student_accounts import Account

# A decision is a question that the model answers by choosing an option's letter. Its "mass" is the total probability
# of those letters. A mass below this value suggests that the model wanted to write something else.
LOW_MASS = 0.5
_LOW_MASS_SHARE = 0.1  # Warn if more than this fraction of the decisions have a low mass.
_ERRORS_SHOWN = 3
# The summary of a job that reaches both of these mentions --agreement.
_LONG_JOB_SECONDS = 600
_LONG_JOB_REQUESTS = 2000
_JSON_KEYS = (
    "requests",
    "computed",
    "skipped",
    "errors",
    "prompt_tokens",
    "computed_tokens",
    "generated_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "load_s",
    "run_s",
    "fingerprint",
    "copied",
    "truncated",
    "left_out",
    "not_asked",
)


@dataclass
class Summary:
    """The counts of one run. The token counts cover only the rows that this run computed."""

    requests: int = 0  # The requests in this run's shard that are within --limit or --sample.
    computed: int = 0  # Rows that this run computed, including new error rows.
    skipped: int = 0  # Rows that needed no model: those that were there already, and those that were copied.
    errors: int = 0  # Error rows, including those that were stored before this run.
    prompt_tokens: int = 0
    computed_tokens: int = 0  # Prompt tokens that were computed, rather than reused from a shared prefix.
    generated_tokens: int = 0
    drafted_tokens: int = 0  # Tokens that speculative decoding proposed.
    accepted_tokens: int = 0  # Drafted tokens that the model accepted.
    load_s: float = 0.0  # Seconds spent finding, hashing and loading the model.
    run_s: float = 0.0  # Seconds spent on everything else.
    fingerprint: str | None = None  # The hash that identifies the model and the numerics behind the rows.
    copied: int = 0  # Rows whose answer was copied from an equal request.
    truncated: int = 0  # Rows that this run wrote, and whose text the token limit cut.
    left_out: int = 0  # Records that the task's `where` filter leaves out.
    # The part of `computed` whose question has an `if` that was false, by question id.
    not_asked_by_question: Counter[str | None] = field(default_factory=Counter)
    metadata_updates: int = 0  # Rows that kept their answer, and were stored again with edited metadata.
    sanitized_logits: int = 0  # Logits that were NaN or infinite, and had to be replaced.
    decisions: int = 0  # Computed rows that have a `mass`.
    low_mass_decisions: int = 0
    first_errors: list[str] = field(default_factory=list)  # The messages of this run's first few error rows.
    stopped_by: str | None = None  # The name of the signal that stopped the run, if one did.
    whole_requests: int = 0  # With --sample, the number of requests in the whole job. Otherwise it is 0.
    answer_s: float = 0.0  # The part of `run_s` in which workers were answering.
    labels: LabelCounts = field(default_factory=LabelCounts)  # These include the rows that were already stored.
    for_other_shards: int = 0  # The part of `computed` that taught a student, and lies outside this run's shard.
    students: dict[str, Account] = field(default_factory=dict)  # By question id, for those that have a promise.
    could_have_student: bool = False

    @property
    def num_done(self) -> int:
        """The number of requests that have a row."""
        return self.skipped + self.computed - self.for_other_shards

    @property
    def not_asked(self) -> int:
        return self.not_asked_by_question.total()

    @property
    def estimated_s(self) -> float | None:
        """With --sample, the estimated seconds for the whole job in one run with the same workers. Otherwise None."""
        if not (self.whole_requests and self.computed and self.answer_s):
            return None
        # Loading and other overheads are paid once. Only the answering time grows with the number of requests.
        remaining_per_computed = self.whole_requests / self.computed - 1
        return self.load_s + self.run_s + self.answer_s * remaining_per_computed

    def count(self, results: ResultBatch) -> None:
        """Add rows that were computed."""
        self.computed += len(results)
        outcomes = results.outcomes
        if outcomes.num_not_asked:
            self._count_not_asked(results)
        self.errors += len(outcomes.errors)
        for row in list(outcomes.errors)[: _ERRORS_SHOWN - len(self.first_errors)]:
            self.first_errors.append(results.message_of(row))

        prompt_tokens = _total(outcomes, "prompt_tokens")
        self.prompt_tokens += prompt_tokens
        self.computed_tokens += prompt_tokens - _total(outcomes, "reused_tokens")
        self.generated_tokens += _total(outcomes, "generated_tokens")
        self.drafted_tokens += _total(outcomes, "drafted_tokens")
        self.accepted_tokens += _total(outcomes, "accepted_tokens")
        self.sanitized_logits += _total(outcomes, "sanitized_logits")
        self.truncated += _num_truncated(outcomes)
        self.labels.add_results(results)
        # A chosen strategy has its own test of whether the model can do the task.
        masses_and_strategies = zip(outcomes.column("mass"), outcomes.column("strategy"), strict=True)
        masses = [mass for mass, strategy in masses_and_strategies if mass is not None and strategy is None]
        self.decisions += len(masses)
        self.low_mass_decisions += len([mass for mass in masses if mass < LOW_MASS])

    def _count_not_asked(self, results: ResultBatch) -> None:
        pairs = zip(results.requests.question_ids, results.outcomes.column("status"), strict=True)
        self.not_asked_by_question.update(question_id for question_id, status in pairs if status == NOT_ASKED)

    def count_trials(self, answers: Iterable[Answer]) -> None:
        """Add the tokens of answers that served only to choose a strategy."""
        for answer in answers:
            self.prompt_tokens += answer.prompt_tokens
            self.computed_tokens += answer.prompt_tokens - answer.reused_tokens

    def count_copies(self, rows: pa.Table) -> None:
        """Add rows that were copied from equal requests."""
        self.copied += len(rows)
        self.skipped += len(rows)
        self.labels.add_table(rows)
        is_truncated = has_value(rows["finish_reason"], "length").copy()
        # A row may hold a list of sampled generations. It also counts as truncated if any of those is.
        samples = column_of(rows, "samples")
        row_of_sample = samples.value_parent_indices().to_numpy()
        is_sample_truncated = has_value(samples.flatten().field("finish_reason"), "length")
        is_truncated[row_of_sample[is_sample_truncated]] = True
        self.truncated += int(is_truncated.sum())

    def as_json(self) -> dict[str, Any]:
        """Return what --json prints."""
        values = {name: getattr(self, name) for name in _JSON_KEYS}
        values["questions"] = self.labels.as_json()
        if self.students:
            values["students"] = msgspec.to_builtins(self.students)
        if self.whole_requests:
            values["estimated_s"] = self.estimated_s
        return {name: round(value, 3) if isinstance(value, float) else value for name, value in values.items()}

    def lines(self) -> Iterator[str]:
        """Yield the lines for the log."""
        yield from self._lines_on_work()
        yield from self.labels.lines()
        yield from self._lines_on_students()
        yield from self._lines_on_problems()
        if self.estimated_s:
            duration = timedelta(seconds=round(self.estimated_s))
            yield (
                f"at this rate, all {self.whole_requests:,} requests take about {duration}, "
                "or less if this sample was too small to fill the batch"
            )
        if self.stopped_by:
            yield f"stopped by {self.stopped_by}; finished rows are stored, and the same command does the rest"

    def _lines_on_work(self) -> Iterator[str]:
        updated = f" ({self.metadata_updates:,} with new metadata)" if self.metadata_updates else ""
        copied = f"{self.copied:,} copied from equal requests, " if self.copied else ""
        for_others = f" ({self.for_other_shards:,} for other shards)" if self.for_other_shards else ""
        yield (
            f"{self.requests:,} requests: {self.computed:,} computed{for_others}, {copied}"
            f"{self.skipped - self.copied:,} already done{updated}, {self.errors:,} with errors"
        )
        if self.left_out:
            yield f"the task's 'where' leaves out {self.left_out:,} rows of the table"
        for question_id, num_rows in self.not_asked_by_question.items():
            subject = f"question '{question_id}'" if question_id else "the question"
            yield f"{subject} was not asked of {num_rows:,} of this run's rows, since its 'if' was false"
        if self.truncated:
            yield (
                f"{self.truncated:,} computed or copied rows were cut at their token limit, "
                "which is their own max_tokens, or else --max-tokens"
            )
        if self.prompt_tokens:
            yield (
                f"{self.prompt_tokens:,} prompt tokens ({self.computed_tokens:,} computed, the rest shared) and "
                f"{self.generated_tokens:,} generated in {self.run_s:.1f} s, after {self.load_s:.1f} s of loading"
            )
        if self.drafted_tokens:
            yield f"{self.accepted_tokens:,} of {self.drafted_tokens:,} drafted tokens were accepted"

    def _lines_on_students(self) -> Iterator[str]:
        for question_id, account in self.students.items():
            first_line, *other_lines = account.lines()
            yield f"question '{question_id}': {first_line}" if question_id else first_line
            yield from (f"  {line}" for line in other_lines)
        is_long = (self.estimated_s or self.run_s) >= _LONG_JOB_SECONDS
        if self.could_have_student and is_long and (self.whole_requests or self.requests) >= _LONG_JOB_REQUESTS:
            yield "with --agreement 0.95, a far cheaper student would answer the easy rows of a job like this"

    def _lines_on_problems(self) -> Iterator[str]:
        if self.sanitized_logits:
            yield f"warning: {self.sanitized_logits:,} logits were not finite; the `sanitized_logits` column says where"
        for message in self.first_errors:
            yield f"error row: {message}"
        if self.errors > len(self.first_errors):
            yield "the `error` column of the results has the message of every error row"
        if self.low_mass_decisions > _LOW_MASS_SHARE * self.decisions:
            yield (
                f"warning: in {self.low_mass_decisions:,} of {self.decisions:,} decisions, under {LOW_MASS:.0%} of "
                "the probability mass fell on the letters, so the model wanted to write something else. Check the "
                "`mass` column, and the prompts with `batchrun render`; a larger model may be needed"
            )


def _total(outcomes: OutcomeBatch, name: str) -> int:
    """Return the sum of a column of counts. A missing column and None values count as 0."""
    return sum(filter(None, outcomes.columns.get(name, ())))


def _num_truncated(outcomes: OutcomeBatch) -> int:
    """Count the answers that the token limit cut, in their own text or in any sample."""
    finish_reasons = outcomes.column("finish_reason")
    if "samples" not in outcomes.columns:
        return finish_reasons.count("length")
    count = 0
    for finish_reason, samples in zip(finish_reasons, outcomes.column("samples"), strict=True):
        if finish_reason == "length" or any(sample["finish_reason"] == "length" for sample in samples or ()):
            count += 1
    return count
