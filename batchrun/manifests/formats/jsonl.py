"""Reads JSON Lines."""

import codecs
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from batchrun.core.errors import ErrorCode, RowError
from batchrun.manifests.formats.text import MAX_RECORD_BYTES, TextFile
from batchrun.manifests.record import Fields, Notation, Place, Reader, Record, picked

MAX_NESTING = 100
ENCODING_REMEDY = ", or name its encoding with --encoding"
_TOO_DEEP = f"its nesting is deeper than the limit of {MAX_NESTING} levels; flatten it"
_LONE_SURROGATE = "it holds half of a surrogate pair (\\ud800 to \\udfff); remove it or complete it"

AsObject = Callable[[Any], Any]  # Makes an object of another JSON value, if it can.

_decode = msgspec.json.Decoder().decode


class JsonLines(Reader):
    unit = "line"
    notation = Notation.JSON

    def __init__(self, file: TextFile, as_object: AsObject | None = None) -> None:
        self._file, self._as_object = file, as_object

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
                stream.seek(place[1])
                yield place, decode_line(stream.readline(MAX_RECORD_BYTES + 1))

    def _lines(self) -> Iterator[tuple[Place, bytes]]:
        if self._file.is_utf8:
            with self._file.open_bytes() as stream:
                skipped = stream.read(len(codecs.BOM_UTF8)) if self._file.encoding == "utf-8-sig" else b""
                yield from _numbered(stream.readline, len(skipped))
        else:
            with self._file.open_text() as text:
                yield from _numbered(lambda most: text.readline(most).encode(errors="surrogatepass"), 0)


def _numbered(read_line: Callable[[int], bytes], offset: int) -> Iterator[tuple[Place, bytes]]:
    """The lines that are not blank. Of one that is too long, only enough to show that it is."""
    number = 0
    while line := read_line(MAX_RECORD_BYTES + 1):
        number += 1
        if len(line) > MAX_RECORD_BYTES or not line.isspace():
            yield (number, offset), line
        offset += len(line)
        while line and line[-1] != 10:
            line = read_line(1 << 20)
            offset += len(line)


def decode_line(line: bytes, as_object: AsObject | None = None) -> Fields | RowError:
    if len(line) > MAX_RECORD_BYTES:
        return _unreadable(f"it is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB; split it")
    try:
        try:
            value = _decode(line)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            # The standard parser says better what is wrong, and takes the NaN that Python's own writer emits.
            value = json.loads(line.decode().rstrip())
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        if b"\xed\xa0" <= line[error.start : error.start + 2] <= b"\xed\xbf":
            return _unreadable(_LONE_SURROGATE)
        return _unreadable(f"byte {error.start + 1} is not valid UTF-8; save the file as UTF-8{ENCODING_REMEDY}")
    except UnicodeEncodeError:
        return _unreadable(_LONE_SURROGATE)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        return _unreadable(f"not valid JSON ({problem} at column {error.colno}); write one whole object on each line")
    except RecursionError:
        return _unreadable(_TOO_DEEP)
    except ValueError:
        return _unreadable("it holds a number with thousands of digits; write that as a string")
    if type(value) is not dict and type(value := as_object and as_object(value)) is not dict:
        return _unreadable('it is not a JSON object; write one like {"id": "1", "prompt": "Hi"} on each line')
    if len(line) > 2 * MAX_NESTING and line.count(b"[") + line.count(b"{") > MAX_NESTING and _is_too_deep(value):
        return _unreadable(_TOO_DEEP)
    return value


def _is_too_deep(fields: Fields) -> bool:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        items = (item for each in level for item in (each.values() if type(each) is dict else each))
        level = [item for item in items if type(item) in (dict, list)]
    return bool(level)


def _unreadable(problem: str) -> RowError:
    return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
