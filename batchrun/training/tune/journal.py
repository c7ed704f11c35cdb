"""Keeps the model's answers on disk while `batchrun tune` runs, so that the same command resumes it.

The file is a sequence of frames: a length, a checksum, and one answer with the hash of its query and its model. Reading
ends at a frame that a crash has cut short.
"""

import contextlib
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from batchrun.core.requests import Answer, Outcome, Query, content_hash
from batchrun.io.permissions import Readers
from batchrun.jobs import console
from batchrun.jobs.session import Session, answer_queries
from batchrun.jobs.targets import explaining_errors

_HEADER = struct.Struct("<II")  # A frame's length and its CRC-32.
_decode = msgspec.msgpack.Decoder(tuple[str, Answer]).decode


def journal_file(target: Path) -> Path:
    """Return where the answers are kept while the tuned task `target` is being made."""
    return target.with_name(f".{target.name}.answers")


class Journal:
    """Answers queries with a session's model, unless the file already holds their answers."""

    def __init__(self, session: Session, path: Path, readers: Readers) -> None:
        """Read the answers of an earlier attempt. They derive from the gold rows, so only `readers` may read them."""
        self._session = session
        self._path = path
        self._readers = readers
        self._answers: dict[str, Answer] = {}
        self._whole_bytes = 0  # The length of the frames that are whole.
        with explaining_errors(path):
            self._answers.update(self._read())
        if self._answers:
            console.say(f"resuming with {len(self._answers):,} answers from {path}")

    def outcomes(self, queries: list[Query]) -> list[Outcome]:
        """Return each query's answer or error, in order, and show the progress."""
        keys = [content_hash([self._session.identity.model, query]) for query in queries]
        missing = {key: query for key, query in zip(keys, queries, strict=True) if key not in self._answers}
        missing_keys = list(missing)
        num_done = len(queries) - len(missing)
        with (
            explaining_errors(self._path),
            open(self._path, "ab", opener=self._readers.create) as file,
            contextlib.closing(console.Progress(num_done, len(queries))) as progress,
        ):
            file.truncate(self._whole_bytes)

            def record(finished: list[tuple[int, Outcome]]) -> None:
                nonlocal num_done
                for number, outcome in finished:
                    if isinstance(outcome, Answer):
                        content = msgspec.msgpack.encode((missing_keys[number], outcome))
                        self._whole_bytes += file.write(_HEADER.pack(len(content), zlib.crc32(content)) + content)
                        self._answers[missing_keys[number]] = outcome
                file.flush()
                num_done += len(finished)
                progress.show(num_done)

            new_outcomes = answer_queries(self._session.engine, list(missing.values()), after_step=record)
        outcome_by_key = self._answers | dict(zip(missing_keys, new_outcomes, strict=True))
        return [outcome_by_key[key] for key in keys]

    def _read(self) -> Iterator[tuple[str, Answer]]:
        if not self._path.exists():
            return
        with self._path.open("rb") as file, contextlib.suppress(struct.error, msgspec.DecodeError):
            while header := file.read(_HEADER.size):
                length, checksum = _HEADER.unpack(header)
                content = file.read(length)
                if zlib.crc32(content) != checksum:
                    return
                yield _decode(content)
                self._whole_bytes = file.tell()
