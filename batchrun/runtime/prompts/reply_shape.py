"""What a chat template puts around a reply, found by rendering a dummy reply with and without a dummy thought."""

import re
from collections.abc import Callable, Collection
from itertools import takewhile
from typing import Any, NamedTuple

from batchrun.runtime.prompts.chat import ChatTemplate
from batchrun.runtime.prompts.thinking import USUAL_MARKERS, Markers, is_open_after

_QUESTION = "Questionofbatchrun"
_ANSWER = "Answerofbatchrun"
_THOUGHT = "Thoughtofbatchrun"
_FOLLOW_UP = "Followupofbatchrun"
_THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
_TOOL_CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {}}}

TAG = r"<[^<>\s]+>|\[[^\[\]\n]+\]"
_PIECE = re.compile(rf"{TAG}|\w+|.", re.DOTALL)  # Texts are compared by these, so that no marker is cut in two.


class ReplyStart(NamedTuple):
    """Where a prompt leaves off, and the way from there to the answer's first word."""

    is_thinking: bool | None = False  # Whether it ends within a thought. None if the model may open one.
    to_answer: str = ""
    is_spaced: bool = False  # Whether a space follows that, as in the templates of Llama 2 and Mistral.


class ReplyShape:
    def __init__(self, chat: ChatTemplate, has_token: Callable[[str], bool], end_texts: Collection[str]) -> None:
        """`end_texts` are those of the tokens that end a reply."""
        self._chat = chat
        self.markers = self._find_markers(has_token)
        self._starts = self._find_starts()
        self.header = self._find_header()
        self.ending, self.before_end = self._find_ending(end_texts)

    @property
    def separators(self) -> str:
        """Return the text that the template writes between and after the messages of a short chat."""
        turns = self._after_question([_reply(), _follow_up()], with_cue=True) or ""
        texts = [turns, *self._starts, self.ending, *(self.markers or ())]
        return "\n".join(texts)

    def start_after(self, text: str, begun: str = "") -> ReplyStart:
        """Return where a rendered chat leaves off. `begun` is the part of the reply that the chat already holds."""
        is_thinking = is_open_after(self.markers, text, begun) if self.markers else False
        if begun:
            return ReplyStart(is_thinking)
        for cue, start in self._starts.items():
            if start.is_thinking is is_thinking and text.endswith(cue):
                return start
        if self.markers and is_thinking:
            return ReplyStart(True, self.markers.whole_closing)
        if self.markers and self.markers.gap.strip() and text.endswith(self.markers.closing):
            return ReplyStart(False, self.markers.gap)
        if self.header and is_thinking is None:
            return ReplyStart(False) if text.endswith(self.header) else ReplyStart(None, self.header)
        # A template may end a tool's message otherwise than the user's, and still space its replies.
        is_spaced = any(start == ReplyStart(is_thinking, "", True) for start in self._starts.values())
        return ReplyStart(is_thinking, "", is_spaced)

    def _after_question(self, messages: list[dict[str, Any]], with_cue: bool, thinks: bool = False) -> str | None:
        """Return what the template writes after the user's words, or None if it refuses such a chat."""
        chat = [{"role": "user", "content": _QUESTION}, *messages]
        try:
            text = self._chat.apply(chat, {"enable_thinking": thinks}, reply=with_cue)
        except Exception:  # A template can raise anything. Each request that it refuses will report that.
            return None
        return text.rpartition(_QUESTION)[2] if _QUESTION in text else None

    def _cue(self, thinks: bool) -> str | None:
        """Return the end of a prompt that asks for a reply."""
        return self._after_question([], with_cue=True, thinks=thinks)

    def _before_answer(self, messages: list[dict[str, Any]], thinks: bool) -> str | None:
        text = self._after_question(messages, with_cue=False, thinks=thinks) or ""
        return text.partition(_ANSWER)[0] if _ANSWER in text else None

    def _find_markers(self, has_token: Callable[[str], bool]) -> Markers | None:
        named = (markers for sign, markers in USUAL_MARKERS.items() if sign in self._chat.source)
        in_vocabulary = (USUAL_MARKERS[sign] for sign in ("</think>", "[/THINK]") if has_token(sign))
        return (
            self._markers_before_answer()
            or self._markers_before_tool_call()
            or next(named, None)
            or self._markers_of_empty_thought()
            or next(in_vocabulary, None)
        )

    def _markers_before_answer(self) -> Markers | None:
        for field in _THOUGHT_FIELDS:
            text = self._before_answer([_reply(**{field: _THOUGHT})], thinks=True) or ""
            before, _, between = text.partition(_THOUGHT)
            if not between.strip():
                continue
            found = re.fullmatch(rf"(\s*)({TAG}|.*\S)(.*)", between, re.DOTALL)
            assert found is not None
            before_closing, closing, gap = found.groups()
            opening = self._opening_in(before, closing)
            return Markers(opening, closing, before_closing, gap) if opening else None
        return None

    def _markers_before_tool_call(self) -> Markers | None:
        """Gemma 4 and Kimi K2 write a thought back only where a tool call follows it."""
        for field in _THOUGHT_FIELDS:
            message = _reply(content="", tool_calls=[_TOOL_CALL], **{field: _THOUGHT})
            text = self._after_question([message], with_cue=False, thinks=True) or ""
            before, _, after = text.partition(_THOUGHT)
            found = re.match(rf"(\s*)({TAG})(\s*)", after)
            if found is None:
                continue
            before_closing, closing, gap = found.groups()
            opening = self._opening_in(before, closing)
            return Markers(opening, closing, before_closing, gap) if opening else None
        return None

    def _markers_of_empty_thought(self) -> Markers | None:
        """A template may switch thinking off by writing an empty thought."""
        free, switched_off = self._cue(thinks=True), self._cue(thinks=False)
        if free is None or switched_off is None or not switched_off.startswith(free):
            return None
        found = re.fullmatch(rf"\s*((?:{TAG})\w*)\s*({TAG})(\s*)", switched_off.removeprefix(free))
        return Markers(found[1], found[2], gap=found[3]) if found else None

    def _opening_in(self, before_thought: str, closing: str) -> str:
        """Return the marker that opens a thought, whether the model writes it or the prompt does."""
        cue = self._cue(thinks=True) or ""
        if before_thought.startswith(cue) and before_thought.removeprefix(cue).strip():
            return before_thought.removeprefix(cue).strip()
        opens_with_more = cue.startswith(before_thought) and closing not in cue.removeprefix(before_thought)
        opened = cue if opens_with_more else before_thought
        without_thought = self._before_answer([_reply()], thinks=True)
        own_part = _past_common_start(opened, without_thought).strip() if without_thought else ""
        last_tag = re.search(rf"({TAG})\s*$", opened)
        return own_part or (last_tag[1] if last_tag else "")

    def _find_starts(self) -> dict[str, ReplyStart]:
        """Return the start of a reply for each way in which a prompt ends, the longest first."""
        starts = {}
        for thinks in (True, False):
            cue = self._cue(thinks)
            if cue is None:
                continue
            is_thinking = is_open_after(self.markers, cue) if self.markers else False
            to_answer = self._way_to_answer(cue, is_thinking, thinks)
            # Without the end of the user's turn, it also ends a chat whose last message is a tool's.
            own_part = _past_common_start(cue, self._after_question([], with_cue=False, thinks=thinks) or "")
            starts[own_part or cue] = ReplyStart(is_thinking, to_answer.removesuffix(" "), to_answer.endswith(" "))
        return {cue: starts[cue] for cue in sorted(starts, key=len, reverse=True)}

    def _way_to_answer(self, cue: str, is_thinking: bool | None, thinks: bool) -> str:
        before_answer = self._before_answer([_reply()], thinks) or ""
        way = before_answer.removeprefix(cue) if before_answer.startswith(cue) else ""
        if self.markers is None:
            return way
        if is_open_after(self.markers, cue + way):
            return way + self.markers.whole_closing
        if is_thinking is False and not before_answer.startswith(cue):
            # The prompt holds an empty thought that a written reply lacks. Only a header is still to come.
            header = _past_common_start(before_answer, cue)
            return header if header.strip() and self.markers.closing not in header else ""
        if is_thinking is None and way.lstrip().startswith(self.markers.opening) and not self._expects_thought(way):
            return ""
        return way

    def _expects_thought(self, empty_thought: str) -> bool:
        """Return False for a template like that of Qwen3-Instruct-2507, whose model never thinks.

        It has no switch for thinking, and writes an empty thought into a chat's last reply alone.
        """
        has_switch = self._cue(thinks=True) != self._cue(thinks=False)
        before_earlier_answer = self._before_answer([_reply(), _follow_up()], thinks=False) or ""
        return has_switch or before_earlier_answer.endswith(empty_thought)

    def _find_header(self) -> str:
        """Return what a model that may think writes before its answer when it does not."""
        for start in self._starts.values():
            way = start.to_answer.strip()
            if self.markers and start.is_thinking is None and way and not way.startswith(self.markers.opening):
                return start.to_answer
        return ""

    def _find_ending(self, end_texts: Collection[str]) -> tuple[str, str]:
        """Return the text that follows an answer as far as its end token, with that token and without it."""
        last_turn = self._after_question([_reply()], with_cue=False) or ""
        earlier_turn = self._after_question([_reply(), _follow_up()], with_cue=False) or ""
        after_last = last_turn.partition(_ANSWER)[2]
        after_earlier = earlier_turn.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
        for after in (after_last, after_earlier):  # GLM ends a reply only with the start of the next turn.
            ends = [(after.index(end), end) for end in end_texts if end in after]
            if ends:
                place, end = min(ends)
                return after[:place] + end, after[:place]
        return after_last.rstrip() or after_earlier.rstrip() or "\n", ""


def _reply(**fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": _ANSWER} | fields


def _follow_up() -> dict[str, Any]:
    return {"role": "user", "content": _FOLLOW_UP}


def _past_common_start(text: str, other: str) -> str:
    """Return the rest of `text`, from the first piece in which it differs from `other`."""
    pieces = _PIECE.findall(text)
    pairs = zip(pieces, _PIECE.findall(other), strict=False)
    num_common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return "".join(pieces[num_common:])
