"""Puts together the answer of a task whose branches have all ended."""

from batchrun.core.requests import Answer
from batchrun.runtime.answers.evidence import best_sentences, state_scores, word_scores
from batchrun.runtime.answers.taps import Taps
from batchrun.runtime.answers.tasks import Branch, Task
from batchrun.runtime.kinds import columns
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Cache, Network


class Answers:
    def __init__(self, network: Network, cache: Cache, execution: str, speculates: bool) -> None:
        self._decoder = network if isinstance(network, Decoder) else None
        self._cache, self._execution = cache, execution
        self._speculates = speculates
        self._taps = Taps(self._decoder, cache) if self._decoder else None

    def observe(self, branch: Branch) -> None:
        """Takes what the answer needs from the cache, while the branch still holds its slots."""
        task, path = branch.task, branch.path
        query, settings = task.query, task.query.settings
        if branch is task.branches[0] and self._decoder and settings.evidence and query.document is not None:
            states = self._cache.residuals[self._decoder.evidence_depth][path.prompt_slots()]
            task.state_scores = state_scores(query.document, query.question or "", branch.prompt, states)
        if task.num_open == 0 and self._taps and settings.tap_layers:
            task.taps |= self._taps.files(branch.prompt, path.prompt_slots(), settings)
        if self._taps and settings.pass1_logits:
            task.taps |= self._taps.first_pass(branch)

    def of(self, task: Task) -> Answer:
        query, settings = task.query, task.query.settings
        for at, branch in enumerate(task.branches):
            if branch.reading and branch.reading.states:
                task.taps[str(at)] = branch.reading.states
        counts = task.prompt_tokens, task.reused_tokens, task.executed_layers
        results = [each.generation or each.reading for each in task.branches]
        found = columns(query, [each.prompt for each in task.branches], results)
        answer = Answer(*counts, self._execution, effort=settings.effort, taps=task.taps or None, **found)
        if self._speculates and not query.choices:
            answer.drafted_tokens, answer.accepted_tokens = task.drafted_tokens, task.accepted_tokens
            answer.forward_passes = sum(each.generation.num_passes for each in task.branches if each.generation)
        if settings.evidence and query.document is not None:
            scores = [word_scores(query.document, f"{query.question} {_wording(task, answer)}")]
            scores += [] if task.state_scores is None else [task.state_scores]
            answer.evidence = best_sentences(query.document, scores, settings.evidence)
        return answer


def _wording(task: Task, answer: Answer) -> str:
    """What the answer says, for evidence to match."""
    if answer.probabilities is None:
        return answer.text or ""
    options = (task.query.descriptions if task.query.primitive else None) or task.query.described_options
    return options[answer.probabilities.index(max(answer.probabilities))]
