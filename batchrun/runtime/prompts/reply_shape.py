"""Finds what a chat template puts around a reply, by rendering dummy replies with and without a thought.

The "cue" is the text that ends a prompt and asks for a reply: all that the template writes after the user's words.
In ChatML it is "<|im_end|>\\n<|im_start|>assistant\\n". A "stored reply" is an assistant message in the chat's history.
A "header" is what some models write before their answer, such as the name of gpt-oss's final channel.
A "thought" is a model's reasoning before its answer, and its "markers" enclose it, like <think> and </think>.
"""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from batchrun.runtime.prompts.chat import ChatTemplate, Message
from batchrun.runtime.prompts.thinking import USUAL_MARKERS, Markers, is_open_after

# Dummy texts, which no template writes by itself.
_QUESTION = "Questionofbatchrun"
_ANSWER = "Answerofbatchrun"
_THOUGHT = "Thoughtofbatchrun"
_FOLLOW_UP = "Followupofbatchrun"
# The message fields in which different templates expect the thought.
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
_TOOL_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}

TAG = r"<[^<>\s]+>|\[[^\[\]\n]+\]"  # Such as <think> or [THINK].
# Matches a tag, a word or a single character. Texts are compared in these pieces, so that no marker is cut in two.
_PIECE = re.compile(rf"{TAG}|\w+|.", re.DOTALL)


class ReplyStart(NamedTuple):
    """The state at the end of a prompt, and the text that must still come before the answer's first word."""

    # Whether the prompt ends inside an open thought. None means that it does not, but the model may open one.
    is_thinking: bool | None = False
    to_answer: str = ""  # The text that leads straight to the answer, such as a closing marker or a header.
    is_spaced: bool = False  # Whether a space follows `to_answer`, as in the templates of Llama 2 and Mistral.


class ReplyShape:
    """How one chat template starts and ends a reply, and how it marks a thought."""

    def __init__(self, chat: ChatTemplate, has_token: Callable[[str], bool], end_texts: Collection[str]) -> None:
        """`has_token` tells whether a text is one token. `end_texts` are the texts of the tokens that end a reply."""
        self._chat = chat
        self.markers = self._find_markers(has_token)
        self._starts = self._find_starts()
        self.header = self._find_header()
        # The text that follows an answer, with its end token (`ending`) and without it (`before_end`).
        self.ending, self.before_end = self._find_ending(end_texts)

    @property
    def separators(self) -> str:
        """Return the text that the template writes between and after the messages of a short chat."""
        turns = self._after_question([_reply(), _follow_up()], with_cue=True) or ""
        texts = [turns, *self._starts, self.ending, *(self.markers or ())]
        return "\n".join(texts)

    def start_after(self, text: str, begun: str = "") -> ReplyStart:
        """Return the state at the end of a rendered chat. `begun` is any partial reply that the chat ends with."""
        is_thinking = is_open_after(self.markers, text, begun) if self.markers else False
        if begun:
            return ReplyStart(is_thinking)
        for cue, start in self._starts.items():
            if start.is_thinking is is_thinking and text.endswith(cue):
                return start

        # The chat ends with none of the known cues, so work out the state from the markers and the header.
        if self.markers and is_thinking:
            return ReplyStart(is_thinking=True, to_answer=self.markers.whole_closing)
        # The gap follows the closing marker. If it is more than white space, it is a header that must still be written.
        if self.markers and self.markers.gap.strip() and text.endswith(self.markers.closing):
            return ReplyStart(is_thinking=False, to_answer=self.markers.gap)
        if self.header and is_thinking is None:
            if text.endswith(self.header):
                return ReplyStart(is_thinking=False)
            return ReplyStart(is_thinking=None, to_answer=self.header)
        # A template may use a different cue after a tool's message, and still put a space before the reply.
        spaced_start = ReplyStart(is_thinking, is_spaced=True)
        return spaced_start if spaced_start in self._starts.values() else ReplyStart(is_thinking)

    def _after_question(self, messages: list[Message], with_cue: bool, thinks: bool = False) -> str | None:
        """Render a dummy question and then `messages`. Return the text after the question, or None if that fails."""
        chat = [{"role": "user", "content": _QUESTION}, *messages]
        try:
            text = self._chat.apply(chat, {"enable_thinking": thinks}, reply=with_cue)
        except Exception:  # A template can raise anything. Real requests report such errors in their own rows.
            return None
        _, found, after = text.rpartition(_QUESTION)
        return after if found else None

    def _cue(self, thinks: bool) -> str | None:
        """Return the end of a prompt that asks for a reply."""
        return self._after_question([], with_cue=True, thinks=thinks)

    def _before_answer(self, messages: list[Message], thinks: bool) -> str | None:
        """Return what the template writes between the user's words and the dummy answer in `messages`."""
        text = self._after_question(messages, with_cue=False, thinks=thinks) or ""
        before, found, _ = text.partition(_ANSWER)
        return before if found else None

    def _find_markers(self, has_token: Callable[[str], bool]) -> Markers | None:
        """Return the thought markers, or None if the model has none. The most reliable method is tried first."""
        return (
            self._markers_before_answer()
            or self._markers_before_tool_call()
            or self._markers_named_in_source()
            or self._markers_of_empty_thought()
            or _markers_in_vocabulary(has_token)
        )

    def _markers_before_answer(self) -> Markers | None:
        """Find the markers by rendering a stored reply that has both a thought and an answer."""
        for field in _THOUGHT_FIELDS:
            text = self._before_answer([_reply(**{field: _THOUGHT})], thinks=True) or ""
            before, _, between = text.partition(_THOUGHT)
            if not between.strip():
                continue
            # The closing marker is the first tag after the thought, or else all the words up to the answer.
            match = re.fullmatch(rf"(\s*)({TAG}|.*\S)(.*)", between, re.DOTALL)
            assert match is not None
            before_closing, closing, gap = match.groups()
            opening = self._find_opening_marker(before, closing)
            return Markers(opening, closing, before_closing, gap) if opening else None
        return None

    def _markers_before_tool_call(self) -> Markers | None:
        """Find the markers by rendering a thought and a tool call. Gemma 4 and Kimi K2 render no other thoughts."""
        for field in _THOUGHT_FIELDS:
            message = _reply(content="", tool_calls=[_TOOL_CALL], **{field: _THOUGHT})
            text = self._after_question([message], with_cue=False, thinks=True) or ""
            before, _, after = text.partition(_THOUGHT)
            match = re.match(rf"(\s*)({TAG})(\s*)", after)  # A tag, and the white space on either side.
            if match is None:
                continue
            before_closing, closing, gap = match.groups()
            opening = self._find_opening_marker(before, closing)
            return Markers(opening, closing, before_closing, gap) if opening else None
        return None

    def _markers_named_in_source(self) -> Markers | None:
        """Return well-known markers, if the template's source mentions them."""
        for substring, markers in USUAL_MARKERS.items():
            if substring in self._chat.source:
                return markers
        return None

    def _markers_of_empty_thought(self) -> Markers | None:
        """Find the markers in the empty thought, like <think></think>, that a template adds to turn thinking off."""
        switched_on = self._cue(thinks=True)
        switched_off = self._cue(thinks=False)
        if switched_on is None or switched_off is None or not switched_off.startswith(switched_on):
            return None
        empty_thought = switched_off.removeprefix(switched_on)
        # This matches an opening tag with an optional word (as in <|channel>thought), a closing tag, and white space.
        match = re.fullmatch(rf"\s*((?:{TAG})\w*)\s*({TAG})(\s*)", empty_thought)
        if match is None:
            return None
        opening, closing, gap = match.groups()
        return Markers(opening, closing, gap=gap)

    def _find_opening_marker(self, before_thought: str, closing: str) -> str:
        """Return the opening marker, which either the model or the cue writes. Return "" if none is found.

        `before_thought` is the rendered text between the user's words and the thought of a stored reply.
        """
        cue = self._cue(thinks=True) or ""
        if before_thought.startswith(cue):
            written_by_model = before_thought.removeprefix(cue).strip()
            if written_by_model:
                return written_by_model

        # The cue opens the thought. It may do so with words that a stored reply lacks, such as Apriel's "Here are my
        # reasoning steps:".
        cue_opens_with_more = cue.startswith(before_thought) and closing not in cue.removeprefix(before_thought)
        opened = cue if cue_opens_with_more else before_thought
        # The marker is the part that a reply without a thought lacks. Failing that, it is the tag at the very end.
        without_thought = self._before_answer([_reply()], thinks=True)
        if without_thought:
            only_with_thought = _strip_common_prefix(opened, without_thought).strip()
            if only_with_thought:
                return only_with_thought
        last_tag = re.search(rf"({TAG})\s*$", opened)
        return last_tag[1] if last_tag else ""

    def _find_starts(self) -> dict[str, ReplyStart]:
        """Map the cues with thinking on and off to their ReplyStart. The longest is first, so that it matches first."""
        starts = {}
        for thinks in (True, False):
            cue = self._cue(thinks)
            if cue is None:
                continue
            is_thinking = is_open_after(self.markers, cue) if self.markers else False
            to_answer = self._text_to_answer(cue, is_thinking, thinks)
            # Strip the end of the user's turn from the cue, so that it also matches after a tool's message.
            end_of_user_turn = self._after_question([], with_cue=False, thinks=thinks) or ""
            start_of_reply = _strip_common_prefix(cue, end_of_user_turn) or cue
            starts[start_of_reply] = ReplyStart(
                is_thinking, to_answer=to_answer.removesuffix(" "), is_spaced=to_answer.endswith(" ")
            )
        return {cue: starts[cue] for cue in sorted(starts, key=len, reverse=True)}

    def _text_to_answer(self, cue: str, is_thinking: bool | None, thinks: bool) -> str:
        """Return the text between the cue and the answer's first word, for a reply that does no thinking."""
        before_answer = self._before_answer([_reply()], thinks) or ""
        after_cue = before_answer.removeprefix(cue) if before_answer.startswith(cue) else ""
        if self.markers is None:
            return after_cue
        if is_open_after(self.markers, cue + after_cue):
            return after_cue + self.markers.whole_closing
        if is_thinking is False and not before_answer.startswith(cue):
            # The cue contains an empty thought that a stored reply lacks. At most a header is still to come.
            header = _strip_common_prefix(before_answer, cue)
            return header if header.strip() and self.markers.closing not in header else ""
        # The reverse case: a stored reply starts with an empty thought that the cue lacks.
        adds_empty_thought = is_thinking is None and after_cue.lstrip().startswith(self.markers.opening)
        if adds_empty_thought and not self._expects_thought(after_cue):
            return ""
        return after_cue

    def _expects_thought(self, empty_thought: str) -> bool:
        """Return whether the model expects the empty thought that the template puts before a stored answer.

        Qwen3-Instruct-2507, which never thinks, does not. Its template can be recognised because it ignores
        `enable_thinking`, and adds the empty thought only to a chat's last reply.
        """
        has_switch = self._cue(thinks=True) != self._cue(thinks=False)
        before_earlier_answer = self._before_answer([_reply(), _follow_up()], thinks=False) or ""
        return has_switch or before_earlier_answer.endswith(empty_thought)

    def _find_header(self) -> str:
        """Return the header that the model writes when it could think but answers directly, or "" if it has none."""
        for start in self._starts.values():
            if self.markers is None or start.is_thinking is not None:
                continue
            candidate = start.to_answer.strip()
            if candidate and not candidate.startswith(self.markers.opening):
                return start.to_answer
        return ""

    def _find_ending(self, end_texts: Collection[str]) -> tuple[str, str]:
        """Return the text from an answer to the next end token twice: first including that token, then without it."""
        last_turn = self._after_question([_reply()], with_cue=False) or ""
        earlier_turn = self._after_question([_reply(), _follow_up()], with_cue=False) or ""
        _, _, after_last = last_turn.partition(_ANSWER)
        _, _, rest_of_chat = earlier_turn.partition(_ANSWER)
        after_earlier, _, _ = rest_of_chat.partition(_FOLLOW_UP)
        for after in (after_last, after_earlier):  # GLM ends a reply only with the start of the next turn.
            ends = [(after.index(end), end) for end in end_texts if end in after]
            if ends:
                end_index, end = min(ends)
                before_end = after[:end_index]
                return before_end + end, before_end
        # The template writes no end token.
        ending = after_last.rstrip() or after_earlier.rstrip() or "\n"
        return ending, ""


def _markers_in_vocabulary(has_token: Callable[[str], bool]) -> Markers | None:
    """Return well-known markers, if the tokenizer has a token for the closing one."""
    for closing in ("</think>", "[/THINK]"):
        if has_token(closing):
            return USUAL_MARKERS[closing]
    return None


def _reply(**fields: Any) -> Message:
    return {"role": "assistant", "content": _ANSWER} | fields


def _follow_up() -> Message:
    return {"role": "user", "content": _FOLLOW_UP}


def _strip_common_prefix(text: str, other: str) -> str:
    """Remove from `text` the prefix that it shares with `other`, without splitting a tag or a word."""
    pieces = _PIECE.findall(text)
    num_common = 0
    for piece, other_piece in zip(pieces, _PIECE.findall(other), strict=False):
        if piece != other_piece:
            break
        num_common += 1
    return "".join(pieces[num_common:])
