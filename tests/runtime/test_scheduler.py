"""The scheduler against a simulated model, whose cache holds each token's whole history in place of its keys."""

import os
import random
from itertools import pairwise

import pytest

from batchrun.runtime.scheduler import Scheduler


def simulate(scheduler, requests, chance, arrivals=None, deepens=0.0):
    """Checks that every row sees exactly its own history. Returns the reused tokens of each request."""
    caches, states, reused, pending = [{}, {}], [{-1: ()}, {-1: ()}], {}, list(enumerate(requests))
    histories = {number: list(prompt) for number, (prompt, _) in pending}
    while pending or not scheduler.is_idle:
        for _ in range(min(len(pending), chance.choice(arrivals) if arrivals else len(pending))):
            number, (prompt, max_tokens) = pending.pop(0)
            scheduler.add(number, list(prompt), max_tokens)
        if scheduler.is_idle:
            continue
        step, ready = scheduler.schedule()
        assert 0 < len(step.slots) <= scheduler.step_tokens + 1
        assert len(set(step.slots)) == len(step.slots) and max(step.slots) < scheduler.allocator.capacity
        assert len(ready) <= scheduler.max_batch

        cache, state = caches[step.stage], states[step.stage]
        seen = [{} for _ in step.slots]
        for segment in step.segments:
            for row in range(segment.row_start, segment.row_end):
                for key in range(min(segment.length, step.positions[row] - segment.position + 1)):
                    assert segment.position + key not in seen[row]
                    seen[row][segment.position + key] = segment.slot + key
        for row, (token, position, slot) in enumerate(zip(step.token_ids, step.positions, step.slots, strict=True)):
            assert sorted(seen[row]) == list(range(position + 1)) and seen[row][position] == slot
            cache[slot] = (*(cache[seen[row][position - 1]] if position else ()), token)
            assert all(cache[other] == cache[slot][: at + 1] for at, other in seen[row].items())
            assert cache[slot] == caches[0][slot]
        for span in step.spans if scheduler.states.capacity else ():
            last = (*state[span.source], *step.token_ids[span.row_start : span.row_end])
            assert last == cache[step.slots[span.row_end - 1]] and span.target < scheduler.states.capacity
            if span.target >= 0:
                state[span.target] = last

        for sequence, row in zip(ready, step.logit_rows, strict=True):
            history, (prompt, max_tokens) = histories[sequence.task], requests[sequence.task]
            assert list(cache[step.slots[row]]) == history
            if step.stage == 0 and chance.random() < deepens:
                scheduler.deepen(sequence)
                continue
            history.append(chance.randrange(2))
            if len(history) - len(prompt) == max_tokens or chance.random() < 0.1:
                assert sequence.task not in reused
                reused[sequence.task] = sequence.num_reused_tokens
                scheduler.finish(sequence)
            else:
                scheduler.extend(sequence, history[-1])
    assert len(reused) == len(requests)
    assert scheduler.allocator.num_free == scheduler.allocator.capacity and scheduler.num_waiting_tokens == 0
    assert scheduler.states.num_free == scheduler.states.capacity
    return reused


def random_requests(chance):
    """Two tokens make prefixes collide often."""
    requests = []
    for _ in range(chance.randint(1, 30)):
        start = chance.choice(requests)[0][: chance.randint(0, 30)] if requests else []
        ending = [chance.randrange(2) for _ in range(chance.randint(0 if start else 1, 12))]
        requests.append((start + ending, chance.choice([1, 1, 3, 12])))
    return requests


@pytest.mark.parametrize("first_seed", range(0, 1000, 100))
def test_each_row_sees_its_own_history_under_any_budget(first_seed):
    for seed in range(first_seed, first_seed + 100):
        chance = random.Random(seed)
        requests = random_requests(chance)
        least = max(Scheduler.slots_needed(len(prompt), max_tokens) for prompt, max_tokens in requests)
        step_tokens = chance.choice([1, 3, 16, 200])
        slots, num_states = least + chance.choice([0, 5, 30, 1000]), chance.choice([0, 0, 0, 1, 2, 5, 50])
        scheduler = Scheduler(slots, step_tokens, chance.randint(1, step_tokens), chance.random() < 0.9, num_states)
        simulate(scheduler, requests, chance, arrivals=[0, 1, 4, 30], deepens=chance.choice([0, 0.3, 1]))


@pytest.mark.parametrize(("spare_slots", "num_states"), [(0, 0), (10_000, 0), (10_000, 40)])
def test_known_work_is_computed_once_even_in_the_smallest_cache(spare_slots, num_states):
    for seed in range(100):
        chance = random.Random(seed)
        requests = random_requests(chance)
        least = max(Scheduler.slots_needed(len(prompt), max_tokens) for prompt, max_tokens in requests)
        reused = simulate(Scheduler(least + spare_slots, 16, 8, True, num_states), requests, chance)
        shareable = sorted(prompt[:-1] for prompt, _ in requests)
        assert sum(reused.values()) == sum(len(os.path.commonprefix(pair)) for pair in pairwise(shareable))


def test_branches_read_their_prefix_as_one_segment():
    scheduler = Scheduler(1000, 1000, 8)
    for branch in range(5):
        scheduler.add(branch, [7] * 100 + [branch, branch], 1)
    step, ready = scheduler.schedule()
    assert len(ready) == 5 and len(step.slots) == 110
    assert [(each.row_start, each.row_end, each.length) for each in step.segments if each.position == 0] == [
        (0, 110, 100)
    ]


def test_a_sequence_larger_than_the_cache_is_refused():
    with pytest.raises(ValueError, match="larger than the cache"):
        Scheduler(10, 4, 4).add(0, [1] * 8, 4)
