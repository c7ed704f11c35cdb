"""Every entry of the table has its flag, API argument, check and help."""

from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

import batchrun
from batchrun.cli.main import batchrun as command
from batchrun.core.settings.option import OPTIONS
from batchrun.jobs.command_line import arguments_for, job_from

TASK = Path(__file__).parents[2] / "examples" / "exam.yaml"
SAMPLES = [True, 2, 0.5, "-a b", [1, 3], {"type": "null"}, "1/2", "cp1251", {"7": 1}, TASK]


def sample(option):
    """A value that it takes, and that is not its default."""
    for value in get_args(option.type) if get_origin(option.type) is Literal else SAMPLES:
        try:
            if value != option.default and (job := job_of({option.name: value})):
                return value, job
        except batchrun.Refusal:
            continue
    raise AssertionError(f"{option.name} takes none of the samples")


def job_of(given):
    needed = {needs: sample(OPTIONS[needs])[0] for name in given if (needs := OPTIONS[name].needs)}
    return job_from({"manifest": Path("m")} | needed | given)


@pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)
def test_the_flag_and_the_argument_give_the_same_job(option, monkeypatch):
    value, job = sample(option)
    flags = command.make_context("batchrun", arguments_for(job)).params
    del flags["as_json"]
    assert job_from(flags) == job
    assert next(each for each in command.params if each.name == option.name).help.startswith(option.help)

    def started(given, signals):
        raise InterruptedError(given)

    monkeypatch.delenv("BATCHRUN_MODEL", raising=False)
    monkeypatch.setattr("batchrun.jobs.run.run_job", started)
    needed = {option.needs: sample(OPTIONS[option.needs])[0]} if option.needs else {}
    with pytest.raises(InterruptedError) as caught:
        batchrun.run(**{"manifest": "m", option.name: value}, **needed)
    assert caught.value.args == (job,)
    with pytest.raises(batchrun.Refusal, match=option.flag):
        batchrun.run(**{"manifest": "m", option.name: object()}, **needed)
