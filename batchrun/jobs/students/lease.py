"""Lets one run at a time teach an output's students, so that shards do not all compute the same sample.

A lease is a pin that names a run. It lapses when that run ends or its heartbeat stops, and the next one is then free.
"""

from itertools import count

from batchrun.io.folder import OutputFolder
from batchrun.jobs import records


def take_lease(folder: OutputFolder, run_name: str) -> records.RunRecord | None:
    """Take the lease for this run and return None, or return the live run that holds it."""
    for number in count():
        holder_name = folder.pin(f"teaching-{number}", {"run": run_name}).get("run")
        if holder_name == run_name:
            break
        holder = records.run_named(folder, str(holder_name))
        if holder and holder.is_live:
            return holder
    return None
