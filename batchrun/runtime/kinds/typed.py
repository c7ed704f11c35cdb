"""Handles "typed" requests: decisions in a fixed prompt format, on which some models were trained.

The prompt lists the options ("criteria") as JSON, labelled A, B, C, and the model answers with one letter. The query's
`primitive` is its type: "choice" picks one option, while "noul" and "score_level" are yes-or-no propositions.

The models were trained on exactly these bytes, so the prompt must not change.
"""

import json

from msgspec.structs import replace
from torch import Tensor

from batchrun.core.requests import Query
from batchrun.core.values import LETTERS
from batchrun.runtime.config import Feature
from batchrun.runtime.kinds.kind import Columns, Reading, Readout
from batchrun.runtime.kinds.letters import Letters, unstable_letters
from batchrun.runtime.models.decoder import decoder_supporting
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompt_format import PromptFormat
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.transfers import Download

_FORMAT = PromptFormat(document="Shared state:\n{document}\n\n", question="{question}")


class Typed(Letters):
    """Compares the letters' logits as `Letters` does, but in the fixed prompt, and without rotating the options."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        criteria = [
            {"description": description, "label": letter}
            for description, letter in zip(query.descriptions or [], LETTERS, strict=False)
        ]
        letters = LETTERS[: len(criteria)]
        task = {"criteria": criteria, "instructions": query.question, "primitive": query.primitive}
        task_json = json.dumps(task, ensure_ascii=False)
        question = f"{task_json}\nReturn only the selected letter: {', '.join(letters)}.\nAnswer:"
        prompt = renderer.text_prompt(replace(query, question=question), fixed=_FORMAT)
        # The letter follows "Answer:" without a space, and must be the same token that the letter has on its own.
        prompt.choice_token_ids = renderer.tokens_after(prompt, letters, leads=("",))
        if prompt.choice_token_ids != renderer.bare_letter_ids[: len(letters)]:
            raise unstable_letters("criteria")
        return [prompt]

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        """Start computing the letters' logits, and return a function that waits for them.

        At the model's early exit (`at_exit`), only the letters' rows of the LM head are multiplied.
        """
        decoder = decoder_supporting(network, Feature.EARLY_EXIT) if at_exit else None
        if decoder is None:
            return super().read(network, prompts, rows, at_exit)
        download = Download(logits=decoder.candidate_logits(rows).float())
        column_of = decoder.candidate_ids.index  # Maps a token id to its column in the candidate logits.

        def wait() -> list[Reading]:
            all_logits = download.wait()["logits"].tolist()
            readings = []
            for prompt, logits in zip(prompts, all_logits, strict=True):
                letter_logits = [logits[column_of(token)] for token in prompt.choice_token_ids or []]
                readings.append(Reading(letter_logits))
            return readings

        return wait

    def verdict(self, query: Query, probabilities: list[float]) -> Columns:
        if query.primitive == "choice":
            return super().verdict(query, probabilities)
        return {"yes_probability": probabilities[0]}  # The other primitives always list "yes" first.
