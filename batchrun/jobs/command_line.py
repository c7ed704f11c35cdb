"""From flags to a job, and back to the flags that would give it again."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from batchrun.errors import Refusal, RowError
from batchrun.jobs.job import Job
from batchrun.manifests.settings import FLAG_SETTINGS, PRESETS, SETTING_NAMES, checked_settings

_GROUPS = ("engine", "file_options")  # Fields of a job that hold several flags.
_NEEDS = [
    *[("tap_norm", "tap_layers"), ("placement", "adapter"), ("kv_budget", "kv_stats"), ("kv_window", "kv_stats")],
    *((name, "speculate") for name in ("draft", "draft_tokens", "speculation_trace")),
]
_CONFLICTS = [
    ("cache_bytes", "memory_fraction"),
    *(
        (constraint, other)
        for constraint in ("json_schema", "regex")
        for other in ("stop", "stop_token_ids", "ignore_eos")
    ),
    ("json_schema", "regex"),
    *(("kv_stats", other) for other in ("window", "pass1_logits")),
    *(("window", other) for other in ("evidence", "tap_layers", "pass1_logits")),
]


def flag_for(name: str) -> str:
    return "--cache-size" if name == "cache_bytes" else "--" + name.replace("_", "-")


def job_from(flags: dict[str, Any], earlier: Job | None = None) -> Job:
    """What the flags do not give comes from `earlier`."""
    flags = {name: value for name, value in flags.items() if value is not None and value != ()}
    if earlier is None and "manifest" not in flags:
        raise Refusal("give --manifest FILE; see batchrun --help")
    base = earlier or Job(flags["manifest"])
    settings = {name: flags.pop(name) for name in sorted(SETTING_NAMES) if name in flags}
    try:
        json.dumps(settings, ensure_ascii=False, default=str).encode()
        defaults = checked_settings(PRESETS.get(flags.pop("preset", ""), {}) | settings)
    except UnicodeEncodeError as error:
        raise Refusal("a flag's text is not valid UTF-8") from error
    except RowError as error:
        raise Refusal(f"{flag_for(error.field or '')}: {error.problem}") from error
    defaults |= {name: value for name in FLAG_SETTINGS if (value := flags.pop(name, None))}
    given = defaults | flags
    for name, needed in _NEEDS:
        if name in given and needed not in base.defaults | given:
            raise Refusal(f"{flag_for(name)} needs {flag_for(needed)}")
    if "speculate" in given and "kv_stats" in given:
        raise Refusal("--speculate cannot go with --kv-stats: in a pruned cache, a token's slot is not its position")
    for name, other in _CONFLICTS:
        if given.get(name) and given.get(other):
            raise Refusal(f"{flag_for(name)} cannot be honoured together with {flag_for(other)}; give only one of them")
    for group in _GROUPS:
        options = getattr(base, group)
        flags[group] = replace(options, **{x.name: flags.pop(x.name) for x in fields(options) if x.name in flags})
    return replace(base, defaults=base.defaults | defaults, **flags)


def arguments_for(job: Job) -> list[str]:
    """Each is one --flag=value, so that no value can pass for a flag. The model is named even if it is the default."""
    values = {"manifest": job.manifest, "model": job.model} | _changed(job)
    for group in _GROUPS:
        values |= _changed(getattr(job, group))
    values |= job.defaults
    return [
        argument
        for name, value in values.items()
        if name not in (*_GROUPS, "defaults")
        for argument in _arguments(name, value)
    ]


def shell_word(word: str) -> str:
    """Quoted for bash, on one line and without control characters, whatever it holds."""
    if word.isprintable():
        return shlex.quote(word)
    return (
        "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"
    )


def _changed(options: Any) -> dict[str, Any]:
    return {each.name: value for each in fields(options) if (value := getattr(options, each.name)) != each.default}


def _arguments(name: str, value: Any) -> Iterator[str]:
    if name == "cache_bytes":
        yield f"--cache-size={value}B"
    elif name in ("tap_layers", "stop_token_ids"):
        yield f"{flag_for(name)}={','.join(map(str, value))}"
    elif name == "ignore_eos":
        yield f"--ignore-eos={json.dumps(value)}"
    elif isinstance(value, tuple | list):
        yield from (f"{flag_for(name)}={each}" for each in value)
    elif value is True:
        yield flag_for(name)
    elif value is not None and value is not False:
        yield f"{flag_for(name)}={json.dumps(value) if isinstance(value, dict) else value}"
