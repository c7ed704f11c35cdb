"""Tests that requests which share a long prefix become neighbours, however far apart they lie in a job."""

import random
from itertools import groupby

import pytest

import batchrun
from batchrun.core.request_batch import RequestBatch
from batchrun.core.requests import Query, Request
from batchrun.core.settings.table import Settings
from batchrun.jobs import prompt_order
from batchrun.jobs.workers import batching
from tests.support.models import prose


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(batching, "WINDOW_REQUESTS", 50)


def scattered_documents():
    """Return 1,000 documents in a random order. A tenth are short, and the others are 30 long ones, 30 times each."""
    documents = [f"{number % 30} ".ljust(300, "x") for number in range(900)] + list(map(str, range(100)))
    random.Random(0).shuffle(documents)
    return documents


def reordered(documents, scratch):
    """Return the place and the document of each request, in their new order."""
    queries = [Query(Settings(), document=document, question="q") for document in documents]
    requests = RequestBatch.of_requests([Request("id", None, "", "{}", "", query, "generation") for query in queries])
    all_places = [list(range(start, start + 20)) for start in range(0, len(documents), 20)]
    batches = [(places, requests.take(places)) for places in all_places]
    placed = []
    for places, batch in prompt_order.in_prompt_order(batches, scratch):
        placed += zip(places, batch.documents, strict=True)
    return placed


def num_stretches(placed):
    """Return how many times a long document would have to be read."""
    return len(list(groupby(document for _, document in placed if len(document) == 300)))


def test_each_long_document_comes_in_one_stretch_and_no_file_is_left(small_windows, tmp_path):
    documents = scattered_documents()
    placed = reordered(documents, tmp_path)
    assert sorted(placed) == list(enumerate(documents))
    assert num_stretches(placed) == 30
    assert not list(tmp_path.iterdir())


def test_a_job_past_the_limit_on_disk_is_sorted_in_stretches(small_windows, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_order, "_MAX_BYTES", batching.WINDOW_CHARACTERS + 200_000)
    documents = scattered_documents()
    placed = reordered(documents, tmp_path)
    assert sorted(placed) == list(enumerate(documents))
    assert 30 < num_stretches(placed) < 200


def test_no_request_is_lost_if_nothing_can_be_written(small_windows, tmp_path):
    documents = scattered_documents()
    assert sorted(reordered(documents, tmp_path / "missing")) == list(enumerate(documents))


def test_a_job_reads_each_document_once_when_its_questions_lie_windows_apart(
    job, small_windows, warm_workers, monkeypatch
):
    monkeypatch.setattr("batchrun.manifests.batch_parser._MAX_REQUESTS", 10)
    monkeypatch.setattr(batching, "BATCH_REQUESTS", 10)
    documents = [prose(seed, 100) for seed in range(60)]
    job.write(
        [{"document": text, "question": question, "choices": ["a", "b"]} for question in "xy" for text in documents]
    )
    batchrun.run(job.manifest, model=job.model, output=job.output)
    assert sum(row["reused_tokens"] >= 100 for row in job.rows().values()) == 60
