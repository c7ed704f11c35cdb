"""The Python API. Arguments are named as the command's flags are, and mean the same."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, get_args, get_origin, get_type_hints

from batchrun.errors import Refusal

if TYPE_CHECKING:
    import pyarrow

    from batchrun.jobs.job import Job

StrPath = str | os.PathLike[str]
_PATHS = ("output", "questions", "adapter", "prompt_format", "pass2", "model_code", "kv_stats")


class RequestDefaults(TypedDict, total=False):
    system: str
    raw: bool
    chat_template_kwargs: dict[str, Any]
    max_tokens: int
    preset: Literal["plain", "anti-drift"]
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    repetition_penalty: float
    no_repeat_ngram: int
    guidance: float
    json_schema: dict[str, Any] | str
    regex: str
    stop: str | list[str]
    stop_token_ids: list[int]
    ignore_eos: bool
    n: int
    logprobs: bool | int
    seed: int
    scoring: Literal["letter", "text"]
    rotations: int | str
    effort: Literal["low", "high", "auto"]
    escalate_below: float
    window: int
    sanitize_logits: bool
    layout: Literal["document-first", "question-first"]


class ModelOptions(TypedDict, total=False):
    revision: str
    tokenizer: StrPath
    model_config: dict[str, Any]
    pass2: StrPath
    passes: Literal[1, 2]
    model_code: StrPath
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8", "int8-dynamic"]
    adapter: StrPath
    placement: Literal["question", "full"]
    prompt_format: StrPath
    devices: str
    gpus_per_worker: int
    cache_bytes: int
    max_length: int
    max_batch: int
    speculate: Literal["ngram", "mtp", "medusa", "eagle3", "draft"]
    draft: StrPath
    draft_tokens: int
    kv_stats: StrPath
    kv_budget: int
    kv_window: int


class JobOptions(RequestDefaults, ModelOptions, total=False):
    questions: StrPath
    document_field: str
    id_field: str
    workers: int
    limit: int
    retry_errors: bool
    on_mismatch: Literal["refuse", "keep", "recompute"]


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
    **options: Unpack[JobOptions],
) -> Summary:
    """Runs or resumes a job, in worker processes. Error rows are counted, not raised.

    Raises Refusal where the command would exit with 2, and JobError where it would exit with 1.
    """
    from batchrun.jobs.run import run_job
    from batchrun.jobs.signals import StopSignals

    manifests = [manifest] if isinstance(manifest, str | os.PathLike) else manifest
    if not manifests:
        raise Refusal("give at least one manifest")
    job = _job(JobOptions, options, manifest=tuple(map(Path, manifests)), model=_model(model), output=output)
    return Summary(job.output_path, **run_job(job, StopSignals()).as_json())  # Signals stay the caller's.


def read_results(output: StrPath) -> "pyarrow.Table":
    """The current row of every (`id`, `question_id`) in an output folder, at any time, during a run too."""
    from batchrun.io.reader import read_current_rows

    return read_current_rows(output)


class Engine:
    """A model in this process, for requests in memory. It stores nothing, and serves one thread at a time."""

    def __init__(self, model: StrPath | None = None, **options: Unpack[ModelOptions]) -> None:
        from batchrun.jobs.session import Session

        self._session = Session(_job(ModelOptions, options, model=_model(model)), warnings.warn)

    @property
    def fingerprint(self) -> str:
        return self._session.identity.fingerprint

    def run(self, requests: Iterable[Mapping[str, Any]], **defaults: Unpack[RequestDefaults]) -> list[dict[str, Any]]:
        """Takes a manifest's records, and gives a row with the results' columns for each request, in their order."""
        return self._session.answer(list(self._session.requests(requests, _job(RequestDefaults, defaults))))


def _model(model: StrPath | None) -> str | None:
    return os.fspath(model) if model else os.environ.get("BATCHRUN_MODEL") or None


def _job(allowed: type, options: Mapping[str, Any], **others: Any) -> "Job":
    """Checks what the command line's parser would. Settings are checked as a manifest's are."""
    from batchrun.jobs.command_line import job_from
    from batchrun.jobs.job import Job
    from batchrun.manifests.settings import SETTING_NAMES

    kinds = get_type_hints(allowed)
    for name, value in options.items():
        if name not in kinds:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is not None and get_origin(kinds[name]) is Literal and value not in get_args(kinds[name]):
            raise Refusal(f"{name} must be one of {', '.join(map(str, get_args(kinds[name])))}")
        is_count = kinds[name] is int and name not in SETTING_NAMES
        if value is not None and is_count and (type(value) is not int or value < 1):
            raise Refusal(f"{name} must be an integer of at least 1")
    given = {**options, **others} | {
        name: os.fspath(options[name]) for name in ("tokenizer", "draft") if options.get(name)
    }
    return job_from(given | {name: Path(given[name]) for name in _PATHS if given.get(name)}, Job(()))
