"""Validates the keys with which a task's question lets a student answer. `file.py` calls this.

`where` names the question in error messages, and `written` is a raw value from the file.
"""

from collections.abc import Mapping
from typing import Any

from batchrun.core.errors import Refusal
from batchrun.manifests.record import folded
from batchrun.tasks.syntax import as_text
from batchrun.tasks.task import Question

PROMISE_KEYS = ("agreement", "recall", "precision")


def promise_value(key: str, written: Any, where: str) -> float | dict[str, float]:
    """Return the share that `agreement` promises, or the share by option that `recall` or `precision` does."""
    if key == "agreement":
        return _share(written, key, where)
    if not isinstance(written, Mapping) or not written:
        other_meaning = ". A precision like bf16 holds for the whole job, so move that to the top"
        remedy = other_meaning if key == "precision" else ""
        raise Refusal(f"{where}: '{key}' must give a share for an option, like {{spam: 0.95}}{remedy}")
    return {as_text(option): _share(share, key, where) for option, share in written.items()}


def _share(written: Any, key: str, where: str) -> float:
    problem = f"{where}: '{key}' is {written}; give a share above 0 and up to 1, like 0.95"
    try:
        share = float(str(written))
    except ValueError as error:
        raise Refusal(problem) from error
    if not 0 < share <= 1:
        raise Refusal(problem)
    return share


def check_promised_options(question: Question, where: str) -> None:
    """Refuse a promise on a question that no student can answer, or about an option that it does not have."""
    picks_one = question.type is None or folded(question.type) == "ordered"
    for key in PROMISE_KEYS:
        promise = getattr(question, key)
        if promise is not None and not (question.choices and picks_one):
            raise Refusal(f"{where}: '{key}' needs a question that picks one of fixed 'choices'; remove it")
        for option in promise if isinstance(promise, dict) else ():
            if option not in (question.choices or ()):
                listed = ", ".join(map(str, question.choices or ()))
                raise Refusal(f"{where}: '{key}' names '{option}', which is none of the choices; give one of {listed}")
