"""Tests messages and progress lines on standard error."""

import re

from batchrun.jobs import console


def test_progress_is_printed_as_plain_lines_without_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(console, "LOG_SECONDS", 0)
    console.Progress(done=10, total=40).show(20)
    log = capsys.readouterr().err
    assert re.fullmatch(r"batchrun: 20 of 40 requests \(50%\), *[\d.]+ requests/s, 00:00 left\n", log)


def test_control_codes_in_a_message_are_escaped(capsys):
    console.say("a\x1b[2Jb\nc")
    assert capsys.readouterr().err == "batchrun: a\\x1b[2Jb\\nc\n"
