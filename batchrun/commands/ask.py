"""One prompt, or a chat in the terminal, with the answer written as it comes."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from batchrun.errors import Refusal
from batchrun.io.schema import Row
from batchrun.jobs import console
from batchrun.jobs.job import Job
from batchrun.jobs.session import Session
from batchrun.runtime.sampling.generation import Generation


def ask(job: Job, prompt: str | None, document: Path | None, choices: list[str], as_json: bool) -> bool:
    """Whether any answer was an error. With a document or choices, each turn is a question of its own."""
    about = ({"document_path": str(document)} if document else {}) | ({"choices": choices} if choices else {})
    if prompt is None and job.defaults.get("raw") and not about:
        raise Refusal("a chat needs the template; with --raw, give a PROMPT")
    session, history, has_failed = Session(job, console.say), list[dict[str, str]](), False
    for text in _turns() if prompt is None else [sys.stdin.read() if prompt == "-" else prompt]:
        messages = [*history, {"role": "user", "content": text}]
        record = about | {"question": text} if about else {"messages": messages} if history else {"prompt": text}
        row = _answer(session, record, as_json)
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


def _answer(session: Session, record: dict[str, Any], as_json: bool) -> Row:
    shown = ""

    def show(text: str) -> None:
        nonlocal shown
        if text.startswith(shown):
            _write(text[len(shown) :])
            shown = text

    def after_step() -> None:
        if not as_json and (generation := session.engine.written_so_far(0)):
            show(_settled(generation))

    (request,) = session.requests([record])
    request.origin = request.origin if as_json else ""  # There is only the one.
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
        show("\n---\n".join(sample["text"] for sample in row["samples"] or [row]) + "\n")
        if row["finish_reason"] == "length":
            console.say("cut by --max-tokens")
    return row


def _settled(generation: Generation) -> str:
    """Without an ending that may yet turn out to be half a character, or the start of a stop string."""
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
