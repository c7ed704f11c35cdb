"""Finds the opening of each question: the tokens that all its prompts start with, such as its few-shot examples.

A job that teaches a student asks its model in rounds, between which the engine is idle. It keeps the openings in the KV
cache, or each round would compute them again.
"""

from batchrun.runtime.answers.tasks import Task
from batchrun.runtime.scheduling.tree import common_prefix_length

_MAX_QUESTIONS = 256  # With more, each row has a question of its own.


class Openings:
    """The common start of the prompts that have been seen, for each question and way of asking it."""

    def __init__(self) -> None:
        self._token_ids: dict[tuple[str | None, str | None], list[int]] = {}

    def length_in(self, task: Task, token_ids: list[int]) -> int:
        """Note one of a task's prompts, and return the length of what it shares with all of its question's."""
        _, question_id = task.key
        key = (question_id, task.query.scorer.name if task.query.scorer else None)
        opening = self._token_ids.get(key)
        if opening is None:
            if len(self._token_ids) < _MAX_QUESTIONS:
                self._token_ids[key] = list(token_ids)
            return 0
        del opening[common_prefix_length(opening, token_ids) :]
        return len(opening)
