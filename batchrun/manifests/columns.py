"""Finds a record's id and document in the columns that --id-field and --document-field name.

The parser uses it, and so does the task that is built from --questions. Column names are compared in their folded form,
which is trimmed and in lower case.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from batchrun.manifests.record import Fields, folded

# The columns that a table must have. Each key is a tuple of alternative folded names, at least one of which must occur
# in some record. The value is the advice for the error message if none does.
Required = dict[tuple[str, ...], str]


class SortedCells(NamedTuple):
    """A record's non-empty cells, divided into three groups."""

    named: Fields  # The id and the document, under the keys "id" and "document" or "document_path".
    passed: Fields  # Columns that are only copied to the metadata.
    rest: Fields  # Columns that may hold a request's other fields and settings.


@dataclass(frozen=True)
class Columns:
    """The user's column names for the id and the document. A dotted name, like post.body, refers to a nested field."""

    id_field: str | None = None
    document_field: str | None = None

    @cached_property
    def roles(self) -> dict[str, str]:
        """Map a column's folded name to its role, which is "id", "document" or "document_path"."""
        roles = {"document": "document", "document_path": "document_path"}
        if self.document_field:
            name = folded(self.document_field)
            role = "document_path" if name == "document_path" else "document"
            roles = {name: role}
        roles[folded(self.id_field or "id")] = "id"
        return roles

    @cached_property
    def _dotted_names(self) -> list[str]:
        return [name for name in self.roles if "." in name]

    @property
    def document_names(self) -> tuple[str, ...]:
        """The folded names of the columns that may hold the document."""
        return _with_outer_columns([name for name, role in self.roles.items() if role != "id"])

    def required(self, needs_document: bool = False) -> Required:
        """Return the columns that the table must have: those that were named, and a document if one is needed."""
        required: Required = {}
        if self.id_field:
            required[_with_outer_columns([folded(self.id_field)])] = "name one with --id-field"
        if needs_document or self.document_field:
            required[self.document_names] = "name one with --document-field"
        return required

    def split(self, record: Fields, passes_all: bool = False) -> SortedCells:
        """Divide the record's cells into groups. With `passes_all`, all but the id and the document are metadata."""
        roles = self.roles
        named: Fields = {}
        passed: Fields = {}
        rest: Fields = {}
        for dotted_name in self._dotted_names:
            record = _with_nested_value(record, dotted_name)
        for written_name, value in record.items():
            if value is None:
                continue
            name = folded(written_name)
            role = roles.get(name)
            if role and value != value:  # Only NaN differs from itself, and pandas writes it for a missing value.
                continue
            if role and role not in named:
                named[role] = value
            elif passes_all or role or name in roles.values():
                # A column whose role belongs to another is metadata, such as `id` when --id-field names `key`.
                passed[written_name] = value
            else:
                rest[written_name] = value
        return SortedCells(named, passed, rest)


def _with_outer_columns(names: list[str]) -> tuple[str, ...]:
    """Return the names, followed by the top-level column of each dotted name, such as post for post.body."""
    outer_columns = [name.partition(".")[0] for name in names if "." in name]
    return (*names, *outer_columns)


def _with_nested_value(record: Fields, dotted_name: str) -> Fields:
    """Return the record with a nested value, like post.body, added under its dotted name, unless that column exists."""
    if dotted_name in map(folded, record):
        return record
    value: Any = record
    for key in dotted_name.split("."):
        value = _member(value, key)
    return record | {dotted_name: value}


def _member(value: Any, folded_key: str) -> Any:
    if type(value) is not dict:
        return None
    return next((member for key, member in value.items() if folded(key) == folded_key), None)
