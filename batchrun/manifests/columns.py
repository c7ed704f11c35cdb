"""Reads a user's own table as requests: which columns hold the id and the text, and what is asked of each row."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.manifests.formats import json_array
from batchrun.manifests.formats.jsonl import JsonLines
from batchrun.manifests.formats.text import TextFile
from batchrun.manifests.record import Fields, folded

Required = dict[tuple[str, ...], str]  # Folded names of which some record must have one, and else the remedy.


@dataclass(frozen=True)
class Columns:
    id_field: str | None = None
    document_field: str | None = None
    questions: list[Fields] | None = None

    @cached_property
    def roles(self) -> dict[str, str]:
        """From a column's folded name to the field that it stands for."""
        roles = {"document": "document", "document_path": "document_path"}
        if self.document_field:
            roles = {folded(self.document_field): roles.get(folded(self.document_field), "document")}
        return roles | {folded(self.id_field or "id"): "id"}

    @cached_property
    def _dotted(self) -> list[str]:
        return [name for name in self.roles if "." in name]

    @property
    def required(self) -> Required:
        required: Required = {(folded(self.id_field),): "name one with --id-field"} if self.id_field else {}
        if self.questions or self.document_field:
            names = [name for name, role in self.roles.items() if role != "id"]
            required[tuple(names)] = "name one with --document-field"
        return {
            (*names, *(x.partition(".")[0] for x in names if "." in x)): remedy for names, remedy in required.items()
        }

    def split(self, record: Fields) -> tuple[Fields, Fields, Fields]:
        """The id and the document; columns that only pass through; and the rest, which may hold settings."""
        roles = self.roles
        named: Fields = {}
        passed: Fields = {}
        rest: Fields = {}
        for dotted in self._dotted:
            record = _with_nested(record, dotted)
        for written, value in record.items():
            if value is not None:
                role = roles.get(name := folded(written))
                if role and value != value:  # NaN is how pandas writes a gap.
                    continue
                if role and role not in named:
                    named[role] = value
                elif self.questions or role or name in roles.values():
                    passed[written] = value
                else:
                    rest[written] = value
        return named, passed, rest

    def missing_document(self, named: Fields) -> RowError | None:
        document = named.get("document", named.get("document_path", ""))
        if self.questions and type(document) is str and not document.strip():
            return RowError(ErrorCode.MISSING_FIELD, self.document_field or "document", "it is empty; add the text")
        return None


def _with_nested(record: Fields, dotted: str) -> Fields:
    """With what post.body stands for, unless a column has that very name."""
    value: Any = record
    for part in () if dotted in map(folded, record) else dotted.split("."):
        value = next((x for name, x in value.items() if folded(name) == part), None) if type(value) is dict else None
    return record if value is record else record | {dotted: value}


def read_questions(path: Path) -> list[Fields]:
    """A fault here would spoil every row, so it refuses the run."""
    if not path.is_file():
        raise Refusal(f"--questions {path} is not a file")
    try:
        text = TextFile(path)
    except OSError as error:
        raise Refusal(f"cannot read --questions {path}: {error.strerror}") from error
    reader = json_array.JsonArray(text, _question) if json_array.is_array(text) else JsonLines(text, _question)
    questions = []
    for (line, _), question in reader.read_all():
        if isinstance(question, RowError):
            raise Refusal(question.describe(f"--questions {path}, {reader.unit} {line}"))
        questions.append(question)
    if not questions:
        raise Refusal(f"--questions {path} has no questions")
    return questions


def _question(value: Any) -> Any:
    return {"question": value} if type(value) is str else value
