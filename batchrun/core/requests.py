"""What the parts of batchrun pass to each other: queries, requests and answers, and the digests that identify them.

The parser makes a `Request` of each question in a manifest. An engine gets its `Query`, and gives back an `Answer`.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from batchrun.core.errors import RowError
from batchrun.core.kinds import KINDS, kind_of
from batchrun.core.settings.table import Settings

# Names that batchrun itself puts into a row's metadata.
GOLD = "_gold"  # A task's gold value.
OPTION_LABELS = "_option_labels"  # The labels by which a dataset's gold values name its options.
SEEN = "_seen"  # The row is among its question's few-shot examples, or its linear probe was fitted on it.
# Where in the metadata a gold value is looked for.
GOLD_FIELDS = (GOLD, "answer", "label", "labels", "gold", "answers", "answerkey", "answer_key", "target", "output")

# A manifest is compared with stored rows by the first bytes of three digests, which have these NumPy types. Only keys
# must differ from all others: the other two need only differ from the one stored value of the same key.
KEY_TYPE = "S12"
REQUEST_TYPE = "S8"
METADATA_TYPE = "S6"

canonical_json = msgspec.json.Encoder(order="deterministic").encode
_encode_lines = msgspec.json.Encoder().encode_lines
_members_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def content_hash(value: object) -> str:
    """Return the SHA-256 of a value's JSON, which does not depend on the order of a dict's keys."""
    return hashlib.sha256(canonical_json(value)).hexdigest()


def key_digest(request_id: str, question_id: str | None) -> bytes:
    """Return the digest of a row's key, which is its id together with its question id."""
    return xxh3_128_digest(canonical_json((request_id, question_id)))


def key_digests(keys: Iterable[tuple[str, str | None]]) -> Iterator[bytes]:
    """Return the `key_digest` of each key, faster than one at a time."""
    lines = _encode_lines(keys).splitlines()  # JSON has no line break within a value.
    return map(xxh3_128_digest, lines)


def request_digest(request_hash: str) -> bytes:
    """Return the first 8 bytes of a request's hexadecimal hash, which are all that REQUEST_TYPE holds."""
    return bytes.fromhex(request_hash[:16])


def metadata_digest(metadata: str) -> bytes:
    """Return the digest of a row's metadata, which is given as JSON."""
    return xxh3_64_digest(metadata.encode())


def metadata_digests(metadata: Iterable[str]) -> Iterator[bytes]:
    """Return the `metadata_digest` of each text."""
    return map(xxh3_64_digest, map(str.encode, metadata))


def scale_of(choices: list[str]) -> list[float]:
    """Return what each option of an ordered question is worth: itself if all are numbers, and else its index."""
    indices = [float(index) for index in range(len(choices))]
    try:
        numbers = [float(choice) for choice in choices]
    except ValueError:
        return indices
    return numbers if all(map(math.isfinite, numbers)) else indices


class Image(msgspec.Struct, frozen=True, gc=False):
    """A picture that stands before character `at` of a document's text: an image file, or a page of a PDF.

    In a chat, `at` counts through the messages' texts, with one character between each and the next.
    """

    at: int
    sha256: str  # Of the file.
    page: int | None = None
    path: str = ""  # Or a data URL. It is not hashed.


class Probe(msgspec.Struct, frozen=True, gc=False):
    """A linear probe, which reads the hidden state of a prompt's last token after some layers."""

    sha256: str | None  # Of its file. One that is yet to be fitted has none, and the states themselves are read.
    depths: tuple[int, ...]  # After how many layers.


class Example(msgspec.Struct, frozen=True, gc=False):
    """A few-shot example: a question that is shown with its answer."""

    query: "Query"
    answer: tuple[int, ...] | str  # The indices of the right options, or a text.


class Query(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """All that decides an answer. It has exactly one of prompt, messages, prompt_token_ids and question.

    A request's hash covers the fields that are not at their defaults, in this order, so a new field goes last.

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
    head: Probe | None = None
    scores_ending: bool = False  # With text scoring in a chat, the end of the reply is scored after each option.
    # The kind that the record named. A kind that follows from the other fields is left out, and so is not hashed.
    named_kind: str | None = None

    @property
    def kind(self) -> str:
        """The key of its entry in the table of kinds, `core/kinds.py`."""
        return kind_of(self)

    @property
    def generates(self) -> bool:
        """Whether its answer is generated token by token, and not read from the model's output for its prompts."""
        return KINDS[kind_of(self)].generates

    @property
    def writes(self) -> bool:
        """Whether the model generates any tokens after its prompts: its answer, or reasoning before a decision."""
        return self.generates or self.settings.reason > 0

    @property
    def option_names(self) -> list[str]:
        """The choices as the model is shown them."""
        return self.options or self.choices or []

    @property
    def described_options(self) -> list[str]:
        """Each option's name, followed by its description if it has one."""
        if not self.descriptions:
            return list(self.option_names)
        pairs = zip(self.option_names, self.descriptions, strict=False)
        return [f"{name}: {description}" if description else name for name, description in pairs]

    @property
    def input_digest(self) -> int:
        """A number that is the same for two rows that show the model the same text, however it is asked to answer."""
        pictures = [(image.sha256, image.page) for image in self.images]
        inputs = [self.document, pictures, self.question, self.prompt, self.messages, sorted(self.option_names)]
        return xxh3_64_intdigest(canonical_json(inputs))

    @property
    def input_field(self) -> str:
        """The manifest field to name when the prompt as a whole is at fault."""
        if self.primitive:
            return "state"
        fields = ("document", "prompt", "messages", "prompt_token_ids", "question")
        return next(name for name in fields if getattr(self, name) is not None)

    def with_settings(self, **changes: Any) -> "Query":
        """Return a copy in which these settings have other values."""
        settings: Any = self.settings  # It is a Struct, which its declaration does not show.
        return msgspec.structs.replace(self, settings=msgspec.structs.replace(settings, **changes))


class Request(msgspec.Struct, gc=False):
    """What will become one row of the results. It holds a query, or the error that kept a record from giving one."""

    id: str
    question_id: str | None
    origin: str  # Its file and line, for messages.
    own_metadata: str  # As JSON.
    request_hash: str
    query: Query | RowError
    kind: str  # What the results' column of this name will say.
    shared_metadata: str = ""  # The record's, where that is large. All its questions then hold the same string.

    @property
    def metadata(self) -> str:
        """All of its metadata, as JSON."""
        return merged_metadata(self.shared_metadata, self.own_metadata)


def merged_metadata(shared_metadata: str, own_metadata: str) -> str:
    """Return the JSON of a record's metadata together with that of one of its questions."""
    if not shared_metadata:
        return own_metadata
    if own_metadata == "{}":
        return shared_metadata
    return msgspec.json.encode(_members_of(shared_metadata) | _members_of(own_metadata)).decode()


class Answer(msgspec.Struct, gc=False):
    """What the model made of a query. Each field is the column of that name in the results (`io/schema.py`)."""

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
