"""Decisions by the logits of the options' letters, in one order of the options or in several."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Example, Query
from batchrun.core.values import LETTERS
from batchrun.runtime.kinds.kind import Columns, Decision, Reading, Readout, right_options
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompt_format import fill
from batchrun.runtime.prompts.renderer import Prompt, Renderer, Shown
from batchrun.runtime.sampling.race import best_tokens
from batchrun.runtime.transfers import Download, upload


def shifts(rotations: int, num_options: int) -> list[int]:
    """Evenly spaced. Under shift s, option s is shown first."""
    count = min(rotations, num_options)
    return [index * num_options // count for index in range(count)]


def unstable_letters(field: str) -> RowError:
    problem = "this tokenizer does not give each option's letter one token of its own after the prompt"
    return RowError(ErrorCode.UNSTABLE_LETTERS, field, f"{problem}; ask for free text, or use another model")


def _lettered(example: Example, shift: int) -> Shown:
    options = example.query.described_options
    shift %= len(options)
    letter = LETTERS[(right_options(example)[0] - shift) % len(options)]
    return Shown(example.query, letter, options[shift:] + options[:shift])


class Letters(Decision):
    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        """With reasoning, they are written after, and `readings` gives those to read once that is done."""
        asked = self.asks(query, renderer)
        for prompt in asked:
            prompt.head = query.head
        if query.head or query.settings.reason:
            return asked
        return [prompt for each in asked for prompt in self.readings(each, renderer)]

    def asks(self, query: Query, renderer: Renderer) -> list[Prompt]:
        """Each ends where a reply starts."""
        options, prompts = query.described_options, []
        for shift in shifts(query.settings.rotations, len(options)):
            shown = [_lettered(each, shift) for each in query.examples]
            prompts.append(prompt := renderer.text_prompt(query, options[shift:] + options[:shift], shown=shown))
            prompt.options = LETTERS[: len(options)]
        return prompts

    def readings(self, asked: Prompt, renderer: Renderer) -> list[Prompt]:
        """The prompts whose next tokens tell the reply."""
        asked.choice_token_ids = renderer.tokens_after(asked, "".join(asked.options), asked.leads)
        if not asked.choice_token_ids:
            raise unstable_letters("choices")
        return [asked]

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        logits, letters = network.logits(rows), [each.choice_token_ids or [] for each in prompts]
        width = max(map(len, letters))
        padded = upload([ids + ids[:1] * (width - len(ids)) for ids in letters], logits.device)
        # Unlike logsumexp, log_softmax sums a row alike however many there are.
        logprobs = logits.log_softmax(-1, dtype=torch.float32).gather(1, padded)
        download = Download(logits=logits.gather(1, padded).float(), logprobs=logprobs, best=best_tokens(logits)[1])

        def wait() -> Iterator[Reading]:
            for prompt, ids, found, shares, best in zip(
                prompts, letters, *(x.tolist() for x in download.wait().values()), strict=True
            ):
                with np.errstate(invalid="ignore"):
                    mass = np.minimum(np.exp(np.logaddexp.reduce(shares[: len(ids)])), 1.0)
                yield self.interpreted(prompt, Reading(found[: len(ids)], float(mass), best in ids))

        return wait

    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        size = len(readings[0].logits)
        orders = shifts(query.settings.rotations, size)
        # [questions, orders, options], with the options as the request has them
        logits = np.array([np.roll(each.logits, shift) for each, shift in zip(readings, cycle(orders))])
        logits = logits.reshape(-1, len(orders), size)
        shares = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
        by_order, logits = self._by_order(shares, logits)
        columns: Columns = {"probabilities": by_order.mean(0).tolist(), "logits": logits.mean(0).tolist()}
        if len(orders) > 1:
            agrees = shares.argmax(-1) == shares.mean(1).argmax(-1)[:, None]
            columns |= {"rotation_probabilities": by_order.tolist(), "agreement": float(agrees.mean())}
        if readings[0].mass is None:
            return columns | {"projection": "candidate_rows"}
        mass = sum(each.mass or 0 for each in readings) / len(readings)
        return columns | {"mass": mass, "top_is_letter": all(each.top_is_letter for each in readings)}

    def _by_order(self, shares: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Both as [orders, choices]."""
        return shares[0], logits[0]


class MultiLabel(Letters):
    """A question of yes or no about each option."""

    def asks(self, query: Query, renderer: Renderer) -> list[Prompt]:
        def about(asked: Query, option: str, examples: tuple[Example, ...] = ()) -> Query:
            text = fill(renderer.format.applies, question=asked.question or "", choice=option)
            yes_or_no: dict[str, Any] = {"choices": ["yes", "no"], "options": None, "descriptions": None}
            return replace(asked, question=text, examples=examples, **yes_or_no)

        prompts = []
        for option in query.described_options:
            examples = tuple(
                Example(about(each.query, option), (int(own.index(option) not in right_options(each)),))
                for each in query.examples
                if option in (own := each.query.described_options)
            )
            prompts += super().asks(about(query, option, examples), renderer)
        return prompts

    def _by_order(self, shares: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return shares[..., 0].T, (logits[..., 0] - logits[..., 1]).T

    def verdict(self, query: Query, probabilities: list[float]) -> Columns:
        return {"labels": [label for label, yes in zip(query.choices or [], probabilities, strict=True) if yes > 0.5]}
