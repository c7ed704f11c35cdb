"""The output folder. Every file in it appears whole or not at all, and nothing is ever locked."""

import contextlib
import errno
import json
import os
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchrun.errors import JobError, Refusal, one_line
from batchrun.io.identity import Identity
from batchrun.io.schema import FORMAT_VERSION, SCHEMA
from batchrun.requests import content_hash


def unique_name() -> str:
    """Names sort by time, and differ between processes and machines."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"


class OutputFolder:
    def __init__(self, path: Path) -> None:
        """Checks that `path` is an output of ours, or can become one. Creates nothing."""
        self.path = path
        self.state = path / "_batchrun"
        self._format_file = self.state / "format.json"
        self._success_file = path / "_SUCCESS"
        try:
            self._check()
        except OSError as error:
            raise Refusal(f"cannot use {path} as the output folder: {error.strerror}") from error

    def _check(self) -> None:
        # Listed first: another process creates the format file before its first part.
        names = os.listdir(self.path) if self.path.exists() else []
        if (stored := self.read_json(self._format_file)) is not None:
            if stored.get("format_version") != FORMAT_VERSION:
                raise Refusal(
                    f"{self.path} has format version {stored.get('format_version')}, and this batchrun reads "
                    f"version {FORMAT_VERSION}; upgrade batchrun"
                )
        elif strangers := [name for name in names if not name.startswith(("_", "."))]:
            raise Refusal(
                f"{self.path} is not a batchrun output, and holds {min(strangers)}; give a new or empty folder"
            )

    @property
    def exists(self) -> bool:
        return self._format_file.exists()

    def create(self) -> None:
        if not self.exists:
            self.write_json(self._format_file, {"format_version": FORMAT_VERSION})

    def check_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise Refusal(f"cannot write to {self.path}: {nearest} is not a writable folder; give another --output")

    def parts(self) -> list[Path]:
        names = os.listdir(self.path) if self.exists else []
        return [self.path / name for name in sorted(names) if name.endswith(".arrow") and name[0] not in "_."]

    def read_part(self, part: Path, columns: list[str] | None = None) -> pa.Table:
        fields = None if columns is None else [SCHEMA.get_field_index(name) for name in columns]
        try:
            with part.open("rb") as file:
                table = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields)).read_all()
            table.validate(full=True)
            return table.select(columns or SCHEMA.names)
        except (pa.ArrowException, KeyError) as error:
            raise JobError(f"{part} is damaged ({one_line(error)}); move it away to compute its rows again") from error

    def write_part(self, part: Path, table: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, SCHEMA) as writer:
            writer.write_table(table.combine_chunks())
        self.write(part, memoryview(sink.getvalue()))

    def identities(self) -> dict[str, Identity]:
        found = {path.stem: self.read_json(path) for path in (self.state / "identities").glob("*.json")}
        return {name: Identity(each["meaning"], each["numerics"]) for name, each in found.items() if each}

    def save_identity(self, identity: Identity) -> None:
        path = self.state / "identities" / f"{identity.fingerprint}.json"
        if not path.exists():
            self.write(path, identity.json)

    def pinned_commit(self, model: str, revision: str | None) -> str | None:
        return (self.read_json(self._pin_file(model, revision)) or {}).get("commit")

    def pin_commit(self, model: str, revision: str | None, commit: str) -> None:
        if self.pinned_commit(model, revision) is None:
            self.write_json(self._pin_file(model, revision), {"model": model, "revision": revision, "commit": commit})

    def _pin_file(self, model: str, revision: str | None) -> Path:
        return self.state / "models" / f"{content_hash([model, revision])[:16]}.json"

    def save_run_record(self, run_name: str, record: dict[str, Any]) -> None:
        self.write_json(self.state / "runs" / f"{run_name}.json", record)

    def mark_success(self, facts: dict[str, Any]) -> None:
        if not self._success_file.exists() or self._success_file.read_bytes() != _json_bytes(facts):
            self.write_json(self._success_file, facts)

    def clear_success(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._success_file.unlink()
            _sync_folder(self.path)

    def read_json(self, path: Path) -> dict[str, Any] | None:
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            raise Refusal(f"{path} is damaged ({one_line(error)}); restore it, or give another --output") from error

    def write_json(self, path: Path, content: dict[str, Any]) -> None:
        self.write(path, _json_bytes(content))

    def write(self, path: Path, content: bytes | memoryview) -> None:
        temporary = self.state / "tmp" / unique_name()
        try:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            with temporary.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
            _sync_folder(path.parent)
        except OSError as error:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise JobError(
                f"cannot write to {self.path}: {error.strerror}. The rows stored so far are safe; "
                "mend this and run the same command again"
            ) from error


def _json_bytes(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
