"""Tests that every setting in OPTIONS has a flag, a keyword in the Python API, validation and a help text."""

from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

import batchrun
from batchrun.cli.main import batchrun as command
from batchrun.core.settings.option import OPTIONS
from batchrun.jobs.command_line import arguments_for, job_from

TASK = Path(__file__).parents[2] / "examples" / "exam.yaml"
# Every setting that is not a Literal must accept at least one of these values.
CANDIDATE_VALUES = [True, 2, 0.5, "-a b", [1, 3], {"type": "null"}, "1/2", "cp1251", {"7": 1}, TASK]

for_every_setting = pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)


def valid_keywords(option):
    """Return keywords that give the setting a valid non-default value, along with any settings that it requires."""
    required = {"manifest": Path("m")}
    if option.needs:
        required |= valid_keywords(OPTIONS[option.needs])
    candidates = get_args(option.type) if get_origin(option.type) is Literal else CANDIDATE_VALUES
    for value in candidates:
        keywords = required | {option.name: value}
        if value != option.default and is_accepted(keywords):
            return keywords
    raise AssertionError(f"{option.name} takes none of the candidate values")


def is_accepted(keywords):
    try:
        job_from(keywords)
    except batchrun.Refusal:
        return False
    return True


@for_every_setting
def test_a_job_survives_a_round_trip_through_its_flags(option):
    job = job_from(valid_keywords(option))
    flags = command.make_context("batchrun", arguments_for(job)).params
    del flags["as_json"]  # --json only formats the summary, and is not a setting of the job.
    assert job_from(flags) == job


@for_every_setting
def test_the_flag_has_the_settings_help(option):
    (flag,) = [parameter for parameter in command.params if parameter.name == option.name]
    assert flag.help == option.help


@for_every_setting
def test_the_keyword_gives_the_same_job_as_the_flag(option, monkeypatch):
    def raise_with_job(job, signals):
        """Abort before anything runs, and pass the job to the test inside the exception."""
        raise InterruptedError(job)

    monkeypatch.delenv("BATCHRUN_MODEL", raising=False)
    monkeypatch.setattr("batchrun.jobs.run.run_job", raise_with_job)
    keywords = valid_keywords(option)
    with pytest.raises(InterruptedError) as caught:
        batchrun.run(**keywords)
    assert caught.value.args == (job_from(keywords),)


@for_every_setting
def test_a_value_of_the_wrong_type_gives_an_error_that_names_the_flag(option):
    keywords = valid_keywords(option) | {option.name: object()}
    with pytest.raises(batchrun.Refusal, match=option.flag):
        batchrun.run(**keywords)


@pytest.mark.parametrize(
    ("name", "value"), [("rotations", True), ("rotations", False), ("reason", False), ("ignore_eos", 0)]
)
def test_numbers_and_booleans_are_not_interchangeable(name, value):
    with pytest.raises(batchrun.Refusal, match=OPTIONS[name].flag):
        job_from({"manifest": "m", name: value})


def test_flags_override_a_preset():
    job = job_from({"manifest": "m", "preset": "anti-drift", "temperature": 0.2})
    assert job.defaults == {
        "guidance": 1.35,
        "repetition_penalty": 1.1,
        "no_repeat_ngram": 3,
        "min_p": 0.05,
        "max_tokens": 200,
        "temperature": 0.2,
    }
