"""`batchrun compact`, which merges the many small result files of an output folder."""

from typing import Any

import click

from batchrun.cli import options
from batchrun.cli.common import output_folder, print_result
from batchrun.cli.help import Command
from batchrun.core.errors import Refusal
from batchrun.jobs.console import say


@click.command(cls=Command)
@options.settings("manifest", "output")
@options.as_json
def compact(as_json: bool, **flags: Any) -> int:
    """Merge the results into few large files.

    If it is stopped, run it again.
    """
    from batchrun.io.compact import compact as compact_folder
    from batchrun.jobs.records import live_runs

    folder = output_folder(flags)
    folder.require()
    writer = next(iter(live_runs(folder)), None)  # Any run that still seems to be writing to the folder.
    if writer is not None:
        raise Refusal(
            f"process {writer.pid} on {writer.host} seems to be writing to {folder.path}; compact when it has ended"
        )
    counts = compact_folder(folder)
    say(f"{counts['rows']:,} rows in {counts['files_before']:,} files are now in {counts['files_after']:,}")
    print_result(counts, [], as_json)
    return 0
