"""Puts together the answer of a task whose branches have all ended."""

from typing import Any

from batchrun.requests import Answer
from batchrun.runtime.decisions import decision_columns
from batchrun.runtime.evidence import best_sentences, state_scores, word_scores
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Cache, Network
from batchrun.runtime.taps import Taps
from batchrun.runtime.tasks import Path, Task


class Answers:
    def __init__(self, network: Network, cache: Cache, execution: str) -> None:
        self._decoder = network if isinstance(network, Decoder) else None
        self._cache, self._execution = cache, execution
        self._taps = Taps(self._decoder, cache) if self._decoder else None

    def of(self, task: Task, last: Path) -> Answer:
        """`last` must still hold its slots."""
        query, settings, prompt = task.query, task.query.settings, last.task.prompt
        columns = self._columns(task)
        counts = task.prompt_tokens, task.reused_tokens, task.executed_layers
        answer = Answer(*counts, self._execution, effort=settings.effort, **columns)
        if settings.evidence and query.document is not None:
            scores = [word_scores(query.document, f"{query.question} {_wording(task, answer)}")]
            if self._decoder:
                states = self._cache.residuals[self._decoder.evidence_depth][last.prompt_slots()]
                scores.append(state_scores(query.document, query.question or "", prompt, states))
            answer.evidence = best_sentences(query.document, scores, settings.evidence)
        if settings.tap_layers and self._taps:
            answer.taps = self._taps.files(prompt, last.prompt_slots(), settings)
        return answer

    @staticmethod
    def _columns(task: Task) -> dict[str, Any]:
        if generation := task.branches[0].generation:
            ids, reason = generation.token_ids, generation.finish_reason
            return {"text": generation.text(), "token_ids": ids, "generated_tokens": len(ids), "finish_reason": reason}
        return decision_columns(task.query, [branch.reading for branch in task.branches if branch.reading])


def _wording(task: Task, answer: Answer) -> str:
    """What the answer says, for evidence to match."""
    if answer.probabilities is None:
        return answer.text or ""
    options = task.query.descriptions or task.query.choices or []
    return options[answer.probabilities.index(max(answer.probabilities))]
