"""Generates invented service agreements, as workloads of long documents with many questions each ("fan-out").

Every agreement has the same 17 multiple-choice questions. Each asks whether the agreement confirms a duty, rules it out
or is silent about it.
"""

import random
from typing import Any, NamedTuple

# Each entry is the approximate length of one agreement in words.
_FANOUT_WORD_COUNTS = [1200, 930, 1880, 1700, 1730, 1280, 2560, 740]
_HELD_OUT_WORD_COUNTS = [4800, 2730, 1060, 1100, 2060, 390, 870, 1870, 1880, 2370, 1730, 980]

_CHOICES = ["The agreement confirms it", "The agreement rules it out", "The agreement is silent about it"]
# These weights set how often each of _CHOICES, lettered in order, is the correct answer.
_LETTER_WEIGHTS = {"A": 5, "B": 1, "C": 4}


class Term(NamedTuple):
    """A term is a duty of one party, which an agreement can require, rule out or leave unmentioned."""

    party: str
    action: str


_TERMS = [
    Term("Supplier", "return or destroy all confidential information when the work ends"),
    Term("Supplier", "insure its staff and its tools for as long as they are on the premises"),
    Term("Supplier", "repair, at its own cost, any defect that appears in the first twelve months"),
    Term("Supplier", "obtain written consent before it hands any part of the work to a subcontractor"),
    Term("Supplier", "send a written report on the progress of the work at the end of every month"),
    Term("Supplier", "keep a stock of spare parts for five years after the last delivery"),
    Term("Supplier", "answer emergency calls at night, at weekends and on public holidays"),
    Term("Supplier", "train the Customer's employees in the safe use of the equipment"),
    Term("Supplier", "take away and recycle all packaging and waste that the work produces"),
    Term("Customer", "pay each correct invoice within thirty days of the day on which it arrives"),
    Term("Customer", "pay interest on any sum that remains unpaid after its due date"),
    Term("Customer", "provide power, water and a locked store room free of charge"),
    Term("Customer", "refund the travel and lodging costs of the Supplier's engineers"),
    Term("Customer", "order a minimum quantity of services in each calendar year"),
    Term("Customer", "give ninety days of written notice before it ends the agreement"),
    Term("Customer", "inspect each delivery and report any damage within five working days"),
    Term("Customer", "refrain from hiring the Supplier's employees for one year after the work ends"),
]

_COMPANY_NAMES = ["Arvenna", "Brockmere", "Caldrith", "Dunmarrow", "Elsworthy", "Fennick", "Garrowby", "Hollinsby"]
_COMPANY_TRADES = ["Pumps", "Bakeries", "Freight", "Optics", "Textiles", "Refrigeration", "Printing", "Joinery"]

# A filler sentence combines a condition, a party and a duty from these lists. None of them relates to any of _TERMS.
_CONDITIONS = [
    "Unless the parties agree otherwise in writing",
    "Before the start of each stage of the work",
    "If the other party makes a reasonable request",
    "As far as the law of the place of performance allows",
    "Whenever the timetable in the second schedule is changed",
    "Within a reasonable time after the date of this agreement",
    "Where an event beyond its control delays the work",
    "Without limiting any of its other duties under this agreement",
    "If a public authority asks about the work or the premises",
    "After any change in its ownership or its management",
    "At least once in every quarter of the year",
    "In the event of a disagreement about the scope of the services",
]
_PARTIES = ["the Supplier", "the Customer", "each party"]
_DUTIES = [
    "name a person who has the authority to take decisions on its behalf",
    "confirm the postal address to which formal letters are to be sent",
    "attend a meeting at a time and a place that suit both parties",
    "check that the drawings in its possession are the latest ones",
    "make sure that its licences and permits are still valid",
    "keep accurate records of the hours that have been worked",
    "tell the other party of anything that is likely to affect the timetable",
    "review the list of the people who may enter the premises",
    "take all reasonable steps to keep any loss as small as possible",
    "sign the documents that are needed to give effect to this agreement",
    "consider in good faith any proposal to simplify the work",
    "bring the site rules to the attention of everyone whom they concern",
    "set out its position in a short letter, with its reasons",
    "correct any mistake that it finds in the information that it has given",
]


def fanout_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the 8 agreements of the `fanout` workload."""
    return [agreement(rng, f"fanout-{index}", words) for index, words in enumerate(_FANOUT_WORD_COUNTS)]


def held_out_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the 12 agreements of the `contracts` workload, a held-out set for tasks that were tuned on `fanout`."""
    return [agreement(rng, f"contract-{index}", words) for index, words in enumerate(_HELD_OUT_WORD_COUNTS)]


def agreement(rng: random.Random, record_id: str, word_count: int) -> dict[str, Any]:
    """Return the record of one agreement of about `word_count` words, with a question about every term."""
    clauses = []
    questions = []
    for number, term in enumerate(_TERMS, start=1):
        # Draw the correct answer first, and then write a clause to match it. "C" (silent) needs no clause.
        (letter,) = rng.choices(list(_LETTER_WEIGHTS), weights=list(_LETTER_WEIGHTS.values()))
        if letter == "A":
            clauses.append(f"The {term.party} shall {term.action}.")
        elif letter == "B":
            clauses.append(f"Nothing in this agreement obliges the {term.party} to {term.action}.")
        question = f"How does the agreement treat the following claim? The {term.party} has a duty to {term.action}."
        questions.append({"id": f"term-{number}", "question": question, "choices": list(_CHOICES), "answer": letter})

    heading = _heading(rng)
    words_written = len(" ".join([heading, *clauses]).split())
    while words_written < word_count:
        clause = f"{_filler_sentence(rng)} {_filler_sentence(rng)}"
        clauses.append(clause)
        words_written += len(clause.split())
    rng.shuffle(clauses)

    numbered_clauses = [f"{number}. {clause}" for number, clause in enumerate(clauses, start=1)]
    return {"id": record_id, "document": "\n".join([heading, *numbered_clauses]), "questions": questions}


def _heading(rng: random.Random) -> str:
    supplier, customer = (f"{name} {rng.choice(_COMPANY_TRADES)} Ltd" for name in rng.sample(_COMPANY_NAMES, 2))
    return (
        f"SERVICE AGREEMENT {rng.randint(1000, 9999)}\n"
        f'This agreement is made between {supplier} (the "Supplier") and {customer} (the "Customer").'
    )


def _filler_sentence(rng: random.Random) -> str:
    return f"{rng.choice(_CONDITIONS)}, {rng.choice(_PARTIES)} shall {rng.choice(_DUTIES)}."
