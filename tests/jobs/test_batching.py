"""Tests that batching for the workers loses no request, and keeps the questions about one document together.

The queue reads a "window" of requests at a time, sorts it by prompt, and cuts it into batches.
"""

import random

from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.workers import batching
from batchrun.jobs.workers.protocol import WorkBatch

QUESTION = Query(Settings(), question="q")


def batches_for(documents, num_workers, chunk_size=1000):
    """Queue one question about each document, in chunks of `chunk_size`, and return the resulting batches."""
    count = len(documents)
    request_ids = list(range(count))
    row_ids = [str(number) for number in request_ids]
    question_ids = [None] * count
    work = WorkBatch(request_ids, row_ids, question_ids, [QUESTION] * count, documents)
    chunks = (work.slice(start, start + chunk_size) for start in range(0, count, chunk_size))
    queue = batching.WorkQueue(chunks, count, num_workers)
    return list(iter(queue.take, None))  # Take batches until it gives None.


def scattered_documents():
    documents = [f"document {number % 40}" for number in range(1000)]
    random.Random(0).shuffle(documents)
    return documents


def test_each_request_comes_once_with_its_own_document():
    documents = scattered_documents()
    batches = batches_for(documents, num_workers=3)
    submitted = []
    for batch in batches:
        submitted += [(request_id, query.document) for request_id, _, query in batch.submissions()]
    assert sorted(submitted) == list(enumerate(documents))


def test_scattered_rows_of_one_document_end_up_in_one_batch():
    batches = batches_for(scattered_documents(), num_workers=3)
    assert len(batches) > 3
    assert sum(len(set(batch.documents)) for batch in batches) == 40  # A split document would count twice.


def test_a_window_boundary_never_splits_a_document(monkeypatch):
    monkeypatch.setattr(batching, "WINDOW_REQUESTS", 20)
    batches = batches_for([f"document {number // 7}" for number in range(700)], num_workers=1, chunk_size=10)
    assert sum(map(len, batches)) == 700
    assert sum(len(set(batch.documents)) for batch in batches) == 100


def test_long_documents_make_small_batches():
    documents = [str(number).ljust(batching.BATCH_CHARACTERS // 2) for number in range(6)]
    assert [len(batch) for batch in batches_for(documents, num_workers=1)] == [2, 2, 2]
