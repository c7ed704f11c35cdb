"""Ends a run: checks that its shard is whole, and if the whole job is, tidies the output and writes _SUCCESS.

Both are judged from the disk and not from what the run believes, since other runs may be writing to the same output.
"""

import msgspec
import numpy as np

from batchrun.core.errors import JobError
from batchrun.core.requests import content_hash
from batchrun.core.shards import WHOLE, Shard
from batchrun.io.revise import outdated_parts, set_aside, upgrade
from batchrun.io.stored import StoredIndex
from batchrun.jobs import console
from batchrun.jobs.gaps import lack_of_answers
from batchrun.jobs.job import Job
from batchrun.jobs.plan import Plan
from batchrun.jobs.resume.state import JobState, View
from batchrun.manifests.entries import HAS_ID
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.record import Fields
from batchrun.tasks.compiled import FlagTask

_ATTEMPTS = 8  # How often the output is looked at, before marking it is left to a run that is still writing.


def conclude(state: JobState) -> None:
    """Mark the job complete if it is, and otherwise say what is left. Raise JobError if the run fell short."""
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
    lack = lack_of_answers(job, state.indexer.manifest)
    if lack:
        folder.success.clear()
        if not (job.limit or job.sample):
            raise JobError(f"the answers so far are stored, but the job is not complete: {lack}")
        console.say(f"the trial is done, but the job is not complete: {lack}")
        return

    job_digests = {
        "manifest_sha256": shard_view.index.digest,
        "settings_sha256": content_hash([job.defaults, job.pdf, state.model_identity.facts, *_task_as_hashed(job)]),
    }
    if shard_view.shard.count == 1:
        is_complete = _complete(state, shard_view, job_digests, plan)
    elif _is_marked_complete(state, job_digests) and not job.prune:
        is_complete = True  # Every write removes _SUCCESS, so it was earned after this shard's last.
    else:
        folder.success.clear()
        if _finds_unfinished_shard(state, shard_view):
            is_complete = False
        else:
            is_complete = _complete(state, state.view(WHOLE), job_digests)
    if not is_complete:
        console.say(f"shard {shard_view.shard} is done, but the job is not yet: `batchrun status` shows what is left")


def _report_unfinished(state: JobState, is_unfinished: np.ndarray) -> None:
    """Raise JobError if the run should have answered any of these requests, and else say how many a trial left."""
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
    """--id-field, --document-field and --questions. `settings_sha256` depends on these names and their order."""

    id_field: str | None
    document_field: str | None
    questions: list[Fields] | None


def _task_as_hashed(job: Job) -> list[object]:
    """Return what `settings_sha256` has of the job's task, or of the flags that stand for one."""
    if job.task_content is not None:
        return [job.task_content.to_dict()]
    task = job.reading.task
    if isinstance(task, FlagTask):
        return [_ColumnFlags(job.id_field, job.document_field, task.questions)]
    if job.reading.columns:
        return [_ColumnFlags(job.id_field, job.document_field, None)]
    return []


def _finds_unfinished_shard(state: JobState, shard_view: View) -> bool:
    """Leave a marker that this shard is finished, and return True if one look finds another that is not.

    This spares all but the last shard a reading of the whole output. The markers only say where to look.
    """
    shard = shard_view.shard
    split_digest = content_hash([shard_view.index.digest, state.job.reading, shard.count, shard.basis])[:16]
    marker_folder = state.folder.state / "finished" / split_digest
    state.folder.create()
    state.folder.write(marker_folder / str(shard.index), [])
    marked = {path.name for path in marker_folder.glob("*")}
    unmarked = [index for index in range(shard.count) if str(index) not in marked]
    if not unmarked:
        return False
    # The last is the likeliest to be unfinished, since arrays start from the first.
    other_view = state.view(Shard(unmarked[-1], shard.count))
    return bool(state.plan(other_view).needs_work.any())


def _complete(state: JobState, view: View, job_digests: dict[str, str], plan: Plan | None = None) -> bool:
    """Leave one row per key and write _SUCCESS. Return False if a request still needs work.

    It looks at the disk again after each change, since other runs may be at work.
    """
    folder = state.folder
    for _ in range(_ATTEMPTS):
        plan = plan or state.plan(view)
        stored = view.stored
        if plan.needs_work.any():
            return False
        has_left_manifest = np.ones(len(stored.current), bool)
        has_left_manifest[plan.places] = False
        num_left = int(has_left_manifest.sum())
        counts = {"requests": len(view.index.entries), "errors": int(plan.has_error.sum())}
        if num_left:
            counts["rows"] = len(stored.current)
        is_removable = _removable_rows(stored, has_left_manifest, view.index, prune=state.job.prune)

        if len(stored.replaced):  # These go first, or an older version would become current again.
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
            if num_left:
                console.say(f"{num_left:,} stored rows are no longer in the manifest; --prune removes them")
            folder.remove_abandoned_files()
            return True

        # Both have arrays over all rows, and must be freed before the next are made.
        del stored
        plan = None
        state.refresh(view)
    console.say("every request has a row, but another run is still writing; it will mark the job complete")
    return True


def _removable_rows(
    stored: StoredIndex, has_left_manifest: np.ndarray, index: ManifestIndex, prune: bool
) -> np.ndarray:
    """Return a mask of the current rows to remove, among those that have left the manifest.

    With --prune that is all of them. Otherwise it is the stand-ins, and the rows whose request has only moved.
    """
    is_removable = has_left_manifest & (stored.current["is_stand_in"] | prune)
    if has_left_manifest.any():
        is_removable[has_left_manifest] |= _have_moved(stored.current["request"][has_left_manifest], index)
    return is_removable


def _have_moved(request_digests: np.ndarray, index: ManifestIndex) -> np.ndarray:
    """Say which of these stored requests a table without ids now has at another position.

    When such a table loses a row, it is the last position that leaves, though its text is still there.
    """
    if index.has_flag(HAS_ID).any():
        return np.zeros(len(request_digests), bool)
    manifest_digests = index.entries["request"].copy().view(np.uint64)
    manifest_digests.sort()  # In place, to hold only one copy.
    stored_digests = request_digests.view(np.uint64)
    nearest = manifest_digests.searchsorted(stored_digests).clip(max=len(manifest_digests) - 1)
    return manifest_digests[nearest] == stored_digests


def _mark_success(state: JobState, view: View, content: dict[str, object]) -> bool:
    """Write _SUCCESS, unless the parts have changed since the view was read. Return whether it stands."""
    return state.folder.success.mark(content, lambda: state.folder.parts() == view.stored.parts)


def _report_double_work(view: View) -> None:
    """Say how many replaced rows are of the same version as the current ones, and so were stored twice."""
    replaced = view.stored.replaced
    _, current = view.stored.find(replaced["key"])
    num_doubles = int((current["version"] == replaced["version"]).sum())
    if num_doubles:
        console.say(
            f"{num_doubles:,} rows were stored twice, by runs at the same time or a stopped compact; one copy stays"
        )
