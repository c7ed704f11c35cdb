"""Builds a job from a mapping of settings, and turns a job back into the flags that would build it again.

The command line and the Python API both call `job_from`. The flags are used in sbatch scripts and in the commands that
`batchrun status` prints. A task file is a YAML file that describes a job, and may supply settings of its own.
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
from batchrun.core.kinds import EMBEDDING
from batchrun.core.settings.option import OPTIONS, Option
from batchrun.core.settings.table import (
    DEFAULT_ENCODER,
    DEFAULT_MODEL,
    PRESETS,
    EngineOptions,
    FileOptions,
    JobOptions,
    Settings,
)
from batchrun.jobs.job import Job


def blank_job() -> Job:
    """Return a job without a manifest, whose settings are all at their defaults."""
    return Job((), model=os.environ.get("BATCHRUN_MODEL") or DEFAULT_MODEL)


def default_encoder() -> str:
    """Return the embedding model to use where none is named."""
    return os.environ.get("BATCHRUN_ENCODER") or DEFAULT_ENCODER


def job_from(raw_settings: Mapping[str, Any], base_job: Job | None = None, label: str = "{flag}") -> Job:
    """Validate the settings in `raw_settings`, and build a job from them.

    Precedence: `raw_settings`, then the task file that it names, then `base_job`, then the defaults.

    `label` is the format string with which error messages name a setting. It may use {flag} and {name}.
    """
    explicit = _checked_settings(raw_settings, label)
    settings = _settings_from_task(explicit) | explicit
    if base_job is None and "manifest" not in settings:
        raise Refusal("give --manifest FILE; see batchrun --help")
    base = base_job or blank_job()
    _check_combination(new_settings=settings, all_settings=_settings_of(base) | settings)

    # Group the settings by the class that declares them, since each class goes into a different field of the job.
    by_owner: dict[type, dict[str, Any]] = defaultdict(dict)
    for name, value in settings.items():
        by_owner[OPTIONS[name].owner][name] = value
    return replace(
        base,
        # `Settings` are those of a single request. A job holds the values for requests that state none.
        defaults=base.defaults | by_owner[Settings],
        engine=replace(base.engine, **by_owner[EngineOptions]),
        file_options=replace(base.file_options, **by_owner[FileOptions]),
        # `Job.given` has the names of the settings that were given explicitly.
        given=tuple(sorted({*base.given, *explicit})),
        **by_owner[JobOptions],
    )


def _settings_from_task(explicit: dict[str, Any]) -> dict[str, Any]:
    """Return the settings in the task file that `explicit` names, without those that conflict with `explicit`."""
    path = explicit.get("task")
    if not path:
        return {}
    from batchrun.tasks.file import read_task  # Imported late, because it loads yaml.

    escaped_path = str(path).replace("{", "{{").replace("}", "}}")  # It becomes part of a format string.
    label = "task " + escaped_path + ", key '{name}'"
    task = read_task(path)
    task_settings = _checked_settings(task.flags, label)
    if all(question.encoder_kind == EMBEDDING for question in task.questions.values()):
        task_settings.setdefault("model", default_encoder())
    return {name: value for name, value in task_settings.items() if not _is_overridden(name, explicit)}


def with_task_read_again(job: Job, task: Path, raw_settings: Mapping[str, Any]) -> Job:
    """Rebuild the job from the current task file, keeping its explicit flags and applying `raw_settings` on top."""
    kept_settings = {}
    for name, value in _settings_of(job).items():
        came_from_task = job.task is not None and name not in job.given
        conflicts_with_task = name in OPTIONS["task"].conflicts  # The task replaces --questions and its companions.
        if not (came_from_task or conflicts_with_task):
            kept_settings[name] = value
    new_settings = {name: value for name, value in raw_settings.items() if _is_given(name, value)}
    # The manifest and the model of the old job apply unless the task or a flag names others.
    bare_job = Job(job.manifest, model=job.model)
    return job_from(kept_settings | {"task": task} | new_settings, bare_job)


def _checked_settings(settings: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Validate the settings, drop those without a value, and expand a preset into the settings that it stands for."""
    checked = {}
    for name, value in settings.items():
        if _is_given(name, value):
            checked[name] = _checked_value(OPTIONS[name], value, label)
    preset = checked.pop("preset", "")
    return PRESETS.get(preset, {}) | checked


def _is_overridden(name: str, explicit: dict[str, Any]) -> bool:
    """Return whether an explicit setting conflicts with the task's setting `name`, as --sample does with `limit`."""
    for other, value in explicit.items():
        if value and (other in OPTIONS[name].conflicts or name in OPTIONS[other].conflicts):
            return True
    return False


def _is_given(name: str, value: Any) -> bool:
    """Return whether a flag was really given. An omitted flag arrives as None, an empty tuple or an empty string."""
    if value is None:
        return False
    if isinstance(value, tuple):
        return bool(value)
    if isinstance(value, str) and not value:
        # An empty string is a real value only for per-request settings, which a manifest's records can also give.
        return bool(OPTIONS[name].is_record_field)
    return True


def _checked_value(option: Option, value: Any, label: str) -> Any:
    """Parse and validate a setting's value. If it is invalid, raise a Refusal that names the setting by `label`."""
    name = label.format(flag=option.flag, name=option.name)
    try:
        if option.is_record_field:
            # Encode only to validate: this raises if any string nested in the value has a lone Unicode surrogate.
            json.dumps(value, ensure_ascii=False, default=str).encode()
        elif option.parse and type(value) is str:
            value = option.parse(value)
        return option.checked(value)
    except UnicodeEncodeError as error:
        raise Refusal(f"{name}: its text is not valid UTF-8") from error
    except RowError as error:
        raise Refusal(f"{name}: {error.problem}") from error
    except (ValueError, TypeError) as error:
        raise Refusal(f"{name}: {error}") from error


def _check_combination(new_settings: dict[str, Any], all_settings: dict[str, Any]) -> None:
    """Raise a Refusal if a new setting requires another one that is missing, or conflicts with another one."""
    for name, value in all_settings.items():
        option = OPTIONS[name]
        is_new = name in new_settings
        if is_new and option.needs and option.needs not in all_settings:
            raise Refusal(f"{option.flag} needs {OPTIONS[option.needs].flag}")
        for other in option.conflicts:
            are_both_set = value and all_settings.get(other)
            is_either_new = is_new or other in new_settings
            if are_both_set and is_either_new:
                conflict = f"{OPTIONS[other].flag} cannot be honoured together with {option.flag}"
                reason = f", since {option.conflict_reason}" if option.conflict_reason else ""
                raise Refusal(f"{conflict}{reason}; give only one of them")


def _settings_of(job: Job) -> dict[str, Any]:
    """Return the job's settings that are not at their defaults, or that were given explicitly to override its task."""
    holders = {JobOptions: job, EngineOptions: job.engine, FileOptions: job.file_options}
    settings = {}
    for name, option in OPTIONS.items():
        if option.owner not in holders:
            continue
        value = getattr(holders[option.owner], name)
        overrides_task = job.task is not None and name in job.given and value is not None
        if value != option.default or overrides_task:
            settings[name] = value
    return settings | job.defaults  # `job.defaults` holds the per-request settings that were set for the whole job.


def arguments_for(job: Job) -> list[str]:
    """Return the command-line arguments that build this job. The model is named even if it is the default.

    Each argument is one --flag=value, so that a value which starts with a dash cannot be mistaken for a flag.
    """
    settings = {"manifest": job.manifest, "model": job.model} | _settings_of(job)
    arguments: list[str] = []
    for name, value in settings.items():
        arguments.extend(_arguments_of_setting(OPTIONS[name], value))
    return arguments


def shell_word(word: str) -> str:
    """Quote a word for bash. Control characters are escaped, so the result is always one printable line."""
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
    if option.to_text:
        return option.to_text(value)
    if isinstance(value, dict | list | tuple | bool):
        return json.dumps(value)
    return str(value)
