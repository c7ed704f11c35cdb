"""Finds the rows of a job that another file is about, such as a review's labels or an overlay's answers."""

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
    id: str  # The row's id now.
    parsed: Parsed | None = None  # Its record, if it was found by its content.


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

    has_ids, names = _first_record(manifest)
    has_content = any(mention.digest or not mention.cells.keys().isdisjoint(names) for mention in mentions)
    if has_content and not (has_ids and ids_are_own):
        found = find_records(manifest, mentions)
        return [Followed(parsed.requests[0].id, parsed) if parsed else None for parsed in found]
    if not has_ids and not _digests_of_runs(job) <= {manifest.digest()}:
        raise Refusal(
            f"{source} names its rows only by their positions, and {manifest.name} has changed since it was first "
            f"run; add the column '{', '.join(names)}' to it, so that each row can be found by its text"
        )
    return by_id


def _first_record(manifest: Manifest) -> tuple[bool, tuple[str, ...]]:
    """Return whether it has an id, and the columns that the model is shown."""
    for source, line, position, record in manifest.records():
        if not isinstance(record, RowError):
            parsed = manifest.parser.parse(source, line, position, record)
            if parsed.requests:
                return parsed.has_id, shown_names(manifest, record, parsed)
    return True, ()


def _digests_of_runs(job: Job) -> set[str]:
    """Return those of the manifests that the job's output was run on."""
    try:
        folder = OutputFolder(job.output_path)
    except Refusal:  # The job has no output, as when it is being tuned.
        return set()
    return {run.manifest_sha256 for run in records.load(folder, records.RunRecord)}
