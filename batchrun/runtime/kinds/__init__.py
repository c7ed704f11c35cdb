"""The kinds of request. Each says which prompts it branches into, what is read after them, and how that combines."""

from typing import Any

from batchrun.core.requests import Query
from batchrun.runtime.kinds.generation import Writing
from batchrun.runtime.kinds.kind import Columns, Kind
from batchrun.runtime.kinds.letters import Letters, MultiLabel
from batchrun.runtime.kinds.long import cut_prompts, merged_columns
from batchrun.runtime.kinds.names import Names
from batchrun.runtime.kinds.text import OptionTexts
from batchrun.runtime.kinds.typed import Typed
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.sampling.generation import Generation

KINDS: dict[str, Kind] = {
    "generation": Writing(),
    "letter": Letters(),
    "multi_label": MultiLabel(),
    "name": Names(),
    "text": OptionTexts(),
    "typed": Typed(),
}


def render(renderer: Renderer, query: Query) -> list[Prompt]:
    """The exact prompts of a query. Raises RowError if the model cannot take them."""
    renderer.refuse_unsupported(query)
    kind = KINDS[query.kind]
    prompts = kind.prompts(query, renderer) if query.settings.long == "error" else cut_prompts(kind, query, renderer)
    return [renderer.finished(prompt, query) for prompt in prompts]


def after_reasoning(renderer: Renderer, query: Query, prompt: Prompt, thought: Generation) -> list[Prompt]:
    """The prompts that a decision is read from, once the model has written `thought` after one of its own."""
    kind, written = KINDS[query.kind], thought.token_ids[: -1 if thought.finish_reason == "eos" else None]
    assert isinstance(kind, Letters)
    return kind.readings(renderer.after_thought(prompt, written, thought), renderer)


def columns(query: Query, prompts: list[Prompt], results: list[Any]) -> Columns:
    """From each branch's prompt, and its generation or reading."""
    kind, is_whole = KINDS[query.kind], query.settings.long == "error"
    found = kind.columns(query, results) if is_whole else merged_columns(kind, query, prompts, results)
    if query.choices and query.settings.reason:
        thoughts = dict.fromkeys(each.thought for each in prompts)
        found["reasoning"] = "\n\n".join(
            filter(None, (x for each in thoughts for x in (each.reasoning(), each.text())))
        )
        found["generated_tokens"] = sum(len(each.token_ids) for each in thoughts)
        found["finish_reason"] = "length" if any(each.finish_reason == "length" for each in thoughts) else "eos"
    return found
