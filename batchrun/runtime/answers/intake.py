"""Queries that are yet to be tokenised. Spreading that work over steps keeps a device from waiting for it."""

import time
from collections import deque

from batchrun.core.requests import Query
from batchrun.runtime.answers.branches import Branches, Key


class Intake:
    def __init__(self, branches: Branches) -> None:
        self.backlog: deque[tuple[int, Key, Query]] = deque()
        self._branches = branches

    def submit_for(self, seconds: float) -> None:
        """Adds queries to the tree until the time is up: one at least.

        While others are to come, the newest is held back, so that the prefix which the next may share is not freed.
        A run with a recurrent state cannot be split later, so there all that mostly share with the newest are held.
        """
        scheduler, deadline = self._branches.scheduler, time.perf_counter() + seconds
        while self.backlog:
            if branches := self._branches.submit(*self.backlog.popleft()).branches:
                path = branches[0].path
                joins = scheduler.cache.states.capacity and 2 * path.num_new_tokens < path.prompt_length
                if scheduler.held_from is None or not joins:
                    scheduler.held_from = path.serial
            if time.perf_counter() >= deadline:
                break
        if not self.backlog:
            scheduler.held_from = None
