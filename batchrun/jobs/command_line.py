"""The flags that would give a job again."""

import json
import os
import shlex
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from batchrun.jobs.job import Job


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def arguments_for(job: Job) -> list[str]:
    """Each is one --flag=value, so that no value can pass for a flag. The model is named even if it is the default."""
    values = {"manifest": job.manifest, "model": job.model} | _changed(job) | _changed(job.engine) | job.defaults
    return [
        argument
        for name, value in values.items()
        if name not in ("engine", "defaults")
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
    elif name == "tap_layers":
        yield f"--tap-layers={','.join(map(str, value))}"
    elif isinstance(value, tuple | list):
        yield from (f"{flag_for(name)}={each}" for each in value)
    elif value is True:
        yield flag_for(name)
    elif value is not None and value is not False:
        yield f"{flag_for(name)}={json.dumps(value) if isinstance(value, dict) else value}"
