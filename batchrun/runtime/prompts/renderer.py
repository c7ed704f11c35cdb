"""Turns a query into the exact token ids that the model reads."""

import secrets
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from batchrun.checkpoints.checkpoint import DEPTH_FILE
from batchrun.errors import ErrorCode, Refusal, RowError, one_line
from batchrun.requests import Query
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.prompts.control_tokens import ControlTokens, Tokens
from batchrun.runtime.prompts.letters import letters_after
from batchrun.runtime.prompts.pictures import Picture, PictureReader
from batchrun.runtime.prompts.prompt_format import fill
from batchrun.runtime.prompts.splicing import SplicingTokenizer
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from batchrun.runtime.prompts.variants import letter_questions
from batchrun.runtime.scheduling.tree import common_length
from batchrun.values import LETTERS

_STAND_IN = f"X{secrets.token_hex(8)}"


@dataclass
class Prompt:
    text: str | None  # None when the request gave token ids.
    token_ids: list[int]
    max_tokens: int
    choice_token_ids: list[int] | None = None
    scored_ids: list[int] = field(default_factory=list)  # An option's tokens. All but the last end `token_ids`.
    pictures: list[tuple[int, Picture]] = field(default_factory=list)  # With the index of each one's first token.
    prefix_length: int = 0  # The tokens that belong to the document. Found only for adapters and taps.
    source: str = ""  # For evidence: the text that was tokenised, and where in it each token ends.
    token_ends: list[int] = field(default_factory=list)
    more_ends: frozenset[int] = frozenset()  # Tokens that end this prompt's reply, besides EOS.
    writer: Any = None  # Its generation, for a network that writes by itself.


class Renderer:
    def __init__(self, load_config: LoadConfig, config: ModelConfig) -> None:
        checkpoint, max_length = load_config.checkpoint, load_config.options.max_length
        if max_length is not None and max_length > config.max_length:
            raise Refusal(f"--max-length {max_length} is more than the model's {config.max_length} tokens")
        self.max_length = max_length or config.max_length
        self.config, self._format = config, load_config.prompt_format
        self._placement = load_config.placement
        self._finds_prefix = load_config.placement == "question" or bool(load_config.tap_layers)
        loaded = self._loaded = load_tokenizer(checkpoint, load_config.date)
        self.tokenizer, self._chat, self.eos_token_ids = loaded.backend, loaded.chat, loaded.ends
        self.has_tokenizer = loaded.absence is None
        self.spelling = cache(lambda token: loaded.backend.decode([token], skip_special_tokens=False))
        self.control = ControlTokens(self.tokenizer)
        self.pictures = PictureReader(checkpoint, config) if PictureReader.is_offered(checkpoint, config) else None
        self._splicer = SplicingTokenizer(self.control.tokenize)
        self._exchanged_splicer = SplicingTokenizer(self.control.tokenize_exchanged)
        self._raw_start, self._raw_end = self._added_special_tokens()
        alone = (self.control.tokenize(letter)[0] for letter in LETTERS)
        self.bare_letter_ids = [ids[0] if len(ids) == 1 else None for ids in alone]

    def decode(self, token_ids: list[int], keep_special: bool = False) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=not keep_special)

    def render(self, query: Query) -> list[Prompt]:
        """One prompt, or one for each order of the options, or for each option."""
        self._refuse_unsupported(query)
        if query.prompt_token_ids is not None:
            prompts = [Prompt(None, query.prompt_token_ids, query.settings.max_tokens)]
        elif not query.choices:
            prompts = [self._render_text(query)]
        elif query.settings.scoring == "text":
            prompts = self._render_options(query)
        else:
            prompts = list(map(self._render_text, letter_questions(query, self._format)))
        for prompt in prompts:
            self._place_pictures(prompt, query)
            self._check(prompt, query)
        return prompts

    def _refuse_unsupported(self, query: Query) -> None:
        settings = query.settings
        needs_text = query.prompt_token_ids is None or settings.stop or settings.json_schema or settings.regex
        if needs_text and not self.has_tokenizer:
            problem = f"{self._loaded.absence}; give --tokenizer, or only prompt_token_ids and stop_token_ids"
            raise RowError(ErrorCode.UNSUPPORTED, query.input_field, problem)
        if settings.effort != "high" and self.config.exit_depth is None:
            problem = f"the model has no trained early exit ({DEPTH_FILE}); use effort high"
            raise RowError(ErrorCode.UNSUPPORTED, "effort", problem)
        if settings.layout == "question-first" and self._placement == "question":
            problem = "--placement question needs the document first; use --placement full or the default --layout"
            raise RowError(ErrorCode.UNSUPPORTED, "document", problem)

    def _render_options(self, query: Query) -> list[Prompt]:
        """Scoring starts where any option's tokens leave the question's, so all sums are over the same text."""
        asked = self._render_text(query, reply="").token_ids
        prompts = [self._render_text(query, reply=option) for option in query.choices or []]
        cut = min(min(common_length(asked, each.token_ids), len(each.token_ids) - 1) for each in prompts)
        if cut < 1:
            raise RowError(ErrorCode.BAD_FIELD, "question", "it leaves no token before the options; give more text")
        for prompt in prompts:
            prompt.scored_ids, prompt.token_ids = prompt.token_ids[cut:], prompt.token_ids[:-1]
            prompt.token_ends, prompt.prefix_length = prompt.token_ends[:-1], min(prompt.prefix_length, cut - 1)
        return prompts

    def _render_text(self, query: Query, reply: str | None = None) -> Prompt:
        """`reply` is the start of the model's answer."""
        raw = query.messages is None and not query.primitive and (query.settings.raw or self._chat is None)
        content = query.prompt if query.question is None else self._format.content(query, raw, self.control.hide)
        marked = self._whole_text(query, content, raw)
        if reply:
            marked += " " * (self._spaces_reply(raw) and not marked[-1].isspace()) + self.control.hide(reply)
        text = self.control.reveal(marked)
        has_hidden = text != marked
        tokenizer = self._exchanged_splicer if has_hidden else self._splicer

        def encode(marked: str) -> tuple[str, Tokens, list[int]]:
            source = self.control.exchange(marked) if has_hidden else marked
            tokens = tokenizer(source)
            needs_start = raw and tokens[0][: len(self._raw_start)] != self._raw_start
            return source, tokens, self._raw_start + tokens[0] if needs_start else tokens[0]

        source, tokens, ids = encode(marked)
        max_tokens = 1 if query.choices else query.settings.max_tokens
        prompt = Prompt(text, ids + self._raw_end if raw and reply is None else ids, max_tokens)
        if not raw:
            prompt.more_ends = self._loaded.chat_ends
        if query.settings.evidence:
            ends = [0] * (len(ids) - len(tokens[0])) + [end for _, end in tokens[1]]
            prompt.source, prompt.token_ends = source, ends + ends[-1:] * (len(prompt.token_ids) - len(ends))
        if query.choices and reply is None:
            prompt.choice_token_ids = self._letter_ids(query, raw, tokenizer, source, tokens)
        if self._finds_prefix and query.document is not None and query.settings.layout == "document-first":
            frame, gap = self._format.frame(query, self.control.hide)
            before, _, after = self._whole_text(query, frame + gap + _STAND_IN, raw).rpartition(_STAND_IN)
            ends_in_text = not query.images or query.images[-1].at < len(query.document)
            # The last token of a text could merge with what follows. Where more than that does, less is the document's.
            length = len(encode(before.removesuffix(gap))[2]) - ends_in_text
            prompt.prefix_length = max(min(length, common_length(encode(f"{before}X{after}")[2], ids[:-1])), 0)
        return prompt

    def _spaces_reply(self, raw: bool) -> bool:
        return raw or bool(self._chat and self._chat.spaces_replies)

    def _whole_text(self, query: Query, content: str | None, raw: bool) -> str:
        messages = query.messages or [{"role": "user", "content": content}]
        system = query.settings.system
        if system is None and not query.primitive and messages[0]["role"] != "system":
            system = self._loaded.system if self._format.system is None and not raw else self._format.system
        if raw:
            if query.settings.chat_template_kwargs:
                raise RowError(
                    ErrorCode.BAD_FIELD, "chat_template_kwargs", "no chat template is in use; remove the field"
                )
            return (fill(self._format.raw_system, system=system) if system else "") + (content or "")
        if self._chat is None:
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, "the model has no chat template; use 'prompt'")
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        try:
            return self._chat.apply(messages, query.settings.chat_template_kwargs or {})
        except Exception as error:  # A template can raise anything.
            problem = f"the model's chat template refused it ({one_line(error)}); change the messages or 'system'"
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, problem) from error

    def _letter_ids(
        self, query: Query, raw: bool, tokenizer: SplicingTokenizer, text: str, tokens: Tokens
    ) -> list[int]:
        """Each letter's token as the answer would begin: after a space only where the model would write one."""
        count = len(query.choices or [])
        leads = [" ", ""] if self._spaces_reply(raw) else ["", " "]
        for lead in [] if raw and self._raw_end else [""] if query.primitive else leads:
            found = letters_after(tokenizer.tokenize, text, tokens, lead, count)
            is_plain = found and self.control.by_id.keys().isdisjoint(found)
            if found and is_plain and (not query.primitive or found == self.bare_letter_ids[:count]):
                return found
        problem = "this tokenizer does not give each option's letter one token of its own after the prompt"
        name = "criteria" if query.primitive else "choices"
        raise RowError(ErrorCode.UNSTABLE_LETTERS, name, f"{problem}; ask for free text, or use another model")

    def _place_pictures(self, prompt: Prompt, query: Query) -> None:
        """Repeats each image's one placeholder token as often as the image has features."""
        ids, placeholders = prompt.token_ids, self.config.placeholder_ids
        if not query.images:
            if placeholders and not placeholders.isdisjoint(ids):
                problem = "it holds the model's image or video token; give images as parts of 'document'"
                raise RowError(ErrorCode.BAD_FIELD, query.input_field, problem)
            return
        if self.pictures is None:
            raise RowError(
                ErrorCode.UNSUPPORTED, "document", "images need a Qwen3.5 model with its image processor; give text"
            )
        places = [index for index, token in enumerate(ids) if token == self.pictures.token_id]
        if len(places) != len(query.images):
            problem = f"the prompt has {len(places)} image tokens for {len(query.images)} images"
            raise RowError(ErrorCode.BAD_FIELD, "document", f"{problem}; check 'system' and --prompt-format")
        expanded: list[int] = []
        done = growth = 0
        for place, image in zip(places, query.images, strict=True):
            picture = self.pictures.picture(image)
            expanded += ids[done:place]
            prompt.pictures.append((len(expanded), picture))
            expanded += [ids[place]] * (picture.rows * picture.columns)
            done = place + 1
            growth = len(expanded) - done if place < prompt.prefix_length else growth
        prompt.token_ids = expanded + ids[done:]
        prompt.prefix_length += growth
        for start, picture in prompt.pictures:
            prompt.token_ends[start : start + 1] *= picture.rows * picture.columns

    def _check(self, prompt: Prompt, query: Query) -> None:
        name, length = query.input_field, len(prompt.token_ids)
        if length == 0:
            raise RowError(ErrorCode.BAD_FIELD, name, "it encodes to no tokens; give some text")
        needed = length if query.choices else length + prompt.max_tokens  # A decision adds no token.
        if min(needed, query.settings.window or needed) > self.max_length:
            reply = "" if query.choices else f" plus max_tokens {prompt.max_tokens}"
            remedy = "shorten the text" + (" or lower max_tokens" if length < self.max_length else "")
            problem = f"the prompt's {length} tokens{reply} exceed the maximum length of {self.max_length}; {remedy}"
            raise RowError(ErrorCode.TOO_LONG, name, problem)
        if max(query.settings.stop_token_ids, default=0) >= self.config.vocab_size:
            raise RowError(ErrorCode.BAD_FIELD, "stop_token_ids", f"ids must be below {self.config.vocab_size}")
        largest = max(prompt.token_ids + (prompt.choice_token_ids or prompt.scored_ids))
        if largest >= self.config.vocab_size:
            problem = (
                f"token id {largest} is outside the model's vocabulary; ids must be below {self.config.vocab_size}"
            )
            raise RowError(ErrorCode.BAD_FIELD, name, problem)

    def _added_special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer itself puts before and after a text."""
        encoding = self.tokenizer.encode("a", add_special_tokens=True)
        own = [index for index, added in enumerate(encoding.special_tokens_mask) if not added]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])
