"""Reads a file that is one JSON array, an item at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from batchrun.core.errors import Refusal
from batchrun.manifests.formats.jsonl import AsObject, decode_line
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, TextFile
from batchrun.manifests.record import Notation, Place, Reader, Record, picked

_CHUNK = 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")
_find_end = json.JSONDecoder(strict=False, parse_int=str).raw_decode


def is_array(file: TextFile) -> bool:
    """Not if the first line is a whole array and more follows: that is JSON Lines with a bad first row."""
    return file.opening.lstrip().startswith("[") and not re.match(r"\s*\[.*\]\s*\n\s*[\[{]", file.opening)


class JsonArray(Reader):
    unit = "item"
    notation = Notation.JSON

    def __init__(self, file: TextFile, as_object: AsObject | None = None) -> None:
        self._file, self._as_object = file, as_object

    def read_all(self) -> Iterator[Record]:
        return ((place, decode_line(item, self._as_object)) for place, item in self._items())

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        return ((place, decode_line(item)) for place, item in picked(self._items(), places))

    def _items(self) -> Iterator[tuple[Place, bytes]]:
        """Broken syntax refuses the file, because nothing shows where the next item would start."""
        number = 1
        with self._file.open_text() as text:
            cursor = _Cursor(text)
            try:
                cursor.take("[")
                while cursor.peek() != "]":
                    yield (
                        (number, number),
                        cursor.value().encode(errors="surrogateescape" if self._file.is_utf8 else "surrogatepass"),
                    )
                    if cursor.peek() != "]":
                        cursor.take(",")
                    number += 1
                cursor.take("]")
                if cursor.peek():
                    raise ValueError("text follows the closing bracket")
            except (ValueError, RecursionError) as error:
                problem = "nesting too deep" if isinstance(error, RecursionError) else getattr(error, "msg", error)
                raise Refusal(
                    f"manifest {self._file.path} is not a whole JSON array: item {number}, which starts on line "
                    f"{cursor.line}, is broken or over {MAX_RECORD_BYTES >> 20} MiB ({problem}); mend it"
                ) from error


class _Cursor:
    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._at = 0
        self._lines_dropped = 0

    @property
    def line(self) -> int:
        return 1 + self._lines_dropped + self._buffer.count("\n", 0, self._at)

    def peek(self) -> str:
        """Skips white space and gives the next character: none at the end."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> None:
        if self.peek() != character:
            raise ValueError(f"expected '{character}'")
        self._at += 1

    def value(self) -> str:
        while True:
            try:
                end = _find_end(self._buffer, self._at)[1]
            except ValueError:
                if len(self._buffer) - self._at > MAX_RECORD_BYTES or not self._read_more():
                    raise
            else:
                if end < len(self._buffer) or not self._read_more():  # A number may go on in the next chunk.
                    start, self._at = self._at, end
                    return self._buffer[start:end]

    def _read_more(self) -> bool:
        if more := self._text.read(max(_CHUNK, len(self._buffer) - self._at)):
            self._lines_dropped = self.line - 1
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
