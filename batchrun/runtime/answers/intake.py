"""Holds the queries that the engine has accepted and not yet tokenised.

The engine tokenises a few of them between steps, so that the device never waits for all of them.
"""

import time
from collections import deque

from batchrun.core.requests import Query
from batchrun.runtime.answers.branches import Branches, Key
from batchrun.runtime.answers.tasks import Path


class Intake:
    """The engine's backlog, which it moves into the radix tree between steps."""

    def __init__(self, branches: Branches) -> None:
        self.backlog: deque[tuple[int, Key, Query]] = deque()  # Each starts with its request id.
        self._branches = branches

    def submit_for(self, seconds: float) -> None:
        """Add queries to the tree until the time is up, and at least one."""
        deadline = time.perf_counter() + seconds
        while self.backlog:
            request_id, key, query = self.backlog.popleft()
            task = self._branches.submit(request_id, key, query)
            if task.branches:
                self._hold_back(task.branches[0].path)
            if time.perf_counter() >= deadline:
                break
        if not self.backlog:
            self._branches.scheduler.held_from = None

    def _hold_back(self, newest: Path) -> None:
        """Keep the newest query from running while others are to come, so that a prefix they may share is not freed.

        A radix node with a recurrent state cannot be split later. So in a recurrent model, the queries that are
        held already stay held if the newest shares most of its prompt.
        """
        scheduler = self._branches.scheduler
        is_recurrent = scheduler.cache.states.capacity > 0
        is_mostly_shared = 2 * newest.num_new_tokens < newest.prompt_length
        joins_held = is_recurrent and is_mostly_shared
        if scheduler.held_from is None or not joins_held:
            scheduler.held_from = newest.serial
