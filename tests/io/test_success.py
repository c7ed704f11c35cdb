"""A writer and a finisher in seeded interleavings of their steps, with a look at the folder after each."""

import os
import random
import threading

import pyarrow as pa
import pytest

from batchrun.io.folder import OutputFolder
from batchrun.io.schema import SCHEMA


@pytest.mark.parametrize("only_moves_rows", [False, True])
def test_success_never_stands_beside_a_part_that_it_did_not_see(tmp_path, monkeypatch, only_moves_rows):
    turns, paused = {}, threading.Semaphore(0)

    def in_turn(call):
        def step(*arguments, **named):
            if turn := turns.get(threading.current_thread()):
                paused.release()
                turn.acquire()
            return call(*arguments, **named)

        return step

    for name in ("replace", "unlink", "listdir", "scandir"):
        monkeypatch.setattr(os, name, in_turn(getattr(os, name)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    marked = 0
    for seed in range(300):
        chance, folder = random.Random(seed), OutputFolder(tmp_path / str(seed))
        folder.create()
        part, ended = folder.path / "part-a.arrow", []

        def write(folder=folder, part=part):
            folder.add_part(part, pa.Table.from_pylist([{"id": "1"}], SCHEMA), only_moves_rows)

        def finish(folder=folder):
            folder.success.mark({}, lambda: not folder.parts())

        def run(work, ended=ended):
            try:
                work()
            finally:
                ended.append(threading.current_thread())
                paused.release()

        threads = [threading.Thread(target=run, args=[work], daemon=True) for work in (write, finish)]
        for thread in threads:
            turns[thread] = threading.Semaphore(0)
            thread.start()
            paused.acquire()
        while running := [thread for thread in threads if thread not in ended]:
            turns[chance.choice(running)].release()
            paused.acquire()
            marked += folder.success.read() is not None
            assert not (part.exists() and folder.success.read() is not None), seed
        assert part.exists()
    assert marked


def test_a_mark_that_went_by_an_old_listing_is_taken_back(tmp_path):
    (folder := OutputFolder(tmp_path)).create()
    assert not folder.success.mark({}, lambda: folder.success.read() is None)
    assert folder.success.read() is None
