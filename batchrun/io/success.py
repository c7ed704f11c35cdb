"""The _SUCCESS marker, which never stands beside rows that its writer did not see, whoever is killed when.

There is no lock. Each side first prepares its file, then removes the other side's, and only then renames its own into
place. Of two that cross, at least one therefore fails to rename, or sees the other's result.
"""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchrun.io.files import json_bytes, sync_folder, unique_name

Write = Callable[[Path, list[bytes | bytearray]], None]


class SuccessMarker:
    def __init__(self, output: Path, state: Path, write: Write) -> None:
        self._file = output / "_SUCCESS"
        self._prepared = state / "tmp"
        self._held = state / "_SUCCESS.held"
        self._write = write

    def read(self) -> dict[str, Any] | None:
        return _facts_in(self._file)

    def promised_rows(self) -> int:
        """How many keys had a row when the job was marked complete, if none has changed since."""
        facts = self.read() or _facts_in(self._held) or {}
        return count if type(count := facts.get("rows", facts.get("requests"))) is int else 0

    def mark(self, facts: dict[str, Any], parts_are_as_seen: Callable[[], bool]) -> bool:
        if self.read() == facts:
            return parts_are_as_seen()
        prepared = self._prepared / f"{unique_name()}.success"
        self._write(prepared, [json_bytes(facts)])
        return self._publish(prepared, parts_are_as_seen)

    def clear(self) -> None:
        self._remove(*self._prepared.glob("*.success"), self._held, self._file)

    def hold(self) -> None:
        """Hides it while rows are only moved about. A run that changes any meanwhile clears it for good."""
        self._remove(*self._prepared.glob("*.success"))
        _renamed(self._file, self._held)

    def release(self, parts_are_as_seen: Callable[[], bool]) -> None:
        if self._held.exists():
            self._publish(self._held, parts_are_as_seen)

    def add_part(self, part: Path, content: bytearray, only_moves_rows: bool) -> None:
        while True:
            prepared = self._prepared / f"{unique_name()}.part"
            self._write(prepared, [content])
            if only_moves_rows:
                self.hold()
            else:
                self.clear()
            if _renamed(prepared, part):
                return

    def _publish(self, prepared: Path, parts_are_as_seen: Callable[[], bool]) -> bool:
        self._remove(*self._prepared.glob("*.part"))
        if not (parts_are_as_seen() and _renamed(prepared, self._file)):
            self._remove(prepared)
            return False
        # A network file system may have given an old listing, which it drops once we have changed the folder.
        if not (is_true := parts_are_as_seen()):
            self._remove(self._file)
        return is_true

    @staticmethod
    def _remove(*paths: Path) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
                sync_folder(path.parent)


def _facts_in(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _renamed(source: Path, target: Path) -> bool:
    try:
        source.replace(target)
    except FileNotFoundError:
        return False
    sync_folder(target.parent)
    return True
