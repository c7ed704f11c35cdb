"""What the parts of batchrun pass to each other: requests and answers."""

import contextlib
import hashlib
import math
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_128_digest

from batchrun.errors import RowError

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"

canonical_json = msgspec.json.Encoder(order="deterministic").encode


def content_hash(value: object) -> str:
    return hashlib.sha256(canonical_json(value)).hexdigest()


def key_digest(request_id: str, question_id: str | None) -> bytes:
    """This and the next two are the fixed-width forms by which a manifest is compared with stored rows."""
    return xxh3_128_digest(canonical_json((request_id, question_id)))


def request_digest(request_hash: str) -> bytes:
    return bytes.fromhex(request_hash[:32])


def metadata_digest(metadata: str) -> bytes:
    return xxh3_64_digest(metadata.encode())


def scale_of(choices: list[str]) -> list[float]:
    """What the options of an ordered question are worth: themselves if all are numbers, and else their indices."""
    with contextlib.suppress(ValueError):
        if all(map(math.isfinite, values := list(map(float, choices)))):
            return values
    return list(map(float, range(len(choices))))


class Settings(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Resolved settings. Defaults stay out of the request hash, so a new setting leaves stored hashes valid.

    For the same reason a default never changes, and fields keep their names and order.
    """

    system: str | None = None
    raw: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    seed: int = 0
    effort: str = "high"
    escalate_below: float = 0.9
    evidence: int = 0
    tap_layers: tuple[int, ...] = ()
    tap_norm: str = "final"
    layout: str = "document-first"
    scoring: str = "letter"
    rotations: int = 1
    json_schema: str | None = None  # As text, since the order of its properties is the order of the output.
    regex: str | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram: int = 0
    guidance: float = 1.0
    n: int = 1
    logprobs: int | None = None  # How many of the likeliest tokens to store beside each chosen one.
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    sanitize_logits: bool = False
    window: int | None = None
    pass1_logits: bool = False


class Image(msgspec.Struct, frozen=True, gc=False):
    """A picture that stands before character `at` of a document's text: an image file, or a page of a PDF."""

    at: int
    sha256: str  # Of the file.
    page: int | None = None
    path: str = ""  # Not hashed.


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
    question_type: str | None = None  # multi_label or ordered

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
    metadata: str
    request_hash: str
    query: Query | RowError
    kind: str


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


Outcome = Answer | RowError
