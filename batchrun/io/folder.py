"""Reads and writes the output folder. Every file in it is written atomically, and nothing is ever locked.

*.arrow                     the "parts": Arrow files that hold the result rows (parts.py)
_SUCCESS                    present while the job is complete (success.py)
_batchrun/format.json       the version of the output format
_batchrun/identities/       the "identities": the model, software and hardware that produced rows (identity.py)
_batchrun/pins/             the "pins": values that all runs and shards must agree on, such as the model's commit
_batchrun/replaced/         rows that were replaced or pruned
_batchrun/damaged/          parts that could not be read
_batchrun/tmp/              files that are being written

A "fingerprint" is the hash of an identity, and each row stores one. A "stamp" is a file's size and timestamps, which
are compared to detect that the file has changed.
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

# A part's name has a prefix, a timestamp and a unique suffix, as in part-20260131T120000123456-1a2b.arrow.
_PART_NAME = re.compile(r"(part|merged-\d+)-\d{8}T\d+-.*\.arrow")
_WRITE_ATTEMPTS = 3
_LAST_LEGACY_FORMAT = 3  # Format 4 changed some defaults and made input checks stricter. See `OutputAge`.
_FORMAT_OF_RELEASE = {"0.1.0": 1, "0.2.0": 2, "0.3.0": 3, "0.4.0": 4, "0.5.0": 5, "0.6.0": 6}


def is_output(path: Path) -> bool:
    """Return whether `path` is an output folder. Part files are enough, even if `_batchrun` has been deleted."""
    return (path / "_batchrun").is_dir() or _has_parts(path)


def _has_parts(path: Path) -> bool:
    return path.is_dir() and any(_PART_NAME.fullmatch(name) for name in os.listdir(path))


def _is_hidden(name: str) -> bool:
    """Return whether generic dataset readers, such as pyarrow's, skip a file of this name."""
    return name.startswith(("_", "."))


@dataclass(frozen=True)
class OutputAge:
    """Says whether an output predates format 4, which changed some defaults and began to refuse ambiguous input."""

    has_earlier_defaults: bool = False  # The output was started before format 4, so it keeps the old defaults.
    is_earlier_format: bool = False  # The output has not been upgraded to format 4 yet.
    first_format: int = FORMAT_VERSION  # The format in which the output was started.


class DamagedPart(JobError):
    """A part cannot be read, or its checksum is wrong."""

    def __init__(self, part: Path, problem: str) -> None:
        super().__init__(f"{part} is damaged ({problem}); running the job again sets it aside and redoes its rows")
        self.part = part
        self.problem = problem


class OutputFolder:
    """One job's output, which any number of processes may read and write at once."""

    def __init__(self, path: Path) -> None:
        """Check that `path` is a batchrun output folder, or can become one. This creates nothing."""
        self.path = path
        self.state = path / "_batchrun"  # The subfolder for batchrun's own bookkeeping files.
        self.success = SuccessMarker(path, self.state, self.write)
        self._format_file = self.state / "format.json"
        self._is_format_current = False
        self._identities: dict[str, Identity] = {}  # A cache of the identities saved or read so far, by fingerprint.
        try:
            self._check()
        except OSError as error:
            raise Refusal(f"cannot use {path} as the output folder: {error.strerror}") from error

    def _check(self) -> None:
        """Refuse an output that a newer release wrote, or a folder that holds unrelated files."""
        # List the folder before reading the format file. Another process writes that file before its first part, so
        # in this order we never see its files without also seeing the format file.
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
        """Create the folder if needed, readable only by `readers`. Files written later get the same restriction."""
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
        """Recreate the format file and the identity files if they are missing, using the parts read so far."""
        self.create()
        for identity in list(self._identities.values()):
            self.save_identity(identity)

    # Formats

    def age(self) -> OutputAge:
        """Return whether the output was started before format 4, and whether it has yet to be upgraded."""
        stored_format = self.read_json(self._format_file) or {"format_version": self._format_of_oldest_rows()}
        version = stored_format["format_version"]
        first_version = stored_format.get("upgraded_from", version)
        return OutputAge(
            has_earlier_defaults=first_version <= _LAST_LEGACY_FORMAT,
            is_earlier_format=version <= _LAST_LEGACY_FORMAT,
            first_format=first_version,
        )

    @property
    def was_upgraded(self) -> bool:
        """Whether the output was started in an older format, and so may hold parts of more than one format."""
        stored_format = self.read_json(self._format_file) or {}
        return "upgraded_from" in stored_format

    def _format_of_oldest_rows(self) -> int:
        """Infer the format from the parts, for when the format file is missing. A new folder has the current format."""
        for part in self.parts():
            try:
                table, identities = parts.decode(part.read_bytes())
            except (OSError, ValueError):
                continue
            if not len(table):
                continue
            if not identities:  # Formats 1 and 2 do not embed identities in their parts, so assume the older one.
                return 1
            releases = [str(identity.numerics.get("batchrun")) for identity in identities]
            return min(_FORMAT_OF_RELEASE.get(release, FORMAT_VERSION) for release in releases)
        return FORMAT_VERSION

    def _upgrade_format_file(self) -> None:
        """Record the current format version before writing a part, so that older releases refuse the whole folder."""
        if self._is_format_current:
            return
        stored_format = self.read_json(self._format_file) or {}
        version = stored_format.get("format_version", FORMAT_VERSION)
        if version < FORMAT_VERSION:
            first_version = stored_format.get("upgraded_from", version)
            self.write_json(self._format_file, {"format_version": FORMAT_VERSION, "upgraded_from": first_version})
        self._is_format_current = True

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
        """Return the files in `_batchrun/replaced` that may hold rows of the shard."""
        return sorted(path for path in (self.state / "replaced").glob("*.arrow") if shard.concerns(path.name))

    def read_part(self, part: Path) -> pa.Table:
        """Return a part's rows. Raise FileNotFoundError if another process has merged or moved the part."""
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
        """Write a new part or change the rows of an existing one, and remove _SUCCESS.

        Set `only_moves_rows` if the rows come from other parts, as in compaction. _SUCCESS is then hidden rather than
        removed, and `success.release` brings it back.
        """
        self._upgrade_format_file()
        with self._explaining_write_errors():
            self.success.add_part(part, self._encoded(table), only_moves_rows)

    def write_part(self, part: Path, table: pa.Table) -> None:
        """Write a part without touching _SUCCESS. The caller must not change the latest version of any row."""
        self._upgrade_format_file()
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
        """Return all known identities by fingerprint: those in `_batchrun/identities` and in the parts read so far."""
        for path in (self.state / "identities").glob("*.json"):
            content = self.read_json(path)
            if content:
                self._identities[path.stem] = Identity.from_stored(content)
        return dict(self._identities)

    def identities_of(self, fingerprints: Iterable[str]) -> list[Identity]:
        """Return the identities with these fingerprints, sorted by fingerprint. Unknown fingerprints are skipped."""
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
        """Pin a value for all runs and shards, and return the value in force. The first one wins unless `replace`."""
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

    # General file access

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
        """Return a file's JSON object, or None if there is no such file. Raise Refusal if the file is damaged."""
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            raise Refusal(f"{path} is damaged ({one_line(error)}); restore it, or give another --output") from error

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        self.write(path, [json_bytes(content)])

    def write(self, path: Path, chunks: Iterable[bytes | bytearray], replace: bool = True) -> None:
        """Write a file atomically. If `replace` is False, an existing file is kept."""
        # Someone may delete a subfolder during the write, so retry, which creates it again. Retry only if `chunks` is
        # a list, because the first attempt would have consumed an iterator.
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
        """Return the user-facing error for a failed write, such as one to a full disk."""
        return JobError(
            f"cannot write to {self.path}: {error.strerror or error}. The rows stored so far are safe; "
            "fix this and run the same command again"
        )


def _commit_pin_name(model: str, revision: str | None) -> str:
    return f"model-{content_hash([model, revision])[:16]}"
