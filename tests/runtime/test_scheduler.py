"""Tests the scheduler with a simulated model, which checks that every token attends to exactly its own history.

Terms used here:

- A token's "history" is all the tokens of its sequence, up to and including itself. The simulated KV cache and
  recurrent states store histories in place of tensors.
- A "row" is one token that a step computes. A "slot" holds one token in the KV cache, or one recurrent state. A "batch
  slot" is the index of a running sequence.
- A "segment" is a range of KV cache slots, with the rows that attend to it. A "span" is a range of rows that recurrent
  layers process, from the state in slot `source` to the state in slot `target`.
- Classifier-free guidance runs two sequences for one request: the "leader" and its unguided "companion".
- A model with an early exit has two "stages" of layers. To "deepen" a sequence is to run the second stage for it.
- A "draft" is a tree of speculative tokens. Each is (token, index of its parent), or has ROOT as its parent.
"""

import os
import random
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

from batchrun.runtime.scheduling import scheduler as scheduler_module
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.step import NO_STATE, span_list
from batchrun.runtime.scheduling.tree import ROOT
from tests.support.cases import slow_after

UNKNOWN_TOKEN = 9  # A placeholder for a sampled token that has not reached the host yet.


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int


class SimulatedModel:
    """Runs steps, and checks that every row sees exactly its own history."""

    def __init__(self, scheduler):
        self.num_slots = scheduler.cache.slots.capacity
        self.num_states = scheduler.cache.states.capacity
        # Each of the two stages has a dict that maps a slot to the history stored there.
        self.kv_caches = [{}, {}]
        self.recurrent_states = [{NO_STATE: ()}, {NO_STATE: ()}]
        self.num_rows = 0

    def run(self, step):
        """Run a step. In place of logits, return the history of each row whose logits the step asks for."""
        slots = step.slots.tolist()
        assert len(set(slots)) == len(slots)
        assert max(slots) < self.num_slots
        self._attend(step)
        if self.num_states:
            self._update_recurrent_states(step)
        self.num_rows += len(slots)
        return [list(self.kv_caches[step.stage][slots[row]]) for row in step.logit_rows]

    def move(self, slot_moves, state_moves):
        """Copy KV cache entries and recurrent states. Each move is (source slot, target slot)."""
        for histories, moves in ((self.kv_caches[0], slot_moves), (self.recurrent_states[0], state_moves)):
            moved = {target: histories[source] for source, target in moves}  # Read all before any is overwritten.
            histories.update(moved)

    def _attend(self, step):
        """Store each row's history in its slot, and check that every slot it attends to holds a prefix of that."""
        kv_cache = self.kv_caches[step.stage]
        rows = zip(step.token_ids.tolist(), step.positions.tolist(), step.slots.tolist(), strict=True)
        for (token, position, slot), visible in zip(rows, visible_slots(step), strict=True):
            assert sorted(visible) == list(range(position + 1))
            assert visible[position] == slot
            earlier_tokens = kv_cache[visible[position - 1]] if position else ()
            history = (*earlier_tokens, token)
            kv_cache[slot] = history
            for key_position, key_slot in visible.items():
                assert kv_cache[key_slot] == history[: key_position + 1]
            assert history == self.kv_caches[0][slot]  # The second stage must see what the first stage saw.

    def _update_recurrent_states(self, step):
        """Extend each span's recurrent state with its tokens, and check the result against the KV cache."""
        states = self.recurrent_states[step.stage]
        for span in span_list(step.spans):
            history = (*states[span.source], *step.token_ids[span.row_start : span.row_end].tolist())
            last_slot = int(step.slots[span.row_end - 1])
            assert history == self.kv_caches[step.stage][last_slot]
            assert span.target < self.num_states
            if span.target >= 0:  # Otherwise it is NO_STATE, and nothing will read the final state.
                states[span.target] = history


def visible_slots(step):
    """Return a dict {position: slot} of the keys that each row attends to. Check that no slot is in two segments."""
    positions = step.positions.tolist()
    visible = [{} for _ in positions]
    slots_read = []
    for segment in step.segment_list():
        slots_read += range(segment.slot, segment.slot + segment.length)
        for row in range(segment.row_start, segment.row_end):
            # Attention is causal, so a row sees no key beyond its own position.
            num_keys = min(segment.length, positions[row] - segment.position + 1)
            for key in range(num_keys):
                assert segment.position + key not in visible[row]
                visible[row][segment.position + key] = segment.slot + key
    assert len(set(slots_read)) == len(slots_read)
    return visible


class SimulatedEngine:
    """Drives the scheduler as the real engine does, with random tokens. A sequence's `task` is its request's index.

    Before each step, the number of new requests is picked at random from `arrivals`. Without it, all arrive at once.
    `guided` has the indices of the requests that get a companion.

    The rates are the probabilities, at each opportunity, of deepening a sequence, drafting tokens for it, stopping it
    early, and keeping a prefix of a new prompt in the cache after its sequence finishes.
    """

    def __init__(
        self,
        scheduler,
        requests,
        rng,
        *,
        arrivals=None,
        guided=(),
        deepen_rate=0.0,
        draft_rate=0.0,
        stop_rate=0.1,
        keep_rate=0.0,
    ):
        self.scheduler = scheduler
        self.requests = requests
        self.rng = rng
        self.arrivals = arrivals
        self.guided = guided
        self.deepen_rate = deepen_rate
        self.draft_rate = draft_rate
        self.stop_rate = stop_rate
        self.keep_rate = keep_rate

        self.model = SimulatedModel(scheduler)
        self.reused_tokens = {}  # The number of reused prompt tokens of each finished request, by its index.
        self.batch_sizes = []
        self._leaders = []  # The sequence of each request that has arrived.
        self._histories = {}  # The tokens of each sequence and companion.
        self._awaiting_token = set()  # The sequences that have logits, and wait for their leader or companion.
        self._preempted = []

    def run(self):
        """Finish every request, and check that nothing is left behind."""
        scheduler = self.scheduler
        while len(self._leaders) < len(self.requests) or not scheduler.is_idle:
            self._add_arrivals()
            if not scheduler.is_idle:
                self._step()

        assert len(self.reused_tokens) == len(self.requests)
        assert len(self._preempted) == scheduler.num_preemptions
        assert scheduler.num_waiting_tokens == 0
        assert scheduler.batch_slots.num_taken == 0
        scheduler._drop_all_prefixes()
        assert scheduler.cache.slots.num_free == scheduler.cache.slots.capacity
        assert scheduler.cache.states.num_free == scheduler.cache.states.capacity

    def _add_arrivals(self):
        first = len(self._leaders)
        count = self.rng.choice(self.arrivals) if self.arrivals else len(self.requests)
        for index, (prompt, max_tokens) in enumerate(self.requests[first : first + count], first):
            num_kept = 0
            if self.keep_rate and self.rng.random() < self.keep_rate:
                num_kept = self.rng.randrange(len(prompt))
            companion = prompt[-1:] if index in self.guided else None
            # The last generated token is never fed back to the model, so at most max_tokens - 1 are appended.
            sequence = self.scheduler.add(index, list(prompt), max_tokens - 1, companion=companion, num_kept=num_kept)
            self._leaders.append(sequence)
            self._histories[sequence] = list(prompt)
            if companion:
                self._histories[sequence.companion] = prompt[-1:]

    def _step(self):
        scheduler = self.scheduler
        while not scheduler.reserve():
            scheduler.preempt(self._preempted.append)
        self._add_drafts()
        step, ready = scheduler.schedule()
        self.batch_sizes.append(len(ready))
        if not self.draft_rate:
            # A companion may exceed max_batch by one, and prefill always gets at least one token on top of that.
            assert len(step.slots) <= scheduler.step_tokens + 2
            assert len(ready) <= scheduler.max_batch + 1

        outputs = iter(self.model.run(step))
        new_tokens = {}  # By batch slot.
        for sequence in ready:
            assert next(outputs) == self._histories[sequence]
            if sequence.draft_tokens:
                self._accept_some(sequence, [next(outputs) for _ in sequence.draft_tokens])
            if step.stage == 0 and self.rng.random() < self.deepen_rate:
                scheduler.queue_layers_after_exit(sequence)
            else:
                self._draw_token(sequence, new_tokens)
        assert next(outputs, None) is None

        # Like an engine that launches a step before the previous one's tokens arrive, append placeholders, reserve the
        # next slots, and only then fill in the real tokens.
        if new_tokens:
            batch_slots = np.array(list(new_tokens))
            scheduler.batch_slots.extend(batch_slots, np.full(len(batch_slots), UNKNOWN_TOKEN))
            scheduler.reserve()
            scheduler.batch_slots.replace_newest(batch_slots, np.array(list(new_tokens.values())))

    def _add_drafts(self):
        batch_slots = self.scheduler.batch_slots
        decoding_sequences = batch_slots.sequences[batch_slots.needs_decode]
        for sequence in decoding_sequences:
            if self.rng.random() < self.draft_rate and sequence.task not in self.guided:
                count = self.rng.randint(0, self.scheduler.room_for_draft(sequence))
                draft = []
                for index in range(count):
                    token = self.rng.randrange(2)
                    parent = self.rng.randrange(ROOT, index)  # ROOT is -1, so this is ROOT or an earlier draft token.
                    draft.append((token, parent))
                self.scheduler.set_draft(sequence, draft)

    def _accept_some(self, sequence, draft_histories):
        """Check the history that the model saw for each draft token, and accept a random path through the draft."""
        history = self._histories[sequence]
        tokens = [token for token, _ in sequence.draft_tokens]
        paths = {ROOT: []}  # For each draft token, the indices of the draft tokens from the root down to it.
        for index, (_, parent) in enumerate(sequence.draft_tokens):
            paths[index] = [*paths[parent], index]
            assert draft_histories[index] == history + [tokens[node] for node in paths[index]]

        accepted = self.rng.choice(list(paths.values()))
        history.extend(tokens[node] for node in accepted)
        slot_moves, state_moves = self.scheduler.accept(sequence, accepted)
        self.model.move(slot_moves, state_moves)

    def _draw_token(self, sequence, new_tokens):
        """Once a sequence and its companion both have logits, finish them or put their token into `new_tokens`."""
        leader = self._leaders[sequence.task]
        self._awaiting_token.add(sequence)
        if not self._awaiting_token.issuperset(leader.with_companion):
            return
        self._awaiting_token.difference_update(leader.with_companion)

        token = self.rng.randrange(2)
        for stream in leader.with_companion:
            self._histories[stream].append(token)
        request = self.requests[leader.task]
        num_written = len(self._histories[leader]) - len(request.prompt)
        room = self.scheduler.batch_slots.room[leader.batch_slot]  # The number of tokens that may still be appended.
        assert room == request.max_tokens - num_written

        if not room or self.rng.random() < self.stop_rate:
            assert leader.task not in self.reused_tokens
            self.reused_tokens[leader.task] = leader.num_reused_tokens
            self.scheduler.finish(leader)
        else:
            new_tokens[leader.batch_slot] = token


def random_requests(rng, token_limits=(1, 1, 3, 12)):
    """Return requests over a vocabulary of two tokens, which makes prefixes collide often."""
    requests = []
    for _ in range(rng.randint(1, 30)):
        prefix = []
        if requests:
            prefix = rng.choice(requests).prompt[: rng.randint(0, 30)]
        num_more = rng.randint(0 if prefix else 1, 12)
        suffix = [rng.randrange(2) for _ in range(num_more)]
        requests.append(Request(prefix + suffix, rng.choice(token_limits)))
    return requests


def min_cache_slots(requests, guided=()):
    """Return the smallest number of KV cache slots in which every request can run on its own."""
    sizes = []
    for index, request in enumerate(requests):
        companion_size = request.max_tokens if index in guided else 0
        sizes.append(len(request.prompt) + request.max_tokens - 1 + companion_size)
    return max(sizes)


def random_engine(seed, monkeypatch):
    """Return a simulation with random requests, limits and features."""
    rng = random.Random(seed)
    # This is the minimum number of slots that a generation reserves at a time.
    monkeypatch.setattr(scheduler_module, "_MIN_RESERVED_SLOTS", rng.choice([1, 1, 3, 128]))
    requests = random_requests(rng, token_limits=(1, 1, 3, 12, 20))
    step_tokens = rng.choice([1, 3, 16, 200])
    num_states = rng.choice([0, 0, 0, 0, 1, 2, 5, 50])  # 0 means a model without recurrent layers.
    guided = set()
    if seed % 2 and num_states != 1:  # A companion needs a recurrent state of its own.
        guided = {index for index in range(len(requests)) if rng.random() < 0.3}

    scheduler = Scheduler(
        cache_slots=min_cache_slots(requests, guided) + rng.choice([0, 5, 30, 1000]),
        step_tokens=step_tokens,
        max_batch=rng.randint(1, step_tokens),
        share=rng.random() < 0.9,
        num_states=num_states,
    )
    deepen_rate = rng.choice([0, 0, 0.3, 1])
    return SimulatedEngine(
        scheduler,
        requests,
        rng,
        arrivals=[0, 1, 4, 30],
        guided=guided,
        deepen_rate=deepen_rate,
        draft_rate=0 if deepen_rate else rng.choice([0, 0.5]),
        stop_rate=rng.choice([0, 0.1]),
        keep_rate=(0, 0.5, 1)[seed % 3],
    )


@pytest.mark.parametrize("first_seed", slow_after(1, range(0, 300, 100)))
def test_each_row_sees_its_own_history_under_any_budget_and_through_preemption(first_seed, monkeypatch):
    num_preemptions = 0
    for seed in range(first_seed, first_seed + 100):
        engine = random_engine(seed, monkeypatch)
        engine.run()
        num_preemptions += engine.scheduler.num_preemptions
    assert num_preemptions > 30


def largest_batch_and_waste(max_tokens, stop_rate):
    """Run requests with no common prefix. Return the largest batch size, and the ratio of recomputed to needed rows."""
    prompt_length = 10
    scheduler = Scheduler(cache_slots=1500, step_tokens=256, max_batch=64)
    requests = [Request([token] * prompt_length, max_tokens) for token in range(2, 42)]
    engine = SimulatedEngine(scheduler, requests, random.Random(0), stop_rate=stop_rate)
    engine.run()
    # Without preemption, there is one row for each generated token, and one for each prompt token except the last.
    num_needed_rows = sum(engine.batch_sizes) + (prompt_length - 1) * len(requests)
    return max(engine.batch_sizes), engine.model.num_rows / num_needed_rows - 1


@pytest.mark.parametrize("max_tokens", [129, 1400])
def test_a_large_max_tokens_does_not_shrink_the_batch(max_tokens):
    largest_batch, waste = largest_batch_and_waste(max_tokens, stop_rate=0.1)
    assert largest_batch == 10  # Each request takes 10 + 128 of the 1500 slots at first, whatever its max_tokens.
    assert waste == 0


def test_a_wrong_forecast_wastes_little_work():
    # The scheduler first forecasts 128 tokens for each generation. These all reach 170, so it admits too many.
    _, waste = largest_batch_and_waste(max_tokens=170, stop_rate=0)
    assert 0 < waste < 0.1


@pytest.mark.parametrize("num_states", [0, 9])
def test_kept_prefixes_outlast_their_sequences_and_the_least_recently_used_goes_first(num_states):
    # The cache holds three 10-token documents, so "d" evicts "b", which is the least recently used by then.
    scheduler = Scheduler(cache_slots=35, step_tokens=100, max_batch=8, num_states=num_states)
    reused_tokens = []
    for number, document in enumerate("abacadab"):
        sequence = scheduler.add(number, [ord(document)] * 10 + [number, number], num_kept=10)
        _, ready = scheduler.schedule()
        assert ready == [sequence]
        scheduler.finish(sequence)
        reused_tokens.append(sequence.num_reused_tokens)
    assert reused_tokens == [0, 0, 10, 0, 10, 0, 10, 0]


def test_held_sequences_wait_and_keep_their_prefix():
    scheduler = Scheduler(cache_slots=100, step_tokens=100, max_batch=8)
    first = scheduler.add("first", [7] * 10 + [1, 1])
    second = scheduler.add("second", [7] * 10 + [2, 2])
    scheduler.held_from = second.serial  # This stops the scheduler from admitting `second` or any later sequence.

    _, ready = scheduler.schedule()
    assert ready == [first]
    scheduler.finish(first)
    _, ready = scheduler.schedule()
    assert ready == []

    scheduler.held_from = None
    step, _ = scheduler.schedule()
    assert step.positions.tolist() == [10, 11]


@pytest.mark.parametrize(("spare_slots", "num_states"), [(0, 0), (10_000, 0), (10_000, 40)])
def test_shared_prefixes_are_computed_once_even_in_the_smallest_cache(spare_slots, num_states):
    for seed in range(100):
        rng = random.Random(seed)
        requests = random_requests(rng)
        cache_slots = min_cache_slots(requests) + spare_slots
        scheduler = Scheduler(cache_slots, step_tokens=16, max_batch=8, num_states=num_states)
        engine = SimulatedEngine(scheduler, requests, rng)
        engine.run()

        # A prompt's last token is always computed, for its logits. In sorted order, each prompt's longest common prefix
        # with any earlier prompt is the one with its predecessor.
        shareable = sorted(request.prompt[:-1] for request in requests)
        most_reusable = sum(len(os.path.commonprefix(neighbours)) for neighbours in pairwise(shareable))
        assert sum(engine.reused_tokens.values()) == most_reusable


def test_branches_read_their_prefix_as_one_segment():
    scheduler = Scheduler(cache_slots=1000, step_tokens=1000, max_batch=8)
    for branch in range(5):
        scheduler.add(branch, [7] * 100 + [branch, branch])
    step, ready = scheduler.schedule()
    assert len(ready) == 5
    assert len(step.slots) == 110

    (prefix,) = [segment for segment in step.segment_list() if segment.position == 0]
    assert (prefix.row_start, prefix.row_end) == (0, 110)
    assert prefix.length == 100


def test_a_sequence_larger_than_the_cache_is_refused():
    scheduler = Scheduler(cache_slots=10, step_tokens=4, max_batch=4)
    with pytest.raises(ValueError, match="larger than the cache"):
        scheduler.add(0, [1] * 8, room=3)
