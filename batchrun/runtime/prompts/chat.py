"""Applies a model's chat template, and probes it with dummy chats to learn what it accepts and what it drops."""

import json
import re
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError

INSTRUCTING_ROLES = ("system", "developer")
Message = dict[str, Any]

_DUMMY_TEXT = "Message{}ofbatchrun"  # No template contains this text. The braces stand for a message's index.
_STRFTIME_LETTERS = "aAbBcCdDeFgGhHIjklmMpRSTuUVwWxXyYzZ"  # The format codes that `_fixed_date` supports, as in %Y.


class ChatTemplate:
    """The chat template of a transformers tokenizer."""

    def __init__(self, tokenizer: Any, day: str | None, picture: str | None = None) -> None:
        """Probe the template, and raise TemplateSyntaxError if it does not compile.

        `day` is the ISO date that the template sees as today. `picture` is the placeholder text that marks an image in
        a message. It is passed to the template as an image part.
        """
        self._tokenizer = tokenizer
        self._picture = picture
        self.source = _fixed_date(day) + tokenizer.get_chat_template()
        self._cached_left_out = lru_cache(maxsize=256)(self._find_left_out)
        # Some vision models' templates take a message's content only as a list of parts, and drop a plain string.
        self._needs_parts = False
        if picture:
            self._needs_parts = not self._shows_dummy_text([{"role": "user", "content": _DUMMY_TEXT}])
        self._check_syntax()
        self._knows_developer = self._has_developer_role()

    def apply(self, messages: list[Message], variables: dict[str, Any], reply: bool = True) -> str:
        """Return the chat as text. With `reply`, it ends with the start of the assistant's turn."""
        variables = {"enable_thinking": False, "chat_template": self.source, **variables}
        if self._picture:
            messages = [self._in_parts(message) for message in messages]
        return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **variables)

    def with_known_roles(self, messages: list[Message]) -> list[Message]:
        """Convert "developer" messages to "system" messages, unless the template supports that role.

        When converting, adjacent system and developer messages are merged, since many templates accept only one.
        """
        if all(message["role"] != "developer" for message in messages):
            return messages
        if self._knows_developer and not self.left_out(messages, {}):
            return messages
        converted: list[Message] = []
        for message in messages:
            if message["role"] not in INSTRUCTING_ROLES:
                converted.append(message)
            elif converted and converted[-1]["role"] == "system":
                joined = f"{converted[-1]['content']}\n\n{message['content']}"
                converted[-1] = converted[-1] | {"content": joined}
            else:
                converted.append(message | {"role": "system"})
        return converted

    def left_out(self, messages: list[Message], variables: dict[str, Any]) -> str | None:
        """Describe the first part of the chat that the template would silently drop, or return None if it drops none.

        The description goes into an error message. An example is "the tool calls of message 2".
        """
        # Replace the contents with dummy text, so that chats with the same structure share one cache entry.
        dummies = []
        for index, message in enumerate(messages):
            content = _DUMMY_TEXT.format(index) if message["content"] else ""
            dummies.append(message | {"content": content})
        return self._cached_left_out(json.dumps([dummies, variables], default=str))

    def _find_left_out(self, chat_json: str) -> str | None:
        """Do the work of `left_out`. A part counts as dropped if the rendered text is the same without it."""
        messages, variables = json.loads(chat_json)
        text = self.apply(messages, variables)
        for index, message in enumerate(messages):
            if message["content"] not in text:
                return f"message {index + 1}, whose role is '{message['role']}'"
            if message.get("tool_calls"):
                without_calls = list(messages)
                without_calls[index] = {key: value for key, value in message.items() if key != "tool_calls"}
                if self.apply(without_calls, variables) == text:
                    return f"the tool calls of message {index + 1}"
        for name in ("tools", "documents"):
            if variables.get(name) and self.apply(messages, variables | {name: None}) == text:
                return f"the {name}"
        return None

    def _in_parts(self, message: Message) -> Message:
        """Convert a message's content to a list of text and image parts, if it has images or the template needs it."""
        first_text, *texts_after_images = message["content"].split(self._picture)
        if not (texts_after_images or self._needs_parts):
            return message
        parts = []
        if first_text or not texts_after_images:  # An empty message still needs one part.
            parts.append({"type": "text", "text": first_text})
        for text in texts_after_images:
            parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
        return message | {"content": parts}

    def _shows_dummy_text(self, messages: list[Message]) -> bool:
        try:
            return _DUMMY_TEXT in self.apply(messages, {})
        except Exception:  # A template can raise anything.
            return False

    def _check_syntax(self) -> None:
        try:
            self.apply([{"role": "user", "content": _DUMMY_TEXT}], {})
        except TemplateSyntaxError:
            raise
        except Exception:  # Any other error may depend on the chat, so it is reported for each request instead.
            return

    def _has_developer_role(self) -> bool:
        """Return whether the template names the developer role and shows its text.

        Showing the text is not enough: most templates print any role, even one that the model was never trained on.
        """
        if not re.search(r"""['"]developer['"]""", self.source):
            return False
        return self._shows_dummy_text([{"role": "developer", "content": _DUMMY_TEXT}, {"role": "user", "content": "Q"}])


def _fixed_date(day: str | None) -> str:
    """Return a Jinja macro that shadows the template's clock, `strftime_now`, and always gives this day.

    It cannot be a variable, because transformers drops callable ones.
    """
    if day is None:
        return ""
    today = date.fromisoformat(day)
    filters = ""
    # The macro is a chain of `replace` filters, one for each code. A "-", as in %-d, removes the zero padding.
    for flag in ("", "-"):
        for letter in _STRFTIME_LETTERS:
            code = f"%{flag}{letter}"
            filters += f"|replace('{code}', {json.dumps(today.strftime(code))})"
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
