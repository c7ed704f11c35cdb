"""A manifest file, as a stream of requests."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from batchrun.errors import Refusal
from batchrun.manifests import arrow, jsonl
from batchrun.manifests.parser import RecordParser
from batchrun.manifests.record import Place
from batchrun.requests import Request

_OTHER_FORMATS = {
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\xff\xfe": "UTF-16 text",
    b"\xfe\xff": "UTF-16 text",
}


class Manifest:
    def __init__(self, path: Path, defaults: dict[str, Any], warn: Callable[[str], None]) -> None:
        """The format is told from the file's first bytes, not its name."""
        self.path = path
        try:
            if not path.is_file():
                reason = "is not a regular file" if path.exists() else "does not exist"
                raise Refusal(f"manifest {path} {reason}")
            with path.open("rb") as file:
                start = file.read(8)
        except OSError as error:
            raise Refusal(f"cannot read manifest {path}: {error.strerror}") from error
        for magic, description in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise Refusal(f"manifest {path} is {description}; give UTF-8 JSON Lines or Arrow")
        is_arrow = start.startswith((arrow.FILE_MAGIC, arrow.STREAM_MAGIC))
        self._format = arrow if is_arrow else jsonl
        self._parser = RecordParser(path, "row" if is_arrow else "line", defaults, warn)
        self.origin = self._parser.origin

    def records(self, places: Iterable[Place] | None = None) -> Iterator[tuple[Place, list[Request]]]:
        """Each record's requests: of all records, or of those at `places`, which must be in file order."""
        found = self._format.read_all(self.path) if places is None else self._format.read_at(self.path, places)
        for place, fields in found:
            yield place, self._parser.parse(place, fields)

    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
