"""The Python API. Arguments are named as the command's flags are, and mean the same."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchrun.errors import Refusal

if TYPE_CHECKING:
    import pyarrow

    from batchrun.jobs.job import Job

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

    if not manifest:
        raise Refusal("give at least one manifest")
    job = _job(_JOB_GROUPS, options, None, manifest=manifest, model=_model(model), output=output)
    return Summary(job.output_path, **run_job(job, StopSignals()).as_json())  # Signals stay the caller's.


def read_results(output: StrPath) -> "pyarrow.Table":
    """The current row of every (`id`, `question_id`) in an output folder, at any time, during a run too."""
    from batchrun.io.reader import read_current_rows

    return read_current_rows(output)


class Engine:
    """A model in this process, for requests in memory. It stores nothing, and serves one thread at a time."""

    def __init__(self, model: StrPath | None = None, **options: Any) -> None:
        from batchrun.jobs.session import Session

        self._session = Session(_job(_ENGINE_GROUPS, options, None, model=_model(model)), warnings.warn)

    @property
    def fingerprint(self) -> str:
        return self._session.identity.fingerprint

    def run(self, requests: Iterable[Mapping[str, Any]], **defaults: Any) -> list[dict[str, Any]]:
        """Takes a manifest's records, and gives a row with the results' columns for each request, in their order."""
        job = _job(("request",), defaults, self._session.job)
        return self._session.answer(list(self._session.requests(requests, job)))


def _model(model: StrPath | None) -> StrPath | None:
    return model or os.environ.get("BATCHRUN_MODEL")


def _job(groups: tuple[str, ...], options: dict[str, Any], earlier: "Job | None", **others: Any) -> "Job":
    from batchrun.jobs.command_line import job_from
    from batchrun.jobs.job import Job
    from batchrun.settings.table import options_in

    for name in sorted(options.keys() - {each.name for each in options_in(*groups)}):
        raise TypeError(f"unexpected keyword argument {name!r}")
    return job_from(options | others, earlier or Job(()))
