"""One prompt, or a chat in the terminal, with the answer written as it comes."""

import contextlib
import sys
from collections.abc import Iterator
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


class Display(NamedTuple):
    as_json: bool
    echo: bool
    special: bool


def ask(
    job: Job, prompt: str | None, document: Path | None, choices: list[str], display: Display, has_preset: bool
) -> bool:
    """Whether any answer was an error. With a document or choices, each turn is a question of its own."""
    about = ({"document_path": str(document)} if document else {}) | ({"choices": choices} if choices else {})
    if prompt is None and job.defaults.get("raw") and not about:
        raise Refusal("a chat needs the template; with --raw, give a PROMPT")
    if display.as_json and (display.echo or display.special):
        raise Refusal("--echo and --show-special have no effect on --json; `batchrun render` prints the prompt")
    session, history, has_failed = Session(job, console.say, keeps_documents=True), list[dict[str, str]](), False
    if has_preset:  # It sanitises, and a long text loses its start. A document's start is not to be lost.
        cropping = {} if document or job.engine.kv_stats else {"window": session.engine.renderer.max_length}
        session.job = replace(job, defaults={"sanitize_logits": True} | cropping | job.defaults)
    for text in _turns() if prompt is None else [sys.stdin.read() if prompt == "-" else prompt]:
        messages = [*history, {"role": "user", "content": text}]
        record = about | {"question": text} if about else {"messages": messages} if history else {"prompt": text}
        row = _answer(session, record, display)
        has_failed |= row["status"] != "ok"
        if row["status"] == "ok":
            history = [*messages, {"role": "assistant", "content": row["text"] or ""}]
    return has_failed


def _turns() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        console.say("type a message; Ctrl-D ends the chat")
    while True:
        print("> " * is_terminal, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\n")


def _answer(session: Session, record: dict[str, Any], display: Display) -> Row:
    shown, as_json, renderer = "", display.as_json, session.engine.renderer

    def show(text: str) -> None:
        nonlocal shown
        if text.startswith(shown):
            _write(text[len(shown) :])
            shown = text

    def with_special(token_ids: list[int]) -> str:
        return renderer.decode_after(token_ids, keep_special=True)

    def after_step() -> None:
        if not as_json and (generation := session.engine.written_so_far(0)):
            show(with_special(generation.token_ids).rstrip("\ufffd") if display.special else _settled(generation))

    (request,) = session.requests([record])
    request.origin = request.origin if as_json else ""  # There is only the one.
    if display.echo and isinstance(request.query, Query):
        with contextlib.suppress(RowError):  # Its row will say.
            _write(renderer.decode(render(renderer, request.query)[0].token_ids, keep_special=True))
    (row,) = session.answer([request], after_step)
    if as_json:
        print(msgspec.json.encode(row).decode(), flush=True)
    elif row["status"] != "ok":
        _write("\n" * bool(shown))
        console.say(f"error: {row['error']}")
    elif row["kind"] == "decision":
        ranked = sorted(zip(row["probabilities"], row["choices"], strict=True), key=lambda pair: -pair[0])
        _write("".join(f"{share:6.1%}  {choice}\n" for share, choice in ranked))
    else:
        samples = row["samples"] or [row]
        whole = "\n---\n".join(with_special(x["token_ids"]) if display.special else x["text"] for x in samples) + "\n"
        # The stored text may differ from what was streamed, as when a set has lost its repeated items.
        _write(whole.removeprefix(shown) if whole.startswith(shown) else f"\n{whole}")
        if row["sanitized_logits"]:
            console.say(f"{row['sanitized_logits']:,} logits were not finite, and were replaced")
        if row["finish_reason"] == "length":
            console.say(f"cut after {len(row['token_ids']):,} tokens, by --max-tokens or the maximum length")
    return row


def _settled(generation: Generation) -> str:
    """Without an ending that may yet turn out to be half a character, or the start of a stop string or a thought."""
    if generation.thought and not generation.thought.is_over:
        return ""
    text = (generation.text() or "").rstrip("\ufffd")
    starts = (
        len(stop[:size])
        for stop in generation.settings.stop
        for size in range(1, len(stop))
        if text.endswith(stop[:size])
    )
    return text[: len(text) - max(starts, default=0)]


def _write(text: str) -> None:
    """A model's control codes must not reach a terminal."""
    if sys.stdout.isatty():
        text = "".join(char if char in "\n\t" else console.printable(char) for char in text)
    print(text, end="", flush=True)
