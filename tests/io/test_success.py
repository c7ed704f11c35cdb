"""A writer and a finisher in seeded interleavings of their steps, with a look at the folder after each.

The writer adds a "part", which is an Arrow file of rows. The finisher marks the output complete with the file _SUCCESS.
That mark must never stand beside a part that the finisher did not count.
"""

import os
import random
import threading

import pyarrow as pa
import pytest

from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA


class Interleaver:
    """Runs functions in threads, one step at a time. A step ends just before a call that `pausing` has wrapped."""

    def __init__(self):
        self._turn_of_thread = {}  # A thread goes on when its semaphore is released.
        self._step_done = threading.Semaphore(0)
        self._ended_threads = set()

    def pausing(self, function):
        def wait_then_call(*arguments, **keywords):
            turn = self._turn_of_thread.get(threading.current_thread())
            if turn is not None:
                self._step_done.release()
                turn.acquire()
            return function(*arguments, **keywords)

        return wait_then_call

    def steps(self, functions, rng):
        """Run the functions to their ends in a random order of steps, and yield after each step."""
        threads = [threading.Thread(target=self._run, args=[function], daemon=True) for function in functions]
        for thread in threads:
            self._turn_of_thread[thread] = threading.Semaphore(0)
            thread.start()
            self._step_done.acquire()
        while True:
            running = [thread for thread in threads if thread not in self._ended_threads]
            if not running:
                return
            self._turn_of_thread[rng.choice(running)].release()
            self._step_done.acquire()
            yield

    def _run(self, function):
        try:
            function()
        finally:
            self._ended_threads.add(threading.current_thread())
            self._step_done.release()


@pytest.fixture
def interleaver(monkeypatch):
    """An interleaver whose steps end at each rename, removal and listing."""
    interleaver = Interleaver()
    for name in ("replace", "unlink", "listdir", "scandir"):
        monkeypatch.setattr(os, name, interleaver.pausing(getattr(os, name)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return interleaver


def writer_and_finisher(folder, part, only_moves_rows):
    """Return a function that adds the part, and one that marks the job complete if it has no parts."""

    def write():
        folder.add_part(part, pa.Table.from_pylist([{"id": "1"}], SCHEMA), only_moves_rows)

    def finish():
        folder.success.mark({}, parts_are_as_seen=lambda: not folder.parts())

    return write, finish


@pytest.mark.parametrize("only_moves_rows", [False, True])
def test_success_never_stands_beside_a_part_that_it_did_not_see(tmp_path, interleaver, only_moves_rows):
    was_ever_marked = False
    for seed in range(300):
        folder = OutputFolder(tmp_path / str(seed))
        folder.create()
        part = folder.path / "part-a.arrow"
        for _ in interleaver.steps(writer_and_finisher(folder, part, only_moves_rows), random.Random(seed)):
            if folder.success.read() is not None:
                was_ever_marked = True
                assert not part.exists(), seed
        assert part.exists()
    assert was_ever_marked


def test_a_mark_that_went_by_an_old_listing_is_taken_back(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.create()
    # The parts look unchanged until the marker is in place, and changed from then on.
    assert not folder.success.mark({}, parts_are_as_seen=lambda: folder.success.read() is None)
    assert folder.success.read() is None
