"""Builds the prompts for a query, and turns the model's results for those prompts into the answer's columns.

Each kind of request, such as a generation or a decision (a probability for each of a list of options), has a class in
this package, which `KINDS` in `core/kinds.py` names. Engines call the functions here, which dispatch to that class.

A query may need several prompts. A prompt's result is a `Generation` (sampled tokens) or a `Reading` (logits).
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
    """Return the shared `Kind` instance that handles this query."""
    class_path = KINDS[query.kind].implementation
    assert class_path is not None
    return _instance_of(class_path)


@cache
def _instance_of(class_path: str) -> Kind:
    kind_class = pkgutil.resolve_name(class_path)
    return kind_class()


def render(renderer: Renderer, query: Query) -> list[Prompt]:
    """Return the tokenised prompts of a query, or raise RowError if the model cannot run them."""
    refusal = query.refusal_by(encoder_kind=None)
    if refusal:
        raise refusal
    renderer.refuse_unsupported(query)
    kind = implementation_of(query)
    may_be_cut = query.settings.long != "error"  # With `--long head` or `chunks`, a long document is split.
    prompts = cut_prompts(kind, query, renderer) if may_be_cut else kind.prompts(query, renderer)
    return [renderer.finished(prompt, query) for prompt in prompts]


def after_reasoning(renderer: Renderer, query: Query, prompt: Prompt, thought: Generation) -> list[Prompt]:
    """Return the prompts that ask for the decision, once the model has generated its reasoning, `thought`."""
    kind = implementation_of(query)
    assert isinstance(kind, Letters)
    reasoning_ids = thought.token_ids[:-1] if thought.finish_reason == "eos" else thought.token_ids  # Drop the EOS.
    return kind.reading_prompts(renderer.after_thought(prompt, reasoning_ids, thought), renderer)


def with_samples(query: Query, prompts: list[Prompt]) -> list[Prompt]:
    """Return a prompt for each of the query's branches: first those that write, one for each sample, then the rest."""
    writing = [prompt for prompt in prompts if writes_after(query, prompt)]
    reading = [prompt for prompt in prompts if not writes_after(query, prompt)]
    return writing * query.settings.n + reading


def writes_after(query: Query, prompt: Prompt) -> bool:
    """Return whether the model generates after this one of the prompts that `render` gave."""
    return query.writes and not prompt.scored_ids


def columns(renderer: Renderer, query: Query, prompts: list[Prompt], results: list[Any]) -> Columns:
    """Return the fields of a query's answer. `results[i]` is the Generation or Reading for `prompts[i]`."""
    kind = implementation_of(query)
    may_be_cut = query.settings.long != "error"
    answer = merged_columns(kind, query, prompts, results) if may_be_cut else kind.columns(query, results)
    answer |= kind.token_columns(query, prompts, results, renderer)
    reasoned_before_deciding = query.settings.reason and not query.generates
    if reasoned_before_deciding:
        answer |= _reasoning_columns(prompts)
    return answer


def _reasoning_columns(prompts: list[Prompt]) -> Columns:
    """Return the columns that describe the reasoning which the model generated before a decision."""
    # Several prompts may continue the same reasoning, so remove duplicates while keeping the order.
    generations = dict.fromkeys(prompt.thought for prompt in prompts)
    texts = []
    for generation in generations:
        # The model may have written both inside its thinking markers, such as <think>, and after them.
        texts += [generation.reasoning(), generation.text()]
    was_cut_short = any(generation.finish_reason == "length" for generation in generations)
    return {
        "reasoning": "\n\n".join(text for text in texts if text),
        "generated_tokens": sum(len(generation.token_ids) for generation in generations),
        "finish_reason": "length" if was_cut_short else "eos",
    }
