"""Turns a query into the exact token ids that the model reads.

Each kind of request (`runtime/kinds`) asks the renderer for its prompts. `wording.py` makes their text, and this module
tokenises it and notes what the engine needs to know about the tokens. `limits.py` checks that the result fits.

Terms used here:

- A "decision" is a request that is answered with a probability for each of its options, rather than with free text.
- A "thought" is a model's reasoning before its answer, such as the text between <think> and </think>.
- A "raw" prompt is plain text, without the chat template.
- User data that looks like a control token, such as <|im_end|>, is "hidden": a stand-in replaces it while the template
  is applied. Before tokenising, the two are "exchanged": the data gets its text back, and the template's real control
  tokens become stand-ins, which a second tokenizer maps to their ids (`control_tokens.py`).
- A "splicer" is a tokenizer that reuses the tokens of the prefix shared with its previous text (`splicing.py`).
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
from batchrun.runtime.prompts.read_ahead import Passage
from batchrun.runtime.prompts.reply_shape import ReplyStart
from batchrun.runtime.prompts.splicing import SplicingTokenizer
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from batchrun.runtime.prompts.wording import Conversation, Wording
from batchrun.runtime.scheduling.tree import common_prefix_length

# A dummy question, used to find where the question starts in a rendered chat. It is random, so no document contains it.
_QUESTION_STAND_IN = f"X{secrets.token_hex(8)}"
# The number of tokens at the end of a prompt that could affect how appended text is tokenised.
_ENDING_TOKENS = 8


@dataclass
class Prompt:
    """One sequence of tokens for the model, with all that the engine needs to read or continue it."""

    # The prompt as text. It is None if the request gave token ids, or if tokens were appended after tokenising.
    text: str | None
    token_ids: list[int]
    # The most tokens that may be generated after it.
    max_tokens: int
    # For a decision, the candidates for the next token. Their probabilities are read from the model's logits.
    choice_token_ids: list[int] | None = None
    # The tokens to score, such as an option's with `scoring: text`. `token_ids` ends with all but the last of them.
    scored_ids: list[int] = field(default_factory=list)
    # If this is set, each scored token also gets its rank, and at least this many of the likeliest alternatives.
    num_likeliest: int | None = None
    scores_padding: bool = False  # Whether the only scored token is a stand-in, whose score is not wanted.
    # Each picture, with the index of its first token.
    pictures: list[tuple[int, Picture]] = field(default_factory=list)
    # The number of tokens up to the end of the document. It stays 0 unless a feature of the job needs it.
    prefix_length: int = 0
    # The text that was tokenised, and the character offset at which each token ends. They are only set with the
    # `evidence` setting, which has to map tokens back to the document's sentences.
    source: str = ""
    token_ends: list[int] = field(default_factory=list)
    # The tokens that end this prompt's reply, besides EOS.
    extra_end_token_ids: frozenset[int] = frozenset()
    # The prompt's `Generation`. It is only set for models that generate through their own decoding loop.
    writer: Any = None
    # The function that tokenised the prompt, and the text of its last few tokens. They are used to work out how a reply
    # would be tokenised. It is None if the tokenizer appends special tokens, or if the request gave token ids.
    ending: tuple[Tokenize, str] | None = None
    # The separators to try before the reply's first word: " " and "", with the likelier one first.
    leads: tuple[str, ...] = ()
    # With `--long head` or `--long chunks`, the range of the document's characters that this prompt contains.
    span: tuple[int, int] | None = None
    # The possible replies to a decision: either the options' letters or their names.
    options: Sequence[str] = ()
    # With `scoring: name`, for each of `choice_token_ids`, the indices of the options that continue with that token.
    leads_to: Sequence[tuple[int, ...]] = ()
    # A linear probe that makes the decision in place of the model's LM head.
    head: Probe | None = None
    # With a chosen strategy, which of its views this is, and whether the last token's hidden state is needed.
    view_index: int = 0
    keeps_state: bool = False
    # For a decision that reasons first, the `Generation` that wrote the reasoning which is now part of `token_ids`.
    thought: Any = None
    # Whether the prompt ends inside an open thought. None means that it does not, but the model may open one.
    is_thinking: bool | None = False
    # Whether the reply directly continues the prompt's text, so that decoding must keep a leading space.
    is_continued: bool = False
    # The text that the model writes between its answer and its end token. It is stripped from the output.
    after_answer: str = ""


class FewShotExample(NamedTuple):
    """A few-shot example, with the reply to show for it."""

    query: Query
    reply: str
    lettered: Sequence[str] = ()  # Its options, in the order of their letters.


class _Encoded(NamedTuple):
    """A prompt's text, tokenised."""

    source: str  # The text that the tokenizer was given.
    tokens: Tokens
    token_ids: list[int]  # `tokens.ids`, with BOS prepended if a raw prompt needs it.


class Renderer(ModelTokenizer):
    """Makes the prompts of one model. It needs no weights."""

    def __init__(self, load_config: LoadConfig, config: ModelConfig) -> None:
        max_length = load_config.options.max_length
        if max_length is not None and max_length > config.max_length:
            raise Refusal(f"--max-length {max_length} is more than the model's {config.max_length} tokens")
        self.max_length = max_length or config.max_length
        self.config = config
        self._placement = load_config.placement
        # Three features need to know where a prompt's document ends: an adapter that applies only from the question on,
        # saving hidden states (`tap_layers`), and keeping documents in the KV cache.
        adapts_question = load_config.placement == "question"
        self._needs_prefix_length = adapts_question or bool(load_config.tap_layers) or load_config.keeps_documents

        self.pictures: PictureReader | None = None
        self.no_pictures = "the model takes no images, or lacks its image processor"  # Why `pictures` is None.
        if getattr(config.hf_config, "vision_config", None) and not config.reads_images:
            self.no_pictures = f"batchrun runs only the text model of {config.family}"
        try:
            self.pictures = reader_for(load_config.checkpoint, config)
        except ValueError as error:
            self.no_pictures = str(error)
        placeholder = self.pictures.placeholder if self.pictures else ""
        self.format = load_config.prompt_format
        has_default_image_text = self.format.image == PromptFormat.image
        if placeholder and has_default_image_text:
            self.format = replace(self.format, image=placeholder)

        self._loaded = load_tokenizer(load_config.checkpoint, load_config.date, placeholder or None)
        super().__init__(self._loaded)
        self._wording = Wording(self.format, self._loaded, self.control.hide)
        self._splicer = SplicingTokenizer(self.control.tokenize)
        self._exchanged_splicer = SplicingTokenizer(self.control.tokenize_exchanged)
        # The special tokens that the tokenizer puts before and after a raw prompt, such as BOS and EOS.
        self._raw_start_ids, self._raw_end_ids = self._added_special_tokens()
        self._after_answer = self._text_after_answer()
        # The token that stands before a text without context, so that its first token can be scored.
        self.start_token_id = self._raw_start_ids[0] if self._raw_start_ids else self._loaded.start

    def expect(self, passage: Passage | None) -> None:
        """Take the tokens of a part of the next prompt, so that they need not be made again."""
        self._splicer.expected = passage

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
        bypasses_template = settings.raw or query.prompt_token_ids
        can_think = self.markers and not bypasses_template
        if settings.thinking_budget is not None and not can_think:
            problem = "it needs a chat with a model that marks its thoughts, like <think>; remove it"
            raise RowError(ErrorCode.UNSUPPORTED, "thinking_budget", problem)
        if query.images and (settings.prompt_logprobs is not None or query.continuation):
            raise RowError(ErrorCode.UNSUPPORTED, query.input_field, "a likelihood is of text alone; give no images")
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
        """Return the prompt for a query that is given as text. It must be passed to `finished` before use.

        `lettered` are the options to list as A, B, C. `reply` is the start of the model's answer, and `shown` are
        few-shot examples. `fixed` replaces the job's prompt format. With it, the prompt always uses the chat template
        and has no system message, whatever the settings say.
        """
        conversation = self._wording.conversation(query, lettered, fixed, shown)
        query = conversation.query
        is_raw = conversation.is_raw
        hidden_text, start = self._text_with_reply(conversation, reply)
        text = self.control.reveal(hidden_text)
        splicer = self._splicer if text == hidden_text else self._exchanged_splicer
        encoded = self._encode(hidden_text, conversation, splicer)

        token_ids = encoded.token_ids
        # A decision generates up to `reason` tokens of reasoning. Without reasoning, it needs only one token's logits.
        decision_limit = query.settings.reason or 1
        max_tokens = self.reply_limit(query, len(token_ids)) if query.generates else decision_limit
        if is_raw and reply is None:
            token_ids = token_ids + self._raw_end_ids
        prompt = Prompt(text, token_ids, max_tokens, is_thinking=start.is_thinking)
        prompt.is_continued = is_raw or bool(conversation.begun_reply)

        if not is_raw:
            prompt.extra_end_token_ids = self._loaded.chat_ends
            prompt.after_answer = self._after_answer
        if query.settings.evidence:
            prompt.source = encoded.source
            prompt.token_ends = _padded_token_ends(_token_ends(encoded), len(token_ids))
        appends_special_tokens = is_raw and self._raw_end_ids  # They would stand between the text and a reply.
        if not appends_special_tokens:
            prompt.ending = (splicer.tokenize, self._ending_text(encoded))
            prompt.leads = (" ", "") if start.is_spaced else ("", " ")
        needs_prefix_length = self._needs_prefix_length or query.keeps_document
        if needs_prefix_length and query.document is not None and query.settings.layout == "document-first":
            prompt.prefix_length = self._prefix_length(conversation, fixed or self.format, splicer, encoded.token_ids)
        return prompt

    def plain_tokens(self, text: str) -> list[int]:
        """Return the tokens of a user's text by itself: without a template, special tokens or control tokens."""
        has_control_text = self.control.hide(text) != text
        tokenize = self.control.tokenize_exchanged if has_control_text else self.control.tokenize
        return tokenize(text).ids

    def after_thought(self, prompt: Prompt, written: list[int], thought: Any) -> Prompt:
        """Return a copy of the prompt, extended with the model's reasoning and a cue such as "Final answer:".

        `written` are the tokens of the reasoning, and `thought` is the `Generation` that wrote them.
        """
        tokenize = prompt.ending[0] if prompt.ending else self.control.tokenize
        tracker = thought.thought  # The `Thought` that follows the reply's markers, such as <think>, if it has any.
        if tracker and not tracker.is_over:
            # The reasoning stopped before the answer began, so add the rest, such as </think>.
            written = written + self.tokens_of(tracker.text_until_answer())
        token_ids = prompt.token_ids + written + tokenize(self.format.conclude).ids
        num_added = len(token_ids) - len(prompt.token_ids)
        return replace(
            prompt,
            text=None,
            token_ids=token_ids,
            token_ends=_padded_token_ends(prompt.token_ends, len(prompt.token_ends) + num_added),
            max_tokens=1,
            ending=(tokenize, self.format.conclude),
            leads=(" ", ""),
            thought=thought,
        )

    def finished(self, prompt: Prompt, query: Query) -> Prompt:
        """Insert the pictures' tokens into the prompt and return it. Raises RowError if the model cannot take it."""
        if query.images:
            self._place_pictures(prompt, query)
        else:
            self._refuse_placeholders(prompt, query)
        prompt_length = len(prompt.token_ids)
        if query.generates and not prompt.scored_ids:
            # The pictures may have made the prompt longer, which leaves less room for the reply.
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
        # With a sliding window that fits the context, the prompt's length does not limit the reply.
        slides = window is not None and window <= self.max_length
        room = self.max_length if slides else max(self.max_length - prompt_length, 1)
        return room if limit == "all" else min(room, DEFAULT_MAX_TOKENS)

    def added_tokens(self, query: Query) -> int:
        """Return how many tokens must fit after the prompt. A reply with no explicit `max_tokens` needs only one."""
        settings = query.settings
        if query.generates:
            return settings.max_tokens if isinstance(settings.max_tokens, int) else 1
        if not settings.reason:
            return 0
        # A decision that reasons first needs room for the tokens that `after_thought` adds, and for an option's name.
        names = query.option_names if query.kind == "name" else []
        longest_name = max((len(self.control.tokenize(f" {name}").ids) for name in names), default=0)
        closing_length = len(self.marker_tokens(self.markers.whole_closing)) if self.markers else 0
        conclusion_length = len(self.control.tokenize(self.format.conclude).ids)
        return settings.reason + closing_length + conclusion_length + longest_name

    def tokens_after(self, prompt: Prompt, letters: str, leads: tuple[str, ...]) -> list[int] | None:
        """Return the token id that each letter would have as the start of the reply.

        `leads` are the separators to try before the letter, in order, such as " " and "". A separator works if every
        letter then adds exactly one token, and no two add the same. Return None if no separator works.
        """
        if prompt.ending is None:
            return None
        tokenize, ending = prompt.ending
        for lead in leads:
            continuations = _continuations(tokenize, ending, lead, letters)
            if continuations is None:
                continue
            last_ids, letter_ids = continuations
            # The ending was tokenised without the text before it, so check that it still ends as the prompt does.
            ends_like_prompt = last_ids == prompt.token_ids[-1:]
            if ends_like_prompt and self.control.by_id.keys().isdisjoint(letter_ids):  # No letter is a special token.
                return letter_ids
        return None

    def _text_with_reply(self, conversation: Conversation, reply: str | None) -> tuple[str, ReplyStart]:
        """Return the prompt's text, with `reply` appended if given, and the state in which the model's turn starts."""
        text = self._wording.text(conversation)
        shape = None if conversation.is_raw else self.shape
        start = shape.start_after(text, conversation.begun_reply) if shape else ReplyStart(is_spaced=True)
        if _starts_at_answer(conversation.query, start):
            text += start.to_answer
            start = ReplyStart(is_thinking=False, is_spaced=start.is_spaced)
        if reply:
            # A continuation brings its own space. It gets one only where a template puts one before any reply.
            is_verbatim = conversation.query.continuation and (not shape or reply[0].isspace())
            if start.is_spaced and not is_verbatim and not text[-1].isspace():
                text += " "
            text += self.control.hide(reply)
            if shape and conversation.query.scores_ending:
                text += shape.ending
        return text, start

    def _encode(self, hidden_text: str, conversation: Conversation, splicer: SplicingTokenizer) -> _Encoded:
        """Tokenise a prompt's text. If it has hidden control tokens, `splicer` must be `_exchanged_splicer`."""
        source = self.control.exchange(hidden_text) if splicer is self._exchanged_splicer else hidden_text
        limits.refuse_huge(source, conversation.query, self.control.tokenize, self.max_length)
        tokens = splicer(source)
        token_ids = tokens.ids
        if conversation.is_raw and token_ids[: len(self._raw_start_ids)] != self._raw_start_ids:
            token_ids = self._raw_start_ids + token_ids
        return _Encoded(source, tokens, token_ids)

    def _ending_text(self, encoded: _Encoded) -> str:
        """Return the text of the last few tokens, which is enough to tell how an appended text would be tokenised."""
        token_ids, spans = encoded.tokens
        if not token_ids:
            return ""
        first = max(len(token_ids) - _ENDING_TOKENS, 0)
        # Start at the last control token, if there is one. Tokens never merge across it, and the text from there on is
        # the same for all prompts, so they share an entry in the cache of `_continuations`.
        for position in range(first, len(token_ids)):
            if token_ids[position] in self.control.by_id:
                first = position
        first_character, _ = spans[first]
        return encoded.source[first_character:]

    def _prefix_length(
        self, conversation: Conversation, prompt_format: PromptFormat, splicer: SplicingTokenizer, token_ids: list[int]
    ) -> int:
        """Return the number of tokens up to the end of the document that do not depend on the question after it."""
        query = conversation.query
        # `gap` is the line breaks between the document and the question.
        document_text, gap = prompt_format.frame(query, self.control.hide)
        whole_text = self._wording.text(conversation._replace(content=document_text + gap + _QUESTION_STAND_IN))
        before, _, after = whole_text.rpartition(_QUESTION_STAND_IN)

        up_to_document_end = self._encode(before.removesuffix(gap), conversation, splicer)
        length = len(up_to_document_end.token_ids)
        ends_in_text = not query.images or query.images[-1].at < len(query.document or "")
        if ends_in_text:
            length -= 1  # The last token of a text could merge with what follows.
        # Merges can reach back further, so count only the tokens that stay the same when the question is "X". The
        # prompt's last token is left out, so that at least one token follows the prefix.
        with_other_question = self._encode(f"{before}X{after}", conversation, splicer).token_ids
        length = min(length, common_prefix_length(with_other_question, token_ids[:-1]))
        return max(length, 0)

    def _refuse_placeholders(self, prompt: Prompt, query: Query) -> None:
        """Raise RowError if a prompt without images contains the model's image or video token."""
        placeholder_ids = self.config.placeholder_ids
        if placeholder_ids and not placeholder_ids.isdisjoint(prompt.token_ids):
            problem = "it holds the model's image or video token; give images as parts of a document or a message"
            raise RowError(ErrorCode.BAD_FIELD, query.input_field, problem)

    def _place_pictures(self, prompt: Prompt, query: Query) -> None:
        """Replace each image's single placeholder token with all the tokens of its picture."""
        if self.pictures is None:
            raise RowError(ErrorCode.UNSUPPORTED, query.input_field, f"{self.no_pictures}; give text")
        token_ids = prompt.token_ids
        places = [index for index, token in enumerate(token_ids) if token == self.pictures.token_id]
        if len(places) != len(query.images):
            problem = f"the prompt has {len(places)} image tokens for {len(query.images)} images"
            raise RowError(ErrorCode.BAD_FIELD, query.input_field, f"{problem}; check 'system' and --prompt-format")

        expanded: list[int] = []
        num_copied = 0  # The number of original tokens that `expanded` covers so far.
        prefix_growth = 0  # The number of tokens that pictures have added within `prefix_length`.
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
    """Return whether to append `start.to_answer` to the prompt, so that the model's next token begins the answer.

    Otherwise the model writes that part itself, for example a thought or the header of gpt-oss's final channel.
    """
    settings = query.settings
    if not query.writes:  # A decision without reasoning is read from the very next token.
        return True
    may_think = start.is_thinking is not False  # True is an open thought, and None is one that the model may open.
    if may_think or settings.continue_final_message:
        return False
    if settings.json_schema or settings.regex:  # The constraint applies from the first generated token.
        return True
    template_variables = settings.chat_template_kwargs or {}
    has_tools = bool(template_variables.get("tools"))  # A tool call needs a different header from an answer.
    has_header = bool(start.to_answer.strip())
    return has_header and not has_tools


def _token_ends(encoded: _Encoded) -> list[int]:
    """Return the offset in `encoded.source` at which each token ends. It is 0 for a prepended BOS."""
    num_added = len(encoded.token_ids) - len(encoded.tokens.ids)
    return [0] * num_added + [end for _, end in encoded.tokens.spans]


def _padded_token_ends(token_ends: list[int], length: int) -> list[int]:
    """Pad the offsets to `length` by repeating the last, for tokens without source text. An empty list stays empty."""
    if not token_ends:
        return []
    num_missing = length - len(token_ends)
    return token_ends + [token_ends[-1]] * num_missing


@lru_cache(maxsize=4096)
def _continuations(tokenize: Tokenize, ending: str, lead: str, letters: str) -> tuple[list[int], list[int]] | None:
    """Tokenise `ending + lead + letter` for each letter, and return `(last_ids, letter_ids)`.

    `last_ids` holds the last token of `ending`, if it has any. `letter_ids` holds the one token that each letter adds.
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
