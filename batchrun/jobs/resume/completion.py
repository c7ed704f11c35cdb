"""The end of a run: is its shard whole, and is the job? Judged from the disk, not from what the run believes."""

import msgspec
import numpy as np

from batchrun.core.errors import JobError
from batchrun.core.requests import content_hash
from batchrun.core.shards import WHOLE, Shard
from batchrun.io.revise import outdated_parts, set_aside, upgrade
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.plan import Plan
from batchrun.jobs.resume.state import JobState, View
from batchrun.manifests.entries import HAS_ID
from batchrun.manifests.index import ManifestIndex
from batchrun.manifests.record import Fields
from batchrun.results.passes import lack_of_answers
from batchrun.tasks.compiled import FlagTask

_ATTEMPTS = 8


def conclude(state: JobState) -> None:
    job, folder, own = state.job, state.folder, state.own
    state.refresh(own)
    state.indexer.check_unchanged()
    plan = state.plan(own)
    if (unfinished := plan.needs_work).any():
        folder.success.clear()
        if missing := int((unfinished & state.indexer.wanted(own.index, job)).sum()):
            raise JobError(
                f"{missing:,} rows are not in {folder.path} after all: a part was damaged, or another run replaced "
                "them. Run the same command again"
            )
        console.say(
            f"{int(unfinished.sum()):,} requests beyond {'--sample' if job.sample else '--limit'} have no answer yet"
        )
        return
    if lack := lack_of_answers(job, state.indexer.manifest):
        folder.success.clear()
        if not (job.limit or job.sample):
            raise JobError(f"the answers so far are stored, but the job is not complete: {lack}")
        console.say(f"the trial is done, but the job is not complete: {lack}")
        return

    asked = {
        "manifest_sha256": own.index.digest,
        "settings_sha256": content_hash([job.defaults, job.pdf, state.meaning.facts, *_task_as_hashed(job)]),
    }
    if own.shard.count == 1:
        is_complete = _complete(state, own, asked, plan)
    elif asked.items() <= (folder.success.read() or {}).items() and not state.job.prune:
        is_complete = True  # Every write removes _SUCCESS, so it was earned after this shard's last.
    else:
        folder.success.clear()
        is_complete = not _finds_unfinished_shard(state, own) and _complete(state, state.view(WHOLE), asked)
    if not is_complete:
        console.say(f"shard {own.shard} is done, but the job is not yet: `batchrun status` shows what is left")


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


def _finds_unfinished_shard(state: JobState, own: View) -> bool:
    """Spares all but the last shard a reading of everything. The markers only say where to look."""
    split = content_hash([own.index.digest, state.job.reading, own.shard.count, own.shard.basis])[:16]
    markers = state.folder.state / "finished" / split
    state.folder.create()
    state.folder.write(markers / str(own.shard.index), [])
    finished = {path.name for path in markers.glob("*")}
    unmarked = [index for index in range(own.shard.count) if str(index) not in finished]
    # The last, since arrays start from the first.
    return bool(unmarked) and bool(state.plan(state.view(Shard(unmarked[-1], own.shard.count))).needs_work.any())


def _complete(state: JobState, view: View, asked: dict[str, str], plan: Plan | None = None) -> bool:
    """Leaves one row per key and marks success. Looks again after each change, since other runs may be at work."""
    folder, entries = state.folder, view.index.entries
    for _ in range(_ATTEMPTS):
        plan, stored = plan or state.plan(view), view.stored
        if plan.needs_work.any():
            return False
        has_left = np.ones(len(stored.current), bool)
        has_left[plan.places] = False
        counts = {"requests": len(entries), "errors": int(plan.has_error.sum())}
        counts |= {"rows": len(stored.current)} if has_left.any() else {}
        leaving = has_left & (stored.current["is_stand_in"] | state.job.prune)
        if has_left.any():
            leaving[has_left] |= _have_moved(stored.current["request"][has_left], view.index)
        if len(stored.replaced):  # These go first, or an older version would become current again.
            folder.success.clear()
            _report_double_work(view)
            set_aside(folder, stored, stored.replaced)
        elif leaving.any():
            folder.success.clear()
            set_aside(folder, stored, stored.current[leaving], are_current=True)
        elif outdated := outdated_parts(folder, stored):
            folder.success.clear()
            upgrade(folder, stored, outdated)
        elif _mark(state, view, {**asked, **counts}):
            if has_left.any():
                console.say(f"{int(has_left.sum()):,} stored rows are no longer in the manifest; --prune removes them")
            folder.remove_abandoned_files()
            return True
        del stored
        plan = None
        state.refresh(view)
    console.say("every request has a row, but another run is still writing; it will mark the job complete")
    return True


def _have_moved(request_digests: np.ndarray, index: ManifestIndex) -> np.ndarray:
    """Say which of these stored requests a table without ids now has at another position.

    When such a table loses a row, it is the last position that leaves, though its text is still there.
    """
    if index.has_flag(HAS_ID).any():
        return np.zeros(len(request_digests), bool)
    asked = index.entries["request"].copy().view(np.uint64)
    asked.sort()
    stored = request_digests.view(np.uint64)
    return asked[asked.searchsorted(stored).clip(max=len(asked) - 1)] == stored


def _mark(state: JobState, view: View, facts: dict[str, object]) -> bool:
    return state.folder.success.mark(facts, lambda: state.folder.parts() == view.stored.parts)


def _report_double_work(view: View) -> None:
    replaced = view.stored.replaced
    if twice := int((view.stored.find(replaced["key"])[1]["version"] == replaced["version"]).sum()):
        console.say(f"{twice:,} rows were stored twice, by runs at the same time or a stopped compact; one copy stays")
