"""Generates short requests: multiple-choice questions with four options, and prompts for free text.

The requests share almost no prefix beyond the chat template.
"""

import random
from typing import Any

_CHOICE_QUESTION_COUNT = 400
_SHORT_ESSAY_COUNT = 24
_LONG_ESSAY_COUNT = 28
_ARITHMETIC_COUNT = 44

_NAMES = ["Amara", "Bruno", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana", "Ivo", "Jun", "Kofi", "Leila", "Mateo"]
_PLACES = ["at the market", "in the store room", "on the farm", "at the school fair", "in the shop", "at the harbour"]
_GOODS = ["apples", "candles", "baskets", "notebooks", "plates", "ropes", "blankets", "spoons", "lamps", "buckets"]

_READERS = ["a child of ten", "a new colleague", "a retired engineer", "a doubtful town council", "a busy shopkeeper"]
_FORMS = ["Write a letter to", "Draft a short talk for", "Prepare a guide for", "Compose a friendly note to"]
_SUBJECTS = [
    "why bread rises in a warm kitchen",
    "how a lock lifts a boat up a canal",
    "what makes a password hard to guess",
    "how to plan a vegetable garden for a dry summer",
    "why old maps disagree about coastlines",
    "how to sort a long list of names quickly",
    "what a small business should know about borrowing",
    "how bees tell each other where the flowers are",
    "why trains need so long to stop",
    "how to settle a quarrel between neighbours",
]
_INSTRUCTIONS = [
    "Begin with an example from everyday life, and come back to it at the end.",
    "Name two common mistakes, and say how each of them can be avoided.",
    "Use no technical term without explaining it in plain words first.",
    "Give the steps in order, and say roughly how long each one takes.",
    "Mention one point on which well-informed people still disagree.",
    "Finish with three questions that would show whether the reader has understood.",
]


def choice_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the `choices` workload: questions that each have four options of their own."""
    return [_choice_record(rng, f"choice-{index}") for index in range(_CHOICE_QUESTION_COUNT)]


def prompt_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the `prompts` workload: writing tasks and arithmetic problems, in random order."""
    records = []
    for index in range(_SHORT_ESSAY_COUNT):
        records.append({"id": f"short-{index}", "prompt": _writing_task(rng, instruction_count=1), "max_tokens": 64})
    for index in range(_LONG_ESSAY_COUNT):
        prompt = _writing_task(rng, instruction_count=rng.randint(2, len(_INSTRUCTIONS)))
        records.append({"id": f"long-{index}", "prompt": prompt, "max_tokens": 128})
    for index in range(_ARITHMETIC_COUNT):
        records.append({"id": f"sum-{index}", "prompt": _arithmetic_problem(rng), "max_tokens": 128})
    rng.shuffle(records)
    return records


def _choice_record(rng: random.Random, record_id: str) -> dict[str, Any]:
    """Return a question about which of four counts is the largest, or the smallest."""
    goods = rng.sample(_GOODS, 4)
    counts = dict(zip(goods, rng.sample(range(2, 30), 4), strict=True))
    listing = ", ".join(f"{count} {name}" for name, count in counts.items())
    extreme, find_extreme = rng.choice([("most", max), ("fewest", min)])
    correct = find_extreme(goods, key=counts.__getitem__)
    rng.shuffle(goods)  # The options are not in the same order as the counts in the question.
    return {
        "id": record_id,
        "question": f"{rng.choice(_NAMES)} counted {listing} {rng.choice(_PLACES)}. Of which were there {extreme}?",
        "choices": [f"the {name}" for name in goods],
        "answer": "ABCD"[goods.index(correct)],
    }


def _writing_task(rng: random.Random, instruction_count: int) -> str:
    task = f"{rng.choice(_FORMS)} {rng.choice(_READERS)} that explains {rng.choice(_SUBJECTS)}."
    return " ".join([task, *rng.sample(_INSTRUCTIONS, instruction_count)])


def _arithmetic_problem(rng: random.Random) -> str:
    seller, buyer = rng.sample(_NAMES, 2)
    goods = rng.choice(_GOODS)
    return (
        f"{seller} has {rng.randint(60, 200)} {goods} {rng.choice(_PLACES)} and sells {rng.randint(5, 25)} of them "
        f"to {buyer} for {rng.randint(2, 9)} coins each. The next day {rng.randint(3, 12)} more turn out to be "
        f"damaged, and the rest go for {rng.randint(2, 9)} coins each. How many coins does {seller} take in all?"
    )
