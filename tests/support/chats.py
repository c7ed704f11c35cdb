"""Small chat templates that imitate those of well-known models, and a way to make a tiny model write a given text.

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

SPARE_TOKENS = 8  # The number of unused vocabulary entries that a model needs for the tokens that a template adds.


class Shape(NamedTuple):
    """A chat template, with the reply format that batchrun is expected to infer from it."""

    template: str
    tokens: tuple[str, ...]  # These are the template's marker tokens, which must be added to the tokenizer.
    to_answer: str  # The prompt of a multiple-choice question should end with this text, so the answer comes next.
    thought: str  # The model writes this before its answer. The {} stands for its reasoning.


def template(assistant, cue=""):
    """Return a ChatML template with two pieces of Jinja inserted.

    `assistant` renders an assistant message, which is named `m`. `cue` is appended to the generation prompt.
    """
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}"
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{{{{ '\\n' + m.content }}}}{{% endif %}}<|im_end|>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant{cue}{{% endif %}}"
    )


# The marker tokens are made up, so batchrun cannot know them in advance and must infer them from the template.
SHAPES = {
    "channels": Shape(  # Like gpt-oss: the reasoning and the answer are messages on different channels.
        template=template(
            "{% if m.thinking %}<|lane|>draft<|body|>{{ m.thinking }}<|done|><|im_start|>assistant{% endif %}"
            "<|lane|>reply<|body|>{{ m.content }}"
        ),
        tokens=("<|lane|>", "<|body|>", "<|done|>"),
        to_answer="assistant<|lane|>reply<|body|>",
        thought="<|lane|>draft<|body|>{}<|done|><|im_start|>assistant<|lane|>reply<|body|>",
    ),
    "line after an empty thought": Shape(  # Like GLM-4.5: a line break separates the thought from the answer.
        template=template(
            "{{ '\\n' }}<muse>{{ m.reasoning_content }}</muse>{{ '\\n' + m.content }}",
            "{% if not enable_thinking %}{{ '\\n' }}<muse></muse>{% endif %}",
        ),
        tokens=("<muse>", "</muse>"),
        to_answer="assistant\n<muse></muse>\n",
        thought="<muse>{}</muse>\n",
    ),
    "always an empty thought": Shape(  # Like Kimi-K2-Thinking: past thoughts are emptied, except for tool calls.
        template=template(
            ":<muse>{% if m.tool_calls %}{{ m.reasoning_content }}{% endif %}</muse>{{ m.content }}", ":"
        ),
        tokens=("<muse>", "</muse>"),
        to_answer="assistant:<muse></muse>",
        thought="<muse>{}</muse>",
    ),
    "opened in words": Shape(  # Like Apriel: plain text, not special tokens, opens and closes the thought.
        template=template(
            "{{ '\\n' }}{% if m.reasoning_content %}{{ m.reasoning_content + '\\n[MY REPLY]\\n' }}{% endif %}"
            "{{ m.content }}",
            "{{ '\\nMy notes:\\n' }}",
        ),
        tokens=(),
        to_answer="assistant\nMy notes:\n\n[MY REPLY]\n",
        thought="{}\n[MY REPLY]\n",
    ),
    "only the switch shows it": Shape(  # Like Gemma 4: the markers appear only when `enable_thinking` is off.
        template=template(
            "{{ '\\n' + m.content }}",
            "{{ '\\n' }}{% if not enable_thinking %}<|lane>notes{{ '\\n' }}<lane|>{% endif %}",
        ),
        tokens=("<|lane>", "<lane|>"),
        to_answer="assistant\n<|lane>notes\n<lane|>",
        thought="<|lane>notes\n{}<lane|>",
    ),
    "the model's choice": Shape(  # Like Seed-OSS: the prompt opens no thought, so the model may write one or not.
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
    """Copy a model to `folder`, give it the chat template `source` and the extra `tokens`, and return the folder.

    The embeddings are not resized, so the model must already have room for the tokens (see SPARE_TOKENS).
    """
    shutil.copytree(model, folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(tokens), special_tokens=are_special)
    tokenizer.chat_template = source
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def steering(token_ids):
    """Boost the logits so that every sequence generates `token_ids` in order, unless a constraint forbids a token."""
    original_init = Sampler.__init__
    num_written = Counter()  # This counts the tokens generated so far in each batch slot.

    def steered_init(sampler, batch, slots, logits, *others, **keywords):
        for row, slot in enumerate(slots):
            if batch.is_constrained[slot]:  # A token that the constraint forces never comes here.
                num_written[slot] = len(batch.generations[slot].token_ids)
            position = min(num_written[slot], len(token_ids) - 1)  # The last token repeats.
            logits[row, token_ids[position]] += 1000
            num_written[slot] += 1
        original_init(sampler, batch, slots, logits, *others, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "__init__", steered_init)
        yield


def steered(engine, script, query):
    """Return the query's outcome from a model that is steered to write the text `script`."""
    with steering(engine.renderer.control.tokenize(script).ids):
        (outcome,) = answer_all(engine, [query])
    return outcome


def record_prompts(scheduler):
    """Return a list that collects the token ids of every sequence added to the scheduler from now on."""
    prompts = []
    original_add = scheduler.add

    def add(task, token_ids, *arguments, **keywords):
        prompts.append(token_ids)
        return original_add(task, token_ids, *arguments, **keywords)

    scheduler.add = add
    return prompts
