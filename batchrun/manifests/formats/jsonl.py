"""Reads JSON Lines. The other JSON readers also check each of their records with `decode_line`."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, TextFile
from batchrun.manifests.record import Fields, Notation, Place, Reader, Record, picked

MAX_NESTING = 100
_TOO_DEEP = f"its nesting is deeper than the limit of {MAX_NESTING} levels; flatten it"
_LONE_SURROGATE = "it holds half of a surrogate pair (\\ud800 to \\udfff); remove it or complete it"
# When a surrogate (U+D800 to U+DFFF) is encoded as UTF-8, its first two bytes lie between these.
_FIRST_SURROGATE = b"\xed\xa0"
_LAST_SURROGATE = b"\xed\xbf"
_LINE_FEED = ord("\n")
_SKIP_BYTES = 1 << 20  # The rest of a line that is too long is skipped in pieces of this size.

# A callback that may convert a JSON value that is not an object into one, such as "Why?" into {"question": "Why?"}.
AsObject = Callable[[Any], Any]

_fast_decode = msgspec.json.Decoder().decode


class JsonLines(Reader):
    """Reads one record from each line that is not blank. A place is the line's number from 1, and its byte offset."""

    unit = "line"
    notation = Notation.JSON

    def __init__(self, file: TextFile, as_object: AsObject | None = None) -> None:
        self._file = file
        self._as_object = as_object

    def read_all(self) -> Iterator[Record]:
        for place, line in self._lines():
            yield place, decode_line(line, self._as_object)

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        if not self._file.can_seek:
            for place, line in picked(self._lines(), places):
                yield place, decode_line(line)
            return
        with self._file.open_bytes() as stream:
            for place in places:
                _, offset = place
                stream.seek(offset)
                yield place, decode_line(stream.readline(MAX_RECORD_BYTES + 1))

    def _lines(self) -> Iterator[tuple[Place, bytes]]:
        """Yield the lines in UTF-8, whatever the file's encoding."""
        if self._file.is_utf8:
            with self._file.open_bytes() as stream:
                offset = 0
                if self._file.encoding == "utf-8-sig":
                    offset = len(stream.read(len(codecs.BOM_UTF8)))
                yield from _numbered_lines(stream.readline, offset)
            return

        with self._file.open_text() as text:

            def read_line(limit: int) -> bytes:
                return text.readline(limit).encode(errors="surrogatepass")

            yield from _numbered_lines(read_line, offset=0)


def _numbered_lines(read_line: Callable[[int], bytes], offset: int) -> Iterator[tuple[Place, bytes]]:
    """Yield the lines that are not blank. An overlong line is cut just past the limit, so `decode_line` rejects it."""
    number = 0
    while line := read_line(MAX_RECORD_BYTES + 1):
        number += 1
        if len(line) > MAX_RECORD_BYTES or not line.isspace():
            yield (number, offset), line
        offset += len(line)
        while line and line[-1] != _LINE_FEED:  # Skip the rest of an overlong line.
            line = read_line(_SKIP_BYTES)
            offset += len(line)


def decode_line(line: bytes, as_object: AsObject | None = None) -> Fields | RowError:
    """Return the object that a line of UTF-8 holds, or an error that says why it cannot be a record."""
    if len(line) > MAX_RECORD_BYTES:
        return _unreadable(f"it is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB; split it")
    try:
        try:
            value = _fast_decode(line)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            value = _standard_decode(line)
    except (ValueError, RecursionError) as error:
        return _unreadable(_problem_of(error, line))

    if type(value) is not dict and as_object is not None:
        value = as_object(value)
    if type(value) is not dict:
        return _unreadable('it is not a JSON object; write one like {"id": "1", "prompt": "Hi"} on each line')

    # Each level of nesting needs an opening and a closing bracket, so this cheap test rules out most lines.
    may_be_too_deep = len(line) > 2 * MAX_NESTING and line.count(b"[") + line.count(b"{") > MAX_NESTING
    if may_be_too_deep and _is_too_deep(value):
        return _unreadable(_TOO_DEEP)
    return value


def _standard_decode(line: bytes) -> Any:
    """Decode with the slower `json` module, which gives clearer errors and accepts the NaN that `json.dumps` writes."""
    value = json.loads(line.decode().rstrip())
    json.dumps(value, ensure_ascii=False).encode()  # This raises UnicodeEncodeError for half of a surrogate pair.
    return value


def _problem_of(error: Exception, line: bytes) -> str:
    """Return the cause and the remedy of a failure to decode the line."""
    if isinstance(error, UnicodeDecodeError):
        bad_bytes = line[error.start : error.start + 2]
        if _FIRST_SURROGATE <= bad_bytes <= _LAST_SURROGATE:
            return _LONE_SURROGATE
        remedy = "save the file as UTF-8, or name its encoding with --encoding"
        return f"byte {error.start + 1} is not valid UTF-8; {remedy}"
    if isinstance(error, UnicodeEncodeError):
        return _LONE_SURROGATE
    if isinstance(error, json.JSONDecodeError):
        problem = error.msg.removesuffix(" at")
        return f"not valid JSON ({problem} at column {error.colno}); write one whole object on each line"
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    # The only other ValueError is for Python's limit on the digits of an integer.
    return "it holds a number with thousands of digits; write that as a string"


def _is_too_deep(fields: Fields) -> bool:
    """Return whether any list or object lies more than MAX_NESTING levels deep."""
    containers: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        inner_containers = []
        for container in containers:
            children = container.values() if type(container) is dict else container
            inner_containers += [child for child in children if type(child) in (dict, list)]
        containers = inner_containers
    return bool(containers)


def _unreadable(problem: str) -> RowError:
    return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
