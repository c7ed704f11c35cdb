"""Holds the queries that the engine has accepted and not yet tokenised.

The engine tokenises a few of them between steps, so that the device is not idle while a large backlog is tokenised.
"""

import time
from collections import deque
from typing import NamedTuple

from batchrun.core.requests import Query
from batchrun.runtime.answers.branches import Branches, Key
from batchrun.runtime.answers.tasks import Path
from batchrun.runtime.prompts.read_ahead import Passage, ReadAhead
from batchrun.runtime.prompts.renderer import Renderer


class Waiting(NamedTuple):
    request_id: int
    key: Key
    query: Query
    passage: Passage | None = None


class Intake:
    """The engine's backlog, which it moves into the radix tree between steps."""

    def __init__(self, branches: Branches, renderer: Renderer) -> None:
        self.backlog: deque[Waiting] = deque()
        self._branches = branches
        self._renderer = renderer
        self._read_ahead = ReadAhead(renderer.tokenizer)

    def add(self, request_id: int, key: Key, query: Query, reads_ahead: bool) -> None:
        """Queue a query. With `reads_ahead`, other threads start to tokenise its document."""
        passage = self._read_ahead.start(query) if reads_ahead and self._renderer.has_tokenizer else None
        waiting = Waiting(request_id, key, query, passage)
        if query.condition:  # Its document is in the KV cache, but not for long.
            self.backlog.appendleft(waiting)
        else:
            self.backlog.append(waiting)

    def submit_for(self, seconds: float) -> None:
        """Tokenise queries and add them to the tree for about `seconds`. At least one is added, if any is waiting."""
        deadline = time.perf_counter() + seconds
        while self.backlog:
            request_id, key, query, passage = self.backlog.popleft()
            self._renderer.expect(passage)
            task = self._branches.submit(request_id, key, query)
            if task.branches:
                self._hold_back(task.branches[0].path)
            if time.perf_counter() >= deadline:
                break
        if not self.backlog:
            self._branches.scheduler.held_from = None  # The backlog is empty, so release the queries held back.

    def _hold_back(self, newest: Path) -> None:
        """Stop the newest query from running yet, so that a prefix it may share with the backlog is not freed too soon.

        The scheduler admits no sequence whose serial number is `held_from` or higher. Normally only the newest query
        is held. But a radix node cannot be split once it has a recurrent state. So in a recurrent model, the queries
        that are already held stay held if more than half of the newest prompt was already in the tree.
        """
        scheduler = self._branches.scheduler
        is_recurrent = scheduler.cache.states.capacity > 0
        is_mostly_shared = 2 * newest.num_new_tokens < newest.prompt_length
        keeps_earlier_held = is_recurrent and is_mostly_shared
        if scheduler.held_from is None or not keeps_earlier_held:
            scheduler.held_from = newest.serial
