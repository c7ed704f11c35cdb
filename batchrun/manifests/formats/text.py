"""Opens a text file, whatever its compression. It is UTF-8, unless a byte-order mark or the user says otherwise."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from batchrun.core.errors import Refusal, one_line
from batchrun.manifests.formats.compression import DAMAGE_ERRORS, decompressor_of

MAX_RECORD_BYTES = 64 << 20
UNDECODED = re.compile("[\ud800-\udfff]")  # What stands for a byte that is not valid in the file's encoding.
# UTF-32's come first, since one of them starts with one of UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def marked_encoding(start: bytes) -> str | None:
    """Return the encoding that a byte-order mark at the start of these bytes names."""
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


class TextFile:
    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.is_declared = encoding is not None
        self._decompressor = decompressor_of(path)
        with self.open_bytes() as stream:
            self.first_bytes = stream.read(1 << 16)
        self.has_utf8_mark = self.first_bytes.startswith(codecs.BOM_UTF8)
        named = codecs.lookup(encoding or "utf-8").name
        if named == "utf-8-sig":  # The mark is skipped only where there is one.
            named = "utf-8"
        self.encoding = marked_encoding(self.first_bytes) or named  # A byte-order mark is surer than a flag.
        self.opening = self.first_bytes.decode(self.encoding, "replace")

    @property
    def is_utf8(self) -> bool:
        return self.encoding.startswith("utf-8")

    @property
    def is_compressed(self) -> bool:
        return self._decompressor is not None

    @property
    def can_seek(self) -> bool:
        return self.is_utf8 and not self.is_compressed

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield io.BufferedReader(self._decompressor(file)) if self._decompressor else file
        except (*DAMAGE_ERRORS, UnicodeDecodeError) as error:
            raise Refusal(f"manifest {self.path} is damaged or cut short: {one_line(error)}") from error
        except UnicodeError as error:
            raise Refusal(
                f"manifest {self.path} has no byte-order mark; give --encoding {self.encoding}-le or {self.encoding}-be"
            ) from error

    @contextlib.contextmanager
    def open_text(self, newline: str | None = "\n") -> Iterator[io.TextIOWrapper]:
        """What is not valid Unicode comes through as lone surrogates, and so spoils only its own record."""
        errors = "surrogatepass" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        with self.open_bytes() as stream:
            yield io.TextIOWrapper(stream, self.encoding, errors, newline)

    def chunks(self) -> Iterator[str]:
        """Yield the whole text in large pieces, each of which ends with a line."""
        with self.open_text(None) as text:
            while chunk := text.read(1 << 22):
                yield chunk + text.readline(MAX_RECORD_BYTES)

    def refuse_undecodable(self, better_format: str, takes_flags: bool) -> None:
        """Refuse a file with a byte that is not valid in its encoding, and show the first such line."""
        lines_before = 0
        for chunk in self.chunks():
            try:
                chunk.encode()
            except UnicodeEncodeError as error:
                number = lines_before + chunk.count("\n", 0, error.start) + 1
                before = chunk[max(error.start - 40, 0) : error.start].rpartition("\n")[2]
                after = chunk[error.start : error.start + 40].partition("\n")[0]
                shown = UNDECODED.sub("\ufffd", before + after)
                remedy = f"save it as {better_format}"
                if takes_flags:
                    remedy += (
                        ", or name its encoding, like --encoding cp1252 (Western Europe) or cp1250 (Central Europe). "
                        "If only a few lines are damaged, --encoding utf-8 makes error rows of them"
                    )
                raise Refusal(f"{self.path}, line {number} is not UTF-8 ({shown!r}); {remedy}") from error
            lines_before += chunk.count("\n")
