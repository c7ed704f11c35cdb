"""The scheduler's sequences: as objects, and those that run as rows of arrays too."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from batchrun.runtime.scheduling.layout import NO_RUN, Work, path_to
from batchrun.runtime.scheduling.tree import Run

Task = TypeVar("Task")
NO_LANE = -1


@dataclass(eq=False, slots=True)
class Sequence(Generic[Task]):
    """A path through the tree.

    It ends in private runs that start at the first token whose logits are read: the prompt's last, as a rule. Those
    tokens are never shared, so their logits are there even when the whole prompt is already cached.
    """

    task: Task
    leaf: Run  # Its last run, which may still be empty.
    tail: Run  # The run of its newest token.
    prompt_length: int
    room: int  # How many more tokens it may take. While it runs, its lane keeps this count.
    num_new_tokens: int = 0  # Tokens that the tree lacked when the sequence began to wait.
    num_read: int = 1  # The last tokens, whose logits are read. One step takes them all.
    serial: int = 0
    lane: int = NO_LANE
    companion: "Sequence[Task] | None" = None  # Shares nothing, runs at the same times, and takes the same tokens.
    num_reused_tokens: int = 0
    was_preempted: bool = False
    is_pruned: bool = False
    is_finished: bool = False
    # Tokens to try after the newest, each with its parent's index. The next step reads their logits too.
    guesses: list[tuple[int, int]] = field(default_factory=list)
    guess_states: list[int] = field(default_factory=list)  # A recurrent state cannot be wound back: each has its own.

    @property
    def with_companion(self) -> "list[Sequence[Task]]":
        return [self, self.companion] if self.companion else [self]

    def prompt_slots(self) -> list[int]:
        return self.leaf.slots_before(self.prompt_length)


class Lanes(Generic[Task]):
    """A running sequence has a lane, which is its index in these arrays. All lanes take their tokens in a few calls.

    So a tail's Run lags behind its lane. `sync` brings the Run up to date, and `note_tail` the lane.
    """

    def __init__(self, count: int, cache_slots: int) -> None:
        self.sequences = np.full(count, None, object)
        self.is_due = np.zeros(count, bool)  # It has a token that no step has computed.
        self.room = np.zeros(count, np.int64)
        self.num_spare = np.zeros(count, np.int64)  # Slots that it has reserved and not used.
        self.num_written = np.zeros(count, np.int64)  # Tokens after the prompt.
        self._free = list(reversed(range(count)))
        self._companions = np.full(count, NO_LANE)
        self._tails = np.full(count, None, object)
        self._paths = np.full((count, 4, 3), NO_RUN)
        self._depths, self._states, self._next_slots, self._tail_ends = np.zeros((4, count), np.int64)
        self._token_ids = np.empty(cache_slots, np.int64)  # By slot, of the tokens that lanes have taken.

    @property
    def num_taken(self) -> int:
        return len(self.sequences) - len(self._free)

    def enter(self, sequence: Sequence[Task]) -> None:
        """Once its runs, and its companion's, have their slots."""
        for each in sequence.with_companion:
            lane = each.lane = self._free.pop()
            self.sequences[lane], self.room[lane] = each, each.room
            self.num_written[lane] = each.tail.end - each.prompt_length
            self.note_tail(each)
        if sequence.companion:
            self._companions[sequence.lane] = sequence.companion.lane

    def leave(self, sequence: Sequence[Task]) -> None:
        lane, sequence.lane = sequence.lane, NO_LANE
        sequence.room = int(self.room[lane])
        self.sequences[lane] = self._tails[lane] = None
        self.is_due[lane], self.room[lane], self._companions[lane], self._paths[lane] = False, 0, NO_LANE, NO_RUN
        self._free.append(lane)

    def sync(self, sequence: Sequence[Task]) -> Run:
        """Returns its tail, with all its tokens. Its prompt must have been computed, and its newest token be known."""
        tail, lane = sequence.tail, sequence.lane
        tail.tokens += self._token_ids[tail.spare_slots.start : self._next_slots[lane]].tolist()
        tail.num_computed[0] = len(tail.tokens) - bool(self.is_due[lane])
        return tail

    def note_tail(self, sequence: Sequence[Task]) -> None:
        """After a change to its tail, which is in sync."""
        tail, lane = sequence.tail, sequence.lane
        self._next_slots[lane] = tail.spare_slots.start
        self.note_slots(sequence)
        if self.room[lane] or self.is_due[lane]:
            self._tails[lane], self._states[lane] = tail, -1 if tail.state is None else tail.state
            self._note_path(sequence)

    def note_slots(self, sequence: Sequence[Task]) -> None:
        """After it has reserved more."""
        run, lane, num_later = sequence.leaf, sequence.lane, 0
        while run is not sequence.tail and run.parent:
            run, num_later = run.parent, num_later + run.size
        self._tail_ends[lane] = end = run.spare_slots.stop
        self.num_spare[lane] = end - self._next_slots[lane] + num_later

    def note_split(self, head: Run) -> None:
        """Of a shared run that has slots."""
        for sequence in self.sequences[(self._paths[:, :, 0] == head.slot).any(1)]:
            self._note_path(sequence)

    def extend(self, lanes: np.ndarray, tokens: np.ndarray) -> None:
        """Gives each of them a token, for the next step to compute. Each must have room."""
        lanes, tokens = self._with_companions(lanes, tokens)
        for sequence in self.sequences[lanes[self._next_slots[lanes] == self._tail_ends[lanes]]]:
            full = self.sync(sequence)
            sequence.tail = next(run for run in sequence.leaf.lineage() if run.parent is full)
            sequence.tail.position = full.end
            self.note_tail(sequence)
        self._token_ids[self._next_slots[lanes]] = tokens
        self._next_slots[lanes] += 1
        self.num_written[lanes] += 1
        self.num_spare[lanes] -= 1
        self.room[lanes] -= 1
        self.is_due[lanes] = True

    def replace_newest(self, lanes: np.ndarray, tokens: np.ndarray) -> None:
        """For sequences that were extended before their tokens were known."""
        lanes, tokens = self._with_companions(lanes, tokens)
        self._token_ids[self._next_slots[lanes] - 1] = tokens

    def take_due(self) -> tuple[np.ndarray, Work | None]:
        """The lanes that have a new token, and the work of computing it."""
        lanes = np.flatnonzero(self.is_due)
        if not len(lanes):
            return lanes, None
        self.is_due[lanes] = False
        depths, ends, states = self._depths[lanes], self._next_slots[lanes], self._states[lanes]
        paths, tails = self._paths[lanes, : depths.max()], (np.arange(len(lanes)), depths - 1)
        paths[(*tails, 2)] = ends - paths[(*tails, 0)]
        links = np.column_stack([states, states, np.full(len(lanes), -1)])
        return lanes, Work(self._tails[lanes], paths, np.ones_like(lanes), links, self._token_ids[ends - 1])

    def _with_companions(self, lanes: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        companions = self._companions[lanes]
        has_one = companions != NO_LANE
        return np.concatenate([lanes, companions[has_one]]), np.concatenate([tokens, tokens[has_one]])

    def _note_path(self, sequence: Sequence[Task]) -> None:
        path, lane = path_to(sequence.tail, 0), sequence.lane
        depth = self._depths[lane] = len(path) // 3
        if depth > self._paths.shape[1]:
            self._paths = np.pad(self._paths, [(0, 0), (0, depth), (0, 0)], constant_values=NO_RUN)
        self._paths[lane].flat = path + [NO_RUN] * (self._paths[lane].size - len(path))
