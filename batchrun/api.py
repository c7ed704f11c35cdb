"""The Python API. Arguments are named as the command's flags are, and mean the same.

Each function imports what it needs, so that `import batchrun` is quick.
"""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from batchrun.core.errors import Refusal

if TYPE_CHECKING:
    import pyarrow

    from batchrun.jobs.job import Job

Table = TypeVar("Table")
StrPath = str | os.PathLike[str]
# The groups of settings that a job and an Engine take as keywords. See `options_in`.
_JOB_GROUPS = ("input", "model_files", "request", "states", "loading", "engine", "run", "shard")
_ENGINE_GROUPS = ("model_files", "loading", "engine", "evidence")


@dataclass(frozen=True)
class Summary:
    """What a run did, as `--json` prints it, and where its results are."""

    output: Path
    requests: int
    computed: int
    skipped: int
    errors: int
    prompt_tokens: int
    computed_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    load_s: float
    run_s: float
    fingerprint: str | None
    estimated_s: float | None = None  # For the whole job, after a `sample`.
    copied: int = 0
    truncated: int = 0
    left_out: int = 0


def run(
    manifest: StrPath | Sequence[StrPath],
    *,
    model: StrPath | None = None,
    output: StrPath | None = None,
    **options: Any,
) -> Summary:
    """Run or resume a job, in worker processes. Error rows are counted, not raised.

    Raises Refusal where the command would exit with 2, and JobError where it would exit with 1.
    """
    from batchrun.jobs.run import run_job
    from batchrun.jobs.signals import StopSignals

    job = _job_from_keywords({"manifest": manifest, "model": model, "output": output}, options, _JOB_GROUPS)
    if not job.manifest:
        raise Refusal("give at least one manifest")
    output_path = job.output_path
    signals = StopSignals()  # It is never entered, so the caller's signal handlers stay in place.
    summary = run_job(job, signals)
    return Summary(output=output_path, **summary.as_json())


def label(
    table: Table,
    task: Mapping[str, Any] | StrPath,
    *,
    model: StrPath | None = None,
    output: StrPath | None = None,
    **options: Any,
) -> Table:
    """Return a pandas, Polars, Arrow or `datasets` table, with the columns that `export --wide` adds.

    With `output`, the answers are stored there, and another call computes only what is missing or changed.
    """
    from batchrun.results.label import label_table

    if "manifest" in options:
        raise TypeError("unexpected keyword argument 'manifest'")

    def make_job(**settings: Any) -> "Job":
        return _job_from_keywords({"model": model} | settings, options, _JOB_GROUPS)

    return label_table(table, task, output, make_job)


def read_results(output: StrPath) -> "pyarrow.Table":
    """Return the current row of every (`id`, `question_id`) in an output folder. It works during a run too."""
    from batchrun.io.reader import read_current_rows

    if not isinstance(output, str | os.PathLike):
        raise Refusal(f"output is a {type(output).__name__}; give the path of a results folder")
    return read_current_rows(output)


class Engine:
    """A model in this process, for requests in memory. It stores nothing, and serves one thread at a time."""

    def __init__(self, model: StrPath | None = None, **options: Any) -> None:
        from batchrun.jobs.session import Session

        job = _job_from_keywords({"model": model}, options, _ENGINE_GROUPS)
        self._session = Session(job, warnings.warn, keeps_documents=True)

    @property
    def fingerprint(self) -> str:
        """The digest of the model's identity, as the results' column `fingerprint` has it."""
        return self._session.identity.fingerprint

    def run(self, requests: Iterable[Mapping[str, Any]], **defaults: Any) -> list[dict[str, Any]]:
        """Answer records like a manifest's, and return a row of results for each request, in their order.

        `defaults` are the settings for requests that lack their own.
        """
        is_one_value = isinstance(requests, Mapping | str | bytes) or not isinstance(requests, Iterable)
        is_table = hasattr(requests, "columns")
        if is_one_value or is_table:
            raise Refusal(f"requests is a {type(requests).__name__}; give a list of dicts, like [{{'prompt': 'Hi'}}]")
        job = _job_from_keywords({}, defaults, ("request",), base=self._session.job)
        return self._session.answer(list(self._session.requests(requests, job)))


def _job_from_keywords(
    named: dict[str, Any], keywords: dict[str, Any], groups: tuple[str, ...], base: "Job | None" = None
) -> "Job":
    """Return the job for a function's named arguments and its further keywords, which must be in `groups`.

    Whatever neither gives is as in `base`, or else at its default.
    """
    from batchrun.core.settings.table import options_in
    from batchrun.jobs.command_line import blank_job, job_from

    unknown = keywords.keys() - {option.name for option in options_in(*groups)}
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    return job_from(keywords | named, base or blank_job(), label="{name} or {flag}")
