"""Cuts a stream of requests into work batches, keeping together those whose prompts start alike.

An engine computes a shared prefix once only if it holds those requests at the same time. So a window of requests is
sorted by how their prompts open, and the questions about one document always stay in one batch.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.request_batch import group_rows
from batchrun.core.requests import Image, Query
from batchrun.jobs.workers.protocol import WorkBatch

WINDOW_REQUESTS = 8192
WINDOW_CHARACTERS = 32 << 20
BATCH_REQUESTS = 256
BATCH_CHARACTERS = 128 << 10
_LONGEST_WINDOW = 4 * WINDOW_REQUESTS  # A window grows to this while all its requests are about one document.
_BATCHES_PER_WORKER = 4  # What is left of a job is cut into at least so many, so that the workers finish together.
_TOKEN_CHARACTERS = 4
_IMAGE_CHARACTERS = 1000 * _TOKEN_CHARACTERS


class WorkQueue:
    """Hands out a job's requests in batches."""

    def __init__(self, work: Iterator[WorkBatch], num_requests: int, num_workers: int) -> None:
        self._work = work
        self._num_left = num_requests
        self._num_workers = num_workers
        self._window = _Window(WorkBatch.joined([]))
        self._next_row = 0  # In the window.
        self._carried_over: list[WorkBatch] = []  # Read already, but left to the next window.

    @property
    def is_empty(self) -> bool:
        """Whether every request has been handed out. It reads the next window if it must."""
        if self._next_row == len(self._window.work):
            self._window = _Window(_sorted_by_opening(self._read_window()))
            self._next_row = 0
        return not self._window.work

    def take(self) -> WorkBatch | None:
        """Return the next batch, or None at the end."""
        if self.is_empty:
            return None
        max_requests = BATCH_REQUESTS
        if self._num_workers > 1:
            fair_share = self._num_left // (_BATCHES_PER_WORKER * self._num_workers)
            max_requests = min(max(fair_share, 1), BATCH_REQUESTS)
        start = self._next_row
        self._next_row = self._window.end_of_batch(start, max_requests)
        self._num_left -= self._next_row - start
        return self._window.work.slice(start, self._next_row)

    def _read_window(self) -> WorkBatch:
        """Return the next requests in the manifest's order, without parting those about one document."""
        pieces = self._carried_over
        self._carried_over = []
        num_requests = sum(map(len, pieces))
        num_characters = 0
        for piece in self._work:
            pieces.append(piece)
            num_requests += len(piece)
            num_characters += _Window(piece).num_characters
            if num_requests < WINDOW_REQUESTS and num_characters < WINDOW_CHARACTERS:
                continue
            work = WorkBatch.joined(pieces)
            last_document_start = _start_of_last_document(work)
            if last_document_start > 0:  # The next piece may have more questions about that document.
                self._carried_over = [work.slice(last_document_start, len(work))]
                return work.slice(0, last_document_start)
            if num_requests >= _LONGEST_WINDOW:
                break
        return WorkBatch.joined(pieces)


class _Window:
    """Requests in a fixed order, with the rows at which a batch may end."""

    def __init__(self, work: WorkBatch) -> None:
        self.work = work
        templates, template_of_row = _distinct_templates(work)
        follows_same_document = _follow_same_document(work, templates, template_of_row)
        self._cuts = np.append(np.flatnonzero(~follows_same_document), len(work))

        question_sizes = np.array([_question_size(template) for template in templates], np.int64)
        image_sizes = np.array([_IMAGE_CHARACTERS * len(template.images) for template in templates], np.int64)
        text_sizes = np.array([len(document) if document else 0 for document in work.documents], np.int64)
        document_sizes = text_sizes + image_sizes[template_of_row]
        document_sizes[follows_same_document] = 0
        self._characters_before = np.append(0, np.cumsum(question_sizes[template_of_row] + document_sizes))

    @property
    def num_characters(self) -> int:
        """The size of its prompts, in which a shared document counts once."""
        return int(self._characters_before[-1])

    def end_of_batch(self, start: int, max_requests: int) -> int:
        """Return the row after the batch that begins at `start`."""
        full_at = self._characters_before.searchsorted(self._characters_before[start] + BATCH_CHARACTERS)
        earliest_end = min(start + max_requests, int(full_at), len(self.work))
        return int(self._cuts[self._cuts.searchsorted(earliest_end)])


class _Opening(NamedTuple):
    """What a template's prompts hold before and after their document, in a form that can be sorted."""

    before_document: tuple[Any, ...]
    after_document: tuple[Any, ...]


def _sorted_by_opening(work: WorkBatch) -> WorkBatch:
    templates, template_of_row = _distinct_templates(work)
    openings = [_opening_of(template) for template in templates]
    opening_of_row = map(openings.__getitem__, template_of_row.tolist())
    keys = [
        (opening.before_document, document or "", opening.after_document)
        for opening, document in zip(opening_of_row, work.documents, strict=True)
    ]
    return work.take(sorted(range(len(work)), key=keys.__getitem__))


def _opening_of(template: Query) -> _Opening:
    texts = _texts_of(template)
    leading_texts = texts if template.settings.layout == "question-first" else []
    images = [(image.sha256, image.at) for image in template.images]
    return _Opening(
        before_document=(template.settings.system or "", leading_texts),
        after_document=(images, texts, template.prompt_token_ids or []),
    )


def _distinct_templates(work: WorkBatch) -> tuple[list[Query], np.ndarray]:
    """Return each template once, and for each request the number of its own."""
    first_rows, template_of_row = group_rows(list(map(id, work.templates)))
    return [work.templates[row] for row in first_rows], template_of_row


def _follow_same_document(work: WorkBatch, templates: list[Query], template_of_row: np.ndarray) -> np.ndarray:
    """Return, for each request, whether the one before it starts its prompt with the same document."""
    follows = np.zeros(len(work), bool)
    if len(work) < 2:
        return follows
    is_document_first = np.array([template.settings.layout == "document-first" for template in templates])
    has_images = np.array([bool(template.images) for template in templates])
    has_document = np.fromiter(map(bool, work.documents), bool) | has_images[template_of_row]
    starts_with_document = has_document & is_document_first[template_of_row]
    follows[1:] = starts_with_document[:-1] & np.fromiter(map(operator.eq, work.documents, work.documents[1:]), bool)
    if has_images.any():
        images: list[tuple[Image, ...]] = [template.images for template in work.templates]
        follows[1:] &= np.fromiter(map(operator.eq, images, images[1:]), bool)
    return follows


def _start_of_last_document(work: WorkBatch) -> int:
    """Return the first of the rows at the end that are about one document. Without a document, that is the last row."""
    follows_same_document = _follow_same_document(work, *_distinct_templates(work))
    return int(np.flatnonzero(~follows_same_document)[-1])


def _texts_of(template: Query) -> list[str]:
    if template.messages is not None:
        return [message["content"] for message in template.messages]
    return [template.prompt or template.question or "", *(template.choices or [])]


def _question_size(template: Query) -> int:
    """Return about how many characters its prompt has besides the document."""
    return sum(map(len, _texts_of(template))) + _TOKEN_CHARACTERS * len(template.prompt_token_ids or [])
