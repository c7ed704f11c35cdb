"""What the parts of batchrun pass to each other: requests and answers."""

import contextlib
import hashlib
import math
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from batchrun.core.errors import RowError
from batchrun.core.settings.table import Settings

# Names in a row's metadata: a task's gold value, and the labels by which a dataset's gold values name its options.
GOLD, OPTION_LABELS = "_gold", "_option_labels"
SEEN = "_seen"  # There too: the row is among its question's examples, or its head was fitted on it.
GOLD_FIELDS = (GOLD, "answer", "label", "labels", "gold", "answers", "answerkey", "answer_key", "target", "output")

# A manifest is compared with stored rows by the starts of digests. Only keys must differ from all others: the other
# two need only differ from the one stored value of the same key.
KEY_TYPE, REQUEST_TYPE, METADATA_TYPE = "S12", "S8", "S6"

canonical_json = msgspec.json.Encoder(order="deterministic").encode
_encode_lines = msgspec.json.Encoder().encode_lines
_members_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def content_hash(value: object) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()


def key_digest(request_id: str, question_id: str | None) -> bytes:
    return xxh3_128_digest(canonical_json((request_id, question_id)))


def key_digests(keys: Iterable[tuple[str, str | None]]) -> Iterator[bytes]:
    lines = _encode_lines(keys).splitlines()  # JSON has no line break within a value.
    return map(xxh3_128_digest, lines)


def request_digest(request_hash: str) -> bytes:
    return bytes.fromhex(request_hash[:16])


def metadata_digest(metadata: str) -> bytes:
    return xxh3_64_digest(metadata.encode())


def metadata_digests(metadata: Iterable[str]) -> Iterator[bytes]:
    return map(xxh3_64_digest, map(str.encode, metadata))


def scale_of(choices: list[str]) -> list[float]:
    """What the options of an ordered question are worth: themselves if all are numbers, and else their indices."""
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, values := list(map(float, choices)))):
            return values
    return list(map(float, range(len(choices))))


class Image(msgspec.Struct, frozen=True, gc=False):
    """A picture that stands before character `at` of a document's text: an image file, or a page of a PDF.

    In a chat, `at` counts through the messages' texts, with one character between each and the next.
    """

    at: int
    sha256: str  # Of the file.
    page: int | None = None
    path: str = ""  # Or a data URL. Not hashed.


class Head(msgspec.Struct, frozen=True, gc=False):
    """A linear readout of the prompt's last token after some layers. Without a file, the states themselves are read."""

    sha256: str | None
    depths: tuple[int, ...]


class Example(msgspec.Struct, frozen=True, gc=False):
    """A question that is shown with its answer."""

    query: "Query"
    answer: tuple[int, ...] | str  # The right options, or a text.


class Query(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """All that decides an answer. It has exactly one of prompt, messages, prompt_token_ids and question.

    A typed request has a primitive. Its state is the document, its instructions the question, and its criteria the
    choices with their descriptions.
    """

    settings: Settings
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_token_ids: list[int] | None = None
    document: str | None = None
    question: str | None = None
    choices: list[str] | None = None
    images: tuple[Image, ...] = ()
    primitive: str | None = None
    descriptions: list[str] | None = None
    question_type: str | None = None  # multi_label, ordered or noul
    options: list[str] | None = None  # What the model is shown for the choices, if not those themselves.
    # Where a table's cells stand in the system message, the prompt or a message by its index: starts and ends in turn.
    data_spans: dict[str, list[int]] | None = None
    examples: tuple[Example, ...] = ()
    head: Head | None = None
    scores_ending: bool = False  # With text scoring in a chat, the end of the reply is scored after each option.

    def with_settings(self, **changes: Any) -> "Query":
        settings: Any = self.settings  # It is a Struct, which its declaration does not show.
        return msgspec.structs.replace(self, settings=msgspec.structs.replace(settings, **changes))

    @property
    def option_names(self) -> list[str]:
        return self.options or self.choices or []

    @property
    def input_digest(self) -> int:
        """The same for two rows that show the model the same text, however it is asked to answer."""
        pictures = [(each.sha256, each.page) for each in self.images]
        shown = self.document, pictures, self.question, self.prompt, self.messages, sorted(self.option_names)
        return xxh3_64_intdigest(canonical_json(shown))

    @property
    def described_options(self) -> list[str]:
        pairs = zip(self.option_names, self.descriptions or repeat(""), strict=False)
        return [f"{name}: {more}" if more else name for name, more in pairs]

    @property
    def kind(self) -> str:
        """Which of runtime/kinds answers it. It follows from the fields, so it is not hashed."""
        if not self.choices:
            return "generation"
        return (
            "typed"
            if self.primitive
            else "multi_label"
            if self.question_type == "multi_label"
            else self.settings.scoring
        )

    @property
    def writes(self) -> bool:
        """Whether the model generates tokens after its prompts."""
        return not self.choices or self.settings.reason > 0

    @property
    def input_field(self) -> str:
        """The manifest field to name when the prompt as a whole is at fault."""
        if self.primitive:
            return "state"
        fields = ("document", "prompt", "messages", "prompt_token_ids", "question")
        return next(name for name in fields if getattr(self, name) is not None)


class Request(msgspec.Struct, gc=False):
    """One row to be. It holds a query, or the error that kept the manifest's row from becoming one."""

    id: str
    question_id: str | None
    origin: str
    own_metadata: str
    request_hash: str
    query: Query | RowError
    kind: str
    shared_metadata: str = ""  # The record's, where that is large. All its questions then hold the same string.

    @property
    def metadata(self) -> str:
        return merged_metadata(self.shared_metadata, self.own_metadata)


def merged_metadata(shared_metadata: str, own_metadata: str) -> str:
    """Return the JSON of a record's metadata together with that of one of its questions."""
    if not shared_metadata:
        return own_metadata
    if own_metadata == "{}":
        return shared_metadata
    return msgspec.json.encode(_members_of(shared_metadata) | _members_of(own_metadata)).decode()


class Answer(msgspec.Struct, gc=False):
    """What the model made of a query. The fields are columns of the results."""

    prompt_tokens: int
    reused_tokens: int
    executed_layers: int
    execution: str
    generated_tokens: int = 0
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    choice: str | None = None
    choice_index: int | None = None
    probabilities: list[float] | None = None
    logits: list[float] | None = None
    mass: float | None = None
    top_is_letter: bool | None = None
    effort: str | None = None
    projection: str | None = None
    calibrated: bool | None = None
    type: str | None = None
    yes_probability: float | None = None
    evidence: list[dict[str, Any]] | None = None
    taps: dict[str, bytes | None] | None = None  # File names, with the content of those that are new.
    scoring: str | None = None
    scores: list[float] | None = None
    normalized_scores: list[float] | None = None
    rotation_probabilities: list[list[float]] | None = None
    agreement: float | None = None
    labels: list[str] | None = None
    expected_value: float | None = None
    tokens: list[str] | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[list[dict[str, Any]]] | None = None
    samples: list[dict[str, Any]] | None = None
    sanitized_logits: int | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    forward_passes: int | None = None
    read_characters: int | None = None
    document_characters: int | None = None
    chunks: list[dict[str, Any]] | None = None
    deciding_chunk: int | None = None
    texts: list[str] | None = None
    reasoning: str | None = None
    sample_reasonings: list[str | None] | None = None


Outcome = Answer | RowError
