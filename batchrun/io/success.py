"""Keeps the _SUCCESS marker, the file that says that an output is complete. `OutputFolder` owns one.

The marker must never exist beside a part (a file of rows) that its writer did not see, even if a process is killed.

A process that adds a part may race with one that marks the job complete, and there is no lock. Instead, each process
first writes its file to a staging folder, then removes the other side's staged files, and only then renames its own
file into place. If the two overlap, at least one of them either fails to rename or sees the other's result.
"""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from batchrun.io.files import json_bytes, sync_folder, unique_name

_WriteFile = Callable[[Path, list[bytes | bytearray]], None]


class SuccessMarker:
    """The marker of one output. It holds a JSON object of "facts" about the finished job, such as its row counts.

    The methods that publish it take `parts_unchanged`, which lists the folder again and says whether it still holds
    exactly the parts that the caller found complete.
    """

    def __init__(self, output: Path, state: Path, write: _WriteFile) -> None:
        self._marker = output / "_SUCCESS"
        self._held_marker = state / "_SUCCESS.held"  # `hold` moves the marker here to hide it temporarily.
        self._staging = state / "tmp"  # Parts and markers are written here before being renamed into place.
        self._write = write

    def read(self) -> dict[str, Any] | None:
        """Return the marker's facts, or None if the job is not marked complete."""
        return _facts_in(self._marker)

    def promised_rows(self) -> int:
        """Return the number of rows that the job had when it was marked complete, or 0 if there is no marker."""
        facts = self.read() or _facts_in(self._held_marker) or {}
        # "rows" is recorded only if the output has extra rows, whose requests are no longer in the manifest.
        num_rows = facts.get("rows", facts.get("requests"))
        return num_rows if type(num_rows) is int else 0

    def mark(self, facts: dict[str, Any], parts_unchanged: Callable[[], bool]) -> bool:
        """Mark the job complete. Return False if another process has changed the parts."""
        if self.read() == facts:
            return parts_unchanged()
        staged = self._staging / f"{unique_name()}.success"
        self._write(staged, [json_bytes(facts)])
        return self._publish(staged, parts_unchanged)

    def clear(self) -> None:
        """Remove the marker, including any staged or held one."""
        _remove_all(self._staging.glob("*.success"))
        _remove_all([self._held_marker, self._marker])

    def hold(self) -> None:
        """Hide the marker while rows move between parts. If a run changes a row meanwhile, it deletes the marker."""
        _remove_all(self._staging.glob("*.success"))
        _try_rename(self._marker, self._held_marker)

    def release(self, parts_unchanged: Callable[[], bool]) -> None:
        """Restore the marker that `hold` hid, if it still exists and the parts are as expected."""
        if self._held_marker.exists():
            self._publish(self._held_marker, parts_unchanged)

    def add_part(self, part: Path, content: bytearray, only_moves_rows: bool) -> None:
        """Write a part, making sure that the marker is removed (or hidden, if `only_moves_rows`) before it appears."""
        while True:  # Retry if a process that is marking the job complete has removed our staged part.
            staged = self._staging / f"{unique_name()}.part"
            self._write(staged, [content])
            if only_moves_rows:
                self.hold()
            else:
                self.clear()
            if _try_rename(staged, part):
                return

    def _publish(self, staged: Path, parts_unchanged: Callable[[], bool]) -> bool:
        """Rename a staged marker into place. Return False, and discard it, if another process has interfered."""
        _remove_all(self._staging.glob("*.part"))
        if not parts_unchanged() or not _try_rename(staged, self._marker):
            _remove_all([staged])
            return False
        # Check again: a network file system may have served a cached listing, which our rename has now invalidated.
        if not parts_unchanged():
            _remove_all([self._marker])
            return False
        return True


def _facts_in(path: Path) -> dict[str, Any] | None:
    """Return a marker's facts, or None if there is no marker. Return {} if it does not hold a JSON object."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _remove_all(paths: Iterable[Path]) -> None:
    """Remove the files in order, syncing each removal to disk. Missing files are ignored."""
    for path in list(paths):  # `paths` may be a lazy glob, so finish listing before deleting anything.
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            sync_folder(path.parent)


def _try_rename(source: Path, target: Path) -> bool:
    """Rename a file and sync the rename to disk. Return False if the source no longer exists."""
    try:
        source.replace(target)
    except FileNotFoundError:
        return False
    sync_folder(target.parent)
    return True
