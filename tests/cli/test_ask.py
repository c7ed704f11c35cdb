"""Tests `batchrun ask`: chats, streaming, decisions (multiple-choice questions) and the display flags."""

import io
import json

import pytest

import batchrun
from batchrun.cli import chat
from batchrun.jobs.command_line import job_from
from batchrun.jobs.job import Job
from tests.support.command import run_command
from tests.support.models import prose

END_AT_ONCE = ["--logit-bias", '{"2": 100}']  # This forces token 2, <|im_end|>, which ends the reply.
TOO_LONG = [prose(seed=0, words=60), "--max-length", 30, "--max-tokens", 4, "--json"]


def ask(model, prompt, choices=(), **settings):
    """Run `ask` without starting a subprocess, and return whether the answer was an error."""
    job = job_from({"model": str(model), **settings}, Job(()))
    return chat.converse(job, prompt, choices=choices, display=chat.Display())


@pytest.fixture
def written(monkeypatch):
    """Capture the chunks of text that `ask` prints, one list item per write."""
    pieces = []
    monkeypatch.setattr(chat, "_write", pieces.append)
    return pieces


@pytest.mark.slow
def test_a_chat_remembers_its_turns(tiny_model):
    engine = batchrun.Engine(tiny_model, precision="fp32")
    messages = []
    replies = ""
    for text in ("the rent", "a river"):
        messages.append({"role": "user", "content": text})
        (row,) = engine.run([{"messages": messages}], preset="anti-drift", max_tokens=6)
        messages.append({"role": "assistant", "content": row["text"]})
        replies += row["text"] + "\n"
    flags = ["--model", tiny_model, "--precision", "fp32", "--preset", "anti-drift", "--max-tokens", 6]
    assert run_command("ask", *flags, input="the rent\n\na river\n").stdout == replies.replace("\r", "\n")


def test_the_answer_to_standard_input_comes_in_many_pieces(tiny_model, written, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("the"))
    has_errors = ask(tiny_model, "-", regex="[a-z]{30}", precision="fp32")
    assert not has_errors
    assert len([piece for piece in written if piece]) > 5


def test_a_stop_string_is_never_streamed(tiny_model, written):
    (row,) = batchrun.Engine(tiny_model, precision="fp32").run([{"prompt": "a"}], max_tokens=30)
    text = row["text"]
    # Use seven characters from inside the answer as the stop string. Avoid U+FFFD, which replaces invalid UTF-8.
    excerpts = (text[start : start + 7] for start in range(9, len(text)))
    stop = next(excerpt for excerpt in excerpts if "\ufffd" not in excerpt)
    ask(tiny_model, "a", stop=stop, precision="fp32")
    assert "".join(written) == text[: text.index(stop)] + "\n"


def test_a_decision_lists_its_options(tiny_model, capsys):
    has_errors = ask(tiny_model, "the", choices=["yes", "no"])
    assert not has_errors
    listed_options = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert sorted(listed_options) == ["no", "yes"]


def test_an_error_is_reported(tiny_model, capsys):
    has_errors = ask(tiny_model, "the", choices=["yes"])
    assert has_errors
    assert "at least two options" in capsys.readouterr().err


def test_special_tokens_are_hidden_by_default(tiny_model):
    assert run_command("ask", "the rent", "--model", tiny_model, *END_AT_ONCE).stdout == "\n"


def test_the_prompt_and_special_tokens_can_be_shown(tiny_model):
    printed = run_command("ask", "the rent", "--echo", "--show-special", "--model", tiny_model, *END_AT_ONCE).stdout
    assert printed == "<|im_start|>user\nthe rent<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"


def test_a_long_prompt_is_an_error(tiny_model):
    row = json.loads(run_command("ask", *TOO_LONG, "--model", tiny_model, status=3).stdout)
    assert row["error_code"] == "too_long"


def test_a_preset_sanitises_and_keeps_the_end_of_a_long_prompt(tiny_model):
    row = json.loads(run_command("ask", *TOO_LONG, "--model", tiny_model, "--preset", "plain").stdout)
    assert row["prompt_tokens"] == 30
    assert row["sanitized_logits"] == 0  # A count, rather than None, shows that sanitising was switched on.
