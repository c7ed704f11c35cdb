"""The output folder. Every file in it appears whole or not at all, and nothing is ever locked."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchrun.core.errors import JobError, Refusal, one_line
from batchrun.core.requests import content_hash
from batchrun.core.shards import WHOLE, Shard
from batchrun.core.stamps import Stamp, stamp_of
from batchrun.io import parts
from batchrun.io.files import ABANDONED_SECONDS, atomic_file, json_bytes, unique_name
from batchrun.io.identity import Identity
from batchrun.io.permissions import PUBLIC, Readers
from batchrun.io.schema import FORMAT_VERSION
from batchrun.io.success import SuccessMarker

_PART_NAME = re.compile(r"(part|merged-\d+)-\d{8}T\d+-.*\.arrow")
_WRITE_ATTEMPTS = 3
_LAST_EARLIER_FORMAT = 3
_FORMATS_OF_RELEASES = {"0.1.0": 1, "0.2.0": 2, "0.3.0": 3}


def is_output(path: Path) -> bool:
    """Also one that has lost all but its parts."""
    return (path / "_batchrun").is_dir() or _has_parts(path)


def _has_parts(path: Path) -> bool:
    return path.is_dir() and any(map(_PART_NAME.fullmatch, os.listdir(path)))


@dataclass(frozen=True)
class OutputAge:
    """Format 4 came with new defaults, and with new refusals of doubtful input."""

    has_earlier_defaults: bool = False  # The output was begun in an earlier format.
    is_earlier_format: bool = False  # It is still in that format.


class DamagedPart(JobError):
    def __init__(self, part: Path, problem: str) -> None:
        super().__init__(f"{part} is damaged ({problem}); running the job again sets it aside and redoes its rows")
        self.part = part
        self.problem = problem


class OutputFolder:
    def __init__(self, path: Path) -> None:
        """Checks that `path` is an output of ours, or can become one. Creates nothing."""
        self.path = path
        self.state = path / "_batchrun"
        self._format_file = self.state / "format.json"
        self._is_current = False
        self._identities: dict[str, Identity] = {}  # Those that were saved, or came with the parts that were read.
        self.success = SuccessMarker(path, self.state, self.write)
        try:
            self._check()
        except OSError as error:
            raise Refusal(f"cannot use {path} as the output folder: {error.strerror}") from error

    def _check(self) -> None:
        # Listed first: another process creates the format file before its first part.
        names = os.listdir(self.path) if self.path.exists() else []
        if (stored := self.read_json(self._format_file)) is not None:
            if stored.get("format_version") not in range(1, FORMAT_VERSION + 1):
                raise Refusal(
                    f"{self.path} has format version {stored.get('format_version')}, and this batchrun reads "
                    f"versions up to {FORMAT_VERSION}; upgrade batchrun"
                )
        elif strangers := [name for name in names if name[0] not in "_." and not _PART_NAME.fullmatch(name)]:
            raise Refusal(
                f"{self.path} is not a batchrun output, and holds {min(strangers)}; give a new or empty folder"
            )

    @property
    def exists(self) -> bool:
        return self._format_file.exists() or _has_parts(self.path)

    def require(self) -> None:
        if not self.exists:
            raise Refusal(f"{self.path} holds no results of batchrun; check --output")

    def create(self, readers: Readers = PUBLIC) -> None:
        """Make it if need be, and close it to all but `readers`. Its files then get the folder's own readers."""
        if not readers.is_public:
            with self._writing():
                self.path.mkdir(parents=True, exist_ok=True)
                readers.restrict(self.path)
        if self._format_file.exists():
            return
        content = {"format_version": FORMAT_VERSION}
        if (first_format := self._format_of_oldest_rows()) < FORMAT_VERSION:
            content["upgraded_from"] = first_format
        self.write_json(self._format_file, content)

    def age(self) -> OutputAge:
        stored = self.read_json(self._format_file) or {"format_version": self._format_of_oldest_rows()}
        current_format = stored["format_version"]
        first_format = stored.get("upgraded_from", current_format)
        return OutputAge(first_format <= _LAST_EARLIER_FORMAT, current_format <= _LAST_EARLIER_FORMAT)

    def _format_of_oldest_rows(self) -> int:
        """Tell it from the parts, for a folder that has lost its format file. A new folder has today's format."""
        for part in self.parts():
            try:
                table, identities = parts.decode(part.read_bytes())
            except (OSError, ValueError):
                continue
            if len(table):
                releases = [str(identity.numerics.get("batchrun")) for identity in identities]
                # Parts of the first two formats do not hold their identities.
                return min((_FORMATS_OF_RELEASES.get(release, FORMAT_VERSION) for release in releases), default=1)
        return FORMAT_VERSION

    def restore(self) -> None:
        """Writes again what the parts can tell of a lost `_batchrun`."""
        self.create()
        for identity in list(self._identities.values()):
            self.save_identity(identity)

    @property
    def was_upgraded(self) -> bool:
        """Whether it may hold parts of more than one format."""
        return "upgraded_from" in (self.read_json(self._format_file) or {})

    def _raise_version(self) -> None:
        """Before a part of this format is written, so that an earlier release refuses the folder whole."""
        if not self._is_current:
            stored = self.read_json(self._format_file) or {}
            version = stored.get("format_version", FORMAT_VERSION)
            if version < FORMAT_VERSION:
                first_format = stored.get("upgraded_from", version)
                self.write_json(self._format_file, {"format_version": FORMAT_VERSION, "upgraded_from": first_format})
            self._is_current = True

    def check_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise Refusal(f"cannot write to {self.path}: {nearest} is not a writable folder; give another --output")

    def parts(self, shard: Shard = WHOLE) -> dict[Path, Stamp | None]:
        """Those that may hold rows of the shard, in the order of their names."""
        names = sorted(os.listdir(self.path)) if self.exists else []
        paths = [self.path / n for n in names if n.endswith(".arrow") and n[0] not in "_." and shard.concerns(n)]
        return {path: stamp_of(path) for path in paths}

    def replaced_parts(self, shard: Shard = WHOLE) -> list[Path]:
        """Return the files of rows that were replaced or pruned, and that may be the shard's."""
        return sorted(path for path in (self.state / "replaced").glob("*.arrow") if shard.concerns(path.name))

    def scratch(self) -> Path:
        """Return a folder for nameless temporary files, on the disk that has room for the results."""
        folder = self.state / "tmp"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def read_part(self, part: Path) -> pa.Table:
        """Raises FileNotFoundError if another process has merged the part or set it aside."""
        try:
            table, identities = parts.decode(part.read_bytes())
        except parts.LaterFormat as error:
            raise Refusal(f"{part} has columns that this batchrun does not know; upgrade batchrun") from error
        except ValueError as error:
            if not part.name.startswith(("part-", "merged-")):
                raise Refusal(f"{part} is not a part of batchrun's results; move it out of the folder") from error
            raise DamagedPart(part, one_line(error)) from error
        self._identities |= {each.fingerprint: each for each in identities}
        return table

    def add_part(self, part: Path, table: pa.Table, only_moves_rows: bool = False) -> None:
        """Writes a part with other rows than it had before."""
        self._raise_version()
        with self._writing():
            self.success.add_part(part, self._encoded(table), only_moves_rows)

    def write_part(self, part: Path, table: pa.Table) -> None:
        self._raise_version()
        self.write(part, [self._encoded(table)])

    def _encoded(self, table: pa.Table) -> bytearray:
        return parts.encode(table, self.identities_of(table["fingerprint"].unique().drop_null().to_pylist()))

    def identities_of(self, fingerprints: Iterable[str]) -> list[Identity]:
        """Return those that are on record, in the order of their fingerprints."""
        wanted = set(fingerprints)
        known = self._identities if wanted <= self._identities.keys() else self.identities()
        return [known[fingerprint] for fingerprint in sorted(wanted & known.keys())]

    def quarantine(self, part: Path) -> Path:
        self.success.clear()
        target = self.state / "damaged" / f"{unique_name()}-{part.name}"
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            part.rename(target)
        return target

    def identities(self) -> dict[str, Identity]:
        found = {path.stem: self.read_json(path) for path in (self.state / "identities").glob("*.json")}
        self._identities |= {name: Identity(each["meaning"], each["numerics"]) for name, each in found.items() if each}
        return dict(self._identities)

    def save_identity(self, identity: Identity) -> None:
        path = self.state / "identities" / f"{identity.fingerprint}.json"
        self._identities[identity.fingerprint] = identity
        if not path.exists():
            self.write(path, [identity.json])

    def pinned(self, name: str) -> dict[str, Any] | None:
        return self.read_json(self.state / "pins" / f"{name}.json")

    def pin(self, name: str, value: dict[str, Any], replace: bool = False) -> dict[str, Any]:
        """Settles something for all runs and shards. Returns the value that holds: unless replaced, the first one."""
        if replace or self.pinned(name) is None:
            self.create()
            self.write(self.state / "pins" / f"{name}.json", [json_bytes(value)], replace)
        return self.pinned(name) or value

    def pinned_commit(self, model: str, revision: str | None) -> str | None:
        return (self.pinned(_commit_pin(model, revision)) or {}).get("commit")

    def pin_commit(self, model: str, revision: str | None, commit: str) -> None:
        self.pin(_commit_pin(model, revision), {"model": model, "revision": revision, "commit": commit})

    def remove_abandoned_files(self) -> None:
        for path in (self.state / "tmp").glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()

    def read_json(self, path: Path) -> dict[str, Any] | None:
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            raise Refusal(f"{path} is damaged ({one_line(error)}); restore it, or give another --output") from error

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        self.write(path, [json_bytes(content)])

    def write(self, path: Path, chunks: Iterable[bytes | bytearray], replace: bool = True) -> None:
        with self._writing():
            # A folder may be deleted at any time. Only a list can be written again.
            for left in reversed(range(_WRITE_ATTEMPTS if isinstance(chunks, list) else 1)):
                with contextlib.suppress(*[FileNotFoundError] * bool(left)):
                    (temporary := self.state / "tmp" / unique_name()).parent.mkdir(parents=True, exist_ok=True)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with atomic_file(path, temporary, replace, Readers.of([self.path]).create) as file:
                        file.writelines(chunks)
                    return

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.write_error(error) from error

    def write_error(self, error: OSError) -> JobError:
        return JobError(
            f"cannot write to {self.path}: {error.strerror or error}. The rows stored so far are safe; "
            "mend this and run the same command again"
        )


def _commit_pin(model: str, revision: str | None) -> str:
    return f"model-{content_hash([model, revision])[:16]}"
