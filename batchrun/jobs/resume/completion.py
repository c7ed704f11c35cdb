"""Ends a run: checks that its shard is finished and, if the whole job is, tidies the output and writes _SUCCESS.

Both checks read the disk rather than the run's own state, since other runs may be writing to the same output folder.

A part is one Arrow file of result rows. A key is a row's id and question id. The latest row of a key is its current
row, and older ones are "replaced". A `View` pairs a shard's requests with its stored rows.
"""

import msgspec
import numpy as np

from batchrun.core.errors import JobError
from batchrun.core.requests import content_hash
from batchrun.core.shards import WHOLE, Shard
from batchrun.io.revise import outdated_parts, set_aside, upgrade
from batchrun.io.stored import StoredIndex
from batchrun.jobs import console
from batchrun.jobs.gaps import incomplete_reason
from batchrun.jobs.job import Job
from batchrun.jobs.plan import Plan
from batchrun.jobs.resume.state import JobState, View
from batchrun.manifests.entries import HAS_ID
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.record import Fields
from batchrun.tasks.compiled import FlagTask

# The most rounds of checking and tidying the output. After that, writing _SUCCESS is left to a run that is still going.
_MAX_TIDY_ROUNDS = 8


def conclude(state: JobState) -> None:
    """Mark the job complete, or say what is left. Raise JobError if answers that this run needed are missing."""
    job = state.job
    folder = state.folder
    shard_view = state.own
    state.refresh(shard_view)
    state.indexer.check_unchanged()
    plan = state.plan(shard_view)
    is_unfinished = plan.needs_work
    if is_unfinished.any():
        folder.success.clear()
        _report_unfinished(state, is_unfinished)
        return
    # A job that reads another job's results is not complete while those results have gaps.
    input_gaps = incomplete_reason(job, state.indexer.manifest)
    if input_gaps:
        folder.success.clear()
        if not (job.limit or job.sample):
            raise JobError(f"the answers so far are stored, but the job is not complete: {input_gaps}")
        console.say(f"the trial is done, but the job is not complete: {input_gaps}")
        return

    settings = [job.defaults, job.pdf, state.model_identity.facts, *_task_as_hashed(job)]
    if state.promises:
        settings += [state.promises, job.confidence, job.student]
    job_digests = {"manifest_sha256": shard_view.index.digest, "settings_sha256": content_hash(settings)}
    if shard_view.shard.count == 1:
        is_complete = _tidy_and_mark_complete(state, shard_view, job_digests, plan)
    elif _is_marked_complete(state, job_digests) and not job.prune:
        is_complete = True  # Writing a row removes _SUCCESS, so the marker is newer than this shard's last write.
    else:
        folder.success.clear()
        if _finds_unfinished_shard(state, shard_view):
            is_complete = False
        else:
            is_complete = _tidy_and_mark_complete(state, state.view(WHOLE), job_digests)
    if not is_complete:
        console.say(f"shard {shard_view.shard} is done, but the job is not yet: `batchrun status` shows what is left")


def _report_unfinished(state: JobState, is_unfinished: np.ndarray) -> None:
    """Say how many requests --limit or --sample left out. Raise JobError if any other request is unfinished."""
    job = state.job
    num_missing = int((is_unfinished & state.indexer.wanted(state.own.index, job)).sum())
    if num_missing:
        raise JobError(
            f"{num_missing:,} rows are not in {state.folder.path} after all: a part was damaged, or another run "
            "replaced them. Run the same command again"
        )
    flag = "--sample" if job.sample else "--limit"
    console.say(f"{int(is_unfinished.sum()):,} requests beyond {flag} have no answer yet")


def _is_marked_complete(state: JobState, job_digests: dict[str, str]) -> bool:
    """Return whether _SUCCESS is there, and was written for this manifest and these settings."""
    success = state.folder.success.read() or {}
    return all(success.get(name) == digest for name, digest in job_digests.items())


class _ColumnFlags(msgspec.Struct):
    """The values of --id-field, --document-field and --questions, in the form in which they are hashed.

    Renaming or reordering the fields would change `settings_sha256`.
    """

    id_field: str | None
    document_field: str | None
    questions: list[Fields] | None


def _task_as_hashed(job: Job) -> list[object]:
    """Return the task's contribution to `settings_sha256`: the task file's content, or else the column flags."""
    if job.task_content is not None:
        return [job.task_content.to_dict()]
    task = job.reading.task
    if isinstance(task, FlagTask):
        return [_ColumnFlags(job.id_field, job.document_field, task.questions)]
    if job.reading.columns:
        return [_ColumnFlags(job.id_field, job.document_field, None)]
    return []


def _finds_unfinished_shard(state: JobState, shard_view: View) -> bool:
    """Leave a marker file for this finished shard, then check one unmarked shard. Return True if that has work left.

    This way, only the last shard to finish has to read the whole output. The markers are only a hint of which shard to
    check: False does not prove that the job is complete.
    """
    shard = shard_view.shard
    # Markers apply to one split of one manifest. `shard.basis` is a digest of the requests that were split.
    split_digest = content_hash([shard_view.index.digest, state.job.reading, shard.count, shard.basis])[:16]
    marker_folder = state.folder.state / "finished" / split_digest
    state.folder.create()
    state.folder.write(marker_folder / str(shard.index), [])
    marked = {path.name for path in marker_folder.glob("*")}
    unmarked = [index for index in range(shard.count) if str(index) not in marked]
    if not unmarked:
        return False
    # SLURM starts array tasks in order, so the highest shard is the likeliest to be unfinished.
    other_view = state.view(Shard(unmarked[-1], shard.count))
    return bool(state.plan(other_view).needs_work.any())


def _tidy_and_mark_complete(state: JobState, view: View, job_digests: dict[str, str], plan: Plan | None = None) -> bool:
    """Leave one row per key and write _SUCCESS. Return False if a request still needs work.

    Each round makes one kind of change and then reads the disk again, since other runs may be writing. If the output
    keeps changing, return True without _SUCCESS, which the run that is still writing will add.
    """
    folder = state.folder
    for _ in range(_MAX_TIDY_ROUNDS):
        plan = plan or state.plan(view)
        stored = view.stored
        if plan.needs_work.any():
            return False
        # An orphan is a stored row whose key is no longer in the manifest.
        is_orphan = np.ones(len(stored.current), bool)
        is_orphan[plan.places] = False
        num_orphans = int(is_orphan.sum())
        counts = {"requests": len(view.index.entries), "errors": int(plan.has_error.sum())}
        if num_orphans:
            counts["rows"] = len(stored.current)
        is_removable = _removable_rows(stored, is_orphan, view.index, prune=state.job.prune)

        # Replaced rows must go before orphans. Otherwise, removing an orphan would make its older version current.
        if len(stored.replaced):
            folder.success.clear()
            _report_double_work(view)
            set_aside(folder, stored, stored.replaced)
        elif is_removable.any():
            folder.success.clear()
            set_aside(folder, stored, stored.current[is_removable], are_current=True)
        elif outdated := outdated_parts(folder, stored):
            folder.success.clear()
            upgrade(folder, stored, outdated)
        elif _mark_success(state, view, {**job_digests, **counts}):
            if num_orphans:
                console.say(f"{num_orphans:,} stored rows are no longer in the manifest; --prune removes them")
            folder.remove_abandoned_files()
            return True

        # `stored` and `plan` hold an item for every row, so free them before the next round builds new ones.
        del stored
        plan = None
        state.refresh(view)
    console.say("every request has a row, but another run is still writing; it will mark the job complete")
    return True


def _removable_rows(stored: StoredIndex, is_orphan: np.ndarray, index: ManifestIndex, prune: bool) -> np.ndarray:
    """Return a mask of the current rows to remove, among the orphans (rows whose key is no longer in the manifest).

    With --prune, all orphans are removed. Otherwise only two kinds are: error rows that got a placeholder key because
    the real one could not be read (`is_stand_in`), and rows whose request is now at another position in the manifest.
    """
    is_removable = is_orphan & (stored.current["is_stand_in"] | prune)
    if is_orphan.any():
        is_removable[is_orphan] |= _have_moved(stored.current["request"][is_orphan], index)
    return is_removable


def _have_moved(request_digests: np.ndarray, index: ManifestIndex) -> np.ndarray:
    """Return a mask of the stored requests that are still in the manifest, if the manifest has no ids.

    Without ids, a record's position serves as its id. If record 3 of 10 is deleted, the id that disappears is 10, and
    the request that it had is now number 9.
    """
    if index.has_flag(HAS_ID).any():
        return np.zeros(len(request_digests), bool)
    manifest_digests = index.entries["request"].copy().view(np.uint64)
    manifest_digests.sort()  # In place, to hold only one copy.
    stored_digests = request_digests.view(np.uint64)
    # This is `np.isin` as a binary search. The clip keeps a digest that is larger than all others within bounds.
    nearest = manifest_digests.searchsorted(stored_digests).clip(max=len(manifest_digests) - 1)
    return manifest_digests[nearest] == stored_digests


def _mark_success(state: JobState, view: View, content: dict[str, object]) -> bool:
    """Write _SUCCESS, unless the parts have changed since the view was read. Return True on success."""
    return state.folder.success.mark(content, lambda: state.folder.parts() == view.stored.parts)


def _report_double_work(view: View) -> None:
    """Report rows that were stored twice. Such a replaced row has the same version as its key's current row."""
    replaced = view.stored.replaced
    _, current = view.stored.find(replaced["key"])
    num_doubles = int((current["version"] == replaced["version"]).sum())
    if num_doubles:
        console.say(
            f"{num_doubles:,} rows were stored twice, by runs at the same time or a stopped compact; one copy stays"
        )
