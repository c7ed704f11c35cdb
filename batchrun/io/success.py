"""Keeps the _SUCCESS marker, the file that says that an output is complete. `OutputFolder` owns one.

The marker must never exist beside a part (a file of rows) that its writer did not see, even if a process is killed.

Two sides may race: a process that adds a part, and one that marks the job complete. There is no lock. Each side first
prepares its file, then removes the other side's, and only then renames its own into place. Of two that cross, at least
one therefore fails to rename, or sees the other's result.
"""

import contextlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from batchrun.io.files import json_bytes, sync_folder, unique_name

_WriteFile = Callable[[Path, list[bytes | bytearray]], None]


class SuccessMarker:
    """The marker of one output. It holds a JSON object of facts about the finished job.

    The methods that publish it take `parts_are_as_seen`, which lists the folder again and says whether it still holds
    exactly the parts that the caller found complete.
    """

    def __init__(self, output: Path, state: Path, write: _WriteFile) -> None:
        self._marker = output / "_SUCCESS"
        self._held_marker = state / "_SUCCESS.held"
        self._staging = state / "tmp"  # Where both sides prepare their files.
        self._write = write

    def read(self) -> dict[str, Any] | None:
        """Return the marker's facts, or None if the job is not marked complete."""
        return _facts_in(self._marker)

    def promised_rows(self) -> int:
        """Return how many current rows there were when the job was marked complete, or 0 if any has changed since."""
        facts = self.read() or _facts_in(self._held_marker) or {}
        num_rows = facts.get("rows", facts.get("requests"))
        return num_rows if type(num_rows) is int else 0

    def mark(self, facts: dict[str, Any], parts_are_as_seen: Callable[[], bool]) -> bool:
        """Mark the job complete. Return False if another process has changed the parts."""
        if self.read() == facts:
            return parts_are_as_seen()
        prepared = self._staging / f"{unique_name()}.success"
        self._write(prepared, [json_bytes(facts)])
        return self._publish(prepared, parts_are_as_seen)

    def clear(self) -> None:
        """Remove the marker, also one that is being prepared or held."""
        _remove_all(self._staging.glob("*.success"))
        _remove_all([self._held_marker, self._marker])

    def hold(self) -> None:
        """Hide the marker while rows are only moved about. A run that changes any meanwhile clears it for good."""
        _remove_all(self._staging.glob("*.success"))
        _try_rename(self._marker, self._held_marker)

    def release(self, parts_are_as_seen: Callable[[], bool]) -> None:
        """Show a held marker again."""
        if self._held_marker.exists():
            self._publish(self._held_marker, parts_are_as_seen)

    def add_part(self, part: Path, content: bytearray, only_moves_rows: bool) -> None:
        """Write a part, such that no marker stands when it appears."""
        while True:  # It goes round again if a process that is marking the job has removed the prepared part.
            prepared = self._staging / f"{unique_name()}.part"
            self._write(prepared, [content])
            if only_moves_rows:
                self.hold()
            else:
                self.clear()
            if _try_rename(prepared, part):
                return

    def _publish(self, prepared: Path, parts_are_as_seen: Callable[[], bool]) -> bool:
        """Rename a prepared marker into place, and return whether it stands."""
        _remove_all(self._staging.glob("*.part"))
        if not parts_are_as_seen() or not _try_rename(prepared, self._marker):
            _remove_all([prepared])
            return False
        # A network file system may have given an old listing, which it drops once we have changed the folder.
        if not parts_are_as_seen():
            _remove_all([self._marker])
            return False
        return True


def _facts_in(path: Path) -> dict[str, Any] | None:
    """Return a marker's facts, or None if there is no marker. One that holds no JSON object has no facts."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _remove_all(paths: Iterable[Path]) -> None:
    """Remove those of the files that exist, durably and in this order."""
    for path in list(paths):  # A listing is finished before its folder changes.
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
            sync_folder(path.parent)


def _try_rename(source: Path, target: Path) -> bool:
    """Rename a file durably. Return False if it has gone."""
    try:
        source.replace(target)
    except FileNotFoundError:
        return False
    sync_folder(target.parent)
    return True
