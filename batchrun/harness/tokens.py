"""Turns the harness's texts into the tokens that its `hf` back end would give the model, and tokens back into text."""

from functools import lru_cache
from typing import Any

import jinja2

from batchrun.core.errors import Refusal
from batchrun.harness.arguments import Prompting
from batchrun.jobs import console


class HarnessTokenizer:
    """Wraps a transformers tokenizer with the harness's rules for BOS, chat templates and thoughts."""

    def __init__(self, tokenizer: Any, prompting: Prompting) -> None:
        self.tokenizer = tokenizer
        self._prompting = prompting
        if prompting.add_bos_token is not None:
            tokenizer.add_bos_token = prompting.add_bos_token
        candidates = (prompting.prefix_token_id, tokenizer.bos_token_id, tokenizer.eos_token_id)
        prefix_token_id = next((token for token in candidates if token is not None), None)
        if prefix_token_id is None:
            raise Refusal("the model has no BOS or EOS token to start a text with; give --model_args prefix_token_id=N")
        self.prefix_token_id: int = prefix_token_id
        self._prefix_text = tokenizer.decode(prefix_token_id)
        self._has_dropped_system = False
        # The harness encodes a context again for each of its options, between which it encodes one other text.
        self.encode = lru_cache(maxsize=2)(self._encode)

    def _encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        """Return a text's tokens. By default it gets the tokenizer's special tokens, unless it has its BOS already."""
        if add_special_tokens is None:
            add_special_tokens = self._prompting.add_bos_token is not False and not text.startswith(self._prefix_text)
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def chat_text(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        """Apply the chat template. If it refuses a system message, the harness's rule is to leave that out."""
        try:
            return self._apply_template(messages, add_generation_prompt)
        except jinja2.TemplateError:
            text = self._apply_template([turn for turn in messages if turn["role"] != "system"], add_generation_prompt)
        if not self._has_dropped_system:
            self._has_dropped_system = True
            console.warn("the chat template takes no system message, so it is left out, as with the hf back end")
        return text

    def _apply_template(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> str:
        if not self.tokenizer.chat_template:
            raise Refusal("the model has no chat template; leave out --apply_chat_template")
        variables = dict(self._prompting.chat_template_args or {})
        if self._prompting.enable_thinking is not None:
            variables["enable_thinking"] = self._prompting.enable_thinking
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **variables,
        )

    def answer_text(self, token_ids: list[int]) -> str:
        """Return the text of a generation, from the end of its last thought on."""
        thought_end = self._prompting.think_end_token
        if thought_end is None:
            return self.tokenizer.decode(token_ids, skip_special_tokens=True)
        if str(thought_end).isdigit():
            ends = [position for position, token in enumerate(token_ids) if token == int(thought_end)]
            answer_start = ends[-1] + 1 if ends else 0
            return self.tokenizer.decode(token_ids[answer_start:], skip_special_tokens=True).lstrip()
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True)
        return text.rpartition(thought_end)[2].lstrip()
