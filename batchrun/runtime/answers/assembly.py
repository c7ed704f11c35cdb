"""Builds the answer of a task whose branches have all ended.

A task is a submitted query, and a branch is one of its prompts or samples (see `tasks.py`). A branch ends with
either a generation (generated text) or a reading (values read from the logits, such as option probabilities).
"Taps" are files of saved hidden states, and "evidence" is the document's sentences that best support the answer.
"""

from batchrun.core.requests import Answer
from batchrun.runtime.answers.evidence import best_sentences, state_scores, word_scores
from batchrun.runtime.answers.taps import Taps
from batchrun.runtime.answers.tasks import Branch, Task
from batchrun.runtime.config import Feature
from batchrun.runtime.kinds import columns
from batchrun.runtime.models.decoder import decoder_supporting
from batchrun.runtime.models.network import KVCache, Network
from batchrun.runtime.prompts.renderer import Renderer


class AnswerBuilder:
    """Builds answers. `branches.py` calls `observe` as each branch ends, and `build` after a task's last branch."""

    def __init__(
        self, renderer: Renderer, network: Network, cache: KVCache, *, execution: str, speculates: bool
    ) -> None:
        self._renderer = renderer
        self._decoder = decoder_supporting(network, Feature.HIDDEN_STATES)
        self._cache = cache
        self._execution = execution
        self._speculates = speculates
        self._taps = Taps(self._decoder, cache) if self._decoder else None

    def observe(self, branch: Branch) -> None:
        """Copy the hidden states that the answer needs from the cache, before the branch's cache slots are freed."""
        if self._decoder is None or self._taps is None:
            return
        task = branch.task
        query = task.query
        settings = query.settings
        if settings.evidence and query.document is not None and branch is task.branches[0]:
            states = self._cache.residuals[self._decoder.evidence_depth][branch.path.prompt_slots()]
            task.state_scores = state_scores(query.document, query.question or "", branch.prompt, states)
        is_last_branch = task.num_open == 0
        if settings.tap_layers and is_last_branch:
            task.taps |= self._taps.files(branch.prompt, branch.path.prompt_slots(), settings)
        if settings.pass1_logits:
            task.taps |= self._taps.first_pass(branch)

    def start_over(self) -> None:
        """Note that the unfinished tasks were dropped, together with any files of hidden states that they held."""
        if self._taps is not None:
            self._taps.forget_names()

    def build(self, task: Task) -> Answer:
        """Return a task's answer: the result columns for its kind of request, token counts, taps and evidence."""
        query = task.query
        settings = query.settings
        for index, branch in enumerate(task.branches):
            if branch.reading and branch.reading.states:  # These hidden states are used to fit a linear probe.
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
            **columns(self._renderer, query, prompts, results),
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
    """Return the generated text or the likeliest option. Evidence sentences are scored against this text."""
    if answer.probabilities is None:
        return answer.text or ""
    query = task.query
    # For a typed request (one with a `primitive`), use the options' descriptions alone, without their names.
    options = query.descriptions if query.primitive and query.descriptions else query.described_options
    likeliest = answer.probabilities.index(max(answer.probabilities))
    return options[likeliest]
