"""Cuts a stream of requests into units of work, keeping together those that start alike."""

from collections import deque
from collections.abc import Iterator

from batchrun.core.requests import Query
from batchrun.jobs.workers.protocol import Work

WINDOW_REQUESTS = 8192
WINDOW_CHARACTERS = 32 << 20
UNIT_REQUESTS = 256
UNIT_CHARACTERS = 128 << 10
_TOKEN_CHARACTERS = 4
_IMAGE_CHARACTERS = 1000 * _TOKEN_CHARACTERS


class UnitQueue:
    def __init__(self, work: Iterator[Work], total: int, num_workers: int) -> None:
        self._work = work
        self._left = total
        self._num_workers = num_workers
        self._window: deque[Work] = deque()
        self._ahead: Work | None = None

    @property
    def is_empty(self) -> bool:
        if not self._window:
            self._fill_window()
        return not self._window

    def take(self) -> list[Work]:
        """The next unit. Units shrink towards the end so that workers finish together, but a document stays whole."""
        if self.is_empty:
            return []
        share = self._left if self._num_workers == 1 else self._left // (4 * self._num_workers)
        most = min(max(share, 1), UNIT_REQUESTS)
        unit: list[Work] = []
        size = 0
        while self._window:
            query = self._window[0][2]
            joins = bool(unit) and _same_document(unit[-1][2], query)
            if not joins and (len(unit) >= most or size >= UNIT_CHARACTERS):
                break
            size += _size(query, with_document=not joins)
            unit.append(self._window.popleft())
        self._left -= len(unit)
        return unit

    def _fill_window(self) -> None:
        window = [self._ahead] if self._ahead else []
        self._ahead, size = None, 0
        for work in self._work:
            joins = bool(window) and _same_document(window[-1][2], work[2])
            if len(window) >= WINDOW_REQUESTS * (4 if joins else 1) or (size >= WINDOW_CHARACTERS and not joins):
                self._ahead = work
                break
            size += _size(work[2], with_document=not joins)
            window.append(work)
        self._window.extend(sorted(window, key=lambda work: _opening(work[2])))


def _same_document(left: Query, right: Query) -> bool:
    is_prefix = bool(left.document or left.images) and left.settings.layout == "document-first"
    return is_prefix and left.document == right.document and left.images == right.images


def _texts(query: Query) -> list[str]:
    if query.messages is not None:
        return [message["content"] for message in query.messages]
    return [query.prompt or query.question or "", *(query.choices or [])]


def _opening(query: Query) -> tuple[object, ...]:
    images = [(image.sha256, image.at) for image in query.images]
    first = _texts(query) if query.settings.layout == "question-first" else []
    return query.settings.system or "", first, query.document or "", images, _texts(query), query.prompt_token_ids or []


def _size(query: Query, with_document: bool) -> int:
    shared = len(query.document or "") + _IMAGE_CHARACTERS * len(query.images) if with_document else 0
    return shared + sum(map(len, _texts(query))) + _TOKEN_CHARACTERS * len(query.prompt_token_ids or [])
