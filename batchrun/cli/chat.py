"""Implements `batchrun ask`: answers one prompt or chats in the terminal, streaming each answer as it is generated."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Query
from batchrun.io.schema import Row
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.session import Session
from batchrun.runtime.kinds import render
from batchrun.runtime.sampling.generation import Generation

_INCOMPLETE_CHARACTER = "\ufffd"  # The decoded form of a multi-byte character that is only partly generated.


class Display(NamedTuple):
    """The values of --json, --echo and --show-special, which control how answers are printed."""

    as_json: bool = False
    echo: bool = False
    show_special: bool = False


def converse(
    job: Job,
    prompt: str | None,
    *,
    display: Display,
    document: Path | None = None,
    choices: Sequence[str] = (),
    has_preset: bool = False,
) -> bool:
    """Answer `prompt`, or each line of standard input if it is None. Return whether any answer was an error.

    With a document or choices, each turn is an independent question. Otherwise the turns form one chat.
    `has_preset` says whether --preset, a named set of sampling settings, was given.
    """
    question_fields: dict[str, Any] = {}
    if document:
        question_fields["document_path"] = str(document)
    if choices:
        question_fields["choices"] = list(choices)
    is_chat = prompt is None and not question_fields
    if is_chat and job.defaults.get("raw"):
        raise Refusal("a chat needs the template; with --raw, give a PROMPT")
    if display.as_json and (display.echo or display.show_special):
        raise Refusal("--echo and --show-special have no effect on --json; `batchrun render` prints the prompt")

    session = Session(job, console.say, keeps_documents=True)
    if has_preset:
        session.job = _with_preset_defaults(job, session.engine.renderer.max_length, has_document=bool(document))

    history: list[dict[str, str]] = []
    has_errors = False
    for text in _turns(prompt):
        messages = [*history, {"role": "user", "content": text}]
        if question_fields:
            record = question_fields | {"question": text}
        elif history:
            record = {"messages": messages}
        else:
            record = {"prompt": text}
        row = _Reply(session, display).answer(record)
        if row["status"] == "ok":
            history = [*messages, {"role": "assistant", "content": row["text"] or ""}]
        else:
            has_errors = True
    return has_errors


def _with_preset_defaults(job: Job, max_length: int, has_document: bool) -> Job:
    """Add the two defaults that --preset implies in `ask`.

    NaN and infinite logits are replaced, and the model sees a sliding window of the last `max_length` tokens.
    """
    defaults: dict[str, Any] = {"sanitize_logits": True}
    # A window could drop the start of a document, and cannot be combined with KV cache pruning (--kv-stats).
    if not has_document and not job.engine.kv_stats:
        defaults["window"] = max_length
    return replace(job, defaults=defaults | job.defaults)


def _turns(prompt: str | None) -> Iterable[str]:
    """Return the user's messages: the prompt, all of standard input for "-", or its lines for no prompt."""
    if prompt is None:
        return _typed_lines()
    if prompt == "-":
        return [sys.stdin.read()]
    return [prompt]


def _typed_lines() -> Iterator[str]:
    """Yield each non-blank line of standard input. In a terminal, show a "> " prompt before each one."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        console.say("type a message; Ctrl-D ends the chat")
    while True:
        if is_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.rstrip("\n")


class _Reply:
    """Prints the answer to one record, and keeps track of how much of it has been streamed."""

    def __init__(self, session: Session, display: Display) -> None:
        self._session = session
        self._renderer = session.engine.renderer
        self._display = display
        self._streamed = ""

    def answer(self, record: dict[str, Any]) -> Row:
        """Run the record, print its answer, and return its row."""
        (request,) = self._session.requests([record])
        if not self._display.as_json:
            request.origin = ""  # Leave the request's position out of error messages, since there is only one.
        if self._display.echo and isinstance(request.query, Query):
            self._print_prompt(request.query)
        (row,) = self._session.answer([request], self._stream)
        if self._display.as_json:
            print(msgspec.json.encode(row).decode(), flush=True)
        elif row["status"] != "ok":
            self._print_error(row)
        elif row["kind"] == "decision":  # A multiple-choice question.
            _print_decision(row)
        else:
            self._finish_generation(row)
        return row

    def _print_prompt(self, query: Query) -> None:
        with contextlib.suppress(RowError):  # The same error is reported when the request runs.
            prompt = render(self._renderer, query)[0]
            _write(self._renderer.decode(prompt.token_ids, keep_special=True))

    def _stream(self) -> None:
        """Print the text that the engine's latest step has added."""
        if self._display.as_json:
            return
        generation = self._session.engine.written_so_far(0)  # The only request has the id 0.
        if not generation:
            return
        if self._display.show_special:
            text = self._with_special_tokens(generation.token_ids).rstrip(_INCOMPLETE_CHARACTER)
        else:
            text = _settled_text(generation)
        if text.startswith(self._streamed):
            _write(text.removeprefix(self._streamed))
            self._streamed = text

    def _print_error(self, row: Row) -> None:
        if self._streamed:
            _write("\n")
        console.say(f"error: {row['error']}")

    def _finish_generation(self, row: Row) -> None:
        """Print what has not been streamed, including any further samples, and then any warnings."""
        samples = row["samples"] or [row]
        if self._display.show_special:
            texts = [self._with_special_tokens(sample["token_ids"]) for sample in samples]
        else:
            texts = [sample["text"] for sample in samples]
        whole = "\n---\n".join(texts) + "\n"
        if whole.startswith(self._streamed):
            _write(whole.removeprefix(self._streamed))
        else:
            # The final text can differ from what was streamed, for example if duplicates were removed from a JSON
            # array with `uniqueItems`. Print it again in full.
            _write(f"\n{whole}")
        if row["sanitized_logits"]:
            console.say(f"{row['sanitized_logits']:,} logits were not finite, and were replaced")
        if row["finish_reason"] == "length":
            console.say(f"cut after {len(row['token_ids']):,} tokens, by --max-tokens or the maximum length")

    def _with_special_tokens(self, token_ids: list[int]) -> str:
        return self._renderer.decode_after(token_ids, keep_special=True)


def _print_decision(row: Row) -> None:
    """Print each option with its probability, the likeliest first."""
    probabilities_and_choices = zip(row["probabilities"], row["choices"], strict=True)
    ranked = sorted(probabilities_and_choices, key=lambda pair: -pair[0])
    _write("".join(f"{probability:6.1%}  {choice}\n" for probability, choice in ranked))


def _settled_text(generation: Generation) -> str:
    """Return the part of the generated text that is safe to print, because later tokens cannot change it.

    That excludes unfinished reasoning, a partly generated character, and a suffix that may begin a stop string.
    """
    if generation.thought and not generation.thought.is_over:
        return ""
    text = (generation.text() or "").rstrip(_INCOMPLETE_CHARACTER)
    num_held_back = 0
    for stop in generation.settings.stop:
        for length in range(1, len(stop)):
            if text.endswith(stop[:length]):
                num_held_back = max(num_held_back, length)
    return text[: len(text) - num_held_back]


def _write(text: str) -> None:
    """Print generated text. In a terminal, escape control characters so that the terminal does not act on them."""
    if sys.stdout.isatty():
        text = "".join(char if char in "\n\t" else console.printable(char) for char in text)
    print(text, end="", flush=True)
