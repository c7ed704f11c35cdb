"""Turns a query into the exact token ids that the model reads."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from dataclasses import replace as with_changes
from functools import cache, lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchrun.checkpoints.checkpoint import DEPTH_FILE
from batchrun.core.errors import ErrorCode, Refusal, RowError, one_line
from batchrun.core.requests import Head, Query
from batchrun.core.settings.table import DEFAULT_MAX_TOKENS
from batchrun.core.values import LETTERS
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.prompt_format import PromptFormat, fill
from batchrun.runtime.prompts.cells import as_given_to_template
from batchrun.runtime.prompts.chat import INSTRUCTING_ROLES
from batchrun.runtime.prompts.control_tokens import PIECE_CHARACTERS, ControlTokens, Tokenize, Tokens, in_pieces
from batchrun.runtime.prompts.pictures import Picture, PictureReader, reader_for
from batchrun.runtime.prompts.reply_shape import ReplyShape, ReplyStart
from batchrun.runtime.prompts.splicing import SplicingTokenizer
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from batchrun.runtime.scheduling.tree import common_length

_STAND_IN = f"X{secrets.token_hex(8)}"
_CONTEXT_TOKENS = 8
_MOST_BEFORE_A_WINDOW = 1 << 20  # Tokens.


@dataclass
class Prompt:
    text: str | None  # None when the request gave token ids.
    token_ids: list[int]
    max_tokens: int
    choice_token_ids: list[int] | None = None
    scored_ids: list[int] = field(default_factory=list)  # An option's tokens. All but the last end `token_ids`.
    pictures: list[tuple[int, Picture]] = field(default_factory=list)  # With the index of each one's first token.
    prefix_length: int = 0  # The tokens that belong to the document. Found only if something needs it.
    source: str = ""  # For evidence: the text that was tokenised, and where in it each token ends.
    token_ends: list[int] = field(default_factory=list)
    more_ends: frozenset[int] = frozenset()  # Tokens that end this prompt's reply, besides EOS.
    writer: Any = None  # Its generation, for a network that writes by itself.
    ending: tuple[Tokenize, str] | None = None  # Its last few tokens' text, and what tokenised it.
    leads: tuple[str, ...] = ()  # What may stand before a reply's first word, the likelier first.
    span: tuple[int, int] | None = None  # The characters of the document that it holds, if that may be cut.
    options: Sequence[str] = ()  # What a decision's reply may be: letters, or names.
    leads_to: Sequence[tuple[int, ...]] = ()  # For each of `choice_token_ids`, the names that go on with it.
    head: Head | None = None  # Reads it, in place of the model's own.
    thought: Any = None  # The generation whose tokens it holds as its reasoning.
    is_thinking: bool | None = False  # Whether it ends within a thought. None if the model may open one.
    is_continued: bool = False  # Whether the reply goes on with its text, so that a first space counts.
    after_answer: str = ""  # What the model writes between its answer and its end token.


class Shown(NamedTuple):
    """An example, as one prompt shows it."""

    query: Query
    reply: str
    lettered: Sequence[str] = ()


class Renderer:
    def __init__(self, load_config: LoadConfig, config: ModelConfig) -> None:
        checkpoint, max_length = load_config.checkpoint, load_config.options.max_length
        if max_length is not None and max_length > config.max_length:
            raise Refusal(f"--max-length {max_length} is more than the model's {config.max_length} tokens")
        self.max_length = max_length or config.max_length
        self.config, self.format = config, load_config.prompt_format
        self._placement = load_config.placement
        self._finds_prefix = load_config.placement == "question" or bool(load_config.tap_layers)
        self._finds_prefix |= load_config.keeps_documents
        self.pictures: PictureReader | None = None
        self.no_pictures = "the model takes no images, or lacks its image processor"
        try:
            self.pictures = reader_for(checkpoint, config)
        except ValueError as error:
            self.no_pictures = str(error)
        if (part := self.pictures and self.pictures.placeholder) and self.format.image == PromptFormat.image:
            self.format = with_changes(self.format, image=part)
        loaded = self._loaded = load_tokenizer(checkpoint, load_config.date, part or None)
        self.tokenizer, self._chat, self.eos_token_ids = loaded.backend, loaded.chat, loaded.ends
        self.has_tokenizer = loaded.absence is None
        self.spelling = cache(lambda token: self.decode_after([token], keep_special=True))
        self.shape = self._reply_shape()
        self.markers = self.shape.markers if self.shape else None
        self.control = ControlTokens(
            self.tokenizer, self._chat.source if self._chat else "", self.shape.separators if self.shape else ""
        )
        self._anchor = self.control.tokenize("a")[0]
        self._anchor_text = self.decode(self._anchor)
        self.marker_tokens = cache(self.tokens_of)
        self._after_answer = self._text_after_answer()
        self._splicer = SplicingTokenizer(self.control.tokenize)
        self._exchanged_splicer = SplicingTokenizer(self.control.tokenize_exchanged)
        self._raw_start, self._raw_end = self._added_special_tokens()
        alone = (self.control.tokenize(letter)[0] for letter in LETTERS)
        self.bare_letter_ids = [ids[0] if len(ids) == 1 else None for ids in alone]

    def decode(self, token_ids: list[int], keep_special: bool = False) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=not keep_special)

    def decode_after(self, token_ids: list[int], keep_special: bool = False) -> str:
        """As they read after other text. At the start of one, SentencePiece drops a space."""
        text = self.decode(self._anchor + token_ids, keep_special)
        # Where the anchor is a byte too, it is garbled along with bytes after it that make no character.
        return (
            text.removeprefix(self._anchor_text)
            if text.startswith(self._anchor_text)
            else self.decode(token_ids, keep_special)
        )

    def tokens_of(self, text: str) -> list[int]:
        """As they follow other text, where SentencePiece adds no space."""
        ids, count = self.control.tokenize(f"a{text}")[0], len(self._anchor)
        return ids[count:] if ids[:count] == self._anchor else self.control.tokenize(text)[0]

    def finished(self, prompt: Prompt, query: Query) -> Prompt:
        """With its pictures in place. Raises RowError if the model cannot take it."""
        self._place_pictures(prompt, query)
        if not query.choices:  # Only now is the room that is left known.
            prompt.max_tokens = self.reply_limit(query, len(prompt.token_ids))
        self._check(prompt, query)
        return prompt

    def refuse_unsupported(self, query: Query) -> None:
        settings = query.settings
        needs_text = query.prompt_token_ids is None or settings.stop or settings.json_schema or settings.regex
        if needs_text and not self.has_tokenizer:
            problem = f"{self._loaded.absence}; give --tokenizer, or only prompt_token_ids and stop_token_ids"
            raise RowError(ErrorCode.UNSUPPORTED, query.input_field, problem)
        for option in query.option_names:
            self.refuse_huge(option, query)
        if settings.effort != "high" and self.config.exit_depth is None:
            problem = f"the model has no trained early exit ({DEPTH_FILE}); use effort high"
            raise RowError(ErrorCode.UNSUPPORTED, "effort", problem)
        if settings.thinking_budget is not None and (not self.markers or settings.raw or query.prompt_token_ids):
            problem = "it needs a chat with a model that marks its thoughts, like <think>; remove it"
            raise RowError(ErrorCode.UNSUPPORTED, "thinking_budget", problem)
        if settings.rotations > 1 and not self.format.option:
            raise RowError(
                ErrorCode.UNSUPPORTED, "rotations", "the prompt format shows no options to rotate; remove it"
            )
        if settings.layout == "question-first" and self._placement == "question":
            problem = "--placement question needs the document first; use --placement full or the default --layout"
            raise RowError(ErrorCode.UNSUPPORTED, "document", problem)

    def refuse_huge(self, text: str, query: Query) -> None:
        """Counts its tokens only as far as it takes to know that they are far too many."""
        most, count = max(self.max_length, _MOST_BEFORE_A_WINDOW * bool(query.settings.window)), 0
        for _, (ids, _) in in_pieces(self.control.tokenize, text) if len(text) > max(PIECE_CHARACTERS, most) else ():
            if (count := count + len(ids) - _CONTEXT_TOKENS) > most:
                problem = f"its {len(text):,} characters exceed the maximum length of {most} tokens; shorten the text"
                may_cut = query.document and not query.primitive and query.settings.long == "error"
                raise RowError(
                    ErrorCode.TOO_LONG, query.input_field, problem + ", or give --long chunks" * bool(may_cut)
                )

    def text_prompt(
        self,
        query: Query,
        lettered: Sequence[str] = (),
        reply: str | None = None,
        fixed: PromptFormat | None = None,
        shown: Sequence[Shown] = (),
    ) -> Prompt:
        """`reply` is the start of the model's answer. A `fixed` format is a chat's only turn, whatever the settings."""
        prompt_format, hide = fixed or self.format, self.control.hide
        raw = query.messages is None and not fixed and (query.settings.raw or self._chat is None)
        if query.data_spans or (query.messages and query.images):
            query = as_given_to_template(query, hide, prompt_format.image)
        turns, previous = self._turns(query, shown, raw)
        content = (query.prompt or "") + prompt_format.content(query, lettered, raw, hide, previous)
        system = None if fixed else self._system_message(query, raw)
        marked = self._whole_text(query, system, turns, content, raw)
        begun = query.messages[-1]["content"] if query.messages and query.settings.continue_final_message else ""
        start = self.shape.start_after(marked, begun) if self.shape and not raw else ReplyStart(is_spaced=True)
        is_thinking, to_answer, is_spaced = start
        if _starts_at_answer(query, start):
            marked += to_answer
            is_thinking = False
        if reply:
            marked += " " * (is_spaced and not marked[-1].isspace()) + hide(reply)
            if query.scores_ending and self.shape and not raw:
                marked += self.shape.ending
        text = self.control.reveal(marked)
        has_hidden = text != marked
        tokenizer = self._exchanged_splicer if has_hidden else self._splicer

        def encode(marked: str) -> tuple[str, Tokens, list[int]]:
            source = self.control.exchange(marked) if has_hidden else marked
            self.refuse_huge(source, query)
            tokens = tokenizer(source)
            needs_start = raw and tokens[0][: len(self._raw_start)] != self._raw_start
            return source, tokens, self._raw_start + tokens[0] if needs_start else tokens[0]

        source, tokens, ids = encode(marked)
        max_tokens = (query.settings.reason or 1) if query.choices else self.reply_limit(query, len(ids))
        prompt = Prompt(text, ids + self._raw_end if raw and reply is None else ids, max_tokens)
        prompt.is_thinking, prompt.is_continued = is_thinking, raw or bool(begun)
        if not raw:
            prompt.more_ends = self._loaded.chat_ends
            prompt.after_answer = self._after_answer
        if query.settings.evidence:
            ends = [0] * (len(ids) - len(tokens[0])) + [end for _, end in tokens[1]]
            prompt.source, prompt.token_ends = source, ends + ends[-1:] * (len(prompt.token_ids) - len(ends))
        if not (raw and self._raw_end):
            # Nothing merges across a control token, and from there on all prompts end alike.
            near = range(len(tokens[0]))[-_CONTEXT_TOKENS:]
            first = max((at for at in near if tokens[0][at] in self.control.by_id), default=near.start)
            prompt.ending = tokenizer.tokenize, source[tokens[1][first][0] :] if near else ""
            prompt.leads = (" ", "") if is_spaced else ("", " ")
        if self._finds_prefix and query.document is not None and query.settings.layout == "document-first":
            frame, gap = prompt_format.frame(query, hide)
            whole = self._whole_text(query, system, turns, frame + gap + _STAND_IN, raw)
            before, _, after = whole.rpartition(_STAND_IN)
            ends_in_text = not query.images or query.images[-1].at < len(query.document)
            # The last token of a text could merge with what follows. Where more than that does, less is the document's.
            length = len(encode(before.removesuffix(gap))[2]) - ends_in_text
            prompt.prefix_length = max(min(length, common_length(encode(f"{before}X{after}")[2], ids[:-1])), 0)
        return prompt

    def after_thought(self, prompt: Prompt, written: list[int], thought: Any) -> Prompt:
        """With the tokens that the model wrote after it, and the words that ask for a conclusion."""
        tokenize = prompt.ending[0] if prompt.ending else self.control.tokenize
        if thought.thought and not thought.thought.is_over:
            written = written + self.tokens_of(thought.thought.way_out())
        ids = prompt.token_ids + written + tokenize(self.format.conclude)[0]
        ends = prompt.token_ends + prompt.token_ends[-1:] * (len(ids) - len(prompt.token_ids))
        ending = tokenize, self.format.conclude
        return with_changes(
            prompt,
            text=None,
            token_ids=ids,
            token_ends=ends,
            max_tokens=1,
            ending=ending,
            leads=(" ", ""),
            thought=thought,
        )

    def reply_limit(self, query: Query, prompt_length: int) -> int:
        """Return the most tokens that a generation may write after a prompt of this length."""
        limit = query.settings.max_tokens
        if isinstance(limit, int):
            return limit
        window = query.settings.window
        slides = window is not None and window <= self.max_length
        room = self.max_length if slides else max(self.max_length - prompt_length, 1)
        return room if limit == "all" else min(room, DEFAULT_MAX_TOKENS)

    def added_tokens(self, query: Query) -> int:
        """Return how many tokens must fit after one of its prompts. A reply without a set limit needs only one."""
        if not query.choices:
            return query.settings.max_tokens if isinstance(query.settings.max_tokens, int) else 1
        if not query.settings.reason:
            return 0
        names = query.option_names if query.kind == "name" else []
        longest = max((len(self.control.tokenize(f" {name}")[0]) for name in names), default=0)
        closing = len(self.marker_tokens(self.markers.whole_closing)) if self.markers else 0
        return query.settings.reason + closing + len(self.control.tokenize(self.format.conclude)[0]) + longest

    def tokens_after(self, prompt: Prompt, letters: str, leads: tuple[str, ...]) -> list[int] | None:
        """Each letter's token as a reply would begin, after the first lead with which each adds one of its own."""
        for lead in leads:
            found = _continuations(*prompt.ending, lead, letters) if prompt.ending else None
            if found and found[0] == prompt.token_ids[-1:] and self.control.by_id.keys().isdisjoint(found[1]):
                return found[1]
        return None

    def _reply_shape(self) -> ReplyShape | None:
        if self._chat is None:
            return None
        ends = (self.tokenizer.id_to_token(token) for token in self.eos_token_ids | self._loaded.chat_ends)
        return ReplyShape(self._chat, lambda text: self.tokenizer.token_to_id(text) is not None, [*filter(None, ends)])

    def _text_after_answer(self) -> str:
        """Return as much of the template's closing of an answer as decoding does not leave out."""
        if self.shape is None:
            return ""
        closing = (self.markers.after_answer if self.markers else "") or self.shape.before_end
        return self.decode(self.tokens_of(closing)).strip()

    def _system_message(self, query: Query, raw: bool) -> str | None:
        if query.settings.system is not None or (query.messages and query.messages[0]["role"] in INSTRUCTING_ROLES):
            return query.settings.system
        return self._loaded.system if self.format.system is None and not raw else self.format.system

    def _turns(self, query: Query, shown: Sequence[Shown], raw: bool) -> tuple[list[tuple[str, str]], Query | None]:
        """The examples as pairs of a user's turn and a reply, and the last one's query."""
        turns, previous, hide = [], None, self.control.hide
        for example, reply, lettered in shown:
            settings: Any = query.settings
            example = replace(example, settings=replace(settings, reason=0))
            example = as_given_to_template(example, hide) if example.data_spans else example
            turns.append(
                ((example.prompt or "") + self.format.content(example, lettered, raw, hide, previous), hide(reply))
            )
            previous = example
        return turns, previous

    def _whole_text(
        self, query: Query, system: str | None, turns: list[tuple[str, str]], content: str, raw: bool
    ) -> str:
        *earlier, last = query.messages or [{"role": "user", "content": ""}]
        earlier += [
            {"role": x, "content": y} for turn in turns for x, y in zip(("user", "assistant"), turn, strict=True)
        ]
        messages = [*earlier, last | {"content": last["content"] + content}]
        if raw:
            if query.settings.chat_template_kwargs:
                raise RowError(
                    ErrorCode.BAD_FIELD, "chat_template_kwargs", "no chat template is in use; remove the field"
                )
            examples = "".join(f"{asked}{' ' * (not asked[-1].isspace())}{reply}\n\n" for asked, reply in turns)
            return (fill(self.format.raw_system, system=system) if system else "") + examples + content
        if self._chat is None:
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, "the model has no chat template; use 'prompt'")
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        variables, goes_on = query.settings.chat_template_kwargs or {}, query.settings.continue_final_message
        variables = variables if query.settings.thinking_budget is None else {"enable_thinking": True} | variables
        try:
            messages = self._chat.with_known_roles(messages)
            text = self._chat.apply(messages, variables | {"continue_final_message": goes_on}, reply=not goes_on)
            left_out = self._chat.left_out(messages, variables)
        except Exception as error:  # A template can raise anything.
            problem = f"the model's chat template refused it ({one_line(error)}); change the messages or 'system'"
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, problem) from error
        if left_out:
            problem = f"the model's chat template leaves out {left_out}; put that into another message, or remove it"
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, problem)
        return text

    def _place_pictures(self, prompt: Prompt, query: Query) -> None:
        """Puts each image's tokens in the place of its one placeholder."""
        ids, placeholders, field = prompt.token_ids, self.config.placeholder_ids, query.input_field
        if not query.images:
            if placeholders and not placeholders.isdisjoint(ids):
                problem = "it holds the model's image or video token; give images as parts of a document or a message"
                raise RowError(ErrorCode.BAD_FIELD, field, problem)
            return
        if self.pictures is None:
            raise RowError(ErrorCode.UNSUPPORTED, field, f"{self.no_pictures}; give text")
        places = [index for index, token in enumerate(ids) if token == self.pictures.token_id]
        if len(places) != len(query.images):
            problem = f"the prompt has {len(places)} image tokens for {len(query.images)} images"
            raise RowError(ErrorCode.BAD_FIELD, field, f"{problem}; check 'system' and --prompt-format")
        expanded: list[int] = []
        done = growth = 0
        for place, image in zip(places, query.images, strict=True):
            picture = self.pictures.picture(image)
            expanded += ids[done:place]
            prompt.pictures.append((len(expanded), picture))
            expanded += picture.token_ids
            done = place + 1
            growth = len(expanded) - done if place < prompt.prefix_length else growth
        prompt.token_ids = expanded + ids[done:]
        prompt.prefix_length += growth
        for start, picture in prompt.pictures:
            prompt.token_ends[start : start + 1] *= len(picture.token_ids)

    def _check(self, prompt: Prompt, query: Query) -> None:
        name, length = query.input_field, len(prompt.token_ids)
        if length == 0:
            raise RowError(ErrorCode.BAD_FIELD, name, "it encodes to no tokens; give some text")
        needed = length + self.added_tokens(query)
        if min(needed, query.settings.window or needed) > self.max_length:
            reply = f" plus max_tokens {prompt.max_tokens}" * (needed > length)
            if not query.choices and not isinstance(query.settings.max_tokens, int):
                reply = " and a reply"
            remedy = "shorten the text" + (" or lower max_tokens" if length < self.max_length else "")
            remedy += ", or show fewer examples" * bool(query.examples)
            remedy += ", or give --long chunks" * bool(
                query.document and not query.primitive and query.settings.long == "error"
            )
            problem = f"the prompt's {length} tokens{reply} exceed the maximum length of {self.max_length}; {remedy}"
            raise RowError(ErrorCode.TOO_LONG, name, problem)
        if max(query.settings.stop_token_ids, default=0) >= self.config.vocab_size:
            raise RowError(ErrorCode.BAD_FIELD, "stop_token_ids", f"ids must be below {self.config.vocab_size}")
        if max(dict(query.settings.logit_bias), default=0) >= self.config.vocab_size:
            raise RowError(ErrorCode.BAD_FIELD, "logit_bias", f"ids must be below {self.config.vocab_size}")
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


def _starts_at_answer(query: Query, start: ReplyStart) -> bool:
    """Return whether the prompt goes on to the answer's first word, rather than leave the way there to the model."""
    settings = query.settings
    if not query.writes:
        return True
    if start.is_thinking is not False or settings.continue_final_message:
        return False
    if settings.json_schema or settings.regex:
        return True
    has_tools = bool((settings.chat_template_kwargs or {}).get("tools"))  # A tool call has another header.
    return bool(start.to_answer.strip()) and not has_tools


@lru_cache(maxsize=4096)
def _continuations(tokenize: Tokenize, ending: str, lead: str, letters: str) -> tuple[list[int], list[int]] | None:
    """The ending's last id, and the one id that each letter adds. None if a letter does anything else."""
    before = tokenize(ending)[0]
    extended = [tokenize(ending + lead + letter)[0] for letter in letters]
    if any(not ids or ids[:-1] != before for ids in extended) or len({ids[-1] for ids in extended}) < len(letters):
        return None
    return before[-1:], [ids[-1] for ids in extended]
