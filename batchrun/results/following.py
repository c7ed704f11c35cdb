"""Matches the rows of another file, such as reviewed labels, to the records of a job's manifest (its input file).

If the manifest has no id column, a record's id is its position, which changes when the file is sorted. So records are
matched by their content (the cells that the model is shown) whenever the other file includes it. A `Mention` is one row
of the other file: an id, its cells, and perhaps a digest of the content.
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
    """The record of the current manifest that a mention refers to."""

    id: str  # The id that the record has now.
    parsed: Parsed | None = None  # The parsed record if it was matched by content, or None if matched by id.


class _Layout(NamedTuple):
    """The structure of a manifest, judging by its first usable record."""

    has_ids: bool  # Whether records have explicit ids, rather than being numbered by position.
    shown_columns: tuple[str, ...]  # The columns that the model is shown.


def follow(
    job: Job, mentions: Sequence[Mention], source: str, uses_manifest_ids: bool = False
) -> list[Followed | None]:
    """Return the current record for each mention, or None where the manifest no longer has that content.

    `source` is the other file's name, for error messages. `uses_manifest_ids` says that a person wrote that file using
    the manifest's own ids. If the manifest has explicit ids, they are then trusted over the content.

    Raise if the file identifies its rows only by position, and the positions may have changed.
    """
    by_id: list[Followed | None] = [Followed(mention.id) for mention in mentions]
    try:
        manifest = open_manifest(job, warn=lambda warning: None)
    except JobError as error:
        # Without the manifest, positions can be trusted only if all runs are known to have read the same version of it.
        may_be_positions = all(mention.id.isdecimal() for mention in mentions)
        if may_be_positions and len(_digests_of_runs(job)) != 1:
            raise Refusal(f"the rows of {source} can only be found in the manifest: {error}") from error
        return by_id

    has_ids, shown_columns = _layout_of(manifest)
    has_content = any(_has_content(mention, shown_columns) for mention in mentions)
    trusts_ids = has_ids and uses_manifest_ids
    if has_content and not trusts_ids:
        matches = find_records(manifest, mentions)
        return [Followed(parsed.requests[0].id, parsed) if parsed else None for parsed in matches]
    if has_ids:
        return by_id
    # Only positions are left to match by. They are valid if every run read the manifest exactly as it is now.
    is_unchanged = _digests_of_runs(job) <= {manifest.digest()}
    if not is_unchanged:
        raise Refusal(
            f"{source} names its rows only by their positions, and {manifest.name} has changed since it was first "
            f"run; add the column '{', '.join(shown_columns)}' to it, so that each row can be found by its text"
        )
    return by_id


def shown_columns_of(job: Job) -> tuple[str, ...]:
    """Return the columns that the model is shown, or none if the manifest cannot be read."""
    try:
        return _layout_of(open_manifest(job, warn=lambda warning: None)).shown_columns
    except JobError:
        return ()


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
    return _Layout(has_ids=True, shown_columns=())  # No record is usable, so `follow` falls back on the ids.


def _digests_of_runs(job: Job) -> set[str]:
    """Return the distinct manifest digests that the job's past runs have recorded."""
    try:
        folder = OutputFolder(job.output_path)
    except Refusal:  # The job has no output folder, as in `batchrun tune`.
        return set()
    return {run.manifest_sha256 for run in records.load(folder, records.RunRecord)}
