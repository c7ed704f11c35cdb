"""Takes snapshots of what users' programs and stored results depend on: flags, API, defaults, hashes and columns.

A "probe" is a function that returns one such snapshot as a dict. `test_released.py` compares each with the snapshot
that was recorded for a release. To record a release, run:

    python -m tests.pinned.probes > tests/pinned/VERSION.json

Remove an entry from a recorded file only when its feature is withdrawn, and say so in the changelog.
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

# A request is hashed for every pair of a setting in SETTING_NAMES and a value in VALUES, including invalid pairs.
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
# These pairs of a setting and a value are skipped, because their hashes have changed since release 0.2.0.
UNPINNED_VALUES = {
    "temperature": 0,  # 0.2.0 hashed an explicit 0 differently from the default. tests/stored has such rows.
    "max_tokens": "all",  # 0.2.0 rejected this value.
    "rotations": True,  # 0.2.0 treated True as "all".
    "ignore_eos": 0,  # 0.2.0 treated 0 as False.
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
    """Describe every flag of every command: whether it takes a value, whether it may be repeated, and its choices.

    Each of these facts is a separate entry, so that a later release can add a choice without changing a recorded entry.
    """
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
    if getattr(parameter, "_flag_needs_value", False):  # Despite its name, click sets this if the value may be omitted.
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
    """Return each setting's default, keyed by the name under which an output folder stores the setting."""
    return {name: option.default for name, option in OPTIONS.items()}


def request_hashes():
    """Return the hashes of many requests, valid or not. If a hash changed, stored answers would be recomputed."""
    entries = {}
    for name in SETTING_NAMES:
        values = list(VALUES)
        if name in UNPINNED_VALUES:
            values.remove(UNPINNED_VALUES[name])
        # These two settings apply to decisions, which are questions with choices.
        is_for_decisions = name in ("scoring", "rotations")
        record = DECISION if is_for_decisions else QUESTION | {"effort": "auto", "guidance": 1}
        entries[name] = hashes_of([record | {name: value} for value in values], job_defaults={})
    for record_number, record in enumerate(RECORDS):
        variants = [record | settings for settings in RECORD_SETTINGS]
        for defaults_number, job_defaults in enumerate(JOB_DEFAULTS):
            entries[f"shape {record_number}, flags {defaults_number}"] = hashes_of(variants, job_defaults)
    return entries


def hashes_of(records, job_defaults):
    """Return one word per record: the first letter of its request's kind, and the first 7 characters of its hash.

    The records are parsed with the defaults of releases up to 0.3, as when resuming a job that one of them started.
    An invalid request has "-error" in place of a hash, because its hash covers the error message, which may change.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs.jsonl")
        path.write_text("".join(json.dumps({"id": 1} | record) + "\n" for record in records))
        job = Job((path,), defaults=job_defaults)
        reading = dataclasses.replace(job.reading, earlier_defaults=True)
        manifest = Manifest([path], reading, lambda warning: None)
        reader, source = manifest.open(0)  # This opens the first and only file.
        hashes = []
        for _, record in reader.read_all():
            # The two 1s are the record's line number and position, which the hash does not cover.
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
