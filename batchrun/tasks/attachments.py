"""What the files that a task's questions name hold: examples, and fitted heads."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from batchrun.checkpoints.head_file import HeadFile, read_head
from batchrun.core.errors import Refusal
from batchrun.core.requests import Example, Head, content_hash
from batchrun.core.settings.option import OPTIONS
from batchrun.manifests.parser import Reading
from batchrun.manifests.record import Fields

_WORDING_KEYS = ("document", "document_path", "images", "question", "prompt", "messages", "tools", "system", "type")
_WORDING_SETTINGS = ("raw", "chat_template_kwargs", "layout", "scoring")


class Attachments:
    def __init__(self, reading: Reading, manifest: Collection[Path], gold_as: str | None = None) -> None:
        self._gold_as = gold_as or (reading.task or {}).get("gold_as")
        self._reading, self._manifest = reading, manifest
        self._questions: dict[str, Fields] = reading.task["questions"] if reading.task else {}

    @cached_property
    def examples(self) -> dict[str, tuple[Example, ...]]:
        """This and the next two are by question id."""
        return {name: self._examples_of(name) for name, each in self._questions.items() if "examples" in each}

    @cached_property
    def heads(self) -> dict[str, HeadFile]:
        heads = {name: read_head(each["head"]) for name, each in self._questions.items() if "head" in each}
        for name, head in heads.items():
            if head.prompt != self.prompt_digest(name):
                raise Refusal(
                    f"the head {head.path} was fitted on another prompt: the document, the question, its choices, its "
                    "examples or a setting has changed. Run `batchrun tune` again, or remove 'head' from the task"
                )
        return heads

    @cached_property
    def fields(self) -> dict[str, Fields]:
        """What a question's requests get. `seen` has the digests of the rows that must not be judged."""
        found: dict[str, Fields] = {
            name: {"examples": examples, "seen": frozenset(each.query.input_digest for each in examples)}
            for name, examples in self.examples.items()
        }
        for name, head in self.heads.items():
            own = found.setdefault(name, {"seen": frozenset()})
            own |= {"head": Head(head.sha256, (head.depth,)), "seen": own["seen"].union(head.seen.tolist())}
        return found

    def prompt_digest(self, name: str) -> str:
        """Of all that a task says about how the question is worded."""
        given = (self._reading.task or {}) | self._reading.defaults | self._questions[name]
        settings = {key: OPTIONS[key].checked(given[key]) for key in _WORDING_SETTINGS if key in given}
        wording = {key: each for key, each in settings.items() if each != OPTIONS[key].default}
        wording |= {key: given[key] for key in _WORDING_KEYS if key in given}
        choices = given["choices"]  # Their order counts.
        return content_hash([wording, list(choices), choices, self.examples.get(name, ())])

    def _examples_of(self, name: str) -> tuple[Example, ...]:
        from batchrun.tasks.examples import read_examples  # Imports pyarrow.

        given, reading = self._questions[name]["examples"], self._reading
        if type(given) is dict and Path(given["from"]).resolve() not in {each.resolve() for each in self._manifest}:
            reading = replace(reading, encoding=None, header=None, table=None)  # These describe the manifest.
        return read_examples(reading, name, self._gold_as)
