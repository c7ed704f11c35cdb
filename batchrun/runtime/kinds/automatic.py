"""Makes a decision by the scorer that the job chose for its question (see `core/strategy.py`).

Each of the scorer's views is one wording of the question. It is read by the options' letters or by their names.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from batchrun.core.requests import Query
from batchrun.core.strategy import Scorer, View
from batchrun.core.values import LETTERS
from batchrun.core.verdicts import columns_by
from batchrun.runtime.config import Feature
from batchrun.runtime.kinds.kind import Columns, Reading, Readout
from batchrun.runtime.kinds.letters import Letters
from batchrun.runtime.kinds.names import Names
from batchrun.runtime.models.network import Network
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.transfers import Download

_PLAIN_ANSWERS = {"yes", "no", "true", "false"}


class Automatic(Names):
    """Runs the prompts of every view, and combines their scores."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        scorer = _scorer_of(query)
        prompts = []
        for view_index, view in enumerate(scorer.views):
            view_prompts = self._prompts_of(view, query, renderer)
            for prompt in view_prompts:
                prompt.view_index = view_index
            prompts += view_prompts
        prompts[0].keeps_state = scorer.returns_state or scorer.probe is not None
        return prompts[:1] if scorer.probe else prompts

    def _prompts_of(self, view: View, query: Query, renderer: Renderer) -> list[Prompt]:
        if view.wording == "letters":
            options = query.described_options
            prompt = renderer.text_prompt(query, lettered=options)
            prompt.options = LETTERS[: len(options)]
            return Letters.reading_prompts(self, prompt, renderer)
        names = _spoken_names(query)
        write_prompt = _names_prompt if view.wording == "names" else _list_prompt
        prompt = write_prompt(view, query, names, renderer)
        prompt.options = tuple(f'{name}"' for name in names)  # The closing quote ends a name that starts another.
        prompt.leads = ("",)
        return self.reading_prompts(prompt, renderer)

    def read(self, network: Network, prompts: list[Prompt], rows: Tensor, at_exit: bool) -> Readout:
        read_scores = super().read(network, prompts, rows, at_exit)
        if Feature.HIDDEN_STATES not in network.features or not any(prompt.keeps_state for prompt in prompts):
            return read_scores
        download = Download(states=rows.float())

        def wait() -> Iterator[Reading]:
            for prompt, reading, state in zip(prompts, read_scores(), download.wait()["states"], strict=True):
                yield reading._replace(final_state=state.copy()) if prompt.keeps_state else reading

        return wait

    def interpreted(self, prompt: Prompt, reading: Reading) -> Reading:
        if prompt.leads_to:  # Only a prompt that is read by names has these.
            reading = super().interpreted(prompt, reading)
        return reading._replace(view_index=prompt.view_index)

    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        scorer = _scorer_of(query)
        view_scores = []
        for _, view_readings in groupby(readings, attrgetter("view_index")):
            view_scores.append(np.sum([reading.logits for reading in view_readings], axis=0).tolist())
        first = readings[0]
        columns = columns_by(scorer, view_scores, first.final_state)
        if scorer.returns_state and first.final_state is not None:
            columns["embedding"] = first.final_state.tolist()
        return columns | {"mass": first.mass, "top_is_letter": first.top_is_letter}


def _scorer_of(query: Query) -> Scorer:
    """Return the query's scorer. Before a job has chosen one, commands like `render` show its first view."""
    if query.scorer:
        return query.scorer
    view = View("letters" if len(query.option_names) <= len(LETTERS) else "names")
    return Scorer(view.wording, (view,))


def _spoken_names(query: Query) -> list[str]:
    """Return the options' names as a model would write them, with "credit cards" for "credit_cards"."""
    names = [name.replace("_", " ").strip() for name in query.option_names]
    are_usable = all(names) and len(set(names)) == len(names)
    return names if are_usable else query.option_names


def _listed(view: View, query: Query, names: list[str]) -> str:
    """Return the options in the view's order, each in quotes and with its description."""
    items = []
    for name, description in zip(names, query.descriptions or [""] * len(names), strict=True):
        items.append(f'"{name}" ({description})' if description else f'"{name}"')
    return ", ".join(reversed(items) if view.is_reversed else items)


def _names_prompt(view: View, query: Query, names: list[str], renderer: Renderer) -> Prompt:
    """Return the prompt that shows the document and then the question, and starts the reply up to the name."""
    are_categories = not any(name.lower() in _PLAIN_ANSWERS or name[0].isdigit() for name in names)
    if are_categories:
        instruction = "Choose one of these categories:"
        reply = 'The document belongs to the category "'
    else:
        instruction = "The possible answers are"
        reply = 'The answer is "'
    question = f"{query.question}\n{instruction} {_listed(view, query, names)}."
    return renderer.text_prompt(replace(query, question=question), reply=reply)


def _list_prompt(view: View, query: Query, names: list[str], renderer: Renderer) -> Prompt:
    """Return the prompt whose reply lists the examples with their answers, and then the document.

    With the document inside the reply, a row costs its own tokens and a few more, and none of the chat template's.
    """
    request = (
        f"For each text, answer this question: {query.question}\n"
        f"The possible answers are {_listed(view, query, names)}."
    )
    reply = "".join(f'Text: "{text}"\nAnswer: "{names[option]}"\n\n' for text, option in view.examples)
    reply += f'Text: "{query.document}"\nAnswer: "'
    data_spans = (query.data_spans or {}) | {"prompt": [0, len(request)]}  # It holds the user's text.
    listing = replace(query, prompt=request, document=None, question=None, data_spans=data_spans)
    return renderer.text_prompt(listing, reply=reply)
