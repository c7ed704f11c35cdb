import io
import json

import pytest

import batchrun
from batchrun.cli import chat as ask
from batchrun.jobs.command_line import job_from
from batchrun.jobs.job import Job
from tests.support.command import run_command
from tests.support.models import prose

PLAIN = ask.Display(False, False, False)


@pytest.mark.slow
def test_a_chat_remembers_its_turns(tiny_model):
    engine, messages, replies = batchrun.Engine(tiny_model, precision="fp32"), [], ""
    for text in ("the rent", "a river"):
        messages.append({"role": "user", "content": text})
        (row,) = engine.run([{"messages": messages}], preset="anti-drift", max_tokens=6)
        messages.append({"role": "assistant", "content": row["text"]})
        replies += row["text"] + "\n"
    flags = "--model", tiny_model, "--precision", "fp32", "--preset", "anti-drift", "--max-tokens", 6
    assert run_command("ask", *flags, input="the rent\n\na river\n").stdout == replies.replace("\r", "\n")


def test_an_answer_streams_without_showing_its_stop_string(tiny_model, monkeypatch):
    pieces = []
    monkeypatch.setattr(ask, "_write", pieces.append)
    monkeypatch.setattr("sys.stdin", io.StringIO("the"))
    job = job_from({"model": str(tiny_model), "regex": "[a-z]{30}", "precision": "fp32"}, Job(()))
    assert not ask.ask(job, "-", None, [], PLAIN, False) and len(list(filter(None, pieces))) > 5

    whole = batchrun.Engine(tiny_model, precision="fp32").run([{"prompt": "a"}], max_tokens=30)[0]["text"]
    stop = next(whole[at : at + 7] for at in range(9, len(whole)) if "\ufffd" not in whole[at : at + 7])
    pieces.clear()
    ask.ask(
        job_from({"model": str(tiny_model), "stop": stop, "precision": "fp32"}, Job(())), "a", None, [], PLAIN, False
    )
    assert "".join(pieces) == whole[: whole.index(stop)] + "\n"


def test_a_decision_lists_its_options_and_an_error_is_reported(tiny_model, capsys):
    job = job_from({"model": str(tiny_model)}, Job(()))
    assert not ask.ask(job, "the", None, ["yes", "no"], PLAIN, False)
    assert sorted(line.split()[1] for line in capsys.readouterr().out.splitlines()) == ["no", "yes"]
    assert ask.ask(job, "the", None, ["yes"], PLAIN, False) and "at least two options" in capsys.readouterr().err


def test_a_presets_values_yield_to_flags():
    defaults = job_from({"preset": "anti-drift", "temperature": 0.2}, Job(())).defaults
    expected = {"guidance": 1.35, "repetition_penalty": 1.1, "no_repeat_ngram": 3, "min_p": 0.05, "max_tokens": 200}
    assert defaults == expected | {"temperature": 0.2}


def test_the_prompt_and_special_tokens_can_be_shown(tiny_model):
    flags = "--model", tiny_model, "--logit-bias", '{"2": 100}'
    assert run_command("ask", "the rent", *flags).stdout == "\n"
    shown = run_command("ask", "the rent", "--echo", "--show-special", *flags).stdout
    assert shown == "<|im_start|>user\nthe rent<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n"


def test_a_preset_sanitises_and_keeps_the_end_of_a_long_prompt(tiny_model):
    flags = prose(0, 60), "--model", tiny_model, "--max-length", 30, "--max-tokens", 4, "--json"
    assert json.loads(run_command("ask", *flags, status=3).stdout)["error_code"] == "too_long"
    row = json.loads(run_command("ask", *flags, "--preset", "plain").stdout)
    assert (row["prompt_tokens"], row["sanitized_logits"]) == (30, 0)
