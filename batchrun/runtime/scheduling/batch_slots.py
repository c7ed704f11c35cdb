"""The scheduler's sequences, and the batch slots of those that are running.

A `Sequence` is a path through the radix tree. While it runs it also has a batch slot, which is its index in the arrays
of `BatchSlots`. A plain "slot" is something else: the space for one token in the KV cache.

A decoding step updates those arrays for the whole batch in a few NumPy calls, and touches no sequence or radix node.
So a sequence's "tail", the node that holds its newest token, lags behind the arrays:

- `BatchSlots.sync` brings the tail up to date from the arrays. Call it before reading or changing the tail.
- `BatchSlots.note_tail` brings the arrays up to date from the tail. Call it after changing the tail.

Classifier-free guidance runs two sequences, or "streams", for one generation. The unguided one is called the
"companion" of the main one.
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

    The path ends in private nodes, which no other sequence shares. They start at the first token whose logits are
    needed, usually the prompt's last. So those logits are computed even if the whole prompt is already in the KV cache.
    """

    # The caller's own object for this sequence. The scheduler never inspects it.
    task: Task
    # Its last node, which may still be empty.
    leaf: RadixNode
    # The node that holds its newest token.
    tail: RadixNode
    prompt_length: int
    # The number of tokens that may still be appended. While it runs, the current count is in `BatchSlots.room`.
    room: int
    # The number of tokens that it added to the radix tree when it was queued.
    num_new_tokens: int = 0
    # The number of tokens at the end of the prompt whose logits are needed.
    num_read: int = 1
    # The indices, among those, of the ones that its latest step computed. Many of them take several steps.
    read_now: range = range(1)
    # Its number in the order of arrival.
    serial: int = 0
    # Its batch slot, while it runs.
    batch_slot: int = NO_BATCH_SLOT
    # The unguided stream of classifier-free guidance. It shares no nodes, runs alongside, and gets the same new tokens.
    companion: "Sequence[Task] | None" = None
    # The number of prompt tokens that already had KV cache slots when it was first admitted.
    num_reused_tokens: int = 0
    was_preempted: bool = False
    # Whether KV cache pruning has dropped some of its tokens.
    is_pruned: bool = False
    is_finished: bool = False
    # The speculative tokens that the next step verifies, each as (token, index of its parent in this list or ROOT).
    draft_tokens: list[tuple[int, int]] = field(default_factory=list)
    # The index of each draft token's recurrent state. Each needs its own, since a state cannot be rolled back.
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
        self.needs_decode = np.zeros(count, bool)  # Whether its newest token is waiting for a decoding step.
        self.room = np.zeros(count, np.int64)  # The number of tokens that may still be appended.
        self.num_spare = np.zeros(count, np.int64)  # The number of its reserved KV cache slots that are unused.
        self.num_written = np.zeros(count, np.int64)  # The number of tokens that it has generated.
        self._free = list(reversed(range(count)))
        self._companions = np.full(count, NO_BATCH_SLOT)  # The batch slot of its companion.

        # The facts about each sequence's tail that are needed to build a step.
        self._tails = np.full(count, None, object)
        self._paths = np.full((count, _INITIAL_PATH_DEPTH, PATH_FIELDS), NO_NODE)  # As in `Work.paths`.
        self._depths = np.zeros(count, np.int64)  # The number of nodes on its path.
        self._states = np.zeros(count, np.int64)  # The slot of its recurrent state.
        self._next_slots = np.zeros(count, np.int64)  # The KV cache slot for its next token.
        self._tail_ends = np.zeros(count, np.int64)  # One past the tail's last slot.

        # The tokens appended by `extend`, indexed by KV cache slot. `sync` copies them into the tail.
        self._token_ids = np.empty(cache_slots, np.int64)

    @property
    def num_taken(self) -> int:
        return len(self.sequences) - len(self._free)

    def enter(self, sequence: Sequence[Task]) -> None:
        """Give batch slots to a sequence and its companion. Their nodes must already have KV cache slots."""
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
        self.needs_decode[batch_slot] = False
        self.room[batch_slot] = 0
        self._companions[batch_slot] = NO_BATCH_SLOT
        self._tails[batch_slot] = None
        self._paths[batch_slot] = NO_NODE
        self._free.append(batch_slot)

    def sync(self, sequence: Sequence[Task]) -> RadixNode:
        """Copy a sequence's new tokens into its tail, and return the tail.

        The prompt must be fully computed, and the newest token must not be a placeholder (see `replace_newest`).
        """
        tail = sequence.tail
        batch_slot = sequence.batch_slot
        new_token_ids = self._token_ids[tail.spare_slots.start : self._next_slots[batch_slot]]
        tail.tokens += new_token_ids.tolist()
        num_uncomputed = 1 if self.needs_decode[batch_slot] else 0
        tail.num_computed[FIRST_STAGE] = len(tail.tokens) - num_uncomputed
        return tail

    def note_tail(self, sequence: Sequence[Task]) -> None:
        """Update the arrays after a change to a sequence's tail. `sync` must have been called before the change."""
        tail = sequence.tail
        batch_slot = sequence.batch_slot
        self._next_slots[batch_slot] = tail.spare_slots.start
        self.note_slots(sequence)
        will_decode = self.room[batch_slot] or self.needs_decode[batch_slot]
        if will_decode:
            self._tails[batch_slot] = tail
            self._states[batch_slot] = NO_STATE if tail.state is None else tail.state
            self._note_path(sequence)

    def note_slots(self, sequence: Sequence[Task]) -> None:
        """Update the arrays after a sequence has reserved more slots of the KV cache."""
        node = sequence.leaf
        num_after_tail = 0  # The slots of the still empty nodes between the tail and the leaf.
        while node is not sequence.tail and node.parent:
            num_after_tail += node.size
            node = node.parent

        batch_slot = sequence.batch_slot
        tail_end = node.spare_slots.stop
        self._tail_ends[batch_slot] = tail_end
        self.num_spare[batch_slot] = tail_end - self._next_slots[batch_slot] + num_after_tail

    def note_split(self, head: RadixNode) -> None:
        """Update the stored paths after a node with KV cache slots was split. `head` is the node's first part."""
        passes_through = (self._paths[:, :, PATH_SLOT] == head.slot).any(1)
        for sequence in self.sequences[passes_through]:
            self._note_path(sequence)

    def room_in_tail(self, batch_slot: int) -> int:
        """Return how many tokens a sequence's tail can take at once, leaving a slot for the one that is drawn next."""
        num_usable = self.num_spare[batch_slot]
        room = self.room[batch_slot]
        if num_usable < room:  # Otherwise the sequence can append no token beyond its spare slots.
            num_usable -= 1
        return int(min(self._tail_ends[batch_slot] - self._next_slots[batch_slot], num_usable, room))

    def extend(self, batch_slots: np.ndarray, tokens: np.ndarray) -> None:
        """Append one token to each of these sequences, for the next step to compute. Each must have a spare slot."""
        batch_slots, tokens = self._with_companions(batch_slots, tokens)
        has_full_tail = self._next_slots[batch_slots] == self._tail_ends[batch_slots]
        for sequence in self.sequences[batch_slots[has_full_tail]]:
            self._advance_tail(sequence)
        self._token_ids[self._next_slots[batch_slots]] = tokens
        self._next_slots[batch_slots] += 1
        self.num_written[batch_slots] += 1
        self.num_spare[batch_slots] -= 1
        self.room[batch_slots] -= 1
        self.needs_decode[batch_slots] = True

    def replace_newest(self, batch_slots: np.ndarray, tokens: np.ndarray) -> None:
        """Replace the placeholders that `extend` was given while the sampled tokens were still on the device."""
        batch_slots, tokens = self._with_companions(batch_slots, tokens)
        self._token_ids[self._next_slots[batch_slots] - 1] = tokens

    def take_due(self) -> tuple[np.ndarray, Work | None]:
        """Return the batch slots marked `needs_decode` and the `Work` for their newest tokens. Clear the marks."""
        batch_slots = np.flatnonzero(self.needs_decode)
        if not len(batch_slots):
            return batch_slots, None
        self.needs_decode[batch_slots] = False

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
        """Move the tail of a sequence on to the next node of its path, because the current tail is full."""
        full_tail = self.sync(sequence)
        sequence.tail = next(node for node in sequence.leaf.lineage() if node.parent is full_tail)
        sequence.tail.position = full_tail.end
        self.note_tail(sequence)

    def _with_companions(self, batch_slots: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Append the batch slots of these sequences' companions, each with the same token as its main stream."""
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
            # Adding `depth` entries more than doubles the array, so it rarely has to grow.
            self._paths = np.pad(self._paths, [(0, 0), (0, depth), (0, 0)], constant_values=NO_NODE)
        padding = [NO_NODE] * (self._paths[batch_slot].size - len(path))
        self._paths[batch_slot].flat = path + padding
