"""Handles requests that generate text. Such a request has one prompt, and one `Generation` for each sample.

With `prompt_logprobs`, a second prompt scores the tokens of the first. Its `Reading` comes after the generations.
"""

from dataclasses import replace
from typing import Any

from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Kind, Reading
from batchrun.runtime.kinds.token_scores import likeliest_tokens, score_from
from batchrun.runtime.prompts.renderer import FewShotExample, Prompt, Renderer
from batchrun.runtime.sampling.generation import Generation


class TextGeneration(Kind):
    """Generates a reply to a prompt, a chat or a question, or continues a list of token ids."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        prompt = _prompt_of(query, renderer)
        if query.settings.prompt_logprobs is None:
            return [prompt]
        return [prompt, _scoring_copy(prompt, query)]

    def columns(self, query: Query, results: list[Any]) -> Columns:
        """Return the first sample's columns, with counts summed over all samples. If several, `samples` lists them."""
        generations = [result for result in results if isinstance(result, Generation)]
        samples = [generation.columns() for generation in generations]
        reasonings = [generation.reasoning() for generation in generations]
        has_many_samples = len(samples) > 1

        columns = dict(samples[0])
        columns["generated_tokens"] = sum(len(generation.token_ids) for generation in generations)
        if query.settings.sanitize_logits:
            columns["sanitized_logits"] = sum(generation.num_sanitized for generation in generations)
        if any(reasoning is not None for reasoning in reasonings):
            columns["reasoning"] = reasonings[0]
            columns["sample_reasonings"] = reasonings if has_many_samples else None
        columns["samples"] = samples if has_many_samples else None
        return columns

    def token_columns(self, query: Query, prompts: list[Prompt], results: list[Any], renderer: Renderer) -> Columns:
        columns: Columns = {}
        if query.echoes:
            columns["prompt_text"] = query.prompt or renderer.decode(query.prompt_token_ids or [], keep_special=True)
        if prompts[-1].scored_ids:
            columns["prompt_logprobs"] = _prompt_logprobs(prompts[-1], results[-1], renderer)
        return columns


class Echo(TextGeneration):
    """Scores a prompt and generates nothing, which is what OpenAI's `echo` does with `max_tokens: 0`."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        return [_scoring_copy(_prompt_of(query, renderer), query)]

    def columns(self, query: Query, results: list[Any]) -> Columns:
        columns: Columns = {"text": "", "token_ids": [], "finish_reason": "length"}
        if query.settings.logprobs is not None:
            columns |= {"tokens": [], "logprobs": [], "top_logprobs": []}
        return columns


def _prompt_of(query: Query, renderer: Renderer) -> Prompt:
    token_ids = query.prompt_token_ids
    if token_ids is not None:
        max_tokens = renderer.reply_limit(query, len(token_ids))
        return Prompt(text=None, token_ids=token_ids, max_tokens=max_tokens, is_continued=True)
    examples = [FewShotExample(example.query, str(example.answer)) for example in query.examples]
    return renderer.text_prompt(query, shown=examples)


def _scoring_copy(prompt: Prompt, query: Query) -> Prompt:
    """Return a prompt that scores all of this one's tokens but the first, which nothing precedes."""
    copy = replace(prompt, max_tokens=1, num_likeliest=query.settings.prompt_logprobs or 0)
    if len(prompt.token_ids) == 1:  # An engine cannot score nothing, so add a token whose score is then dropped.
        copy.token_ids = prompt.token_ids * 2
        copy.scores_padding = True
    score_from(copy, first_scored=1)
    return copy


def _prompt_logprobs(prompt: Prompt, reading: Reading, renderer: Renderer) -> list[dict[str, Any]]:
    """Return an item for each token of the prompt that `_scoring_copy` was given."""
    first_token = prompt.token_ids[0]
    items: list[dict[str, Any]] = [
        {"token_id": first_token, "token": renderer.decode([first_token], keep_special=True)}
    ]
    if prompt.scores_padding:
        return items
    for token, score in zip(prompt.scored_ids, reading.token_scores, strict=True):
        item = {"token_id": token, "token": renderer.spelling(token), "logprob": score.logprob, "rank": score.rank}
        items.append(item | {"top_logprobs": likeliest_tokens(score, prompt.num_likeliest or 0, renderer)})
    return items
