"""The scheduler's sequences, and the batch slots of those that are running.

A `Sequence` is a path through the radix tree. While it runs it also has a batch slot, which is its index in the arrays
of `BatchSlots`. "Slot" alone means something else: one token's room in the KV cache.

A decoding step updates those arrays for the whole batch in a few NumPy calls, and touches no sequence or radix node.
So the node that holds a sequence's newest token, its tail, lags behind the arrays:

- `BatchSlots.sync` brings the tail up to date from the arrays. Call it before reading or changing the tail.
- `BatchSlots.note_tail` brings the arrays up to date from the tail. Call it after changing the tail.

Classifier-free guidance runs two sequences, or "streams", for one generation. The second is the first's companion.
"""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from batchrun.runtime.scheduling.layout import NO_NODE, PATH_FIELDS, PATH_LENGTH, PATH_SLOT, Work, path_to
from batchrun.runtime.scheduling.step import NO_PARENT, NO_STATE
from batchrun.runtime.scheduling.tree import FIRST_STAGE, RadixNode

Task = TypeVar("Task")
NO_BATCH_SLOT = -1
_INITIAL_PATH_DEPTH = 4


@dataclass(eq=False, slots=True)
class Sequence(Generic[Task]):
    """A prompt and the tokens generated after it, as a path through the radix tree.

    It ends in private nodes that start at the first token whose logits are read: the prompt's last, as a rule. Those
    tokens are never shared, so their logits are computed even when the whole prompt is already in the KV cache.
    """

    # Whatever the caller wants to find again. The scheduler does not look at it.
    task: Task
    # Its last node, which may still be empty.
    leaf: RadixNode
    # The node that holds its newest token.
    tail: RadixNode
    prompt_length: int
    # How many more tokens it may take. While it runs, `BatchSlots.room` keeps this count.
    room: int
    # The tokens that the tree lacked when the sequence began to wait.
    num_new_tokens: int = 0
    # The logits of so many of the prompt's last tokens are read. One step computes them all.
    num_read: int = 1
    # Its number in the order of arrival.
    serial: int = 0
    # Its batch slot, while it runs.
    batch_slot: int = NO_BATCH_SLOT
    # Guidance's second stream. It shares nothing, runs at the same times, and takes the same tokens.
    companion: "Sequence[Task] | None" = None
    num_reused_tokens: int = 0
    was_preempted: bool = False
    is_pruned: bool = False
    is_finished: bool = False
    # Draft tokens to try after the newest, as (token, index of its parent). The next step reads their logits too.
    draft_tokens: list[tuple[int, int]] = field(default_factory=list)
    # A recurrent state cannot be rolled back, so each draft token has its own.
    draft_states: list[int] = field(default_factory=list)

    @property
    def with_companion(self) -> "list[Sequence[Task]]":
        """This sequence, and its companion if it has one."""
        return [self, self.companion] if self.companion else [self]

    def prompt_slots(self) -> list[int]:
        """Return the KV cache slots of the prompt's tokens."""
        return self.leaf.slots_before(self.prompt_length)


class BatchSlots(Generic[Task]):
    """The running sequences, as arrays that are indexed by batch slot."""

    def __init__(self, count: int, cache_slots: int) -> None:
        self.sequences = np.full(count, None, object)
        self.is_due = np.zeros(count, bool)  # It has a token that no step has computed.
        self.room = np.zeros(count, np.int64)  # How many more tokens it may take.
        self.num_spare = np.zeros(count, np.int64)  # KV cache slots that it has reserved and not used.
        self.num_written = np.zeros(count, np.int64)  # Its tokens after the prompt.
        self._free = list(reversed(range(count)))
        self._companions = np.full(count, NO_BATCH_SLOT)

        # What a step needs to know of each sequence's tail.
        self._tails = np.full(count, None, object)
        self._paths = np.full((count, _INITIAL_PATH_DEPTH, PATH_FIELDS), NO_NODE)  # As in `Work.paths`.
        self._depths = np.zeros(count, np.int64)  # The number of nodes on its path.
        self._states = np.zeros(count, np.int64)  # The slot of its recurrent state.
        self._next_slots = np.zeros(count, np.int64)  # The KV cache slot for its next token.
        self._tail_ends = np.zeros(count, np.int64)  # One past the tail's last slot.

        # The tokens that `extend` was given, by KV cache slot.
        self._token_ids = np.empty(cache_slots, np.int64)

    @property
    def num_taken(self) -> int:
        return len(self.sequences) - len(self._free)

    def enter(self, sequence: Sequence[Task]) -> None:
        """Give batch slots to a sequence and its companion. Their nodes must be placed in the KV cache."""
        for stream in sequence.with_companion:
            batch_slot = self._free.pop()
            stream.batch_slot = batch_slot
            self.sequences[batch_slot] = stream
            self.room[batch_slot] = stream.room
            self.num_written[batch_slot] = stream.tail.end - stream.prompt_length
            self.note_tail(stream)
        if sequence.companion:
            self._companions[sequence.batch_slot] = sequence.companion.batch_slot

    def leave(self, sequence: Sequence[Task]) -> None:
        """Free a sequence's batch slot, but not its companion's."""
        batch_slot = sequence.batch_slot
        sequence.batch_slot = NO_BATCH_SLOT
        sequence.room = int(self.room[batch_slot])
        self.sequences[batch_slot] = None
        self.is_due[batch_slot] = False
        self.room[batch_slot] = 0
        self._companions[batch_slot] = NO_BATCH_SLOT
        self._tails[batch_slot] = None
        self._paths[batch_slot] = NO_NODE
        self._free.append(batch_slot)

    def sync(self, sequence: Sequence[Task]) -> RadixNode:
        """Return a sequence's tail, with all its tokens. The prompt must be computed, and the newest token known."""
        tail = sequence.tail
        batch_slot = sequence.batch_slot
        new_token_ids = self._token_ids[tail.spare_slots.start : self._next_slots[batch_slot]]
        tail.tokens += new_token_ids.tolist()
        num_uncomputed = 1 if self.is_due[batch_slot] else 0
        tail.num_computed[FIRST_STAGE] = len(tail.tokens) - num_uncomputed
        return tail

    def note_tail(self, sequence: Sequence[Task]) -> None:
        """Update the arrays after a change to a sequence's tail, which must be in sync."""
        tail = sequence.tail
        batch_slot = sequence.batch_slot
        self._next_slots[batch_slot] = tail.spare_slots.start
        self.note_slots(sequence)
        will_decode = self.room[batch_slot] or self.is_due[batch_slot]
        if will_decode:
            self._tails[batch_slot] = tail
            self._states[batch_slot] = NO_STATE if tail.state is None else tail.state
            self._note_path(sequence)

    def note_slots(self, sequence: Sequence[Task]) -> None:
        """Update the arrays after a sequence has reserved more slots of the KV cache."""
        node = sequence.leaf
        num_after_tail = 0
        while node is not sequence.tail and node.parent:
            num_after_tail += node.size
            node = node.parent

        batch_slot = sequence.batch_slot
        tail_end = node.spare_slots.stop
        self._tail_ends[batch_slot] = tail_end
        self.num_spare[batch_slot] = tail_end - self._next_slots[batch_slot] + num_after_tail

    def note_split(self, head: RadixNode) -> None:
        """Update the paths that pass through a placed node which was split. `head` is its first part."""
        passes_through = (self._paths[:, :, PATH_SLOT] == head.slot).any(1)
        for sequence in self.sequences[passes_through]:
            self._note_path(sequence)

    def extend(self, batch_slots: np.ndarray, tokens: np.ndarray) -> None:
        """Give the sequence in each batch slot a token, for the next step to compute. Each must have room."""
        batch_slots, tokens = self._with_companions(batch_slots, tokens)
        has_full_tail = self._next_slots[batch_slots] == self._tail_ends[batch_slots]
        for sequence in self.sequences[batch_slots[has_full_tail]]:
            self._advance_tail(sequence)
        self._token_ids[self._next_slots[batch_slots]] = tokens
        self._next_slots[batch_slots] += 1
        self.num_written[batch_slots] += 1
        self.num_spare[batch_slots] -= 1
        self.room[batch_slots] -= 1
        self.is_due[batch_slots] = True

    def replace_newest(self, batch_slots: np.ndarray, tokens: np.ndarray) -> None:
        """Fill in the real tokens of sequences that were extended before those were known."""
        batch_slots, tokens = self._with_companions(batch_slots, tokens)
        self._token_ids[self._next_slots[batch_slots] - 1] = tokens

    def take_due(self) -> tuple[np.ndarray, Work | None]:
        """Return the batch slots that have a new token, and the work of computing it. They are then no longer due."""
        batch_slots = np.flatnonzero(self.is_due)
        if not len(batch_slots):
            return batch_slots, None
        self.is_due[batch_slots] = False

        depths = self._depths[batch_slots]
        next_slots = self._next_slots[batch_slots]
        paths = self._paths[batch_slots, : depths.max()]
        # Only the tail's length changes from step to step, so it is filled in here, on this copy.
        rows = np.arange(len(batch_slots))
        tail_depths = depths - 1
        paths[rows, tail_depths, PATH_LENGTH] = next_slots - paths[rows, tail_depths, PATH_SLOT]

        states = self._states[batch_slots]  # Each is updated in place: it is both the source and the target.
        work = Work(
            nodes=self._tails[batch_slots],
            paths=paths,
            counts=np.ones_like(batch_slots),
            links=np.column_stack([states, states, np.full(len(batch_slots), NO_PARENT)]),
            token_ids=self._token_ids[next_slots - 1],
        )
        return batch_slots, work

    def _advance_tail(self, sequence: Sequence[Task]) -> None:
        """Make the next node of its path the tail of a sequence whose tail is full."""
        full_tail = self.sync(sequence)
        sequence.tail = next(node for node in sequence.leaf.lineage() if node.parent is full_tail)
        sequence.tail.position = full_tail.end
        self.note_tail(sequence)

    def _with_companions(self, batch_slots: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append the batch slots of these sequences' companions, each with the same token as its leader."""
        companions = self._companions[batch_slots]
        has_companion = companions != NO_BATCH_SLOT
        all_batch_slots = np.concatenate([batch_slots, companions[has_companion]])
        all_tokens = np.concatenate([tokens, tokens[has_companion]])
        return all_batch_slots, all_tokens

    def _note_path(self, sequence: Sequence[Task]) -> None:
        """Store the path to a sequence's tail. The tail's length is left for `take_due` to fill in."""
        batch_slot = sequence.batch_slot
        path = path_to(sequence.tail, length=0)
        depth = len(path) // PATH_FIELDS
        self._depths[batch_slot] = depth
        if depth > self._paths.shape[1]:
            # Every batch slot gets room for `depth` more nodes.
            self._paths = np.pad(self._paths, [(0, 0), (0, depth), (0, 0)], constant_values=NO_NODE)
        padding = [NO_NODE] * (self._paths[batch_slot].size - len(path))
        self._paths[batch_slot].flat = path + padding
