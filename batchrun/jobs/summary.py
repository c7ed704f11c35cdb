"""What a run did."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import pyarrow as pa

from batchrun.core.columns import column_of, has_value
from batchrun.core.errors import RowError
from batchrun.io.schema import Result

LOW_MASS = 0.5
_LOW_MASS_SHARE = 0.1
_ERRORS_SHOWN = 3
_REPORTED = (
    *("requests", "computed", "skipped", "errors", "prompt_tokens", "computed_tokens", "generated_tokens"),
    *("drafted_tokens", "accepted_tokens", "load_s", "run_s", "fingerprint"),
    *("copied", "truncated", "left_out"),
)


@dataclass
class Summary:
    """`computed` and the token counts are this run's. `errors` includes the error rows that it skipped.

    `skipped` counts every row that needed no model: those that were there already, and those that were copied.
    """

    requests: int = 0
    computed: int = 0
    skipped: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    load_s: float = 0.0
    run_s: float = 0.0
    fingerprint: str | None = None
    copied: int = 0
    truncated: int = 0  # Rows that this run wrote, and whose text the token limit cut.
    left_out: int = 0  # Records that the task's `where` leaves out.
    metadata_updates: int = 0
    sanitized_logits: int = 0
    decisions: int = 0
    low_mass_decisions: int = 0
    first_errors: list[str] = field(default_factory=list)
    stopped_by: str | None = None
    whole_requests: int = 0  # Of the job that this run is a sample of.
    answer_s: float = 0.0

    @property
    def estimated_s(self) -> float | None:
        """For that whole job, in one run with these workers."""
        if not (self.whole_requests and self.computed and self.answer_s):
            return None
        return self.load_s + self.run_s + self.answer_s * (self.whole_requests / self.computed - 1)

    def count(self, result: Result) -> None:
        self.computed += 1
        if isinstance(answer := result.outcome, RowError):
            self.errors += 1
            if len(self.first_errors) < _ERRORS_SHOWN:
                self.first_errors.append(str(result.error))
            return
        self.prompt_tokens += answer.prompt_tokens
        self.computed_tokens += answer.prompt_tokens - answer.reused_tokens
        self.generated_tokens += answer.generated_tokens
        self.drafted_tokens += answer.drafted_tokens or 0
        self.accepted_tokens += answer.accepted_tokens or 0
        self.sanitized_logits += answer.sanitized_logits or 0
        finish_reasons = [sample["finish_reason"] for sample in answer.samples or ()]
        if answer.finish_reason == "length" or "length" in finish_reasons:
            self.truncated += 1
        if answer.mass is not None:
            self.decisions += 1
            self.low_mass_decisions += answer.mass < LOW_MASS

    def count_copies(self, rows: pa.Table) -> None:
        self.copied += len(rows)
        self.skipped += len(rows)
        is_truncated = has_value(rows["finish_reason"], "length").copy()
        samples = column_of(rows, "samples")
        row_of_sample = samples.value_parent_indices().to_numpy()
        is_truncated[row_of_sample[has_value(samples.flatten().field("finish_reason"), "length")]] = True
        self.truncated += int(is_truncated.sum())

    def as_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in (*_REPORTED, *["estimated_s"] * bool(self.whole_requests))}
        return {name: round(value, 3) if isinstance(value, float) else value for name, value in values.items()}

    def lines(self) -> Iterator[str]:
        updated = f" ({self.metadata_updates:,} with new metadata)" if self.metadata_updates else ""
        copied = f"{self.copied:,} copied from equal requests, " if self.copied else ""
        yield (
            f"{self.requests:,} requests: {self.computed:,} computed, {copied}"
            f"{self.skipped - self.copied:,} already done{updated}, {self.errors:,} with errors"
        )
        if self.left_out:
            yield f"the task's 'where' leaves out {self.left_out:,} rows of the table"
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
        if self.sanitized_logits:
            yield f"warning: {self.sanitized_logits:,} logits were not finite; the `sanitized_logits` column says where"
        yield from (f"error row: {message}" for message in self.first_errors)
        if self.errors > len(self.first_errors):
            yield "the `error` column of the results has the message of every error row"
        if self.low_mass_decisions > _LOW_MASS_SHARE * self.decisions:
            yield (
                f"warning: in {self.low_mass_decisions:,} of {self.decisions:,} decisions, under {LOW_MASS:.0%} of "
                "the probability mass fell on the letters, so the model wanted to write something else. Check the "
                "`mass` column, and the prompts with `batchrun render`; a larger model may be needed"
            )
        if seconds := self.estimated_s:
            yield (
                f"at this rate, all {self.whole_requests:,} requests take about {timedelta(seconds=round(seconds))}, "
                "or less if this sample was too small to fill the batch"
            )
        if self.stopped_by:
            yield f"stopped by {self.stopped_by}; finished rows are stored, and the same command does the rest"
