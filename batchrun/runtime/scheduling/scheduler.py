"""Decides what each step computes, from token ids and counts alone."""

from collections import deque
from collections.abc import Callable
from itertools import islice, repeat, takewhile
from typing import Any, Generic

import numpy as np

from batchrun.runtime.scheduling.cache_manager import CacheManager
from batchrun.runtime.scheduling.lanes import Lanes, Sequence, Task
from batchrun.runtime.scheduling.layout import lay_out
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import NUM_STAGES, ROOT, Run

# Smaller chunks cut a full cache into so many runs that attention slows, and they raise the batch only a little.
_LEAST_CHUNK = 128
_FORECAST_MEMORY = 16  # In generations.

Moves = list[tuple[int, int]]  # From, and to.


class Scheduler(Generic[Task]):
    """Continuous batching with chunked prefill.

    Sequences are admitted depth first, so those that share a prefix run together and it is freed when the last one
    ends. A generation reserves slots as it grows. When there are none, the youngest is preempted: it waits again, at
    the front, with all its tokens as a prompt. To keep that rare, admission leaves room for the growth it expects.
    """

    def __init__(
        self, cache_slots: int, step_tokens: int, max_batch: int, share: bool = True, num_states: int = 0
    ) -> None:
        self.cache = CacheManager(cache_slots, num_states)
        self.lanes: Lanes[Task] = Lanes(max_batch + 1, cache_slots)  # The last to be admitted may bring a companion.
        self.step_tokens = step_tokens
        self.max_batch = max_batch
        self.share = share
        self.num_added = self.num_waiting_tokens = self.num_preemptions = 0
        self.held_from: int | None = None  # Sequences from this serial number on are not yet to be admitted.
        self._root = Run(None, 0, [], 0)
        self._waiting: dict[Run, Sequence[Task]] = {}
        self._running: dict[Sequence[Task], None] = {}  # The oldest first, and without companions.
        self._prefilling: list[deque[Sequence[Task]]] = [deque() for _ in range(NUM_STAGES)]
        self._guessing: list[Sequence[Task]] = []
        # The last runs of prefixes that outlast their sequences, the longest unused first. They are found by their
        # tokens, since a run with a recurrent state can lose its place among the branches.
        self._kept: dict[tuple[int, ...], Run] = {}
        self._forecast = float(_LEAST_CHUNK)  # The tokens that generations have lately written.

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def emptied(self, shrink: int = 1) -> "Scheduler[Task]":
        """An empty scheduler over the same cache, with steps that are smaller by that factor."""
        sizes = self.step_tokens // shrink, max(self.max_batch // shrink, 1)
        return Scheduler(self.cache.slots.capacity, *sizes, self.share, self.cache.states.capacity)

    def add(
        self,
        task: Task,
        prompt: list[int],
        room: int = 0,
        origin: Any = None,
        num_read: int = 1,
        companion: list[int] | None = None,
        num_kept: int = 0,
    ) -> Sequence[Task]:
        """`room` is the most tokens that it may be extended with. With all of them, it must fit the cache alone.

        Its first `num_kept` tokens stay in the cache after it, until their room is needed.
        """
        if sum(len(each) + room for each in (prompt, companion) if each) > self.cache.slots.capacity:
            raise ValueError("the sequence is larger than the cache")
        num_shareable = len(prompt) - num_read if self.share else 0
        num_kept = min(num_kept, num_shareable)
        kept, num_new = self._keep(prompt[:num_kept], origin) if num_kept else (self._root, 0)
        parent, num_more = kept.insert(prompt[num_kept:num_shareable], origin, self.lanes.note_split)
        for run in parent.lineage():
            run.num_users += 1
        leaf = _private_run(parent, prompt[num_shareable:], origin)
        sequence = Sequence(
            task, leaf, leaf, len(prompt), room, num_new + num_more + leaf.size, num_read, self.num_added
        )
        if companion:
            other = _private_run(self._root, list(companion), None)
            sequence.companion = Sequence(task, other, other, len(companion), room)
        self.num_added += 1
        self._wait(sequence)
        return sequence

    def reserve(self) -> bool:
        """Finds a slot for the token that each decoding sequence will take next. False if some had to go without."""
        lanes = self.lanes
        for lane in np.flatnonzero(lanes.is_due & (lanes.num_spare == 0) & (lanes.room > 0)).tolist():
            while not self.cache.slots.num_free:
                if not self._drop_idle_prefix():
                    return False
            sequence = lanes.sequences[lane]
            sequence.leaf = self.cache.grow(sequence.leaf, _chunk(int(lanes.num_written[lane]), int(lanes.room[lane])))
            lanes.note_slots(sequence)
        return True

    def preempt(self, warn: Callable[[Sequence[Task]], object]) -> None:
        """Frees some slots. The newest tokens must be known. `warn` gets a sequence that is about to lose its lane."""
        self._drop_prefixes([*self._kept])
        if len(self._running) == 1:
            (alone,) = self._running
            self.cache.evict(self._root, kept=set(alone.leaf.lineage()))
            return
        warn(victim := next(filter(self._can_preempt, reversed(self._running))))
        self.num_preemptions, victim.was_preempted = self.num_preemptions + 1, True
        for each in victim.with_companion:
            if self.lanes.is_due[each.lane]:
                self.lanes.sync(each)
            else:
                self._prefilling[0].remove(each)
        self._stop(victim)
        for each in victim.with_companion:
            own = list(takewhile(lambda run: run.num_users == 1, each.leaf.lineage()))
            parent, tokens = own[-1].parent, [token for run in reversed(own) for token in run.tokens]
            assert parent is not None
            for run in own:
                self._leave(run)
            if idle := [run for run in parent.lineage() if not run.num_running]:
                self.cache.evict(idle[-1])
            each.leaf, each.num_new_tokens = _private_run(parent, tokens, each.leaf.origin), len(tokens)
        self._wait(victim, is_first=True)

    def schedule(self) -> tuple[Step, list[Sequence[Task]]]:
        """The next step, and the sequences whose end it reaches. Each must then be extended, deepened or finished.

        `reserve` must have succeeded since any was last extended. The step is empty if none can run yet.
        """
        stage = 1 if self._prefilling[1] else 0
        ready, self._guessing = self._guessing, []
        work = {run: 1 for sequence in ready for run in _newest_and_guesses(sequence)}
        self.lanes.is_due[[each.lane for each in ready]] = False
        lanes, decoding = self.lanes.take_due() if stage == 0 else (np.empty(0, np.int64), None)
        read, budget = dict(work), max(self.step_tokens - len(work) - len(lanes), 1)
        prefilling = self._prefilling[stage]
        while budget > 0 and (prefilling or (stage == 0 and self._admit())):
            budget, is_whole = _prefill(prefilling[0], stage, work, budget)
            if is_whole:
                ready.append(sequence := prefilling.popleft())
                read[sequence.tail] = sequence.num_read
        step = lay_out(work, read, stage, decoding)
        step.lanes = lanes
        for run, count in work.items():
            run.num_computed[stage] += count
        return step, self.lanes.sequences[lanes].tolist() + ready

    def room_for_guesses(self, sequence: Sequence[Task], num_guessing: int = 1) -> int:
        """They lie in its tail's spare slots, and leave one for the token after them. It syncs the tail."""
        room, num_spare = int(self.lanes.room[sequence.lane]), int(self.lanes.num_spare[sequence.lane])
        most = min(len(self.lanes.sync(sequence).spare_slots), num_spare - (num_spare < room))
        return min(most, self.cache.states.num_free // num_guessing) if self.cache.states.capacity else most

    def guess(self, sequence: Sequence[Task], guesses: list[tuple[int, int]]) -> None:
        """For the next step, which must be of the first stage."""
        sequence.guesses, states = guesses, self.cache.states
        sequence.guess_states = [states.take(1)[0] for _ in guesses] if states.capacity else []
        self._guessing.append(sequence)

    def accept(self, sequence: Sequence[Task], places: list[int]) -> tuple[Moves, Moves]:
        """Keeps these of its computed guesses, and drops the rest. Returns the moves of slots, and those of states."""
        moves = sequence.tail.adopt(places, [sequence.guesses[place][0] for place in places])
        self.lanes.room[sequence.lane] -= len(places)
        self.lanes.num_written[sequence.lane] += len(places)
        self.lanes.note_tail(sequence)
        states, own = sequence.guess_states, sequence.tail.state
        for state in states:
            self.cache.states.give_back(state, 1)
        sequence.guesses, sequence.guess_states = [], []
        return moves, [(states[places[-1]], own)] if places and own is not None else []

    def shorten(self, sequence: Sequence[Task], count: int) -> None:
        """For pruning: its last `count` slots are spare again, and it has room for as many more tokens."""
        sequence.tail, sequence.is_pruned = self.lanes.sync(sequence).shorten(count), True
        self.lanes.room[sequence.lane] += count
        self.lanes.note_tail(sequence)

    def deepen(self, sequence: Sequence[Task]) -> None:
        """Takes its tokens through the second stage too: those that no other sequence has taken there."""
        self.lanes.sync(sequence)
        self._prefilling[1].append(sequence)

    def finish(self, sequence: Sequence[Task]) -> None:
        """With its companion. Slots are free at once, even if a step under way writes them: a device works in order."""
        if num_written := int(self.lanes.num_written[sequence.lane]):
            self._forecast += (num_written - self._forecast) / _FORECAST_MEMORY
        self._stop(sequence)
        for each in sequence.with_companion:
            each.is_finished = True
            for run in each.leaf.lineage():
                self._leave(run)

    def _keep(self, prefix: list[int], origin: Any) -> tuple[Run, int]:
        """As one more user of its runs. Returns the last of them, and how many tokens were new."""
        end, num_new = self._kept.pop(key := tuple(prefix), None), 0
        if end is None:
            end, num_new = self._root.insert(prefix, origin, self.lanes.note_split)
            for run in end.lineage():
                run.num_users += 1
        self._kept[key] = end
        return end, num_new

    def _drop_idle_prefix(self) -> bool:
        """False if no kept prefix is in the cache only for being kept."""
        return self._drop_prefixes(list(islice((key for key, end in self._kept.items() if end.num_users == 1), 1)))

    def _drop_prefixes(self, keys: list[tuple[int, ...]]) -> bool:
        """All go before an eviction, which knows only of the runs that sequences hold."""
        for key in keys:
            for run in self._kept.pop(key).lineage():
                self._leave(run)
        return bool(keys)

    def _wait(self, sequence: Sequence[Task], is_first: bool = False) -> None:
        self._waiting[sequence.leaf] = sequence
        self.num_waiting_tokens += sequence.num_new_tokens
        for run in sequence.leaf.lineage():
            assert run.parent is not None
            if is_first:
                run.parent.waiting = {run: None} | run.parent.waiting
            run.parent.waiting[run] = None

    def _admit(self) -> bool:
        if not self._waiting or self.lanes.num_taken >= self.max_batch:
            return False
        leaf = self._root
        while leaf.waiting:
            leaf = next(iter(leaf.waiting))
        sequence = self._waiting[leaf]
        if self.held_from is not None and sequence.serial >= self.held_from:
            return False
        together = sequence.with_companion
        leaves, chunk = [each.leaf for each in together], _chunk(leaf.end - sequence.prompt_length, sequence.room)
        for each in leaves:
            each.size, each.ends_path = len(each.tokens) + chunk, not chunk
        if self.cache.states.capacity:
            self._save_states(leaf, self.cache.states.capacity - len(together) + 1)
        headroom = self._expected_growth() if self._running else 0
        while not (fits := self.cache.can_place(leaves, headroom)) and self._drop_idle_prefix():
            pass
        if not fits and self._running:
            return False
        if not fits:
            self._drop_prefixes([*self._kept])
            self.cache.evict(self._root, kept=set(leaf.lineage()))
            if not self.cache.can_place(leaves, 0):
                self.cache.evict(self._root)

        del self._waiting[leaf]
        self.num_waiting_tokens -= sequence.num_new_tokens
        for run in leaf.lineage():
            if run.parent is not None and not run.waiting:
                del run.parent.waiting[run]
        self._start(sequence)
        return True

    def _expected_growth(self) -> int:
        """The slots that running sequences will still take, if they write as much as others have."""
        lanes = self.lanes
        return int((np.minimum(self._forecast - lanes.num_written, lanes.room) - lanes.num_spare).clip(0).sum())

    def _start(self, sequence: Sequence[Task]) -> None:
        for each in sequence.with_companion:
            num_cached = self.cache.place(each.leaf)
            each.num_reused_tokens = each.num_reused_tokens if sequence.was_preempted else num_cached
            each.tail = next(run for run in each.leaf.lineage() if run.tokens)
            for run in each.leaf.lineage():
                run.num_running += 1
            self._prefilling[0].append(each)
        self.lanes.enter(sequence)
        self._running[sequence] = None

    def _stop(self, sequence: Sequence[Task]) -> None:
        del self._running[sequence]
        for each in sequence.with_companion:
            self.lanes.leave(each)
            for run in each.leaf.lineage():
                run.num_running -= 1

    def _can_preempt(self, sequence: Sequence[Task]) -> bool:
        """Not if its owner has yet to act on its logits. A pruned one has all the slots that it will ever need."""
        together = sequence.with_companion
        is_decoding = all(self.lanes.is_due[each.lane] for each in together)
        return not sequence.is_pruned and (is_decoding or all(each in self._prefilling[0] for each in together))

    def _leave(self, run: Run) -> None:
        run.num_users -= 1
        if run.num_users == 0:
            self.cache.release(run)
            if run.parent is not None and run.is_shareable:
                del run.parent.branches[run.tokens[0]]

    def _save_states(self, leaf: Run, most: int) -> None:
        """The next leaf takes in the runs that only it uses, and shared ones too if its path would never fit."""
        while (parent := leaf.parent) and (above := parent.parent):
            is_own = parent.num_users == 1 and parent.slot is None
            if not is_own and len(list(leaf.lineage())) <= most:
                return
            del parent.waiting[leaf]
            if not parent.waiting:
                del above.waiting[parent]
            above.waiting = {leaf: None} | above.waiting
            self._leave(parent)
            leaf.parent, leaf.position = above, parent.position
            leaf.tokens, leaf.size = parent.tokens + leaf.tokens, parent.size + leaf.size


def _chunk(num_written: int, room: int) -> int:
    """The slots to reserve at once. It grows with the generation, so that a long one lies in few runs."""
    return min(max(num_written // 4, _LEAST_CHUNK), room)


def _private_run(parent: Run, tokens: list[int], origin: Any) -> Run:
    return Run(parent, parent.position + parent.size, tokens, len(tokens), origin, num_users=1)


def _newest_and_guesses(sequence: Sequence[Task]) -> list[Run]:
    runs = [sequence.tail]
    states = sequence.guess_states or repeat(None)
    for (token, parent), slot, state in zip(sequence.guesses, sequence.tail.spare_slots, states, strict=False):
        runs.append(runs[parent - ROOT].guess(token, slot, state))
    return runs


def _prefill(sequence: Sequence[Task], stage: int, work: dict[Run, int], budget: int) -> tuple[int, bool]:
    """Adds its tokens to `work`. Returns the budget that is left, and whether they were all that it lacked."""
    first_read = sequence.prompt_length - sequence.num_read
    for run in reversed(list(sequence.tail.lineage())):
        done = run.num_computed[stage] + work.get(run, 0)
        if (missing := len(run.tokens) - done) > 0:
            count = min(missing, max(budget, 0))
            if sequence.num_read > 1 and run.position + done + count > first_read:
                count = missing
            if count > 0:
                work[run] = work.get(run, 0) + count
                budget -= count
            if count < missing:
                return budget, False
    return budget, True
