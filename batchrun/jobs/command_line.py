"""From settings by name to a job, and from a job back to the flags that would give it again."""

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
    return Job((), model=os.environ.get("BATCHRUN_MODEL") or DEFAULT_MODEL)


def job_from(given: Mapping[str, Any], earlier: Job | None = None, label: str = "{flag}") -> Job:
    """Checks the settings. What they do not give comes from their task, and then from `earlier`.

    `label` is how a message names a setting.
    """
    outright = checked = _checked_all(given, label)
    if path := outright.get("task"):
        from batchrun.tasks.file import read_task  # Imports yaml.

        place = f"task {path}".replace("{", "{{").replace("}", "}}")
        of_task = _checked_all(read_task(path).flags, place + ", key '{name}'")
        checked = {name: value for name, value in of_task.items() if not _is_overridden(name, outright)} | outright
    if earlier is None and "manifest" not in checked:
        raise Refusal("give --manifest FILE; see batchrun --help")
    base = earlier or blank_job()
    _refuse_misfits(checked, _settings_of(base) | checked)
    parts: dict[type, dict[str, Any]] = defaultdict(dict)
    for name, value in checked.items():
        parts[OPTIONS[name].owner][name] = value
    return replace(
        base,
        defaults=base.defaults | parts[Settings],
        engine=replace(base.engine, **parts[EngineOptions]),
        file_options=replace(base.file_options, **parts[FileOptions]),
        given=tuple(sorted({*base.given, *outright})),
        **parts[JobOptions],
    )


def with_task_read_again(job: Job, task: Path, given: Mapping[str, Any]) -> Job:
    """The job that its own flags and `given` would make now."""
    kept = {name: value for name, value in _settings_of(job).items() if name in job.given or not job.task}
    kept = {name: value for name, value in kept.items() if name not in OPTIONS["task"].conflicts}
    new = {name: value for name, value in given.items() if _is_given(name, value)}
    return job_from(kept | {"task": task} | new, Job(job.manifest, model=job.model))


def _checked_all(given: Mapping[str, Any], label: str) -> dict[str, Any]:
    checked = {name: _checked(OPTIONS[name], value, label) for name, value in given.items() if _is_given(name, value)}
    return PRESETS.get(checked.pop("preset", ""), {}) | checked


def _is_overridden(name: str, outright: dict[str, Any]) -> bool:
    """A task's `limit` gives way to --sample, say."""
    return any(outright[x] and (x in OPTIONS[name].conflicts or name in OPTIONS[x].conflicts) for x in outright)


def _is_given(name: str, value: Any) -> bool:
    is_empty = isinstance(value, tuple) if OPTIONS[name].in_records else isinstance(value, tuple | str)
    return value is not None and not (is_empty and not value)


def _checked(option: Option, value: Any, label: str) -> Any:
    name = label.format(flag=option.flag, name=option.name)
    try:
        if option.in_records:
            json.dumps(value, ensure_ascii=False, default=str).encode()
        return option.checked(
            option.parse(value) if option.parse and not option.in_records and type(value) is str else value
        )
    except UnicodeEncodeError as error:
        raise Refusal(f"{name}: its text is not valid UTF-8") from error
    except RowError as error:
        raise Refusal(f"{name}: {error.problem}") from error
    except (ValueError, TypeError) as error:
        raise Refusal(f"{name}: {error}") from error


def _refuse_misfits(new: dict[str, Any], everything: dict[str, Any]) -> None:
    for option in map(OPTIONS.__getitem__, everything):
        if option.needs and option.name in new and option.needs not in everything:
            raise Refusal(f"{option.flag} needs {OPTIONS[option.needs].flag}")
        for other in option.conflicts:
            if everything[option.name] and everything.get(other) and (option.name in new or other in new):
                flags = f"{OPTIONS[other].flag} cannot be honoured together with {option.flag}"
                raise Refusal(f"{flags}{option.because and ', since '}{option.because}; give only one of them")


def _settings_of(job: Job) -> dict[str, Any]:
    """Those that are not at their defaults, or that override a task."""
    holders = {JobOptions: job, EngineOptions: job.engine, FileOptions: job.file_options}
    held = {name: getattr(holders[each.owner], name) for name, each in OPTIONS.items() if each.owner in holders}
    return {
        name: value
        for name, value in held.items()
        if value != OPTIONS[name].default or (job.task and name in job.given and value is not None)
    } | job.defaults


def arguments_for(job: Job) -> list[str]:
    """Each is one --flag=value, so that no value can pass for a flag. The model is named even if it is the default."""
    settings = {"manifest": job.manifest, "model": job.model} | _settings_of(job)
    return [argument for name, value in settings.items() for argument in _arguments(OPTIONS[name], value)]


def shell_word(word: str) -> str:
    """Quoted for bash, on one line and without control characters, whatever it holds."""
    if word.isprintable():
        return shlex.quote(word)
    return (
        "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"
    )


def _arguments(option: Option, value: Any) -> Iterator[str]:
    if option.is_switch:
        yield from [option.flag] * value
    elif value is not None:
        for each in value if option.is_repeatable else [value]:
            is_json = isinstance(each, dict | list | tuple | bool)
            yield f"{option.flag}={option.show(each) if option.show else json.dumps(each) if is_json else each}"
