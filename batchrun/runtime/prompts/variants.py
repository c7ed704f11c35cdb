"""The plain letter questions that a rotated or multi-label question is made of. No torch."""

from msgspec.structs import replace

from batchrun.requests import Query
from batchrun.runtime.prompts.prompt_format import PromptFormat, fill

YES_AND_NO = ["yes", "no"]


def shifts(rotations: int, num_options: int) -> list[int]:
    """Evenly spaced. Under shift s, option s is shown first."""
    count = min(rotations, num_options)
    return [index * num_options // count for index in range(count)]


def letter_questions(query: Query, prompt_format: PromptFormat) -> list[Query]:
    """For a multi-label question, all orders of the first option's question come first, and so on."""
    asked = [query]
    if query.question_type == "multi_label":
        texts = (
            fill(prompt_format.applies, question=query.question or "", choice=each) for each in query.choices or []
        )
        asked = [replace(query, question=text, choices=YES_AND_NO) for text in texts]
    options = asked[0].choices or []
    orders = [options[shift:] + options[:shift] for shift in shifts(query.settings.rotations, len(options))]
    return [replace(each, choices=order) for each in asked for order in orders]
