"""Small chat templates in the shapes of well-known ones, and a way to make a tiny model write a script.

The tests of reasoning models use both. A "thought" is the reasoning that a model writes before its answer, and a
"script" is the exact text that a test wants the model to write.
"""

import shutil
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from batchrun.runtime.sampling.sampler import Sampler
from tests.support.engines import answer_all

SPARE_TOKENS = 8  # The room that a model's vocabulary needs for the tokens of any shape.


class Shape(NamedTuple):
    """A chat template, with what batchrun should find out about it."""

    template: str
    tokens: tuple[str, ...]  # Those that it adds to the tokenizer.
    to_answer: str  # How a decision's prompt ends.
    thought: str  # What the model writes before its answer, with {} for its reasoning.


def template(assistant, cue=""):
    """Return a ChatML template. `assistant` renders the assistant's message `m`, and `cue` ends a prompt."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}"
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{{{{ '\\n' + m.content }}}}{{% endif %}}<|im_end|>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant{cue}{{% endif %}}"
    )


# The markers are made up, so that only the template can tell them.
SHAPES = {
    "channels": Shape(  # As gpt-oss.
        template=template(
            "{% if m.thinking %}<|lane|>draft<|body|>{{ m.thinking }}<|done|><|im_start|>assistant{% endif %}"
            "<|lane|>reply<|body|>{{ m.content }}"
        ),
        tokens=("<|lane|>", "<|body|>", "<|done|>"),
        to_answer="assistant<|lane|>reply<|body|>",
        thought="<|lane|>draft<|body|>{}<|done|><|im_start|>assistant<|lane|>reply<|body|>",
    ),
    "line after an empty thought": Shape(  # As GLM-4.5.
        template=template(
            "{{ '\\n' }}<muse>{{ m.reasoning_content }}</muse>{{ '\\n' + m.content }}",
            "{% if not enable_thinking %}{{ '\\n' }}<muse></muse>{% endif %}",
        ),
        tokens=("<muse>", "</muse>"),
        to_answer="assistant\n<muse></muse>\n",
        thought="<muse>{}</muse>\n",
    ),
    "always an empty thought": Shape(  # As Kimi-K2-Thinking.
        template=template(
            ":<muse>{% if m.tool_calls %}{{ m.reasoning_content }}{% endif %}</muse>{{ m.content }}", ":"
        ),
        tokens=("<muse>", "</muse>"),
        to_answer="assistant:<muse></muse>",
        thought="<muse>{}</muse>",
    ),
    "opened in words": Shape(  # As Apriel.
        template=template(
            "{{ '\\n' }}{% if m.reasoning_content %}{{ m.reasoning_content + '\\n[MY REPLY]\\n' }}{% endif %}"
            "{{ m.content }}",
            "{{ '\\nMy notes:\\n' }}",
        ),
        tokens=(),
        to_answer="assistant\nMy notes:\n\n[MY REPLY]\n",
        thought="{}\n[MY REPLY]\n",
    ),
    "only the switch shows it": Shape(  # As Gemma 4.
        template=template(
            "{{ '\\n' + m.content }}",
            "{{ '\\n' }}{% if not enable_thinking %}<|lane>notes{{ '\\n' }}<lane|>{% endif %}",
        ),
        tokens=("<|lane>", "<lane|>"),
        to_answer="assistant\n<|lane>notes\n<lane|>",
        thought="<|lane>notes\n{}<lane|>",
    ),
    "the model's choice": Shape(  # As Seed-OSS.
        template=template(
            "{{ '\\n' }}{% if m.reasoning_content %}<my:muse>{{ m.reasoning_content }}</my:muse>{% endif %}"
            "{{ m.content }}",
            "{{ '\\n' }}",
        ),
        tokens=("<my:muse>", "</my:muse>"),
        to_answer="assistant\n",
        thought="<my:muse>{}</my:muse>",
    ),
}


def with_template(model, folder, source, tokens=(), are_special=False):
    """Return a copy of a model that has SPARE_TOKENS, with another template and more added tokens."""
    shutil.copytree(model, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(tokens), special_tokens=are_special)
    tokenizer.chat_template = source
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def steering(token_ids):
    """Make the script's next token the likeliest for each generation, wherever it is allowed."""
    original_init = Sampler.__init__
    num_written = Counter()  # By batch slot.

    def steered_init(sampler, batch, slots, logits, *others):
        for row, slot in enumerate(slots):
            position = min(num_written[slot], len(token_ids) - 1)  # The last token repeats.
            logits[row, token_ids[position]] += 1000
            num_written[slot] += 1
        original_init(sampler, batch, slots, logits, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "__init__", steered_init)
        yield


def steered(engine, script, query):
    """Return the query's outcome from a model that is steered to write the text `script`."""
    with steering(engine.renderer.control.tokenize(script).ids):
        (outcome,) = answer_all(engine, [query])
    return outcome


def record_prompts(scheduler):
    """Return a list that gets the token ids of each sequence that is added to the scheduler."""
    prompts = []
    original_add = scheduler.add

    def add(task, token_ids, *arguments, **keywords):
        prompts.append(token_ids)
        return original_add(task, token_ids, *arguments, **keywords)

    scheduler.add = add
    return prompts
