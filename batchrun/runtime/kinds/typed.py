"""The kind of request that is a typed decision: lettered criteria in JSON, answered with one letter.

The models were trained on the very bytes of this prompt, so it must not change.
"""

import json

from msgspec.structs import replace
from torch import Tensor

from batchrun.core.requests import Query
from batchrun.core.values import LETTERS
from batchrun.runtime.config import Feature
from batchrun.runtime.kinds.kind import Columns, Reading, Readout
from batchrun.runtime.kinds.letters import Letters, unstable_letters
from batchrun.runtime.models.decoder import decoder_with
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompt_format import PromptFormat
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.transfers import Download

_FORMAT = PromptFormat(document="Shared state:\n{document}\n\n", question="{question}")


class Typed(Letters):
    """A decision between letters, in the fixed prompt of the models that were trained for it."""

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
        prompt.choice_token_ids = renderer.tokens_after(prompt, letters, leads=("",))
        if prompt.choice_token_ids != renderer.bare_letter_ids[: len(letters)]:
            raise unstable_letters("criteria")
        return [prompt]

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        """Launch the letters' logits. At the early exit, only the letters' own rows of the head are multiplied."""
        decoder = decoder_with(network, Feature.EARLY_EXIT) if at_exit else None
        if decoder is None:
            return super().read(network, prompts, rows, at_exit)
        download = Download(logits=decoder.candidate_logits(rows).float())
        column_of = decoder.candidate_ids.index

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
        return {"yes_probability": probabilities[0]}
