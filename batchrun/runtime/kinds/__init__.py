"""The kinds of request. Each says which prompts it branches into, what is read after them, and how that combines."""

from typing import Any

from batchrun.requests import Query
from batchrun.runtime.kinds.generation import Writing
from batchrun.runtime.kinds.kind import Columns, Kind
from batchrun.runtime.kinds.letters import Letters, MultiLabel
from batchrun.runtime.kinds.long import cut_prompts, merged_columns
from batchrun.runtime.kinds.text import OptionTexts
from batchrun.runtime.kinds.typed import Typed
from batchrun.runtime.prompts.renderer import Prompt, Renderer

KINDS: dict[str, Kind] = {
    "generation": Writing(),
    "letter": Letters(),
    "multi_label": MultiLabel(),
    "text": OptionTexts(),
    "typed": Typed(),
}


def render(renderer: Renderer, query: Query) -> list[Prompt]:
    """The exact prompts of a query. Raises RowError if the model cannot take them."""
    renderer.refuse_unsupported(query)
    kind = KINDS[query.kind]
    prompts = kind.prompts(query, renderer) if query.settings.long == "error" else cut_prompts(kind, query, renderer)
    return [renderer.finished(prompt, query) for prompt in prompts]


def columns(query: Query, prompts: list[Prompt], results: list[Any]) -> Columns:
    """From each branch's prompt, and its generation or reading."""
    kind = KINDS[query.kind]
    return (
        kind.columns(query, results)
        if query.settings.long == "error"
        else merged_columns(kind, query, prompts, results)
    )
