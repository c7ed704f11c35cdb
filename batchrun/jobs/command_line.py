"""Builds a job from settings by name, and turns a job back into the flags that would build it again.

The command line and the Python API both come through `job_from`. The flags go into sbatch scripts and `status`.
"""

import json
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from batchrun.core.errors import Refusal, RowError
from batchrun.core.settings.option import OPTIONS, Option
from batchrun.core.settings.table import DEFAULT_MODEL, PRESETS, EngineOptions, FileOptions, JobOptions, Settings
from batchrun.jobs.job import Job


def blank_job() -> Job:
    """Return a job without a manifest, whose settings are all at their defaults."""
    return Job((), model=os.environ.get("BATCHRUN_MODEL") or DEFAULT_MODEL)


def job_from(given: Mapping[str, Any], earlier: Job | None = None, label: str = "{flag}") -> Job:
    """Check the settings and return their job. What they leave open comes from their task, and then from `earlier`.

    `label` is how a message names a setting: a format string that may use {flag} and {name}.
    """
    explicit = _checked_settings(given, label)
    settings = _settings_from_task(explicit) | explicit
    if earlier is None and "manifest" not in settings:
        raise Refusal("give --manifest FILE; see batchrun --help")
    base = earlier or blank_job()
    _refuse_conflicts(new_settings=settings, all_settings=_settings_of(base) | settings)

    by_owner: dict[type, dict[str, Any]] = defaultdict(dict)
    for name, value in settings.items():
        by_owner[OPTIONS[name].owner][name] = value
    return replace(
        base,
        defaults=base.defaults | by_owner[Settings],
        engine=replace(base.engine, **by_owner[EngineOptions]),
        file_options=replace(base.file_options, **by_owner[FileOptions]),
        given=tuple(sorted({*base.given, *explicit})),
        **by_owner[JobOptions],
    )


def _settings_from_task(explicit: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in the task file that `explicit` names, without those that conflict with `explicit`."""
    path = explicit.get("task")
    if not path:
        return {}
    from batchrun.tasks.file import read_task  # Imports yaml.

    escaped_path = str(path).replace("{", "{{").replace("}", "}}")  # It becomes part of a format string.
    label = "task " + escaped_path + ", key '{name}'"
    task_settings = _checked_settings(read_task(path).flags, label)
    return {name: value for name, value in task_settings.items() if not _is_overridden(name, explicit)}


def with_task_read_again(job: Job, task: Path, given: Mapping[str, Any]) -> Job:
    """Return the job that its own flags and `given` make with the task file as it is now."""
    kept_settings = {}
    for name, value in _settings_of(job).items():
        came_from_task = job.task is not None and name not in job.given
        if not came_from_task and name not in OPTIONS["task"].conflicts:
            kept_settings[name] = value
    new_settings = {name: value for name, value in given.items() if _is_given(name, value)}
    bare_job = Job(job.manifest, model=job.model)
    return job_from(kept_settings | {"task": task} | new_settings, bare_job)


def _checked_settings(settings: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Return the checked values of the settings that have one, with a preset replaced by what it stands for."""
    checked = {}
    for name, value in settings.items():
        if _is_given(name, value):
            checked[name] = _checked_value(OPTIONS[name], value, label)
    preset = checked.pop("preset", "")
    return PRESETS.get(preset, {}) | checked


def _is_overridden(name: str, explicit: dict[str, Any]) -> bool:
    """Return whether a task's setting gives way to an explicit one that conflicts with it, as `limit` to --sample."""
    for other, value in explicit.items():
        if value and (other in OPTIONS[name].conflicts or name in OPTIONS[other].conflicts):
            return True
    return False


def _is_given(name: str, value: Any) -> bool:
    """Return False for the values that stand for a flag which was left out."""
    if value is None:
        return False
    if isinstance(value, tuple):
        return bool(value)
    if isinstance(value, str) and not value:
        return bool(OPTIONS[name].in_records)  # An empty text is a value only for a request's own settings.
    return True


def _checked_value(option: Option, value: Any, label: str) -> Any:
    """Return a setting's value, parsed if it came as text, or refuse it under the name that `label` gives it."""
    name = label.format(flag=option.flag, name=option.name)
    try:
        if option.in_records:
            json.dumps(value, ensure_ascii=False, default=str).encode()  # Raises on a lone surrogate at any depth.
        elif option.parse and type(value) is str:
            value = option.parse(value)
        return option.checked(value)
    except UnicodeEncodeError as error:
        raise Refusal(f"{name}: its text is not valid UTF-8") from error
    except RowError as error:
        raise Refusal(f"{name}: {error.problem}") from error
    except (ValueError, TypeError) as error:
        raise Refusal(f"{name}: {error}") from error


def _refuse_conflicts(new_settings: dict[str, Any], all_settings: dict[str, Any]) -> None:
    """Refuse a new setting that lacks one which it needs, or that conflicts with another."""
    for name, value in all_settings.items():
        option = OPTIONS[name]
        if option.needs and name in new_settings and option.needs not in all_settings:
            raise Refusal(f"{option.flag} needs {OPTIONS[option.needs].flag}")
        for other in option.conflicts:
            are_both_set = value and all_settings.get(other)
            is_either_new = name in new_settings or other in new_settings
            if are_both_set and is_either_new:
                conflict = f"{OPTIONS[other].flag} cannot be honoured together with {option.flag}"
                reason = f", since {option.because}" if option.because else ""
                raise Refusal(f"{conflict}{reason}; give only one of them")


def _settings_of(job: Job) -> dict[str, Any]:
    """Return the job's settings that are not at their defaults, or that override its task."""
    holders = {JobOptions: job, EngineOptions: job.engine, FileOptions: job.file_options}
    settings = {}
    for name, option in OPTIONS.items():
        if option.owner not in holders:
            continue
        value = getattr(holders[option.owner], name)
        overrides_task = job.task is not None and name in job.given and value is not None
        if value != option.default or overrides_task:
            settings[name] = value
    return settings | job.defaults


def arguments_for(job: Job) -> list[str]:
    """Return the command-line arguments that build this job. The model is named even if it is the default.

    Each argument is one --flag=value, so that no value can be taken for a flag.
    """
    settings = {"manifest": job.manifest, "model": job.model} | _settings_of(job)
    arguments: list[str] = []
    for name, value in settings.items():
        arguments.extend(_arguments_of_setting(OPTIONS[name], value))
    return arguments


def shell_word(word: str) -> str:
    """Return the word quoted for bash, on one line and without control characters, whatever it holds."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = "".join(_escaped_byte(byte) for byte in os.fsencode(word))
    return f"$'{escaped}'"


def _escaped_byte(byte: int) -> str:
    """Return a byte as it is written between the quotes of bash's $'...'."""
    character = chr(byte)
    if character.isascii() and character.isprintable() and character not in "'\\":
        return character
    return f"\\x{byte:02x}"


def _arguments_of_setting(option: Option, value: Any) -> Iterator[str]:
    if option.is_switch:
        if value:
            yield option.flag
    elif value is not None:
        values = value if option.is_repeatable else [value]
        for single_value in values:
            yield f"{option.flag}={_value_as_text(option, single_value)}"


def _value_as_text(option: Option, value: Any) -> str:
    if option.show:
        return option.show(value)
    if isinstance(value, dict | list | tuple | bool):
        return json.dumps(value)
    return str(value)
