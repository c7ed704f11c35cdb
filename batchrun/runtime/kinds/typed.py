"""A typed decision. The models were trained on the very bytes of its prompt."""

import json

from msgspec.structs import replace
from torch import Tensor

from batchrun.core.requests import Query
from batchrun.core.values import LETTERS
from batchrun.runtime.kinds.kind import Columns, Reading, Readout
from batchrun.runtime.kinds.letters import Letters, unstable_letters
from batchrun.runtime.models.decoder import Decoder
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompt_format import PromptFormat
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.transfers import Download

_FORMAT = PromptFormat(document="Shared state:\n{document}\n\n", question="{question}")


class Typed(Letters):
    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        criteria = [
            {"description": x, "label": label} for x, label in zip(query.descriptions or [], LETTERS, strict=False)
        ]
        task = {"criteria": criteria, "instructions": query.question, "primitive": query.primitive}
        letters = LETTERS[: len(criteria)]
        block = (
            f"{json.dumps(task, ensure_ascii=False)}\nReturn only the selected letter: {', '.join(letters)}.\nAnswer:"
        )
        prompt = renderer.text_prompt(replace(query, question=block), fixed=_FORMAT)
        prompt.choice_token_ids = renderer.tokens_after(prompt, letters, ("",))
        if prompt.choice_token_ids != renderer.bare_letter_ids[: len(letters)]:
            raise unstable_letters("criteria")
        return [prompt]

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        """At the exit, only the letters' own rows of the head are multiplied."""
        if not (at_exit and isinstance(network, Decoder)):
            return super().read(network, prompts, rows, at_exit)
        download, place_of = Download(logits=network.candidate_logits(rows).float()), network.candidate_ids.index
        return lambda: [
            Reading([logits[place_of(token)] for token in prompt.choice_token_ids or []])
            for prompt, logits in zip(prompts, download.wait()["logits"].tolist(), strict=True)
        ]

    def verdict(self, query: Query, probabilities: list[float]) -> Columns:
        is_choice = query.primitive == "choice"
        return super().verdict(query, probabilities) if is_choice else {"yes_probability": probabilities[0]}
