"""Reads JSON Lines."""

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from batchrun.errors import ErrorCode, RowError
from batchrun.manifests.record import Fields, Place, Record

_decode = msgspec.json.Decoder().decode


def read_all(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        offset = len(codecs.BOM_UTF8) if file.read(3) == codecs.BOM_UTF8 else 0
        file.seek(offset)
        position = 0
        for number, line in enumerate(file, 1):
            if not line.isspace():
                position += 1
                yield Place(number, position, offset), decode_line(line)
            offset += len(line)


def read_at(path: Path, places: Iterable[Place]) -> Iterator[Record]:
    with path.open("rb") as file:
        for place in places:
            file.seek(place.offset)
            yield place, decode_line(file.readline())


def decode_line(line: bytes) -> Fields | RowError:
    try:
        try:
            value = _decode(line)
        except (msgspec.MsgspecError, UnicodeDecodeError):
            # The standard parser says better what is wrong, and takes the NaN that Python's own writer emits.
            value = json.loads(line.decode().rstrip())
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeDecodeError as error:
        return _unreadable(f"byte {error.start + 1} is not valid UTF-8; save the file as UTF-8")
    except UnicodeEncodeError:
        return _unreadable("it holds half of a surrogate pair (\\ud800 to \\udfff); remove it or complete it")
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        return _unreadable(f"not valid JSON ({problem} at column {error.colno}); write one whole object on each line")
    except (RecursionError, ValueError):
        return _unreadable("its nesting is too deep or a number is too long; simplify it")
    if type(value) is not dict:
        return _unreadable('it is not a JSON object; write one like {"id": "1", "prompt": "Hi"} on each line')
    return value


def _unreadable(problem: str) -> RowError:
    return RowError(ErrorCode.UNREADABLE_LINE, None, problem)
