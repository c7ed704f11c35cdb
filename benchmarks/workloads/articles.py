"""Generates articles about invented towns, with questions whose short answers appear verbatim in the text."""

import random
from typing import Any, NamedTuple

# Each entry is the number of questions about one article.
_DOCQA_QUESTION_COUNTS = [23, 25, 25, 25, 25, 25, 25, 25]
_EVIDENCE_QUESTION_COUNTS = [25] * 40
_PARAGRAPHS = 5
_FILLERS_PER_PARAGRAPH = 5
_MAX_TOKENS = 24

_TOWN_STARTS = ["Ash", "Brin", "Cor", "Dell", "Evers", "Farn", "Glen", "Har", "Ister", "Kel"]
_TOWN_ENDS = ["combe", "haven", "minster", "stead", "wick"]
_BUILDINGS = ["library", "lighthouse", "corn mill", "market hall", "theatre", "observatory", "town hall", "hospital"]


class Fact(NamedTuple):
    """Holds a sentence template about a building, the question that it answers, and the values for `{answer}`."""

    sentence: str
    question: str
    answers: list[str]


_FACTS = [
    Fact(
        "The {building} was finished in {answer}, after a long quarrel about its cost.",
        "In which year was the {building} completed?",
        [str(year) for year in range(1700, 1900, 7)],
    ),
    Fact(
        "The plans for the {building} were drawn by {answer}, who had never built anything so large.",
        "Who designed the town's {building}?",
        ["Edda Marrow", "Tobias Quill", "Ines Halloway", "Rufus Penhale", "Marta Oakeshott", "Caspar Wray"],
    ),
    Fact(
        "The walls of the {building} are of {answer}, which was brought up the river on barges.",
        "What material was used to build the {building}?",
        ["red sandstone", "grey granite", "yellow brick", "white limestone", "black basalt", "split flint"],
    ),
    Fact(
        "Most of the money for the {building} came from {answer}, and the rest was borrowed.",
        "How did the town pay for the {building}?",
        ["a tax on salt", "a public lottery", "the wool merchants", "a widow's bequest", "the harbour tolls"],
    ),
    Fact(
        "In the last century the {building} had to close for several years because of {answer}.",
        "Why was the {building} shut for a time?",
        ["a fire in the roof", "a spring flood", "dry rot", "a lack of staff", "a crack in the foundations"],
    ),
]

# These filler sentences answer none of the questions.
_FILLERS = [
    "Visitors who arrive by the coast road see it long before they reach the first houses.",
    "A painting in the county museum shows it surrounded by orchards, of which none remain.",
    "Little is known of the labourers, since the parish records of those years are lost.",
    "The square in front of it fills with stalls on the first Saturday of each month.",
    "Opinion in the town was divided at first, and the local newspaper printed angry letters.",
    "Swifts nest under the eaves every summer and leave again in the middle of August.",
    "A society of volunteers looks after the garden and shows school classes around.",
    "When the railway came, the streets nearby were widened and several cottages were pulled down.",
    "Travellers of the period mention it in their diaries, though seldom with much praise.",
    "Its clock runs a few minutes slow, and the inhabitants have learnt to allow for that.",
    "Electric light was put in late, because the council thought it a passing fashion.",
    "From the upper windows one can follow the valley as far as the hills in the north.",
]


def docqa_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the 8 articles of the `docqa` workload, which have 198 questions in all."""
    return _articles(rng, _DOCQA_QUESTION_COUNTS)


def evidence_records(rng: random.Random) -> list[dict[str, Any]]:
    """Return the 40 articles of the `evidence` workload."""
    return _articles(rng, _EVIDENCE_QUESTION_COUNTS)


def _articles(rng: random.Random, question_counts: list[int]) -> list[dict[str, Any]]:
    towns = [start + end for start in _TOWN_STARTS for end in _TOWN_ENDS]
    rng.shuffle(towns)
    return [_article(rng, towns.pop(), count) for count in question_counts]


def _article(rng: random.Random, town: str, question_count: int) -> dict[str, Any]:
    """Return the record of one article, which has a paragraph for each of the town's buildings."""
    paragraphs = [f"{town} is a town of about {rng.randint(4, 60)} thousand people, known for its old buildings."]
    questions: list[dict[str, Any]] = []
    for building in rng.sample(_BUILDINGS, _PARAGRAPHS):
        sentences = rng.sample(_FILLERS, _FILLERS_PER_PARAGRAPH)
        for fact in _FACTS:
            answer = rng.choice(fact.answers)
            sentences.append(fact.sentence.format(building=building, answer=answer))
            question = fact.question.format(building=building)
            question_id = f"q{len(questions) + 1}"
            questions.append({"id": question_id, "question": question, "max_tokens": _MAX_TOKENS, "answer": answer})
        rng.shuffle(sentences)
        paragraphs.append(" ".join([f"{town} is proud of its {building}.", *sentences]))

    # benchmarks/evidence.py recognises English articles by the "-en-" in their ids.
    record_id = f"article-en-{town.lower()}"
    return {"id": record_id, "document": "\n\n".join(paragraphs), "questions": questions[:question_count]}
