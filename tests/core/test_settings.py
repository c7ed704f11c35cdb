"""Every setting of the table has its flag, its keyword in the API, its check and its help."""

from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

import batchrun
from batchrun.cli.main import batchrun as command
from batchrun.core.settings.option import OPTIONS
from batchrun.jobs.command_line import arguments_for, job_from

TASK = Path(__file__).parents[2] / "examples" / "exam.yaml"
CANDIDATE_VALUES = [True, 2, 0.5, "-a b", [1, 3], {"type": "null"}, "1/2", "cp1251", {"7": 1}, TASK]

for_every_setting = pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)


def valid_keywords(option):
    """Return keywords that give the setting a value other than its default, with whatever else it needs."""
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
def test_a_jobs_flags_give_the_same_job_again(option):
    job = job_from(valid_keywords(option))
    flags = command.make_context("batchrun", arguments_for(job)).params
    del flags["as_json"]
    assert job_from(flags) == job


@for_every_setting
def test_the_flag_has_the_settings_help(option):
    (flag,) = [parameter for parameter in command.params if parameter.name == option.name]
    assert flag.help == option.help


@for_every_setting
def test_the_keyword_gives_the_same_job_as_the_flag(option, monkeypatch):
    def hand_back_the_job(job, signals):
        raise InterruptedError(job)

    monkeypatch.delenv("BATCHRUN_MODEL", raising=False)
    monkeypatch.setattr("batchrun.jobs.run.run_job", hand_back_the_job)
    keywords = valid_keywords(option)
    with pytest.raises(InterruptedError) as caught:
        batchrun.run(**keywords)
    assert caught.value.args == (job_from(keywords),)


@for_every_setting
def test_a_value_of_the_wrong_type_is_refused_by_the_flags_name(option):
    keywords = valid_keywords(option) | {option.name: object()}
    with pytest.raises(batchrun.Refusal, match=option.flag):
        batchrun.run(**keywords)


@pytest.mark.parametrize(
    ("name", "value"), [("rotations", True), ("rotations", False), ("reason", False), ("ignore_eos", 0)]
)
def test_numbers_and_truth_values_do_not_stand_for_each_other(name, value):
    with pytest.raises(batchrun.Refusal, match=OPTIONS[name].flag):
        job_from({"manifest": "m", name: value})


def test_a_presets_values_yield_to_flags():
    job = job_from({"manifest": "m", "preset": "anti-drift", "temperature": 0.2})
    assert job.defaults == {
        "guidance": 1.35,
        "repetition_penalty": 1.1,
        "no_repeat_ngram": 3,
        "min_p": 0.05,
        "max_tokens": 200,
        "temperature": 0.2,
    }
