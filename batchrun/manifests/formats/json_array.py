"""Reads a file that is one JSON array, an item at a time.

The standard library's decoder finds where each item ends, and the item's text is then read like a line of JSON Lines.
So a bad byte or half a surrogate pair spoils only its own item, and NaN and long integers are read exactly. Streaming
parsers such as ijson give up on the whole file at a NaN or a bad byte, and msgspec needs all of it in memory.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import TextIO

from batchrun.core.errors import Refusal
from batchrun.manifests.formats.jsonl import AsObject, decode_line
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, TextFile
from batchrun.manifests.record import Notation, Place, Reader, Record, picked

_CHUNK_CHARACTERS = 1 << 20
_WHITE_SPACE = re.compile(r"[ \t\r\n]*")
_ARRAY_LINE_AND_MORE = re.compile(r"\s*\[.*\]\s*\n\s*[\[{]")  # A line in brackets, and then another JSON value.
# This decoder accepts control characters and huge integers, so that `decode_line` can turn them into error rows.
_lenient_decode = json.JSONDecoder(strict=False, parse_int=str).raw_decode


def is_array(file: TextFile) -> bool:
    """Return whether the file is one JSON array.

    If its first line is a whole array and more follows, it is JSON Lines with a bad first row.
    """
    return file.opening.lstrip().startswith("[") and not _ARRAY_LINE_AND_MORE.match(file.opening)


class JsonArray(Reader):
    """Reads the items of an array.

    Readers locate a record by a `Place`, which is (line, offset). Here both are the item's number, from 1.
    """

    unit = "item"
    notation = Notation.JSON

    def __init__(self, file: TextFile, as_object: AsObject | None = None) -> None:
        self._file = file
        self._as_object = as_object

    def read_all(self) -> Iterator[Record]:
        for place, item in self._items():
            yield place, decode_line(item, self._as_object)

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        for place, item in picked(self._items(), places):
            yield place, decode_line(item)

    def _items(self) -> Iterator[tuple[Place, bytes]]:
        """Yield each item's JSON text, in UTF-8.

        A syntax error makes the whole file unreadable, because there is no way to find the start of the next item.
        """
        # Use the handler that decoded the file, so that invalid input stays invalid and `decode_line` reports it.
        error_handler = "surrogateescape" if self._file.is_utf8 else "surrogatepass"
        number = 1
        with self._file.open_text() as stream:
            cursor = _Cursor(stream)
            try:
                cursor.expect("[")
                while cursor.peek() != "]":
                    item = cursor.take_value()
                    yield (number, number), item.encode(errors=error_handler)
                    if cursor.peek() != "]":
                        cursor.expect(",")
                    number += 1
                cursor.expect("]")
                if cursor.peek():
                    raise ValueError("text follows the closing bracket")
            except (ValueError, RecursionError) as error:
                raise Refusal(
                    f"manifest {self._file.path} is not a whole JSON array: item {number}, which starts on line "
                    f"{cursor.line}, is broken or over {MAX_RECORD_BYTES >> 20} MiB ({_problem_of(error)}); fix it"
                ) from error


def _problem_of(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nesting too deep"
    if isinstance(error, json.JSONDecodeError):
        return error.msg  # Leave out the position, which is relative to the buffer rather than the file.
    return str(error)


class _Cursor:
    """A position in a stream of JSON. It keeps in memory only a chunk of the stream, or the current value."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._buffer = ""
        self._position = 0  # This is an index into the buffer.
        self._lines_before_buffer = 0

    @property
    def line(self) -> int:
        """The line of the file that the cursor is on, from 1."""
        return 1 + self._lines_before_buffer + self._buffer.count("\n", 0, self._position)

    def peek(self) -> str:
        """Skip white space, and return the next character without consuming it. Return "" at the end of the stream."""
        while True:
            white_space = _WHITE_SPACE.match(self._buffer, self._position)
            assert white_space is not None  # The pattern also matches the empty string.
            self._position = white_space.end()
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._read_more():
                return ""

    def expect(self, character: str) -> None:
        """Consume this character, and raise ValueError if another comes next."""
        if self.peek() != character:
            raise ValueError(f"expected '{character}'")
        self._position += 1

    def take_value(self) -> str:
        """Consume the JSON value that starts at the cursor, and return its text."""
        while True:
            try:
                _, end = _lenient_decode(self._buffer, self._position)
            except ValueError:
                # Either the value is malformed, or the buffer holds only the start of it.
                is_too_long = len(self._buffer) - self._position > MAX_RECORD_BYTES
                if is_too_long or not self._read_more():
                    raise
                continue
            if end == len(self._buffer) and self._read_more():
                continue  # A number may continue in the next chunk.
            text = self._buffer[self._position : end]
            self._position = end
            return text

    def _read_more(self) -> bool:
        """Add a chunk to the buffer, and drop the consumed text. Return False at the end of the stream."""
        num_unconsumed = len(self._buffer) - self._position
        # The buffer at least doubles, so that a long value is decoded only a few times.
        chunk = self._stream.read(max(_CHUNK_CHARACTERS, num_unconsumed))
        if not chunk:
            return False
        self._lines_before_buffer = self.line - 1
        self._buffer = self._buffer[self._position :] + chunk
        self._position = 0
        return True
