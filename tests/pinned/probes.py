"""What users' programs and stored outputs depend on, found through the command and the public API where possible.

    python -m tests.pinned.probes > tests/pinned/VERSION.json

records it for a release. A recorded file never changes.
"""

import dataclasses
import inspect
import json
import tempfile
from dataclasses import fields, is_dataclass
from pathlib import Path

import batchrun
from batchrun.cli.main import batchrun as command
from batchrun.io.schema import SCHEMA
from batchrun.jobs.job import Job
from batchrun.manifests.manifest import Manifest

VALUES = [-2, -1, 0, 0.005, 0.5, 2, 3.0, 21, 101, 1025, 2**63, True, "", "low", "text", "all", [3, 1], {}]
SETTINGS = (
    "system raw chat_template_kwargs max_tokens temperature top_k top_p stop seed effort escalate_below scoring "
    "rotations json_schema regex min_p repetition_penalty no_repeat_ngram guidance n logprobs stop_token_ids ignore_eos"
)
ASKED = {"document": "d", "question": "q"}
CHOSEN = ASKED | {"choices": ["a", "b", "c"]}
TYPED = {"state": "s", "instructions": "i", "primitive": "choice"}
CRITERIA = {"criteria": [{"id": "x", "description": "y"}, {"id": "z", "description": "w"}]}
SHAPES = [
    *({"prompt": "p"}, {"messages": [{"role": "system", "content": "s"}]}, {"prompt_token_ids": [1]}, ASKED, CHOSEN),
    *(CHOSEN | {"type": "multi-label"}, CHOSEN | {"type": "ordered"}, ASKED | {"type": "ordered"}, TYPED | CRITERIA),
    *(TYPED, {}, {"document": "d"}, ASKED | {"prompt": "p"}, ASKED | {"choices": ["a"]}, {"questions": []}),
    {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "p"}},
]
MIXES = [
    *({}, {"system": "s", "raw": True}, {"scoring": "text", "rotations": 2}, {"rotations": "all", "max_tokens": 3}),
    *({"effort": "auto", "escalate_below": 0.5}, {"effort": "low", "escalate_below": 0.5}, {"regex": "a", "stop": "b"}),
    *({"guidance": 2, "effort": "auto"}, {"json_schema": {"type": "object"}, "n": 2, "temperature": 0.5}),
]
FLAGS = [
    {},
    {"layout": "question-first", "evidence": 2, "stop": ("x",), "seed": 4, "sanitize_logits": True},
    {"tap_layers": (0, 1), "tap_norm": "none", "pass1_logits": True, "regex": "b", "scoring": "text"},
    {"window": 9, "system": "t", "chat_template_kwargs": {"b": 1, "a": 2}},
]


def flags():
    """For each command's each flag: how many values it takes, whether it may be repeated, and its choices."""
    found = {}
    for name, each in {"": command, **command.commands}.items():
        for option in each.params:
            takes = (
                "none"
                if getattr(option, "is_flag", 0)
                else "optional"
                if getattr(option, "_flag_needs_value", 0)
                else "one"
            )
            found[f"{name} {option.opts[0]}".strip()] = takes
            found |= {f"{name} {option.opts[0]} again".strip(): "taken"} if option.multiple else {}
            found |= {f"{name} {option.opts[0]} {x}".strip(): "choice" for x in getattr(option.type, "choices", ())}
    return found


def api():
    """The public names, each parameter's kind and place, and which of them must be given."""
    found = dict.fromkeys(batchrun.__all__, "name")
    for each in batchrun.run, batchrun.read_results, batchrun.Engine, batchrun.Engine.run, batchrun.Summary:
        parameters = list(inspect.signature(each).parameters.values())
        for at, x in enumerate(parameters):
            found[f"{each.__qualname__}({x.name})"] = at if x.kind is x.POSITIONAL_OR_KEYWORD else x.kind.name
        found[f"{each.__qualname__}() needs"] = [x.name for x in parameters if x.default is x.empty]
    return found


def record_fields(value=None, path="job"):
    """The defaults of all that a run record holds."""
    if value is None:
        return record_fields(Job(()))
    found = {}
    for each in fields(value):
        name, held = f"{path}.{each.name}", getattr(value, each.name)
        found |= record_fields(held, name) if is_dataclass(held) else {name: held}
    return found


def hashes(records, defaults):
    """They are those for an output that the release began. An error's hash is that of its message."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "jobs.jsonl")
        path.write_text("".join(json.dumps({"id": 1} | record) + "\n" for record in records))
        reading = dataclasses.replace(Job((path,), defaults=defaults).reading, earlier_defaults=True)
        manifest = Manifest([path], reading, lambda warning: None)
        reader, source = manifest.open(0)
        parsed = (manifest.parser.parse(source, 1, 1, record).requests for _, record in reader.read_all())
        return " ".join(f"{each.kind[0]}{each.request_hash[:7]}" for (each,) in parsed)


def request_hashes():
    found = {}
    for name in SETTINGS.split():
        # Release 0.2.0 gave a temperature of 0 a hash of its own. tests/stored has such rows.
        values = [value for value in VALUES if (name, value) != ("temperature", 0)]
        if name == "max_tokens":
            values.remove("all")  # It refused this value.
        base = CHOSEN if name in ("scoring", "rotations") else ASKED | {"effort": "auto"} | {"guidance": 1}
        found[name] = hashes([base | {name: value} for value in values], {})
    for number, shape in enumerate(SHAPES):
        for mixed, defaults in enumerate(FLAGS):
            found[f"shape {number}, flags {mixed}"] = hashes([shape | mix for mix in MIXES], defaults)
    return found


def columns():
    return {each.name: str(each.type) for each in SCHEMA}


PROBES = {each.__name__: each for each in (flags, api, record_fields, request_hashes, columns)}


if __name__ == "__main__":
    print(json.dumps({name: probe() for name, probe in PROBES.items()}, indent=1))
