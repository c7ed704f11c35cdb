"""Writes a query out as the text of a prompt, with the prompt format and the model's chat template.

The renderer calls it, and tokenises the result.

User data that looks like a control token, such as <|im_end|>, is "hidden": it is replaced by a stand-in, so that the
model will later read it as plain text (see `control_tokens.py`).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchrun.core.errors import ErrorCode, RowError, one_line
from batchrun.core.requests import Query
from batchrun.runtime.prompt_format import Escape, PromptFormat, fill
from batchrun.runtime.prompts.cells import escape_cells_and_insert_images
from batchrun.runtime.prompts.chat import INSTRUCTING_ROLES, Message
from batchrun.runtime.prompts.tokenizer_files import LoadedTokenizer

Example = tuple[Query, str, Sequence[str]]  # A few-shot example: its query, its reply, and its options A, B, C.


class Exchange(NamedTuple):
    """A few-shot example as text."""

    user_turn: str
    reply: str


class Conversation(NamedTuple):
    """The parts of a prompt, before they are joined into one text."""

    query: Query  # The query, with control tokens hidden in the parts that came from the user's table.
    is_raw: bool  # Whether the prompt is plain text, without the chat template.
    system: str | None
    examples: list[Exchange]
    content: str  # The user's last turn. If the query has messages, it is appended to the last of them.

    @property
    def begun_reply(self) -> str:
        """The partial reply in the query's last message, if `continue_final_message` is set. Otherwise it is empty."""
        if self.query.messages and self.query.settings.continue_final_message:
            return self.query.messages[-1]["content"]
        return ""


class Wording:
    """Makes the text of prompts for one model."""

    def __init__(self, prompt_format: PromptFormat, loaded: LoadedTokenizer, hide: Escape) -> None:
        self._format = prompt_format
        self._chat = loaded.chat
        self._default_system = loaded.system
        self._hide = hide

    def conversation(
        self, query: Query, lettered: Sequence[str], fixed: PromptFormat | None, examples: Sequence[Example]
    ) -> Conversation:
        """Return the parts of a query's prompt.

        `lettered` are the options to list as A, B, C. `fixed` replaces the job's prompt format. With it, the prompt
        always uses the chat template and has no system message.
        """
        prompt_format = fixed or self._format
        needs_chat = query.messages is not None or fixed is not None
        is_raw = not needs_chat and (query.settings.raw or self._chat is None)
        # Hide control tokens in the text from the user's table (`data_spans`), and insert a chat's image placeholders.
        if query.data_spans or (query.messages and query.images):
            query = escape_cells_and_insert_images(query, self._hide, prompt_format.image)

        exchanges = []
        previous = None
        for example, reply, example_options in examples:
            example = self._as_example(example, query)
            user_turn = self._user_turn(self._format, example, example_options, is_raw, previous)
            exchanges.append(Exchange(user_turn, self._hide(reply)))
            previous = example

        content = self._user_turn(prompt_format, query, lettered, is_raw, previous)
        system = None if fixed else self._system_message(query, is_raw)
        return Conversation(query, is_raw, system, exchanges, content)

    def text(self, conversation: Conversation) -> str:
        """Return the whole text, up to where the model's reply starts. Raises RowError if the template refuses it."""
        if conversation.is_raw:
            return self._raw_text(conversation)
        return self._chat_text(conversation)

    def _as_example(self, example: Query, query: Query) -> Query:
        """Give a few-shot example the settings of the real query, except that it is not asked to reason first."""
        settings: Any = query.settings  # Type checkers cannot see that Settings is a Struct.
        example = replace(example, settings=replace(settings, reason=0))
        return escape_cells_and_insert_images(example, self._hide) if example.data_spans else example

    def _user_turn(
        self, prompt_format: PromptFormat, query: Query, lettered: Sequence[str], is_raw: bool, previous: Query | None
    ) -> str:
        """Join the query's own prompt, if any, with its document, question and options.

        `previous` is the few-shot example in the turn before. Option names that it has listed are not repeated.
        """
        return (query.prompt or "") + prompt_format.content(query, lettered, is_raw, self._hide, previous)

    def _system_message(self, query: Query, is_raw: bool) -> str | None:
        """Return the system message to add: the request's, or else the prompt format's, or else the model's."""
        if query.settings.system is not None:
            return query.settings.system
        if query.messages and query.messages[0]["role"] in INSTRUCTING_ROLES:
            return None  # The chat already starts with a system or developer message.
        if self._format.system is not None or is_raw:
            return self._format.system  # A raw prompt never gets the model's default.
        return self._default_system

    def _raw_text(self, conversation: Conversation) -> str:
        if conversation.query.settings.chat_template_kwargs:
            raise RowError(ErrorCode.BAD_FIELD, "chat_template_kwargs", "no chat template is in use; remove the field")
        pieces = []
        if conversation.system:
            pieces.append(fill(self._format.raw_system, system=conversation.system))
        for user_turn, reply in conversation.examples:
            space = "" if user_turn[-1].isspace() else " "
            pieces.append(f"{user_turn}{space}{reply}\n\n")
        pieces.append(conversation.content)
        return "".join(pieces)

    def _chat_text(self, conversation: Conversation) -> str:
        query = conversation.query
        if self._chat is None:
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, "the model has no chat template; use 'prompt'")
        messages = _messages_of(conversation)
        variables = query.settings.chat_template_kwargs or {}
        if query.settings.thinking_budget is not None:
            variables = {"enable_thinking": True} | variables
        continues = query.settings.continue_final_message
        try:
            messages = self._chat.with_known_roles(messages)
            text = self._chat.apply(messages, variables | {"continue_final_message": continues}, reply=not continues)
            left_out = self._chat.left_out(messages, variables)  # This names any part that the template silently drops.
        except Exception as error:  # A template can raise anything.
            problem = f"the model's chat template refused it ({one_line(error)}); change the messages or 'system'"
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, problem) from error
        if left_out:
            problem = f"the model's chat template leaves out {left_out}; put that into another message, or remove it"
            raise RowError(ErrorCode.TEMPLATE_FAILED, query.input_field, problem)
        return text


def _messages_of(conversation: Conversation) -> list[Message]:
    """Return the chat's messages. The few-shot examples are inserted just before the last message."""
    *earlier, last = conversation.query.messages or [{"role": "user", "content": ""}]
    messages: list[Message] = []
    if conversation.system is not None:
        messages.append({"role": "system", "content": conversation.system})
    messages += earlier
    for user_turn, reply in conversation.examples:
        messages.append({"role": "user", "content": user_turn})
        messages.append({"role": "assistant", "content": reply})
    messages.append(last | {"content": last["content"] + conversation.content})
    return messages
