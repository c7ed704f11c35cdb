"""Puts together the answer of a task whose branches have all ended.

A task is a submitted query, and a branch is one of its prompts or samples (see `tasks.py`). `branches.py` calls this.
"""

from batchrun.core.requests import Answer
from batchrun.runtime.answers.evidence import best_sentences, state_scores, word_scores
from batchrun.runtime.answers.taps import Taps
from batchrun.runtime.answers.tasks import Branch, Task
from batchrun.runtime.config import Feature
from batchrun.runtime.kinds import columns
from batchrun.runtime.models.decoder import decoder_with
from batchrun.runtime.models.network import KVCache, Network


class AnswerBuilder:
    """Is shown each branch as it ends, and builds the answer after the last."""

    def __init__(self, network: Network, cache: KVCache, *, execution: str, speculates: bool) -> None:
        self._decoder = decoder_with(network, Feature.HIDDEN_STATES)
        self._cache = cache
        self._execution = execution
        self._speculates = speculates
        self._taps = Taps(self._decoder, cache) if self._decoder else None

    def observe(self, branch: Branch) -> None:
        """Take the hidden states that the answer needs from the cache, while the branch still holds its slots."""
        if self._decoder is None or self._taps is None:
            return
        task = branch.task
        query = task.query
        settings = query.settings
        if settings.evidence and query.document is not None and branch is task.branches[0]:
            states = self._cache.residuals[self._decoder.evidence_depth][branch.path.prompt_slots()]
            task.state_scores = state_scores(query.document, query.question or "", branch.prompt, states)
        if settings.tap_layers and task.num_open == 0:
            task.taps |= self._taps.files(branch.prompt, branch.path.prompt_slots(), settings)
        if settings.pass1_logits:
            task.taps |= self._taps.first_pass(branch)

    def build(self, task: Task) -> Answer:
        """Return a task's answer: the columns of its kind of request, its counts, and any taps and evidence."""
        query = task.query
        settings = query.settings
        for index, branch in enumerate(task.branches):
            if branch.reading and branch.reading.states:  # These are for fitting a linear probe.
                task.taps[str(index)] = branch.reading.states

        prompts = [branch.prompt for branch in task.branches]
        results = [branch.generation or branch.reading for branch in task.branches]
        answer = Answer(
            prompt_tokens=task.prompt_tokens,
            reused_tokens=task.reused_tokens,
            executed_layers=task.executed_layers,
            execution=self._execution,
            effort=settings.effort,
            taps=task.taps or None,
            **columns(query, prompts, results),
        )
        if self._speculates and query.generates:
            answer.drafted_tokens = task.drafted_tokens
            answer.accepted_tokens = task.accepted_tokens
            answer.forward_passes = sum(branch.generation.num_passes for branch in task.branches if branch.generation)
        if settings.evidence and query.document is not None:
            question_and_answer = f"{query.question} {_answer_text(task, answer)}"
            scores = [word_scores(query.document, question_and_answer)]
            if task.state_scores is not None:
                scores.append(task.state_scores)
            answer.evidence = best_sentences(query.document, scores, settings.evidence)
        return answer


def _answer_text(task: Task, answer: Answer) -> str:
    """Return the generated text or the chosen option, for evidence to match."""
    if answer.probabilities is None:
        return answer.text or ""
    query = task.query
    options = query.descriptions if query.primitive and query.descriptions else query.described_options
    likeliest = answer.probabilities.index(max(answer.probabilities))
    return options[likeliest]
