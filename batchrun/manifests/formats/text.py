"""Opens a text file, whatever its compression and encoding."""

import codecs
import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from batchrun.errors import Refusal, one_line

MAX_RECORD_BYTES = 64 << 20
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.is_declared = path, encoding is not None
        with path.open("rb") as file:
            self._magic = file.read(4)
        with self.open_bytes() as stream:
            start = stream.read(1 << 16)
        self.encoding: str = json.detect_encoding(start)
        if encoding and self.encoding == "utf-8":  # A byte-order mark is surer than a flag.
            self.encoding = codecs.lookup(encoding).name
        self.has_utf8_mark = start.startswith(codecs.BOM_UTF8)
        self.opening = start.decode(self.encoding, "replace")

    @property
    def is_utf8(self) -> bool:
        return self.encoding.startswith("utf-8")

    @property
    def is_compressed(self) -> bool:
        return self._magic.startswith((_GZIP, _ZSTD))

    @property
    def can_seek(self) -> bool:
        return self.is_utf8 and not self.is_compressed

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                stream: Any = file
                if self._magic.startswith(_GZIP):
                    stream = io.BufferedReader(gzip.GzipFile(fileobj=file))
                elif self._magic == _ZSTD:
                    import pyarrow as pa  # Slow to import.

                    stream = io.BufferedReader(pa.CompressedInputStream(file, "zstd"))
                yield stream
        except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
            raise Refusal(f"manifest {self.path} is damaged or cut short: {one_line(error)}") from error

    @contextlib.contextmanager
    def open_text(self, newline: str | None = "\n") -> Iterator[io.TextIOWrapper]:
        """What is not valid Unicode comes through as lone surrogates, and so spoils only its own record."""
        errors = "surrogatepass" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        with self.open_bytes() as stream:
            yield io.TextIOWrapper(stream, self.encoding, errors, newline)
