"""Cuts a stream of requests into work batches, keeping together those whose prompts start alike.

An engine can reuse a shared prefix only if it holds the requests at the same time. So the requests are read a window
(several thousand) at a time and sorted by their prompts, and the questions about one document stay in one batch.
`jobs/prompt_order.py` brings long requests together from further apart.

A request consists of a document and a template. The template is the rest of its query, such as the question and the
settings, and many requests share one template object. Sizes are in characters, because nothing is tokenised yet.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchrun.core.request_batch import group_rows
from batchrun.core.requests import Image, Query
from batchrun.jobs.workers.protocol import WorkBatch

# A window or a batch is full once it reaches either of its two limits.
WINDOW_REQUESTS = 8192
WINDOW_CHARACTERS = 32 << 20
BATCH_REQUESTS = 256
BATCH_CHARACTERS = 128 << 10
# A window whose requests are all about one document may grow past its usual limit, up to this many requests.
_MAX_WINDOW_REQUESTS = 4 * WINDOW_REQUESTS
# Batches shrink towards the end of a job to leave this many for each worker, so that the workers finish together.
_BATCHES_PER_WORKER = 4
# These rough estimates convert token ids and images to characters. An image counts as 1,000 tokens.
_CHARACTERS_PER_TOKEN = 4
_CHARACTERS_PER_IMAGE = 1000 * _CHARACTERS_PER_TOKEN


class WorkQueue:
    """Hands out a job's requests in batches."""

    def __init__(self, work: Iterator[WorkBatch], num_requests: int, num_workers: int) -> None:
        self._work = work
        self._num_left = num_requests
        self._num_workers = num_workers
        self._window = _Window(WorkBatch.joined([]))
        self._next_row = 0  # The first row of the window that has not been handed out.
        self._carried_over: list[WorkBatch] = []  # Requests that have been read, but belong to the next window.

    @property
    def is_empty(self) -> bool:
        """Whether every request has been handed out. If the current window is used up, this reads the next one."""
        if self._next_row == len(self._window.work):
            self._window = _Window(_sorted_by_prompt(self._read_window()))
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
        """Return the next window's requests in manifest order, keeping those about one document together."""
        batches = self._carried_over
        self._carried_over = []
        num_requests = sum(map(len, batches))
        num_characters = 0
        for batch in self._work:
            batches.append(batch)
            num_requests += len(batch)
            num_characters += _Window(batch).num_characters
            if num_requests < WINDOW_REQUESTS and num_characters < WINDOW_CHARACTERS:
                continue
            work = WorkBatch.joined(batches)
            last_document_start = _start_of_last_document(work)
            if last_document_start > 0:  # Hold back the last document, since more questions about it may follow.
                self._carried_over = [work.slice(last_document_start, len(work))]
                return work.slice(0, last_document_start)
            if num_requests >= _MAX_WINDOW_REQUESTS:
                break
        return WorkBatch.joined(batches)


class _Window:
    """Requests in a fixed order, with the rows at which a batch may end."""

    def __init__(self, work: WorkBatch) -> None:
        self.work = work
        templates, template_of_row = _distinct_templates(work.templates)
        follows_same_document = _follow_same_document(work, templates, template_of_row)
        # A batch may end only before a row that starts a new document, or at the end of the window.
        self._allowed_ends = np.append(np.flatnonzero(~follows_same_document), len(work))

        question_sizes = np.array([_question_size(template) for template in templates], np.int64)
        image_sizes = np.array([_CHARACTERS_PER_IMAGE * len(template.images) for template in templates], np.int64)
        lengths = np.array([len(document) if document else 0 for document in work.documents], np.int64)
        document_sizes = lengths + image_sizes[template_of_row]
        document_sizes[follows_same_document] = 0  # A shared document is computed once, so it counts once.
        # Item i is the total size of the rows before row i.
        self._characters_before = np.append(0, np.cumsum(question_sizes[template_of_row] + document_sizes))

    @property
    def num_characters(self) -> int:
        """The total size of the window's prompts, counting a shared document only once."""
        return int(self._characters_before[-1])

    def end_of_batch(self, start: int, max_requests: int) -> int:
        """Return the exclusive end of the batch that begins at `start`. It exceeds the limits to finish a document."""
        full_at = self._characters_before.searchsorted(self._characters_before[start] + BATCH_CHARACTERS)
        earliest_end = min(start + max_requests, int(full_at), len(self.work))
        return int(self._allowed_ends[self._allowed_ends.searchsorted(earliest_end)])


class _SortKey(NamedTuple):
    """The parts of a template's prompts that come before and after the document, as tuples that can be sorted."""

    before_document: tuple[Any, ...]
    after_document: tuple[Any, ...]


def prompt_keys(templates: Sequence[Query], documents: Sequence[str | None]) -> list[tuple[Any, ...]]:
    """Return a key for each request. Sorting by them makes neighbours of the prompts that start alike."""
    distinct, template_of_row = _distinct_templates(templates)
    template_keys = [_sort_key_of(template) for template in distinct]
    template_key_of_row = map(template_keys.__getitem__, template_of_row.tolist())
    return [
        (template_key.before_document, document or "", template_key.after_document)
        for template_key, document in zip(template_key_of_row, documents, strict=True)
    ]


def text_sizes(templates: Sequence[Query], documents: Sequence[str | None]) -> np.ndarray:
    """Return the size of what sets each request apart: its document and images, or else the rest of its prompt."""
    distinct, template_of_row = _distinct_templates(templates)
    image_sizes = np.array([_CHARACTERS_PER_IMAGE * len(template.images) for template in distinct], np.int64)
    question_sizes = np.array([_question_size(template) for template in distinct], np.int64)
    sizes = np.array([len(document or "") for document in documents], np.int64) + image_sizes[template_of_row]
    return np.where(sizes > 0, sizes, question_sizes[template_of_row])


def _sorted_by_prompt(work: WorkBatch) -> WorkBatch:
    keys = prompt_keys(work.templates, work.documents)
    return work.take(sorted(range(len(work)), key=keys.__getitem__))


def _sort_key_of(template: Query) -> _SortKey:
    texts = _texts_of(template)
    leading_texts = texts if template.settings.layout == "question-first" else []
    images = [(image.sha256, image.at) for image in template.images]
    return _SortKey(
        before_document=(template.settings.system or "", leading_texts),
        after_document=(images, texts, template.prompt_token_ids or []),
    )


def _distinct_templates(templates: Sequence[Query]) -> tuple[list[Query], np.ndarray]:
    """Return the distinct template objects, and for each request the index of its template among them."""
    first_rows, template_of_row = group_rows(list(map(id, templates)))
    return [templates[row] for row in first_rows], template_of_row


def _follow_same_document(work: WorkBatch, templates: list[Query], template_of_row: np.ndarray) -> np.ndarray:
    """Return, for each request, whether the previous request's prompt starts with this request's document."""
    follows = np.zeros(len(work), bool)
    if len(work) < 2:
        return follows
    is_document_first = np.array([template.settings.layout == "document-first" for template in templates])
    has_images = np.array([bool(template.images) for template in templates])
    has_document = np.fromiter(map(bool, work.documents), bool) | has_images[template_of_row]
    starts_with_document = has_document & is_document_first[template_of_row]
    has_same_text_as_next = np.fromiter(map(operator.eq, work.documents, work.documents[1:]), bool)
    follows[1:] = starts_with_document[:-1] & has_same_text_as_next
    if has_images.any():
        images: list[tuple[Image, ...]] = [template.images for template in work.templates]
        follows[1:] &= np.fromiter(map(operator.eq, images, images[1:]), bool)
    return follows


def _start_of_last_document(work: WorkBatch) -> int:
    """Return the row at which the final run of requests about one document starts, or else the last row."""
    follows_same_document = _follow_same_document(work, *_distinct_templates(work.templates))
    return int(np.flatnonzero(~follows_same_document)[-1])


def _texts_of(template: Query) -> list[str]:
    if template.messages is not None:
        return [message["content"] for message in template.messages]
    return [template.prompt or template.question or "", *(template.choices or template.texts or [])]


def _question_size(template: Query) -> int:
    """Estimate the number of characters in the template's prompt, excluding the document."""
    return sum(map(len, _texts_of(template))) + _CHARACTERS_PER_TOKEN * len(template.prompt_token_ids or [])
