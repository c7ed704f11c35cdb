"""Identifies a record by the cells that the model is shown, so that it can be found again after its table has changed.

Rewording a question, sorting the table and editing any other column all leave this content as it is. `find_records`
takes mentions, which are rows of another file such as a review, and finds the record that each is about.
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

_DIGEST_DIGITS = 20

Names = tuple[str, ...]  # Of columns: folded, and sorted.

_encode = msgspec.json.Encoder(enc_hook=str, order="sorted").encode


@dataclass(frozen=True)
class Mention:
    """A row of another file, such as a review, that is about one of the manifest's records."""

    id: str  # The record's, when that file was written.
    cells: Fields  # By folded name.
    digest: str | None = None  # That of the record's content at the time, if it was noted.


class _Candidate(NamedTuple):
    """A record that has the content of some mention."""

    position: int
    parsed: Parsed

    @property
    def id(self) -> str:
        return self.parsed.requests[0].id


def content_digest(cells: Fields, names: Names) -> str:
    """Return a digest of the named cells. It starts with a letter, so that no spreadsheet takes it for a number."""
    texts = [_as_text(cells.get(name)) for name in names]
    return "c" + xxh3_128_hexdigest(_encode(texts))[:_DIGEST_DIGITS]


def by_folded_name(record: Fields) -> Fields:
    """Return the record with its names in the form in which they are compared."""
    return {folded(name): value for name, value in record.items()}


def shown_names(manifest: Manifest, record: Fields, parsed: Parsed) -> Names:
    """Return the columns that are this record's content."""
    shown_columns = manifest.parser.shown_columns()
    if shown_columns:
        return tuple(shown_columns)

    # In a manifest of requests, the content is whatever is not an id, a setting or metadata.
    filled = {folded(name) for name, value in record.items() if value is not None}
    not_content = {"id", *RECORD_SETTINGS}
    for request in parsed.requests:
        not_content.update(folded(name) for name in msgspec.json.decode(request.metadata))
    has_document = "document" in filled or "document_path" in filled
    if parsed.has_id and has_document:
        not_content.add("questions")  # The document is the same one when it gets a further question.
    return tuple(sorted(filled - not_content))


def find_records(manifest: Manifest, mentions: Sequence[Mention]) -> list[Parsed | None]:
    """Return the record that has each mention's content, or None if none has.

    Of several records with that content, a mention gets the one with its id, and else one that no other has taken.
    """
    all_candidates = _candidates_of(manifest, mentions)
    matches = [_with_id(candidates, mention.id) for mention, candidates in zip(mentions, all_candidates, strict=True)]

    # The other mentions are of records whose ids have changed.
    taken_positions = {match.position for match in matches if match is not None}
    moved: dict[tuple[str, int], _Candidate] = {}
    for index, mention in enumerate(mentions):
        candidates = all_candidates[index]
        if matches[index] is not None or not candidates:
            continue
        # Two mentions with one id and one content are of the same record, and stay together.
        key = (mention.id, candidates[0].position)
        if key not in moved:
            untaken = (candidate for candidate in candidates if candidate.position not in taken_positions)
            moved[key] = next(untaken, candidates[0])
            taken_positions.add(moved[key].position)
        matches[index] = moved[key]
    return [None if match is None else match.parsed for match in matches]


def _with_id(candidates: list[_Candidate], record_id: str) -> _Candidate | None:
    return next((candidate for candidate in candidates if candidate.id == record_id), None)


def _candidates_of(manifest: Manifest, mentions: Sequence[Mention]) -> list[list[_Candidate]]:
    """Return for each mention the records that have its noted digest, or else those that have its cells."""
    digest_search = _Search(mentions, [mention.digest for mention in mentions])
    cell_searches: dict[Names, _Search] = {}  # There is one for each set of columns that is some record's content.
    fixed_names = tuple(manifest.parser.shown_columns() or ())
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        # Parsing is slow, so it is put off wherever the columns are known without it.
        parsed = None
        names = fixed_names
        if not fixed_names:
            parsed = manifest.parser.parse(source, line, position, record)
            names = shown_names(manifest, record, parsed)
        if names not in cell_searches:
            cell_searches[names] = _Search(mentions, [content_digest(mention.cells, names) for mention in mentions])

        digest = content_digest(by_folded_name(record), names)
        for search in (digest_search, cell_searches[names]):
            if digest in search.ids_by_digest:
                if parsed is None:
                    parsed = manifest.parser.parse(source, line, position, record)
                search.add(digest, _Candidate(position, parsed))

    # Better matches overwrite worse ones: a match in more columns is better, and one of the noted digest is best.
    best: dict[int, list[_Candidate]] = {}
    for names in sorted(cell_searches, key=len):
        best.update(cell_searches[names].by_mention())
    best.update(digest_search.by_mention())
    return [best.get(index, []) for index in range(len(mentions))]


class _Search:
    """Collects the records that have some digests. Of many equal ones, it keeps only as many as can be needed."""

    def __init__(self, mentions: Sequence[Mention], digests: Sequence[str | None]) -> None:
        """`digests` has the one that is sought for each mention."""
        self._digests = digests
        self.ids_by_digest: dict[str | None, set[str]] = defaultdict(set)  # The ids of the mentions.
        for mention, digest in zip(mentions, digests, strict=True):
            self.ids_by_digest[digest].add(mention.id)
        self._candidates: dict[str | None, list[_Candidate]] = defaultdict(list)

    def add(self, digest: str, candidate: _Candidate) -> None:
        """Keep a record that has one of the digests, if a mention may need it."""
        if not candidate.parsed.requests:  # The task's `where` leaves it out.
            return
        mentioned_ids = self.ids_by_digest[digest]
        kept = self._candidates[digest]
        if len(kept) < len(mentioned_ids) or candidate.id in mentioned_ids:
            kept.append(candidate)

    def by_mention(self) -> dict[int, list[_Candidate]]:
        """Return the records that were kept, by the index of each mention that has any."""
        return {
            index: self._candidates[digest]
            for index, digest in enumerate(self._digests)
            if self._candidates.get(digest)
        }


def _as_text(value: Any) -> str:
    """Return a cell in the form that it has in every format."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else _encode(value).decode()
    return text.strip().replace("\r\n", "\n")
