"""Turns a query into the exact token ids that the model reads."""

import json
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer

from batchrun.errors import ErrorCode, Refusal, RowError, one_line
from batchrun.requests import LETTERS, Query
from batchrun.runtime.models.checkpoint import Checkpoint
from batchrun.runtime.models.config import DecoderConfig
from batchrun.runtime.options import EngineOptions
from batchrun.runtime.prompts.control_tokens import ControlTokens, Tokenize
from batchrun.runtime.prompts.splicing import SplicingTokenizer
from batchrun.runtime.prompts.wording import Wording

_LETTER_CONTEXT_TOKENS = 8


@dataclass(frozen=True)
class Prompt:
    text: str | None  # None when the request gave token ids.
    token_ids: list[int]
    max_tokens: int
    choice_token_ids: list[int] | None


class Renderer:
    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, options: EngineOptions) -> None:
        max_length = options.max_length
        if max_length is not None and max_length > config.max_length:
            raise Refusal(f"--max-length {max_length} is more than the model's {config.max_length} tokens")
        self.max_length = max_length or config.max_length
        self._vocab_size = config.vocab_size
        try:
            self._chat = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self._backend = self._chat.backend_tokenizer
        except Exception as error:  # The tokenizers library raises bare Exceptions.
            raise checkpoint.refusal(f"cannot load the tokenizer: {one_line(error)}") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.eos_token_ids = {*checkpoint.eos_token_ids(), self._chat.eos_token_id} - {None}
        self.control = ControlTokens(self._backend)
        self._tokenizer = SplicingTokenizer(self.control.tokenize)
        self._exchanged_tokenizer = SplicingTokenizer(self.control.tokenize_exchanged)
        self._wording = Wording()
        self._raw_start, self._raw_end = self._added_special_tokens()
        self._template = self._chat.chat_template and _fixed_date(options.date) + self._chat.get_chat_template()
        try:
            self._reply_has_space = self._template_spaces_replies()
        except TemplateSyntaxError as error:
            raise checkpoint.refusal(f"its chat template is not valid: {one_line(error)}") from error

    def decode(self, token_ids: list[int], keep_special: bool = False) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=not keep_special)

    def render(self, query: Query) -> Prompt:
        max_tokens = 1 if query.choices else query.settings.max_tokens
        if query.prompt_token_ids is None:
            prompt = self._render_text(query, max_tokens)
        else:
            prompt = Prompt(None, query.prompt_token_ids, max_tokens, None)
        self._check(prompt, query)
        return prompt

    def _render_text(self, query: Query, max_tokens: int) -> Prompt:
        raw = query.messages is None and (query.settings.raw or not self._chat.chat_template)
        content = query.prompt if query.question is None else self.control.hide(self._wording.ask(query, raw))
        marked = self._raw_text(query, content or "") if raw else self._chat_text(query, content)
        text = source = self.control.reveal(marked)
        tokenizer = self._tokenizer
        if text != marked:
            source, tokenizer = self.control.exchange(marked), self._exchanged_tokenizer
        token_ids, spans = tokenizer(source)

        letter_ids = None
        if query.choices:
            ending = source[spans[-_LETTER_CONTEXT_TOKENS:][0][0] :] if spans else ""
            letter_ids = self._letter_ids(tokenizer.tokenize, ending, token_ids[-1:], len(query.choices), raw)
        if raw:
            has_start = token_ids[: len(self._raw_start)] == self._raw_start
            token_ids = ([] if has_start else self._raw_start) + token_ids + self._raw_end
        return Prompt(text, token_ids, max_tokens, letter_ids)

    def _raw_text(self, query: Query, content: str) -> str:
        if query.settings.chat_template_kwargs:
            raise RowError(ErrorCode.BAD_FIELD, "chat_template_kwargs", "no chat template is in use; remove the field")
        system = query.settings.system
        return self._wording.raw_system.format(system=system) + content if system else content

    def _chat_text(self, query: Query, content: str | None) -> str:
        if not self._chat.chat_template:
            raise RowError(ErrorCode.TEMPLATE_FAILED, "messages", "the model has no chat template; use 'prompt'")
        messages = query.messages or [{"role": "user", "content": content}]
        if query.settings.system is not None:
            messages = [{"role": "system", "content": query.settings.system}, *messages]
        try:
            return self._apply_template(messages, query.settings.chat_template_kwargs or {})
        except Exception as error:  # A template can raise anything.
            problem = f"the model's chat template refused it ({one_line(error)}); change the messages or 'system'"
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, problem) from error

    def _apply_template(self, messages: list[dict[str, Any]], variables: dict[str, Any], reply: bool = True) -> str:
        variables = {"enable_thinking": False, "chat_template": self._template, **variables}
        return self._chat.apply_chat_template(messages, tokenize=False, add_generation_prompt=reply, **variables)

    def _letter_ids(self, tokenize: Tokenize, ending: str, last_id: list[int], count: int, raw: bool) -> list[int]:
        """Each letter's token as the answer would begin: after a space only where the model would write one."""
        ends_in_text = not (raw and self._raw_end)
        for lead in (" ", "") if raw or self._reply_has_space else ("", " "):
            found = _continuations(tokenize, ending, lead, count)
            if ends_in_text and found and found[0] == last_id and not any(i in self.control.by_id for i in found[1]):
                return found[1]
        problem = "this tokenizer does not give each option's letter one token of its own after the prompt"
        raise RowError(ErrorCode.UNSTABLE_LETTERS, "choices", f"{problem}; ask for free text, or use another model")

    def _check(self, prompt: Prompt, query: Query) -> None:
        field, length = query.input_field, len(prompt.token_ids)
        if length == 0:
            raise RowError(ErrorCode.BAD_FIELD, field, "it encodes to no tokens; give some text")
        needed = length if query.choices else length + prompt.max_tokens  # A decision adds no token.
        if needed > self.max_length:
            reply = "" if query.choices else f" plus max_tokens {prompt.max_tokens}"
            remedy = "shorten the text" + (" or lower max_tokens" if length < self.max_length else "")
            problem = f"the prompt's {length} tokens{reply} exceed the maximum length of {self.max_length}; {remedy}"
            raise RowError(ErrorCode.TOO_LONG, field, problem)
        largest = max(prompt.token_ids + (prompt.choice_token_ids or []))
        if largest >= self._vocab_size:
            problem = f"token id {largest} is outside the model's vocabulary; ids must be below {self._vocab_size}"
            raise RowError(ErrorCode.BAD_FIELD, field, problem)

    def _added_special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer itself puts before and after a text."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        own = [index for index, added in enumerate(encoding.special_tokens_mask) if not added]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    def _template_spaces_replies(self) -> bool:
        """Whether a reply follows the generation prompt after a space, as in the templates of Llama 2 and Mistral."""
        question = [{"role": "user", "content": "Q"}]
        try:
            answered = self._apply_template([*question, {"role": "assistant", "content": "A"}], {}, reply=False)
            return answered.startswith(self._apply_template(question, {}) + " A")
        except TemplateSyntaxError:
            raise
        except Exception:  # There is no template, or it fails, which each request will report.
            return False


def _fixed_date(day: str | None) -> str:
    """A macro that shadows the template's clock. It cannot be a variable: transformers drops callable ones."""
    if day is None:
        return ""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMpRSTuUVwWxXyYzZ"]
    filters = "".join(f"|replace('{code}', {json.dumps(date.fromisoformat(day).strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"


@lru_cache(maxsize=4096)
def _continuations(tokenize: Tokenize, ending: str, lead: str, count: int) -> tuple[list[int], list[int]] | None:
    """The ending's last id, and the one id that each letter adds. None if a letter does anything else."""
    before = tokenize(ending)[0]
    extended = [tokenize(ending + lead + letter)[0] for letter in LETTERS[:count]]
    if any(not ids or ids[:-1] != before for ids in extended) or len({ids[-1] for ids in extended}) < count:
        return None
    return before[-1:], [ids[-1] for ids in extended]
