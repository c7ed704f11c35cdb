"""Loads the files that a task's questions name: few-shot examples, and linear probes.

A probe is a small classifier over the model's hidden state, which `batchrun tune` fits. A task file names it under the
key `head`. The loaded examples and probes become extra fields of each question's requests.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from batchrun.checkpoints.head_file import ProbeFile, read_head
from batchrun.core.errors import Refusal
from batchrun.core.requests import Example, Probe, content_hash
from batchrun.core.settings.option import OPTIONS
from batchrun.manifests.parser import ParseOptions
from batchrun.manifests.record import Fields
from batchrun.tasks.task import ExampleFile, Task

# The task keys and the settings that affect a question's prompt. `prompt_digest` hashes them.
_WORDING_KEYS = ("document", "document_path", "images", "question", "prompt", "messages", "tools", "system", "type")
_WORDING_SETTINGS = ("raw", "chat_template_kwargs", "layout", "scoring")
_NO_TASK = Task(folder="", questions={})


class Attachments:
    """A task's few-shot examples and probes, by question id. Each kind is loaded when it is first needed."""

    def __init__(
        self,
        task: Task | None,
        reading: ParseOptions,
        *,
        manifest: Collection[Path],
        gold_as: str | None,
        warn: Callable[[str], None],
    ) -> None:
        """Store the arguments without reading any file.

        `manifest` lists the job's input files. `reading` holds the options for parsing them, which also apply to the
        examples. `gold_as` is the --gold-as flag, which says how an example's right answer names an option.
        """
        self._task = task or _NO_TASK
        self._reading = reading
        self._manifest = manifest
        self._gold_as = gold_as or self._task.settings.get("gold_as")
        self._warn = warn

    @cached_property
    def examples(self) -> dict[str, tuple[Example, ...]]:
        """The few-shot examples of the questions that have any."""
        return {
            question_id: self._read_examples(question_id)
            for question_id, question in self._task.questions.items()
            if question.examples is not None
        }

    @cached_property
    def heads(self) -> dict[str, ProbeFile]:
        """The linear probes. Raise Refusal if a question's prompt has changed since its probe was fitted."""
        heads = {
            question_id: read_head(question.head)
            for question_id, question in self._task.questions.items()
            if question.head is not None
        }
        for question_id, head in heads.items():
            if head.prompt != self.prompt_digest(question_id):
                raise Refusal(
                    f"the head {head.path} was fitted on another prompt: the document, the question, its choices, its "
                    "examples or a setting has changed. Run `batchrun tune` again, or remove 'head' from the task"
                )
        return heads

    @cached_property
    def fields(self) -> dict[str, Fields]:
        """The extra fields of each question's requests.

        The field `seen` holds the digests of the rows that served as examples or trained the probe. Those rows must be
        left out when accuracy is measured.
        """
        by_question: dict[str, Fields] = {}
        for question_id, examples in self.examples.items():
            seen = frozenset(example.query.input_digest for example in examples)
            by_question[question_id] = {"examples": examples, "seen": seen}
        for question_id, probe_file in self.heads.items():
            fields = by_question.setdefault(question_id, {"seen": frozenset()})
            fields["head"] = Probe(
                probe_file.sha256,
                depths=(probe_file.depth,) if probe_file.depth else (),
                encoder=probe_file.encoder.digest if probe_file.encoder else None,
            )
            fields["seen"] = fields["seen"].union(probe_file.seen.tolist())
        return by_question

    def prompt_digest(self, question_id: str) -> str:
        """Return a digest of everything in the task that affects the question's prompt.

        Probe files store this digest, so it has to stay stable. It is therefore computed from the keys as they are
        named in a task file.
        """
        question = self._task.questions[question_id]
        # Precedence: the question's own keys, then command-line flags, then the top level of the task.
        keys = self._task.to_dict() | self._reading.defaults | question.to_dict()
        settings = {name: OPTIONS[name].checked(keys[name]) for name in _WORDING_SETTINGS if name in keys}
        wording = {name: value for name, value in settings.items() if value != OPTIONS[name].default}
        wording |= {key: keys[key] for key in _WORDING_KEYS if key in keys}
        # `choices` may be a dict of descriptions, and `content_hash` ignores a dict's order. So hash the order too.
        option_order = list(question.choices or ())
        return content_hash([wording, option_order, question.choices, self.examples.get(question_id, ())])

    def _read_examples(self, question_id: str) -> tuple[Example, ...]:
        from batchrun.tasks.examples import ExampleReader  # This import is deferred because it loads pyarrow.

        examples = self._task.questions[question_id].examples
        reading = self._reading
        if isinstance(examples, ExampleFile) and not self._is_manifest(Path(examples.path)):
            # These options describe the job's input file, so they do not apply to a separate file of examples.
            reading = replace(reading, encoding=None, header=None, table=None)
        return ExampleReader(self._task, question_id, reading, gold_as=self._gold_as, warn=self._warn).read()

    def _is_manifest(self, path: Path) -> bool:
        return path.resolve() in {manifest.resolve() for manifest in self._manifest}
