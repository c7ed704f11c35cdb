"""The Python API. Each keyword argument matches the command-line flag of the same name.

A manifest is the input file of requests. Imports are inside the functions, so that `import batchrun` is quick.
"""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from batchrun.core.errors import Refusal

if TYPE_CHECKING:
    import pyarrow

    from batchrun.jobs.job import Job

Table = TypeVar("Table")
StrPath = str | os.PathLike[str]
# The settings that `run`/`label` and `Engine` accept as keywords. `options_in` in core/settings/table.py describes each
# group. "shard" and "evidence" are single settings.
_JOB_GROUPS = ("input", "model_files", "request", "states", "loading", "engine", "run", "shard")
_ENGINE_GROUPS = ("model_files", "loading", "engine", "evidence")


@dataclass(frozen=True)
class Summary:
    """The output folder and the statistics that `--json` prints. Token counts cover only rows computed in this run."""

    output: Path
    requests: int
    computed: int  # The number of result rows that this run computed.
    skipped: int  # The number of rows that were already stored, or were copied from an identical request.
    errors: int  # The number of error rows, including those stored by earlier runs.
    prompt_tokens: int
    computed_tokens: int  # The number of prompt tokens that were computed rather than reused from the KV cache.
    generated_tokens: int
    drafted_tokens: int  # The number of tokens proposed by speculative decoding.
    accepted_tokens: int  # The number of drafted tokens that the model accepted.
    load_s: float  # The time spent loading the model, in seconds.
    run_s: float  # The time spent running after that, in seconds.
    fingerprint: str | None  # A hash that identifies the model.
    estimated_s: float | None = None  # After a run with `sample`, the estimated seconds for the whole job.
    copied: int = 0  # The number of rows copied from an identical request. They are included in `skipped`.
    truncated: int = 0  # The number of rows written by this run whose text was cut off by the token limit.
    left_out: int = 0  # The number of input records excluded by the task's `where` filter.
    # By question id: the counts of its `labels`, of the `strategies` that gave them, and of any `review_reasons`.
    questions: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By question id, for those with a promise: who answered how many rows, the proven `bounds`, and `seconds_saved`.
    students: dict[str, dict[str, Any]] = field(default_factory=dict)
    not_asked: int = 0  # The number of computed rows whose question has an `if` that was false.


def run(
    manifest: StrPath | Sequence[StrPath],
    *,
    model: StrPath | None = None,
    output: StrPath | None = None,
    **options: Any,
) -> Summary:
    """Run or resume a job in worker processes. A bad request is counted in `Summary.errors` and does not raise.

    Raises Refusal if a setting, file or model is rejected up front (exit status 2 on the command line), and JobError
    if the job fails (exit status 1).
    """
    from batchrun.jobs.run import run_job
    from batchrun.jobs.signals import StopSignals

    job = _job_from_keywords({"manifest": manifest, "model": model, "output": output}, options, _JOB_GROUPS)
    if not job.manifest:
        raise Refusal("give at least one manifest")
    output_path = job.output_path
    signals = StopSignals()  # Deliberately not used in a `with`, which would replace the caller's signal handlers.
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
    """Run a task on each row of a pandas, Polars, Arrow or `datasets` table, and return it with the answers added.

    The new columns are those of `export --wide`. If `output` is given, the answers are stored in that folder, and a
    later call computes only the missing or changed rows.
    """
    from batchrun.results.label import label_table

    if "manifest" in options:
        raise TypeError("unexpected keyword argument 'manifest'")

    def make_job(**settings: Any) -> "Job":
        return _job_from_keywords({"model": model} | settings, options, _JOB_GROUPS)

    return label_table(table, task, output, make_job)


def embed(
    table: Table, column: str = "text", *, model: StrPath | None = None, output: StrPath | None = None, **options: Any
) -> Table:
    """Return the table with the vector of each row's text in a new column, named like `text_embedding`.

    It is `label` with a task of the type `embedding`, so `output` makes it resumable in the same way.
    """
    if not isinstance(column, str):
        raise Refusal(f"column is a {type(column).__name__}; give the name of the column that holds the text")
    cell = column if column.isidentifier() else f"row[{column!r}]"
    task = {"document": "{{ " + cell + " }}", "questions": {column: {"type": "embedding"}}}
    return label(table, task, model=model, output=output, **options)


def read_results(output: StrPath) -> "pyarrow.Table":
    """Return the latest result for each (`id`, `question_id`) in an output folder, even while a job is running."""
    from batchrun.io.reader import read_current_rows

    if not isinstance(output, str | os.PathLike):
        raise Refusal(f"output is a {type(output).__name__}; give the path of a results folder")
    return read_current_rows(output)


class Engine:
    """Runs a model in this process on in-memory requests. It stores no results and is not thread-safe."""

    def __init__(self, model: StrPath | None = None, **options: Any) -> None:
        from batchrun.jobs.session import Session

        job = _job_from_keywords({"model": model}, options, _ENGINE_GROUPS)
        self._session = Session(job, warnings.warn, keeps_documents=True)

    @property
    def fingerprint(self) -> str:
        """The hash that identifies the model, as found in the `fingerprint` column of the results."""
        return self._session.identity.fingerprint

    def run(self, requests: Iterable[Mapping[str, Any]], **defaults: Any) -> list[dict[str, Any]]:
        """Answer dicts in the format of manifest records, and return one result row per request, in order.

        `defaults` are request settings, such as `max_tokens`, which each request can override.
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
    """Build a job from an API function's explicit parameters (`named`) and its `**kwargs` (`keywords`).

    Each keyword must be a setting in `groups`. Settings that are not given come from `base`, or take their defaults.
    """
    from batchrun.core.settings.table import options_in
    from batchrun.jobs.command_line import blank_job, job_from

    unknown = keywords.keys() - {option.name for option in options_in(*groups)}
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    setting_label = "{name} or {flag}"  # Error messages name a setting as "max_tokens or --max-tokens".
    return job_from(keywords | named, base or blank_job(), label=setting_label)
