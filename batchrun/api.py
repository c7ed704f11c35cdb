"""The Python API. Arguments are named as the command's flags are, and mean the same."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from batchrun.core.errors import Refusal

if TYPE_CHECKING:
    import pyarrow

    from batchrun.jobs.job import Job

Table = TypeVar("Table")
StrPath = str | os.PathLike[str]
_JOB_GROUPS = ("input", "model_files", "request", "states", "loading", "engine", "run", "shard")
_ENGINE_GROUPS = ("model_files", "loading", "engine", "evidence")


@dataclass(frozen=True)
class Summary:
    """What `--json` prints, and where the results are."""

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
    """Runs or resumes a job, in worker processes. Error rows are counted, not raised.

    Raises Refusal where the command would exit with 2, and JobError where it would exit with 1.
    """
    from batchrun.jobs.run import run_job
    from batchrun.jobs.signals import StopSignals

    job = _job(_JOB_GROUPS, options, None, manifest=manifest, model=model, output=output)
    if not job.manifest:
        raise Refusal("give at least one manifest")
    return Summary(job.output_path, **run_job(job, StopSignals()).as_json())  # Signals stay the caller's.


def label(
    table: Table,
    task: Mapping[str, Any] | StrPath,
    *,
    model: StrPath | None = None,
    output: StrPath | None = None,
    **options: Any,
) -> Table:
    """A pandas, Polars, Arrow or `datasets` table, with the columns that `export --wide` adds.

    With `output`, the answers are stored there, and another call computes only what is missing or changed.
    """
    from batchrun.results.label import label_table

    if "manifest" in options:
        raise TypeError("unexpected keyword argument 'manifest'")
    return label_table(table, task, output, partial(_job, _JOB_GROUPS, options, None, model=model))


def read_results(output: StrPath) -> "pyarrow.Table":
    """The current row of every (`id`, `question_id`) in an output folder, at any time, during a run too."""
    from batchrun.io.reader import read_current_rows

    if not isinstance(output, str | os.PathLike):
        raise Refusal(f"output is a {type(output).__name__}; give the path of a results folder")
    return read_current_rows(output)


class Engine:
    """A model in this process, for requests in memory. It stores nothing, and serves one thread at a time."""

    def __init__(self, model: StrPath | None = None, **options: Any) -> None:
        from batchrun.jobs.session import Session

        self._session = Session(_job(_ENGINE_GROUPS, options, None, model=model), warnings.warn, keeps_documents=True)

    @property
    def fingerprint(self) -> str:
        return self._session.identity.fingerprint

    def run(self, requests: Iterable[Mapping[str, Any]], **defaults: Any) -> list[dict[str, Any]]:
        """Takes a manifest's records, and gives a row with the results' columns for each request, in their order."""
        if (
            not isinstance(requests, Iterable)
            or isinstance(requests, Mapping | str | bytes)
            or hasattr(requests, "columns")
        ):
            raise Refusal(f"requests is a {type(requests).__name__}; give a list of dicts, like [{{'prompt': 'Hi'}}]")
        job = _job(("request",), defaults, self._session.job)
        return self._session.answer(list(self._session.requests(requests, job)))


def _job(groups: tuple[str, ...], options: dict[str, Any], earlier: "Job | None", **others: Any) -> "Job":
    from batchrun.core.settings.table import options_in
    from batchrun.jobs.command_line import blank_job, job_from

    for name in sorted(options.keys() - {each.name for each in options_in(*groups)}):
        raise TypeError(f"unexpected keyword argument {name!r}")
    return job_from(options | others, earlier or blank_job(), label="{name} or {flag}")
