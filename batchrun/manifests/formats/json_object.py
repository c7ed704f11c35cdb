"""Reads a file that is one JSON object: a single record, a wrapped list of records, or a table as pandas writes it.

`hints.sought` holds the lower-case names of the fields that the job reads, and `hints.table` is the value of --table.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from batchrun.core.errors import Refusal
from batchrun.manifests.formats.header import unused_name
from batchrun.manifests.formats.jsonl import decode_line
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.record import Fields, Hints, Notation, Place, Reader, Record, folded

_MAX_CHARACTERS = 256 << 20


class JsonObject(Reader):
    """Holds all the records in memory.

    Readers locate a record by a `Place`, which is (line, offset). Here both are the record's number, from 1.
    """

    unit = "item"
    notation = Notation.JSON

    def __init__(self, records: list[Any]) -> None:
        self._records = records

    def read_all(self) -> Iterator[Record]:
        numbers = range(1, len(self._records) + 1)
        return self.read_at((number, number) for number in numbers)

    def read_at(self, places: Iterable[Place]) -> Iterator[Record]:
        for place in places:
            _, number = place
            # Serialise the record again, so that it gets the same checks and error messages as a JSON Lines row.
            line = json.dumps(self._records[number - 1], ensure_ascii=False)
            yield place, decode_line(line.encode(errors="surrogatepass"))


def open_object(file: TextFile, hints: Hints) -> JsonObject | None:
    """Return a reader if the file is one JSON object, or None if it is JSON Lines, even of one line."""
    with file.open_text() as stream:
        first_line = _next_non_blank_line(stream)
        second_line = _next_non_blank_line(stream)
        if not _may_be_single_object(first_line, second_line):
            return None
        text = first_line + second_line
        # One character past the limit shows that the file is too long.
        text += stream.read(max(_MAX_CHARACTERS + 1 - len(text), 0))

    if len(text) > _MAX_CHARACTERS:
        if first_line.rstrip().endswith(("{", "[")):  # The object spans several lines, so this is not JSON Lines.
            raise Refusal(
                f"manifest {file.path} is one object of over {_MAX_CHARACTERS >> 20} MiB; save it as JSON Lines"
            )
        return None
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None

    records = _records_in(content, file, hints)
    if not records and not second_line:  # A single record on a single line is read as JSON Lines.
        return None
    if not file.has_explicit_encoding:  # With --encoding, a bad byte only makes an error row.
        file.refuse_undecodable("UTF-8", takes_flags=hints.is_manifest)
    return JsonObject(records or [content])


def _next_non_blank_line(stream: TextIO) -> str:
    """Return the next line that is not blank, or "" at the end."""
    while True:
        line = stream.readline(_MAX_CHARACTERS)
        if not line.isspace():
            return line


def _may_be_single_object(first_line: str, second_line: str) -> bool:
    """Return whether a file that starts with these lines could be a single JSON object."""
    if not first_line.lstrip().startswith("{"):
        return False
    if not second_line.lstrip().startswith("{"):
        return True
    # Both lines start an object. The second can be nested in the first only as an item of a list.
    return first_line.rstrip().endswith(("[", ","))


def _records_in(content: Fields, file: TextFile, hints: Hints) -> list[Any] | None:
    """Return the records that the object holds, or None if it is a single record itself."""
    has_sought_field = any(folded(name) in hints.sought for name in content)
    records = _from_nested_objects(content, has_sought_field, hints)
    if records is not None:
        return records

    tables = {name: value for name, value in content.items() if _is_table(value, hints)}
    if hints.table is not None:
        if hints.table not in tables:
            raise Refusal(f"manifest {file.path} has no list of records {hints.table}, only {', '.join(content)[:200]}")
        return tables[hints.table]
    if has_sought_field:  # The job's fields are at the top level, so the object itself is the record.
        return None

    records = _from_columns_and_data(content)
    if records is not None:
        return records
    if len(tables) > 1:
        raise Refusal(f"manifest {file.path} has the lists {', '.join(tables)[:200]}; name one with --table")
    return next(iter(tables.values()), None)


def _from_nested_objects(content: Fields, has_sought_field: bool, hints: Hints) -> list[Fields] | None:
    """Return the records of an object whose members are objects with the same keys, or None for any other."""
    members = list(content.values())
    if not members or type(members[0]) is not dict:
        return None
    inner_keys = members[0].keys()
    if not all(type(member) is dict and member.keys() == inner_keys for member in members):
        return None

    # This is orient="columns" in pandas: {column: {row number: value}}.
    if all(key.isdecimal() for key in inner_keys) and (has_sought_field or not hints.sought):
        records = []
        for row_key in inner_keys:
            records.append({name: column[row_key] for name, column in content.items()})
        return _with_index(records, list(inner_keys))
    # This is orient="index": {row key: {column: value}}.
    if not has_sought_field and len(members) > 1:
        return _with_index(members, list(content))
    return None


def _from_columns_and_data(content: Fields) -> list[Fields] | None:
    """Return the records of a table that pandas wrote with orient="split", or None for any other object."""
    columns = content.get("columns")
    rows = content.get("data")
    if type(columns) is not list or type(rows) is not list:
        return None
    if not all(type(row) is list and len(row) == len(columns) for row in rows):
        return None
    names = [str(column) for column in columns]
    records = [dict(zip(names, row, strict=True)) for row in rows]
    return _with_index(records, content.get("index"))


def _with_index(records: list[Fields], keys: Any) -> list[Fields]:
    """Return the records with `keys` as a first column named "index", unless the keys are just 0, 1, 2, ..."""
    if type(keys) is not list or len(keys) != len(records):
        return records
    if all(str(key) == str(position) for position, key in enumerate(keys)):
        return records
    name = unused_name("index", records[0])
    return [{name: key} | record for key, record in zip(keys, records, strict=True)]


def _is_table(value: Any, hints: Hints) -> bool:
    """Return whether a member of the object is a list of records that the job could read."""
    if type(value) is not list or not value or type(value[0]) is not dict:
        return False
    if hints.table or not hints.sought:
        return True
    return any(folded(name) in hints.sought for name in value[0])
