"""Reads and writes the output folder. Every file in it appears whole or not at all, and nothing is ever locked.

*.arrow                     the parts, which hold the rows (parts.py)
_SUCCESS                    present while the job is complete (success.py)
_batchrun/format.json       the format's version
_batchrun/identities/       what produced the rows, by fingerprint (identity.py)
_batchrun/pins/             what all runs and shards must agree on
_batchrun/replaced/         rows that were replaced or pruned
_batchrun/damaged/          parts that could not be read
_batchrun/tmp/              files that are being written

A stamp is what the file system says of a file, such as its size and time, by which a change is noticed.
"""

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

# A part's name is its kind, the time of its writing and a unique ending, as in part-20260131T120000123456-1a2b.arrow.
_PART_NAME = re.compile(r"(part|merged-\d+)-\d{8}T\d+-.*\.arrow")
_WRITE_ATTEMPTS = 3
_LAST_EARLIER_FORMAT = 3  # See `OutputAge`.
_FORMAT_OF_RELEASE = {"0.1.0": 1, "0.2.0": 2, "0.3.0": 3}


def is_output(path: Path) -> bool:
    """Return whether a folder is an output, even one that has lost all but its parts."""
    return (path / "_batchrun").is_dir() or _has_parts(path)


def _has_parts(path: Path) -> bool:
    return path.is_dir() and any(_PART_NAME.fullmatch(name) for name in os.listdir(path))


def _is_hidden(name: str) -> bool:
    """Return whether plain readers of a dataset, such as pyarrow's, skip a file of this name."""
    return name.startswith(("_", "."))


@dataclass(frozen=True)
class OutputAge:
    """Whether an output dates from before format 4, which came with new defaults and new refusals of doubtful input."""

    has_earlier_defaults: bool = False  # The output was begun in an earlier format.
    is_earlier_format: bool = False  # It is still in that format.


class DamagedPart(JobError):
    """A part cannot be read, or its checksum is wrong."""

    def __init__(self, part: Path, problem: str) -> None:
        super().__init__(f"{part} is damaged ({problem}); running the job again sets it aside and redoes its rows")
        self.part = part
        self.problem = problem


class OutputFolder:
    """One job's output, which any number of processes may read and write at once."""

    def __init__(self, path: Path) -> None:
        """Check that `path` is an output of ours, or can become one. This creates nothing."""
        self.path = path
        self.state = path / "_batchrun"
        self.success = SuccessMarker(path, self.state, self.write)
        self._format_file = self.state / "format.json"
        self._has_raised_version = False
        self._identities: dict[str, Identity] = {}  # Those that were saved, or came with the parts that were read.
        try:
            self._check()
        except OSError as error:
            raise Refusal(f"cannot use {path} as the output folder: {error.strerror}") from error

    def _check(self) -> None:
        """Refuse an output of a later release, and a folder that holds something else."""
        # Listed first: another process creates the format file before its first part.
        names = os.listdir(self.path) if self.path.exists() else []
        stored_format = self.read_json(self._format_file)
        if stored_format is None:
            foreign_names = [name for name in names if not _is_hidden(name) and not _PART_NAME.fullmatch(name)]
            if foreign_names:
                raise Refusal(
                    f"{self.path} is not a batchrun output, and holds {min(foreign_names)}; give a new or empty folder"
                )
            return
        version = stored_format.get("format_version")
        if version not in range(1, FORMAT_VERSION + 1):
            raise Refusal(
                f"{self.path} has format version {version}, and this batchrun reads versions up to {FORMAT_VERSION}; "
                "upgrade batchrun"
            )

    @property
    def exists(self) -> bool:
        return self._format_file.exists() or _has_parts(self.path)

    def require(self) -> None:
        """Refuse a folder that holds no results."""
        if not self.exists:
            raise Refusal(f"{self.path} holds no results of batchrun; check --output")

    def check_writable(self) -> None:
        """Refuse a folder that cannot be written to, or cannot be created."""
        self_and_parents = [self.path, *self.path.absolute().parents]
        nearest = next(path for path in self_and_parents if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise Refusal(f"cannot write to {self.path}: {nearest} is not a writable folder; give another --output")

    def create(self, readers: Readers = PUBLIC) -> None:
        """Make the folder if need be, and let only `readers` read it. Its files then get the same readers."""
        if not readers.is_public:
            with self._explaining_write_errors():
                self.path.mkdir(parents=True, exist_ok=True)
                readers.restrict(self.path)
        if self._format_file.exists():
            return
        content = {"format_version": FORMAT_VERSION}
        first_version = self._format_of_oldest_rows()
        if first_version < FORMAT_VERSION:
            content["upgraded_from"] = first_version
        self.write_json(self._format_file, content)

    def restore(self) -> None:
        """Write the format file and the identities again if `_batchrun` has lost them, from the parts read so far."""
        self.create()
        for identity in list(self._identities.values()):
            self.save_identity(identity)

    # Formats

    def age(self) -> OutputAge:
        """Return whether the output was begun in an earlier format, and whether it is still in one."""
        stored_format = self.read_json(self._format_file) or {"format_version": self._format_of_oldest_rows()}
        version = stored_format["format_version"]
        first_version = stored_format.get("upgraded_from", version)
        return OutputAge(
            has_earlier_defaults=first_version <= _LAST_EARLIER_FORMAT,
            is_earlier_format=version <= _LAST_EARLIER_FORMAT,
        )

    @property
    def was_upgraded(self) -> bool:
        """Whether it may hold parts of more than one format."""
        stored_format = self.read_json(self._format_file) or {}
        return "upgraded_from" in stored_format

    def _format_of_oldest_rows(self) -> int:
        """Tell the format from the parts, for a folder without its format file. A new folder has today's format."""
        for part in self.parts():
            try:
                table, identities = parts.decode(part.read_bytes())
            except (OSError, ValueError):
                continue
            if not len(table):
                continue
            if not identities:  # Parts of the first two formats do not hold their identities.
                return 1
            releases = [str(identity.numerics.get("batchrun")) for identity in identities]
            return min(_FORMAT_OF_RELEASE.get(release, FORMAT_VERSION) for release in releases)
        return FORMAT_VERSION

    def _raise_version(self) -> None:
        """Record today's format before a part of it is written, so that an earlier release refuses the folder whole."""
        if self._has_raised_version:
            return
        stored_format = self.read_json(self._format_file) or {}
        version = stored_format.get("format_version", FORMAT_VERSION)
        if version < FORMAT_VERSION:
            first_version = stored_format.get("upgraded_from", version)
            self.write_json(self._format_file, {"format_version": FORMAT_VERSION, "upgraded_from": first_version})
        self._has_raised_version = True

    # Parts

    def parts(self, shard: Shard = WHOLE) -> dict[Path, Stamp | None]:
        """Return the parts that may hold rows of the shard, in the order of their names, each with its stamp."""
        if not self.exists:
            return {}
        stamps = {}
        for name in sorted(os.listdir(self.path)):
            if name.endswith(".arrow") and not _is_hidden(name) and shard.concerns(name):
                part = self.path / name
                stamps[part] = stamp_of(part)
        return stamps

    def replaced_parts(self, shard: Shard = WHOLE) -> list[Path]:
        """Return the files of rows that were replaced or pruned, and that may be the shard's."""
        return sorted(path for path in (self.state / "replaced").glob("*.arrow") if shard.concerns(path.name))

    def read_part(self, part: Path) -> pa.Table:
        """Return a part's rows. Raise FileNotFoundError if another process has merged the part or set it aside."""
        try:
            table, identities = parts.decode(part.read_bytes())
        except parts.LaterFormat as error:
            raise Refusal(f"{part} has columns that this batchrun does not know; upgrade batchrun") from error
        except ValueError as error:
            if not part.name.startswith(("part-", "merged-")):
                raise Refusal(f"{part} is not a part of batchrun's results; move it out of the folder") from error
            raise DamagedPart(part, one_line(error)) from error
        for identity in identities:
            self._identities[identity.fingerprint] = identity
        return table

    def add_part(self, part: Path, table: pa.Table, only_moves_rows: bool = False) -> None:
        """Write a part with other rows than it had before, and remove _SUCCESS.

        With `only_moves_rows`, the marker is only held back, and can be released afterwards.
        """
        self._raise_version()
        with self._explaining_write_errors():
            self.success.add_part(part, self._encoded(table), only_moves_rows)

    def write_part(self, part: Path, table: pa.Table) -> None:
        """Write a part without touching _SUCCESS. The output's current rows must stay the same."""
        self._raise_version()
        self.write(part, [self._encoded(table)])

    def _encoded(self, table: pa.Table) -> bytearray:
        fingerprints = table["fingerprint"].unique().drop_null().to_pylist()
        return parts.encode(table, self.identities_of(fingerprints))

    def quarantine(self, part: Path) -> Path:
        """Move a damaged part out of the results, and return its new path."""
        self.success.clear()
        target = self.state / "damaged" / f"{unique_name()}-{part.name}"
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            part.rename(target)
        return target

    # Identities

    def identities(self) -> dict[str, Identity]:
        """Return all the identities on record, by fingerprint."""
        for path in (self.state / "identities").glob("*.json"):
            content = self.read_json(path)
            if content:
                self._identities[path.stem] = Identity.from_stored(content)
        return dict(self._identities)

    def identities_of(self, fingerprints: Iterable[str]) -> list[Identity]:
        """Return those of these identities that are on record, in the order of their fingerprints."""
        wanted = set(fingerprints)
        known = self._identities if wanted <= self._identities.keys() else self.identities()
        return [known[fingerprint] for fingerprint in sorted(wanted & known.keys())]

    def save_identity(self, identity: Identity) -> None:
        self._identities[identity.fingerprint] = identity
        path = self.state / "identities" / f"{identity.fingerprint}.json"
        if not path.exists():
            self.write(path, [identity.json])

    # Pins

    def pinned(self, name: str) -> dict[str, Any] | None:
        """Return the value that was pinned under this name, if any."""
        return self.read_json(self._pin_file(name))

    def pin(self, name: str, value: dict[str, Any], replace: bool = False) -> dict[str, Any]:
        """Settle something for all runs and shards. Return the value that holds: unless replaced, the first one."""
        if replace or self.pinned(name) is None:
            self.create()
            self.write(self._pin_file(name), [json_bytes(value)], replace)
        return self.pinned(name) or value

    def pinned_commit(self, model: str, revision: str | None) -> str | None:
        """Return the commit that this output uses for a model's revision, if one was pinned."""
        pin = self.pinned(_commit_pin_name(model, revision)) or {}
        return pin.get("commit")

    def pin_commit(self, model: str, revision: str | None, commit: str) -> None:
        self.pin(_commit_pin_name(model, revision), {"model": model, "revision": revision, "commit": commit})

    def _pin_file(self, name: str) -> Path:
        return self.state / "pins" / f"{name}.json"

    # Any file

    def scratch(self) -> Path:
        """Return a folder for temporary files, on the disk that has room for the results."""
        folder = self.state / "tmp"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def remove_abandoned_files(self) -> None:
        """Remove the temporary files that killed processes have left."""
        for path in (self.state / "tmp").glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > ABANDONED_SECONDS:
                    path.unlink()

    def read_json(self, path: Path) -> dict[str, Any] | None:
        """Return a file's JSON object, or None if there is no such file. A damaged one is refused."""
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            raise Refusal(f"{path} is damaged ({one_line(error)}); restore it, or give another --output") from error

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        self.write(path, [json_bytes(content)])

    def write(self, path: Path, chunks: Iterable[bytes | bytearray], replace: bool = True) -> None:
        """Write a file atomically. Without `replace`, the first writer wins."""
        # A folder may be deleted at any time, and is then made again. Only a list can be written a second time.
        num_retries = _WRITE_ATTEMPTS - 1 if isinstance(chunks, list) else 0
        with self._explaining_write_errors():
            for _ in range(num_retries):
                with contextlib.suppress(FileNotFoundError):
                    self._write_once(path, chunks, replace)
                    return
            self._write_once(path, chunks, replace)

    def _write_once(self, path: Path, chunks: Iterable[bytes | bytearray], replace: bool) -> None:
        temporary = self.scratch() / unique_name()
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, temporary, replace, opener=Readers.of([self.path]).create) as file:
            file.writelines(chunks)

    @contextlib.contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.write_error(error) from error

    def write_error(self, error: OSError) -> JobError:
        """Return the error that tells a user of a failed write, such as to a full disk."""
        return JobError(
            f"cannot write to {self.path}: {error.strerror or error}. The rows stored so far are safe; "
            "fix this and run the same command again"
        )


def _commit_pin_name(model: str, revision: str | None) -> str:
    return f"model-{content_hash([model, revision])[:16]}"
