"""Reads a file that is one JSON object: a wrapped list of records, or a table as pandas writes it."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from batchrun.core.errors import Refusal
from batchrun.manifests.formats.header import unused_name
from batchrun.manifests.formats.jsonl import decode_line
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.record import Fields, Hints, Notation, Place, Reader, Record, folded

_MOST_CHARACTERS = 256 << 20


class JsonObject(Reader):
    unit = "item"
    notation = Notation.JSON

    def __init__(self, records: list[Any]) -> None:
        self._records = records

    def read_all(self) -> Iterator[Record]:
        return self.read_at((number, number) for number in range(1, len(self._records) + 1))

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        texts = ((place, json.dumps(self._records[place[1] - 1], ensure_ascii=False)) for place in places)
        return ((place, decode_line(text.encode(errors="surrogatepass"))) for place, text in texts)


def open_object(file: TextFile, hints: Hints) -> JsonObject | None:
    """None for JSON Lines, even of one line."""
    with file.open_text() as text:
        lines = (line for line in iter(lambda: text.readline(_MOST_CHARACTERS), "") if line.strip())
        first, second = next(lines, ""), next(lines, "")
        if not first.lstrip().startswith("{") or (second.lstrip().startswith("{") and first.rstrip()[-1] not in "[,"):
            return None
        whole = first + second + text.read(max(_MOST_CHARACTERS + 1 - len(first) - len(second), 0))
        if len(whole) > _MOST_CHARACTERS:
            if first.rstrip()[-1] in "{[":
                raise Refusal(
                    f"manifest {file.path} is one object of over {_MOST_CHARACTERS >> 20} MiB; save it as JSON Lines"
                )
            return None
        try:
            content = json.loads(whole)
        except (ValueError, RecursionError):
            return None
    records = _records(content, file, hints)
    if not (records or second):
        return None
    if not file.is_declared:
        file.refuse_undecodable("UTF-8", takes_flags=hints.is_manifest)
    return JsonObject(records or [content])


def _records(content: Fields, file: TextFile, hints: Hints) -> list[Any] | None:
    members, is_named = list(content.values()), any(folded(name) in hints.sought for name in content)
    if all(type(each) is dict and each.keys() == members[0].keys() for each in members) and members:
        if all(key.isdecimal() for key in members[0]) and (is_named or not hints.sought):
            records = [{name: column[key] for name, column in content.items()} for key in members[0]]
            return _with_index(records, list(members[0]))
        if not is_named and len(members) > 1:
            return _with_index(members, list(content))
    tables = {name: each for name, each in content.items() if _is_table(each, hints)}
    if hints.table is not None:
        if hints.table not in tables:
            raise Refusal(f"manifest {file.path} has no list of records {hints.table}, only {', '.join(content)[:200]}")
        return tables[hints.table]
    if is_named:
        return None
    columns, rows = content.get("columns"), content.get("data")
    if type(columns) is list and type(rows) is list and all(type(x) is list and len(x) == len(columns) for x in rows):
        records = [dict(zip(map(str, columns), row, strict=True)) for row in rows]
        return _with_index(records, content.get("index"))
    if len(tables) > 1:
        raise Refusal(f"manifest {file.path} has the lists {', '.join(tables)[:200]}; name one with --table")
    return next(iter(tables.values()), None)


def _with_index(records: list[Fields], keys: Any) -> list[Fields]:
    """Keep the keys of the records as a column, unless they only count from 0."""
    if type(keys) is not list or len(keys) != len(records) or all(str(key) == str(at) for at, key in enumerate(keys)):
        return records
    name = unused_name("index", records[0])
    return [{name: key} | record for key, record in zip(keys, records, strict=True)]


def _is_table(value: Any, hints: Hints) -> bool:
    if type(value) is not list or not value or type(value[0]) is not dict:
        return False
    return bool(hints.table) or not hints.sought or any(folded(name) in hints.sought for name in value[0])
