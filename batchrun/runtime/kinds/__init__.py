"""How an engine answers each kind of request: which prompts it runs, what is read after them, and how that combines.

The table in `core/kinds.py` names the class of each kind. Engines use the functions here, whatever the kind.
"""

import pkgutil
from functools import cache
from typing import Any

from batchrun.core.kinds import KINDS
from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Kind
from batchrun.runtime.kinds.letters import Letters
from batchrun.runtime.kinds.long import cut_prompts
from batchrun.runtime.kinds.merging import merged_columns
from batchrun.runtime.prompts.renderer import Prompt, Renderer
from batchrun.runtime.sampling.generation import Generation


def implementation_of(query: Query) -> Kind:
    """Return the object that answers queries of this one's kind. It is always the same one."""
    return _instance_of(KINDS[query.kind].implementation)


@cache
def _instance_of(class_path: str) -> Kind:
    kind_class = pkgutil.resolve_name(class_path)
    return kind_class()


def render(renderer: Renderer, query: Query) -> list[Prompt]:
    """Return the exact prompts of a query. Raises RowError if the model cannot take them."""
    renderer.refuse_unsupported(query)
    kind = implementation_of(query)
    may_be_cut = query.settings.long != "error"
    prompts = cut_prompts(kind, query, renderer) if may_be_cut else kind.prompts(query, renderer)
    return [renderer.finished(prompt, query) for prompt in prompts]


def after_reasoning(renderer: Renderer, query: Query, prompt: Prompt, thought: Generation) -> list[Prompt]:
    """Return the prompts that a decision is read from, once the model has written `thought` after `prompt`."""
    kind = implementation_of(query)
    assert isinstance(kind, Letters)
    written = thought.token_ids[:-1] if thought.finish_reason == "eos" else thought.token_ids
    return kind.reading_prompts(renderer.after_thought(prompt, written, thought), renderer)


def columns(query: Query, prompts: list[Prompt], results: list[Any]) -> Columns:
    """Return the fields of a query's answer, given each branch's prompt and its generation or reading."""
    kind = implementation_of(query)
    may_be_cut = query.settings.long != "error"
    answer = merged_columns(kind, query, prompts, results) if may_be_cut else kind.columns(query, results)
    if query.settings.reason and not query.generates:
        answer |= _reasoning_columns(prompts)
    return answer


def _reasoning_columns(prompts: list[Prompt]) -> Columns:
    """Return what the model wrote before a decision. Several prompts may follow the same reasoning."""
    generations = dict.fromkeys(prompt.thought for prompt in prompts)
    texts = []
    for generation in generations:
        texts += [generation.reasoning(), generation.text()]
    was_cut_short = any(generation.finish_reason == "length" for generation in generations)
    return {
        "reasoning": "\n\n".join(text for text in texts if text),
        "generated_tokens": sum(len(generation.token_ids) for generation in generations),
        "finish_reason": "length" if was_cut_short else "eos",
    }
