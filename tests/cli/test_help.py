"""Tests the layout of `--help`, and that docs/reference/flags.md matches the flags that the commands declare."""

import re
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

from batchrun.cli.main import batchrun
from batchrun.core.settings.option import Heading

GENERATOR = Path(__file__).parents[2] / "scripts" / "flags_reference.py"


def help_of(*command):
    result = CliRunner().invoke(batchrun, [*command, "--help"], terminal_width=78)
    assert result.exit_code == 0
    return result.output


def section_titles(help_text):
    """Return the unindented lines that end in a colon, without the colon."""
    return re.findall(r"^(\w.*):$", help_text, re.MULTILINE)


def test_the_help_has_the_commands_and_then_every_heading():
    assert section_titles(help_of()) == ["Commands", *Heading]


def test_a_commands_help_has_only_the_headings_that_it_has_flags_for():
    assert section_titles(help_of("init")) == ["Options", "Input"]


def test_no_commands_summary_is_cut_short():
    _, _, after_title = help_of().partition("Commands:")
    commands_section, _, _ = after_title.partition("\n\n")
    assert "..." not in commands_section


@pytest.mark.parametrize("name", sorted(set(batchrun.commands) - {"lm-eval"}))  # Its flags are the harness's.
def test_a_commands_help_lists_each_of_its_flags_once(name):
    listed = re.findall(r"^  (--[\w-]+)", help_of(name), re.MULTILINE)  # Ignore flags mentioned inside help texts.
    declared = [parameter.opts[0] for parameter in batchrun.commands[name].params]
    assert sorted(listed) == sorted(flag for flag in declared if flag.startswith("--"))


def test_the_flags_reference_is_up_to_date():
    generator = runpy.run_path(str(GENERATOR))
    assert generator["PAGE"].read_text() == generator["page"](), "run .venv/bin/python scripts/flags_reference.py"
