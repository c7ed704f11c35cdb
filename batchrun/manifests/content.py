"""Identifies a record by the cells that the model is shown, so that it can be found again after its table has changed.

These cells are called the record's content. Rewording a question, sorting the table and editing any other column all
leave it unchanged. A mention is a row of another file, such as an exported review file, that refers to a record.
`find_records` finds the record for each mention. A folded name is a column name that is trimmed and in lower case.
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

REVIEW_CONTENT = "batchrun_content"  # The column of a review file that holds each row's content digest.

_DIGEST_DIGITS = 20

Names = tuple[str, ...]  # Folded column names, in sorted order.

_encode = msgspec.json.Encoder(enc_hook=str, order="sorted").encode


@dataclass(frozen=True)
class Mention:
    """A row of another file, such as a review, that is about one of the manifest's records."""

    id: str  # The id that the record had when that file was written.
    cells: Fields  # The row's cells, keyed by folded column name.
    digest: str | None = None  # The record's content digest at that time, if the file stores it.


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
    """Return the record with its column names folded."""
    return {folded(name): value for name, value in record.items()}


def shown_names(manifest: Manifest, record: Fields, parsed: Parsed) -> Names:
    """Return the names of the columns that make up this record's content."""
    shown_columns = manifest.parser.shown_columns()
    if shown_columns:
        return tuple(shown_columns)

    # Without a task that lists the columns, the content is every field that is not an id, a setting or metadata.
    filled = {folded(name) for name, value in record.items() if value is not None}
    not_content = {"id", *RECORD_SETTINGS}
    for request in parsed.requests:
        not_content.update(folded(name) for name in msgspec.json.decode(request.metadata))
    has_document = "document" in filled or "document_path" in filled
    if parsed.has_id and has_document:
        not_content.add("questions")  # Adding a question about a document does not make it a different record.
    return tuple(sorted(filled - not_content))


def find_records(manifest: Manifest, mentions: Sequence[Mention]) -> list[Parsed | None]:
    """Return the record that has each mention's content, or None if none has.

    If several records have that content, prefer the one with the mention's id, then one that no other mention has
    matched, and then the first.
    """
    all_candidates = _candidates_of(manifest, mentions)
    matches = [_with_id(candidates, mention.id) for mention, candidates in zip(mentions, all_candidates, strict=True)]

    # The mentions that are still unmatched refer to records whose ids have changed.
    taken_positions = {match.position for match in matches if match is not None}
    moved: dict[tuple[str, int], _Candidate] = {}
    for index, mention in enumerate(mentions):
        candidates = all_candidates[index]
        if matches[index] is not None or not candidates:
            continue
        # Mentions with the same id and content must get the same record. The first candidate stands for the content.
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
    """Return the candidates for each mention: the records that match its stored digest, or failing that its cells."""
    digest_search = _Search(mentions, [mention.digest for mention in mentions])
    # Records may differ in which columns make up their content, so each set of columns gets its own search.
    cell_searches: dict[Names, _Search] = {}
    fixed_names = tuple(manifest.parser.shown_columns() or ())
    for source, line, position, record in manifest.records():
        if isinstance(record, RowError):
            continue
        # Parsing is slow. If the task fixes the content columns, only the records that match are parsed.
        parsed = None
        names = fixed_names
        if not fixed_names:
            parsed = manifest.parser.parse(source, line, position, record)
            names = shown_names(manifest, record, parsed)
        if names not in cell_searches:
            cell_searches[names] = _Search(mentions, [content_digest(mention.cells, names) for mention in mentions])

        digest = content_digest(by_folded_name(record), names)
        for search in (digest_search, cell_searches[names]):
            if digest in search.mention_ids_by_digest:
                if parsed is None:
                    parsed = manifest.parser.parse(source, line, position, record)
                search.add(digest, _Candidate(position, parsed))

    # Better matches overwrite worse ones. A match on more columns is better, and a match on the stored digest is best.
    best: dict[int, list[_Candidate]] = {}
    for names in sorted(cell_searches, key=len):
        best.update(cell_searches[names].by_mention())
    best.update(digest_search.by_mention())
    return [best.get(index, []) for index in range(len(mentions))]


class _Search:
    """Collects the records whose content digests are being searched for.

    Many records may share a digest. It keeps one for each mentioned id, plus any whose own id is mentioned.
    """

    def __init__(self, mentions: Sequence[Mention], digests: Sequence[str | None]) -> None:
        """Start a search. `digests[i]` is the digest to look for on behalf of `mentions[i]`."""
        self._digests = digests
        self.mention_ids_by_digest: dict[str | None, set[str]] = defaultdict(set)
        for mention, digest in zip(mentions, digests, strict=True):
            self.mention_ids_by_digest[digest].add(mention.id)
        self._candidates: dict[str | None, list[_Candidate]] = defaultdict(list)

    def add(self, digest: str, candidate: _Candidate) -> None:
        """Keep a record that has one of the digests, if a mention may need it."""
        if not candidate.parsed.requests:  # The task's `where` filter excludes this record.
            return
        mentioned_ids = self.mention_ids_by_digest[digest]
        kept = self._candidates[digest]
        if len(kept) < len(mentioned_ids) or candidate.id in mentioned_ids:
            kept.append(candidate)

    def by_mention(self) -> dict[int, list[_Candidate]]:
        """Map each mention's index to its candidates, leaving out the mentions that have none."""
        return {
            index: self._candidates[digest]
            for index, digest in enumerate(self._digests)
            if self._candidates.get(digest)
        }


def _as_text(value: Any) -> str:
    """Return a cell as normalised text, so that its digest does not depend on the file format."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else _encode(value).decode()
    return text.strip().replace("\r\n", "\n")
