"""Turns a query into the exact token ids that the model reads.

Each kind of request (`runtime/kinds`) asks the renderer for its prompts. `wording.py` makes their text, and this module
tokenises it and notes what the engine needs to know about the tokens. `limits.py` checks that the result fits.

A "raw" prompt is plain text, without the chat template. Text from the user's data that looks like a control token is
"hidden" while the template is applied, and such a text is then tokenised in "exchanged" form (`control_tokens.py`).
A "splicer" is a tokenizer that reuses the tokens of the text before (`splicing.py`).
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from batchrun.checkpoints.checkpoint import DEPTH_FILE
from batchrun.core.errors import ErrorCode, Refusal, RowError
from batchrun.core.requests import Probe, Query
from batchrun.core.settings.table import DEFAULT_MAX_TOKENS
from batchrun.runtime.config import ModelConfig
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.prompt_format import PromptFormat
from batchrun.runtime.prompts import limits
from batchrun.runtime.prompts.control_tokens import Tokenize, Tokens
from batchrun.runtime.prompts.model_tokenizer import ModelTokenizer
from batchrun.runtime.prompts.pictures import Picture, PictureReader, reader_for
from batchrun.runtime.prompts.reply_shape import ReplyStart
from batchrun.runtime.prompts.splicing import SplicingTokenizer
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from batchrun.runtime.prompts.wording import Conversation, Wording
from batchrun.runtime.scheduling.tree import common_prefix_length

# Stands for a question, to find where one would start in a rendered chat. No document holds it.
_QUESTION_STAND_IN = f"X{secrets.token_hex(8)}"
# How many of a prompt's last tokens could affect the tokens of a text that is appended to it.
_ENDING_TOKENS = 8


@dataclass
class Prompt:
    """One sequence of tokens for the model, with all that the engine needs to read or continue it."""

    # None when the request gave token ids.
    text: str | None
    token_ids: list[int]
    # The most tokens that may be generated after it.
    max_tokens: int
    # For a decision, the next tokens whose probabilities are read.
    choice_token_ids: list[int] | None = None
    # For scoring by text, an option's tokens. All but the last are also the end of `token_ids`.
    scored_ids: list[int] = field(default_factory=list)
    # Each picture, with the index of its first token.
    pictures: list[tuple[int, Picture]] = field(default_factory=list)
    # How many of the first tokens belong to the document. It is found only if something needs it.
    prefix_length: int = 0
    # For evidence: the text that was tokenised, and where in it each token ends.
    source: str = ""
    token_ends: list[int] = field(default_factory=list)
    # The tokens that end this prompt's reply, besides EOS.
    more_ends: frozenset[int] = frozenset()
    # Its generation, for a network that writes by itself.
    writer: Any = None
    # The function that tokenised it, and the text of its last few tokens.
    ending: tuple[Tokenize, str] | None = None
    # What may stand before a reply's first word: a space or nothing, with the likelier first.
    leads: tuple[str, ...] = ()
    # The characters of the document that it holds, if the document may be cut.
    span: tuple[int, int] | None = None
    # What a decision's reply may be: letters, or names.
    options: Sequence[str] = ()
    # For each of `choice_token_ids`, the names that go on with that token.
    leads_to: Sequence[tuple[int, ...]] = ()
    # A linear probe that reads it, in place of the model's own output layer.
    head: Probe | None = None
    # The generation whose tokens it holds as its reasoning.
    thought: Any = None
    # Whether it ends within a thought. None if the model may open one.
    is_thinking: bool | None = False
    # Whether the reply goes on with the prompt's own text, so that a first space counts.
    is_continued: bool = False
    # What the model writes between its answer and its end token.
    after_answer: str = ""


class FewShotExample(NamedTuple):
    """A few-shot example, as one prompt shows it."""

    query: Query
    reply: str
    lettered: Sequence[str] = ()  # Its options, in the order of their letters.


class _Encoded(NamedTuple):
    """A prompt's text, tokenised."""

    source: str  # The text that the tokenizer was given.
    tokens: Tokens
    token_ids: list[int]  # Those of `tokens`, after any BOS that a raw prompt needs.


class Renderer(ModelTokenizer):
    """Makes the prompts of one model. It needs no weights."""

    def __init__(self, load_config: LoadConfig, config: ModelConfig) -> None:
        max_length = load_config.options.max_length
        if max_length is not None and max_length > config.max_length:
            raise Refusal(f"--max-length {max_length} is more than the model's {config.max_length} tokens")
        self.max_length = max_length or config.max_length
        self.config = config
        self._placement = load_config.placement
        # Whether anything needs to know where a prompt's document ends.
        adapts_question = load_config.placement == "question"
        self._finds_prefix = adapts_question or bool(load_config.tap_layers) or load_config.keeps_documents

        self.pictures: PictureReader | None = None
        self.no_pictures = "the model takes no images, or lacks its image processor"  # Why `pictures` is None.
        try:
            self.pictures = reader_for(load_config.checkpoint, config)
        except ValueError as error:
            self.no_pictures = str(error)
        placeholder = self.pictures.placeholder if self.pictures else ""
        self.format = load_config.prompt_format
        if placeholder and self.format.image == PromptFormat.image:
            self.format = replace(self.format, image=placeholder)

        self._loaded = load_tokenizer(load_config.checkpoint, load_config.date, placeholder or None)
        super().__init__(self._loaded)
        self._wording = Wording(self.format, self._loaded, self.control.hide)
        self._splicer = SplicingTokenizer(self.control.tokenize)
        self._exchanged_splicer = SplicingTokenizer(self.control.tokenize_exchanged)
        self._raw_start, self._raw_end = self._added_special_tokens()
        self._after_answer = self._text_after_answer()

    def refuse_unsupported(self, query: Query) -> None:
        """Raise RowError if the query asks for something that this model or this job cannot do."""
        settings = query.settings
        needs_text = query.prompt_token_ids is None or settings.stop or settings.json_schema or settings.regex
        if needs_text and not self.has_tokenizer:
            problem = f"{self._loaded.absence}; give --tokenizer, or only prompt_token_ids and stop_token_ids"
            raise RowError(ErrorCode.UNSUPPORTED, query.input_field, problem)
        for option in query.option_names:
            limits.refuse_huge(option, query, self.control.tokenize, self.max_length)
        if settings.effort != "high" and self.config.exit_depth is None:
            problem = f"the model has no trained early exit ({DEPTH_FILE}); use effort high"
            raise RowError(ErrorCode.UNSUPPORTED, "effort", problem)
        if settings.thinking_budget is not None and (not self.markers or settings.raw or query.prompt_token_ids):
            problem = "it needs a chat with a model that marks its thoughts, like <think>; remove it"
            raise RowError(ErrorCode.UNSUPPORTED, "thinking_budget", problem)
        if settings.rotations > 1 and not self.format.option:
            problem = "the prompt format shows no options to rotate; remove it"
            raise RowError(ErrorCode.UNSUPPORTED, "rotations", problem)
        if settings.layout == "question-first" and self._placement == "question":
            problem = "--placement question needs the document first; use --placement full or the default --layout"
            raise RowError(ErrorCode.UNSUPPORTED, "document", problem)

    def text_prompt(
        self,
        query: Query,
        lettered: Sequence[str] = (),
        reply: str | None = None,
        fixed: PromptFormat | None = None,
        shown: Sequence[FewShotExample] = (),
    ) -> Prompt:
        """Return the prompt for a query that has text. It has yet to go through `finished`.

        `lettered` are the options to list as A, B, C. `reply` is the start of the model's answer, and `shown` are
        few-shot examples. With a `fixed` format, the prompt is a chat's only turn, whatever the settings say.
        """
        conversation = self._wording.conversation(query, lettered, fixed, shown)
        query = conversation.query
        is_raw = conversation.is_raw
        hidden_text, start = self._text_with_reply(conversation, reply)
        text = self.control.reveal(hidden_text)
        splicer = self._splicer if text == hidden_text else self._exchanged_splicer
        encoded = self._encode(hidden_text, conversation, splicer)

        token_ids = encoded.token_ids
        reading_limit = query.settings.reason or 1  # A decision writes its reasoning, or reads just one token.
        max_tokens = self.reply_limit(query, len(token_ids)) if query.generates else reading_limit
        if is_raw and reply is None:
            token_ids = token_ids + self._raw_end
        prompt = Prompt(text, token_ids, max_tokens, is_thinking=start.is_thinking)
        prompt.is_continued = is_raw or bool(conversation.begun_reply)

        if not is_raw:
            prompt.more_ends = self._loaded.chat_ends
            prompt.after_answer = self._after_answer
        if query.settings.evidence:
            prompt.source = encoded.source
            prompt.token_ends = _padded(_token_ends(encoded), len(token_ids))
        if not (is_raw and self._raw_end):
            prompt.ending = (splicer.tokenize, self._ending_text(encoded))
            prompt.leads = (" ", "") if start.is_spaced else ("", " ")
        if self._finds_prefix and query.document is not None and query.settings.layout == "document-first":
            prompt.prefix_length = self._prefix_length(conversation, fixed or self.format, splicer, encoded.token_ids)
        return prompt

    def after_thought(self, prompt: Prompt, written: list[int], thought: Any) -> Prompt:
        """Return the prompt with the reasoning that the model wrote after it, and the words that ask for a conclusion.

        `thought` is the generation that wrote the tokens `written`.
        """
        tokenize = prompt.ending[0] if prompt.ending else self.control.tokenize
        marked_thought = thought.thought
        if marked_thought and not marked_thought.is_over:
            written = written + self.tokens_of(marked_thought.way_out())
        token_ids = prompt.token_ids + written + tokenize(self.format.conclude).ids
        num_added = len(token_ids) - len(prompt.token_ids)
        return replace(
            prompt,
            text=None,
            token_ids=token_ids,
            token_ends=_padded(prompt.token_ends, len(prompt.token_ends) + num_added),
            max_tokens=1,
            ending=(tokenize, self.format.conclude),
            leads=(" ", ""),
            thought=thought,
        )

    def finished(self, prompt: Prompt, query: Query) -> Prompt:
        """Put the prompt's pictures in place, and return it. Raises RowError if the model cannot take it."""
        if query.images:
            self._place_pictures(prompt, query)
        else:
            self._refuse_placeholders(prompt, query)
        prompt_length = len(prompt.token_ids)
        if query.generates:  # Only with the pictures in place is the room that is left known.
            prompt.max_tokens = self.reply_limit(query, prompt_length)
        limits.check_length(
            query,
            prompt_length,
            added_tokens=self.added_tokens(query),
            max_tokens=prompt.max_tokens,
            max_length=self.max_length,
        )
        read_ids = prompt.choice_token_ids or prompt.scored_ids
        limits.check_vocabulary(query, prompt.token_ids + read_ids, self.config.vocab_size)
        return prompt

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
        """Return how many tokens must fit after a prompt of the query. A reply without a set limit needs only one."""
        settings = query.settings
        if query.generates:
            return settings.max_tokens if isinstance(settings.max_tokens, int) else 1
        if not settings.reason:
            return 0
        names = query.option_names if query.kind == "name" else []
        longest_name = max((len(self.control.tokenize(f" {name}").ids) for name in names), default=0)
        closing_length = len(self.marker_tokens(self.markers.whole_closing)) if self.markers else 0
        conclusion_length = len(self.control.tokenize(self.format.conclude).ids)
        return settings.reason + closing_length + conclusion_length + longest_name

    def tokens_after(self, prompt: Prompt, letters: str, leads: tuple[str, ...]) -> list[int] | None:
        """Return the token with which a reply to the prompt would begin, for each of the letters.

        The first of the `leads` is used after which each letter adds exactly one token of its own. None if none does.
        """
        if prompt.ending is None:
            return None
        tokenize, ending = prompt.ending
        for lead in leads:
            continuations = _continuations(tokenize, ending, lead, letters)
            if continuations is None:
                continue
            last_ids, letter_ids = continuations
            if last_ids == prompt.token_ids[-1:] and self.control.by_id.keys().isdisjoint(letter_ids):
                return letter_ids
        return None

    def _text_with_reply(self, conversation: Conversation, reply: str | None) -> tuple[str, ReplyStart]:
        """Return the prompt's text, with as much of the model's turn as is given, and where that leaves off."""
        text = self._wording.text(conversation)
        shape = None if conversation.is_raw else self.shape
        start = shape.start_after(text, conversation.begun_reply) if shape else ReplyStart(is_spaced=True)
        if _starts_at_answer(conversation.query, start):
            text += start.to_answer
            start = ReplyStart(is_thinking=False, is_spaced=start.is_spaced)
        if reply:
            if start.is_spaced and not text[-1].isspace():
                text += " "
            text += self.control.hide(reply)
            if shape and conversation.query.scores_ending:
                text += shape.ending
        return text, start

    def _encode(self, hidden_text: str, conversation: Conversation, splicer: SplicingTokenizer) -> _Encoded:
        """Tokenise a text of the conversation. One that hides control tokens needs the exchanged splicer."""
        source = self.control.exchange(hidden_text) if splicer is self._exchanged_splicer else hidden_text
        limits.refuse_huge(source, conversation.query, self.control.tokenize, self.max_length)
        tokens = splicer(source)
        token_ids = tokens.ids
        if conversation.is_raw and token_ids[: len(self._raw_start)] != self._raw_start:
            token_ids = self._raw_start + token_ids
        return _Encoded(source, tokens, token_ids)

    def _ending_text(self, encoded: _Encoded) -> str:
        """Return the text of the last few tokens, which is enough to tell how an appended text would be tokenised."""
        token_ids, spans = encoded.tokens
        if not token_ids:
            return ""
        first = max(len(token_ids) - _ENDING_TOKENS, 0)
        # Nothing merges across a control token, and from the last one on all prompts end alike.
        for position in range(first, len(token_ids)):
            if token_ids[position] in self.control.by_id:
                first = position
        first_character, _ = spans[first]
        return encoded.source[first_character:]

    def _prefix_length(
        self, conversation: Conversation, prompt_format: PromptFormat, splicer: SplicingTokenizer, token_ids: list[int]
    ) -> int:
        """Return how many of a prompt's `token_ids` belong to its document, whatever question follows."""
        query = conversation.query
        frame, gap = prompt_format.frame(query, self.control.hide)
        whole_text = self._wording.text(conversation._replace(content=frame + gap + _QUESTION_STAND_IN))
        before, _, after = whole_text.rpartition(_QUESTION_STAND_IN)

        up_to_document_end = self._encode(before.removesuffix(gap), conversation, splicer)
        length = len(up_to_document_end.token_ids)
        ends_in_text = not query.images or query.images[-1].at < len(query.document or "")
        if ends_in_text:
            length -= 1  # The last token of a text could merge with what follows.
        # More tokens than that may merge. So only those count that stay the same under another question.
        with_other_question = self._encode(f"{before}X{after}", conversation, splicer).token_ids
        length = min(length, common_prefix_length(with_other_question, token_ids[:-1]))
        return max(length, 0)

    def _refuse_placeholders(self, prompt: Prompt, query: Query) -> None:
        """Raise RowError if a prompt without images holds a token that stands for one."""
        placeholder_ids = self.config.placeholder_ids
        if placeholder_ids and not placeholder_ids.isdisjoint(prompt.token_ids):
            problem = "it holds the model's image or video token; give images as parts of a document or a message"
            raise RowError(ErrorCode.BAD_FIELD, query.input_field, problem)

    def _place_pictures(self, prompt: Prompt, query: Query) -> None:
        """Put each image's tokens in the place of its one placeholder token."""
        if self.pictures is None:
            raise RowError(ErrorCode.UNSUPPORTED, query.input_field, f"{self.no_pictures}; give text")
        token_ids = prompt.token_ids
        places = [index for index, token in enumerate(token_ids) if token == self.pictures.token_id]
        if len(places) != len(query.images):
            problem = f"the prompt has {len(places)} image tokens for {len(query.images)} images"
            raise RowError(ErrorCode.BAD_FIELD, query.input_field, f"{problem}; check 'system' and --prompt-format")

        expanded: list[int] = []
        num_copied = 0
        prefix_growth = 0
        for place, image in zip(places, query.images, strict=True):
            picture = self.pictures.picture(image)
            expanded += token_ids[num_copied:place]
            prompt.pictures.append((len(expanded), picture))
            expanded += picture.token_ids
            num_copied = place + 1
            if place < prompt.prefix_length:
                prefix_growth = len(expanded) - num_copied
        prompt.token_ids = expanded + token_ids[num_copied:]
        prompt.prefix_length += prefix_growth
        # All of a picture's tokens end where its placeholder did.
        for start, picture in prompt.pictures:
            placeholder_end = prompt.token_ends[start : start + 1]  # Empty unless evidence is asked for.
            prompt.token_ends[start : start + 1] = placeholder_end * len(picture.token_ids)


def _starts_at_answer(query: Query, start: ReplyStart) -> bool:
    """Return whether the prompt goes on to the answer's first word, rather than leave the way there to the model."""
    settings = query.settings
    if not query.writes:
        return True
    if start.is_thinking is not False or settings.continue_final_message:
        return False
    if settings.json_schema or settings.regex:
        return True
    template_variables = settings.chat_template_kwargs or {}
    has_tools = bool(template_variables.get("tools"))  # A tool call has another header.
    return bool(start.to_answer.strip()) and not has_tools


def _token_ends(encoded: _Encoded) -> list[int]:
    """Return where in the source each token ends. An added BOS ends at the start."""
    num_added = len(encoded.token_ids) - len(encoded.tokens.ids)
    return [0] * num_added + [end for _, end in encoded.tokens.spans]


def _padded(token_ends: list[int], length: int) -> list[int]:
    """Return the ends with the last one repeated, for tokens that are not in the source. An empty list stays empty."""
    if not token_ends:
        return []
    num_missing = length - len(token_ends)
    return token_ends + [token_ends[-1]] * num_missing


@lru_cache(maxsize=4096)
def _continuations(tokenize: Tokenize, ending: str, lead: str, letters: str) -> tuple[list[int], list[int]] | None:
    """Return the ending's last token (in a list), and the one token that each letter adds after the lead.

    Return None if a letter changes the ending's tokens, adds several, or shares its token with another letter.
    """
    ending_ids = tokenize(ending).ids
    letter_ids = []
    for letter in letters:
        extended = tokenize(ending + lead + letter).ids
        if not extended or extended[:-1] != ending_ids:
            return None
        letter_ids.append(extended[-1])
    if len(set(letter_ids)) < len(letters):
        return None
    return ending_ids[-1:], letter_ids
