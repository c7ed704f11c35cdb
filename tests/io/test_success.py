"""Tests the race between adding rows to an output folder and marking it complete.

A writer adds a "part", which is an Arrow file of rows, while a finisher creates the marker file _SUCCESS. The marker
must never exist together with a part that the finisher did not see. The two run in many seeded random interleavings,
and the folder is checked after every step.
"""

import os
import random
import threading

import pyarrow as pa
import pytest

from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA
from tests.support.cases import slow_after


class Interleaver:
    """Runs functions in threads, one step at a time. A step ends just before a call that `pausing` has wrapped."""

    def __init__(self):
        self._turn_of_thread = {}  # Each thread has a semaphore, which is released to let it run one step.
        self._step_done = threading.Semaphore(0)
        self._ended_threads = set()

    def pausing(self, function):
        """Wrap `function` so that our threads wait for their turn before calling it. Other threads do not wait."""

        def wait_then_call(*arguments, **keywords):
            turn = self._turn_of_thread.get(threading.current_thread())
            if turn is not None:
                self._step_done.release()
                turn.acquire()
            return function(*arguments, **keywords)

        return wait_then_call

    def steps(self, functions, rng):
        """Run the functions to completion, picking a random thread for each step, and yield after each step."""
        threads = [threading.Thread(target=self._run, args=[function], daemon=True) for function in functions]
        for thread in threads:
            self._turn_of_thread[thread] = threading.Semaphore(0)
            thread.start()
            self._step_done.acquire()  # Wait until the new thread reaches its first pause.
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
    """Return an interleaver that pauses before each rename, file removal and directory listing."""
    interleaver = Interleaver()
    for name in ("replace", "unlink", "listdir", "scandir"):
        monkeypatch.setattr(os, name, interleaver.pausing(getattr(os, name)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Syncing would only slow the test down.
    return interleaver


def writer_and_finisher(folder, part, only_moves_rows):
    """Return a function that adds the part, and one that marks the job complete if it has no parts.

    `only_moves_rows` writes the part as compaction does, which hides the marker instead of deleting it.
    """

    def write():
        folder.add_part(part, pa.Table.from_pylist([{"id": "1"}], SCHEMA), only_moves_rows)

    def finish():
        folder.success.mark({}, parts_unchanged=lambda: not folder.parts())

    return write, finish


@pytest.mark.parametrize("only_moves_rows", [False, True])
@pytest.mark.parametrize("seeds", slow_after(1, [range(100), range(100, 300)]), ids=str)
def test_the_marker_never_coexists_with_a_part_that_the_finisher_did_not_see(
    tmp_path, interleaver, only_moves_rows, seeds
):
    was_ever_marked = False
    for seed in seeds:
        folder = OutputFolder(tmp_path / str(seed))
        folder.create()
        part = folder.path / "part-a.arrow"
        for _ in interleaver.steps(writer_and_finisher(folder, part, only_moves_rows), random.Random(seed)):
            if folder.success.read() is not None:
                was_ever_marked = True
                assert not part.exists(), seed
        assert part.exists()
    assert was_ever_marked


def test_a_marker_based_on_a_stale_listing_is_removed(tmp_path):
    folder = OutputFolder(tmp_path)
    folder.create()
    # The parts look unchanged until the marker is in place, and changed from then on.
    assert not folder.success.mark({}, parts_unchanged=lambda: folder.success.read() is None)
    assert folder.success.read() is None
