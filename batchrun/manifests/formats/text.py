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
_OPENING_BYTES = 1 << 16  # The number of bytes at the start of the file that are used to detect its format.
_CHUNK_CHARACTERS = 1 << 22
_EXCERPT_CHARACTERS = 40  # The number of characters that an error message shows on each side of a bad byte.
# Matches a lone surrogate, which is how `open_text` represents input that is not valid in the file's encoding.
UNDECODED = re.compile("[\ud800-\udfff]")
# UTF-32 is tested first, because its little-endian mark (FF FE 00 00) starts with that of UTF-16 (FF FE).
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def marked_encoding(start: bytes) -> str | None:
    """Return the encoding that a byte-order mark at the start of these bytes names."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    return None


class TextFile:
    """A text file that can be read any number of times. It is open only while it is being read."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        self.has_explicit_encoding = encoding is not None  # Whether the user named its encoding.
        self._decompressor = decompressor_of(path)
        with self.open_bytes() as stream:
            self.first_bytes = stream.read(_OPENING_BYTES)
        self.has_utf8_mark = self.first_bytes.startswith(codecs.BOM_UTF8)

        named_encoding = codecs.lookup(encoding or "utf-8").name
        if named_encoding == "utf-8-sig":  # Use "utf-8-sig" only if the file really has a byte-order mark.
            named_encoding = "utf-8"
        # A byte-order mark is more reliable than --encoding, so it takes precedence.
        self.encoding = marked_encoding(self.first_bytes) or named_encoding
        self.opening = self.first_bytes.decode(self.encoding, "replace")  # The first bytes, as text.

    @property
    def is_utf8(self) -> bool:
        return self.encoding.startswith("utf-8")

    @property
    def is_compressed(self) -> bool:
        return self._decompressor is not None

    @property
    def can_seek(self) -> bool:
        """Whether a byte offset into the text, encoded as UTF-8, is also an offset into the file on disk."""
        return self.is_utf8 and not self.is_compressed

    @contextlib.contextmanager
    def open_bytes(self) -> Iterator[BinaryIO]:
        """Open the decompressed bytes. Errors from reading or decoding them are raised as a `Refusal`."""
        try:
            with self.path.open("rb") as file:
                if self._decompressor is None:
                    yield file
                else:
                    yield io.BufferedReader(self._decompressor(file))
        except (*DAMAGE_ERRORS, UnicodeDecodeError) as error:
            raise Refusal(f"manifest {self.path} is damaged or cut short: {one_line(error)}") from error
        except UnicodeError as error:  # The decoders of UTF-16 and UTF-32 raise it if the byte order is unknown.
            raise Refusal(
                f"manifest {self.path} has no byte-order mark; give --encoding {self.encoding}-le or {self.encoding}-be"
            ) from error

    @contextlib.contextmanager
    def open_text(self, newline: str | None = "\n") -> Iterator[io.TextIOWrapper]:
        """Open the file as text. Invalid input becomes lone surrogates, so that only its own record fails."""
        is_utf16_or_32 = self.encoding.startswith(("utf-16", "utf-32"))
        error_handler = "surrogatepass" if is_utf16_or_32 else "surrogateescape"
        with self.open_bytes() as stream:
            yield io.TextIOWrapper(stream, encoding=self.encoding, errors=error_handler, newline=newline)

    def chunks(self) -> Iterator[str]:
        """Yield the whole text in large chunks, each extended to the end of a line."""
        with self.open_text(newline=None) as text:
            while chunk := text.read(_CHUNK_CHARACTERS):
                yield chunk + text.readline(MAX_RECORD_BYTES)

    def refuse_undecodable(self, better_format: str, takes_flags: bool) -> None:
        """Refuse a file with a byte that is not valid in its encoding, and show the first such line.

        The message advises saving the file as `better_format`. If `takes_flags`, it also suggests --encoding, which
        applies only to manifests.
        """
        lines_before = 0
        for chunk in self.chunks():
            try:
                chunk.encode()  # This fails at the first lone surrogate, which marks an invalid byte.
            except UnicodeEncodeError as error:
                line_number = lines_before + chunk.count("\n", 0, error.start) + 1
                excerpt = _excerpt_around(chunk, error.start)
                remedy = f"save it as {better_format}"
                if takes_flags:
                    remedy += (
                        ", or name its encoding, like --encoding cp1252 (Western Europe) or cp1250 (Central Europe). "
                        "If only a few lines are damaged, --encoding utf-8 makes error rows of them"
                    )
                raise Refusal(f"{self.path}, line {line_number} is not UTF-8 ({excerpt!r}); {remedy}") from error
            lines_before += chunk.count("\n")


def _excerpt_around(text: str, position: int) -> str:
    """Return the part of a line that is near this position, in a form that can be printed."""
    before = text[max(position - _EXCERPT_CHARACTERS, 0) : position]
    after = text[position : position + _EXCERPT_CHARACTERS]
    within_line = before.split("\n")[-1] + after.split("\n")[0]
    return UNDECODED.sub("\ufffd", within_line)
