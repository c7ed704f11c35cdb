"""Handles requests that generate text. Such a request has one prompt, and one `Generation` for each sample."""

from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Kind
from batchrun.runtime.prompts.renderer import FewShotExample, Prompt, Renderer
from batchrun.runtime.sampling.generation import Generation


class TextGeneration(Kind):
    """Generates a reply to a prompt, a chat or a question, or continues a list of token ids."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        token_ids = query.prompt_token_ids
        if token_ids is not None:
            max_tokens = renderer.reply_limit(query, len(token_ids))
            return [Prompt(text=None, token_ids=token_ids, max_tokens=max_tokens, is_continued=True)]
        examples = [FewShotExample(example.query, str(example.answer)) for example in query.examples]
        return [renderer.text_prompt(query, shown=examples)]

    def columns(self, query: Query, results: list[Generation]) -> Columns:
        """Return the first sample's columns, with counts summed over all samples. If several, `samples` lists them."""
        samples = [generation.columns() for generation in results]
        reasonings = [generation.reasoning() for generation in results]
        has_many_samples = len(samples) > 1

        columns = dict(samples[0])
        columns["generated_tokens"] = sum(len(generation.token_ids) for generation in results)
        if query.settings.sanitize_logits:
            columns["sanitized_logits"] = sum(generation.num_sanitized for generation in results)
        if any(reasoning is not None for reasoning in reasonings):
            columns["reasoning"] = reasonings[0]
            columns["sample_reasonings"] = reasonings if has_many_samples else None
        columns["samples"] = samples if has_many_samples else None
        return columns
