"""A model's chat template."""

import json
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError

_MARK = "Message{}ofbatchrun"


class ChatTemplate:
    def __init__(self, tokenizer: Any, day: str | None, picture: str | None = None) -> None:
        """Raises TemplateSyntaxError if it could render nothing. `picture`, in a text, becomes an image part."""
        self._tokenizer, self._picture, self._needs_parts = tokenizer, picture, False
        self.source = _fixed_date(day) + tokenizer.get_chat_template()
        self._first_left_out = lru_cache(maxsize=256)(self._probe)
        self._needs_parts = bool(picture) and not self._takes_strings()
        self.spaces_replies = self._spaces_replies()

    def apply(self, messages: list[dict[str, Any]], variables: dict[str, Any], reply: bool = True) -> str:
        variables = {"enable_thinking": False, "chat_template": self.source, **variables}
        messages = list(map(self._in_parts, messages)) if self._picture else messages
        return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **variables)

    def left_out(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str | None:
        """What the template would drop in silence from a chat of this shape."""
        shape = [each | {"content": _MARK.format(at) * bool(each["content"])} for at, each in enumerate(messages)]
        return self._first_left_out(json.dumps([shape, variables], default=str))

    def _in_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        first, *others = message["content"].split(self._picture)
        if not (others or self._needs_parts):
            return message
        parts = [{"type": "text", "text": first}]
        parts += [part for text in others for part in ({"type": "image"}, {"type": "text", "text": text})]
        return message | {"content": [part for part in parts if part.get("text") != ""] or parts}

    def _takes_strings(self) -> bool:
        try:
            return _MARK in self.apply([{"role": "user", "content": _MARK}], {})
        except Exception:  # A template can raise anything.
            return False

    def _probe(self, described: str) -> str | None:
        messages, variables = json.loads(described)
        text = self.apply(messages, variables)
        for number, message in enumerate(messages, 1):
            if message["content"] not in text:
                return f"message {number}, whose role is '{message['role']}'"
            without_calls = [
                {x: y for x, y in each.items() if each is not message or x != "tool_calls"} for each in messages
            ]
            if message.get("tool_calls") and self.apply(without_calls, variables) == text:
                return f"the tool calls of message {number}"
        unused = (
            x
            for x in ("tools", "documents")
            if variables.get(x) and self.apply(messages, variables | {x: None}) == text
        )
        return next((f"the {name}" for name in unused), None)

    def _spaces_replies(self) -> bool:
        """Whether a reply follows the generation prompt after a space, as in the templates of Llama 2 and Mistral."""
        question = [{"role": "user", "content": "Q"}]
        try:
            answered = self.apply([*question, {"role": "assistant", "content": "A"}], {}, reply=False)
            return answered.startswith(self.apply(question, {}) + " A")
        except TemplateSyntaxError:
            raise
        except Exception:  # Each request that it refuses will report that.
            return False


def _fixed_date(day: str | None) -> str:
    """A macro that shadows the template's clock. It cannot be a variable: transformers drops callable ones."""
    if day is None:
        return ""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMpRSTuUVwWxXyYzZ"]
    filters = "".join(f"|replace('{code}', {json.dumps(date.fromisoformat(day).strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
