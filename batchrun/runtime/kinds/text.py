"""Makes a decision by scoring each option's full text as the model's reply.

An option's score is the sum of its tokens' log-probabilities.
"""

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.requests import Query
from batchrun.core.verdicts import softmax
from batchrun.runtime.kinds.kind import Columns, Decision, Reading, right_options
from batchrun.runtime.kinds.token_scores import score_from
from batchrun.runtime.prompts.renderer import FewShotExample, Prompt, Renderer
from batchrun.runtime.scheduling.tree import common_prefix_length


class OptionTexts(Decision):
    """Runs one prompt per option, with that option as the model's reply, and picks the most likely."""

    def prompts(self, query: Query, renderer: Renderer) -> list[Prompt]:
        examples = []
        for example in query.examples:
            right_index = right_options(example)[0]
            right_option = example.query.described_options[right_index]
            examples.append(FewShotExample(example.query, right_option))
        question_ids = renderer.text_prompt(query, reply="", shown=examples).token_ids
        prompts = [renderer.text_prompt(query, reply=option, shown=examples) for option in query.described_options]

        # An option's first token may merge with the question's last. So score all options from the earliest position
        # at which any prompt differs from the bare question, which keeps their sums comparable.
        shared_length = min(common_prefix_length(question_ids, prompt.token_ids) for prompt in prompts)
        shortest_length = min(len(prompt.token_ids) for prompt in prompts)
        first_scored = min(shared_length, shortest_length - 1)  # Every option needs at least one scored token.
        if first_scored < 1:
            raise RowError(ErrorCode.BAD_FIELD, "question", "it leaves no token before the options; give more text")
        for prompt in prompts:
            score_from(prompt, first_scored)
        return prompts

    def weigh(self, query: Query, readings: list[Reading]) -> Columns:
        totals = [reading.logits[0] for reading in readings]
        per_character = [total / len(option) for total, option in zip(totals, query.described_options, strict=True)]
        return {
            "logits": totals,
            "scores": totals,
            "normalized_scores": per_character,
            "probabilities": softmax(totals),
        }
