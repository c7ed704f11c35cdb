"""A model's chat template."""

import json
import re
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError

INSTRUCTING_ROLES = ("system", "developer")
_MARK = "Message{}ofbatchrun"


class ChatTemplate:
    def __init__(self, tokenizer: Any, day: str | None, picture: str | None = None) -> None:
        """Raises TemplateSyntaxError if it could render nothing. `picture`, in a text, becomes an image part."""
        self._tokenizer, self._picture, self._needs_parts = tokenizer, picture, False
        self.source = _fixed_date(day) + tokenizer.get_chat_template()
        self._first_left_out = lru_cache(maxsize=256)(self._probe)
        self._needs_parts = bool(picture) and not self._takes_strings()
        self._check_syntax()
        self._knows_developer = self._has_developer_role()

    def apply(self, messages: list[dict[str, Any]], variables: dict[str, Any], reply: bool = True) -> str:
        variables = {"enable_thinking": False, "chat_template": self.source, **variables}
        messages = list(map(self._in_parts, messages)) if self._picture else messages
        return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **variables)

    def with_known_roles(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the chat with a developer's message as a system message, unless the template knows that role.

        Instructions that stand together become one message, since many templates take only one.
        """
        if all(message["role"] != "developer" for message in messages):
            return messages
        if self._knows_developer and not self.left_out(messages, {}):
            return messages
        known: list[dict[str, Any]] = []
        for message in messages:
            if message["role"] not in INSTRUCTING_ROLES:
                known.append(message)
            elif known and known[-1]["role"] == "system":
                known[-1] = known[-1] | {"content": f"{known[-1]['content']}\n\n{message['content']}"}
            else:
                known.append(message | {"role": "system"})
        return known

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

    def _check_syntax(self) -> None:
        try:
            self.apply([{"role": "user", "content": _MARK}], {})
        except TemplateSyntaxError:
            raise
        except Exception:  # Each request that it refuses will report that.
            return

    def _has_developer_role(self) -> bool:
        """Return whether it names the role. Most templates print any role, to models that never saw this one."""
        if not re.search(r"""['"]developer['"]""", self.source):
            return False
        try:
            return _MARK in self.apply([{"role": "developer", "content": _MARK}, {"role": "user", "content": "Q"}], {})
        except Exception:  # A template can raise anything.
            return False


def _fixed_date(day: str | None) -> str:
    """A macro that shadows the template's clock. It cannot be a variable: transformers drops callable ones."""
    if day is None:
        return ""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMpRSTuUVwWxXyYzZ"]
    filters = "".join(f"|replace('{code}', {json.dumps(date.fromisoformat(day).strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"
