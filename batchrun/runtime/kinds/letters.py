"""Makes a decision by listing the options as A, B, C and comparing the next-token logits of those letters.

A model may be biased towards some letters. To cancel this, the question can be asked several times with the options
rotated (x y z, then y z x), and the probabilities averaged. A `Reading` holds the letters' logits for one prompt.
"""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Example, Query
from batchrun.core.values import LETTERS
from batchrun.core.verdicts import rotation_shifts
from batchrun.runtime.kernels.greedy import best_tokens
from batchrun.runtime.kinds.kind import Columns, Decision, Reading, Readout, right_options
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompt_format import fill
from batchrun.runtime.prompts.renderer import FewShotExample, Prompt, Renderer
from batchrun.runtime.transfers import Download, upload

# A multi-label decision asks a yes-or-no question about each option. These are the indices of the two answers.
_YES = 0
_NO = 1


def unstable_letters(field: str) -> RowError:
    """Return the error for a tokenizer that does not encode each letter as one distinct token after the prompt."""
    problem = "this tokenizer does not give each option's letter one token of its own after the prompt"
    return RowError(ErrorCode.UNSTABLE_LETTERS, field, f"{problem}; ask for free text, or use another model")


def _rotated(options: list[str], shift: int) -> list[str]:
    return options[shift:] + options[:shift]


def _lettered_example(example: Example, shift: int) -> FewShotExample:
    """Return a few-shot example with its options rotated, and the right option's new letter as its reply."""
    options = example.query.described_options
    shift %= len(options)
    right_position = (right_options(example)[0] - shift) % len(options)
    return FewShotExample(example.query, reply=LETTERS[right_position], lettered=_rotated(options, shift))


class Letters(Decision):
    """Picks one option, using the logits of the options' letters as the first token of the reply."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        questions = self.question_prompts(query, renderer)
        for question in questions:
            question.head = query.head
        # A linear probe (`head`) uses hidden states, so it needs no letter tokens. With `reason`, the model first
        # generates its reasoning, and the engine calls `reading_prompts` afterwards.
        if query.head or query.settings.reason:
            return questions
        prompts = []
        for question in questions:
            prompts += self.reading_prompts(question, renderer)
        return prompts

    def question_prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        """Return one prompt per rotation. Each ends where the model's reply starts."""
        options = query.described_options
        prompts = []
        for shift in rotation_shifts(query.settings.rotations, len(options)):
            examples = [_lettered_example(example, shift) for example in query.examples]
            prompt = renderer.text_prompt(query, lettered=_rotated(options, shift), shown=examples)
            prompt.options = LETTERS[: len(options)]
            prompts.append(prompt)
        return prompts

    def reading_prompts(self, question: Prompt, renderer: Renderer) -> list[Prompt]:
        """Return the prompts to run for a question, with `choice_token_ids` set to the tokens to compare."""
        question.choice_token_ids = renderer.tokens_after(question, "".join(question.options), question.leads)
        if not question.choice_token_ids:
            raise unstable_letters("choices")
        return [question]

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        logits = network.logits(rows)  # [prompts, vocabulary]
        choice_ids = [prompt.choice_token_ids or [] for prompt in prompts]
        width = max(map(len, choice_ids))
        padded_ids = upload([_padded(ids, width) for ids in choice_ids], logits.device)
        # Unlike logsumexp, log_softmax rounds a row the same way for any batch size, so results are reproducible.
        logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(1, padded_ids)
        choice_logits = logits.gather(1, padded_ids).float()
        _, likeliest_tokens = best_tokens(logits)
        download = Download(logits=choice_logits, logprobs=logprobs, best=likeliest_tokens)

        def wait() -> Iterator[Reading]:
            on_host = {name: array.tolist() for name, array in download.wait().items()}
            for row, (prompt, ids) in enumerate(zip(prompts, choice_ids, strict=True)):
                reading = Reading(
                    logits=on_host["logits"][row][: len(ids)],
                    mass=_total_probability(on_host["logprobs"][row][: len(ids)]),
                    top_is_letter=on_host["best"][row] in ids,
                )
                yield self.interpreted(prompt, reading)

        return wait

    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        num_options = len(readings[0].logits)
        shifts = rotation_shifts(query.settings.rotations, num_options)
        # Undo each rotation, to restore the request's order of options. The shifts repeat for each question: there is
        # one question here, and one per option in MultiLabel.
        logits = np.array([np.roll(reading.logits, shift) for reading, shift in zip(readings, cycle(shifts))])
        logits = logits.reshape(-1, len(shifts), num_options)  # [questions, rotations, options]
        probabilities = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))

        choice_probabilities, choice_logits = self._by_rotation(probabilities, logits)
        columns: Columns = {
            "probabilities": choice_probabilities.mean(0).tolist(),
            "logits": choice_logits.mean(0).tolist(),
        }
        if len(shifts) > 1:
            # The agreement is the fraction of rotations whose top option is also the top option on average.
            best_on_average = probabilities.mean(1).argmax(-1)  # [questions]
            agrees = probabilities.argmax(-1) == best_on_average[:, None]
            columns["rotation_probabilities"] = choice_probabilities.tolist()
            columns["agreement"] = float(agrees.mean())
        if readings[0].mass is None:
            # Only the letters' rows of the LM head were computed, so nothing is known about the other tokens.
            columns["projection"] = "candidate_rows"
        else:
            columns["mass"] = sum(reading.mass or 0 for reading in readings) / len(readings)
            columns["top_is_letter"] = all(reading.top_is_letter for reading in readings)
        return columns

    def _by_rotation(self, probabilities: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reduce both arrays from [questions, rotations, options] to [rotations, choices], given a single question."""
        return probabilities[0], logits[0]


def _padded(choice_ids: list[int], width: int) -> list[int]:
    """Pad a prompt's choice tokens to `width` by repeating the first. The padding's logits are discarded later."""
    num_missing = width - len(choice_ids)
    return choice_ids + choice_ids[:1] * num_missing


def _total_probability(logprobs: list[float]) -> float:
    """Return the sum of the probabilities, capped at 1 in case of rounding errors."""
    with np.errstate(invalid="ignore"):
        total = np.exp(np.logaddexp.reduce(logprobs))
        return float(np.minimum(total, 1.0))


class MultiLabel(Letters):
    """Picks any number of options, by asking a separate yes-or-no question about each."""

    def question_prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        prompts = []
        for option in query.described_options:
            examples = _yes_or_no_examples(query.examples, option, renderer)
            option_query = _yes_or_no_query(query, option, renderer, examples)
            prompts += super().question_prompts(option_query, renderer)
        return prompts

    def _by_rotation(self, probabilities: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each choice's probability of yes, and its log-odds, as [rotations, choices]."""
        log_odds = logits[..., _YES] - logits[..., _NO]
        return probabilities[..., _YES].T, log_odds.T

    def verdict(self, query: Query, probabilities: list[float]) -> Columns:
        pairs = zip(query.choices or [], probabilities, strict=True)
        return {"labels": [label for label, probability in pairs if probability > 0.5]}


def _yes_or_no_query(query: Query, option: str, renderer: Renderer, examples: tuple[Example, ...] = ()) -> Query:
    """Return the query that asks whether one option of a multi-label query applies."""
    question = fill(renderer.format.applies, question=query.question or "", choice=option)
    return replace(query, question=question, examples=examples, choices=["yes", "no"], options=None, descriptions=None)


def _yes_or_no_examples(examples: tuple[Example, ...], option: str, renderer: Renderer) -> tuple[Example, ...]:
    """Convert the few-shot examples that list this option into yes-or-no questions about it, and drop the rest."""
    converted = []
    for example in examples:
        options = example.query.described_options
        if option in options:
            answer = _YES if options.index(option) in right_options(example) else _NO
            converted.append(Example(_yes_or_no_query(example.query, option, renderer), (answer,)))
    return tuple(converted)
