"""Generates customers' messages about their orders, whose facts are to be extracted as JSON under a schema."""

import random
from typing import Any

_MESSAGE_COUNT = 96
_MAX_TOKENS = 128
_FILLERS_PER_MESSAGE = 2

_FIRST_NAMES = ["Edda", "Tobias", "Ines", "Rufus", "Marta", "Caspar", "Leila", "Goran", "Hana", "Kofi"]
_LAST_NAMES = ["Marrow", "Quill", "Halloway", "Penhale", "Oakeshott", "Wray", "Tamsin", "Vireo"]
_TOWNS = ["Ashcombe", "Brinhaven", "Corminster", "Dellstead", "Everswick", "Farnhaven", "Kelstead"]
_PRODUCTS = ["walnut desk lamp", "copper kettle", "woollen blanket", "folding garden chair", "ceramic bread bin"]
_COMPLAINTS = {
    "damaged": "The box was crushed when it came, and there is a crack right across the front.",
    "late": "It was promised for last Tuesday, and there is still no sign of the parcel.",
    "wrong_item": "What I found in the box is something else altogether, which I never asked for.",
    "overcharged": "My bank statement shows that you took the money twice on the same day.",
}
_FILLERS = [
    "I have bought from you for years, and never had trouble before.",
    "It was meant as a present, so this is rather awkward for me.",
    "I rang twice this morning, but gave up after a long wait.",
    "Please answer by email, as I am seldom at home during the day.",
    "My neighbour recommended your shop, and I should like to do the same.",
]

_PROPERTIES = {
    "customer_name": {"type": "string", "maxLength": 40},
    "order_number": {"type": "string", "pattern": "^A-[0-9]{4}$"},
    "product_name": {"type": "string", "maxLength": 40},
    "delivery_town": {"type": "string", "maxLength": 30},
    "quantity_ordered": {"type": "integer", "minimum": 1, "maximum": 99},
    "problem_type": {"enum": list(_COMPLAINTS)},
    "wants_refund": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES), "additionalProperties": False}
_QUESTION = f"Give the facts of this message as JSON, with the keys {', '.join(_PROPERTIES)}."


def extraction_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the `extract` workload."""
    asking = {"question": _QUESTION, "json_schema": _SCHEMA, "max_tokens": _MAX_TOKENS}
    return [{"id": f"order-{index}", "document": _message(rng), **asking} for index in range(_MESSAGE_COUNT)]


def _message(rng: random.Random) -> str:
    order = f"A-{rng.randint(1000, 9999)}"
    sentences = [
        f"Order {order} was for {rng.randint(1, 6)} of your {rng.choice(_PRODUCTS)}, to go to {rng.choice(_TOWNS)}.",
        rng.choice(list(_COMPLAINTS.values())),
        *rng.sample(_FILLERS, _FILLERS_PER_MESSAGE),
        rng.choice(["I want my money back.", "Just put it right, and I shall be content."]),
        f"Regards, {rng.choice(_FIRST_NAMES)} {rng.choice(_LAST_NAMES)}",
    ]
    return " ".join(sentences)
