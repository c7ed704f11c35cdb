"""Decides what each step computes, and which sequences hold the KV cache, from token ids and counts alone.

This is continuous batching with chunked prefill. A sequence goes through these states:

1. Waiting. `add` inserts its prompt into the radix tree (`tree.py`), where it shares any prefix with the others.
2. Prefilling. `schedule` admits it once its path fits the KV cache (`cache_manager.py`), gives it a batch slot
   (`batch_slots.py`), and computes the tokens that are not cached yet, as many in each step as the token budget allows.
3. Decoding. The caller gives it one token after each step (`BatchSlots.extend`), and `reserve` makes room for it.
4. Finished. `finish` frees the radix nodes that no other sequence uses.

Sequences are admitted in depth-first order of the tree, so those that share a prefix run together, and the prefix is
freed when the last one ends. When the KV cache runs out of slots, the most recently admitted sequence is preempted: it
returns to the front of the queue, and its tokens are recomputed like a prompt. To keep that rare, admission leaves
slots free for the expected growth of the running sequences.

Terms used here:

- A "slot" is the space for one token in the KV cache. A "batch slot" is the index of a running sequence.
- A sequence's "leaf" is its last radix node, and its "tail" is the node that holds its newest token.
- A "stage" is a range of layers. There is only one, unless the model has an early exit (see `tree.py`).
- Classifier-free guidance runs two sequences, or "streams", for one generation. The unguided one is the "companion" of
  the main one. The two are admitted, preempted and finished together.
"""

from collections import deque
from collections.abc import Callable
from itertools import repeat, takewhile
from typing import Any, Generic

import numpy as np

from batchrun.runtime.scheduling.batch_slots import BatchSlots, Sequence, Task
from batchrun.runtime.scheduling.cache_manager import CacheManager
from batchrun.runtime.scheduling.layout import lay_out
from batchrun.runtime.scheduling.step import Step
from batchrun.runtime.scheduling.tree import AFTER_EXIT, FIRST_STAGE, NUM_STAGES, ROOT, RadixNode

# The minimum number of slots that a generation reserves at a time. Smaller chunks fragment a full KV cache into enough
# nodes to slow attention down, and allow only a slightly larger batch.
_MIN_RESERVED_SLOTS = 128
# A long generation reserves its length so far, divided by this number.
_CHUNK_DIVISOR = 4
# The approximate number of finished generations in the moving average that forecasts a generation's length.
_FORECAST_WINDOW = 16

Moves = list[tuple[int, int]]  # Each is (from slot, to slot).


class Scheduler(Generic[Task]):
    """Schedules sequences in steps of about `step_tokens` tokens, with at most `max_batch` running at once.

    The KV cache has `cache_slots` slots, and there are `num_states` recurrent states (0 without recurrent layers).
    `share=False` turns prefix sharing off.
    """

    def __init__(
        self, cache_slots: int, step_tokens: int, max_batch: int, share: bool = True, num_states: int = 0
    ) -> None:
        self.cache = CacheManager(cache_slots, num_states)
        # There is one batch slot to spare, since the last sequence to be admitted may bring a companion.
        self.batch_slots: BatchSlots[Task] = BatchSlots(max_batch + 1, cache_slots)
        self.step_tokens = step_tokens
        self.max_batch = max_batch
        self.share = share
        self.num_added = 0
        self.num_waiting_tokens = 0
        self.num_preemptions = 0
        self.num_appended_tokens = 0  # Those that `extend_by` has been given since the last step.
        # Sequences with this serial number or a later one are not admitted yet. The caller sets it while more prompts
        # are to come, so that a prefix they may share is not freed before they arrive.
        self.held_from: int | None = None

        self._root = RadixNode(parent=None, position=0, tokens=[], size=0)
        # The waiting sequences, by their leaves. The order of admission is kept in the tree, in `RadixNode.waiting`.
        self._waiting: dict[RadixNode, Sequence[Task]] = {}
        # The running sequences as an ordered set, in order of admission. Companions are not listed.
        self._running: dict[Sequence[Task], None] = {}
        # For each stage, the running sequences that have several tokens to compute in it.
        self._prefilling: list[deque[Sequence[Task]]] = [deque() for _ in range(NUM_STAGES)]
        # The sequences whose draft tokens the next step verifies.
        self._speculating: list[Sequence[Task]] = []
        # The last node of each prefix that stays cached after its sequences finish, least recently used first. The key
        # is the prefix's tokens, because a node with a recurrent state can be replaced in its parent's `branches`, and
        # then a search of the tree would miss it.
        self._kept: dict[tuple[int, ...], RadixNode] = {}
        # A moving average of the lengths of finished generations.
        self._forecast_tokens = float(_MIN_RESERVED_SLOTS)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._running)

    def emptied(self, shrink: int = 1) -> "Scheduler[Task]":
        """Return an empty scheduler for the same KV cache, with `step_tokens` and `max_batch` divided by `shrink`."""
        return Scheduler(
            cache_slots=self.cache.slots.capacity,
            step_tokens=self.step_tokens // shrink,
            max_batch=max(self.max_batch // shrink, 1),
            share=self.share,
            num_states=self.cache.states.capacity,
        )

    # The life of a sequence.

    def add(
        self,
        task: Task,
        prompt: list[int],
        room: int = 0,
        origin: Any = None,
        num_read: int = 1,
        companion: list[int] | None = None,
        num_kept: int = 0,
        is_first: bool = False,
    ) -> Sequence[Task]:
        """Insert a prompt into the radix tree, and return its sequence, which then waits to be admitted.

        - `room` is the maximum number of tokens that may be appended. The full sequence must fit an empty KV cache.
        - `origin` is stored on the new nodes, for models that need more of the prompt than its token ids.
        - `num_read` is the number of tokens at the end of the prompt whose logits are needed.
        - `companion` is the prompt of the unguided stream, for classifier-free guidance.
        - `num_kept` is the length of a prefix that stays cached after the sequence ends, until its slots are needed.
        - `is_first` puts the sequence ahead of those that are waiting.
        """
        most_slots = sum(len(tokens) + room for tokens in (prompt, companion) if tokens)
        if most_slots > self.cache.slots.capacity:
            raise ValueError("the sequence is larger than the cache")

        # The prompt has three parts: the kept prefix, the rest of what can be shared, and the private end.
        num_shareable = len(prompt) - num_read if self.share else 0
        num_kept = min(num_kept, num_shareable)
        kept_end = self._root
        num_new_kept = 0
        if num_kept:
            kept_end, num_new_kept = self._keep_prefix(prompt[:num_kept], origin)
        shared_tokens = prompt[num_kept:num_shareable]
        shared_end, num_new_shared = kept_end.insert(shared_tokens, origin, on_split=self.batch_slots.note_split)
        for node in shared_end.lineage():
            node.num_users += 1
        leaf = _private_node(shared_end, prompt[num_shareable:], origin)

        sequence = Sequence(
            task=task,
            leaf=leaf,
            tail=leaf,
            prompt_length=len(prompt),
            room=room,
            num_new_tokens=num_new_kept + num_new_shared + leaf.size,
            num_read=num_read,
            serial=self.num_added,
        )
        if companion:
            companion_leaf = _private_node(self._root, list(companion), origin=None)
            sequence.companion = Sequence(
                task=task, leaf=companion_leaf, tail=companion_leaf, prompt_length=len(companion), room=room
            )
        self.num_added += 1
        self._enqueue(sequence, is_first)
        return sequence

    def reserve(self) -> bool:
        """Reserve a slot for the next token of each decoding sequence. Return False if the KV cache runs out."""
        batch_slots = self.batch_slots
        needs_slots = batch_slots.needs_decode & (batch_slots.num_spare == 0) & (batch_slots.room > 0)
        for batch_slot in np.flatnonzero(needs_slots).tolist():
            while not self.cache.slots.num_free:
                if not self._drop_idle_prefix():
                    return False
            sequence = batch_slots.sequences[batch_slot]
            num_written = int(batch_slots.num_written[batch_slot])
            room = int(batch_slots.room[batch_slot])
            sequence.leaf = self.cache.grow(sequence.leaf, _chunk_size(num_written, room))
            batch_slots.note_slots(sequence)
        return True

    def schedule(self) -> tuple[Step, list[Sequence[Task]]]:
        """Return the next step, and the sequences whose newest token it computes, in the order of their logits.

        The caller must then pass each of those to `BatchSlots.extend`, `extend_by`, `queue_layers_after_exit` or
        `finish`. `reserve` must have succeeded since any sequence was last extended. The step is empty if none can
        run yet.
        """
        stage = AFTER_EXIT if self._prefilling[AFTER_EXIT] else FIRST_STAGE
        num_to_compute: dict[RadixNode, int] = {}
        self.num_appended_tokens = 0

        # Sequences with draft tokens need logits for the newest token and for every draft token.
        ready = self._speculating
        self._speculating = []
        for sequence in ready:
            self.batch_slots.needs_decode[sequence.batch_slot] = False
            for node in _tail_and_draft_nodes(sequence):
                num_to_compute[node] = 1
        num_to_read = dict(num_to_compute)

        # The other decoding sequences are handled as arrays, without a Python loop.
        if stage == FIRST_STAGE:
            decoding_batch_slots, decoding = self.batch_slots.take_due()
        else:
            decoding_batch_slots = np.empty(0, np.int64)
            decoding = None

        # Prefill takes what is left of the token budget, and always makes some progress.
        budget = max(self.step_tokens - len(num_to_compute) - len(decoding_batch_slots), 1)
        prefilling = self._prefilling[stage]
        partly_read = None
        while budget > 0:
            if not prefilling:
                was_admitted = stage == FIRST_STAGE and self._admit_next()
                if not was_admitted:
                    break
            sequence = prefilling[0]
            budget, is_complete = _plan_prefill(sequence, stage, num_to_compute, budget)
            last_node = sequence.tail
            if sequence.num_read > 1:
                last_node, sequence.read_now = _planned_reads(sequence, stage, num_to_compute)
            if is_complete:
                ready.append(prefilling.popleft())
                num_to_read[last_node] = len(sequence.read_now)
            elif sequence.num_read > 1 and sequence.read_now:
                partly_read = sequence
                num_to_read[last_node] = len(sequence.read_now)

        step = lay_out(num_to_compute, num_to_read, stage, decoding)
        step.batch_slots = decoding_batch_slots
        step.partly_read = partly_read
        for node, count in num_to_compute.items():
            node.num_computed[stage] += count
        decoding_sequences = self.batch_slots.sequences[decoding_batch_slots].tolist()
        return step, decoding_sequences + ready

    def extend_by(self, sequence: Sequence[Task], tokens: list[int]) -> None:
        """Append several tokens, which must fit `BatchSlots.room_in_tail`. They are computed as a prompt is."""
        tail = self.batch_slots.sync(sequence)
        tail.tokens += tokens
        self.batch_slots.room[sequence.batch_slot] -= len(tokens)
        self.batch_slots.num_written[sequence.batch_slot] += len(tokens)
        self.batch_slots.note_tail(sequence)
        self._prefilling[FIRST_STAGE].appendleft(sequence)
        self.num_appended_tokens += len(tokens)

    def queue_layers_after_exit(self, sequence: Sequence[Task]) -> None:
        """Queue a sequence for the layers after the early exit. Shared tokens go through those layers only once."""
        self.batch_slots.sync(sequence)
        self._prefilling[AFTER_EXIT].append(sequence)

    def shorten(self, sequence: Sequence[Task], count: int) -> None:
        """Reclaim a sequence's last `count` slots after KV cache pruning, so that it can take `count` more tokens."""
        old_tail = self.batch_slots.sync(sequence)
        sequence.tail = old_tail.shorten(count)
        sequence.is_pruned = True
        self.batch_slots.room[sequence.batch_slot] += count
        self.batch_slots.note_tail(sequence)

    def finish(self, sequence: Sequence[Task]) -> None:
        """End a sequence and its companion.

        Their slots are freed at once. That is safe even if a step in flight still writes to them, because the device
        runs steps in order.
        """
        num_written = int(self.batch_slots.num_written[sequence.batch_slot])
        if num_written:
            self._forecast_tokens += (num_written - self._forecast_tokens) / _FORECAST_WINDOW
        self._stop(sequence)
        for stream in sequence.with_companion:
            stream.is_finished = True
            for node in stream.leaf.lineage():
                self._remove_user(node)

    # Speculative decoding.

    def room_for_draft(self, sequence: Sequence[Task], num_speculating: int = 1) -> int:
        """Return how many draft tokens a sequence can hold, when `num_speculating` sequences draft in the same step.

        Draft tokens use the tail's spare slots, and must leave a slot for the token that is sampled after them. As a
        side effect, this calls `BatchSlots.sync` on the sequence.
        """
        self.batch_slots.sync(sequence)
        most_tokens = self.batch_slots.room_in_tail(sequence.batch_slot)
        if self.cache.states.capacity:
            return min(most_tokens, self.cache.states.num_free // num_speculating)
        return most_tokens

    def set_draft(self, sequence: Sequence[Task], draft_tokens: list[tuple[int, int]]) -> None:
        """Add draft tokens, as (token, index of its parent), to the next step, which must be a FIRST_STAGE step."""
        sequence.draft_tokens = draft_tokens
        sequence.draft_states = []
        if self.cache.states.capacity:
            for _ in draft_tokens:
                state, _num_taken = self.cache.states.take(1)
                sequence.draft_states.append(state)
        self._speculating.append(sequence)

    def accept(self, sequence: Sequence[Task], places: list[int]) -> tuple[Moves, Moves]:
        """Keep the verified draft tokens whose indices in `sequence.draft_tokens` are `places`, and drop the rest.

        Return two lists of copies for the caller to make: one between KV cache slots, one between recurrent states.
        """
        accepted_tokens = [sequence.draft_tokens[place][0] for place in places]
        slot_moves = sequence.tail.adopt(places, accepted_tokens)
        self.batch_slots.room[sequence.batch_slot] -= len(places)
        self.batch_slots.num_written[sequence.batch_slot] += len(places)
        self.batch_slots.note_tail(sequence)

        state_moves = []
        if places and sequence.tail.state is not None:
            last_accepted_state = sequence.draft_states[places[-1]]
            state_moves.append((last_accepted_state, sequence.tail.state))
        for state in sequence.draft_states:
            self.cache.states.give_back(state, 1)
        sequence.draft_tokens = []
        sequence.draft_states = []
        return slot_moves, state_moves

    # Preemption.

    def preempt(self, warn: Callable[[Sequence[Task]], object]) -> None:
        """Free some slots of the KV cache, after `reserve` has failed. Every sequence's newest token must be known.

        `warn` is called with the preempted sequence, just before it loses its batch slot.
        """
        self._drop_all_prefixes()
        if len(self._running) == 1:
            # A single sequence always fits, so the missing slots must be held by the prefixes of waiting sequences.
            (only_sequence,) = self._running
            self.cache.evict(self._root, kept=set(only_sequence.leaf.lineage()))
            return

        youngest_first = reversed(self._running)
        victim = next(filter(self._can_preempt, youngest_first))
        warn(victim)
        self.num_preemptions += 1
        victim.was_preempted = True
        for stream in victim.with_companion:
            if self.batch_slots.needs_decode[stream.batch_slot]:
                self.batch_slots.sync(stream)
            else:
                self._prefilling[FIRST_STAGE].remove(stream)
        self._stop(victim)
        for stream in victim.with_companion:
            self._turn_into_prompt(stream)
        self._enqueue(victim, is_first=True)

    def _can_preempt(self, sequence: Sequence[Task]) -> bool:
        """Return False if the caller has yet to act on the sequence's logits, or if the sequence is pruned."""
        if sequence.is_pruned:  # It has all the slots that it will ever need.
            return False
        streams = sequence.with_companion
        is_decoding = all(self.batch_slots.needs_decode[stream.batch_slot] for stream in streams)
        return is_decoding or all(stream in self._prefilling[FIRST_STAGE] for stream in streams)

    def _turn_into_prompt(self, sequence: Sequence[Task]) -> None:
        """Free a preempted sequence's unshared nodes, and gather their tokens into one new leaf to be recomputed."""
        unshared_nodes = list(takewhile(lambda node: node.num_users == 1, sequence.leaf.lineage()))
        shared_end = unshared_nodes[-1].parent
        assert shared_end is not None
        tokens = []
        for node in reversed(unshared_nodes):
            tokens += node.tokens
        for node in unshared_nodes:
            self._remove_user(node)

        # Also evict the part of its shared prefix that no running sequence uses, from the topmost such node down.
        idle_nodes = [node for node in shared_end.lineage() if not node.num_running]
        if idle_nodes:
            self.cache.evict(idle_nodes[-1])
        sequence.leaf = _private_node(shared_end, tokens, sequence.leaf.origin)
        sequence.num_new_tokens = len(tokens)

    # Admission.

    def _enqueue(self, sequence: Sequence[Task], is_first: bool = False) -> None:
        """Queue a sequence behind its siblings at every level of the tree, or ahead of them if `is_first`."""
        self._waiting[sequence.leaf] = sequence
        self.num_waiting_tokens += sequence.num_new_tokens
        for node in sequence.leaf.lineage():
            assert node.parent is not None
            if is_first:
                node.parent.waiting = {node: None} | node.parent.waiting
            else:
                node.parent.waiting[node] = None

    def _dequeue(self, sequence: Sequence[Task]) -> None:
        del self._waiting[sequence.leaf]
        self.num_waiting_tokens -= sequence.num_new_tokens
        for node in sequence.leaf.lineage():
            if node.parent is not None and not node.waiting:
                del node.parent.waiting[node]

    def _admit_next(self) -> bool:
        """Start the first waiting sequence in depth-first order. Return False if there is none, or it must wait."""
        if not self._waiting or self.batch_slots.num_taken >= self.max_batch:
            return False
        leaf = self._root
        while leaf.waiting:
            leaf = next(iter(leaf.waiting))
        sequence = self._waiting[leaf]
        if self.held_from is not None and sequence.serial >= self.held_from:
            return False

        leaves = [stream.leaf for stream in sequence.with_companion]
        num_written = leaf.end - sequence.prompt_length  # This is 0 unless the sequence was preempted.
        num_spare = _chunk_size(num_written, sequence.room)
        for stream_leaf in leaves:
            stream_leaf.size = len(stream_leaf.tokens) + num_spare
            stream_leaf.ends_path = num_spare == 0
        if self.cache.states.capacity:
            num_companions = len(leaves) - 1
            self._merge_to_save_states(leaf, most_nodes=self.cache.states.capacity - num_companions)

        if not self._make_room(leaves):
            return False
        self._dequeue(sequence)
        self._start(sequence)
        return True

    def _make_room(self, leaves: list[RadixNode]) -> bool:
        """Free slots until the paths to these leaves fit. Return False if running sequences must finish first."""
        headroom = self._expected_growth() if self._running else 0
        while not self.cache.can_place(leaves, headroom):
            if self._drop_idle_prefix():
                continue
            if self._running:
                return False
            # Nothing is running, so waiting sequences hold the slots. Evict this sequence's own prefix only if
            # evicting everything else is not enough.
            self._drop_all_prefixes()
            self.cache.evict(self._root, kept=set(leaves[0].lineage()))
            if not self.cache.can_place(leaves, headroom=0):
                self.cache.evict(self._root)
            break
        return True

    def _expected_growth(self) -> int:
        """Estimate how many more slots the running sequences will reserve, if each reaches the forecast length."""
        batch_slots = self.batch_slots
        tokens_to_come = np.minimum(self._forecast_tokens - batch_slots.num_written, batch_slots.room)
        slots_to_come = (tokens_to_come - batch_slots.num_spare).clip(0)
        return int(slots_to_come.sum())

    def _merge_to_save_states(self, leaf: RadixNode, most_nodes: int) -> None:
        """Merge ancestors into the leaf that is next to be admitted, since each placed node takes a recurrent state.

        An unplaced parent that no other sequence uses is always merged. Any other parent is merged only while the path
        has more than `most_nodes` nodes. Its tokens are then copied, and other sequences keep the original node.
        """
        while leaf.parent is not None and leaf.parent.parent is not None:  # Stop when the parent is the root.
            parent = leaf.parent
            grandparent = leaf.parent.parent
            is_unshared = parent.num_users == 1 and parent.slot is None
            if not is_unshared and len(list(leaf.lineage())) <= most_nodes:
                return

            # Move the leaf up to the grandparent, at the front of the queue.
            del parent.waiting[leaf]
            if not parent.waiting:
                del grandparent.waiting[parent]
            grandparent.waiting = {leaf: None} | grandparent.waiting
            self._remove_user(parent)

            leaf.parent = grandparent
            leaf.position = parent.position
            leaf.tokens = parent.tokens + leaf.tokens
            leaf.size += parent.size

    def _start(self, sequence: Sequence[Task]) -> None:
        """Allocate KV cache slots and batch slots to a sequence and its companion, and queue them for prefill."""
        for stream in sequence.with_companion:
            num_cached_tokens = self.cache.place(stream.leaf)
            if not sequence.was_preempted:
                stream.num_reused_tokens = num_cached_tokens
            # `place` may have split the spare slots off into empty nodes, so the tail is not always the leaf.
            stream.tail = next(node for node in stream.leaf.lineage() if node.tokens)
            for node in stream.leaf.lineage():
                node.num_running += 1
            self._prefilling[FIRST_STAGE].append(stream)
        self.batch_slots.enter(sequence)
        self._running[sequence] = None

    def _stop(self, sequence: Sequence[Task]) -> None:
        """Take the batch slots from a sequence and its companion. Their nodes stay in the KV cache."""
        del self._running[sequence]
        for stream in sequence.with_companion:
            self.batch_slots.leave(stream)
            for node in stream.leaf.lineage():
                node.num_running -= 1

    def _remove_user(self, node: RadixNode) -> None:
        """Decrement a node's reference count. At zero, free its slots and remove it from the radix tree."""
        node.num_users -= 1
        if node.num_users == 0:
            self.cache.release(node)
            if node.parent is not None and node.is_shareable:
                del node.parent.branches[node.tokens[0]]

    # Prefixes that stay cached after their sequences finish. Keeping one adds 1 to `num_users` of each of its nodes.

    def _keep_prefix(self, prefix: list[int], origin: Any) -> tuple[RadixNode, int]:
        """Keep a prefix, as the most recently used. Return its last node, and how many tokens were new to the tree."""
        key = tuple(prefix)
        last_node = self._kept.pop(key, None)
        num_new_tokens = 0
        if last_node is None:
            last_node, num_new_tokens = self._root.insert(prefix, origin, self.batch_slots.note_split)
            for node in last_node.lineage():
                node.num_users += 1
        self._kept[key] = last_node
        return last_node, num_new_tokens

    def _drop_idle_prefix(self) -> bool:
        """Drop the least recently used prefix that no sequence needs. Return False if there is none."""
        for key, last_node in self._kept.items():
            if last_node.num_users == 1:  # The only reference is the one from `_kept`.
                self._drop_prefix(key)
                return True
        return False

    def _drop_all_prefixes(self) -> None:
        """Stop keeping any prefix. Call this before `CacheManager.evict`, which only visits sequences' nodes."""
        for key in list(self._kept):
            self._drop_prefix(key)

    def _drop_prefix(self, key: tuple[int, ...]) -> None:
        for node in self._kept.pop(key).lineage():
            self._remove_user(node)


def _chunk_size(num_written: int, room: int) -> int:
    """Return how many slots to reserve at once. Chunks grow with the generation, so a long one needs few nodes."""
    return min(max(num_written // _CHUNK_DIVISOR, _MIN_RESERVED_SLOTS), room)


def _private_node(parent: RadixNode, tokens: list[int], origin: Any) -> RadixNode:
    """Return a child for one sequence alone. It is not among the parent's branches, so no other prompt finds it."""
    position = parent.position + parent.size
    return RadixNode(parent=parent, position=position, tokens=tokens, size=len(tokens), origin=origin, num_users=1)


def _tail_and_draft_nodes(sequence: Sequence[Task]) -> list[RadixNode]:
    """Return a sequence's tail, and then a node in one of the tail's spare slots for each draft token."""
    nodes = [sequence.tail]
    states = sequence.draft_states or repeat(None)
    spare_slots = sequence.tail.spare_slots
    for (token, parent_index), slot, state in zip(sequence.draft_tokens, spare_slots, states, strict=False):
        # The tail comes first in `nodes`, so draft token i is at 1 + i.
        parent = sequence.tail if parent_index == ROOT else nodes[1 + parent_index]
        nodes.append(parent.draft_child(token, slot, state))
    return nodes


def _plan_prefill(
    sequence: Sequence[Task], stage: int, num_to_compute: dict[RadixNode, int], budget: int
) -> tuple[int, bool]:
    """Add a sequence's uncomputed tokens to `num_to_compute`, as far as the token budget goes.

    Return the budget that is left, and whether the step then reaches the sequence's end.
    """
    for node in reversed(list(sequence.tail.lineage())):
        num_planned = num_to_compute.get(node, 0)  # Another sequence that shares the node may have planned some.
        num_done = node.num_computed[stage] + num_planned
        num_missing = len(node.tokens) - num_done
        if num_missing <= 0:
            continue

        count = min(num_missing, max(budget, 0))
        if count > 0:
            num_to_compute[node] = num_planned + count
            budget -= count
        if count < num_missing:
            return budget, False
    return budget, True


def _planned_reads(
    sequence: Sequence[Task], stage: int, num_to_compute: dict[RadixNode, int]
) -> tuple[RadixNode, range]:
    """Return a sequence's last node in the step, and the indices of its tokens to read that the step is to compute.

    Those tokens may lie in several nodes, since a fragmented KV cache splits a node. Their rows are still adjacent.
    """
    planned_nodes = [node for node in sequence.tail.lineage() if node in num_to_compute]
    if not planned_nodes:
        return sequence.tail, range(0)
    first_node = planned_nodes[-1]
    last_node = planned_nodes[0]
    first_read_position = sequence.prompt_length - sequence.num_read
    start = first_node.position + first_node.num_computed[stage] - first_read_position
    stop = last_node.position + last_node.num_computed[stage] + num_to_compute[last_node] - first_read_position
    return last_node, range(max(start, 0), stop)
