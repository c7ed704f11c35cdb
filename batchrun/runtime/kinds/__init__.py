"""The kinds of request. Each says which prompts it branches into, what is read after them, and how that combines."""

from batchrun.requests import Query
from batchrun.runtime.kinds.generation import Writing
from batchrun.runtime.kinds.kind import Kind
from batchrun.runtime.kinds.letters import Letters, MultiLabel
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
    return [renderer.finished(prompt, query) for prompt in KINDS[query.kind].prompts(query, renderer)]
