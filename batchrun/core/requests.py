"""Defines queries, requests and answers, and the digests that identify them.

A manifest is a job's input. Each of its records asks one or more questions, and the parser turns each question into a
`Request`. An inference engine receives the request's `Query` and returns an `Answer`. An answer is either generated
text or a decision, which is a probability for each of a fixed list of choices (also called options).
"""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from xxhash import xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from batchrun.core.errors import ErrorCode, RowError
from batchrun.core.kinds import EMBEDDING, KINDS, model_mismatch
from batchrun.core.settings.table import Settings
from batchrun.core.strategy import Scorer

# Keys that batchrun itself adds to a row's metadata.
GOLD = "_gold"  # The gold value (the correct answer), as given by the task file.
OPTION_LABELS = "_option_labels"  # The dataset's own labels for the options, such as A and B, which gold values use.
SEEN = "_seen"  # Marks a row that was used as a few-shot example for its question, or to fit the question's probe.
# The metadata keys that are searched for a gold value.
GOLD_FIELDS = (GOLD, "answer", "label", "labels", "gold", "answers", "answerkey", "answer_key", "target", "output")

NOT_ASKED = "not_asked"  # The `status` of a row whose question has an `if` that was false.

# Requests are compared with stored results by three digests, truncated to these NumPy types ("S12" is 12 bytes). The
# key's digest is the longest, because it must be unique among all rows. The request's and the metadata's digests are
# only compared with those of the one stored row that has the same key.
KEY_TYPE = "S12"
REQUEST_TYPE = "S8"
METADATA_TYPE = "S6"

canonical_json = msgspec.json.Encoder(order="deterministic").encode
_encode_lines = msgspec.json.Encoder().encode_lines
_decode_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # The values stay as unparsed JSON.


def content_hash(value: object) -> str:
    """Return the SHA-256 of a value's JSON, which does not depend on the order of a dict's keys."""
    return hashlib.sha256(canonical_json(value)).hexdigest()


def key_digest(request_id: str, question_id: str | None) -> bytes:
    """Return the digest of a row's key, which is its id together with its question id."""
    return xxh3_128_digest(canonical_json((request_id, question_id)))


def key_digests(keys: Iterable[tuple[str, str | None]]) -> Iterator[bytes]:
    """Return the `key_digest` of each key, faster than one at a time."""
    lines = _encode_lines(keys).splitlines()  # JSON escapes line breaks, so each key is exactly one line.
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


def option_values(choices: list[str]) -> list[float]:
    """Return the numeric value of each option of an ordered question, such as a rating scale.

    ["1", "5", "10"] gives [1, 5, 10]. Unless all options are finite numbers, their indices are used instead, so
    ["low", "high"] gives [0, 1].
    """
    indices = [float(index) for index in range(len(choices))]
    try:
        numbers = [float(choice) for choice in choices]
    except ValueError:
        return indices
    return numbers if all(map(math.isfinite, numbers)) else indices


class Image(msgspec.Struct, frozen=True, gc=False):
    """An image file or a page of a PDF, which is inserted into the text of a query."""

    # The character offset in the document at which the image is inserted. In a chat, it is an offset into the texts of
    # all messages, joined with one character between them.
    at: int
    sha256: str  # The SHA-256 of the file.
    page: int | None = None  # The page, if the file is a PDF.
    path: str = ""  # The file's path, or a data URL. It is left out of the request's hash.


class Probe(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A linear probe, which maps the hidden state of a prompt's last token, or an embedding, to the options' logits."""

    # The SHA-256 of the probe's file. None means that it is not fitted yet, and the engine returns the hidden states.
    sha256: str | None
    depths: tuple[int, ...]  # The hidden state is read after each of these numbers of layers.
    encoder: str | None = None  # The digest of the embedding model whose vector it reads, if it reads one.


class Example(msgspec.Struct, frozen=True, gc=False):
    """A few-shot example: a question that is shown with its answer."""

    query: "Query"
    answer: tuple[int, ...] | str  # The indices of the correct options, or the text of the answer.


class AnswerPart(msgspec.Struct, frozen=True, gc=False):
    """A value that a condition reads from the answer to an earlier question about the same record."""

    question_id: str
    column: str  # A column of the results. "probabilities" stands for the largest of them.
    path: tuple[str, ...] = ()  # The keys that lead to the value, if the column holds JSON.


class Condition(msgspec.Struct, frozen=True, gc=False):
    """A question's `if`, with everything of one record that decides whether it holds."""

    source: str  # A Jinja expression.
    cells: dict[str, Any]  # The record's cells that it reads.
    notation: str  # How the record's file writes numbers.
    parts: dict[str, AnswerPart]  # The answers that it reads, by their names in `source`.
    request_hashes: dict[str, str]  # The hash of each request whose answer it reads, by question id.
    is_deterministic: bool  # Whether none of those answers depends on random numbers.


class Query(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The inputs and settings that determine an answer.

    For a language model, exactly one of `prompt`, `messages`, `prompt_token_ids` and `question` is set.

    A request's hash covers the fields that differ from their defaults, in the order declared. Add new fields at the
    end, so that stored hashes stay valid.

    A "typed request" is a decision with a fixed prompt (see `manifests/shapes/typed.py`), and is recognised by its
    `primitive`. Its manifest field `state` is stored here as `document`, `instructions` as `question`, and `criteria`
    as `choices` and `descriptions`.
    """

    settings: Settings
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_token_ids: list[int] | None = None
    document: str | None = None
    question: str | None = None
    choices: list[str] | None = None
    images: tuple[Image, ...] = ()
    primitive: str | None = None  # The type of a typed request: "choice", "noul" (true or false) or "score_level".
    descriptions: list[str] | None = None  # The description of each choice.
    question_type: str | None = None  # "multi_label", "ordered" or "noul" (true or false).
    options: list[str] | None = None  # The texts shown to the model in place of `choices`, like "Wren" for "(a) Wren".
    # The character ranges that came from the user's table, and so must not be read as control tokens. A key is
    # "system", "prompt" or a message's index. Its value is [start, end, start, end, ...].
    data_spans: dict[str, list[int]] | None = None
    examples: tuple[Example, ...] = ()
    head: Probe | None = None  # A probe that makes the decision in place of the model's LM head.
    # With `scoring: text` in a chat, whether an option's score includes the tokens that end the reply.
    scores_ending: bool = False
    # The record's explicit `kind` field. It is None, and so not hashed, if the kind is inferred from the other fields.
    named_kind: str | None = None
    texts: list[str] | None = None  # The texts to embed, if a request for embeddings has a list of them.
    # Set if the job chooses how to ask this question. It is a digest of the question as the task has it.
    strategy_key: str | None = None
    scorer: Scorer | None = None  # What the job has chosen. It is filled in after the request has been hashed.
    # What a request for a log-likelihood scores. Ids follow `prompt_token_ids`, and text follows any other input.
    continuation: str | None = None
    continuation_token_ids: list[int] | None = None
    echoes: bool = False  # Whether the answer repeats the prompt, for OpenAI's `echo`.
    condition: Condition | None = None  # The job gives the query to an engine only once this has proved true.
    # Whether the document should stay in the KV cache, as a question with a condition may follow. It is not hashed.
    keeps_document: bool = False

    @property
    def kind(self) -> str:
        """The query's key in `KINDS`, such as "generation" or "letter"."""
        if self.named_kind:
            return self.named_kind
        if not self.choices:
            return "generation"
        if self.primitive:
            return "typed"
        if self.question_type == "multi_label":
            return "multi_label"
        return "auto" if self.strategy_key else self.settings.scoring

    @property
    def generates(self) -> bool:
        """Whether the answer is generated token by token, rather than read from a forward pass over the prompt."""
        return KINDS[self.kind].generates

    @property
    def writes(self) -> bool:
        """Whether the model generates any tokens. Unlike `generates`, this includes reasoning before a decision."""
        return self.generates or self.settings.reason > 0

    @property
    def is_deterministic(self) -> bool:
        """Whether the outcome is the same under any id, since that seeds only sampling."""
        return self.settings.temperature == 0 and (self.condition is None or self.condition.is_deterministic)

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
        """A hash of the text and images that the model is shown. It ignores settings and the order of the options."""
        images = [(image.sha256, image.page) for image in self.images]
        options = sorted(self.option_names)
        inputs: list[object] = [self.document, images, self.question, self.prompt, self.messages, options]
        if self.prompt_token_ids is not None:  # Not listed otherwise, since linear probes store the other digests.
            inputs.append(self.prompt_token_ids)
        if self.continuation or self.continuation_token_ids:
            inputs.append(self.continuation or self.continuation_token_ids)
        return xxh3_64_intdigest(canonical_json(inputs))

    @property
    def input_field(self) -> str:
        """The manifest field that an error message names when the problem is the whole prompt."""
        if self.primitive:
            return "state"
        fields = ("document", "prompt", "messages", "prompt_token_ids", "question")
        return next((name for name in fields if getattr(self, name) is not None), "body.input")

    @property
    def main_text(self) -> str:
        """The text that differs most from row to row, which is what an embedding model is given."""
        chat = "\n".join(message["content"] for message in self.messages or ())
        return self.document or self.question or self.prompt or chat

    @property
    def encoder_kind(self) -> str | None:
        """The kind of encoder that can answer the query alone, or None if it needs a language model."""
        if self.head and not self.head.depths:
            return EMBEDDING
        return self.kind if KINDS[self.kind].implementation is None else None

    def refusal_by(self, encoder_kind: str | None) -> RowError | None:
        """Return why an encoder of this kind, or given None a language model, has no part in answering the query."""
        # A probe's query may need both models: the language model for its hidden states, and its own encoder.
        if self.head and (encoder_kind is None or self.head.encoder):
            return None
        if self.encoder_kind == encoder_kind:
            return None
        return RowError(ErrorCode.UNSUPPORTED, None, model_mismatch(self.encoder_kind, encoder_kind))

    def with_settings(self, **changes: Any) -> "Query":
        """Return a copy in which these settings have other values."""
        settings: Any = self.settings  # Type checkers cannot see that its decorator makes Settings a Struct.
        return msgspec.structs.replace(self, settings=msgspec.structs.replace(settings, **changes))


class Request(msgspec.Struct, gc=False):
    """One question of one manifest record. It becomes one row of the results."""

    id: str
    question_id: str | None
    origin: str  # The file and line that the request came from, for error messages.
    own_metadata: str  # The metadata that is not in `shared_metadata`, as a JSON object.
    request_hash: str  # The hash of the query, by which a stored row is known to answer this request.
    query: Query | RowError  # An invalid record has an error in place of a query.
    kind: str  # The value for the results' `kind` column, such as "generation" or "decision".
    # The record's metadata as a JSON object, if it is large. All requests of the record then share this one string.
    shared_metadata: str = ""

    @property
    def metadata(self) -> str:
        """The shared and the own metadata, merged into one JSON object."""
        return merged_metadata(self.shared_metadata, self.own_metadata)


def merged_metadata(shared_metadata: str, own_metadata: str) -> str:
    """Merge a record's metadata with that of one of its questions, which takes precedence. All are JSON objects."""
    if not shared_metadata:
        return own_metadata
    if own_metadata == "{}":
        return shared_metadata
    return msgspec.json.encode(_decode_top_level(shared_metadata) | _decode_top_level(own_metadata)).decode()


class Answer(msgspec.Struct, gc=False):
    """The model's answer to a query. Each field fills the results column of the same name (see `io/schema.py`)."""

    prompt_tokens: int
    reused_tokens: int  # The number of prompt tokens that had already been computed for another sequence.
    executed_layers: int
    execution: str | None  # How the engine ran the request, such as "cached" or "full".
    generated_tokens: int = 0
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    choice: str | None = None
    choice_index: int | None = None
    probabilities: list[float] | None = None
    logits: list[float] | None = None
    mass: float | None = None  # The total probability of the options' letters (A, B, ...) in the whole vocabulary.
    top_is_letter: bool | None = None  # Whether the likeliest token is one of those letters.
    effort: str | None = None
    projection: str | None = None  # What computed the logits: "full_head", "candidate_rows" or "fitted_head".
    calibrated: bool | None = None
    type: str | None = None  # The query's `primitive` or `question_type`.
    yes_probability: float | None = None
    evidence: list[dict[str, Any]] | None = None  # The sentences that best support the answer.
    taps: dict[str, bytes | None] | None = None  # Files of hidden states by name. Only new files have their content.
    scoring: str | None = None
    scores: list[float] | None = None  # Each option's log-probability, with name or text scoring.
    normalized_scores: list[float] | None = None  # The `scores` per character.
    rotation_probabilities: list[list[float]] | None = None  # The probabilities for each order of the options.
    agreement: float | None = None  # The fraction of those orders that pick the final choice.
    labels: list[str] | None = None  # The chosen options of a multi-label question.
    expected_value: float | None = None  # The probability-weighted mean of an ordered question's `option_values`.
    tokens: list[str] | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[list[dict[str, Any]]] | None = None
    samples: list[dict[str, Any]] | None = None
    sanitized_logits: int | None = None  # The number of NaN or infinite logits that were replaced.
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    forward_passes: int | None = None
    read_characters: int | None = None  # How much of a long document the model read.
    document_characters: int | None = None
    chunks: list[dict[str, Any]] | None = None
    deciding_chunk: int | None = None  # The index of the document chunk that `logits` and `mass` come from.
    texts: list[str] | None = None  # The text generated for each document chunk.
    reasoning: str | None = None
    sample_reasonings: list[str | None] | None = None
    embedding: list[float] | None = None
    embeddings: list[list[float]] | None = None  # A vector for each of a query's `texts`.
    score: float | None = None  # The output of a classifier that has only one, such as a reranker.
    strategy: str | None = None  # The name of the scorer that the job chose for the question.
    review_reason: str | None = None  # Why the answer cannot be trusted, whatever its confidence.
    student: str | None = None  # The student's model, if a student answered in place of the job's model.
    choices: list[str] | None = None  # A classifier's own labels. Other rows have the choices of their query.
    loglikelihood: float | None = None  # The sum of the scored tokens' log-probabilities, in nats.
    is_greedy: bool | None = None  # Whether greedy decoding would write exactly the continuation.
    scored_tokens: int | None = None
    scored_bytes: int | None = None  # The length of the scored text in UTF-8.
    perplexity: float | None = None
    bits_per_byte: float | None = None
    prompt_text: str | None = None  # The prompt of a query that `echoes`.
    prompt_logprobs: list[dict[str, Any]] | None = None
    status: str | None = None  # NOT_ASKED, or None for an answer.


Outcome = Answer | RowError
