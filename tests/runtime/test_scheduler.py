"""The scheduler against a simulated model, whose cache holds each token's whole history in place of its keys."""

import os
import random
from itertools import pairwise

import numpy as np
import pytest

from batchrun.runtime.scheduling import scheduler as scheduling
from batchrun.runtime.scheduling.scheduler import Scheduler
from batchrun.runtime.scheduling.step import each_span
from batchrun.runtime.scheduling.tree import ROOT
from tests.support.cases import quick

UNKNOWN = 9


class Model:
    """Checks that every row sees exactly its own history."""

    def __init__(self, scheduler):
        self.scheduler, self.caches, self.states = scheduler, [{}, {}], [{-1: ()}, {-1: ()}]
        self.num_rows = 0

    def run(self, step):
        """Returns the history behind each of the logit rows."""
        cache, state, manager = self.caches[step.stage], self.states[step.stage], self.scheduler.cache
        rows = list(zip(step.token_ids.tolist(), step.positions.tolist(), step.slots.tolist(), strict=True))
        assert len(set(step.slots)) == len(rows) and max(step.slots) < manager.slots.capacity
        seen, read = [{} for _ in rows], []
        for segment in step.each_segment():
            read += range(segment.slot, segment.slot + segment.length)
            for row in range(segment.row_start, segment.row_end):
                for key in range(min(segment.length, rows[row][1] - segment.position + 1)):
                    assert segment.position + key not in seen[row]
                    seen[row][segment.position + key] = segment.slot + key
        assert len(set(read)) == len(read)
        for row, (token, position, slot) in enumerate(rows):
            assert sorted(seen[row]) == list(range(position + 1)) and seen[row][position] == slot
            cache[slot] = (*(cache[seen[row][position - 1]] if position else ()), token)
            assert all(cache[other] == cache[slot][: at + 1] for at, other in seen[row].items())
            assert cache[slot] == self.caches[0][slot]
        for span in each_span(step.spans) if manager.states.capacity else ():
            last = (*state[span.source], *step.token_ids[span.row_start : span.row_end].tolist())
            assert last == cache[rows[span.row_end - 1][2]] and span.target < manager.states.capacity
            if span.target >= 0:
                state[span.target] = last
        self.num_rows += len(rows)
        return [list(cache[rows[row][2]]) for row in step.logit_rows]


def simulate(scheduler, requests, chance, arrivals=None, deepens=0.0, guesses=0.0, guided=(), stops=0.1, keeps=0.0):
    """Plays an engine with random tokens. Returns the reused tokens of each request, and the rows computed."""
    model, lanes, reused, pending = Model(scheduler), scheduler.lanes, {}, list(enumerate(requests))
    histories, arrived, preempted = {}, set(), []
    while pending or not scheduler.is_idle:
        for _ in range(min(len(pending), chance.choice(arrivals) if arrivals else len(pending))):
            number, (prompt, max_tokens) = pending.pop(0)
            companion = prompt[-1:] if number in guided else None
            num_kept = chance.randrange(len(prompt)) if keeps and chance.random() < keeps else 0
            sequence = scheduler.add(number, list(prompt), max_tokens - 1, companion=companion, num_kept=num_kept)
            histories |= dict(zip(sequence.with_companion, [list(prompt), prompt[-1:]], strict=False))
        if scheduler.is_idle:
            continue
        while not scheduler.reserve():
            scheduler.preempt(preempted.append)
        for sequence in lanes.sequences[lanes.is_due]:
            if chance.random() < guesses and sequence.task not in guided:
                count = chance.randint(0, scheduler.room_for_guesses(sequence))
                scheduler.guess(sequence, [(chance.randrange(2), chance.randrange(ROOT, at)) for at in range(count)])
        step, ready = scheduler.schedule()
        assert guesses or (len(step.slots) <= scheduler.step_tokens + 2 and len(ready) <= scheduler.max_batch + 1)
        found, going_on = iter(model.run(step)), []
        for sequence in ready:
            history, (prompt, max_tokens) = histories[sequence], requests[sequence.task]
            assert next(found) == history
            if sequence.guesses:
                accept_some(scheduler, model, sequence, history, [next(found) for _ in sequence.guesses], chance)
            if step.stage == 0 and chance.random() < deepens:
                scheduler.deepen(sequence)
                continue
            arrived.add(sequence)
            leader = next(each for each in histories if each.task == sequence.task)
            if not arrived.issuperset(leader.with_companion):
                continue
            arrived -= set(leader.with_companion)
            token = chance.randrange(2)
            for each in leader.with_companion:
                histories[each].append(token)
            assert lanes.room[leader.lane] == max_tokens - len(histories[leader]) + len(prompt)
            if not lanes.room[leader.lane] or chance.random() < stops:
                assert leader.task not in reused
                reused[leader.task] = leader.num_reused_tokens
                scheduler.finish(leader)
            else:
                going_on.append((leader.lane, token))
        assert next(found, None) is None
        if going_on:
            chosen, tokens = np.array(going_on).T
            lanes.extend(chosen, tokens * 0 + UNKNOWN)
            scheduler.reserve()
            lanes.replace_newest(chosen, tokens)
    assert len(reused) == len(requests) and len(preempted) == scheduler.num_preemptions
    assert scheduler.num_waiting_tokens == lanes.num_taken == 0
    scheduler._drop_prefixes([*scheduler._kept])
    assert all(each.num_free == each.capacity for each in (scheduler.cache.slots, scheduler.cache.states))
    return reused, model.num_rows


def accept_some(scheduler, model, sequence, history, behind_guesses, chance):
    paths = {ROOT: []}
    for at, (_, parent) in enumerate(sequence.guesses):
        paths[at] = [*paths[parent], at]
        assert behind_guesses[at] == history + [sequence.guesses[each][0] for each in paths[at]]
    kept = chance.choice([*paths.values()])
    history += [sequence.guesses[each][0] for each in kept]
    cache = model.caches[0]
    for held, moves in zip((cache, model.states[0]), scheduler.accept(sequence, kept), strict=True):
        held |= {target: held[source] for source, target in moves}


def random_requests(chance, lengths=(1, 1, 3, 12)):
    """Two tokens make prefixes collide often."""
    requests = []
    for _ in range(chance.randint(1, 30)):
        start = chance.choice(requests)[0][: chance.randint(0, 30)] if requests else []
        ending = [chance.randrange(2) for _ in range(chance.randint(0 if start else 1, 12))]
        requests.append((start + ending, chance.choice(lengths)))
    return requests


def least_slots(requests, guided=()):
    return max(len(prompt) + most - 1 + most * (at in guided) for at, (prompt, most) in enumerate(requests))


@pytest.mark.parametrize("first_seed", quick(1, range(0, 300, 100)))
def test_each_row_sees_its_own_history_under_any_budget_and_through_preemption(first_seed, monkeypatch):
    num_preemptions = 0
    for seed in range(first_seed, first_seed + 100):
        chance = random.Random(seed)
        monkeypatch.setattr(scheduling, "_LEAST_CHUNK", chance.choice([1, 1, 3, 128]))
        requests = random_requests(chance, (1, 1, 3, 12, 20))
        step_tokens, num_states = chance.choice([1, 3, 16, 200]), chance.choice([0, 0, 0, 0, 1, 2, 5, 50])
        guided = {at for at in range(len(requests)) if num_states != 1 and seed % 2 and chance.random() < 0.3}
        slots = least_slots(requests, guided) + chance.choice([0, 5, 30, 1000])
        scheduler = Scheduler(slots, step_tokens, chance.randint(1, step_tokens), chance.random() < 0.9, num_states)
        deepens = chance.choice([0, 0, 0.3, 1])
        guesses = 0 if deepens else chance.choice([0, 0.5])
        simulate(
            scheduler, requests, chance, [0, 1, 4, 30], deepens, guesses, guided, chance.choice([0, 0.1]), seed % 3 / 2
        )
        num_preemptions += scheduler.num_preemptions
    assert num_preemptions > 30


def test_a_generous_limit_costs_no_batch_and_a_wrong_forecast_little_work():
    def batch_and_waste(max_tokens, stops):
        scheduler, sizes = Scheduler(1500, 256, 64), []
        schedule = scheduler.schedule
        scheduler.schedule = lambda: sizes.append(len((found := schedule())[1])) or found
        requests = [([number] * 10, max_tokens) for number in range(2, 42)]
        _, num_rows = simulate(scheduler, requests, random.Random(0), stops=stops)
        return max(sizes), num_rows / (sum(sizes) + 9 * len(requests)) - 1

    assert batch_and_waste(1400, stops=0.1) == batch_and_waste(129, stops=0.1) == (10, 0)
    assert 0 < batch_and_waste(170, stops=0)[1] < 0.1


@pytest.mark.parametrize("num_states", [0, 9])
def test_kept_prefixes_outlast_their_sequences_and_the_longest_unused_goes_first(num_states):
    scheduler, reused = Scheduler(35, 100, 8, True, num_states), []
    for number, document in enumerate("abacadab"):
        sequence = scheduler.add(number, [ord(document)] * 10 + [number, number], num_kept=10)
        assert scheduler.schedule()[1] == [sequence]
        scheduler.finish(sequence)
        reused.append(sequence.num_reused_tokens)
    assert reused == [0, 0, 10, 0, 10, 0, 10, 0]


def test_held_sequences_wait_and_keep_their_prefix():
    scheduler = Scheduler(100, 100, 8)
    scheduler.add("first", [7] * 10 + [1, 1])
    scheduler.held_from = scheduler.add("second", [7] * 10 + [2, 2]).serial
    (first,) = scheduler.schedule()[1]
    scheduler.finish(first)
    assert first.task == "first" and scheduler.schedule()[1] == []
    scheduler.held_from = None
    assert scheduler.schedule()[0].positions.tolist() == [10, 11]


@pytest.mark.parametrize(("spare_slots", "num_states"), [(0, 0), (10_000, 0), (10_000, 40)])
def test_known_work_is_computed_once_even_in_the_smallest_cache(spare_slots, num_states):
    for seed in range(100):
        chance = random.Random(seed)
        requests = random_requests(chance)
        reused, _ = simulate(Scheduler(least_slots(requests) + spare_slots, 16, 8, True, num_states), requests, chance)
        shareable = sorted(prompt[:-1] for prompt, _ in requests)
        assert sum(reused.values()) == sum(len(os.path.commonprefix(pair)) for pair in pairwise(shareable))


def test_branches_read_their_prefix_as_one_segment():
    scheduler = Scheduler(1000, 1000, 8)
    for branch in range(5):
        scheduler.add(branch, [7] * 100 + [branch, branch])
    step, ready = scheduler.schedule()
    assert len(ready) == 5 and len(step.slots) == 110
    assert [(each.row_start, each.row_end, each.length) for each in step.each_segment() if each.position == 0] == [
        (0, 110, 100)
    ]


def test_a_sequence_larger_than_the_cache_is_refused():
    with pytest.raises(ValueError, match="larger than the cache"):
        Scheduler(10, 4, 4).add(0, [1] * 8, 3)
