"""Probes of what users' programs and stored outputs depend on: flags, the API, defaults, request hashes and columns.

Each probe returns a dict, which `test_released.py` compares with what a release recorded. To record a release, run:

    python -m tests.pinned.probes > tests/pinned/VERSION.json

An entry leaves a recorded file only when its feature is withdrawn, which the changelog must then say.
"""

import dataclasses
import inspect
import json
import tempfile
from pathlib import Path

import batchrun
from batchrun.cli.main import batchrun as root_command
from batchrun.core.errors import RowError
from batchrun.core.settings.option import OPTIONS
from batchrun.io.schema import SCHEMA
from batchrun.jobs.job import Job
from batchrun.manifests.manifest import Manifest

# Each of these settings is hashed with each of these values, whether it takes the value or not.
SETTING_NAMES = [
    "system",
    "raw",
    "chat_template_kwargs",
    "max_tokens",
    "temperature",
    "top_k",
    "top_p",
    "stop",
    "seed",
    "effort",
    "escalate_below",
    "scoring",
    "rotations",
    "json_schema",
    "regex",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram",
    "guidance",
    "n",
    "logprobs",
    "stop_token_ids",
    "ignore_eos",
]
VALUES = [-2, -1, 0, 0.005, 0.5, 2, 3.0, 21, 101, 1025, 2**63, True, "", "low", "text", "all", [3, 1], {}]
# For these settings, one value has changed its hash since release 0.2.0.
UNPINNED_VALUES = {
    "temperature": 0,  # That release gave it a hash of its own. tests/stored has such rows.
    "max_tokens": "all",  # That release refused it.
    "rotations": True,  # That release took it for "all".
    "ignore_eos": 0,  # That release took it for false.
}

QUESTION = {"document": "d", "question": "q"}
DECISION = QUESTION | {"choices": ["a", "b", "c"]}
TYPED = {"state": "s", "instructions": "i", "primitive": "choice"}
CRITERIA = {"criteria": [{"id": "x", "description": "y"}, {"id": "z", "description": "w"}]}
# Each of these records, valid or not, is hashed with each of RECORD_SETTINGS and each of JOB_DEFAULTS.
RECORDS = [
    {"prompt": "p"},
    {"messages": [{"role": "system", "content": "s"}]},
    {"prompt_token_ids": [1]},
    QUESTION,
    DECISION,
    DECISION | {"type": "multi-label"},
    DECISION | {"type": "ordered"},
    QUESTION | {"type": "ordered"},
    TYPED | CRITERIA,
    TYPED,
    {},
    {"document": "d"},
    QUESTION | {"prompt": "p"},
    QUESTION | {"choices": ["a"]},
    {"questions": []},
    {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "p"}},
]
RECORD_SETTINGS = [
    {},
    {"system": "s", "raw": True},
    {"scoring": "text", "rotations": 2},
    {"rotations": "all", "max_tokens": 3},
    {"effort": "auto", "escalate_below": 0.5},
    {"effort": "low", "escalate_below": 0.5},
    {"regex": "a", "stop": "b"},
    {"guidance": 2, "effort": "auto"},
    {"json_schema": {"type": "object"}, "n": 2, "temperature": 0.5},
]
JOB_DEFAULTS = [
    {},
    {"layout": "question-first", "evidence": 2, "stop": ("x",), "seed": 4, "sanitize_logits": True},
    {"tap_layers": (0, 1), "tap_norm": "none", "pass1_logits": True, "regex": "b", "scoring": "text"},
    {"window": 9, "system": "t", "chat_template_kwargs": {"b": 1, "a": 2}},
]


def flags():
    """Return, for each flag of each command, how many values it takes, whether it may be repeated, and its choices."""
    entries = {}
    for command_name, command in {"": root_command, **root_command.commands}.items():
        for parameter in command.params:
            flag = f"{command_name} {parameter.opts[0]}".strip()
            entries[flag] = values_taken(parameter)
            if parameter.multiple:
                entries[f"{flag} again"] = "taken"
            for choice in getattr(parameter.type, "choices", ()):
                entries[f"{flag} {choice}"] = "choice"
    return entries


def values_taken(parameter):
    if getattr(parameter, "is_flag", False):
        return "none"
    if getattr(parameter, "_flag_needs_value", False):
        return "optional"
    return "one"


def api():
    """Return the public names, each parameter's position or kind, which ones are required, and a Summary's fields."""
    entries = dict.fromkeys(batchrun.__all__, "name")
    for function in (batchrun.run, batchrun.read_results, batchrun.Engine, batchrun.Engine.run):
        parameters = list(inspect.signature(function).parameters.values())
        for position, parameter in enumerate(parameters):
            is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            entries[f"{function.__qualname__}({parameter.name})"] = position if is_positional else parameter.kind.name
        required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        entries[f"{function.__qualname__}() needs"] = required
    for field in dataclasses.fields(batchrun.Summary):
        entries[f"Summary.{field.name}"] = "attribute"
    return entries


def defaults():
    """Return each setting's default, under the name by which run records store it."""
    return {name: option.default for name, option in OPTIONS.items()}


def request_hashes():
    """Return the hashes of many requests, valid or not."""
    entries = {}
    for name in SETTING_NAMES:
        values = list(VALUES)
        if name in UNPINNED_VALUES:
            values.remove(UNPINNED_VALUES[name])
        is_for_decisions = name in ("scoring", "rotations")
        record = DECISION if is_for_decisions else QUESTION | {"effort": "auto", "guidance": 1}
        entries[name] = hashes_of([record | {name: value} for value in values], job_defaults={})
    for record_number, record in enumerate(RECORDS):
        variants = [record | settings for settings in RECORD_SETTINGS]
        for defaults_number, job_defaults in enumerate(JOB_DEFAULTS):
            entries[f"shape {record_number}, flags {defaults_number}"] = hashes_of(variants, job_defaults)
    return entries


def hashes_of(records, job_defaults):
    """Return each record's kind and hash, abbreviated, for an output that an earlier release began.

    A bad request shows only as an error, since its hash is that of its message, which may change.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs.jsonl")
        path.write_text("".join(json.dumps({"id": 1} | record) + "\n" for record in records))
        job = Job((path,), defaults=job_defaults)
        reading = dataclasses.replace(job.reading, earlier_defaults=True)
        manifest = Manifest([path], reading, lambda warning: None)
        reader, source = manifest.open(0)
        hashes = []
        for _, record in reader.read_all():
            (request,) = manifest.parser.parse(source, 1, 1, record).requests
            is_error = isinstance(request.query, RowError)
            hashes.append(request.kind[0] + ("-error" if is_error else request.request_hash[:7]))
        return " ".join(hashes)


def columns():
    """Return the type of each column of the results."""
    return {column.name: str(column.type) for column in SCHEMA}


PROBES = {probe.__name__: probe for probe in (flags, api, defaults, request_hashes, columns)}


if __name__ == "__main__":
    print(json.dumps({name: probe() for name, probe in PROBES.items()}, indent=1))
