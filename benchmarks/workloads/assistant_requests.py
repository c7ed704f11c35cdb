"""Generates one-line requests to a virtual assistant, each labelled with one of ten topics."""

import random
from typing import Any

_REQUESTS_PER_TOPIC = 50
_LABELLING_COUNT = 2000

_OPENINGS = ["", "hey, ", "quick one: ", "assistant, ", "okay, ", "one more thing, "]
_ENDINGS = ["", " please", ", thanks", " if you can"]
_REASONS = ["i am running late", "it slipped my mind", "my sister keeps asking", "no hurry at all", "before i forget"]
_SPEAKERS = ["amara", "bruno", "chen", "dalia", "emeka", "freya", "goran", "hana", "ivo", "jun", "kofi", "leila"]
_REQUESTS = {
    "auto_and_commute": [
        "find a petrol station on my route",
        "check the ring road for queues",
        "say when the van is due for a service",
        "look up the right pressure for my rear tyres",
    ],
    "banking": [
        "move forty pounds into my savings",
        "read out the last payments from my account",
        "settle the water bill from my current account",
        "see whether my rent has left the bank",
    ],
    "credit_cards": [
        "ask for a higher limit on my gold card",
        "count the points that my card has earned",
        "block the credit card that i dropped",
        "look up the yearly fee for this card",
    ],
    "home": [
        "put light bulbs on the shopping list",
        "play something calm in the living room",
        "remind me to water the ferns",
        "see where my parcel has got to",
    ],
    "kitchen_and_dining": [
        "suggest a supper with leeks and rice",
        "get us a table at the noodle bar",
        "say how long lentils need to simmer",
        "find something to use in place of cream",
    ],
    "meta": [
        "talk a little more slowly",
        "switch to a deeper voice",
        "forget that last command",
        "answer in italian from here on",
    ],
    "small_talk": [
        "cheer me up with a riddle",
        "say what you do for fun",
        "tell me whether you ever dream",
        "wish me a good morning",
    ],
    "travel": [
        "find a cheap flight to lisbon",
        "look up the entry rules for peru",
        "get me a hotel room near the old harbour",
        "say which plugs they use in norway",
    ],
    "utility": [
        "wake me at ten to seven",
        "work out nineteen times forty",
        "say whether it will snow tonight",
        "explain what the word frugal means",
    ],
    "work": [
        "count the days of leave that i have left",
        "set up a meeting with the design team",
        "say when my salary is next paid",
        "explain the tax line on my payslip",
    ],
}


def request_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the `texts` workload, which has the same number of distinct requests for each topic, in random order."""
    labelled_texts = []
    for label, requests in _REQUESTS.items():
        beginnings = [opening + request for opening in _OPENINGS for request in requests]
        wordings = [beginning + ending for beginning in beginnings for ending in _ENDINGS]
        labelled_texts += [(text, label) for text in rng.sample(wordings, _REQUESTS_PER_TOPIC)]
    rng.shuffle(labelled_texts)
    return [
        {"id": f"request-{index}", "document": text, "label": label}
        for index, (text, label) in enumerate(labelled_texts)
    ]


def labelling_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the `labels` workload: short texts under one question."""
    labelled_texts = [
        (f"{speaker} here, {reason}: {request}", label)
        for speaker in _SPEAKERS
        for reason in _REASONS
        for label, requests in _REQUESTS.items()
        for request in requests
    ]
    asking = {"question": "What is this request about?", "choices": list(_REQUESTS)}
    return [
        {"id": f"request-{index}", "document": f"#{rng.randrange(10_000)} {text}", **asking, "answer": label}
        for index, (text, label) in enumerate(rng.sample(labelled_texts, _LABELLING_COUNT))
    ]
