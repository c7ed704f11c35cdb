"""Finds the rows of a job that another file is about, such as a review's labels or an overlay's answers.

In a table without ids, a row's id is its position, which changes when the table is sorted. So rows are found by their
content wherever the other file has it. A `Mention` is one row of the other file: an id, its cells, and perhaps a digest
of the content.
"""

from collections.abc import Sequence
from typing import NamedTuple

from batchrun.core.errors import JobError, Refusal, RowError
from batchrun.io.folder import OutputFolder
from batchrun.jobs import records
from batchrun.jobs.inputs import open_manifest
from batchrun.jobs.job import Job
from batchrun.manifests.content import Mention, find_records, shown_names
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Parsed


class Followed(NamedTuple):
    """Where a mentioned row is in the manifest as it is now."""

    id: str
    parsed: Parsed | None = None  # Its record, if it was found by its content.


class _Layout(NamedTuple):
    """What the first usable record shows of a manifest."""

    has_ids: bool
    shown_columns: tuple[str, ...]  # The columns that the model is shown.


def follow(job: Job, mentions: Sequence[Mention], source: str, ids_are_own: bool = False) -> list[Followed | None]:
    """Return where each mentioned row is now, or None if its content has left the manifest.

    `source` names the file for a message. With `ids_are_own`, a person has keyed it by the table's ids, if it has any.
    Refuse if the file has nothing but positions to go by, and these may have changed.
    """
    by_id: list[Followed | None] = [Followed(mention.id) for mention in mentions]
    try:
        manifest = open_manifest(job, warn=lambda warning: None)
    except JobError as error:
        may_be_positions = all(mention.id.isdecimal() for mention in mentions)
        if may_be_positions and len(_digests_of_runs(job)) != 1:
            raise Refusal(f"the rows of {source} can only be found in the manifest: {error}") from error
        return by_id

    has_ids, shown_columns = _layout_of(manifest)
    has_content = any(_has_content(mention, shown_columns) for mention in mentions)
    if has_content and not (has_ids and ids_are_own):
        matches = find_records(manifest, mentions)
        return [Followed(parsed.requests[0].id, parsed) if parsed else None for parsed in matches]
    if has_ids:
        return by_id
    is_unchanged = _digests_of_runs(job) <= {manifest.digest()}
    if not is_unchanged:
        raise Refusal(
            f"{source} names its rows only by their positions, and {manifest.name} has changed since it was first "
            f"run; add the column '{', '.join(shown_columns)}' to it, so that each row can be found by its text"
        )
    return by_id


def _has_content(mention: Mention, shown_columns: tuple[str, ...]) -> bool:
    """Return whether a mention has a digest of its row's content, or any of that content itself."""
    return bool(mention.digest) or not mention.cells.keys().isdisjoint(shown_columns)


def _layout_of(manifest: Manifest) -> _Layout:
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        parsed = manifest.parser.parse(source, line, position, record)
        if parsed.requests:
            return _Layout(parsed.has_id, shown_names(manifest, record, parsed))
    return _Layout(has_ids=True, shown_columns=())


def _digests_of_runs(job: Job) -> set[str]:
    """Return the digests of the manifests that the job's output was run on."""
    try:
        folder = OutputFolder(job.output_path)
    except Refusal:  # The job has no output, as when it is being tuned.
        return set()
    return {run.manifest_sha256 for run in records.load(folder, records.RunRecord)}
