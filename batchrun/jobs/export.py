"""Exports an output: where to, in which format and in which order."""

import sys
from pathlib import Path

import numpy as np

from batchrun.errors import JobError, Refusal
from batchrun.io import export
from batchrun.io.files import atomic_file, unique_name
from batchrun.io.folder import OutputFolder
from batchrun.io.stored import load_index, look_up
from batchrun.jobs import console, records
from batchrun.jobs.indexing import Indexer
from batchrun.jobs.job import Job
from batchrun.manifests.patterns import matching_files
from batchrun.shards import WHOLE


def export_results(folder: OutputFolder, target: Path | None, file_format: str | None, order_of: Job | None) -> int:
    """To standard output if there is no target. Rows that have left the manifest come last. Returns how many rows."""
    folder.require()
    file_format = file_format or (target.suffix[1:].lower() if target else "jsonl")
    if file_format not in export.WRITERS:
        raise Refusal(f"the name {target} shows no format; give --format {'|'.join(export.WRITERS)}")
    if target is not None:
        _check_target(target, folder, order_of)
    elif file_format in ("parquet", "arrow") and sys.stdout.isatty():
        raise Refusal(f"{file_format} is not text; give --to FILE")
    stored = load_index(folder)
    if folder.success.read() is None:
        console.warn("the job is not complete, so rows may be missing or stale; `batchrun status` shows how many")
    if order_of is None:
        tables = export.in_stored_order(folder, stored)
    else:
        found, places = look_up(stored.current["key"], Indexer(order_of).index(WHOLE).entries["key"])
        ranks = np.full(len(stored.current), -1)
        ranks[places[found]] = np.arange(found.sum())
        ranks[ranks < 0] = np.arange(found.sum(), len(ranks))
        tables = export.in_order(folder, stored, ranks, target.parent if target else None)

    if target is None:
        export.WRITERS[file_format](tables, sys.stdout.buffer)
        return len(stored.current)
    try:
        with atomic_file(target, target.with_name(f".{unique_name()}.tmp")) as file:
            export.WRITERS[file_format](tables, file)
    except OSError as error:
        raise JobError(f"cannot write {target}: {error.strerror or error}") from error
    return len(stored.current)


def _check_target(target: Path, folder: OutputFolder, order_of: Job | None) -> None:
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise Refusal(f"cannot write {target}; name a file in a folder that exists")
    if target.resolve().is_relative_to(folder.path.resolve()):
        raise Refusal(f"{target} is inside the results, where readers would take it for a part; name another folder")
    jobs = [record.job for record in records.load(folder, records.RunRecord)] + ([order_of] if order_of else [])
    for pattern in {pattern for job in jobs for pattern in job.manifest} if target.exists() else ():
        try:
            manifests = matching_files([pattern])
        except Refusal:
            continue
        if any(map(target.samefile, manifests)):
            raise Refusal(f"{target} is the job's manifest; name another file")
