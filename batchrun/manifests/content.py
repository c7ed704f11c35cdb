"""Knows a record by the cells that the model is shown, so that it can be found again after its table has changed.

Rewording a question, sorting the table and editing any other column all leave this content as it is.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_128_hexdigest

from batchrun.core.errors import RowError
from batchrun.core.settings.table import RECORD_SETTINGS
from batchrun.manifests.manifest import Manifest
from batchrun.manifests.parser import Parsed
from batchrun.manifests.record import Fields, folded

REVIEW_CONTENT = "batchrun_content"  # The column of a review's file that holds each row's digest.

Names = tuple[str, ...]  # Of columns: folded, and sorted.

_encode = msgspec.json.Encoder(enc_hook=str, order="sorted").encode


@dataclass(frozen=True)
class Mention:
    """A row of another file that is about one of the manifest's records."""

    id: str  # The record's, at the time.
    cells: Fields  # By folded name.
    digest: str | None = None  # That of the record's content at the time, if it was noted.


class _Candidate(NamedTuple):
    position: int
    parsed: Parsed


def content_digest(cells: Fields, names: Names) -> str:
    """It starts with a letter, so that a spreadsheet does not take it for a number."""
    texts = [_as_text(cells.get(name)) for name in names]
    return "c" + xxh3_128_hexdigest(_encode(texts))[:20]


def by_folded_name(record: Fields) -> Fields:
    return {folded(name): value for name, value in record.items()}


def shown_names(manifest: Manifest, record: Fields, parsed: Parsed) -> Names:
    """Return the columns that are this record's content."""
    if names := manifest.parser.shown_columns():
        return tuple(names)
    passed_through = {folded(name) for request in parsed.requests for name in msgspec.json.decode(request.metadata)}
    others = {"id", *RECORD_SETTINGS, *passed_through}
    filled = {folded(name) for name, value in record.items() if value is not None}
    if parsed.has_id and not filled.isdisjoint(("document", "document_path")):
        others.add("questions")  # The document is the same one when it gets a further question.
    return tuple(sorted(filled - others))


def find_records(manifest: Manifest, mentions: Sequence[Mention]) -> list[Parsed | None]:
    """Return the record that now has each mention's content, or None if none has.

    Of several records with that content, a mention gets the one with its id, and else one that no other has taken.
    """
    by_noted_digest, by_cells = _candidates(manifest, mentions)
    candidates = [by_noted_digest.get(number) or by_cells.get(number, []) for number in range(len(mentions))]
    found: list[_Candidate | None] = [None] * len(mentions)
    for number, mention in enumerate(mentions):
        with_same_id = (candidate for candidate in candidates[number] if _id_of(candidate) == mention.id)
        found[number] = next(with_same_id, None)
    taken = {candidate.position for candidate in found if candidate}
    moved: dict[tuple[str, int], _Candidate] = {}  # So that two mentions of one record stay together.
    for number, mention in enumerate(mentions):
        if found[number] is None and candidates[number]:
            first = candidates[number][0]
            if (mention.id, first.position) not in moved:
                free = next((candidate for candidate in candidates[number] if candidate.position not in taken), first)
                moved[mention.id, first.position] = free
                taken.add(free.position)
            found[number] = moved[mention.id, first.position]
    return [candidate.parsed if candidate else None for candidate in found]


def _candidates(
    manifest: Manifest, mentions: Sequence[Mention]
) -> tuple[dict[int, list[_Candidate]], dict[int, list[_Candidate]]]:
    """Return, by each mention's number, the records that have its noted digest, and those that have its cells."""
    noted = _Search([mention.digest for mention in mentions], mentions)
    searches: dict[Names, _Search] = {}
    fixed_names = tuple(manifest.parser.shown_columns() or ())
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        # Parsing is slow, so it is left out wherever the columns are known without it.
        parsed = None if fixed_names else manifest.parser.parse(source, line, position, record)
        names = fixed_names if parsed is None else shown_names(manifest, record, parsed)
        if names not in searches:
            searches[names] = _Search([content_digest(mention.cells, names) for mention in mentions], mentions)
        digest = content_digest(by_folded_name(record), names)
        for search in (noted, searches[names]):
            if digest in search.ids:
                parsed = parsed or manifest.parser.parse(source, line, position, record)
                search.add(digest, _Candidate(position, parsed))
    by_cells: dict[int, list[_Candidate]] = {}
    for names in sorted(searches, key=len):  # A match in more columns is the better one.
        by_cells |= searches[names].by_mention()
    return noted.by_mention(), by_cells


class _Search:
    """Collects the records that have some digests. Of many equal ones, it keeps only as many as can be needed."""

    def __init__(self, digests: Sequence[str | None], mentions: Sequence[Mention]) -> None:
        self._digests = digests
        self.ids: dict[str | None, set[str]] = defaultdict(set)  # Those of the mentions, by digest.
        for digest, mention in zip(digests, mentions, strict=True):
            self.ids[digest].add(mention.id)
        self._found: dict[str | None, list[_Candidate]] = defaultdict(list)

    def add(self, digest: str, candidate: _Candidate) -> None:
        if not candidate.parsed.requests:  # The task's `where` leaves it out.
            return
        if len(self._found[digest]) < len(self.ids[digest]) or _id_of(candidate) in self.ids[digest]:
            self._found[digest].append(candidate)

    def by_mention(self) -> dict[int, list[_Candidate]]:
        return {number: self._found[digest] for number, digest in enumerate(self._digests) if self._found.get(digest)}


def _id_of(candidate: _Candidate) -> str:
    return candidate.parsed.requests[0].id


def _as_text(value: Any) -> str:
    """Return a cell in the form that it has in every format."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else _encode(value).decode()
    return text.strip().replace("\r\n", "\n")
