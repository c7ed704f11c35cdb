"""A generation: one prompt, and a branch for each sample."""

from batchrun.core.requests import Query
from batchrun.runtime.kinds.kind import Columns, Kind
from batchrun.runtime.prompts.renderer import Prompt, Renderer, Shown
from batchrun.runtime.sampling.generation import Generation


class Writing(Kind):
    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        ids = query.prompt_token_ids
        if ids is not None:
            return [Prompt(None, ids, renderer.reply_limit(query, len(ids)), is_continued=True)]
        return [renderer.text_prompt(query, shown=[Shown(each.query, str(each.answer)) for each in query.examples])]

    def columns(self, query: Query, results: list[Generation]) -> Columns:
        samples = [each.columns() for each in results]
        columns = samples[0] | {"generated_tokens": sum(len(each.token_ids) for each in results)}
        if query.settings.sanitize_logits:
            columns["sanitized_logits"] = sum(each.num_sanitized for each in results)
        thoughts = [each.reasoning() for each in results]
        if any(each is not None for each in thoughts):
            columns |= {"reasoning": thoughts[0], "sample_reasonings": thoughts if len(thoughts) > 1 else None}
        return columns | {"samples": samples if len(samples) > 1 else None}
