"""Small chat templates in the shapes of well-known ones, and a way to make a tiny model write a script."""

import shutil
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from batchrun.runtime.sampling.sampler import Sampler

SPARE_TOKENS = 8


class Shape(NamedTuple):
    template: str
    tokens: tuple[str, ...]  # Those that it adds to the tokenizer.
    to_answer: str  # How a decision's prompt ends.
    thought: str  # What the model writes before its answer, with {} for its reasoning.


def template(assistant, cue=""):
    """Return a ChatML template with its own form for the assistant's message `m`, and its own end of a prompt."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}"
        f"{{% if m.role == 'assistant' %}}{assistant}{{% else %}}{{{{ '\\n' + m.content }}}}{{% endif %}}<|im_end|>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant{cue}{{% endif %}}"
    )


# The markers are made up, so that only the template can tell them.
SHAPES = {
    "channels": Shape(  # As gpt-oss.
        template(
            "{% if m.thinking %}<|lane|>draft<|body|>{{ m.thinking }}<|done|><|im_start|>assistant{% endif %}"
            "<|lane|>reply<|body|>{{ m.content }}"
        ),
        ("<|lane|>", "<|body|>", "<|done|>"),
        "assistant<|lane|>reply<|body|>",
        "<|lane|>draft<|body|>{}<|done|><|im_start|>assistant<|lane|>reply<|body|>",
    ),
    "line after an empty thought": Shape(  # As GLM-4.5.
        template(
            "{{ '\\n' }}<muse>{{ m.reasoning_content }}</muse>{{ '\\n' + m.content }}",
            "{% if not enable_thinking %}{{ '\\n' }}<muse></muse>{% endif %}",
        ),
        ("<muse>", "</muse>"),
        "assistant\n<muse></muse>\n",
        "<muse>{}</muse>\n",
    ),
    "always an empty thought": Shape(  # As Kimi-K2-Thinking.
        template(":<muse>{% if m.tool_calls %}{{ m.reasoning_content }}{% endif %}</muse>{{ m.content }}", ":"),
        ("<muse>", "</muse>"),
        "assistant:<muse></muse>",
        "<muse>{}</muse>",
    ),
    "opened in words": Shape(  # As Apriel.
        template(
            "{{ '\\n' }}{% if m.reasoning_content %}{{ m.reasoning_content + '\\n[MY REPLY]\\n' }}{% endif %}"
            "{{ m.content }}",
            "{{ '\\nMy notes:\\n' }}",
        ),
        (),
        "assistant\nMy notes:\n\n[MY REPLY]\n",
        "{}\n[MY REPLY]\n",
    ),
    "only the switch shows it": Shape(  # As Gemma 4.
        template(
            "{{ '\\n' + m.content }}",
            "{{ '\\n' }}{% if not enable_thinking %}<|lane>notes{{ '\\n' }}<lane|>{% endif %}",
        ),
        ("<|lane>", "<lane|>"),
        "assistant\n<|lane>notes\n<lane|>",
        "<|lane>notes\n{}<lane|>",
    ),
    "the model's choice": Shape(  # As Seed-OSS.
        template(
            "{{ '\\n' }}{% if m.reasoning_content %}<my:muse>{{ m.reasoning_content }}</my:muse>{% endif %}"
            "{{ m.content }}",
            "{{ '\\n' }}",
        ),
        ("<my:muse>", "</my:muse>"),
        "assistant\n",
        "<my:muse>{}</my:muse>",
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
    start = Sampler.__init__
    lanes_seen = []

    def steer(sampler, batch, lanes, logits, *others):
        for row, lane in enumerate(lanes):
            logits[row, token_ids[min(lanes_seen.count(lane), len(token_ids) - 1)]] += 1000
            lanes_seen.append(lane)
        start(sampler, batch, lanes, logits, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "__init__", steer)
        yield
